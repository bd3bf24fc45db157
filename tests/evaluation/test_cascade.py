import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyautoattack import AutoAttack

from hf_roli import RoliError, ThreatModel, evaluate_robustness
from hf_roli.acceleration.surrogate import SurrogateModel
from hf_roli.evaluation import attacks, evaluator
from hf_roli.evaluation.attacks import LEVELS, AttackRun, AttackStage, EvaluationLevel
from hf_roli.evaluation.context import AttackableModel
from hf_roli.evaluation.workers import BatchRunner
from hf_roli.results import compute_confidence_interval
from tests.evaluation.models import Linear, TransformedModel

EPS = {"linf": 8 / 255, "l2": 0.4}


@settings(max_examples=16)
@given(st.sampled_from([2, 3, 4, 5, 10]), st.sampled_from(["linf", "l2"]), st.integers(0, 1000))
def test_robust_samples_match_exact_solution_on_linear_model(classes, norm, seed):
    model = Linear(classes, seed)
    rows = model.sample(seed=seed)
    results = evaluate_robustness(model, rows, norm=norm, eps=EPS[norm])
    exact = model.is_robust(rows, norm, EPS[norm])
    assert 0 < results["num_robust"] == exact.sum() < results["num_correct"]
    assert [row["num_robust"] for row in results["per_class"]] == [exact[k::classes].sum() for k in range(classes)]
    assert results["per_image"]["robust"] == exact.nonzero().flatten().tolist()
    assert results["reliable"] is True


@pytest.mark.parametrize(("classes", "norm"), [(2, "linf"), (3, "l2"), (5, "linf")])
def test_autoattack_supports_few_classes(classes, norm):
    model = Linear(classes)
    rows = model.sample(12)
    results = evaluate_robustness(model, rows, norm=norm, eps=EPS[norm], level="autoattack")
    assert 0 < results["num_robust"] == model.is_robust(rows, norm, EPS[norm]).sum() < results["num_correct"]
    assert [attack["name"] for attack in results["attacks"][:4]] == ["APGD-CE", "APGD-T", "FAB-T", "Square"]


def test_autoattack_iteration_counts_match_standard_suite():
    suite = AutoAttack(Linear(), eps=0.1)
    apgd, targeted, fab, square = ([run.steps for run in stage.runs] for stage in LEVELS["autoattack"].stages)
    assert apgd == [suite.apgd.n_iter] * suite.apgd.n_restarts
    assert targeted == [suite.apgd_targeted.n_iter] * suite.apgd_targeted.n_target_classes
    assert fab == [suite.fab.n_iter] * suite.fab.n_target_classes
    assert square == [suite.square.n_queries]


@pytest.mark.parametrize(
    "stage", [*LEVELS["autoattack"].stages, *LEVELS["strong"].stages[:3]], ids=lambda stage: stage.name
)
def test_each_stage_alone_approaches_exact_solution(monkeypatch, stage):
    monkeypatch.setitem(LEVELS, "pgd", replace(LEVELS["pgd"], stages=(stage,)))
    model = Linear()
    rows = model.sample(20)
    results = evaluate_robustness(model, rows, level="pgd")
    exact = model.is_robust(rows, "linf", 8 / 255).sum()
    assert exact <= results["num_robust"] <= exact + 2 < results["num_correct"]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("defect", ["exceeds eps", "nan"])
def test_invalid_attack_output_is_sanitized(monkeypatch, defect, norm):
    def search(model, batch, steps):
        return [1 - batch.images if defect == "exceeds eps" else batch.images * torch.nan]

    stage = AttackStage("invalid", (AttackRun(search, 1),), seed_key="invalid")
    monkeypatch.setitem(LEVELS, "pgd", EvaluationLevel((stage,), runs_checks=False))
    model = Linear()
    results = evaluate_robustness(model, model.sample(), level="pgd", norm=norm, eps=1e-4)
    assert results["num_robust"] == results["num_correct"] > 0


def test_surrogate_model_does_not_decide_misclassification(monkeypatch):
    model, other = Linear(), Linear(seed=1)
    rows = model.sample()
    monkeypatch.setattr(SurrogateModel, "forward", lambda _, images: other(images))
    results = evaluate_robustness(model, rows, level="pgd")
    assert results["num_robust"] > model.is_robust(rows, "linf", 8 / 255).sum()


@pytest.mark.parametrize("retry", [True, False])
def test_run_that_succeeds_only_on_surrogate_is_retried_on_reference_model(monkeypatch, retry):
    model, other = Linear(2), Linear(2, seed=1)
    rows = model.sample()
    stage = replace(attacks.PGD, retry_on_reference=retry)
    monkeypatch.setitem(LEVELS, "pgd", EvaluationLevel((stage,), runs_checks=False))
    monkeypatch.setattr(SurrogateModel, "forward", lambda _, images: other(images))
    robust_count = evaluate_robustness(model, rows, level="pgd", eps=0.1)["num_robust"]
    assert (robust_count == model.is_robust(rows, "linf", 0.1).sum()) == retry


def test_evaluators_do_not_modify_their_input_state(monkeypatch):
    names = ["run_stage", "compute_transfer_matrix", "check_attacks", "select_examples"]
    inputs = []

    def record_input(name, function):
        def wrapper(context, state, *args):
            inputs.append((name, state, copy.deepcopy(state)))
            return function(context, state, *args)

        return wrapper

    for name in names:
        monkeypatch.setattr(evaluator, name, record_input(name, getattr(evaluator, name)))
    results = evaluate_robustness([Linear(2), Linear(2, seed=1)], Linear(2).sample(20))
    assert 0 < results["num_robust"] < results["num_correct"]
    assert {name for name, _, _ in inputs} == set(names)
    assert all(state == snapshot for _, state, snapshot in inputs)


def test_seed_keys_are_stable(monkeypatch):
    keys, map_batches = [], BatchRunner.map_batches
    monkeypatch.setattr(BatchRunner, "map_batches", lambda *args: keys.append(args[1]) or map_batches(*args))
    evaluate_robustness([Linear(2), Linear(2, seed=1)], Linear(2).sample(4), eps="4/255")
    threat = "ThreatModel(norm='linf', eps=0.01568627450980392)"
    assert set(keys) >= {
        "Clean images",
        "Members on clean images",
        "Checks",
        "Transfer from model 1 (1 of 3) at L-inf 4/255",
        f"PGD-10 0 {threat}",
        f"APGD-CE, 10 steps 0 {threat}",
        f"targeted APGD 0 {threat}",
        f"targeted APGD on close calls, 100 steps 0 {threat}",
        f"Square on a sample (check) 0 {threat}",
        "targeted APGD, 2 targets x 10 steps 0 ThreatModel(norm='linf', eps=0.25)",
        "APGD 1 ThreatModel(norm='linf', eps=0.25)",
    }
    assert [stage.seed_key for stage in LEVELS["autoattack"].stages] == ["APGD-CE", "APGD-T", "FAB-T", "Square"]


def test_attack_counts_are_consistent_and_curve_matches_exact_solution():
    model = Linear(3)
    rows = model.sample(60)
    results = evaluate_robustness(model, rows)
    assert results["num_correct"] - sum(attack["broken"] for attack in results["attacks"]) == results["num_robust"]
    assert results["robust_interval"][0] < results["robust_accuracy"] < results["robust_interval"][1]
    assert [point["eps"] * 255 for point in results["curve"]] == pytest.approx([0, 2, 4, 8, 12, 16])
    exact = [model.is_robust(rows, "linf", point["eps"]).double().mean().item() for point in results["curve"]]
    assert [point["accuracy"] for point in results["curve"]] == pytest.approx(exact)
    assert len(set(exact)) > 4


def test_curve_costs_less_than_one_more_attack_and_never_undercuts_exact_solution():
    sizes, model = [], Linear(10)
    rows, counted = model.sample(60), TransformedModel(model, lambda images: sizes.append(len(images)) or images)
    results = evaluate_robustness(counted, rows, level="pgd", bf16=False)
    # The clean pass, PGD's ten steps and its verification.
    assert sum(sizes) - (60 + 11 * results["num_correct"]) < 10 * results["num_correct"]
    accuracies = [point["accuracy"] for point in results["curve"]]
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[3] == results["robust_accuracy"]
    for point in results["curve"]:
        exact = model.is_robust(rows, "linf", point["eps"]).double().mean().item()
        assert exact <= point["accuracy"]


@pytest.mark.parametrize("options", [{"norm": ["linf", "l2"], "eps": 0.1}, {"eps": [0.03, 0.5]}])
def test_unequal_numbers_of_norms_and_eps_are_rejected(options):
    with pytest.raises(RoliError, match="Each norm takes one eps"):
        evaluate_robustness(Linear(), Linear().sample(), **options)


def test_confidence_interval_is_clopper_pearson():
    assert compute_confidence_interval(0, 100) == pytest.approx([0, 1 - 0.025 ** (1 / 100)])


def test_zero_eps_gives_clean_accuracy():
    model = Linear()
    results = evaluate_robustness(model, model.sample(), eps=0, norm="l2")
    assert results["robust_accuracy"] == results["clean_accuracy"] and results["reliable"]


def test_evaluation_preserves_model_and_random_state(monkeypatch):
    # FAB is the attack that writes to `.grad`.
    monkeypatch.setitem(LEVELS, "autoattack", replace(LEVELS["autoattack"], stages=LEVELS["autoattack"].stages[2:3]))
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), Linear(3)).train()
    rows = model[1].sample(9)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    evaluate_robustness(model, rows, level="autoattack")
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all() and states[2] == random.getstate()
    assert all(module.training for module in model.modules()) and not model[0].running_mean.any()
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def test_square_attack_handles_tied_logits():
    def compute_tied_logits(images):
        return images.new_zeros(len(images), 3)

    batch = attacks.AttackBatch(torch.rand(2, 3, 8, 8), torch.zeros(2, dtype=torch.long), None, ThreatModel())
    (adversarial,) = attacks.SHORT_SQUARE.runs[0].search(
        AttackableModel(compute_tied_logits, 3, torch.device("cpu")), batch, 5
    )
    assert ThreatModel().contains(adversarial, batch.images).all()


@settings(max_examples=60)
@given(st.integers(4, 40), st.integers(4, 40), st.sampled_from(["linf", "l2"]))
@example(30, 18, "l1")
@example(8, 13, "l1")
def test_square_attack_supports_any_image_size(height, width, norm):
    images, threat = torch.full((2, 3, height, width), 0.5), ThreatModel(norm, 0.1)
    batch = attacks.AttackBatch(images, torch.full((2,), 2), None, threat)
    (adversarial,) = attacks.SHORT_SQUARE.runs[0].search(lambda x: x.mean(dim=(2, 3)) + torch.arange(3), batch, 5)
    assert (
        adversarial.shape == images.shape
        and (threat.compute_distance(threat.sanitize(adversarial, images), images) > 0).all()
    )
