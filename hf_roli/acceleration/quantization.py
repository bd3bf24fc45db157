"""int8 matrix multiplication on x86 CPUs."""

from functools import cache

import torch
from torch import Tensor

# Flipping the sign bit of an int8 adds this, as a uint8.
_ZERO_POINT = 128


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_avx512_vnni() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities()["avx512_vnni"])


@torch.library.custom_op("hf_roli::multiply_int8", mutates_args=())
def _multiply_with_onednn(values: Tensor, weight: Tensor) -> Tensor:
    """Without AVX-512 VNNI, `torch._int_mm` is a plain loop, but oneDNN's quantized linear layer is vectorized."""
    packed = weight.to_mkldnn() if weight.is_contiguous() else torch.ops.onednn.qlinear_prepack(weight.mT, None)
    scales, zero_points = torch.ones(weight.shape[1]), torch.zeros(weight.shape[1], dtype=torch.int64)
    # For signed inputs, oneDNN computes a compensation term in a slow pass over the weights, on every call.
    unsigned = values.contiguous().view(torch.uint8) ^ _ZERO_POINT
    product: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, _ZERO_POINT, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return product


@_multiply_with_onednn.register_fake
def _infer_product_shape(values: Tensor, weight: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], weight.shape[1], dtype=torch.float32)


def _multiply_int8(values: Tensor, weight: Tensor) -> Tensor:
    if not _has_avx512_vnni():
        product: Tensor = _multiply_with_onednn(values, weight)
        return product
    product = torch._int_mm(values, weight)
    # Converted in place: in eager execution, an allocation costs more than the conversion.
    return product.float() if torch.compiler.is_compiling() else product.view(torch.float32).copy_(product)


@cache
def get_max_weight_level() -> int:
    """Return 127, or 63 on a CPU without VNNI, which adds pairs of int8 products with 16-bit saturation."""
    extreme = torch.full((64, 64), 127, dtype=torch.int8)
    return 127 if _multiply_int8(extreme, extreme).eq(64 * 127**2).all() else 63


def quantize_rows_(matrix: Tensor, max_level: int = 127) -> tuple[Tensor, Tensor]:
    """Quantize each row symmetrically to int8.

    Args:
        matrix: fp32, `(rows, columns)`. It is overwritten.
        max_level: The integer that a row's largest magnitude maps to.

    Returns:
        The int8 values, `(rows, columns)`, and the fp32 scales, `(rows, 1)`.
    """
    if torch.compiler.is_compiling():
        magnitude = matrix.abs().amax(dim=1, keepdim=True)
    else:
        # Two reductions are faster than the temporary that `abs` allocates.
        magnitude = torch.maximum(matrix.amax(dim=1, keepdim=True), -matrix.amin(dim=1, keepdim=True))
    scale = (magnitude / max_level).clamp(min=1e-30)
    return matrix.mul_(scale.reciprocal()).round_().to(torch.int8), scale


def int8_matmul(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply in int8, with dynamic per-row quantization of `rows`.

    Args:
        rows: fp32, `(rows, in_features)`. It is overwritten.
        weight: int8 up to `get_max_weight_level()`, `(in_features, out_features)`.

    Returns:
        fp32, `(rows, out_features)`.
    """
    values, scale = quantize_rows_(rows)
    product = _multiply_int8(values, weight).mul_(scale)
    # `as_strided` stops Inductor from fusing this with a bf16 operation, which would not be vectorized.
    return product.as_strided(product.shape, product.stride()) if torch.compiler.is_compiling() else product
