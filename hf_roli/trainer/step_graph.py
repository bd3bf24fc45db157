"""Replays a training step's augmentation, attack, loss and backward pass as one CUDA graph."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from hf_roli.acceleration.graph_cache import GraphCache
from hf_roli.trainer.data import Inputs


class StepGraph:
    """Has one graph per batch shape and attack. `Trainer` calls the optimizer afterwards, and Muon has its own graph.

    Args:
        model: The trained model, on a CUDA device.
        compute_loss: Maps a batch to the loss, scaled for gradient accumulation. Every value that changes between steps
            must be a tensor that is updated in place.
    """

    def __init__(self, model: nn.Module, compute_loss: Callable[[Inputs], Tensor]) -> None:
        self._model, self._parameters, self._compute_loss = model, list(model.parameters()), compute_loss
        self._graphs = GraphCache(self._parameters[0].device, "Training steps")

    def run(self, inputs: Inputs, settings: Hashable) -> Tensor:
        """Compute a batch's loss, and add its gradients to the parameters' `.grad`.

        Args:
            inputs: The batch, on the device.
            settings: The Python values that the step depends on.

        Returns:
            The detached loss.
        """
        trainable, names = [parameter for parameter in self._parameters if parameter.requires_grad], tuple(inputs)

        def compute_outputs(values: Sequence[Tensor]) -> list[Tensor]:
            self._model.train()
            loss = self._compute_loss(dict(zip(names, values, strict=True)))
            gradients = torch.autograd.grad(loss, trainable, materialize_grads=True)
            return [loss.detach(), *(gradient.contiguous() for gradient in gradients)]

        loss, *gradients = self._graphs.run(compute_outputs, list(inputs.values()), (settings, names, len(trainable)))
        if trainable[0].grad is None:
            # The next replay overwrites its outputs, so accumulation needs a copy.
            for parameter, gradient in zip(trainable, torch._foreach_mul(gradients, 1), strict=True):
                parameter.grad = gradient
        else:
            torch._foreach_add_([p.grad for p in trainable if p.grad is not None], gradients)
        return loss.clone()
