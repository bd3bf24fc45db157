"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from hf_roli.utils.modes import enable_gradients_for, get_trainable_parameters


def perturb_weights(model: nn.Module, compute_loss: Callable[[], Tensor], gamma: float, undo: ExitStack) -> None:
    """Move each trainable tensor along the gradient of the loss.

    Args:
        model: The model to perturb in place.
        compute_loss: Runs the model and returns the loss.
        gamma: The step's norm relative to the tensor's norm.
        undo: Restores the weights when it is closed.
    """
    trainable = list(get_trainable_parameters(model).values())
    with enable_gradients_for(model, trainable):
        gradients = torch.autograd.grad(compute_loss(), trainable)
    with torch.no_grad():
        for parameter, gradient in zip(trainable, gradients, strict=True):
            # Subtracting the step again would not restore the same bits.
            undo.callback(parameter.detach().copy_, parameter.clone())
            parameter.add_(gradient * (gamma * parameter.norm() / (gradient.norm() + 1e-20)))
