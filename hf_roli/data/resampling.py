"""Pillow's resampling filters as matrix products, which export to ONNX and have a deterministic backward pass."""

from collections.abc import Callable, Mapping

import torch
from PIL.Image import Resampling
from torch import Tensor


def _compute_cubic_weights(offsets: Tensor) -> Tensor:
    x = offsets.abs()
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))


# The weight of a source pixel, as a function of its offset from the target pixel.
FILTERS: Mapping[int, Callable[[Tensor], Tensor]] = {
    Resampling.BILINEAR: lambda offsets: (1 - offsets.abs()).clamp(min=0),
    Resampling.BICUBIC: _compute_cubic_weights,
    Resampling.LANCZOS: lambda offsets: offsets.sinc() * (offsets / 3).sinc() * (offsets.abs() < 3),
}


def build_resize_matrix(
    source_length: int, target_length: int, reference: Tensor, resample: int = Resampling.BILINEAR
) -> Tensor:
    """Build the weights of antialiased interpolation along one axis, without a copy from the host.

    Args:
        source_length: The number of input pixels.
        target_length: The number of output pixels.
        reference: A tensor whose device and dtype the result has.
        resample: A key of `FILTERS`, or nearest-neighbor interpolation.

    Returns:
        Shape `(target_length, source_length)`. Each row sums to 1.
    """
    source, target = (torch.arange(length, device=reference.device) for length in (source_length, target_length))
    if resample == Resampling.NEAREST:
        return (source == (2 * target[:, None] + 1) * source_length // (2 * target_length)).to(reference.dtype)
    scale = source_length / target_length
    weights = FILTERS[resample]((source + 0.5 - (target[:, None] + 0.5) * scale) / max(scale, 1))
    return (weights / weights.sum(dim=1, keepdim=True)).to(reference.dtype)


def resize_pixels(
    pixels: Tensor, size: tuple[int, int], resample: int = Resampling.BILINEAR, block_count: int = 1
) -> Tensor:
    """Resize as Pillow does, but differentiably and without rounding.

    Args:
        pixels: `[0, 1]` pixels of shape `(..., height, width)`.
        size: The new height and width.
        resample: A key of `FILTERS`, or nearest-neighbor interpolation.
        block_count: The number of blocks per side that are resized separately. It must divide both sizes.

    Returns:
        `[0, 1]` pixels of shape `(..., *size)`.
    """
    overshoots = resample in (Resampling.BICUBIC, Resampling.LANCZOS)
    with torch.autocast(pixels.device.type, enabled=False):
        rows, columns = (
            build_resize_matrix(source // block_count, target // block_count, pixels, resample)
            for source, target in zip(pixels.shape[-2:], size, strict=True)
        )
        pixels = (pixels.unflatten(-1, (block_count, -1)) @ columns.T).flatten(-2)
        pixels = pixels.clamp(0, 1) if overshoots else pixels
        pixels = (rows @ pixels.unflatten(-2, (block_count, -1))).flatten(-3, -2)
    return pixels.clamp(0, 1) if overshoots else pixels
