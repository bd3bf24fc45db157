"""Whole runs on a GPU. Most other tests request the CPU."""

import json

import pytest
import torch
from transformers import TrainerCallback

from hf_roli import evaluate_robustness, load
from hf_roli.acceleration.fallbacks import is_fallback
from hf_roli.cli.main import main
from hf_roli.trainer.pretext.tasks import TASKS
from hf_roli.tuners.methods import METHODS
from tests import tiny
from tests.evaluation.models import Linear

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The third step of a batch shape is captured, and the later ones are replays.
ON_GPU = {"use_cpu": False, "bf16": None, "max_steps": 6}


def assert_trains_and_opens_on_a_cpu(directory, output, *choices, **settings):
    trainer = tiny.make_trainer(
        directory, output, *choices, validation=tiny.make_color_dataset(9, seed=1), **ON_GPU | settings
    )
    images = tiny.make_pixels(size=16)
    before = trainer.classifier.eval()(images.cuda()).cpu()
    trainer.train()
    trainer.save_model()
    after = trainer.classifier.eval()(images.cuda()).cpu()
    assert not torch.equal(after, before)
    torch.testing.assert_close(load(output)(images), after, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("family", "method"),
    [*((family, "lora") for family in tiny.CONFIGS), *(("vit", m) for m in METHODS if m != "lora")],
)
def test_every_family_and_method_is_attacked_as_a_graph(backbone, tmp_path, log, family, method):
    assert_trains_and_opens_on_a_cpu(backbone(family), tmp_path, method, "roli")
    assert not [record.message for record in log.records if is_fallback(record)]


def test_a_compiled_run_keeps_its_graph(backbone, tmp_path, log):
    assert_trains_and_opens_on_a_cpu(backbone(), tmp_path, "lora", "roli", torch_compile=True)
    assert not [record.message for record in log.records if is_fallback(record)]


@pytest.mark.parametrize(
    "settings",
    [
        {"bf16": False},
        {"bf16": False, "fp16": True},
        {"fast_attacks": False},
        {"gradient_checkpointing": True},
        {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1},
        {"objective": "trades", "awp_gamma": 0.005},
        {"objective": "mart", "norm": "l2", "average_weights": True},
        {"recipe": "paper"},
        {"trainer": {"unlabelled_dataset": tiny.make_color_dataset(6, seed=5)}, "cutmix_probability": 0.5},
    ],
    ids=str,
)
def test_other_settings_train(backbone, tmp_path, settings):
    assert_trains_and_opens_on_a_cpu(backbone(), tmp_path, "lora", "roli", **settings)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_replayed_steps_equal_eager_steps(backbone, tmp_path, monkeypatch, accumulation):
    # Without the random start and augmentation, both runs are deterministic.
    settings = {"augment": "none", "bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_steps": 9, "eps": 0.1}
    settings |= {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 5}
    graphed, eager = (tiny.make_trainer(backbone(), tmp_path / name, **ON_GPU | settings) for name in "ab")
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda tensor, *_, **__: tensor.zero_())
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    monkeypatch.setattr(eager, "_create_step_graph", lambda: None)
    graphed.train()
    assert replays
    eager.train()
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=1e-3, rtol=0)


def test_steps_do_not_synchronize(backbone, tmp_path):
    class ForbidSynchronization(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if 4 <= state.global_step < 8 else "default")

    settings = {"train": tiny.make_color_dataset(96), "max_steps": 10, "average_weights": True}
    trainer = tiny.make_trainer(
        backbone(), tmp_path, trainer={"callbacks": [ForbidSynchronization]}, **ON_GPU | settings
    )
    try:
        assert trainer.train().global_step == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("task", TASKS)
def test_a_pretrained_backbone_can_be_fine_tuned(backbone, photos, tmp_path, task):
    common = f"--dataset {photos} --max_steps 3 --per_device_train_batch_size 8"
    main(f"pretrain --model {backbone()} --task {task} --output_dir {tmp_path}/backbone {common}".split())
    main(f"train --model {tmp_path}/backbone --level pgd --output_dir {tmp_path}/run {common}".split())
    assert json.loads((tmp_path / "run/results.json").read_text())["search_precision"] == "bf16"


@pytest.mark.parametrize("level", ["strong", "autoattack"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.3)])
def test_the_evaluation_finds_a_linear_models_exact_robustness(level, norm, eps):
    model = Linear(2)
    rows = model.sample(12)
    exact = model.is_robust(rows, norm, eps).sum()
    assert 0 < evaluate_robustness(model.cuda(), rows, level=level, norm=norm, eps=eps)["num_robust"] == exact < 12
