"""Console output of a run: a progress bar, and one line per logged event."""

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerState

from hf_roli.trainer.config import TrainingConfig
from hf_roli.utils.logging import create_progress_bar, logger


def log_validation(position: str, metrics: dict[str, float], prefix: str, config: TrainingConfig) -> None:
    """Log one line with the accuracies in `metrics`, whose keys start with `prefix`, at a `position` in the run."""
    clean, robust, count = (
        metrics[f"{prefix}_{name}"] for name in ("clean_accuracy", "robust_accuracy", "num_samples")
    )
    names = ("smoothed", "certified by estimate") if config.sigma else ("clean", "robust")
    logger.info(
        f"{position}: validation accuracy {clean:.1%} {names[0]}, {robust:.1%} {names[1]} "
        f"({config.validation_attack}, {config.threat}, {count} images)"
    )


class ProgressCallback(TrainerCallback):
    """Replaces `Trainer`'s callback, which prints dicts to standard output."""

    _bar: tqdm

    def __init__(self, config: TrainingConfig) -> None:
        self._config = config

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        disable = self._config.disable_tqdm
        self._bar = create_progress_bar("Training", state.max_steps, initial=state.global_step, disable=disable)

    def on_step_end(self, *args: object, **_: object) -> None:
        self._bar.update()

    def on_train_end(self, *args: object, **_: object) -> None:
        self._bar.close()

    def on_log(self, args: object, state: object, control: object, logs: dict[str, float], **_: object) -> None:
        position = f"Epoch {logs.get('epoch', 0):.3g}"
        if "loss" in logs:
            threat = self._config.threat.scale_eps(logs["eps_share"])
            perturbation = f"sigma {self._config.sigma:g}" if self._config.sigma else threat
            logger.info(f"{position}: training loss {logs['loss']:.3f} at {perturbation}")
        if "eval_robust_accuracy" in logs:
            log_validation(position, logs, "eval", self._config)
