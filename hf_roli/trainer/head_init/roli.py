"""RoLI, robust linear initialization (Hua et al., 2024), and the other head initializations."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import TrainerCallback, TrainerState

from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.heads import get_head_layers
from hf_roli.modeling.provenance import get_provenance
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.head_init.cache import open_probe_cache
from hf_roli.trainer.head_init.probe import (
    ROBUST_EPS_FRACTION,
    ProbeInputs,
    find_max_tolerated_eps,
    train_linear_probe,
    validate_head,
)
from hf_roli.trainer.head_init.regression import fit_logistic_regression
from hf_roli.trainer.optim.linear_head import get_max_fit_samples
from hf_roli.trainer.planning import count_steps, count_training_images, count_validation_passes
from hf_roli.trainer.recipes import HEAD_INITS
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.logging import logger


class RoLICallback(TrainerCallback):
    """Adds stage 1 to an `AdversarialTrainer`: the head is trained on the frozen backbone before the first step.

    Adapters and prompts are already in place, so stage 2 starts from exactly the function that stage 1 ends with.

    Args:
        head_init: `roli` probes on adversarial examples, `stdli` on clean images, `regli` fits a logistic regression
            to clean features, and `ranli` leaves the head unchanged.
    """

    def __init__(self, head_init: str = "roli") -> None:
        check_choice("head_init", head_init, HEAD_INITS)
        self.head_init = head_init
        # Set by the trainer, since callback events carry neither the attack nor the validation loop.
        self.run_stage_1: Callable[[], None] | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self.run_stage_1 is None:
            raise RoliError("RoLICallback works with AdversarialTrainer only.")
        if state.global_step == 0 and self.head_init != "ranli":
            self.run_stage_1()


@dataclass(frozen=True)
class HeadInitResult:
    """The outcome of stage 1, besides the head's weights.

    Attributes:
        eps_warmup_range: The fractions of eps at which stage 2's warmup starts and ends.
        logs: The validation entries, with `seconds` counted from the start of stage 1.
        cached_seconds: The time that an earlier process spent on the part that was read from the cache.
    """

    eps_warmup_range: tuple[float, float]
    logs: list[dict[str, float]]
    cached_seconds: float


def initialize_head(classifier: Classifier, inputs: ProbeInputs, stage_2_steps: int) -> HeadInitResult:
    """Run stage 1, which writes the head in place, equally on every process.

    Args:
        classifier: The model, whose backbone stays frozen.
        inputs: The run, its data loaders and its validation loop.
        stage_2_steps: The length of stage 2, which the paper's probe shares.

    Returns:
        The eps warmup for stage 2, and the log.
    """
    context, config = inputs.context, inputs.context.config
    steps, regression_size = _count_probe_steps(context, stage_2_steps), _count_regression_images(context)
    # A custom attack has its own fixed eps.
    adapts_eps = _is_adaptive(context) and _attacks_probe(context) and context.adversary.custom_attack is None
    kind = "noisy" if config.sigma else "clean"
    layers = get_head_layers(classifier.model)
    head = [parameter for layer in layers for parameter in layer.parameters()]
    with open_probe_cache(context, classifier, head, steps) as cache, context.fork_rng():
        if cache.is_restored:
            logger.info("Stage 1: continuing from a cached probe.")
        else:
            if regression_size:
                logger.info(f"Stage 1: logistic regression on the {kind} features of {regression_size:,} images.")
                loader = inputs.get_test_dataloader(context.data.train.sample(regression_size))
                fit_logistic_regression(context, layers, loader)
                if not steps:
                    validate_head(inputs, cache, step=0)
            cache.state["max_tolerated_eps"] = find_max_tolerated_eps(context) if adapts_eps else 1.0
            cache.save()
        start, end = _choose_eps_warmup(context, cache.state["max_tolerated_eps"]) if adapts_eps else (0.0, 1.0)
        threat = config.threat.scale_eps(start if adapts_eps else 1) if _attacks_probe(context) else None
        if steps:
            logger.info(f"Stage 1: probing for {steps} steps {f'at {threat}' if threat else f'on {kind} images'}.")
            train_linear_probe(inputs, head, steps, threat, cache)
    return HeadInitResult((start, end), cache.state["logs"], cache.restored_seconds)


def count_head_init_passes(context: TrainingContext) -> float:
    """Count stage 1's forward and backward passes of one image on one process. A forward pass alone counts half."""
    config, steps = context.config, _count_probe_steps(context, count_steps(context))
    passes_per_image = 0.5 + (config.attack_steps if _attacks_probe(context) else 0)
    regression_passes = _count_regression_images(context) / config.world_size / 2
    probe_passes = count_training_images(context, steps) * passes_per_image
    return regression_passes + probe_passes + count_validation_passes(context, steps)


def _choose_eps_warmup(context: TrainingContext, tolerated_fraction: float) -> tuple[float, float]:
    threat, start, end = context.config.threat, tolerated_fraction, 1.0
    if tolerated_fraction >= ROBUST_EPS_FRACTION:
        start, decision = 1.0, f"so it counts as robust and is trained at {threat} with no eps warmup"
    elif context.config.method == "linear":
        # At the full eps, the head would collapse to a constant prediction.
        end, decision = tolerated_fraction, f"and a linear head cannot reach {threat}, so training stays there"
    else:
        decision = f"so the eps warmup runs from there to {threat}"
    logger.info(f"Stage 1: the frozen backbone tolerates {threat.scale_eps(tolerated_fraction)}, {decision}.")
    return start, end


def _attacks_probe(context: TrainingContext) -> bool:
    """In a smoothing run, the noise replaces the attack."""
    return context.config.head_init == "roli" and not context.config.sigma


def _is_adaptive(context: TrainingContext) -> bool:
    return context.config.head_init == "roli" and context.config.recipe.is_adaptive


def _count_regression_images(context: TrainingContext) -> int:
    images = context.data.train
    available = 0 if get_provenance(context.model).has_trained_head else len(images)
    if _is_adaptive(context):
        return min(available, get_max_fit_samples(len(images.names or ())))
    return available if context.config.head_init == "regli" else 0


def _count_probe_steps(context: TrainingContext, stage_2_steps: int) -> int:
    config = context.config
    if config.head_init not in ("roli", "stdli") or get_provenance(context.model).has_trained_head:
        return 0
    return stage_2_steps if config.probe_steps is None else config.probe_steps
