"""The mode, gradient state and precision that a model is attacked and evaluated in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor, nn


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Get the parameters of `model` that require a gradient, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@contextmanager
def freeze_model(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode without weight gradients, and restore both afterwards.

    torchattacks leaves the whole model in one mode, and some attacks write to `.grad`.
    """
    training = [module for module in model.modules() if module.training]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for module in training:
        module.training = False
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def enable_gradients_for(model: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Freeze `model` except `parameters`, for `autograd.grad`; `backward` would fire the hooks of DDP."""
    with freeze_model(model):
        for parameter in parameters:
            parameter.requires_grad_(True)
        yield


class _PrecisionSwitch(Protocol):
    fp32_precision: str


_get_precision_switches = attrgetter("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.matmul")


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make CUDA compute fp32 exactly within the context. By default it rounds convolutions to 10 bits.

    torch has two sets of switches, and reading the older set raises while they disagree. Inductor and users read it,
    so both are changed and restored.
    """
    cudnn = torch.backends.cudnn
    backends: list[_PrecisionSwitch] = list(_get_precision_switches(torch.backends))
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        allow_tf32 = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        allow_tf32 = True

    def configure(matmul: str, convolution: bool, values: Sequence[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolution
        for backend, value in zip(backends, values, strict=True):
            # "none" inherits the global switch, which should keep its effect.
            backend.fp32_precision = "none"
            if backend.fp32_precision != value:
                backend.fp32_precision = value

    configure("highest", False, ["ieee"] * len(backends))
    try:
        yield
    finally:
        configure(matmul_precision, allow_tf32, precisions)


class PrecisionWrapper(nn.Module):
    """Runs `model` under bf16 autocast if `bf16`, and otherwise in fp32 whatever the caller's autocast state.

    fp16 is not offered: without loss scaling its input gradients underflow, which would be gradient masking.
    """

    def __init__(self, model: nn.Module, *, bf16: bool) -> None:
        super().__init__()
        self.model, self.dtype = model, torch.bfloat16 if bf16 else torch.float32
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        # A CUDA graph cannot be captured with the cache on.
        enabled = self.dtype != torch.float32
        autocast = torch.autocast(images.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)
        with autocast, disable_tf32() if images.is_cuda else nullcontext():
            outputs: Tensor = self.model(images)
        return outputs.float()
