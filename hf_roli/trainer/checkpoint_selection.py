"""The rule that selects the best checkpoint."""

from pathlib import Path

from transformers import TrainerState, TrainingArguments

from hf_roli.trainer.arguments import CONSTRAINED_ACCURACY, AdversarialTrainingArguments
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.context import TrainingContext
from hf_roli.utils.logging import logger

ACCURACY_METRICS = ("robust_accuracy", "clean_accuracy")
# Robust overfitting: the adversarial validation loss as a multiple of its minimum.
_OVERFITTING_RATIO = 4 / 3


def is_in_eps_warmup(context: TrainingContext, step: int, max_steps: int) -> bool:
    """Whether the checkpoint of `step` precedes the end of the warmup, which makes it ineligible."""
    return 0 < context.adversary.get_eps_fraction(step + 1, max_steps) < context.adversary.schedule.ramp_end


def get_tie_tolerance(context: TrainingContext, state: TrainerState, metrics: dict[str, float]) -> float:
    """Get how far a later checkpoint may fall below the best metric and still be selected.

    The maximum of a noisy metric is mostly noise, so a later checkpoint wins within one standard error.

    Args:
        context: The run.
        state: The trainer's state, with the best metric so far.
        metrics: The later checkpoint's validation metrics.

    Returns:
        The tolerance; zero under robust overfitting, or if the recipe has no such rule.
    """
    name, best = context.config.metric_for_best_model.removeprefix("eval_"), state.best_metric
    if best is None or name not in ACCURACY_METRICS or not context.config.recipe.is_adaptive:
        return 0.0
    if name == "robust_accuracy" and best > 0 and _is_overfitting(context, state, metrics["eval_robust_loss"]):
        return 0.0
    return float((best * (1 - best) / metrics["eval_num_samples"]) ** 0.5) + 1e-9


def _is_overfitting(context: TrainingContext, state: TrainerState, loss: float) -> bool:
    """Robust overfitting (Rice et al., 2020). On few images, the adversarial loss shows it long before accuracy."""
    if not context.config.objective.is_adversarial or context.adversary.schedule.ramp_end < 1:
        # The model is not trained against this attack, so the loss grows with its confidence.
        return False
    eligible = [entry for entry in state.log_history if not is_in_eps_warmup(context, entry["step"], state.max_steps)]
    return any(loss > _OVERFITTING_RATIO * entry.get("eval_robust_loss", loss) for entry in eligible)


def add_constrained_accuracy(metrics: dict[str, float], config: TrainingConfig) -> dict[str, float]:
    """Add to validation `metrics` the one that ranks checkpoints under the `min_clean_accuracy` of `config`."""
    if config.min_clean_accuracy is None:
        return metrics
    shortfall = config.min_clean_accuracy - metrics["clean_accuracy"]
    return metrics | {CONSTRAINED_ACCURACY: -shortfall if shortfall > 1e-9 else metrics["robust_accuracy"]}


def log_selection(args: AdversarialTrainingArguments, state: TrainerState) -> None:
    """Log which checkpoint was selected and why, from the trainer's `args` and its final `state`."""
    metric, entry = args.metric_for_best_model.removeprefix("eval_"), get_validation_metrics(args, state, ended=True)
    step, floor = entry["step"], args.min_clean_accuracy
    if floor is None:
        is_maximum = entry.get(f"eval_{metric}") == state.best_metric
        reason = "the best" if is_maximum else "the latest within one standard error of the best"
        logger.info(f"Keeping step {step}, {reason} by validation {metric}.")
        return
    accuracies = f"{entry['eval_clean_accuracy']:.1%} clean and {entry['eval_robust_accuracy']:.1%} robust"
    if entry[f"eval_{metric}"] >= 0:
        logger.info(f"Keeping step {step}, the most robust that reaches min_clean_accuracy={floor:g}: {accuracies}.")
    else:
        logger.warning(
            f"No checkpoint reaches min_clean_accuracy={floor:g}. Keeping the nearest, step {step}: {accuracies}."
        )


def get_validation_metrics(args: TrainingArguments, state: TrainerState, *, ended: bool) -> dict[str, float]:
    """Get the logged validation metrics of the model's current weights.

    Args:
        args: The trainer's arguments.
        state: The trainer's state.
        ended: Whether training has ended, so that the best checkpoint has been loaded.

    Returns:
        The metrics; empty if these weights were not validated.
    """
    is_best = ended and args.load_best_model_at_end and state.best_model_checkpoint
    # `state.best_global_step` may have been validated but not saved.
    step = int(Path(state.best_model_checkpoint).name.removeprefix("checkpoint-")) if is_best else state.global_step
    return next((e for e in reversed(state.log_history) if e["step"] == step and "eval_num_samples" in e), {})
