import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_roli import RoliError
from hf_roli.trainer.data import TrainingBatch
from hf_roli.trainer.objectives import OBJECTIVES, LossInputs
from hf_roli.tuners.methods import METHODS
from tests import tiny


def compute_reference_loss(name, attacked, clean, labels, beta):
    p, q, rows = clean.softmax(1), attacked.softmax(1), range(len(labels))
    divergence = (p * (p / q).log()).sum(1)
    if name == "trades":
        return (-p[rows, labels].log() + beta * divergence).mean()
    runner_up = q.scatter(1, labels[:, None], 0).amax(1)
    return (-q[rows, labels].log() - (1 - runner_up).log() + beta * divergence * (1 - p[rows, labels])).mean()


@given(st.sampled_from(["trades", "mart"]), st.integers(2, 6), st.floats(0, 8), st.integers(0, 99))
def test_the_losses_and_their_gradients_match_the_published_formulas(name, classes, beta, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = (2 * torch.randn(2, 5, classes, generator=generator, dtype=torch.float64)).requires_grad_()
    labels = torch.randint(classes, (5,), generator=generator)
    losses = (
        OBJECTIVES[name].compute_loss(LossInputs(*logits, TrainingBatch(None, labels), 0.0, beta)),
        compute_reference_loss(name, *logits, labels, beta),
    )
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in losses))


def test_mart_stays_finite_on_a_confident_error():
    logits = torch.tensor([[200.0, 0.0, -5.0]])
    assert (
        OBJECTIVES["mart"]
        .compute_loss(LossInputs(logits, logits, TrainingBatch(None, torch.tensor([1])), 0.0, 6.0))
        .isfinite()
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_trains_every_method_with_weight_perturbation(backbone, tmp_path, objective, method):
    settings = {"objective": objective, "awp_gamma": 0.005, "max_steps": 4, "save_strategy": "no"}
    trainer = tiny.make_trainer(backbone(), tmp_path, method, learning_rate=3e-3, **settings)
    before, data = tiny.clone_state_dict(trainer.model), tiny.make_color_dataset(12)
    loss = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(data)["eval_loss"] < loss
    for name, parameter in trainer.model.named_parameters():
        assert parameter.requires_grad or torch.equal(parameter, before[name])


def test_weight_perturbation_raises_the_loss_and_is_reverted_exactly(backbone, tmp_path):
    losses = []
    for gamma in (0.0, 0.05):
        settings = {"awp_gamma": gamma, "learning_rate": 0.0, "gradient_accumulation_steps": 2}
        trainer = tiny.make_trainer(backbone(), tmp_path / str(gamma), "full", **settings)
        before = tiny.clone_state_dict(trainer.model)
        losses.append(trainer.train().training_loss)
        torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    assert losses[1] > losses[0] + 0.01


def test_a_negative_weight_is_refused(backbone, tmp_path):
    with pytest.raises(RoliError, match="awp_gamma must be zero or more"):
        tiny.make_trainer(backbone(), tmp_path, awp_gamma=-1)


def test_soft_targets_replace_the_labels_in_the_loss():
    logits, targets = torch.tensor([[2.0, 0.0]]), torch.tensor([[0.25, 0.75]])
    batch = TrainingBatch(None, torch.tensor([0]), soft_targets=targets)
    loss = OBJECTIVES["madry"].compute_loss(LossInputs(logits, logits, batch, 0.0, 6.0))
    torch.testing.assert_close(loss, -(targets * logits.log_softmax(1)).sum())
