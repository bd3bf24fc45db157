"""A model either reloads after training, or is refused before it."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForImageClassification

from hf_roli import RoliError, load
from hf_roli.modeling.loading import load_model
from hf_roli.runs.round_trip import check_round_trip
from tests import tiny
from tests.runs.trainers import make_peft_trainer


def build_lora_config(**options):
    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"], **options)


@pytest.mark.parametrize(
    "options",
    [{"bias": "all"}, {"bias": "lora_only"}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}],
    ids=str,
)
def test_lora_variant_reloads(backbone, tmp_path, options):
    trainer = make_peft_trainer(backbone(), tmp_path, build_lora_config(**options))
    trainer.train()
    trainer.save_model()
    expected = trainer.classifier.eval()(tiny.make_pixels())
    torch.testing.assert_close(load(tmp_path)(tiny.make_pixels()), expected, atol=1e-5, rtol=0)


def test_model_that_would_not_reload_is_refused_before_training(backbone, tmp_path):
    def assert_refused(message, config, model=None):
        trainer = make_peft_trainer(backbone(), tmp_path, config, model)
        with pytest.raises(RoliError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0 and not list(tmp_path.iterdir())

    assert_refused(
        r"other values of .*q_proj\.base_layer\.weight", build_lora_config(init_lora_weights="pissa_niter_1")
    )
    model = load_model(backbone(), tiny.LABELS)
    model.vit.embeddings.cls_token.data.mul_(1.1)
    assert_refused(r"other values of .*cls_token", build_lora_config(), model)
    model = load_model(backbone(), tiny.LABELS)
    model.vit.layernorm.eps = 1.0
    assert_refused("other logits", None, model)
    config = load_model(backbone(), tiny.LABELS).config
    config.name_or_path = ""
    assert_refused("never saved", build_lora_config(), AutoModelForImageClassification.from_config(config))


def test_untrained_parameter_that_is_not_saved_is_detected(backbone, tmp_path):
    classifier = tiny.make_trainer(backbone(), tmp_path).classifier
    classifier.model.vit.embeddings.cls_token.requires_grad_(True)
    with pytest.raises(RoliError, match="cls_token"):
        check_round_trip(classifier)


@pytest.mark.parametrize(("family", "method"), [("vit", "lora"), ("resnet", "full")])
def test_check_changes_neither_the_model_nor_the_random_state(backbone, tmp_path, family, method):
    classifier = tiny.make_trainer(backbone(family), tmp_path, method).classifier.train()

    def describe_model():
        parameters = [(parameter.data_ptr(), parameter.requires_grad) for parameter in classifier.parameters()]
        return parameters, [module.training for module in classifier.modules()]

    state, description, random_state = tiny.clone_state_dict(classifier), describe_model(), torch.get_rng_state()
    check_round_trip(classifier)
    torch.testing.assert_close(classifier.state_dict(), state, atol=0, rtol=0)
    assert describe_model() == description and torch.equal(torch.get_rng_state(), random_state)
