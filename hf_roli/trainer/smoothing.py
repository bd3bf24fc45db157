"""Validation of a run that trains for randomized smoothing."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

from hf_roli.attacks.task import compute_losses
from hf_roli.smoothing.classifier import build_executor

VALIDATION_DRAWS = 32


def validate_smoothed(
    model: nn.Module, images: Tensor, labels: Tensor, sigma: float, radius: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate the smoothed classifier's accuracy and certified accuracy from a few noisy copies. It proves nothing.

    Args:
        model: Maps pixels to logits.
        images: `[0, 1]` pixels of shape `(batch, channels, height, width)`.
        labels: Class ids of shape `(batch,)`.
        sigma: The standard deviation of the noise.
        radius: The L2 radius to certify.

    Returns:
        The logarithm of the mean class probabilities, of shape `(batch, classes)`; the label where its fraction of the
        votes would certify `radius`, and -1 elsewhere; and each image's mean cross-entropy under noise.
    """
    executor = build_executor(model, bf16=False)
    draws = torch.stack([executor(images + sigma * torch.randn_like(images)) for _ in range(VALIDATION_DRAWS)])
    vote_fractions = (draws.argmax(dim=2) == labels).float().mean(dim=0)
    certified = torch.where(vote_fractions >= NormalDist().cdf(radius / sigma), labels, -1)
    losses = torch.stack([compute_losses(logits, labels) for logits in draws]).mean(dim=0)
    return draws.log_softmax(dim=2).logsumexp(dim=0).log_softmax(dim=1), certified, losses
