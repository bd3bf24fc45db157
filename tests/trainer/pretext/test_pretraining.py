import json
import shutil

import numpy as np
import pytest
import torch
from datasets import Dataset, Features, Image
from huggingface_hub import ModelCard
from transformers import AutoModel

from hf_roli import (
    JointTrainer,
    PretextTrainer,
    PretrainingArguments,
    RoliError,
    load,
    load_images,
    load_unlabelled,
    prepare_model,
)
from hf_roli.acceleration.layers import FrozenLayer
from hf_roli.cli.main import main
from hf_roli.data.dataset import ImageDataset
from hf_roli.modeling.heads import list_head_names
from hf_roli.modeling.loading import load_model
from hf_roli.trainer.pretext.tasks import TASKS
from tests import tiny


def make_gradient_images(count, seed=0):
    """Red grows downwards and green to the right, so every task can be solved."""
    noise = np.random.default_rng(seed).integers(0, 40, (count, 1, 1, 3)) + np.zeros((16, 16, 3), int)
    noise[..., 0] += np.arange(16)[:, None] * 13
    noise[..., 1] += np.arange(16) * 13
    return Dataset.from_dict({"image": list(noise.astype(np.uint8))}, Features(image=Image()))


def make_pretrainer(directory, output, task, method="full", validation=None, **settings):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 8, "bf16": False, "disable_tqdm": True, "use_cpu": True}
    args = PretrainingArguments(str(output), task=task, **defaults | settings)
    model, processor = prepare_model(directory, None, method, args)
    return PretextTrainer(
        model,
        args,
        make_gradient_images(settings["max_steps"] * 8 if "augment" in settings else 24),
        validation,
        processor,
    )


@pytest.mark.parametrize("family", ["resnet", "vit", "swin", "timm_vit", "timm_swin"])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_a_transformers_backbone(backbone, tmp_path, family, task):
    trainer = make_pretrainer(backbone(family), tmp_path, task, bf16=task == "selfie", weight_decay=0.0, attack_steps=1)
    trainer.train()
    trainer.save_model()
    before, after = (
        tiny.clone_state_dict(load_model(directory, tiny.LABELS)) for directory in (backbone(family), tmp_path)
    )
    head = list_head_names(trainer.backbone)
    matrices = [name for name, value in before.items() if value.ndim > 1 and "weight" in name and name not in head]
    assert all(not torch.equal(before[name], after[name]) for name in matrices)
    assert all(torch.equal(after[name], trainer.backbone.state_dict()[name]) for name in matrices)


@pytest.mark.parametrize(("task", "family"), [("rotation", "vit"), ("jigsaw", "timm_resnet"), ("selfie", "vit")])
def test_a_task_is_learnt_clean_and_attacked(backbone, tmp_path, task, family):
    settings = {"max_steps": 70, "learning_rate": 1e-2, "attack_steps": 1, "eps": 2 / 255, "augment": "none"}
    trainer = make_pretrainer(backbone(family), tmp_path, task, validation=make_gradient_images(32, seed=1), **settings)
    trainer.train()
    trainer.save_model()
    scores = json.loads((tmp_path / "pretraining.json").read_text())["tasks"][task]
    assert scores["clean_accuracy"] >= scores["robust_accuracy"] > scores["chance"] + 0.2


def test_embedding_task_reduces_adversarial_embedding_distance(backbone, tmp_path):
    settings = {"max_steps": 30, "learning_rate": 2e-3, "augment": "none"}
    trainer = make_pretrainer(backbone(), tmp_path, "embedding", "lora", make_gradient_images(16, seed=1), **settings)
    before = trainer.evaluate()
    trainer.train()
    trainer.save_model()
    assert before["eval_loss"] < 1e-6 and before["eval_clean_accuracy"] == 1
    assert trainer.evaluate()["eval_robust_loss"] < 0.8 * before["eval_robust_loss"]
    folded = load_model(tmp_path, tiny.LABELS).vit(tiny.make_pixels()).last_hidden_state
    torch.testing.assert_close(
        folded, trainer.backbone.eval().vit(tiny.make_pixels()).last_hidden_state, atol=1e-4, rtol=0
    )


def test_only_the_last_layer_of_the_head_is_dropped(backbone, tmp_path):
    trainer = make_pretrainer(backbone("timm_convnext"), tmp_path, "rotation")
    trainer.backbone.timm_model.head.norm.weight.data.fill_(3)
    trainer.save_model()
    assert (load_model(tmp_path, tiny.LABELS).timm_model.head.norm.weight == 3).all()


def test_clean_pretraining_makes_no_attack_and_selects_by_clean_accuracy(backbone, tmp_path, monkeypatch):
    monkeypatch.delattr(PretextTrainer, "_generate_adversarial_examples")
    trainer = make_pretrainer(backbone(), tmp_path, "ensemble", objective="clean", validation=make_gradient_images(4))
    trainer.train()
    assert trainer.state.best_metric == trainer.evaluate()["eval_clean_accuracy"]


@pytest.mark.parametrize(("task", "method"), [("ensemble", "full"), ("embedding", "lora")])
def test_a_resumed_run_ends_with_the_same_weights(backbone, tmp_path, task, method):
    settings = {"max_steps": 4, "save_steps": 2, "save_total_limit": None, "gradient_checkpointing": True}
    uninterrupted, resumed = (make_pretrainer(backbone(), tmp_path / name, task, method, **settings) for name in "ab")
    uninterrupted.train()
    resumed.train(str(tmp_path / "a/checkpoint-2"))
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


def test_sources_are_pooled_without_their_test_images(photos, tmp_path, log):
    for number, row in enumerate(make_gradient_images(10)):
        row["image"].save(tmp_path / f"{number}.png")
    tested = load_images(photos)["test"]
    shutil.copy(ImageDataset(tested).get_image(0)["path"], tmp_path / "copy.png")
    make_gradient_images(7, seed=1).to_parquet(tmp_path / ".more.parquet")
    data = load_unlabelled(photos, tmp_path, tmp_path / ".more.parquet")
    used = [digest for split in data.values() for digest in ImageDataset(split, labelled=False).digests]
    assert len(set(used)) == len(used) == 36 + 10 + 7
    assert set(used).isdisjoint(ImageDataset(tested).digests)
    assert "Left out 9 test images and 1 repeated" in log.text


def test_from_random_weights_to_a_partly_fine_tuned_model(photos, tmp_path):
    short = f"--dataset {photos} --max_steps 2 --per_device_train_batch_size 4 --image_size 16 --max_eval_samples 3"
    main(f"pretrain --model random:resnet18_32px --task rotation {short} --output_dir {tmp_path}/a".split())
    assert AutoModel.from_pretrained(tmp_path / "a").timm_model.conv1.kernel_size == (3, 3)
    assert "| rotation | 25.0% |" in ModelCard.load(tmp_path / "a/README.md").text
    assert str(tmp_path) not in (tmp_path / "a/pretraining.json").read_text()
    with pytest.raises(RoliError, match="no classification head"):
        load(tmp_path / "a")

    main(f"train --model {tmp_path}/a --method partial --level pgd {short} --output_dir {tmp_path}/b".split())
    before, after = (
        tiny.clone_state_dict(load_model(tmp_path / "a", tiny.LABELS)),
        tiny.clone_state_dict(load(tmp_path / "b").model),
    )
    assert {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])} == {"layer4", "fc"}
    assert json.loads((tmp_path / "b/results.json").read_text())["num_seen_in_training"] == 0


def test_the_joint_baseline_learns_both_and_saves_a_standard_run(backbone, tmp_path):
    def train_and_predict(name, checkpoint=None):
        options = {"trainer": {"pretext": "rotation"}, "max_steps": 4, "save_steps": 2, "save_total_limit": None}
        trainer = tiny.make_trainer(backbone(), tmp_path / name, trainer_class=JointTrainer, **options)
        start = trainer.task.head.weight.clone()
        trainer.train(checkpoint)
        trainer.save_model()
        assert not torch.equal(trainer.task.head.weight, start) and trainer.task.head.weight.grad is None
        return load(tmp_path / name)(tiny.make_pixels(size=16))

    assert torch.equal(train_and_predict("a"), train_and_predict("b", str(tmp_path / "a/checkpoint-2")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task colours", "task must be one of rotation"),
        ("--objective clean", "nothing to learn"),
        ("--method vpt", "--method must be one of full"),
        ("--model random:{vit}", "requires pretrained weights"),
        ("--model random:{vit} --method lora", "no adapter could be loaded"),
        ("--probe_steps 3", "fine-tuning only"),
    ],
)
def test_invalid_options_are_rejected(backbone, photos, tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit):
        main(
            f"pretrain --model {backbone()} --dataset {photos} --output_dir {tmp_path} {flags}".format(
                vit=backbone()
            ).split()
        )
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("task", ["rotation", "selfie"])
def test_attacks_run_on_a_bf16_surrogate(backbone, tmp_path, task):
    copy = make_pretrainer(backbone(), tmp_path, task, bf16=True).context.executors.get_surrogate()._folded.module
    matrices = [module.weight.dtype for module in copy.modules() if isinstance(module, FrozenLayer)]
    # Only a head with one row per image stays in fp32. Selfie's has one per tile, and its logits are unused.
    assert matrices.count(torch.float32) == (task == "rotation") and matrices.count(torch.bfloat16) > 1
