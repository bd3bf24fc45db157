import copy
from dataclasses import replace

import pytest
import torch
import transformers as hf
from peft import get_peft_model
from PIL import Image

from hf_roli import AdversarialTrainer, AdversarialTrainingArguments, RoliError, ZeroLoRAConfig, load, prepare_model
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.loading import load_model
from hf_roli.modeling.provenance import get_provenance
from hf_roli.runs.metadata import RunMetadata
from hf_roli.trainer.preparation import build_classifier, check_checkpoint_matches
from tests import tiny

MODEL_LABELS = ["red", "blue", "green"]
PROCESSOR = hf.BitImageProcessor(size={"shortest_edge": 35}, crop_size={"height": 32, "width": 32})


@pytest.fixture
def args(tmp_path):
    return AdversarialTrainingArguments(output_dir=str(tmp_path / "run"), use_cpu=True, bf16=False)


@pytest.fixture
def production(backbone, tmp_path):
    load_model(backbone(), MODEL_LABELS).save_pretrained(tmp_path / "production")
    PROCESSOR.save_pretrained(tmp_path / "production")
    return tmp_path / "production"


def make_photos(size=48):
    return tiny.make_color_dataset(6, size)


@pytest.mark.parametrize("source", ["prepare_model", "from_pretrained", "adapter"])
def test_trained_head_keeps_weights_ids_and_preprocessing(production, args, tmp_path, source):
    if source == "adapter":
        tiny.make_trainer(production, tmp_path / "adapter", train=make_photos()).save_model()
    if source == "from_pretrained":
        model = hf.AutoModelForImageClassification.from_pretrained(production)
    else:
        model, _ = prepare_model(tmp_path / "adapter" if source == "adapter" else production, tiny.LABELS, "lora", args)
    trainer, expected = AdversarialTrainer(model, args, train_dataset=make_photos()), load(production)
    assert trainer.classifier.labels == MODEL_LABELS and trainer.data.train.labels == [1, 2, 0] * 2
    assert trainer.classifier.spec == expected.spec and get_provenance(model).has_trained_head
    torch.testing.assert_close(trainer.classifier.eval()(tiny.make_pixels()), expected(tiny.make_pixels()))


@pytest.mark.parametrize("labels", [["0", "1", "2"], ["red", "blue", "pink"], ["red", "blue"]])
def test_other_classes_get_a_new_head(production, args, labels):
    model, _ = prepare_model(production, labels, "full", args)
    assert list(model.config.id2label.values()) == labels and not get_provenance(model).has_trained_head
    assert not torch.equal(model.classifier.weight[:2], load(production).model.classifier.weight[:2])


def test_head_named_at_load_time_is_not_trained(backbone, args):
    model = load_model(backbone(), tiny.LABELS)
    AdversarialTrainer(model, args, train_dataset=make_photos())
    assert not get_provenance(model).has_trained_head


def test_checkpoint_labels_spec_and_dropout_take_precedence(production, args, tmp_path):
    first = tiny.make_trainer(production, tmp_path / "first", train=make_photos())
    first.save_model()
    checkpoint, spec = tmp_path / "first", replace(first.classifier.spec, input_size=(16, 16), shortest_edge=37)
    first.state.save_to_json(checkpoint / "trainer_state.json")
    replace(RunMetadata.read(checkpoint), labels=tiny.LABELS, pixels=spec).write(checkpoint)
    with pytest.raises(RoliError, match="resume_from_checkpoint"):
        check_checkpoint_matches(first.classifier, checkpoint)
    args.resume_from_checkpoint, args.recipe = str(checkpoint), "paper"
    model, processor = prepare_model(production, tiny.LABELS, "lora", args)
    classifier = build_classifier(model, processor, ImageDataset(make_photos()), None, lambda _: 24)
    assert (classifier.labels, classifier.spec, model.active_peft_config.lora_dropout) == (tiny.LABELS, spec, 0)


def test_paper_recipe_has_lora_dropout(backbone, args):
    args.recipe = "paper"
    assert prepare_model(backbone(), tiny.LABELS, "lora", args)[0].active_peft_config.lora_dropout == 0.1


def test_multi_label_model_is_refused(production, args):
    hf.AutoConfig.from_pretrained(production, problem_type="multi_label_classification").save_pretrained(production)
    model = hf.AutoModelForImageClassification.from_pretrained(production)
    for call in (
        lambda: load(production),
        lambda: prepare_model(production, tiny.LABELS, "lora", args),
        lambda: AdversarialTrainer(model, args, train_dataset=make_photos()),
    ):
        with pytest.raises(RoliError, match="multi_label_classification"):
            call()


@pytest.mark.parametrize(
    ("photo_size", "image_size", "attack_side", "input_side"),
    [(48, None, 32, 16), (24, None, 24, 12), (48, 24, 24, 24)],
)
def test_chosen_input_size_leaves_the_attacked_size(backbone, photo_size, image_size, attack_side, input_side):
    model, images = load_model(backbone(), tiny.LABELS), ImageDataset(make_photos(photo_size))
    classifier = build_classifier(model, None, images, image_size, lambda size: size[0] // 2)
    assert (classifier.spec.attack_size[0], classifier.spec.input_size[0]) == (attack_side, input_side)
    assert len(classifier.predict(Image.new("RGB", (50, 60)))) == 1


def test_trained_head_keeps_its_input_size(production, args):
    model, processor = prepare_model(production, tiny.LABELS, "lora", args)
    classifier = build_classifier(model, processor, ImageDataset(make_photos()), None, lambda _: 16)
    assert classifier.spec == PixelSpec.from_processor(PROCESSOR)


def test_training_record_survives_peft_and_deepcopy(backbone, args, tmp_path):
    first = tiny.make_trainer(backbone(), tmp_path / "first", "full")
    first.save_model()
    model, _ = prepare_model(tmp_path / "first", ["a", "b"], "full", args)
    expected = get_provenance(first.model).splits["train"]
    for derived in (copy.deepcopy(model), wrapped := get_peft_model(model, ZeroLoRAConfig()), copy.deepcopy(wrapped)):
        assert len(expected) == 24 and get_provenance(derived).splits["train"] == expected
