"""Corrections to `Trainer`'s handling of a resumed run."""

from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState


class ResumeCallback(TrainerCallback):
    """Finds the best checkpoint of a moved run, and ends a run that resumes at its last step.

    Args:
        run_directory: The run directory, if the run resumes from a checkpoint inside it.
    """

    def __init__(self, run_directory: Path | None) -> None:
        self._run_directory, self._is_complete = run_directory, False

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._is_complete = state.global_step >= state.max_steps
        if self._run_directory and (best := self._run_directory / f"checkpoint-{state.best_global_step}").is_dir():
            state.best_model_checkpoint = str(best)

    def on_epoch_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._is_complete:
            # The checkpoint already contains this step's log entry and validation.
            control.should_log = control.should_evaluate = control.should_save = False
            control.should_training_stop = True
