"""The frozen layers of the surrogate model."""

from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_roli.acceleration.calibration import ChannelStatistics
from hf_roli.acceleration.quantization import get_max_weight_level, int8_matmul, quantize_rows_


class Int8Mode(IntEnum):
    """Which matmuls run in int8. Each mode includes the previous ones."""

    NONE = 0
    BACKWARD = 1
    # The forward pass of a layer after a LayerNorm.
    NORMALIZED = 2
    ALL = 3


class FrozenLayer(nn.Module):
    """A layer without weight gradients.

    Args:
        weight: The initial weight, whose storage is shared if it already has `dtype`.
        bias: Likewise for the bias.
        dtype: The storage type of both.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.detach().to(dtype), requires_grad=False)

    def load_weights(self, weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Prepare to load folded weights.

        Args:
            weight: fp32, in the shape of `self.weight`.
            bias: fp32, `(out_features,)`.

        Returns:
            Pairs of destination and source. The caller copies them in place and in one batch, so that a captured CUDA
            graph reads the new values.
        """
        return [(self.weight, weight), *([] if self.bias is None or bias is None else [(self.bias, bias)])]


class FrozenHead(FrozenLayer):
    """The classification head, in fp32: a 16-bit logit has three digits, too few for attacks that compare losses."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias, torch.float32)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features.float(), self.weight, self.bias)


class _Int8Context(Protocol):
    layer: "FrozenLinear"
    dtype: torch.dtype


class _Int8Linear(torch.autograd.Function):
    """A quantized `FrozenLinear`, written with in-place operations so that it is also fast uncompiled."""

    @staticmethod
    def forward(ctx: _Int8Context, inputs: Tensor, layer: "FrozenLinear") -> Tensor:
        ctx.layer, ctx.dtype = layer, inputs.dtype
        if layer.input_transform is None:
            return layer.project_in_float(inputs)
        shift, smoothing = layer.input_transform
        rows = torch.addcmul(shift, inputs, smoothing).flatten(0, -2)
        outputs = int8_matmul(rows, layer.int8_weight.mT).mul_(layer.int8_scale).add_(layer.centered_bias)
        # Unlike a view of a custom function's output, this may be modified in place.
        reshaped: Tensor = torch.ops.aten._unsafe_view(outputs, (*inputs.shape[:-1], -1))
        return reshaped.to(layer.dtype)

    @staticmethod
    def backward(ctx: _Int8Context, gradient: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        rows = int8_matmul((gradient * layer.int8_scale).flatten(0, -2), layer.int8_weight)
        if layer.input_transform is not None:
            rows = rows.mul_(layer.input_transform[1])
        return rows.view(*gradient.shape[:-1], -1).to(ctx.dtype), None


class FrozenLinear(FrozenLayer):
    """A linear layer in floating point or int8.

    Args:
        weight: `(out_features, in_features)`.
        bias: `(out_features,)`.
        dtype: The floating-point type.
        token_count: If set, only this many leading tokens are computed, and the others are zero.
        statistics: Those of the input channels. Without them, the forward pass is never quantized.

    Attributes:
        keep_float_weight: With both matmuls in int8, only passes without a gradient need the floating-point weight.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        token_count: int | None = None,
        statistics: ChannelStatistics | None = None,
    ) -> None:
        super().__init__(weight, bias, dtype)
        self.dtype, self.token_count, self._statistics = dtype, token_count, statistics
        self.width = min(weight.shape[:2])
        self.set_int8_mode(Int8Mode.NONE)

    def set_int8_mode(self, mode: Int8Mode) -> None:
        """Select the matmuls that run in int8 from the next `load_weights`."""
        self.is_quantized, self.input_transform = bool(mode), None
        if (statistics := self._statistics) and mode >= (
            Int8Mode.NORMALIZED if statistics.is_normalized else Int8Mode.ALL
        ):
            self.input_transform = -statistics.mean * statistics.smoothing, statistics.smoothing
        self.keep_float_weight = self.input_transform is None

    def load_weights(self, weight: Tensor, bias: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        if self.is_quantized:
            matrix = weight.flatten(1)
            if self.input_transform is None:
                matrix = matrix.clone()
            else:
                shift, smoothing = self.input_transform
                matrix = matrix / smoothing
                self.centered_bias = F.linear(-shift, matrix, bias)
            self.int8_weight, scale = quantize_rows_(matrix, get_max_weight_level())
            self.int8_scale = scale.flatten()
        if not self.keep_float_weight:
            weight = weight[:0]
        if self.weight.shape != weight.shape:
            self.weight.data = self.weight.new_empty(weight.shape)
        return super().load_weights(weight, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return apply_to_leading_tokens(self._project, inputs, self.token_count)

    def _project(self, inputs: Tensor) -> Tensor:
        # A gradient-free attack compares losses, and int8 is too coarse for that.
        if self.is_quantized and torch.is_grad_enabled():
            outputs: Tensor = _Int8Linear.apply(inputs, self)
            return outputs
        return self.project_in_float(inputs)

    def project_in_float(self, inputs: Tensor) -> Tensor:
        """Map `inputs`, `(..., in_features)`, to `(..., out_features)` with the floating-point weight."""
        inputs, weight = inputs.to(self.dtype), self.weight.flatten(1)
        if self.bias is None or not (inputs.is_cpu and (torch.compiler.is_compiling() or self.dtype == torch.float32)):
            return F.linear(inputs, weight, self.bias)
        # Faster than `addmm`, which first fills its output, and Inductor fuses the addition into the next operation.
        return F.linear(inputs, weight).add_(self.bias)


def apply_to_leading_tokens(layer: Callable[[Tensor], Tensor], inputs: Tensor, token_count: int | None) -> Tensor:
    """Skip the tokens that the logits do not depend on.

    Args:
        layer: Acts on each token separately.
        inputs: `(batch, tokens, features)`, or any shape if `token_count` is `None`.
        token_count: The number of leading tokens to compute, or `None` for all.

    Returns:
        The output of `layer`, with zeros for the skipped tokens.
    """
    if token_count is None:
        return layer(inputs)
    return F.pad(layer(inputs[:, :token_count].contiguous()), (0, 0, 0, inputs.shape[1] - token_count))


class FrozenPatchConv2d(FrozenLinear):
    """A non-overlapping convolution as one matmul: a patch embedding, or a 1 x 1 convolution."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight.contiguous(), bias, dtype)

    def forward(self, images: Tensor) -> Tensor:
        _, _, height, width = self.weight.shape
        if (height, width) == (1, 1) and not self.is_quantized:
            # The matmul's result is a view, and an in-place ReLU on a view has a slow backward pass.
            return F.conv2d(images.to(self.dtype, memory_format=torch.channels_last), self.weight, self.bias)
        rows, columns = images.shape[2] // height, images.shape[3] // width
        # Channels-last throughout, in the gradient too: a layout conversion costs more than the matmul.
        patches = images.permute(0, 2, 3, 1)
        if (height, width) != (1, 1):
            patches = patches[:, : rows * height, : columns * width].unflatten(2, (columns, width))
            patches = patches.unflatten(1, (rows, height)).permute(0, 1, 3, 5, 2, 4).flatten(3)
        return self._project(patches).permute(0, 3, 1, 2)


class FrozenConv2d(FrozenLayer):
    """A channels-last convolution with the stride, padding, dilation and groups of `original`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, original: nn.Conv2d) -> None:
        super().__init__(weight.to(memory_format=torch.channels_last), bias, dtype)
        self.geometry = original.stride, original.padding, original.dilation, original.groups

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.weight.dtype, memory_format=torch.channels_last)
        return F.conv2d(images, self.weight, self.bias, *self.geometry)  # type: ignore[arg-type]


class GlobalAveragePool(nn.Module):
    """Global average pooling with a channels-last gradient. torch's is channels-first, which every block inherits."""

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1).mean(dim=(1, 2), dtype=torch.float32)[..., None, None]
