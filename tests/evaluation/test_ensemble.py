import pytest
import torch

from hf_roli import RoliError, evaluate_robustness
from hf_roli.evaluation.ensemble import Ensemble
from tests import tiny
from tests.evaluation.models import Linear, TransformedModel


def test_ensemble_outputs_log_mean_probability_by_class_name():
    first, second, images = Linear(3), Linear(3, seed=1), tiny.make_pixels(size=8)
    rotated = TransformedModel(second, postprocess=lambda logits: logits[:, [1, 2, 0]])
    ensemble = Ensemble([first, rotated], [["a", "b", "c"], ["b", "c", "a"]], ["first", "second"])
    torch.testing.assert_close(ensemble(images).exp(), (first(images).softmax(1) + second(images).softmax(1)) / 2)


def test_members_with_different_classes_are_rejected():
    with pytest.raises(RoliError, match="differ in LABEL_3"):
        evaluate_robustness([Linear(3), Linear(4)], Linear(3).sample())


def test_transfer_matrix_matches_exact_solution():
    first, second = Linear(2), Linear(2, seed=1)
    second.weight.data = 0.5 * first.weight.data + second.weight.data
    rows = first.sample(60)
    results = evaluate_robustness([first, second], rows)
    transfer = results["transfer"]
    assert transfer["models"] == ["model 1", "model 2", "ensemble"] and results["reliable"]
    # On two classes PGD is exact, so each member's accuracy is lowest under the attack on itself.
    for k, member in enumerate((first, second)):
        white_box_accuracy = member.is_robust(rows, "linf", 8 / 255).double().mean().item()
        assert transfer["accuracy"][k][k] == pytest.approx(white_box_accuracy)
        assert white_box_accuracy < transfer["accuracy"][1 - k][k] <= transfer["clean_accuracy"][k]
    assert results["robust_accuracy"] <= min(row[2] for row in transfer["accuracy"]) < results["clean_accuracy"]


def test_transfer_attack_reduces_ensemble_robust_accuracy():
    member = Linear(2)
    rows = member.sample()
    # Its gradient is negated and five times as large, so attacks on the ensemble move in the wrong direction.
    negated_member = TransformedModel(
        member, preprocess=lambda images: images.detach() - 5 * (images - images.detach())
    )
    results = evaluate_robustness([member, negated_member], rows, level="pgd")
    assert results["attacks"][-1]["broken"] > results["attacks"][0]["broken"]
    assert results["num_robust"] == member.is_robust(rows, "linf", 8 / 255).sum()


def test_masked_gradient_of_one_member_is_detected():
    masked = TransformedModel(Linear(seed=1), preprocess=lambda images: (images * 255).round() / 255)
    results = evaluate_robustness([Linear(), masked], Linear().sample(), eps=1 / 255)
    assert "zero or non-finite gradients" in [check["name"] for check in results["checks"] if not check["passed"]]
