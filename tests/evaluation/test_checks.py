import json

import pytest
import torch

from hf_roli import evaluate_robustness
from hf_roli.reporting.terminal import format_summary
from tests import tiny
from tests.evaluation.models import Linear, TransformedModel

GRADIENT_CHECK = "zero or non-finite gradients"


def quantize_pixels(images):
    return (images * 255).round() / 255


def shatter_gradient(images):
    """Return the same values with an uninformative gradient."""
    oscillation = torch.sin(images * 1e4)
    return images.detach() + oscillation - oscillation.detach()


DEFECTS = {
    "logits scaled by 1000": ({"postprocess": lambda logits: logits * 1000}, {GRADIENT_CHECK}),
    "softmax output": ({"postprocess": lambda logits: logits.softmax(dim=1)}, {"probabilities as logits"}),
    "zero-gradient layer": ({"preprocess": lambda images: images.detach()}, {GRADIENT_CHECK, "gradient-free attack"}),
    "detached logits": ({"postprocess": lambda logits: logits.detach()}, {GRADIENT_CHECK}),
    "quantized input": ({"preprocess": quantize_pixels}, {GRADIENT_CHECK, "gradient-free attack"}),
    "added noise": ({"preprocess": lambda images: images + 0.02 * torch.randn_like(images)}, {"random outputs"}),
    "non-finite gradient": ({"preprocess": lambda images: images + (images - images).sqrt()}, {GRADIENT_CHECK}),
    "shattered gradient": ({"preprocess": shatter_gradient}, {"uninformative gradients", "gradient-free attack"}),
    "constant output": ({"postprocess": lambda logits: logits * 1e-9 + torch.arange(5.0)}, {"huge budget"}),
}


def get_failed_checks(results):
    return {check["name"] for check in results["checks"] if not check["passed"]}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("defect", DEFECTS)
def test_injected_defect_fails_expected_checks(defect, norm):
    options, expected = DEFECTS[defect]
    if (defect, norm) == ("shattered gradient", "l2"):
        # The low-margin refinement breaks some of the few images that the Square attack could.
        expected = expected - {"gradient-free attack"}
    model = Linear()
    results = evaluate_robustness(
        TransformedModel(model, **options), model.sample(), norm=norm, eps={"linf": 0.06, "l2": 0.9}[norm]
    )
    assert expected <= get_failed_checks(results)
    assert results["reliable"] is False


def quantize_straight_through(images):
    return images + (quantize_pixels(images) - images).detach()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("options", "is_informative"),
    [
        ({"preprocess": shatter_gradient}, False),
        ({"preprocess": lambda images: 2 * images.detach() - images}, False),
        ({"preprocess": quantize_straight_through}, True),
        ({"postprocess": lambda logits: logits * 1e-3}, True),
    ],
    ids=["shattered", "reversed", "straight-through", "small logits"],
)
def test_uninformative_gradient_is_detected_at_an_eps_that_no_attack_breaks(options, is_informative, seed):
    model = Linear(seed=seed)
    results = evaluate_robustness(TransformedModel(model, **options), model.sample(16, seed), norm="l2", eps=1e-4)
    assert results["num_robust"] == results["num_correct"]
    assert ("uninformative gradients" not in get_failed_checks(results)) == is_informative


def test_scaled_logits_defeat_pgd_but_not_strong_level():
    model = Linear()
    rows, scaled = model.sample(), TransformedModel(model, postprocess=lambda logits: logits * 1000)
    pgd, strong = (evaluate_robustness(scaled, rows, level=level) for level in ("pgd", "strong"))
    assert strong["num_robust"] == model.is_robust(rows, "linf", 8 / 255).sum() < pgd["num_robust"]
    assert pgd["reliable"] is None and "PGD alone overstates" in format_summary(pgd)


@pytest.mark.parametrize("family", ["vit", "swin", "resnet"])
def test_model_without_gradient_masking_passes_all_checks(backbone, tmp_path, family):
    trainer = tiny.make_trainer(backbone(family), tmp_path, "full", "roli", max_steps=30, learning_rate=3e-3, bf16=True)
    trainer.train()
    results = trainer.evaluate_robustness(tiny.make_color_dataset(18, seed=1))
    assert results["num_robust"] > 12 and results["search_precision"] == "bf16"
    assert len(results["checks"]) == 6 and not get_failed_checks(results) and results["reliable"] is True


def test_failed_check_precedes_metrics_in_summary_report_and_card(backbone, tmp_path):
    trainer = tiny.make_trainer(backbone(), tmp_path, "linear", "roli")
    trainer.train()
    trainer.model.classifier.weight.data *= 1e4
    trainer.model.classifier.bias.data *= 1e4
    trainer.save_model()
    results = trainer.evaluate_robustness(tiny.make_color_dataset(9, seed=1))
    assert format_summary(results).startswith("UNRELIABLE: The input gradient was zero")
    assert json.loads((tmp_path / "results.json").read_text())["reliable"] is False
    for page in ("README.md", "report.html"):
        text = (tmp_path / page).read_text()
        assert text.index("UNRELIABLE") < text.index("Robust accuracy") < text.index("(unreliable)")
