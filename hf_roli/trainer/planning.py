"""Estimate a run's compute and duration before it starts. No decision depends on a timing."""

import math
import time
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from hf_roli.evaluation.attacks import PGD_STEPS
from hf_roli.trainer.callbacks.epoch_interval import get_epoch_interval
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.executors import ComputeEstimate
from hf_roli.trainer.smoothing import VALIDATION_DRAWS
from hf_roli.tuners.methods import get_method_name
from hf_roli.utils.logging import format_duration, logger
from hf_roli.utils.modes import freeze_model, get_trainable_parameters


def count_steps(context: TrainingContext) -> int:
    """Count the optimizer steps of stage 2."""
    config = context.config
    return (
        config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * _count_epoch_steps(context))
    )


def count_training_images(context: TrainingContext, steps: int) -> float:
    """Count the images that one process sees in `steps` steps."""
    epoch_size = len(context.data.train) + context.data.count_unlabelled(len(context.data.train))
    return steps / _count_epoch_steps(context) * epoch_size / context.config.world_size


def count_validation_passes(context: TrainingContext, steps: int) -> float:
    """Count one process's attack passes for the validations during `steps` steps."""
    config, validation = context.config, context.data.validation
    if validation is None or not config.validates:
        return 0
    image_count = min(len(validation), config.max_validation_samples or math.inf)
    epoch_count = math.ceil(steps / _count_epoch_steps(context))
    validation_count = math.ceil(epoch_count / (get_epoch_interval(steps, epoch_count) if config.skips_epochs else 1))
    # A noisy copy needs only the forward pass.
    return validation_count * image_count / config.world_size * (VALIDATION_DRAWS / 2 if config.sigma else PGD_STEPS)


def estimate_compute(context: TrainingContext) -> ComputeEstimate:
    """Count the passes of stage 2, including validation."""
    config, objective, steps = context.config, context.config.objective, count_steps(context)
    image_count = count_training_images(context, steps)
    return ComputeEstimate(
        image_count * objective.is_adversarial * config.attack_steps + count_validation_passes(context, steps),
        image_count * (2 if objective.needs_clean_logits else 1) * (2 if config.awp_gamma else 1),
    )


def log_plan(context: TrainingContext, backbone: PreTrainedModel, estimate: ComputeEstimate) -> None:
    """Log what the run will do to `backbone`, and its duration according to `estimate`."""
    config, spec, method = context.config, context.data.spec, get_method_name(backbone)
    parameter_count = sum(parameter.numel() for parameter in get_trainable_parameters(context.model).values())
    precision = "fp32" if config.mixed_precision == "no" else config.mixed_precision
    logger.info(
        f"Training {parameter_count:,} parameters ({method}, {config.recipe.name} recipe, {precision}) on "
        f"{len(context.data.train):,} images against {config.threat} at {spec.attack_size[0]} x {spec.attack_size[1]} "
        f"px. The backbone's input is {spec.input_size[0]} px."
    )
    # The training pass also computes weight gradients. Compilation saves about a third.
    seconds = (estimate.attack_passes + 2 * estimate.training_passes) * _measure_seconds_per_pass(context)
    seconds *= 0.7 if context.executors.should_compile(estimate.attack_passes) else 1
    if seconds < 3600:
        logger.info(f"Training will take roughly {format_duration(seconds)}.")
    else:
        logger.warning(
            f"Training will take roughly {format_duration(seconds)} on this machine. "
            "A smaller --image_size, --max_train_samples or --num_train_epochs shortens it."
        )


def _count_epoch_steps(context: TrainingContext) -> int:
    return math.ceil(len(context.data.train) / context.config.total_batch_size)


def _measure_seconds_per_pass(context: TrainingContext) -> float:
    config, model = context.config, context.executors.get_surrogate()

    def measure_seconds(batch_size: int) -> float:
        images = torch.rand(batch_size, *context.data.spec.attack_shape, device=config.device, requires_grad=True)
        # The first pass of a shape also initializes its kernels.
        for _ in range(2):
            start = time.perf_counter()
            torch.autograd.grad(model(images).sum(), images)[0].sum().item()
        return time.perf_counter() - start

    with freeze_model(model), context.fork_rng():
        return extrapolate_batch_seconds(measure_seconds, config.train_batch_size) / config.train_batch_size


def extrapolate_batch_seconds(measure_seconds: Callable[[int], float], batch_size: int) -> float:
    """Time growing batches, and extrapolate linearly from the last two if a full batch would be slow.

    On a few images, reading a large model's weights dominates, and the slope is mostly noise. So the batches grow until
    one takes over a second, and twice as long as the previous one.

    Args:
        measure_seconds: Times one pass at a batch size.
        batch_size: The size of a full batch.

    Returns:
        The seconds of a pass on `batch_size` images.
    """
    size, seconds = 1, measure_seconds(1)
    while size < batch_size:
        previous_size, previous_seconds, size = size, seconds, min(4 * size, batch_size)
        seconds = measure_seconds(size)
        if seconds > max(1, 2 * previous_seconds):
            return seconds + (seconds - previous_seconds) / (size - previous_size) * (batch_size - size)
    return seconds
