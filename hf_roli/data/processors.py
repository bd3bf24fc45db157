"""Read, probe and build the image processors of transformers and timm."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor
from transformers.utils import IMAGE_PROCESSOR_NAME

from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import write_json

if TYPE_CHECKING:
    from hf_roli.data.preprocessing import PixelSpec

Size = tuple[int, int]
ResizeMode = Literal["squash", "cover", "contain", "crop_first"]

_TIMM_CROP_MODES: dict[ResizeMode, str] = {"squash": "squash", "cover": "center", "contain": "border"}
_PROBE_COLOR = (200, 120, 40)
# One 8-bit level, and floating-point error.
_PROBE_TOLERANCE = 1.01


class Geometry(NamedTuple):
    """How a processor resizes and crops. The fields are those of `PixelSpec`."""

    input_size: Size
    resample: int
    shortest_edge: int | None = None
    resize_size: Size | None = None
    resize_mode: ResizeMode = "squash"
    rounds_crop_to_even: bool = False


def _refuse_processor(processor: BaseImageProcessor, cause: str) -> NoReturn:
    raise RoliError(
        f"The preprocessing of {type(processor).__name__} cannot be reproduced: {cause}. "
        "Use a processor that resizes to a fixed size, crops the center and normalizes."
    )


def read_geometry(processor: BaseImageProcessor) -> Geometry:
    """Interpret the size settings of a processor.

    Args:
        processor: A transformers or timm image processor.

    Returns:
        Its geometry, which `compare_with_processor` must confirm.
    """
    if hasattr(processor, "data_config"):
        return _read_timm_geometry(processor)
    name, sizes = type(processor).__name__, dict(getattr(processor, "size", None) or {})
    edge = sizes.get("shortest_edge")
    size = (sizes.get("height") or edge, sizes.get("width") or edge)
    if not (size[0] and size[1]):
        _refuse_processor(processor, "it has no fixed `size`")
    resized: Size = (size[0], size[1])
    resample = Image.Resampling.BILINEAR.value if processor.resample is None else int(processor.resample)
    has_crop = getattr(processor, "do_center_crop", None)
    crop = (processor.crop_size["height"], processor.crop_size["width"]) if has_crop else resized
    if name.startswith("Perceiver") and has_crop:
        return Geometry(resized, resample, resize_size=crop, resize_mode="crop_first")
    if name.startswith("Levit") and edge:
        edge = int(256 / 224 * edge)
    elif name.startswith("ConvNext") and edge:
        # This processor, which ResNets share, crops below 384 px, and only resizes from 384 px up.
        edge = int(edge / processor.crop_pct) if edge < 384 else None
    elif name.startswith("PoolFormer") and processor.crop_pct:
        resized = (int(resized[0] / processor.crop_pct), int(resized[1] / processor.crop_pct))
        edge = resized[0] if resized[0] == resized[1] else None
    return Geometry(crop, resample, edge, None if edge or resized == crop else resized)


def _read_timm_geometry(processor: BaseImageProcessor) -> Geometry:
    config = processor.data_config
    _, height, width = config["input_size"]
    resized = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    # timm resizes bilinearly for a name that it does not know.
    resample = Image.Resampling.__members__.get(config["interpolation"].upper(), Image.Resampling.BILINEAR).value
    modes = {name: mode for mode, name in _TIMM_CROP_MODES.items()}
    mode = modes.get(config["crop_mode"], "cover")
    if mode == "cover" and resized[0] == resized[1]:
        return Geometry((height, width), resample, resized[0], rounds_crop_to_even=True)
    return Geometry((height, width), resample, None, resized, mode, rounds_crop_to_even=True)


def _run_processor(processor: BaseImageProcessor, image: Image.Image) -> Tensor:
    try:
        values = processor(image, return_tensors="pt").get("pixel_values")
    except Exception as error:  # Processors share no error class.
        _refuse_processor(processor, f"it fails on an image of mode {image.mode} ({format_first_line(error)})")
    if not isinstance(values, Tensor) or values.shape[:-2] != (1, len(image.getbands())):
        _refuse_processor(processor, f"it returns no `pixel_values` with the model's {len(image.getbands())} channels")
    return values[0].double()


def measure_normalization(
    processor: BaseImageProcessor, size: Size, channel_count: int
) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """Measure what a processor does to colors, whichever of its options cause that.

    Args:
        processor: A transformers or timm image processor.
        size: The size of its output.
        channel_count: The model's number of input channels, 1 or 3.

    Returns:
        The mean and the standard deviation of each channel of `[0, 1]` pixels, and whether the output is BGR.
    """
    mode, color = ("L", _PROBE_COLOR[:1]) if channel_count == 1 else ("RGB", _PROBE_COLOR)
    colors = (0,) * channel_count, (255,) * channel_count, color
    outputs = [_run_processor(processor, Image.new(mode, size[::-1], each)) for each in colors]
    black, white, probe = (values[:, values.shape[1] // 2, values.shape[2] // 2] for values in outputs)
    std = 1 / (white - black)
    levels, expected = (probe - black) * std * 255, torch.tensor(color)
    is_rgb, is_bgr = (bool((levels - each).abs().max() < _PROBE_TOLERANCE) for each in (expected, expected.flip(0)))
    if not (is_rgb or is_bgr):
        _refuse_processor(processor, "it does not scale each channel by a constant")
    measured = torch.stack([-black * std, std])
    # The declared values, if they are the ones in effect, have no rounding errors.
    config = getattr(processor, "data_config", {})
    declared = [config.get(name, getattr(processor, f"image_{name}", None)) for name in ("mean", "std")]
    known = [0.0, *(value for each in declared if each is not None for value in np.ravel(each).tolist())]
    mean_values, std_values = (
        tuple(next((float(k) for k in known if abs(k - value) < 1e-6), float(f"{value:.6g}")) for value in row)
        for row in measured.tolist()
    )
    if not is_rgb and (any(mean_values) or len(set(std_values)) > 1):
        # No processor that an export could ship does both with the same resizing.
        _refuse_processor(processor, "it both normalizes and reverses the channels")
    return mean_values, std_values, not is_rgb


def compare_with_processor(spec: "PixelSpec", processor: BaseImageProcessor) -> None:
    """Raise a `RoliError` unless both preprocess a landscape and a portrait probe image alike.

    Args:
        spec: The preprocessing that was read from `processor`.
        processor: A transformers or timm image processor.
    """
    side, generator = max(spec.input_size), np.random.default_rng(0)
    for width, height in ((side * 7 // 4 + 2, side * 5 // 4 + 1), (side + 3, side * 3 // 2 + 1)):
        noise = generator.integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
        image = Image.fromarray(noise).resize((width, height)).convert("L" if len(spec.mean) == 1 else "RGB")
        expected, actual = _run_processor(processor, image), spec.to_model_input(spec.pixels(image)[None])[0]
        if actual.shape != expected.shape:
            _refuse_processor(
                processor, f"it makes a {width} x {height} px image {expected.shape[2]} x {expected.shape[1]} px"
            )
        std = torch.tensor(spec.std)[:, None, None]
        error = ((actual - expected) * std * 255).abs().max()
        if not error < _PROBE_TOLERANCE:
            _refuse_processor(processor, f"on a probe image, its pixels differ by {error:.1f} of 255 levels")


def build_processor(spec: "PixelSpec", geometry: Geometry) -> BaseImageProcessor:
    """Choose an upstream processor class that has the required operations, and configure it.

    Args:
        spec: The source of the normalization and the channel order.
        geometry: The resizing and cropping, from an image to the backbone's input.

    Returns:
        A processor that transformers can load without this package.
    """
    if geometry.rounds_crop_to_even:
        return _build_timm_processor(spec, geometry)
    edge, resized = geometry.shortest_edge, geometry.resize_size
    crop, size = ({"height": h, "width": w} for h, w in (geometry.input_size, resized or geometry.input_size))
    options = {
        "size": {"shortest_edge": edge} if edge else size,
        "do_center_crop": bool(edge or resized),
        "crop_size": crop,
        "resample": geometry.resample,
        "image_mean": list(spec.mean),
        "image_std": list(spec.std),
        "do_convert_rgb": len(spec.mean) == 3,
    }
    if geometry.resize_mode == "crop_first":
        return transformers.PerceiverImageProcessor(**options | {"size": crop, "crop_size": size})
    if spec.is_bgr:
        return transformers.MobileViTImageProcessor(**options, rescale_factor=1 / 255 / spec.std[0])
    return transformers.BitImageProcessor(**options)


def _build_timm_processor(spec: "PixelSpec", geometry: Geometry) -> BaseImageProcessor:
    edge = geometry.shortest_edge
    sides = list(zip(geometry.input_size, geometry.resize_size or (edge or 0,) * 2, strict=True))
    # The middle of the range of fractions that timm rounds to the same sizes.
    crop_pct = (
        max(side / (resized + 1) for side, resized in sides) + min(side / resized for side, resized in sides)
    ) / 2
    settings = {
        "input_size": [len(spec.mean), *geometry.input_size],
        "interpolation": Image.Resampling(geometry.resample).name.lower(),
        "crop_pct": crop_pct,
        "crop_mode": "center" if edge else _TIMM_CROP_MODES[geometry.resize_mode],
        "mean": list(spec.mean),
        "std": list(spec.std),
    }
    processor = transformers.TimmWrapperImageProcessor(settings)
    # This class saves nothing, but `AutoImageProcessor` loads it from a file like any other.
    stored = {"image_processor_type": type(processor).__name__, "pretrained_cfg": settings}
    processor.save_pretrained = lambda directory: write_json(Path(directory) / IMAGE_PROCESSOR_NAME, stored)
    return processor
