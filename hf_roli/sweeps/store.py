"""A sweep's trials in Optuna's SQLite storage, shared by any number of workers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import optuna
from filelock import FileLock, Timeout
from optuna.trial import FrozenTrial, TrialState

from hf_roli.pipelines.parsing import list_option_names
from hf_roli.pipelines.training import JOB_CLASSES
from hf_roli.sweeps.plan import Cell, Plan, Range
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.fields import Role

# A trial's value for each searched option.
type Parameters = Mapping[str, str | float]

DATABASE_FILE = "sweep.db"
# Keys of the user attributes in the database.
_REQUEUED_KEY, _SETTINGS_KEY, _RECONFIGURED_KEY, _PARAMETERS_KEY = "replaced", "settings", "mended", "choice"


@contextmanager
def try_lock(file: Path) -> Iterator[bool]:
    """Hold a lock if it is available. The operating system releases the locks of a killed worker.

    Args:
        file: The lock file.

    Yields:
        Whether the lock was acquired.
    """
    lock = FileLock(file)
    with suppress(Timeout):
        lock.acquire(blocking=False)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def get_parameters(trial: FrozenTrial) -> Parameters:
    """Return a trial's parameters, which are also stored while it is queued."""
    return dict(trial.user_attrs.get(_PARAMETERS_KEY, {}))


class CellStudy:
    """The Optuna study of one cell, created or loaded.

    Args:
        directory: The sweep's output directory.
        plan: The sweep.
        cell: One of the plan's cells.
    """

    def __init__(self, directory: Path, plan: Plan, cell: Cell) -> None:
        self._lock_directory, self._plan, self.cell = directory / ".locks", plan, cell
        # Creating a trial and locking it must be atomic, or another worker would requeue it as abandoned.
        self._store_lock = FileLock(self._lock_directory / "store")
        # Prunes the worst quartile after a third of the run; steps are percentages.
        pruner = optuna.pruners.PercentilePruner(75.0, n_startup_trials=3, n_warmup_steps=33)
        with self._store_lock:
            self.study = optuna.create_study(
                storage=f"sqlite:///{directory.resolve() / DATABASE_FILE}",
                study_name=cell.name,
                direction="maximize",
                pruner=pruner if plan.prune else optuna.pruners.NopPruner(),
                load_if_exists=True,
            )
            self._check_settings(directory)
            existing = [get_parameters(trial) for trial in self.study.trials]
            for parameters in cell.list_grid_points() if plan.trial_count is None else ():
                if parameters not in existing:
                    self._enqueue_trial(parameters)

    def _check_settings(self, directory: Path) -> None:
        classes = JOB_CLASSES[self._plan.command]
        # An option that changes what is measured is fixed even if the weights do not depend on it.
        ignored = set(list_option_names(classes, Role.WEIGHT_INDEPENDENT))
        ignored -= set(list_option_names(classes, Role.NOT_SEARCHABLE))
        options = {name: value for name, value in self.cell.options.items() if name not in ignored}
        space = {name: asdict(v) if isinstance(v, Range) else v for name, v in self.cell.search_space.items()}
        current = {"command": self._plan.command, **options, **space}
        stored = self.study.user_attrs.get(_SETTINGS_KEY, current)
        changed = sorted(name for name in current.keys() | stored.keys() if current.get(name) != stored.get(name))
        # If every trial has failed, a change may fix the cause. Optuna cannot change a search space.
        may_change = all(trial.state == TrialState.FAIL for trial in self.trials) and space.keys().isdisjoint(changed)
        if changed and not may_change:
            names = format_truncated_list(changed)
            raise RoliError(f"The sweep in {directory} started with a different {names}. Choose another --output_dir.")
        self.study.set_user_attr(_SETTINGS_KEY, current)
        if changed:
            self.study.set_user_attr(_RECONFIGURED_KEY, True)

    @property
    def is_reconfigured(self) -> bool:
        """Whether the trial directories may contain runs that failed with other settings."""
        return _RECONFIGURED_KEY in self.study.user_attrs

    @property
    def trials(self) -> list[FrozenTrial]:
        """All trials except those that were requeued."""
        requeued = self.study.user_attrs.get(_REQUEUED_KEY, [])
        return [trial for trial in self.study.trials if trial.number not in requeued]

    @property
    def is_finished(self) -> bool:
        """Whether every planned trial has finished."""
        with self._store_lock:
            trials = self.trials
        return all(trial.state.is_finished() for trial in trials) and len(trials) >= (self._plan.trial_count or 0)

    def get_lock_file(self, name: str | int) -> Path:
        """Return the path of this cell's lock called `name`."""
        return self._lock_directory / f"{self.cell.name}.{name}"

    def _enqueue_trial(self, parameters: Parameters) -> None:
        self.study.enqueue_trial(dict(parameters), user_attrs={_PARAMETERS_KEY: parameters})

    def _requeue_trial(self, trial: FrozenTrial) -> None:
        self._enqueue_trial(get_parameters(trial))
        self.study.set_user_attr(_REQUEUED_KEY, [*self.study.user_attrs.get(_REQUEUED_KEY, []), trial.number])

    def _requeue_abandoned_trials(self) -> None:
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            with try_lock(self.get_lock_file(trial.number)) as acquired:
                # The trial may have finished since it was read.
                if acquired and not self.study.trials[trial.number].state.is_finished():
                    self._requeue_trial(trial)
                    self.study.tell(trial.number, state=TrialState.FAIL)

    def requeue_failed_trials(self) -> None:
        """Queue the parameters of each failed trial again."""
        with self._store_lock:
            for trial in self.trials:
                if trial.state == TrialState.FAIL:
                    self._requeue_trial(trial)

    def acquire_trial(self, stack: ExitStack) -> tuple[optuna.Trial, Parameters] | None:
        """Start the next trial.

        Args:
            stack: Receives the trial's lock. Report the trial's outcome before closing it.

        Returns:
            The trial and its parameters, or `None` if every trial has been started.
        """
        with self._store_lock:
            self._requeue_abandoned_trials()
            trials = self.trials
            if len(trials) >= (self._plan.trial_count or 0) and all(t.state != TrialState.WAITING for t in trials):
                return None
            # Seeded by the trial count, so that neither another worker nor a restart samples the same values.
            self.study.sampler = optuna.samplers.TPESampler(seed=len(trials), n_startup_trials=5, constant_liar=True)
            trial = self.study.ask()
            parameters = {name: _suggest_value(trial, name, values) for name, values in self.cell.search_space.items()}
            trial.set_user_attr(_PARAMETERS_KEY, parameters)
            stack.enter_context(FileLock(self.get_lock_file(trial.number)))
            return trial, parameters

    def get_best_parameters(self) -> Parameters | None:
        """Return the parameters of the best completed trial, or `None` if no trial has completed."""
        completed = [trial for trial in self.trials if trial.state == TrialState.COMPLETE]
        return get_parameters(max(completed, key=lambda trial: trial.value or 0.0)) if completed else None


def _suggest_value(trial: optuna.Trial, name: str, values: list[str] | Range) -> str | float:
    if isinstance(values, list):
        return trial.suggest_categorical(name, values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return trial.suggest_int(name, values.low, values.high, log=values.log)
    return trial.suggest_float(name, values.low, values.high, log=values.log)
