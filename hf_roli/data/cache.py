"""A temporary file of decoded images, so that each epoch and attack does not decode them again."""

import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import IO

import torch
from torch import Tensor

_MAX_BYTES = 4 << 30


class PixelCache:
    """Caches uint8 images, up to 4 GiB or a quarter of the free disk space. A copy starts empty."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: dict[Hashable, tuple[int, torch.Size]] = {}
        self._size_bytes = self._max_bytes = 0

    def __reduce__(self) -> tuple[type["PixelCache"], tuple[()]]:
        return PixelCache, ()

    def get(self, key: Hashable) -> Tensor | None:
        """Read an image.

        Args:
            key: The key that was passed to `put`.

        Returns:
            The uint8 pixels, or `None` on a cache miss or in a `DataLoader` worker.
        """
        if self._file is None or key not in self._entries or _is_loader_worker():
            return None
        offset, shape = self._entries[key]
        self._file.seek(offset)
        return torch.frombuffer(bytearray(self._file.read(shape.numel())), dtype=torch.uint8).view(shape)

    def put(self, key: Hashable, pixels: Tensor) -> None:
        """Store an image, unless the cache is full or this is a `DataLoader` worker.

        Args:
            key: Identifies the image and its preprocessing.
            pixels: A uint8 CPU tensor of shape `(3, height, width)`.
        """
        if _is_loader_worker():
            return
        # On a full or read-only disk, the image is decoded again at its next use.
        with suppress(OSError):
            if self._file is None:
                self._max_bytes = min(_MAX_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._size_bytes + pixels.numel() <= self._max_bytes:
                self._file.seek(self._size_bytes)
                if self._file.write(pixels.numpy().tobytes()) == pixels.numel():
                    self._entries[key] = self._size_bytes, pixels.shape
                    self._size_bytes += pixels.numel()


def _is_loader_worker() -> bool:
    """Workers bypass the cache, because forked processes share one file offset."""
    return torch.utils.data.get_worker_info() is not None
