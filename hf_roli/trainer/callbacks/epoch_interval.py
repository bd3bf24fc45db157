"""Limits how often a run of short epochs validates and saves."""

import math

from transformers import TrainerCallback, TrainerControl, TrainerState

_MIN_INTERVAL_STEPS, _SHORT_RUN_STEPS, _MAX_SHORT_RUN_VALIDATIONS = 64, 200, 20


def get_epoch_interval(step_count: int, epoch_count: int) -> int:
    """Get the epochs between two validations, for a run of `step_count` steps in `epoch_count` epochs."""
    if step_count < _SHORT_RUN_STEPS:
        return max(math.ceil(epoch_count / _MAX_SHORT_RUN_VALIDATIONS), 1)
    return math.ceil(_MIN_INTERVAL_STEPS * epoch_count / step_count)


class EpochIntervalCallback(TrainerCallback):
    """Skips the validation and the checkpoint of the other epochs, which would take a third of such a run."""

    def on_epoch_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        interval = get_epoch_interval(state.max_steps, state.num_train_epochs)
        if round(state.epoch) % interval and state.global_step < state.max_steps:
            control.should_evaluate = control.should_save = False
