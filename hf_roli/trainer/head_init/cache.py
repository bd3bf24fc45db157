"""Stage 1's progress on disk, for a killed run and for other runs with the same stage 1."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypedDict

import torch
from accelerate.utils import broadcast_object_list
from filelock import FileLock
from torch import Tensor, nn

from hf_roli.modeling.classifier import Classifier
from hf_roli.results import get_library_versions
from hf_roli.runs.saving import compute_reference_logits
from hf_roli.trainer.context import TrainingContext
from hf_roli.utils.files import compute_digest, write_file_atomically


class ProbeState(TypedDict, total=False):
    """What stage 1 has computed so far. `max_tolerated_eps` is a fraction of eps."""

    max_tolerated_eps: float
    logs: list[dict[str, float]]
    epoch_count: int
    optimizer: dict[str, Any]
    scheduler: dict[str, Any]
    best_score: tuple[float, float]
    best_head: list[Tensor]


class ProbeCache:
    """Saves and restores the head together with `state`.

    Args:
        head: The head's parameters.
        file: The cache file, or `None` on other processes than the main one and for a run without a cache.
    """

    def __init__(self, head: list[nn.Parameter], file: Path | None) -> None:
        self._head, self._file = head, file
        # The main process reads for all, since others may have another disk or round the key's logits differently.
        stored = broadcast_object_list([torch.load(file, map_location="cpu") if file and file.exists() else None])[0]
        self.is_restored = stored is not None
        self.state: ProbeState = stored["state"] if stored else {"logs": []}
        self.restored_seconds: float = stored["seconds"] if stored else 0.0
        self._start_time = time.monotonic() - self.restored_seconds
        if stored:
            self.set_head(stored["head"])

    @property
    def seconds(self) -> float:
        """The duration of stage 1 so far, including the restored part."""
        return time.monotonic() - self._start_time

    def copy_head(self) -> list[Tensor]:
        """Copy the head's current values."""
        return [parameter.detach().clone() for parameter in self._head]

    @torch.no_grad()
    def set_head(self, values: list[Tensor]) -> None:
        """Write `values` into the head in place."""
        for parameter, value in zip(self._head, values, strict=True):
            parameter.copy_(value)

    def save(self) -> None:
        """Write the head and `state` to the file, if there is one."""
        if self._file is not None:
            with write_file_atomically(self._file) as temporary:
                torch.save({"state": self.state, "head": self.copy_head(), "seconds": self.seconds}, temporary)


@contextmanager
def open_probe_cache(
    context: TrainingContext, classifier: Classifier, head: list[nn.Parameter], steps: int
) -> Iterator[ProbeCache]:
    """Lock and read the cache entry of a stage 1 of `steps` probe steps. Another run with the same key waits."""
    config, file = context.config, None
    is_cacheable = context.adversary.custom_attack is None and config.process_index == 0
    if config.probe_directory and is_cacheable and context.data.digest:
        # Methods that start as the identity give the same logits, and so share an entry.
        model_key = compute_reference_logits(classifier), classifier.spec
        settings_key = config.head_init, steps, config.probe_cache_key, get_library_versions()
        file = config.probe_directory / f"probe-{compute_digest(model_key, context.data.digest, settings_key)}.pt"
    with FileLock(file.with_suffix(".lock")) if file else nullcontext():
        yield ProbeCache(head, file)
