"""The record that a command keeps in its run directory until it finishes, so that repeating the command resumes it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict, Unpack

import psutil

from hf_roli.runs.checkpoints import is_checkpoint_in
from hf_roli.runs.directory import RunDirectory
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import read_json


class _StoredState(TypedDict, total=False):
    settings: dict[str, object]
    # The digest of the dataset.
    images: str | None
    # The process id and creation time of the process that is training.
    owner: tuple[int, float] | None
    # The directory name of the latest complete checkpoint.
    checkpoint: str | None


class ResumeState:
    """The state of an unfinished run, compared with the current command.

    Args:
        output_dir: The run directory.
        settings: The current command's settings that affect the trained weights, by the name to show in errors.

    Attributes:
        directory: A directory for cached files, which `remove` deletes.
    """

    def __init__(self, output_dir: str | Path, settings: Mapping[str, object]) -> None:
        self._run = RunDirectory(output_dir)
        self.output_dir, file = self._run.path, self._run.resume_state_path
        self.directory = file.parent
        self._settings: dict[str, object] = json.loads(json.dumps(dict(settings), default=str))
        self._stored: _StoredState = read_json(file) if file.exists() else {}

    @property
    def is_resumable(self) -> bool:
        """Whether the directory has an unfinished run with the same settings."""
        return bool(self._stored) and not self._list_changes()

    @property
    def checkpoint(self) -> Path | None:
        """The checkpoint to resume from, if the run is resumable and has one."""
        name = self._stored.get("checkpoint") if self.is_resumable else None
        return self.output_dir / name if name and (self.output_dir / name).exists() else None

    @property
    def is_running(self) -> bool:
        """Whether another live process owns the run."""
        with suppress(psutil.Error):
            if (owner := self._stored.get("owner")) and owner[0] != os.getpid():
                process = psutil.Process(owner[0])
                return abs(process.create_time() - owner[1]) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return False

    def _list_changes(self) -> list[str]:
        stored = self._stored.get("settings", {})
        return [
            f"{name} was {_format_value(stored[name])} and is now {_format_value(value)}"
            for name, value in self._settings.items()
            if stored.get(name, value) != value
        ]

    def check_settings(self) -> None:
        """Raise `RoliError` if the unfinished run has different settings."""
        if changes := self._list_changes():
            raise RoliError(
                f"{self.output_dir} holds an unfinished run with other settings: {format_truncated_list(changes)}. "
                "Repeat its command to resume it, choose another --output_dir, or pass --overwrite_output_dir to "
                f"remove {self._run.format_own_contents() or 'its state'}."
            )

    def check_images(self, images: str | None) -> None:
        """Raise `RoliError` if the checkpoint was trained on a dataset whose digest is not `images`."""
        if self.checkpoint and self._stored["images"] != images:
            raise RoliError(
                f"The images or labels of --dataset have changed since the unfinished run in {self.output_dir} began. "
                "Choose another --output_dir, or delete that directory to start again."
            )

    def begin(self, images: str | None, checkpoint: Path | None) -> None:
        """Record that this process is training in the directory.

        Args:
            images: The digest of the dataset.
            checkpoint: The checkpoint that training resumes from.
        """
        name = checkpoint.name if checkpoint and is_checkpoint_in(checkpoint, self.output_dir) else None
        owner = os.getpid(), psutil.Process().create_time()
        self.update(settings=self._settings, images=images, owner=owner, checkpoint=name)

    @contextmanager
    def release_on_exit(self) -> Iterator[None]:
        """Give up ownership when the block ends, so that another process can resume the run while this one lives."""
        try:
            yield
        finally:
            if (owner := self._stored.get("owner")) and owner[0] == os.getpid():
                with suppress(OSError):
                    self.update(owner=None)

    def update(self, **values: Unpack[_StoredState]) -> None:
        """Change the stored fields in `values`, and write the file."""
        self._stored |= values
        self._run.write_resume_state(self._stored)

    def remove(self) -> None:
        """Delete the state, which marks the run as finished."""
        self._stored = {}
        self._run.remove_resume_state()


def _format_value(value: object) -> str:
    return "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
