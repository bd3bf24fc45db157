"""Distillation, unlabelled images, the input size and the floor on clean accuracy."""

import json

import pytest
import torch
import transformers as hf
from datasets import concatenate_datasets

from hf_roli import RoliError, load, load_images
from hf_roli.cli.main import main
from hf_roli.trainer.pretext.embeddings import compute_embeddings
from hf_roli.trainer.recipes import choose_input_size, is_coarse_grid
from tests import tiny


def make_unlabelled(count=12, **options):
    return tiny.make_color_dataset(count, seed=5, **options).remove_columns("label")


@pytest.mark.parametrize(("dataset_size", "count"), [(1, 1), (12, 4), (48, 8)])
def test_unlabelled_images_join_each_batch_with_the_teachers_labels(backbone, tmp_path, dataset_size, count):
    class RecordBatch(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            inputs = next(iter(trainer.get_train_dataloader()))
            batches.append((inputs["indices"], trainer.context.prepare_batch(inputs)))

    batches, options = [], {"unlabelled_dataset": make_unlabelled(dataset_size), "callbacks": [RecordBatch]}
    trainer = tiny.make_trainer(backbone(), tmp_path, "vpt", trainer=options)
    trainer.train()
    ((indices, batch),) = batches
    assert (indices >= 24).tolist() == [False] * 8 + [True] * count
    # In both datasets, an image's class is its index modulo 3.
    assert torch.equal(batch.labels, indices % 3)
    assert batch.soft_targets[:8].amax(dim=1).eq(1).all() and batch.soft_targets[8:].amax(dim=1).lt(1).all()
    torch.testing.assert_close(batch.soft_targets.sum(dim=1), torch.ones(8 + count))


def test_run_with_a_teacher_resumes_to_the_same_weights(backbone, tmp_path):
    settings = {"max_steps": 5, "save_steps": 2, "save_total_limit": None, "cutmix_probability": 0.5}
    settings["trainer"] = {"unlabelled_dataset": make_unlabelled()}
    uninterrupted, resumed = (tiny.make_trainer(backbone(), tmp_path / n, "lora", "roli", **settings) for n in "ab")
    uninterrupted.train()
    resumed.train(str(tmp_path / "a/checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


def test_embedding_loss_keeps_features_near_the_original(backbone, tmp_path):
    similarities, images = [], tiny.make_color_dataset().with_format("torch")["image"][:] / 255
    for weight in (0.0, 50.0):
        trainer = tiny.make_trainer(backbone(), tmp_path / str(weight), max_steps=12, embedding_weight=weight)
        before = trainer.classifier.eval().forward_features(images)[1]
        trainer.train()
        similarities.append(torch.cosine_similarity(trainer.classifier.eval().forward_features(images)[1], before))
    assert 1 - similarities[1].mean() < (1 - similarities[0].mean()) / 2


def test_copies_of_held_out_images_are_not_trained_on_unlabelled(backbone, photos, tmp_path, log):
    held_out = load_images(photos)["test"].select(range(2)).remove_columns("label")
    for index, row in enumerate(concatenate_datasets([make_unlabelled(7), held_out])):
        (tmp_path / "extra").mkdir(exist_ok=True)
        row["image"].save(tmp_path / f"extra/{index}.bmp")
    flags = f"--dataset {photos} --unlabelled_dataset {tmp_path}/extra --max_steps 2 --level pgd"
    main(f"train --model {backbone()} {flags} --output_dir {tmp_path}/run".split())
    assert "Left out 2 unlabelled images" in log.text and "has no class labels" not in log.text
    assert json.loads((tmp_path / "run/roli_config.json").read_text())["training"]["unlabelled_images"] == 7


@pytest.fixture
def full_size_backbone(tmp_path):
    config = tiny.CONFIGS["vit"]()
    config.image_size, config.patch_size = 224, 16
    tiny.save_backbone(config, tmp_path / "base")
    hf.ViTImageProcessor().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize(
    ("image_side", "input_side", "expected"), [(32, None, 128), (32, 160, 224), (32, 224, 224), (260, None, 224)]
)
def test_teacher_input_is_at_most_twice_the_students(
    full_size_backbone, tmp_path, monkeypatch, image_side, input_side, expected
):
    def record_input_size(encoder, *arguments):
        sizes.append(encoder.wrapped.spec.input_size)
        return compute_embeddings(encoder, *arguments)

    sizes, train = [], tiny.make_color_dataset(6, size=image_side)
    monkeypatch.setattr("hf_roli.trainer.teacher.compute_embeddings", record_input_size)
    settings = {"max_steps": 1, "embedding_weight": 1.0, "image_size": input_side}
    tiny.make_trainer(full_size_backbone, tmp_path / "run", train=train, **settings).train()
    assert sizes == [(expected, expected)]


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        ("lora", {}, (4.0, 1.25)),
        ("lora", {"eps": "4/255"}, (4.0, 1.25)),
        ("lora", {"eps": 0.3}, (4.0, 1.0)),
        ("lora", {"norm": "l2", "eps": 0.01}, (4.0, 1.0)),
        ("lora", {"norm": ["linf", "l1"], "eps": None}, (4.0, 1.0)),
        ("linear", {}, (4.0, 1.0)),
        ("lora", {"max_steps": 749}, (0.0, 1.0)),
        ("lora", {"image_size": 224}, (0.0, 1.0)),
        ("lora", {"recipe": "paper", "image_size": 64}, (0.0, 1.0)),
    ],
)
def test_long_run_on_small_images_distills_and_raises_eps(full_size_backbone, tmp_path, method, settings, expected):
    settings = {"max_steps": 750, "eps": "8/255", "train": tiny.make_color_dataset(6, size=32)} | settings
    config = tiny.make_trainer(full_size_backbone, tmp_path / "run", method, **settings).config
    assert (config.embedding_weight, config.eps_factor) == expected


@pytest.mark.parametrize(("prefix", "expected"), [("", 4.0), ("random:", 0.0)])
def test_random_weights_are_not_distilled(full_size_backbone, tmp_path, prefix, expected):
    train = tiny.make_color_dataset(6, size=260)
    trainer = tiny.make_trainer(f"{prefix}{full_size_backbone}", tmp_path / "run", "full", train=train)
    assert trainer.config.embedding_weight == expected


@pytest.mark.parametrize(("settings", "sizes"), [({}, (224, 112)), ({"image_size": 64}, (64, 64))])
def test_photos_are_attacked_at_full_size_and_downsampled(full_size_backbone, tmp_path, settings, sizes):
    train = tiny.make_color_dataset(6, size=260)
    trainer = tiny.make_trainer(full_size_backbone, tmp_path / "run", train=train, max_steps=1, **settings)
    trainer.train()
    trainer.save_model()
    model, images = load(tmp_path / "run"), tiny.make_pixels(2, sizes[0])
    assert (model.spec.attack_size[0], model.spec.input_size[0]) == sizes
    assert bool(trainer.config.embedding_weight) == (sizes[0] > sizes[1])
    assert trainer.config.augment == ("photo" if sizes[0] > sizes[1] else "crop")
    torch.testing.assert_close(model(images), trainer.classifier.eval()(images))


@pytest.mark.parametrize(
    ("patch_size", "device", "attacked", "expected"),
    [
        (16, "cpu", 224, 112),
        (16, "cuda", 224, 112),
        (14, "cuda", 224, 112),
        (4, "cpu", 224, 64),
        (4, "cuda", 224, 112),
        (16, "cpu", 32, 64),
        (16, "cuda", 32, 224),
        (32, "cpu", 224, 224),
    ],
)
def test_input_size_follows_the_patch_size_and_the_device(patch_size, device, attacked, expected):
    with torch.device("meta"):
        model = hf.ViTForImageClassification(hf.ViTConfig(patch_size=patch_size, num_hidden_layers=4))
    assert choose_input_size(model, 224, torch.device(device), (attacked, attacked)) == expected


@pytest.mark.parametrize(
    ("patch_size", "device", "attacked", "expected", "is_coarse"),
    [
        (16, "cpu", 224, 64, True),
        (14, "cpu", 224, 56, True),
        (16, "cuda", 224, 112, False),
        # Four patches do not tile 210 px, but seven do.
        (16, "cpu", 210, 112, False),
    ],
)
def test_large_backbone_gets_a_coarse_grid_on_a_cpu(patch_size, device, attacked, expected, is_coarse):
    with torch.device("meta"):
        model = hf.ViTForImageClassification(hf.ViTConfig(patch_size=patch_size))
    assert choose_input_size(model, 224, torch.device(device), (attacked, attacked)) == expected
    assert is_coarse_grid(model, (expected, expected)) == is_coarse


@pytest.mark.parametrize(
    ("floor", "step", "message"),
    [(0.9, 6, "the most robust that reaches"), (0.5, 12, "the most robust"), (0.99, 3, "No checkpoint reaches")],
)
def test_min_clean_accuracy_selects_the_most_robust_checkpoint_above_it(
    backbone, tmp_path, monkeypatch, log, floor, step, message
):
    accuracies = [(0.95, 0.1), (0.9, 0.3), (0.92, 0.2), (0.8, 0.5)]
    metrics = ({"clean_accuracy": clean, "robust_accuracy": robust} for clean, robust in accuracies)
    monkeypatch.setattr("hf_roli.trainer.adversarial.RobustAccuracy._compute", lambda *_, **__: next(metrics))
    validation = tiny.make_color_dataset(3, seed=1)
    trainer = tiny.make_trainer(backbone(), tmp_path, validation=validation, max_steps=12, min_clean_accuracy=floor)
    trainer.train()
    trainer.save_model()
    assert message in log.text
    assert json.loads((tmp_path / "roli_config.json").read_text())["training"]["selected_step"] == step
    images = tiny.make_pixels(size=16)
    assert torch.equal(load(tmp_path)(images), load(tmp_path / f"checkpoint-{step}")(images))


def test_min_clean_accuracy_requires_validation(backbone, tmp_path):
    with pytest.raises(RoliError, match="selects among validated checkpoints"):
        tiny.make_trainer(backbone(), tmp_path, min_clean_accuracy=0.9, eval_strategy="no")
