"""Find image files."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hf_roli.data.decoding import is_image
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

IMAGE_SUFFIXES = {
    ".heic",
    ".heif",
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
# Backups and camera RAW files have image headers, but duplicate an image in the same directory.
_DUPLICATE = re.compile(r"(~|\.(bak|old|orig|tmp|part|thm|arw|cr2|dng|nef|nrw|orf|pef|raf|rw2|sr2|srw|3fr))$", re.I)
# Metadata written by file managers and archivers.
_IGNORED = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "lost+found", "system volume information", "$recycle.bin"}


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _IGNORED


def _raise_listing_error(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise RoliError(f"Cannot list the directory {error.filename}: {error.strerror}. Fix its permissions.")


def iter_visible_files(directory: Path) -> Iterator[Path]:
    """Walk a directory, skipping hidden files, system metadata and the plots of runs.

    Args:
        directory: The root.

    Yields:
        The files, in sorted order.
    """
    for root, subdirectories, names in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        current = Path(root)
        # A run may have been written inside the dataset.
        if "plots" in subdirectories and "report.html" in names:
            subdirectories.remove("plots")
        visible, resolved = sorted(filter(_is_visible, subdirectories)), current.resolve()
        # A symlink to an ancestor would duplicate every image.
        subdirectories[:] = [name for name in visible if not resolved.is_relative_to((current / name).resolve())]
        yield from (current / name for name in sorted(filter(_is_visible, names)))


def select_image_files(files: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Separate the files that have an image suffix or an image header from the others.

    Args:
        files: Any files.

    Returns:
        The image files and the other files, each in the given order.
    """
    images, others = list[Path](), list[Path]()
    for file in files:
        is_selected = file.suffix.lower() in IMAGE_SUFFIXES or (not _DUPLICATE.search(file.name) and is_image(file))
        (images if is_selected else others).append(file)
    return images, others


def log_skipped_files(directory: Path, files: Sequence[Path]) -> None:
    """Log the count of files that are not read, by suffix.

    Args:
        directory: The directory that was searched.
        files: Its files that are not images.
    """
    if suffixes := Counter(file.suffix.lower() or "with no extension" for file in files):
        counts = format_truncated_list([f"{count} {suffix}" for suffix, count in suffixes.most_common()])
        logger.warning(f"Skipped {len(files)} files in {directory} that have no known image format: {counts}.")


def list_image_files(directory: Path) -> list[Path]:
    """List the image files, and log the count of the others.

    Args:
        directory: The root, which is searched recursively.

    Returns:
        The image files, in sorted order.
    """
    images, others = select_image_files(iter_visible_files(directory))
    log_skipped_files(directory, others)
    return images
