from dataclasses import replace

import pytest
import torch

from hf_roli import evaluate_robustness
from hf_roli.evaluation.attacks import LEVELS, AttackRun
from tests.evaluation.models import Linear

TARGETED_STAGE = LEVELS["strong"].stages[2]


def evaluate_with_missed_images(monkeypatch, eps, missed_period):
    """The short attack is exact, but skips every `missed_period`-th image. Before it, every margin is high."""

    def search(model, batch, steps):
        is_missed = torch.arange(len(batch.images)).view(-1, 1, 1, 1) % missed_period == 0
        return [torch.where(is_missed, batch.images, TARGETED_STAGE.runs[0].search(model, batch, steps)[0])]

    stage = replace(TARGETED_STAGE, runs=(AttackRun(search, 10, 1),))
    monkeypatch.setitem(LEVELS, "strong", replace(LEVELS["strong"], stages=(stage,)))
    model = Linear(2)
    rows = model.sample(200)
    return evaluate_robustness(model, rows, eps=eps, batch_size=200), model.is_robust(rows, "linf", eps).sum()


@pytest.mark.parametrize(("missed_period", "converges"), [(2, False), (11, True)])
def test_longer_attack_breaks_the_missed_images_and_decides_convergence(monkeypatch, missed_period, converges):
    results, exact = evaluate_with_missed_images(monkeypatch, 8 / 255, missed_period)
    *_, long = results["attacks"]
    assert long["name"] == "targeted APGD, 30 steps" and results["num_robust"] == exact < long["attacked"]
    check = results["checks"][-1]
    assert (check["name"], check["passed"]) == ("convergence", converges)
    assert converges or results["reliable"] is False
    assert f"broke {long['broken']} of {long['attacked']} images" in check["detail"]


def test_few_broken_images_with_a_high_margin_add_no_attack(monkeypatch):
    results, _ = evaluate_with_missed_images(monkeypatch, 0.15 / 255, 11)
    short, _ = results["attacks"]
    assert 0 < short["broken"] <= 0.02 * short["attacked"]


@pytest.mark.parametrize("class_count", [2, 10])
def test_smooth_model_gets_no_longer_attack(class_count):
    model = Linear(class_count)
    results = evaluate_robustness(model, model.sample(100))
    assert results["num_robust"] > 0 and len(results["checks"]) == 6
    assert TARGETED_STAGE.escalation.name not in [attack["name"] for attack in results["attacks"]]
