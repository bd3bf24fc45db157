"""Evaluation under L1, patches and unions."""

import csv
from dataclasses import replace

import pytest
import torch
from PIL import Image
from pyautoattack import AutoAttack
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor

from hf_roli import RoliError, ThreatModel, evaluate_robustness
from hf_roli.attacks.patches import PositionSearch, attack_steepest_position, search_patch_randomly
from hf_roli.evaluation.attacks import LEVELS, PATCH_SEARCH, AttackBatch
from tests.evaluation.models import Linear, TransformedModel

EPS = {"linf": 8 / 255, "l2": 0.4, "l1": 2.5, "patch": 6 / 64}


def list_exact_indices(model, rows, *norms):
    return torch.stack([model.is_robust(rows, norm, EPS[norm]) for norm in norms]).all(0).nonzero().flatten().tolist()


@pytest.mark.parametrize("norm", ["l1", "patch"])
@pytest.mark.parametrize(("classes", "seed"), [(2, 1), (3, 2), (10, 3)])
def test_robust_samples_match_exact_solution_on_linear_model(norm, classes, seed):
    model = Linear(classes, seed)
    rows = model.sample(seed=seed)
    results = evaluate_robustness(model, rows, norm=norm, eps=EPS[norm])
    assert results["per_image"]["robust"] == list_exact_indices(model, rows, norm)
    assert 0 < results["num_robust"] < results["num_correct"] and results["reliable"] is True
    assert (results["norm"], results["eps"], results["per_norm"]) == (norm, EPS[norm], None)
    for point in results["curve"]:
        assert model.is_robust(rows, norm, point["eps"]).double().mean() <= point["accuracy"] + 1e-9
    assert results["curve"][1]["accuracy"] > results["robust_accuracy"] > results["curve"][-1]["accuracy"]


def test_l1_autoattack_has_the_standard_runs_and_patch_has_none(monkeypatch):
    suite, stages = AutoAttack(Linear(), norm="L1", eps=1.0), LEVELS["autoattack"].get_stages("l1")
    expected = suite.apgd.n_restarts, suite.apgd_targeted.n_target_classes, suite.fab.n_target_classes, 1
    assert tuple(len(stage.runs) for stage in stages) == expected
    short = tuple(replace(stage, runs=tuple(replace(run, steps=20) for run in stage.runs)) for stage in stages)
    model = Linear(2)
    with pytest.raises(RoliError, match="no attack for norm='patch'"):
        evaluate_robustness(model, model.sample(), norm=["linf", "patch"], level="autoattack")
    monkeypatch.setitem(LEVELS, "autoattack", replace(LEVELS["pgd"], stages=short))
    results = evaluate_robustness(model, model.sample(), norm="l1", eps=EPS["l1"], level="autoattack")
    assert results["per_image"]["robust"] == list_exact_indices(model, model.sample(), "l1")


def test_patch_of_less_than_one_pixel_is_rejected():
    with pytest.raises(RoliError, match=r"less than one pixel .* at least 1/64"):
        evaluate_robustness(Linear(), Linear().sample(), norm="patch", eps=0.01)


def test_searches_find_a_position_that_the_gradient_hides():
    def compute_objective(images, rows=None):
        changes = images - 0.5
        decoy, hidden = changes[:, :, :3, :3].mean(dim=(1, 2, 3)), changes[:, :, 6:9, 17:20].mean(dim=(1, 2, 3))
        return 0.1 * decoy + 1e-3 * hidden + 4 * hidden.square() - 0.9

    torch.manual_seed(0)
    images, threat = torch.full((2, 3, 12, 20), 0.5), ThreatModel("patch", 9 / 240)
    assert (compute_objective(attack_steepest_position(compute_objective, images, threat.eps, 10)) < 0).all()
    by_gradient = PositionSearch(8, ((4, 4, 3), (2, 8, 3), (1, 8, 3))).run(compute_objective, images, threat.eps)
    by_scores, query_counts = search_patch_randomly(compute_objective, images, threat.eps, 2000)
    for patched in (by_gradient, by_scores):
        assert (compute_objective(patched) > 0).all() and threat.contains(patched, images).all()
    assert (query_counts < 2000).all()


def test_position_search_does_not_align_with_a_stride():
    def compute_objective(images):
        # Only a patch that straddles four tokens has an effect, and its gradient is zero at the clean image.
        tokens = F.avg_pool2d((images - 0.5).mean(dim=1), 4).square()
        products = tokens[:, :-1, :-1] * tokens[:, 1:, 1:]
        return 1e4 * products.sum(dim=(1, 2)) + 1e-6 * images.sum(dim=(1, 2, 3)) - 2

    torch.manual_seed(0)
    images = torch.full((4, 3, 32, 32), 0.5)
    batch = AttackBatch(images, torch.zeros(4, dtype=torch.long), None, ThreatModel("patch", 0.02))
    (run,) = PATCH_SEARCH.runs
    (patched,) = run.search(lambda pixels: F.pad(compute_objective(pixels)[:, None], (1, 0)), batch, run.steps)
    assert (compute_objective(patched) > 0).all()


@pytest.mark.parametrize("norm", ["l1", "patch"])
def test_checks_detect_masked_gradients(norm):
    model = Linear(2)
    masked = TransformedModel(model, lambda images: (images * 255).round() / 255)
    results = evaluate_robustness(masked, model.sample(8), norm=norm, eps=3 * EPS[norm])
    assert "zero or non-finite gradients" in [check["name"] for check in results["checks"] if not check["passed"]]


def test_union_is_the_worst_case_per_image_with_each_norms_own_result(tmp_path):
    model, norms = Linear(), ["linf", "l1", "patch"]
    rows = [((image * 255).round() / 255, label) for image, label in model.sample(60)]
    options = {"output_dir": tmp_path, "save_adversarial": True, "min_robust_accuracy": 0.01}
    results = evaluate_robustness(model, rows, norm=norms[::-1], eps=[EPS[norm] for norm in norms[::-1]], **options)
    assert (results["norm"], results["eps"]) == ("linf+l1+patch", [EPS[norm] for norm in norms])
    assert results["per_image"]["robust"] == list_exact_indices(model, rows, *norms)
    exact_counts = [len(list_exact_indices(model, rows, norm)) for norm in norms]
    assert [each["num_robust"] for each in results["per_norm"]] == exact_counts
    assert results["num_robust"] < exact_counts[0] and results["reliable"] and results["gate"]["passed"]
    assert results["num_correct"] - sum(each["broken"] for each in results["attacks"]) == results["num_robust"]
    # Each row counts only the images that the rows above it left robust.
    remaining = [results["num_correct"], *(each["remaining"] for each in results["attacks"])]
    for attack, count in zip(results["attacks"], remaining, strict=False):
        assert attack["attacked"] == count if attack["name"].endswith("PGD-10") else attack["attacked"] <= count
    curve = {point["eps"]: point["accuracy"] for point in results["curve"]}
    assert list(curve) == [0, 0.25, 0.5, 1, 1.5, 2] and curve[1] == results["robust_accuracy"]
    assert curve[0] == results["clean_accuracy"]

    members = {member.geometry.label: member for member in ThreatModel.parse(results["norm"], results["eps"]).members}
    labels = set()
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        for (clean, label), row in zip(rows, csv.DictReader(file), strict=True):
            if row["adversarial_image"]:
                saved = pil_to_tensor(Image.open(tmp_path / row["adversarial_image"]))[None] / 255
                labels.add(name := row["attack"].partition(":")[0])
                assert members[name].contains(saved, clean[None]) and model(saved).argmax() != label
    assert len(labels) > 1 and results["adversarial_images"]["saved"] == results["num_correct"] - results["num_robust"]


def test_each_norm_of_an_ensembles_union_equals_its_own_evaluation():
    models, rows = [Linear(2), Linear(2, seed=1)], Linear(2).sample(20)
    union = evaluate_robustness(models, rows, norm="l2+l1", eps=[EPS["l2"], EPS["l1"]], level="pgd")
    for member in union["per_norm"]:
        alone = evaluate_robustness(models, rows, norm=member["norm"], eps=member["eps"], level="pgd")
        assert member["transfer"] and all(member[key] == alone[key] for key in member.keys() - {"attacks"})


@pytest.mark.parametrize("options", [{"norm": "l1"}, {"norm": "patch"}, {"norm": "l2+l1", "eps": [0.5, 0.5]}])
def test_baseline_under_another_norm_with_the_same_eps_is_rejected(tmp_path, options):
    model = Linear()
    evaluate_robustness(model, model.sample(5), norm="l2", eps=0.5, level="pgd", output_dir=tmp_path)
    with pytest.raises(RoliError, match=r"threat models differ \(L2 0\.5 and (L1 0\.5|patch 50%|the union of)"):
        evaluate_robustness(model, model.sample(5), **{"eps": 0.5} | options, level="pgd", baseline=tmp_path)
