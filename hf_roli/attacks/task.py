"""Single-label classification: the loss, the margin and the success criterion that training and evaluation share."""

import torch
from torch import Tensor
from torch.nn import functional as F


def compute_losses(logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Compute the cross-entropy of each sample.

    Args:
        logits: Shape `(batch, classes)`.
        targets: Class ids of shape `(batch,)`, or class probabilities of shape `(batch, classes)`.
        label_smoothing: The probability mass that is spread uniformly over the classes.

    Returns:
        Shape `(batch,)`.
    """
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)


def compute_targeted_losses(logits: Tensor, labels: Tensor, target_classes: Tensor) -> Tensor:
    """Compute the target class's logit minus the true class's. It cannot saturate, and needs only two classes.

    Args:
        logits: Shape `(batch, classes)`.
        labels: Class ids of shape `(batch,)`.
        target_classes: Incorrect class ids of shape `(batch,)`.

    Returns:
        Shape `(batch,)`.
    """
    return (logits.gather(1, target_classes[:, None]) - logits.gather(1, labels[:, None])).squeeze(1)


def compute_kl_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Compute `KL(softmax(reference) || softmax(logits))` of each sample.

    Args:
        logits: Shape `(batch, classes)`.
        reference: Logits of the same shape.

    Returns:
        Shape `(batch,)`.
    """
    return F.kl_div(logits.log_softmax(dim=1), reference.log_softmax(dim=1), reduction="none", log_target=True).sum(1)


def compute_margins(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the true class's logit minus the largest other logit.

    Args:
        logits: Shape `(batch, classes)`.
        labels: Class ids of shape `(batch,)`.

    Returns:
        The margins and the runner-up classes, each of shape `(batch,)`.
    """
    runner_up_logits, runner_up_classes = logits.scatter(1, labels[:, None], -torch.inf).max(dim=1)
    return logits.gather(1, labels[:, None]).squeeze(1) - runner_up_logits, runner_up_classes


def is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """Test each prediction. Logits that contain NaN count as incorrect.

    Args:
        logits: Shape `(batch, classes)`.
        labels: Class ids of shape `(batch,)`.

    Returns:
        A boolean mask of shape `(batch,)`.
    """
    return (logits.argmax(dim=1) == labels) & ~logits.isnan().any(dim=1)


def is_probability(scores: Tensor) -> Tensor:
    """Return a mask of shape `(batch,)` of the rows of `scores` that are non-negative and sum to 1."""
    return (scores >= 0).all(dim=1) & ((scores.sum(dim=1) - 1).abs() < 1e-3)


def convert_to_logits(scores: Tensor) -> Tensor:
    """Return `scores` with the logarithm of each row of probabilities, whose differences would saturate."""
    return torch.where(is_probability(scores)[:, None], scores.clamp(min=1e-37).log(), scores)
