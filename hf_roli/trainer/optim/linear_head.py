"""Fitting a linear head to fixed features."""

import warnings

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from hf_roli.attacks.task import compute_losses

_Array = NDArray[np.float64]
# scikit-learn keeps several float64 arrays of images x classes.
_MAX_LOGIT_COUNT = 2e7
_CALIBRATION_SAMPLE_COUNT = 512


def get_max_fit_samples(class_count: int) -> int:
    """Get how many images suffice to fit a head with `class_count` classes."""
    return max(4096, 16 * class_count)


def fit_linear_head(features: Tensor, labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Fit a strongly regularized logistic regression or, for very many images and classes, a discriminant.

    Args:
        features: Shape `(images, features)`, on the CPU.
        labels: Shape `(images,)`.
        class_count: The number of logits. A single one is the second class's minus the first's.

    Returns:
        The float64 weight of shape `(classes, features)`, and the bias.
    """
    weight, bias = _solve(features.double().numpy(), labels.numpy(), max(class_count, 2))
    if class_count == 1:
        weight, bias = np.diff(weight, axis=0), np.diff(bias)
    return torch.from_numpy(weight), torch.from_numpy(bias)


def _solve(features: _Array, labels: NDArray[np.int64], class_count: int) -> tuple[_Array, _Array]:
    # The feature scale differs a hundredfold between backbones; at a fixed norm, one penalty suits all.
    # The norm is small, so the penalty is strong: a closer fit relies on non-robust features.
    mean = features.mean(axis=0)
    scale = np.linalg.norm(features - mean, axis=1).mean() * 2 or 1.0
    is_large = len(features) * class_count > _MAX_LOGIT_COUNT
    classes, class_indices = np.unique(labels, return_inverse=True)
    coefficients, intercepts = (_fit_discriminant if is_large else _fit_logistic)(
        (features - mean) / scale, class_indices
    )
    coefficients = coefficients / scale
    # A class without images starts with a low probability.
    weight, bias = np.zeros((class_count, features.shape[1])), np.full(class_count, intercepts.min() - 5)
    weight[classes], bias[classes] = coefficients, intercepts - coefficients @ mean
    return weight, bias


def _fit_logistic(features: _Array, labels: NDArray[np.int64]) -> tuple[_Array, _Array]:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = LogisticRegression(max_iter=200).fit(features, labels)
    if len(fit.classes_) == 2:
        # scikit-learn gives only the difference between the two logits.
        return np.vstack([-fit.coef_, fit.coef_]) / 2, np.hstack([-fit.intercept_, fit.intercept_]) / 2
    return fit.coef_, fit.intercept_


def _fit_discriminant(features: _Array, labels: NDArray[np.int64]) -> tuple[_Array, _Array]:
    """Shrunken linear discriminant analysis, whose memory does not grow with images x classes."""
    counts = np.bincount(labels)
    means = np.zeros((len(counts), features.shape[1]))
    np.add.at(means, labels, features)
    means /= counts[:, None]
    covariance = (features.T @ features - (means.T * counts) @ means) / len(features)
    shrinkage = np.square(features).mean() + 1e-12
    coefficients = np.linalg.solve(covariance + shrinkage * np.eye(len(covariance)), means.T).T
    intercepts = -(coefficients * means).sum(axis=1) / 2
    # Its logits are overconfident, so fit their temperature, under label smoothing since the images are the same.
    sample = slice(None, None, len(features) // _CALIBRATION_SAMPLE_COUNT + 1)
    logits, targets = torch.from_numpy(features[sample] @ coefficients.T + intercepts), torch.from_numpy(labels[sample])
    factor = min(
        (2.0**-power for power in range(-2, 10)), key=lambda f: compute_losses(f * logits, targets, 0.2).mean().item()
    )
    return factor * coefficients, factor * intercepts
