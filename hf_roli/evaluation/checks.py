"""Checks for gradient masking (Athalye et al., 2018)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_roli.attacks.task import compute_losses, compute_margins, is_probability
from hf_roli.data.splits import subsample_evenly
from hf_roli.evaluation.attacks import (
    LONG_APGD,
    PATCH_SEARCH,
    SHORT_APGD,
    SHORT_PATCH_RANDOM_SEARCH,
    SHORT_SQUARE,
    TARGETED_PATCH,
    AttackStage,
)
from hf_roli.evaluation.cascade import CascadeState, run_stage
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.results import AttackResult, Check

_SAMPLE_COUNT = 16
# Fractions of the eps that reaches every image. APGD's step size grows with eps, so the smaller values find
# adversarial examples that the largest overshoots.
_DIAMETER_FRACTIONS = (0.25, 0.5, 0.99)
# A gradient that is only noise outperforms this many random directions on one image in eight.
_RANDOM_DIRECTION_COUNT = 3
# One level of an 8-bit image, so that a step survives quantization.
_PROBE_STEP_SIZE = 1 / 255


def check_model(context: EvaluationContext) -> list[Check]:
    """Check the outputs of the model in `context` on a subset of the samples, and its gradients if they are used."""

    def check_batch(images: Tensor, _: Tensor) -> list[list[bool]]:
        # In an ensemble's output, one member's gradient would hide another member's zero gradient.
        models = context.reference_model, *context.members
        detect = _detect_anomalies if context.uses_gradients else _detect_score_anomalies
        return torch.stack([detect(model, images) for model in models]).any(dim=0).tolist()

    indices = subsample_evenly(range(len(context.images)), _SAMPLE_COUNT)
    rows, _ = context.map_samples("Gradient masking checks", check_batch, seed_key="Checks", indices=indices)
    (random_count, *counts), total = map(sum, zip(*rows, strict=True)), len(rows)
    random_check = _build_check(
        "random outputs",
        random_count > 0,
        f"Two forward passes gave different outputs for {random_count} of {total} images",
        "The attacks assume a deterministic model: disable its noise or dropout.",
    )
    if not context.uses_gradients:
        finding = f"A small perturbation left the scores unchanged for {counts[0]} of {total} images"
        diagnosis = "A score-based attack gets no signal from labels, or from rounded or saturated scores."
        return [random_check, _build_check("constant scores", counts[0] > total / 10, finding, diagnosis)]
    probability_count, zero_count, non_finite_count, uninformative_count = counts
    return [
        random_check,
        _build_check(
            "probabilities as logits",
            probability_count == total,
            f"The outputs were probabilities for {probability_count} of {total} images",
            "The attacks require logits: remove the final softmax.",
        ),
        _build_check(
            "zero or non-finite gradients",
            non_finite_count > 0 or zero_count > total / 10,
            f"The input gradient was zero for {zero_count} and not finite for {non_finite_count} of {total} images",
            "Gradient attacks fail on those: look for very large logits, quantization or a detached layer.",
        ),
        _build_check(
            "uninformative gradients",
            uninformative_count > total / 2,
            f"A random step changed the margin more than a gradient step for {uninformative_count} of {total} images",
            "Gradient attacks follow noise: look for a custom backward pass, or for layers that oscillate.",
        ),
    ]


def check_attacks(context: EvaluationContext, state: CascadeState) -> tuple[list[Check], CascadeState]:
    """Check on a subset of the robust samples that the gradient attacks did not fail for masked gradients.

    Args:
        context: The models and samples.
        state: The outcome of the attacks.

    Returns:
        The checks, and the state after the gradient-free attack.
    """
    is_patch = state.threat.norm == "patch"
    stage, name = (SHORT_PATCH_RANDOM_SEARCH, "A random search") if is_patch else (SHORT_SQUARE, "The Square attack")
    state = run_stage(context, state, stage, subsample_evenly(state.robust, _SAMPLE_COUNT))
    broken_count, attacked_count = state.attacks[-1]["broken"], state.attacks[-1]["attacked"]
    gradient_free_check = _build_check(
        "gradient-free attack",
        broken_count > attacked_count / 10,
        f"{name} broke {broken_count} of {attacked_count} images that were robust to the other attacks",
        "A gradient-free attack should be weaker than gradient attacks, so the gradients are masked.",
    )
    stages = (TARGETED_PATCH, PATCH_SEARCH) if is_patch else (SHORT_APGD, LONG_APGD)
    return [gradient_free_check, _check_unbounded_attack(context, state, stages)], state


def check_convergence(escalation: AttackResult) -> Check:
    """Check that the longer attack, whose result is `escalation`, broke few of the samples that shorter ones left."""
    name, broken_count, attacked_count = escalation["name"], escalation["broken"], escalation["attacked"]
    return _build_check(
        "convergence",
        broken_count > attacked_count / 10,
        f"A longer attack ({name}) broke {broken_count} of {attacked_count} images that were robust to the short ones",
        "Still longer attacks may break more: evaluate at --level autoattack, or train with more --attack_steps.",
    )


def _build_check(name: str, failed: bool, finding: str, diagnosis: str) -> Check:
    return Check(name=name, passed=not failed, detail=f"{finding}. {diagnosis}" if failed else f"{finding}.")


def _is_random(model: nn.Module, images: Tensor, logits: Tensor) -> Tensor:
    is_different: Tensor = (model(images) - logits).abs().amax(dim=1) > 1e-3 * logits.nan_to_num(0, 0, 0).std(
        dim=1
    ) + 1e-6
    return is_different


def _is_uninformative(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Test whether a random step changes the margin, in either direction, by more than a gradient step lowers it."""
    with torch.enable_grad():
        margins, _ = compute_margins(model(images.requires_grad_()), labels)
        (gradient,) = torch.autograd.grad(margins.sum(), images)

    def compute_decrease(direction: Tensor) -> Tensor:
        perturbed = (images - _PROBE_STEP_SIZE * direction.nan_to_num(0).sign()).clamp(0.0, 1.0)
        return margins - compute_margins(model(perturbed), labels)[0]

    changes = torch.stack([compute_decrease(torch.randn_like(images)) for _ in range(_RANDOM_DIRECTION_COUNT)])
    return compute_decrease(gradient) < changes.abs().amax(dim=0)


def _detect_anomalies(model: nn.Module, images: Tensor) -> Tensor:
    """Return flags of shape `(batch, 5)`: random outputs, probabilities, a zero, non-finite, uninformative gradient."""
    with torch.enable_grad():
        logits = model(images.requires_grad_())
        # The prediction is the label, because the loss saturates only where the model is confident in the label.
        labels = logits.argmax(dim=1)
        (gradient,) = torch.autograd.grad(compute_losses(logits, labels).sum(), images)
    flags = (
        _is_random(model, images, logits),
        is_probability(logits),
        (gradient == 0).flatten(1).all(dim=1),
        ~gradient.isfinite().flatten(1).all(dim=1),
        _is_uninformative(model, images, labels),
    )
    return torch.stack(flags, dim=1)


def _detect_score_anomalies(model: nn.Module, images: Tensor) -> Tensor:
    """Return flags of shape `(batch, 2)`: random outputs, and outputs that a perturbation does not change."""
    scores, perturbed = model(images), (images + torch.randn_like(images).sign() * (2 / 255)).clamp(0.0, 1.0)
    return torch.stack([_is_random(model, images, scores), (model(perturbed) == scores).all(dim=1)], dim=1)


def _check_unbounded_attack(context: EvaluationContext, state: CascadeState, stages: Sequence[AttackStage]) -> Check:
    # Only robust samples are informative: the others are already broken at a smaller eps.
    indices = subsample_evenly(state.robust, _SAMPLE_COUNT)
    state = replace(state, robust={index: state.correct[index] for index in indices})
    diameter = state.threat.geometry.compute_diameter(context.load_batch([0])[0].numel())
    for stage in stages:
        for fraction in _DIAMETER_FRACTIONS:
            threat = replace(state.threat, eps=fraction * diameter)
            state = run_stage(context, replace(state, threat=threat), stage, keep_evidence=False)
    return _build_check(
        # Stored in results.json.
        "huge budget",
        bool(state.robust),
        f"{len(state.robust)} of {len(indices)} images were robust at an eps that allows almost any image",
        "Either the gradients are masked, or the model's prediction is constant.",
    )
