"""Locate and inspect checkpoints."""

import re
from pathlib import Path

from hf_roli.runs.metadata import CONFIG_FILE, PRETRAINING_FILE
from hf_roli.utils.errors import RoliError
from hf_roli.utils.files import read_json

_STATE_FILE = "trainer_state.json"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return every `checkpoint-N` in `directory`, whoever wrote it, in the order of the steps."""
    paths = (path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name))
    return sorted(paths, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def is_own_checkpoint(path: Path) -> bool:
    """Return whether this package's trainer wrote the checkpoint `path`. Checkpoints are never incomplete."""
    return (path / _STATE_FILE).exists() and any((path / name).exists() for name in (CONFIG_FILE, PRETRAINING_FILE))


def find_checkpoint(choice: str | Path | bool, output_dir: str) -> Path:
    """Resolve the value of `resume_from_checkpoint`.

    Args:
        choice: A checkpoint directory, or `True` or `"true"` for the latest checkpoint in `output_dir`.
        output_dir: The run directory.

    Returns:
        An existing checkpoint directory.
    """
    use_latest = str(choice).lower() == "true"
    candidates = list_checkpoints(Path(output_dir)) if use_latest else [Path(str(choice))]
    if not (own := [path for path in candidates if is_own_checkpoint(path)]):
        raise RoliError(f"There is no checkpoint to resume from in {output_dir if use_latest else choice}.")
    return own[-1]


def is_checkpoint_in(checkpoint: Path | None, output_dir: str | Path) -> bool:
    """Return whether `checkpoint` is a direct subdirectory of `output_dir`."""
    return checkpoint is not None and checkpoint.resolve().parent == Path(output_dir).resolve()


def read_elapsed_seconds(checkpoint: Path) -> float:
    """Return the training time up to `checkpoint`, from its log."""
    log = read_json(checkpoint / _STATE_FILE)["log_history"]
    return max((entry.get("seconds", 0.0) for entry in log), default=0.0)
