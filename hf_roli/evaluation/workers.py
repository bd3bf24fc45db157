"""Batched per-sample computation that is distributed over processes and resumable."""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor, distributed

from hf_roli.utils.devices import fork_seeded_rng, get_default_device, is_distributed_launch
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import logger

_BatchLoader = Callable[[list[int]], tuple[Tensor, ...]]
# A process without a batch waits for a whole attack run on another, which can exceed the default group's timeout (ten
# minutes under NCCL). A process that dies closes its gloo connections, so the others fail at once all the same.
_GATHER_TIMEOUT = timedelta(days=7)


class _BatchResult(TypedDict):
    values: Sequence[object]
    seconds: float


def get_distributed_state() -> PartialState | None:
    """Return accelerate's process state, or `None` if only one process was launched."""
    return PartialState(cpu=get_default_device().type == "cpu") if is_distributed_launch() else None


class BatchRunner:
    """Runs batches whose contents and seeds are independent of the process count and of interruptions.

    The journal stores each batch's result under a digest of the model, the seed and the input tensors, so a result is
    reused only for the same computation.

    Args:
        batch_size: The largest batch.
        seed: The seed of the evaluation.
        device: The device that batches are moved to.
        journal_path: The journal, which only the main process reads and writes. `None` disables resuming.
        model_digest: Identifies the model and the settings that affect its outputs.
    """

    def __init__(
        self, batch_size: int, seed: int, device: torch.device, journal_path: Path | None, model_digest: str
    ) -> None:
        self.batch_size, self.seed, self.device, self._model_digest = batch_size, seed, device, model_digest
        state = get_distributed_state()
        self._rank: int = state.process_index if state else 0
        self.process_count: int = state.num_processes if state else 1
        self._journal_path = journal_path if self._rank == 0 else None
        self._group = distributed.new_group(backend="gloo", timeout=_GATHER_TIMEOUT) if self.process_count > 1 else None
        self._completed = self._gather_values(self._read_journal())[0]
        self._has_logged_resume = False

    def close(self) -> None:
        """Release the process group."""
        if self._group is not None:
            distributed.destroy_process_group(self._group)

    def map_batches[T](
        self,
        seed_key: str,
        indices: Sequence[int],
        load_batch: _BatchLoader,
        compute: Callable[..., list[T]],
        on_progress: Callable[[int], object] = lambda sample_count: None,
    ) -> tuple[list[T], float]:
        """Compute one value per index. Every process must call this with the same arguments.

        Args:
            seed_key: Hashed into each batch's seed. Changing it changes results.
            indices: The samples.
            load_batch: Maps a batch of indices to tensors.
            compute: Maps those tensors to one JSON-serializable value per sample.
            on_progress: Called with the number of samples completed since its last call.

        Returns:
            The values, and the seconds spent on them, including those before an interruption.
        """
        batch_count = math.ceil(len(indices) / self.batch_size)
        batches = [part.tolist() for part in np.array_split(indices, batch_count)] if batch_count else []
        values, seconds = list[T](), 0.0
        for start in range(0, batch_count, self.process_count):
            local_batches = batches[start + self._rank : start + self._rank + 1]
            local_entries = [self._run_batch(seed_key, batch, load_batch, compute) for batch in local_batches]
            entries = [entry for gathered in self._gather_values(local_entries) for entry in gathered]
            self._append_to_journal([entry for entry in entries if entry[0] not in self._completed])
            values += [cast(T, value) for _, result in entries for value in result["values"]]
            seconds += max(result["seconds"] for _, result in entries)
            on_progress(sum(len(result["values"]) for _, result in entries))
        return values, seconds

    def _gather_values[T](self, value: T) -> list[T]:
        values = [value] * self.process_count
        if self._group is not None:
            distributed.all_gather_object(values, value, cast(distributed.ProcessGroup, self._group))
        return values

    def _run_batch(
        self, seed_key: str, indices: list[int], load_batch: _BatchLoader, compute: Callable[..., Sequence[object]]
    ) -> tuple[str, _BatchResult]:
        start = time.perf_counter()
        seed = int(compute_digest(self.seed, seed_key, indices)[:15], 16)
        with fork_seeded_rng(seed, self.device):
            tensors = load_batch(indices)
            key = compute_digest(self._model_digest, seed, *tensors)
            if key in self._completed:
                if not self._has_logged_resume:
                    logger.info("Resuming an interrupted evaluation.")
                self._has_logged_resume = True
                return key, self._completed[key]
            with torch.no_grad():
                values = compute(*(tensor.to(self.device) for tensor in tensors))
        return key, {"values": values, "seconds": time.perf_counter() - start}

    def _read_journal(self) -> dict[str, _BatchResult]:
        if self._journal_path is None or not self._journal_path.exists():
            return {}
        # A killed process can leave an incomplete last line.
        complete_lines = self._journal_path.read_bytes().rpartition(b"\n")[0]
        os.truncate(self._journal_path, len(complete_lines) + bool(complete_lines))
        return dict(json.loads(line) for line in complete_lines.splitlines())

    def _append_to_journal(self, entries: list[tuple[str, _BatchResult]]) -> None:
        if self._journal_path is not None and entries:
            self._journal_path.parent.mkdir(parents=True, exist_ok=True)
            with self._journal_path.open("a") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)
