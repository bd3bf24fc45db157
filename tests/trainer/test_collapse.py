import pytest
import torch
import transformers as hf

from hf_roli import RoliError
from hf_roli.attacks.gradient import ProjectedGradientAttack
from hf_roli.trainer.callbacks import collapse
from tests import tiny

RUN = {"train": tiny.make_color_dataset(96), "max_steps": 40, "per_device_train_batch_size": 16, "save_strategy": "no"}


@pytest.fixture(autouse=True)
def shorten_check_interval(monkeypatch):
    monkeypatch.setattr(collapse, "CHECK_INTERVAL", 10)


class InjectCollapse(hf.TrainerCallback):
    """Makes the prediction constant at one step, as a far too large update would."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            model.classifier.bias.data[0] += 100


def measure_accuracy(trainer):
    metrics = trainer.evaluate(tiny.make_color_dataset(30, seed=1))
    return metrics["eval_clean_accuracy"], metrics["eval_robust_accuracy"]


def make_collapsing_trainer(backbone, directory, step, head_init="regli", **settings):
    trainer = tiny.make_trainer(backbone(), directory, "bias", head_init, **RUN | settings)
    trainer.add_callback(InjectCollapse(step))
    return trainer


def test_catastrophic_overfitting_restores_weights_and_increases_attack_steps(backbone, tmp_path, log, monkeypatch):
    # From some step on the single-step attack has no effect, as after catastrophic overfitting.
    def masked_attack(attack, images, labels):
        return images if trainer.state.global_step >= 10 and attack.steps == 1 else forward(attack, images, labels)

    forward = ProjectedGradientAttack.forward
    monkeypatch.setattr(ProjectedGradientAttack, "forward", masked_attack)
    settings = {"attack_steps": 1, "eps": 0.19, "eps_ramp": 0.0, "max_steps": 60, "learning_rate": 3e-3}
    trainer = tiny.make_trainer(backbone(), tmp_path, "full", "regli", **RUN | settings)
    trainer.train()
    assert "is robust to its training attack but not to a longer one. Continuing from the weights of step" in log.text
    # The margin attack then shows that PGD-3 is too weak at this eps as well.
    assert "with PGD-3" in log.text
    assert (trainer.adversary.steps, trainer.adversary.schedule.recoveries) == (7, 2)
    assert measure_accuracy(trainer)[0] == 1


@pytest.mark.parametrize(
    ("robust_counts", "early_steps", "recovered_at"),
    [
        ({10: (20, 9)}, 250, 0),
        ({10: (20, 9)}, 10, 10),
        ({10: (28, 2)}, 250, 10),
        ({10: (20, 9), 20: (20, 9)}, 250, 20),
        ({20: (26, 14)}, 250, 0),
    ],
    ids=["early gap that closes", "gap after the early steps", "large early gap", "gap that persists", "mostly robust"],
)
def test_moderate_gap_is_overfitting_only_after_the_early_steps(
    backbone, tmp_path, monkeypatch, robust_counts, early_steps, recovered_at
):
    def find_correct(samples, attack, candidates=None):
        training_count, validation_count = robust_counts.get(trainer.state.global_step, (20, 20))
        return torch.arange(32) < (training_count if candidates is None else validation_count)

    monkeypatch.setattr(collapse, "_EARLY_STEPS", early_steps)
    monkeypatch.setattr(collapse.SampleSet, "find_correct", find_correct)
    trainer = tiny.make_trainer(backbone(), tmp_path, "bias", "regli", **RUN | {"max_steps": 30})
    trainer.train()
    assert trainer.adversary.schedule.recovered_at == recovered_at


@pytest.mark.parametrize(
    ("step", "fractions"),
    [(20, {21: 0.55, 25: 0.75, 30: 1, 40: 1}), (30, {31: 1, 40: 1})],
    ids=["snapshot in the warmup", "snapshot after it"],
)
def test_eps_warmup_continues_from_the_restored_weights(backbone, tmp_path, monkeypatch, step, fractions):
    monkeypatch.setattr(collapse.CollapseGuardCallback, "_is_overfitted", lambda *_: trainer.state.global_step == step)
    trainer = tiny.make_trainer(backbone(), tmp_path, "bias", "regli", eps_ramp=0.5, **RUN)
    trainer.train()
    assert trainer.adversary.schedule.recovered_at == step
    assert {each: trainer.adversary.get_eps_fraction(each, 40) for each in fractions} == pytest.approx(fractions)


@pytest.mark.parametrize("step", [15, 40])
def test_constant_prediction_restores_weights_even_at_the_last_step(backbone, tmp_path, log, step):
    trainer = make_collapsing_trainer(backbone, tmp_path, step)
    trainer.train()
    assert f"nearly every image. Continuing from the weights of step {(step - 1) // 10 * 10} at half" in log.text
    assert trainer.lr_scheduler.base_lrs[0] == trainer.args.learning_rate / 2
    assert measure_accuracy(trainer) == (1, 1)


def test_training_recovers_from_two_consecutive_collapses(backbone, tmp_path):
    trainer = make_collapsing_trainer(backbone, tmp_path, 20, max_steps=50)
    trainer.add_callback(InjectCollapse(30))
    trainer.train()
    assert trainer.adversary.schedule.recoveries == 2 and measure_accuracy(trainer) == (1, 1)


def test_a_run_resumed_before_or_after_a_recovery_ends_with_the_same_weights(backbone, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 8, "save_total_limit": None}
    uninterrupted = make_collapsing_trainer(backbone, tmp_path / "whole", 12, **settings)
    uninterrupted.train()
    assert uninterrupted.adversary.schedule.ramp_restart == 16
    for step in (8, 16):
        resumed = make_collapsing_trainer(backbone, tmp_path / str(step), 12, **settings)
        resumed.train(str(tmp_path / f"whole/checkpoint-{step}"))
        torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [{"recipe": "paper", "attack_steps": 1}, {"head_init": None}])
def test_a_run_that_cannot_recover_fails(backbone, tmp_path, settings):
    with pytest.raises(RoliError, match="Training failed: the model predicts the same class for nearly every image"):
        make_collapsing_trainer(backbone, tmp_path, 1, max_steps=10, **settings).train()
    assert not (tmp_path / "roli_config.json").exists()


def test_checks_do_not_change_a_healthy_run(backbone, tmp_path, log, monkeypatch):
    imbalanced = tiny.make_color_dataset(300).filter(
        lambda row, index: row["label"] == 0 or index < 6, with_indices=True
    )
    models = []
    for interval in (10, 1000):
        monkeypatch.setattr(collapse, "CHECK_INTERVAL", interval)
        trainer = tiny.make_trainer(backbone(), tmp_path / str(interval), "bias", "roli", **RUN | {"train": imbalanced})
        trainer.train()
        models.append(trainer.model.state_dict())
    assert "Collapse" not in log.text and "failed" not in log.text
    torch.testing.assert_close(*models, atol=0, rtol=0)


def test_linear_method_stays_at_max_tolerated_eps_and_warns(backbone, tmp_path, log):
    trainer = tiny.make_trainer(backbone(), tmp_path, "linear", "roli", eps=0.9, **RUN | {"max_steps": 10})
    trainer.train()
    assert "a linear head cannot reach" in log.text and "cannot make a non-robust backbone robust" in log.text
    assert measure_accuracy(trainer) == (1, 0)
