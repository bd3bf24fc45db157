"""Decode files, arrays and tensors to 8-bit RGB. Worker processes import this module, so it does not import torch."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeGuard

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from hf_roli.utils.errors import RoliError, format_first_line

if TYPE_CHECKING:
    from torch import Tensor

# Both settings are global in Pillow, so `datasets` decodes the same files as this module.
register_heif_opener()
# The default of 1 MiB rejects a scanner's color profile.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)


class EncodedImage(TypedDict):
    """An undecoded `datasets.Image` value."""

    path: str | Path
    bytes: bytes | None


# An array is (height, width, channels). A tensor is (channels, height, width), with dtype uint8 or in [0, 1].
type ImageSource = str | Path | EncodedImage | Image.Image | np.ndarray | Tensor

_FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "MPO", "PNG", "PPM", "TIFF", "WEBP")
# The decoders share no error class.
_DECODE_ERRORS = (OSError, EOFError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError)
# Keyed by the first letter of the Pillow mode: 16- or 32-bit integers, and floats.
_MAX_PIXEL_VALUES = {"I": 65535, "F": 1}
# A JPEG is decoded at no less than this multiple of the size that it is then resized to.
_DRAFT_MARGIN = 4
# The transpose for each EXIF orientation. `ImageOps.exif_transpose` fails if any other tag is malformed.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(RoliError):
    """An image cannot be decoded. `__cause__` is the decoder's error."""


def _is_tensor(source: ImageSource) -> "TypeGuard[Tensor]":
    return not isinstance(source, (dict, Image.Image, str, Path, np.ndarray))


def is_float_tensor(source: ImageSource) -> "TypeGuard[Tensor]":
    """Check for a float tensor, and raise a `RoliError` if it has values outside `[0, 1]`.

    Args:
        source: An image.

    Returns:
        Whether it is a float tensor.
    """
    if not (_is_tensor(source) and source.is_floating_point()):
        return False
    if source.min() < 0 or source.max() > 1:
        raise RoliError(f"A float image must lie in [0, 1], got {source.min():g} to {source.max():g}. Rescale it.")
    return True


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image lazily, and raise decoding errors inside the context as `UnreadableImageError`.

    Args:
        source: An image.

    Yields:
        The image as Pillow opens it.
    """
    if isinstance(source, np.ndarray) or _is_tensor(source):
        from torchvision.transforms.v2.functional import to_pil_image

        source = to_pil_image((source * 255).round().byte() if is_float_tensor(source) else source)
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            content = source["bytes"] if isinstance(source, dict) else None
            with Image.open(io.BytesIO(content) if content else get_file_name(source) or "") as image:
                yield image
    except _DECODE_ERRORS as error:
        name, cause = get_file_name(source) or "a row of the dataset", format_decode_error(error)
        raise UnreadableImageError(f"Cannot read {name} as an image ({cause}). Replace or remove it.") from error


def get_file_name(source: ImageSource) -> str | None:
    """Get the path that an image was read from.

    Args:
        source: An image.

    Returns:
        The path, or `None` if it is unknown.
    """
    path = source["path"] if isinstance(source, dict) else getattr(source, "filename", source)
    return str(path) if isinstance(path, str | Path) and path else None


def format_decode_error(error: BaseException) -> str:
    """Describe a decoder's error.

    Args:
        error: The decoder's error.

    Returns:
        Its cause, in a few words.
    """
    if isinstance(error, Image.DecompressionBombError):
        return f"over the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    return "not an image" if isinstance(error, UnidentifiedImageError) else format_first_line(error)


def _get_orientation(image: Image.Image) -> int:
    # Pillow applies a TIFF's orientation when it loads the file.
    with suppress(SyntaxError, TypeError, ValueError, struct.error):
        return 1 if image.format == "TIFF" else int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def is_image(path: Path) -> bool:
    """Check a file's header.

    Args:
        path: The file.

    Returns:
        Whether it has a supported image format.
    """
    with suppress(RoliError), open_image(path) as image:
        return image.format in _FORMATS
    return False


def get_image_size(source: ImageSource) -> tuple[int, int]:
    """Read an image's size without decoding its pixels.

    Args:
        source: An image.

    Returns:
        The height and width after EXIF rotation.
    """
    if _is_tensor(source):
        return source.shape[-2], source.shape[-1]
    with open_image(source) as image:
        width, height = image.size
        is_transposed = width != height and _get_orientation(image) in (5, 6, 7, 8)
        return (width, height) if is_transposed else (height, width)


def _scale_to_uint8(image: Image.Image) -> Image.Image:
    """Pillow's conversion would clip 16-bit values to 255 and round floats in `[0, 1]` to 0."""
    is_12_bit = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE) == (12,)
    max_value = 4095 if is_12_bit else _MAX_PIXEL_VALUES[image.mode[0]]
    fractions = np.asarray(image) / max_value
    if not 0 <= fractions.min() <= fractions.max() <= 1:
        raise ValueError(f"pixel values outside 0 to {max_value} have no known scale")
    return Image.fromarray((fractions * 255).round().astype(np.uint8))


def _remove_transparency(image: Image.Image, *, is_tiff: bool) -> Image.Image:
    image = image.convert("RGBA")
    alpha_counts = image.getchannel("A").histogram()
    # GDAL and tifffile declare any fourth band, such as near infrared, to be alpha.
    if is_tiff and 2 * sum(alpha_counts[1:255]) > sum(alpha_counts):
        raise ValueError("its last channel looks like data, not transparency: save only the RGB channels")
    composite = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(composite).min() >= 224 and alpha_counts[0] < sum(alpha_counts):
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    return composite


def convert_to_rgb(source: ImageSource, *, target_side: int | None = None) -> Image.Image:
    """Decode an image's first frame, apply its EXIF orientation and remove transparency.

    Transparency is composited over white, or over black if the image would otherwise be blank.

    Args:
        source: An image.
        target_side: The length that the caller resizes the shorter side to. A much larger JPEG file is then decoded
            at exactly 1/2, 1/4 or 1/8 of its size.

    Returns:
        An 8-bit RGB image.
    """
    with open_image(source) as opened:
        # A caller's own Pillow image is not modified.
        if target_side and opened is not source:
            # A scale that does not divide the size pads the last row and column, which shifts the resized image.
            sides = (min(opened.size) // scale for scale in (8, 4, 2) if math.gcd(*opened.size) % scale == 0)
            if side := next((side for side in sides if side >= _DRAFT_MARGIN * target_side), None):
                reduce_jpeg_scale(opened, side)
        transpose_method = _EXIF_TRANSPOSES.get(_get_orientation(opened))
        image = _scale_to_uint8(opened) if opened.mode[0] in _MAX_PIXEL_VALUES else opened
        if image.has_transparency_data:
            image = _remove_transparency(image, is_tiff=opened.format == "TIFF")
        image = image.convert("RGB")
    return image if transpose_method is None else image.transpose(transpose_method)


def reduce_jpeg_scale(image: Image.Image, min_side: int) -> None:
    """Make a JPEG decode at a reduced scale. Other formats are unchanged.

    Args:
        image: An opened image that is not yet decoded.
        min_side: The minimum length of both sides.
    """
    # HEIF's `draft` would substitute an embedded thumbnail.
    if image.format in ("JPEG", "MPO"):
        image.draft(None, (min_side, min_side))
