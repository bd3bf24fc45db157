"""Out-of-memory and disk-full errors, translated into messages with a remedy."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hf_roli.utils.errors import RoliError

_NO_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_NO_DISK = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    *("file write failed", "unexpected pos", "iostream error"),
)


@contextmanager
def translate_resource_errors(batch_flag: str) -> Iterator[None]:
    """Raise `OutOfMemoryError`, which recommends lowering `batch_flag`, or `DiskFullError` for such failures."""
    try:
        yield
    except RoliError:
        raise
    except Exception as error:
        # torch and safetensors report both in generic errors, which only the message distinguishes.
        text = f"{error} {error.__context__}"
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(marker in text for marker in _NO_MEMORY):
            raise OutOfMemoryError(f"The run is out of memory. Lower {batch_flag}, or --image_size.") from error
        if any(marker in text for marker in _NO_DISK):
            raise DiskFullError(
                "A file could not be written, since the disk is full. What was saved before is intact. "
                "Free some space, and run the same command again."
            ) from error
        raise


class OutOfMemoryError(RoliError, torch.OutOfMemoryError):
    """Also torch's error, which callers that reduce the batch size catch."""


class DiskFullError(RoliError):
    """A write failed for lack of space."""
