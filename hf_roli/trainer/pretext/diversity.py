"""The ensemble's diversity term (Chen et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_RIDGE = 1e-5


def compute_diversity(losses: Sequence[Tensor], images: Sequence[Tensor]) -> Tensor:
    """Compute log det(G'G): near zero if the tasks' unit input gradients G are orthogonal, and negative if not.

    Args:
        losses: Each task's losses, of shape `(batch,)`.
        images: Each task's input.

    Returns:
        Shape `(batch,)`.
    """
    gradients = torch.autograd.grad([loss.sum() for loss in losses], images, create_graph=True)
    with torch.autocast(images[0].device.type, enabled=False):
        units = F.normalize(torch.stack([gradient.flatten(1) for gradient in gradients], dim=1), dim=2)
        ridge = _RIDGE * torch.eye(len(losses), dtype=units.dtype, device=units.device)
        log_determinant: Tensor = torch.linalg.slogdet(units @ units.mT + ridge).logabsdet
    return log_determinant
