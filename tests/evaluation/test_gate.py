import json
import shutil

import pytest
from scipy.stats import binomtest

from hf_roli import RoliError, evaluate_robustness
from hf_roli.reporting.pairing import AccuracyChange
from tests.evaluation.models import Linear, TransformedModel

ROWS = Linear(2).sample(200)


def apply_gate(model=None, rows=ROWS, **options):
    return evaluate_robustness(model or Linear(2), rows, **{"level": "pgd", "bf16": False} | options)["gate"]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    assert apply_gate(output_dir=directory) is None
    return directory


def test_floors_are_inclusive_and_all_failures_share_one_line(baseline):
    results = json.loads((baseline / "results.json").read_text())
    robust, clean = results["robust_accuracy"], results["clean_accuracy"]
    assert apply_gate(min_robust_accuracy=robust, min_clean_accuracy=clean)["passed"]
    gate = apply_gate(min_robust_accuracy=robust + 0.001, min_clean_accuracy=clean)
    assert not gate["passed"] and "is below --min_robust_accuracy" in gate["reason"] and "clean" not in gate["reason"]
    reason = apply_gate(min_robust_accuracy=1, min_clean_accuracy=1)["reason"]
    assert reason.count("is below") == 2 and "\n" not in reason


def test_failed_check_fails_any_gate_at_any_level():
    gate = apply_gate(TransformedModel(Linear(2), preprocess=lambda images: images.detach()), min_clean_accuracy=0)
    assert not gate["passed"] and "gradient masking check 'zero or non-finite gradients' failed" in gate["reason"]


def test_baseline_fails_a_loss_that_lies_within_the_confidence_interval(baseline):
    assert apply_gate(rows=ROWS[::-1], baseline=baseline, seed=1)["passed"]
    assert "on the same 50 images (0 lost, 0 gained" in apply_gate(baseline=baseline, max_samples=50)["reason"]
    worse = Linear(2)
    worse.weight.data += 0.6 * Linear(2, seed=1).weight.data
    results = evaluate_robustness(worse, ROWS, level="pgd", bf16=False, baseline=baseline)
    assert not results["gate"]["passed"] and "is significantly below" in results["gate"]["reason"]
    assert results["robust_interval"][1] > json.loads((baseline / "results.json").read_text())["robust_interval"][0]


def test_p_values_are_those_of_the_exact_mcnemar_test():
    change = AccuracyChange(100, 0.5, 0.4, lost=14, gained=4)
    assert change.p_value == pytest.approx(binomtest(4, 18).pvalue)
    assert change.regression_p_value == pytest.approx(binomtest(4, 18, alternative="less").pvalue)
    assert AccuracyChange(100, 0.5, 0.5, lost=0, gained=0).regression_p_value == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "4/255"}, r"threat models differ \(L-inf 8/255 and L-inf 4/255\)"),
        ({"norm": "l2", "eps": "8/255"}, "threat models differ"),
        ({"level": "strong"}, "attacks differ"),
        ({"rows": ROWS[:50] + Linear(2).sample(1, seed=1)}, r"images differ \(200 and 51 images, 50 in common\)"),
        ({"min_clean_accuracy": 90}, "fraction from 0 to 1"),
        ({"min_robust_accuracy": float("nan")}, "fraction from 0 to 1"),
        ({"baseline": "absent"}, "no per-image results"),
    ],
)
def test_invalid_gate_is_rejected_before_any_attack(baseline, monkeypatch, options, message):
    monkeypatch.delattr("hf_roli.evaluation.evaluator.classify_clean_images")
    with pytest.raises(RoliError, match=message):
        apply_gate(**{"baseline": baseline} | options)


def test_baseline_cannot_be_overwritten(baseline, tmp_path):
    copy = shutil.copytree(baseline, tmp_path / "copy")
    with pytest.raises(RoliError, match="would replace baseline"):
        apply_gate(baseline=copy, output_dir=copy, overwrite_output_dir=True)
