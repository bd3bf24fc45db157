"""Linear probing: the head is trained on the frozen backbone, equally on every process."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import get_cosine_schedule_with_warmup

from hf_roli.attacks.gradient import build_pgd
from hf_roli.attacks.threat_models import Threat
from hf_roli.data.dataset import ImageDataset
from hf_roli.evaluation.attacks import PGD_STEPS
from hf_roli.trainer.callbacks.progress import log_validation
from hf_roli.trainer.checks import check_finite
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.head_init.cache import ProbeCache
from hf_roli.trainer.sample_set import SampleSet
from hf_roli.utils.logging import create_progress_bar
from hf_roli.utils.modes import enable_gradients_for

# A backbone that tolerates this fraction of eps needs no eps warmup.
ROBUST_EPS_FRACTION = 1 / 2
_EPS_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, ROBUST_EPS_FRACTION)
_SAMPLE_COUNT = 64
_MIN_SURVIVAL_RATE = 0.25


@dataclass(frozen=True)
class ProbeInputs:
    """What stage 1 needs from the trainer.

    Attributes:
        context: The run.
        get_train_dataloader: Loads the training images as stage 2 does.
        get_test_dataloader: Loads the given images in order, without augmentation.
        validate: Returns the validation metrics with the prefix `probe`; `None` if the run does not validate.
    """

    context: TrainingContext
    get_train_dataloader: Callable[[], DataLoaderShard]
    get_test_dataloader: Callable[[ImageDataset], DataLoaderShard]
    validate: Callable[[], dict[str, float]] | None


def find_max_tolerated_eps(context: TrainingContext) -> float:
    """Find the largest fraction of eps, up to a half, at which over 25% of the correct predictions survive PGD-10."""
    samples = SampleSet(context, context.data.validation or context.data.train, _SAMPLE_COUNT)
    robust = samples.find_correct()
    min_count, tolerated = _MIN_SURVIVAL_RATE * robust.sum(), _EPS_FRACTIONS[0]
    for fraction in _EPS_FRACTIONS[1:]:
        threat = context.config.threat.scale_eps(fraction)
        robust = samples.find_correct(build_pgd(threat, PGD_STEPS) if threat.eps else None, robust)
        if robust.sum() <= min_count:
            break
        tolerated = fraction
    return tolerated


def train_linear_probe(
    inputs: ProbeInputs, head: list[nn.Parameter], steps: int, threat: Threat | None, cache: ProbeCache
) -> None:
    """Train the head, and leave it at its best validated epoch.

    Args:
        inputs: The run, its data loaders and its validation loop.
        head: The head's parameters.
        steps: The number of optimizer steps.
        threat: The threat model, or `None` to train on clean images.
        cache: Receives the progress after each epoch, and provides it after an interruption.
    """
    context, config, state = inputs.context, inputs.context.config, cache.state
    optimizer = config.recipe.probe_optimizer(
        head, lr=config.probe_learning_rate, weight_decay=config.probe_weight_decay
    )
    warmup = int(config.warmup_steps) if config.warmup_steps >= 1 else math.ceil(steps * config.warmup_steps)
    scheduler = get_cosine_schedule_with_warmup(optimizer, min(warmup, math.ceil(steps / 2)), steps)
    if "optimizer" in state:
        optimizer.load_state_dict(state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
    members = {member.norm: member for member in (threat or config.threat).members}
    loader = inputs.get_train_dataloader()

    with create_progress_bar("Probing", steps, disable=config.disable_tqdm, initial=scheduler.last_epoch) as bar:
        while scheduler.last_epoch < steps:
            epoch, losses = state.get("epoch_count", 0), []
            loader.set_epoch(epoch)
            with context.fork_rng(epoch + 1):
                batches = iter(loader)
                while scheduler.last_epoch < steps and (
                    group := list(islice(batches, config.gradient_accumulation_steps))
                ):
                    context.adversary.set_threat_model(members[context.adversary.get_member(scheduler.last_epoch).norm])
                    losses.append(_set_head_gradients(context, head, group, threat))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                    bar.update()
            loss = context.accelerator.reduce(torch.stack(losses).mean(), "mean")
            check_finite([loss], context.model, config, step=0)
            clean, robust = validate_head(inputs, cache, scheduler.last_epoch, probe_train_loss=loss.item())
            # Robust accuracy is validated at the full eps, which says nothing about a probe at a smaller one.
            score = (robust, clean) if threat == config.threat else (clean, robust)
            if score >= state.get("best_score", score):
                state["best_score"], state["best_head"] = score, cache.copy_head()
            state.update(
                {"epoch_count": epoch + 1, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
            )
            cache.save()
    cache.set_head(state["best_head"])


def validate_head(inputs: ProbeInputs, cache: ProbeCache, step: int, **extra: float) -> tuple[float, float]:
    """Validate the head.

    Args:
        inputs: The validation loop.
        cache: Receives the log entry.
        step: The probe step.
        **extra: Further values for the log entry.

    Returns:
        The clean and the robust accuracy; zeros if the run does not validate.
    """
    if inputs.validate is None:
        return 0.0, 0.0
    with inputs.context.fork_rng():
        metrics = inputs.validate()
    cache.state["logs"].append({**metrics, **extra, "probe_step": step, "seconds": cache.seconds})
    log_validation(f"Stage 1, step {step}", metrics, "probe", inputs.context.config)
    return metrics["probe_clean_accuracy"], metrics["probe_robust_accuracy"]


def _set_head_gradients(
    context: TrainingContext, head: list[nn.Parameter], group: list[dict[str, Tensor]], threat: Threat | None
) -> Tensor:
    """Set the head's gradients from the mean cross-entropy over a group of batches, and return that loss."""
    model, losses = context.executors.reference, []
    totals = [torch.zeros_like(parameter) for parameter in head]
    for batch in map(context.prepare_batch, group):
        images = batch.images if threat is None else context.generate_adversarial_examples(batch)
        with enable_gradients_for(model, head):
            loss = F.cross_entropy(model(context.add_noise(images)), batch.targets) / len(group)
            torch._foreach_add_(totals, torch.autograd.grad(loss, head))
        losses.append(loss.detach())
    for parameter, total in zip(head, totals, strict=True):
        parameter.grad = context.accelerator.reduce(total, "mean")
    return torch.stack(losses).sum()
