"""Run a plan: search each cell on validation data, test its best trial, and write the report."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import FileLock
from optuna.trial import TrialState
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_roli.pipelines import training
from hf_roli.pipelines.parsing import OptionParser, TextOptions
from hf_roli.reporting.tables import format_csv
from hf_roli.runs.directory import TRIALS_FILE, RunDirectory
from hf_roli.runs.pages import COMPARISON_FILES, write_comparison
from hf_roli.sweeps.plan import Cell, Plan, slugify
from hf_roli.sweeps.store import DATABASE_FILE, CellStudy, Parameters, get_parameters, try_lock
from hf_roli.trainer.checkpoint_selection import get_validation_metrics
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import logger
from hf_roli.utils.resource_errors import DiskFullError

# Saves and tests a run that has finished training, without setting it up again.
type _Finalizer = Callable[[], None]


@dataclass(frozen=True)
class _TrainedTrial:
    parameters: Parameters
    finalize: _Finalizer


class _TrialCallback(TrainerCallback):
    """Reports validation scores to the pruner, and records the score of the final weights."""

    def __init__(self, trial: optuna.Trial) -> None:
        self._trial, self._reported_percent = trial, -1
        self.final_score: float | None = None

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: dict[str, float],
        **_: object,
    ) -> None:
        # Percentages make trials of different lengths comparable.
        percent = 100 * state.global_step // state.max_steps
        if percent > self._reported_percent:
            self._trial.report(_get_score(args, metrics), percent)
            self._reported_percent = percent
        if percent < 100 and self._trial.should_prune():
            raise optuna.TrialPruned

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if metrics := get_validation_metrics(args, state, ended=True):
            self.final_score = _get_score(args, metrics)


def _get_score(args: TrainingArguments, metrics: Mapping[str, float]) -> float:
    value = metrics[f"eval_{args.metric_for_best_model.removeprefix('eval_')}"]
    return value if args.greater_is_better else -value


def _run_job(
    command: str, options: TextOptions, callbacks: Sequence[TrainerCallback], finalize: bool
) -> _Finalizer | None:
    values = OptionParser(training.JOB_CLASSES[command]).convert_values(options)
    return training.run_training(*training.configure_job(command, values), callbacks, finalize=finalize)


class SweepWorker:
    """One of the processes that run a sweep.

    Args:
        plan: The sweep.
        directory: The output directory that all workers share.
    """

    def __init__(self, plan: Plan, directory: Path) -> None:
        self._plan, self._directory = plan, directory
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if (directory / DATABASE_FILE).exists() and not RunDirectory(directory).list_existing(".locks", TRIALS_FILE):
            raise RoliError(f"{directory} has a {DATABASE_FILE} that is not hf_roli's. Choose another --output_dir.")
        # Another worker may be writing the report.
        with FileLock(directory / ".locks" / "report"):
            RunDirectory(directory).check_comparison_writable([*COMPARISON_FILES, TRIALS_FILE])
        self._studies = [CellStudy(directory, plan, cell) for cell in plan.cells]
        # The best trial of the current cell, if this worker trained it.
        self._best_trial: _TrainedTrial | None = None

    def run(self, *, retry_failed: bool = False) -> None:
        """Run trials until all have been started. The worker that finishes a cell tests its best trial.

        Args:
            retry_failed: Whether to run the failed trials again.
        """
        for study in self._studies:
            if retry_failed:
                study.requeue_failed_trials()
            while self._run_next_trial(study):
                gc.collect()
            if study.is_finished:
                self._test_best_trial(study)
            self._best_trial = None
        with FileLock(self._directory / ".locks" / "report"):
            self._write_report()

    def _get_trial_directory(self, cell: Cell, parameters: Parameters) -> Path:
        options = _format_values(parameters)
        prefix = slugify("-".join(f"{name}={value}" for name, value in options.items()))[:80]
        name = f"{prefix}-{_compute_suffix(options)}".lstrip("-") if cell.search_space else ""
        return self._directory / cell.name / name

    def _run_trial_job(
        self, study: CellStudy, parameters: Parameters, callbacks: Sequence[TrainerCallback], finalize: bool
    ) -> _Finalizer | None:
        options = study.cell.options | _format_values(parameters)
        options["output_dir"] = str(self._get_trial_directory(study.cell, parameters))
        if study.is_reconfigured:
            options["overwrite_output_dir"] = "true"
        if isinstance(pretraining := options.get("model"), dict):
            options["model"] = str(self._pretrain_backbone(pretraining))
        if self._plan.command == "train":
            options["probe_cache"] = str(self._directory / "probes")
        return _run_job(self._plan.command, options, callbacks, finalize)

    def _pretrain_backbone(self, options: TextOptions) -> Path:
        """Return the backbone's directory. Only the first trial that uses it runs the pretraining."""
        directory = self._directory / "backbones" / f"{options.get('task', 'embedding')}-{_compute_suffix(options)}"
        with FileLock(self._directory / ".locks" / directory.name):
            if not RunDirectory(directory).has_finished:
                _run_job("pretrain", options | {"output_dir": str(directory)}, [], finalize=True)
        return directory

    def _run_next_trial(self, study: CellStudy) -> bool:
        with ExitStack() as stack:
            if (acquired := study.acquire_trial(stack)) is None:
                return False
            trial, parameters = acquired
            logger.info(f"\nTrial {trial.number} of {study.cell.name}{_describe_parameters(parameters)}")
            directory, is_search = self._get_trial_directory(study.cell, parameters), bool(study.cell.search_space)
            callback, value, finalizer = _TrialCallback(trial), None, None
            state: TrialState | None = TrialState.FAIL
            try:
                # An adaptive search may sample the same parameters twice.
                with FileLock(study.get_lock_file(directory.name)):
                    if is_search or not RunDirectory(directory).has_finished:
                        finalizer = self._run_trial_job(study, parameters, [callback], finalize=not is_search)
                if is_search and (callback.final_score is None or math.isnan(callback.final_score)):
                    raise RoliError("A search selects on validation data, but the last step has no validation score.")
                trial.set_user_attr("validation", callback.final_score)
                state, value = None, callback.final_score or 0.0  # Optuna derives the state from the value.
            except optuna.TrialPruned:
                logger.info("The trial was pruned.")
                state = TrialState.PRUNED
            except DiskFullError:
                raise
            except Exception as error:  # Any other error may be specific to this trial.
                trial.set_user_attr("error", format_first_line(error))
                logger.warning(f"The trial failed: {format_first_line(error)}")
            study.study.tell(trial, values=value, state=state)
            # A logging integration has one current run, which the next trial replaces.
            if finalizer and study.get_best_parameters() == parameters and "report_to" not in study.cell.options:
                self._best_trial = _TrainedTrial(parameters, finalizer)
        return True

    def _test_best_trial(self, study: CellStudy) -> None:
        with try_lock(study.get_lock_file("test")) as acquired:
            best = study.get_best_parameters() if acquired else None
            if best is not None and not RunDirectory(self._get_trial_directory(study.cell, best)).has_finished:
                logger.info(f"\nTesting the best trial of {study.cell.name}{_describe_parameters(best)}.")
                try:
                    if self._best_trial and self._best_trial.parameters == best:
                        self._best_trial.finalize()
                    else:
                        self._run_trial_job(study, best, [], finalize=True)
                except DiskFullError:
                    raise
                except RoliError as error:
                    logger.warning(f"Testing failed: {error}")

    def _write_report(self) -> None:
        rows = [
            {"cell": study.cell.name, "trial": trial.number, "state": trial.state.name.lower(), **get_parameters(trial)}
            | {key: trial.user_attrs.get(key) for key in ("validation", "error")}
            for study in self._studies
            for trial in study.trials
        ]
        RunDirectory(self._directory).write_files({TRIALS_FILE: format_csv(rows).encode("utf-8-sig")})
        if not all(study.is_finished for study in self._studies):
            logger.info("Other workers are running the remaining trials. The last one writes the report.")
            return
        runs = {
            study.cell.name: directory
            for study in self._studies
            if (best := study.get_best_parameters()) is not None
            and RunDirectory(directory := self._get_trial_directory(study.cell, best)).has_finished
        }
        if runs:
            write_comparison(runs, self._directory, [cell.name for cell in self._plan.cells if cell.name not in runs])
            logger.info(f"Wrote the report to {self._directory / 'report.html'}.")
        failed_count = sum(row["state"] == "fail" for row in rows)
        message = f"{failed_count} of {len(rows)} trials failed; {self._directory / TRIALS_FILE} lists the errors."
        if not runs:
            raise RoliError(f"No cell has a tested run. {message} Fix the cause, and pass --retry_failed.")
        if failed_count:
            logger.warning(message)


def _compute_suffix(options: TextOptions) -> str:
    return compute_digest(sorted(options.items()))[:8]


def _format_values(parameters: Parameters) -> TextOptions:
    return {name: f"{value:.4g}" if isinstance(value, float) else str(value) for name, value in parameters.items()}


def _describe_parameters(parameters: Parameters) -> str:
    text = ", ".join(f"{name} {value}" for name, value in _format_values(parameters).items())
    return f" ({text})" if text else ""
