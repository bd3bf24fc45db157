from functools import partial

import pytest
import torch
import torchattacks
from torchattacks.attack import Attack

from hf_roli import RoliError, evaluate_robustness
from hf_roli.evaluation.attacks import LEVELS, AttackRun, AttackStage, EvaluationLevel
from hf_roli.results import format_headline
from tests.evaluation.models import Linear, TransformedModel


class FunctionAttack(Attack):
    def __init__(self, model, function):
        super().__init__("FunctionAttack", model)
        self.function = function

    def forward(self, images, labels):
        return self.function(images)


@pytest.fixture
def level(monkeypatch):
    """A level that breaks nothing."""
    stage = AttackStage("none", (AttackRun(lambda model, batch, steps: [batch.images], 1),), seed_key="none")
    monkeypatch.setitem(LEVELS, "pgd", EvaluationLevel((stage,), runs_checks=False))
    return "pgd"


def test_attacks_and_factories_extend_the_cascade_within_eps(level):
    model = Linear(2).train()
    rows = model.sample()
    attacks = [torchattacks.FGSM(model, eps=2 / 255), lambda pixel_model: torchattacks.FGSM(pixel_model, eps=0.5)]
    results = evaluate_robustness(model, rows, level=level, attacks=attacks)
    expected = [model.is_robust(rows, "linf", eps).sum() for eps in (0, 2 / 255, 8 / 255)]
    assert [attack["remaining"] for attack in results["attacks"]] == expected and len(set(map(int, expected))) == 3
    assert results["custom_attacks"] == ["custom FGSM 1", "custom FGSM 2"]
    assert "plus custom FGSM 1, custom FGSM 2 at L-inf 8/255" in format_headline(results)
    assert model.training and model.weight.requires_grad and model.weight.grad is None


@pytest.mark.parametrize("function", [lambda images: images.mul_(-1).add_(1), lambda images: images * torch.nan])
def test_output_outside_the_threat_model_breaks_nothing(level, function):
    model, attacks = Linear(), [partial(FunctionAttack, function=function)]
    results = evaluate_robustness(model, model.sample(), level=level, norm="linf+l1", eps=[1e-4, 1e-3], attacks=attacks)
    assert results["num_robust"] == results["num_correct"] > 0


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        (torchattacks.FGSM, "must be a list"),
        (["FGSM"], "must be a list"),
        ([lambda model: model], r"attacks\[0\] returned AttackableModel"),
        ([lambda model, images, labels: images], r"attacks\[0\] fails on a model"),
        (
            [torchattacks.FGSM(TransformedModel(Linear(), postprocess=lambda logits: {"logits": logits}))],
            "returns dict",
        ),
        ([partial(FunctionAttack, function=lambda images: images[:, :, :4])], "must return"),
    ],
)
def test_invalid_attack_is_rejected(level, attacks, message):
    with pytest.raises(RoliError, match=message):
        evaluate_robustness(Linear(), Linear().sample(5), level=level, attacks=attacks)
