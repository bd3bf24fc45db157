"""Select the directory that a job writes to."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import count
from pathlib import Path

from accelerate.utils import broadcast_object_list
from filelock import BaseFileLock, FileLock, Timeout

from hf_roli.evaluation.workers import get_distributed_state
from hf_roli.options.jobs import PretrainJobOptions, TrainJobOptions
from hf_roli.pipelines.parsing import list_option_names
from hf_roli.results import RESULTS_FILE
from hf_roli.runs.checkpoints import find_checkpoint
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.resume_state import ResumeState
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.utils.errors import RoliError
from hf_roli.utils.fields import Role
from hf_roli.utils.logging import is_main_process, logger


def reserve_numbered_directory(
    model: str, job_name: str, is_occupied: Callable[[Path], bool]
) -> tuple[str, BaseFileLock | None]:
    """Reserve the first available `runs/MODEL-JOB-NUMBER`, the default `--output_dir`.

    Args:
        model: The model's name or path.
        job_name: The middle part of the directory name.
        is_occupied: Whether a directory is unavailable because of its contents.

    Returns:
        The directory and, on the main process, the lock that keeps concurrent commands from selecting it. The lock is
        released when it is no longer referenced.
    """
    model_name, selected, lock = Path(model.replace(":", "-")).resolve().name, "", None
    for number in count(1) if is_main_process() else ():
        if not is_occupied(directory := Path("runs", f"{model_name}-{job_name}-{number}")):
            # A singleton is reentrant, so a process can resume the job that it has interrupted.
            lock = FileLock(directory.resolve().parent / ".locks" / directory.name, is_singleton=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            selected = str(directory)
            break
    return broadcast_object_list([selected])[0] if get_distributed_state() else selected, lock


def reserve_results_directory(
    output_dir: str | Path | None, model: str, job_name: str
) -> tuple[str | Path, BaseFileLock | None]:
    """Return `output_dir` or, if it is unset, the result of `reserve_numbered_directory` for `model` and `job_name`."""
    if output_dir:
        return output_dir, None
    # A directory without results is reused, so that the same command resumes.
    return reserve_numbered_directory(model, job_name, lambda directory: (directory / RESULTS_FILE).exists())


def _resolve_source(source: str | list[str] | None) -> object:
    if isinstance(source, list):
        return [_resolve_source(item) for item in source]
    return str(Path(source).resolve()) if source and Path(source).exists() else source


def assign_output_directory(
    options: TrainJobOptions | PretrainJobOptions, args: AdversarialTrainingArguments, output_dir: object, job_name: str
) -> BaseFileLock | None:
    """Set `args.output_dir`, and set `args` to resume an unfinished run with the same options in that directory.

    Args:
        options: The job's options.
        args: The job's training arguments, modified in place.
        output_dir: The requested directory, or `None` for a numbered one.
        job_name: The middle part of a numbered directory's name.

    Returns:
        The lock on a numbered directory. Keep a reference to it while the job runs.
    """
    sources = {"model": _resolve_source(options.model), "dataset": _resolve_source(options.dataset)}
    values = asdict(options) | args.to_dict() | sources
    ignored = list_option_names((type(options), type(args)), Role.WEIGHT_INDEPENDENT)
    # These keys are stored in unfinished runs.
    settings = {f"--{name}": value for name, value in values.items() if name not in ignored}
    settings["the number of processes"] = args.world_size

    def is_occupied(directory: Path) -> bool:
        state = ResumeState(directory, settings)
        return state.is_running or (directory.exists() and any(directory.iterdir()) and not state.is_resumable)

    if output_dir is None and args.resume_from_checkpoint:
        raise RoliError(f"--resume_from_checkpoint {args.resume_from_checkpoint} requires the run's --output_dir.")
    if output_dir:
        args.output_dir, lock = str(Path(str(output_dir)).expanduser()), None
    else:
        args.output_dir, lock = reserve_numbered_directory(options.model, job_name, is_occupied)
    args.resume_state = state = ResumeState(args.output_dir, settings)
    if state.is_running:
        raise RoliError(f"Another process is training in {args.output_dir}. Stop it, or choose another --output_dir.")
    may_replace = args.overwrite_output_dir or state.is_resumable
    if not (may_replace or args.resume_from_checkpoint):
        state.check_settings()
    if not state.is_resumable:
        directory = RunDirectory(args.output_dir, overwrite=may_replace)
        directory.check_model_writable(is_new_run=not args.resume_from_checkpoint)
    if checkpoint := state.checkpoint or args.resume_from_checkpoint:
        args.resume_from_checkpoint = str(find_checkpoint(checkpoint, args.output_dir))
    logger.info(
        f"{'Resuming the unfinished run in' if state.is_resumable else 'Writing the run to'} {args.output_dir}."
    )
    return lock
