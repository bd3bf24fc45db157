"""The precisions that the surrogate may use on a device, and the layers that gain from int8."""

import math

import torch

from hf_roli.acceleration.quantization import get_max_weight_level
from hf_roli.utils.devices import get_native_half_precision

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
# By the dtype that int8 replaces, and whether the layer is compiled. In a narrower layer, quantization takes as long
# as the int8 matmul saves.
_MIN_INT8_WIDTHS = {(torch.bfloat16, True): 256, (torch.float32, True): 96, (torch.float32, False): 384}


def select_surrogate_dtypes(bf16: bool | None, device: torch.device) -> tuple[torch.dtype, ...]:
    """List the precisions that the surrogate may use.

    Args:
        bf16: The user's setting. `None` selects by hardware support, and `False` disables the surrogate.
        device: The device that attacks run on.

    Returns:
        The floating-point dtypes, fastest first, then `torch.int8` if wide layers may be quantized.
    """
    if bf16 is False:
        return ()
    half = torch.bfloat16 if bf16 else torch.float16 if device.type == "mps" else get_native_half_precision(device)
    has_int8 = (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
    )
    return tuple(dtype for dtype in (half, torch.float32, torch.int8 if has_int8 else None) if dtype is not None)


def get_min_int8_width(dtype: torch.dtype, *, compiled: bool) -> float:
    """Get the width from which a linear layer is faster in int8.

    Args:
        dtype: The layer's floating-point type.
        compiled: Whether the layer is in a compiled block.

    Returns:
        A lower bound for the smaller side of its weight, which may be infinite.
    """
    # Without VNNI, int8 saves half as much.
    return _MIN_INT8_WIDTHS.get((dtype, compiled), math.inf) * (1 if get_max_weight_level() == 127 else 2)
