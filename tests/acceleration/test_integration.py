"""Training and evaluation with the surrogate model."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from hf_roli import load
from hf_roli.modeling.encoders import Encoder
from hf_roli.trainer.pretext.embeddings import compute_embeddings
from tests import tiny


def test_training_attack_sees_current_weights(backbone, tmp_path):
    errors = []

    class RecordingAttack:
        def __init__(self, model):
            self.model = model

        def __call__(self, images, labels):
            assert self.model.is_accelerated
            errors.append((self.model(images) - trainer.classifier(images)).abs().max().item())
            return images

    options = {"bf16": True, "max_steps": 6, "learning_rate": 0.02, "trainer": {"attack": RecordingAttack}}
    trainer = tiny.make_trainer(backbone(), tmp_path, head_init="roli", **options)
    before = trainer.classifier(pixels := tiny.make_pixels(size=16))
    trainer.train()
    assert len(errors) > 6 and max(errors) < (trainer.classifier(pixels) - before).abs().max() / 20


def test_fast_attacks_false_disables_surrogate(backbone, tmp_path, log):
    trainer = tiny.make_trainer(backbone(), tmp_path, bf16=True, fast_attacks=False, max_steps=1)
    trainer.train()
    assert log.text.count("Attacks run on the model itself") >= 1
    assert trainer.evaluate_robustness(tiny.make_color_dataset(6), level="pgd")["search_precision"] == "fp32"


def test_surrogate_is_used_unless_bf16_is_false(backbone, tmp_path):
    default, disabled = (tiny.make_trainer(backbone(), tmp_path, bf16=bf16).context.executors for bf16 in (None, False))
    assert default.get_surrogate().is_accelerated and not disabled.get_surrogate().is_accelerated


def test_embeddings_are_recomputed_only_for_another_model(backbone, tmp_path, log):
    trainer = tiny.make_trainer(backbone(), tmp_path, "full")
    data, config = trainer.data, replace(trainer.config, probe_directory=tmp_path / "cache")
    embed = partial(compute_embeddings, Encoder(trainer.model, data.spec), [data.train], data.spec, config)
    first, second = embed(), embed()
    assert first.equal(second) and log.text.count("Computing the original model's embeddings") == 1
    trainer.model.vit.layernorm.bias.data += 1
    torch.testing.assert_close(embed(), first + 1)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_training_matches_eager_training_at_any_batch_size(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_roli.acceleration.precision._MIN_INT8_WIDTHS", {(torch.bfloat16, True): 4})
    # Batches of 8 and 5, and of 8 and 1 in validation. DINOv2's blocks share one shape, so one is compiled.
    data = {"train": tiny.make_color_dataset(21), "validation": tiny.make_color_dataset(9, seed=1)}
    options = {"bf16": True, "max_steps": 6, "optim": "sgd", "learning_rate": 0.3, "load_best_model_at_end": False}
    counters, changes = torch._dynamo.utils.counters["stats"], []
    for name, settings in (("compiled", {"torch_compile": True}), ("baseline", {"fast_attacks": False})):
        trainer = tiny.make_trainer(backbone("dinov2"), tmp_path / name, **data, **options, **settings)
        start, graph_count = trainer.classifier(tiny.make_pixels(size=16)), counters["unique_graphs"]
        trainer.train()
        # One graph for the attack, and one for the training pass.
        assert counters["unique_graphs"] - graph_count == (2 if name == "compiled" else 0)
        assert not any("forward" in vars(module) for module in trainer.model.get_base_model().modules())
        trainer.save_model()
        changes.append(load(tmp_path / name)(tiny.make_pixels(size=16)) - start)
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[1].norm()


@pytest.mark.parametrize("by_flag", [True, False])
def test_gradient_checkpointing_trains_in_bf16(backbone, tmp_path, by_flag):
    trainer = tiny.make_trainer(backbone(), tmp_path, bf16=True, gradient_checkpointing=by_flag)
    if not by_flag:
        trainer.model.gradient_checkpointing_enable()
    trainer.train()
    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)
