"""Decode each image once, in parallel, for its validity, size and hashes. Does not import torch."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
from joblib import Parallel, cpu_count, delayed
from PIL import Image

from hf_roli.data import decoding
from hf_roli.data.decoding import ImageSource, UnreadableImageError, get_file_name
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

# 256 bits. With 64, different digits and different objects on a plain background collide.
_HASH_SIZE = 16
_DECODED_SIDE = 128
# Hashing small images holds the GIL. Above this count, that costs more than starting processes.
_MIN_COUNT_FOR_PROCESSES = 10_000
_MAX_WORKER_COUNT = 16
# The 8-bit value of the largest 14-bit sample.
_MAX_14_BIT_LEVEL = 64


class ImageSignature(NamedTuple):
    """What one decoding of an image shows.

    Attributes:
        identity: `FILE:PIXELS:PHASH:COLOR` in hexadecimal: SHA-256 prefixes of the file and of the decoded pixels, the
            perceptual hash, and the mean color. Released runs recorded `FILE` alone.
        size: The height and width after EXIF rotation.
        peak_level: For a file of 16 or more bits per sample, its largest value after scaling to 8 bits.
        has_color_profile: Whether it embeds an ICC profile.
        has_several_frames: Whether it has more than one frame or page.
    """

    identity: str
    size: tuple[int, int]
    peak_level: int | None = None
    has_color_profile: bool = False
    has_several_frames: bool = False


# Keyed by file digest, so an entry is never stale.
type SignatureCache = dict[str, ImageSignature]


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


_EMPTY_FILE_DIGEST = _compute_digest(b"")


def _compute_file_digest(source: ImageSource) -> str | None:
    """Return `None` for an image in memory, and for a file that cannot be opened, which decoding then reports."""
    if isinstance(source, dict) and source["bytes"]:
        return _compute_digest(source["bytes"])
    if isinstance(source, str | Path | dict):
        with suppress(OSError), open(get_file_name(source) or "", "rb", buffering=0) as file:  # noqa: PTH123
            return _compute_digest(file.readall())
    return None


def _compute_signature(source: ImageSource, file_digest: str | None) -> ImageSignature:
    with decoding.open_image(source) as image:
        # Pillow opens 16-bit color as 8-bit RGB. Only the decoder's raw mode, such as `RGB;16B`, shows the depth.
        raw_modes = str([tile.args for tile in getattr(image, "tile", ())])
        is_deep = image.mode[0] == "I" or ";16B" in raw_modes or ";16L" in raw_modes or ";16N" in raw_modes
        size = decoding.get_image_size(image)
        if image is not source:
            decoding.reduce_jpeg_scale(image, _DECODED_SIDE)
        rgb = decoding.convert_to_rgb(image)
        flags = bool(image.info.get("icc_profile")), getattr(image, "is_animated", False)
    pixel_digest = _compute_digest(str(size).encode() + rgb.tobytes())
    perceptual_hash = np.packbits(imagehash.phash(rgb, _HASH_SIZE).hash).tobytes()
    color = rgb.resize((1, 1), Image.Resampling.BOX).tobytes()
    identity = f"{file_digest or pixel_digest}:{pixel_digest}:{perceptual_hash.hex()}:{color.hex()}"
    return ImageSignature(identity, size, int(np.asarray(rgb).max()) if is_deep else None, *flags)


def _scan_batch(batch: Sequence[tuple[int, ImageSource, str | None]]) -> list[tuple[int, ImageSignature | str]]:
    """Return each index with its signature, or with the cause of its error."""
    results: list[tuple[int, ImageSignature | str]] = []
    for index, source, file_digest in batch:
        try:
            results.append((index, _compute_signature(source, file_digest)))
        except UnreadableImageError as error:
            cause = decoding.format_decode_error(error.__cause__ or error)
            results.append((index, "empty" if file_digest == _EMPTY_FILE_DIGEST else cause))
    return results


def scan_images(images: Iterable[ImageSource], count: int, cache: SignatureCache) -> list[ImageSignature]:
    """Compute signatures. Raise one `RoliError` that lists every unreadable image, or for a misread bit depth.

    Args:
        images: The images.
        count: Their number.
        cache: The signatures of the other images of the same source. The new ones are added.

    Returns:
        The signature of each image.
    """
    signatures: dict[int, ImageSignature] = {}
    new_names: dict[int, str] = {}

    def iter_uncached() -> Iterator[tuple[int, ImageSource, str | None]]:
        for index, image in enumerate(images):
            if (file_digest := _compute_file_digest(image)) and file_digest in cache:
                signatures[index] = cache[file_digest]
            else:
                new_names[index] = get_file_name(image) or f"row {index}"
                yield index, image, file_digest

    has_many = count >= _MIN_COUNT_FOR_PROCESSES
    pool = Parallel(min(cpu_count(), _MAX_WORKER_COUNT), backend="loky" if has_many else "threading", batch_size=1)
    results = pool(delayed(_scan_batch)(batch) for batch in batched(iter_uncached(), 128 if has_many else 16))
    scanned = dict(result for batch in results for result in batch)
    if errors := [f"{new_names[index]} ({cause})" for index, cause in scanned.items() if isinstance(cause, str)]:
        raise RoliError(f"Cannot read {len(errors)} of the images. Replace or remove them: {', '.join(errors)}.")
    _check_formats([(new_names[index], signature) for index, signature in scanned.items()], cache)
    cache.update((signature.identity.partition(":")[0], signature) for signature in scanned.values())
    signatures |= scanned
    return [signatures[index] for index in range(count)]


def _check_formats(scanned: Sequence[tuple[str, ImageSignature]], cache: SignatureCache) -> None:
    # One dark image among images that use all 16 bits is just dark.
    if deep_names := [name for name, signature in scanned if signature.peak_level]:
        signatures = [*cache.values(), *(signature for _, signature in scanned)]
        if max(signature.peak_level or 0 for signature in signatures) <= _MAX_14_BIT_LEVEL:
            raise RoliError(
                f"The 16-bit images ({format_truncated_list(deep_names, 3)}) use at most 14 of their bits, and so "
                "would be read as nearly black. Scale their pixel values to the full range of 8 or 16 bits."
            )
    if names := [name for name, signature in scanned if signature.has_color_profile]:
        logger.info(f"Ignored the ICC profile of {len(names)} images, such as {names[0]}, as image processors do.")
    if names := [name for name, signature in scanned if signature.has_several_frames]:
        logger.warning(f"Only the first frame or page is read of {len(names)} images, such as {names[0]}.")


def check_images_readable(images: Sequence[ImageSource]) -> None:
    """Raise one `RoliError` that lists every unreadable image, or for a misread bit depth.

    Args:
        images: The images.
    """
    scan_images(images, len(images), {})
