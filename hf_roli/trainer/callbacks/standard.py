"""The callbacks that every run has."""

from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerCallback

from hf_roli.trainer.callbacks.averaging import WeightAveragingCallback
from hf_roli.trainer.callbacks.epoch_interval import EpochIntervalCallback
from hf_roli.trainer.callbacks.finite_loss import FiniteLossCallback
from hf_roli.trainer.callbacks.resume import ResumeCallback
from hf_roli.trainer.context import TrainingContext


class RunCallbacks:
    """The callbacks of one `train()`.

    Args:
        context: The run.
        extra: The trainer subclass's own callbacks.
        resumed_directory: The run directory, if the run resumes from a checkpoint inside it.

    Attributes:
        ordered: All of them. The first decides whether an epoch saves, which the others read.
    """

    def __init__(
        self, context: TrainingContext, extra: Sequence[TrainerCallback], resumed_directory: Path | None
    ) -> None:
        self.finite_loss, self.averaging = FiniteLossCallback(context), WeightAveragingCallback(context)
        interval = [EpochIntervalCallback()] if context.config.skips_epochs else []
        self.ordered = [*interval, self.finite_loss, self.averaging, *extra, ResumeCallback(resumed_directory)]
