"""A short targeted attack for validation, which gradient masking misleads less than PGD on the cross-entropy."""

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack

from hf_roli.attacks.task import compute_margins
from hf_roli.attacks.threat_models import ThreatModel

# The iterations for the likeliest wrong class, the next one, and so on: for any image, and then for a low margin.
_STEP_COUNTS, _LOW_MARGIN_STEP_COUNTS = (4, 3, 3), (3, 3, 3)
_REFINEMENT_STEPS = 10
# Margins as fractions of the decrease so far. The reference model may round a slightly negative margin up.
_BROKEN_FRACTION, _LOW_MARGIN_FRACTION = -0.02, 0.2


class TargetedMarginAttack(Attack):
    """Ascends the logit difference towards each of the likeliest wrong classes, with a linearly decaying step.

    A broken image skips the remaining classes. That pays for more classes and a refinement where the margin is low.

    Args:
        model: Maps `[0, 1]` pixels to logits.
        threat: The norm and eps.
    """

    def __init__(self, model: nn.Module, threat: ThreatModel) -> None:
        super().__init__("TargetedMarginAttack", model)
        self.threat = threat

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return, for each of `images`, the iterate with the lowest margin of its class in `labels`."""
        with torch.no_grad():
            logits = self.get_logits(images)
        ranking = logits.scatter(1, labels[:, None], -torch.inf).argsort(dim=1, descending=True)[:, :-1]
        clean_margins, runner_up = compute_margins(logits, labels)
        best, best_margins = images.clone(), clean_margins.clone()

        def select_rows(max_fraction: float) -> Tensor:
            fractions = best_margins / (clean_margins - best_margins)
            return ((fractions > _BROKEN_FRACTION) & (fractions <= max_fraction)).nonzero().flatten()

        def attack_rows(rows: Tensor, start: Tensor, targets: Tensor, step_count: int, first_step_size: float) -> None:
            clean, adversarial, classes = images[rows], start[rows], torch.stack([labels, targets], dim=1)[rows]
            for step in range(step_count + 1) if len(rows) else ():
                is_last = step == step_count
                with torch.set_grad_enabled(not is_last):
                    logits = self.get_logits(adversarial.requires_grad_(not is_last))
                    objective = logits.gather(1, classes).diff(dim=1).sum()
                margins, nearest = compute_margins(logits.detach(), classes[:, 0])
                is_lower = margins < best_margins[rows]
                for stored, new in ((best, adversarial.detach()), (best_margins, margins), (runner_up, nearest)):
                    stored[rows[is_lower]] = new[is_lower]
                if not is_last:
                    (gradient,) = torch.autograd.grad(objective, adversarial)
                    step_size = first_step_size * (1 - step / step_count)
                    adversarial = self.threat.ascend(adversarial.detach(), clean, gradient, step_size)

        for rank, step_count in enumerate((*_STEP_COUNTS, *_LOW_MARGIN_STEP_COUNTS)[: ranking.shape[1]]):
            max_fraction = torch.inf if rank < len(_STEP_COUNTS) else _LOW_MARGIN_FRACTION
            # The first run takes every image, so that the adversarial loss also grows for the misclassified ones.
            rows = select_rows(max_fraction) if rank else torch.arange(len(images), device=images.device)
            attack_rows(rows, images, ranking[:, rank], step_count, 2.0)
        attack_rows(select_rows(_LOW_MARGIN_FRACTION), best, runner_up, _REFINEMENT_STEPS, 1.0)
        return best
