"""The smallest eps that breaks each sample, derived from the perturbation that was found at the evaluated eps."""

import torch
from torch import Tensor

from hf_roli.attacks.task import compute_targeted_losses, is_correct
from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.evaluation.context import EvaluationContext

_SMALLER_EPS_FACTORS, _LARGER_EPS_FACTORS = (0.5, 0.25), (1.5, 2.0)
# Frank-Wolfe step sizes. Rescaling alone overestimates the accuracy of a non-robust model by several points.
_STEP_SIZES = (1.0, 0.5, 0.25, 0.25, 0.25)
_TARGET_COUNT = 2
# A sample takes no further step once the first-order gain is below this fraction of its margin.
_MIN_GAIN_FRACTION = 0.5


def list_curve_eps(threat: Threat) -> list[float]:
    """Return the eps values of the accuracy curve around `threat`, ascending. For a union, multiples of each eps."""
    factors = sorted((0.0, 1.0, *_SMALLER_EPS_FACTORS, *_LARGER_EPS_FACTORS))
    if not isinstance(threat, ThreatModel):
        return factors
    return sorted({eps for factor in factors if (eps := threat.eps * factor) < threat.geometry.eps_limit})


def find_breaking_eps(
    context: EvaluationContext, threat: ThreatModel, images: Tensor, labels: Tensor, adversarial: Tensor, broken: Tensor
) -> list[float | None]:
    """Shrink the perturbations of broken samples while they stay adversarial, and enlarge the others until they are.

    Args:
        context: The models.
        threat: The evaluated threat model.
        images: The clean images, of shape `(batch, channels, height, width)`.
        labels: Class ids of shape `(batch,)`.
        adversarial: An attack's output under `threat`.
        broken: Whether the reference model misclassifies each of `adversarial`.

    Returns:
        For each sample, the smallest of `list_curve_eps` at which the reference model misclassified it, or `None`.
    """
    breaking_eps = [threat.eps if is_broken else None for is_broken in broken.tolist()]
    for factors, is_shrinking in ((_SMALLER_EPS_FACTORS, True), (_LARGER_EPS_FACTORS, False)):
        rows = (broken == is_shrinking).nonzero().flatten()
        candidates, previous_factor = adversarial[rows], 1.0
        for factor in factors:
            if not len(rows) or threat.eps * factor >= threat.geometry.eps_limit:
                break
            scaled_threat, clean = threat.scale_eps(factor), images[rows]
            # A patch keeps its content, and is cropped or gets room to grow.
            if threat.geometry.is_convex:
                candidates = clean + (candidates - clean) * factor / previous_factor
            rescaled = scaled_threat.sanitize(candidates, clean)
            candidates, succeeded = _refine_candidates(context, scaled_threat, clean, labels[rows], rescaled)
            for row in rows[succeeded].tolist():
                breaking_eps[row] = scaled_threat.eps
            is_undecided = succeeded == is_shrinking
            rows, candidates, previous_factor = rows[is_undecided], candidates[is_undecided], factor
    return breaking_eps


def _refine_candidates(
    context: EvaluationContext, threat: ThreatModel, images: Tensor, labels: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `start`, with any adversarial example that a few steps from it reach, and which are misclassified."""
    logits, best = context.reference_model(start), start.clone()
    broken = ~is_correct(logits, labels)
    target_count = min(_TARGET_COUNT, logits.shape[1] - 1) if context.uses_gradients else 0
    for targets in logits.scatter(1, labels[:, None], -torch.inf).topk(target_count).indices.T:
        rows = (~broken).nonzero().flatten()
        candidates = start[rows]
        for step_size in _STEP_SIZES:
            if not len(rows):
                break
            with torch.enable_grad():
                logits = context.surrogate_model(candidates.requires_grad_())
                losses = compute_targeted_losses(logits, labels[rows], targets[rows])
                (gradient,) = torch.autograd.grad(losses.sum(), candidates)
            clean, candidates = images[rows], candidates.detach()
            if threat.geometry.is_convex:
                direction = threat.geometry.maximize_linear(gradient, clean, threat.eps) - candidates
            else:
                direction = (threat.ascend(candidates, clean, gradient, step_size) - candidates) / step_size
            gains = (direction * gradient).flatten(1).sum(dim=1)
            candidates = threat.sanitize(candidates + step_size * direction, clean)
            # Only a candidate that may have crossed the decision boundary is worth a pass of the reference model.
            is_promising = losses + step_size * gains >= 0
            if is_promising.any():
                tested = rows[is_promising]
                succeeded = ~is_correct(context.reference_model(candidates[is_promising]), labels[tested])
                broken[tested], best[tested[succeeded]] = succeeded, candidates[is_promising][succeeded]
            is_active = ~broken[rows] & (gains > -_MIN_GAIN_FRACTION * losses)
            rows, candidates = rows[is_active], candidates[is_active]
    return best, broken
