"""Weight averaging (Izmailov et al., 2018)."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import TrainerCallback, TrainerState

from hf_roli.trainer.batch_norm import get_running_statistics
from hf_roli.trainer.context import TrainingContext
from hf_roli.utils.modes import get_trainable_parameters

_FILE_NAME = "average.safetensors"
# Step t has a weight of about t ** 4, which centers the average at five sixths of the run.
_RECENCY = 5


class WeightAveragingCallback(TrainerCallback):
    """With `average_weights`, ends the run of `context` on a weighted mean of its steps."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        self._average: dict[str, Tensor] = {}

    def on_train_begin(self, *args: object, **_: object) -> None:
        model = self._context.model
        self._current = {name: parameter.detach() for name, parameter in get_trainable_parameters(model).items()}
        self._current |= get_running_statistics(model)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if not self._context.config.average_weights:
            return
        # A recovery from a collapse restarts the average.
        step = state.global_step - self._context.adversary.schedule.recovered_at
        self._average = self._average or {name: tensor.clone() for name, tensor in self._current.items()}
        average, current = [self._average[name] for name in self._current], list(self._current.values())
        torch._foreach_lerp_(average, current, min(_RECENCY / step, 1.0))
        if state.global_step == state.max_steps:
            # The last validation then compares the average with the earlier checkpoints.
            torch._foreach_copy_(current, average)

    def save(self, checkpoint: Path) -> None:
        """Write the average into the `checkpoint` directory."""
        if self._average:
            save_file({name: tensor.contiguous() for name, tensor in self._average.items()}, checkpoint / _FILE_NAME)

    def restore(self, checkpoint: Path) -> None:
        """Read the average from the `checkpoint` directory, if it has one."""
        stored = load_file(checkpoint / _FILE_NAME) if (checkpoint / _FILE_NAME).exists() else {}
        self._average = {name: tensor.to(self._context.config.device) for name, tensor in stored.items()}
