"""CPU kernel overrides: unfused attention, and activations that compile to faster code."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np
import torch
from torch import Size, Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from hf_roli.utils.modes import freeze_model


class AutogradContext(Protocol):
    """The `ctx` of a `torch.autograd.Function`. torch's `FunctionCtx` does not declare `saved_tensors`."""

    saved_tensors: tuple[Tensor, ...]
    save_for_backward: Callable[..., None]


class _AttentionScores(torch.autograd.Function):
    """`query @ key.mT`. Autograd's own key gradient is transposed, and making it contiguous is slow."""

    @staticmethod
    def forward(ctx: AutogradContext, query: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(query, key)
        return query @ key.mT

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, Tensor]:
        query, key = ctx.saved_tensors
        return gradient @ key, gradient.mT @ query


# Swin masks with -100, whose exponential is subnormal and makes attention six times as slow. A lower mask gives 0.
_SUBNORMAL_EXPONENT = -80


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention as separate matmuls: in bf16 the fused kernel's backward takes several times as long."""
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = torch.where(attn_mask < _SUBNORMAL_EXPONENT, attn_mask + 2 * _SUBNORMAL_EXPONENT, attn_mask)
    if value.dtype != torch.bfloat16 or is_causal or enable_gqa or getattr(attn_mask, "dtype", None) == torch.bool:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = _AttentionScores.apply(query.to(value.dtype).contiguous(), key.to(value.dtype).contiguous())
    weights = (scores if attn_mask is None else scores + attn_mask).softmax(dim=-1).to(value.dtype)
    return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value


def _convolve_one_pixel(
    pixel: Tensor, weight: Tensor, bias: Tensor | None, stride: Size, padding: Size, dilation: Size, groups: int
) -> Tensor:
    """Apply only the kernel's center: oneDNN's strided bf16 gradient of a 1 x 1 input is uninitialized memory."""
    center = tuple(side // 2 for side in weight.shape[2:])
    if (padding, dilation) != (center, (1, 1)) or not weight.shape[2:].numel() % 2:
        return F.conv2d(pixel, weight, bias, stride, padding, dilation, groups)
    return F.conv2d(pixel, weight[:, :, center[0], center[1], None, None], bias, groups=groups)


def has_strided_convolution_on_one_pixel(model: nn.Module, images: Tensor) -> bool:
    """Detect a model whose bf16 gradient on a CPU is correct only under `CpuKernels`.

    Args:
        model: From `[0, 1]` pixels to logits.
        images: Sample input, `(batch, 3, height, width)`.

    Returns:
        Whether a strided convolution receives a 1 x 1 feature map.
    """
    sizes = []
    with ExitStack() as hooks, freeze_model(model), torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and module.stride != (1, 1):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[2:])))
        model(images)
    return (1, 1) in sizes


# For |x| above this, GELU equals ReLU to within 2e-4.
_GELU_CUTOFF = 4.0


def _fit_polynomial(function: Callable[[float], float], term_count: int = 8) -> list[float]:
    """Fit p in `1/2 + t p(t^2)`, with `t = x / _GELU_CUTOFF`, constrained to exactly 0 and 1 at the cutoffs."""
    t = np.cos(np.linspace(0, np.pi / 2, 200))
    values = np.array([function(x) for x in t * _GELU_CUTOFF]) - 0.5
    values[0], weights = 0.5, np.where(t == 1, 1e4, 1.0)
    return list(np.polynomial.polynomial.polyfit(t, values, range(1, 2 * term_count, 2), w=weights)[:0:-2].tolist())


def _normal_cdf(x: float) -> float:
    return (1 + math.erf(x / math.sqrt(2))) / 2


_GELU_GATE = _fit_polynomial(_normal_cdf)
_GELU_DERIVATIVE = _fit_polynomial(lambda x: _normal_cdf(x) + x * math.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _evaluate_polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    t = (x.float() * (1 / _GELU_CUTOFF)).clamp(-1, 1)
    square = t * t
    total = coefficients[0] * square + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * square + coefficient
    return 0.5 + t * total


class PolynomialGelu(torch.autograd.Function):
    """GELU to about the precision of bf16. Compiled, it takes half the time of `erf`."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return (x * _evaluate_polynomial(x, _GELU_GATE)).to(x.dtype)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> Tensor:
        return (gradient * _evaluate_polynomial(ctx.saved_tensors[0], _GELU_DERIVATIVE)).to(gradient.dtype)


class _Relu(torch.autograd.Function):
    """ReLU that saves its output. For `F.relu`, Inductor saves a boolean mask, which is slow to write and read."""

    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor) -> Tensor:
        output = x.clamp(min=0)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0].sign()


class CpuKernels(TorchFunctionMode):
    """Substitutes this module's operations for torch's within the context, in a model from any library.

    Args:
        approximate: Also replace GELU and ReLU in compiled code. Only for the surrogate.
    """

    def __init__(self, *, approximate: bool) -> None:
        super().__init__()
        self.approximate = approximate

    def __torch_function__(self, func: Callable[..., object], _: object, args: Any = (), kwargs: Any = None) -> object:
        if func is F.scaled_dot_product_attention:
            return _compute_attention(*args, **(kwargs or {}))
        if func is F.conv2d and len(args) == 7 and args[0].shape[2:] == (1, 1) and torch.is_autocast_enabled("cpu"):
            return _convolve_one_pixel(*args)
        if func in (F.gelu, F.relu) and self.approximate and torch.compiler.is_compiling():
            return (PolynomialGelu if func is F.gelu else _Relu).apply(args[0])
        return func(*args, **(kwargs or {}))
