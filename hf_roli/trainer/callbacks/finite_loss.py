"""Checks the loss and the surrogate model for NaN and infinity, without synchronizing with the device in every step."""

from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_roli.trainer.checks import check_finite
from hf_roli.trainer.context import TrainingContext

_CHECK_INTERVAL = 32


class FiniteLossCallback(TrainerCallback):
    """Reads the `losses` that the trainer appends: after the first step, at an interval, and before any output."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self.losses: list[Tensor] = []

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        has_output = control.should_log or control.should_save or control.should_evaluate
        if has_output or control.should_training_stop or state.global_step % _CHECK_INTERVAL == 1:
            check_finite(self.losses, self._context.model, self._context.config, state.global_step - 1)
            self.losses.clear()
            for executors in self._context.executors_by_module.values():
                executors.check_surrogate()

    on_epoch_end = on_step_end
