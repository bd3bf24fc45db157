"""Detection of catastrophic overfitting and of constant predictions, and recovery from both."""

from enum import Enum

import torch
from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.trainer.context import TrainingContext
from hf_roli.trainer.sample_set import SampleSet
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import get_trainable_parameters

# Steps between two checks. A shorter run is a smoke test, and only warns.
CHECK_INTERVAL = 50
# Catastrophic overfitting is checked for below this many attack steps.
_SAFE_ATTACK_STEPS = 5
# The fraction of the images that only the longer attack breaks. In the first steps, a backbone that is not yet robust
# has a moderate gap too, which further training closes.
_OVERFITTING_GAP, _EARLY_OVERFITTING_GAP, _EARLY_STEPS = 0.2, 0.5, 250
_LINEAR_REMEDY = "A linear head cannot make a non-robust backbone robust. Use --method lora, or a robust backbone."


class _Collapse(Enum):
    # Wong et al., 2020.
    CATASTROPHIC_OVERFITTING = "is robust to its training attack but not to a longer one"
    CONSTANT_PREDICTION = "predicts the same class for nearly every image"


class CollapseGuardCallback(TrainerCallback):
    """Restores the last healthy weights of the run of `context` after a collapse.

    It also checks before every save, so that no checkpoint is collapsed and a resumed run starts from healthy weights.
    """

    def __init__(self, context: TrainingContext) -> None:
        self._context, self._config, self._adversary = context, context.config, context.adversary
        # Each tensor that training changes, with its last healthy value.
        self._snapshot: list[tuple[Tensor, Tensor]] = []
        self._snapshot_step = self._checked_step = 0

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        images = self._context.data.train
        self._samples = SampleSet(self._context, images, 64 if len(images) > 2000 else 32)
        self._checked_step = state.global_step
        self._can_recover = self._config.recipe.is_adaptive and state.max_steps >= CHECK_INTERVAL
        if self._can_recover and self._is_above_chance(self._samples.predict()):
            self._take_snapshot(state.global_step)

    def on_step_end(
        self, args: object, state: TrainerState, control: TrainerControl, optimizer: Optimizer, **kwargs: object
    ) -> None:
        step = state.global_step
        is_due = step - self._checked_step >= CHECK_INTERVAL or control.should_save or control.should_training_stop
        if not (self._can_recover and is_due and step > self._checked_step):
            return
        self._checked_step, predictions = step, self._samples.predict()
        if collapse := self._detect_collapse(predictions, state):
            self._recover(collapse, state, optimizer, kwargs["lr_scheduler"])
        elif self._is_above_chance(predictions):
            self._take_snapshot(step)

    on_epoch_end = on_step_end

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        predictions, threat, is_linear = self._samples.predict(), self._config.threat, self._config.method == "linear"
        if collapse := self._detect_collapse(predictions, state):
            remedy = {
                _Collapse.CATASTROPHIC_OVERFITTING: "Raise --attack_steps.",
                _Collapse.CONSTANT_PREDICTION: "Try more epochs, a smaller --eps or --learning_rate, or --recipe auto.",
            }[collapse]
            message = f"Training failed: the model {collapse.value}. {_LINEAR_REMEDY if is_linear else remedy}"
            if state.global_step >= CHECK_INTERVAL:
                raise RoliError(message)
            logger.warning(message)
        elif is_linear and self._config.objective.is_adversarial and threat.eps:
            correct = predictions == self._samples.labels
            robust = self._samples.find_correct(self._adversary.build_validation_attack(threat), correct)
            if robust.sum() < correct.sum() / 10:
                logger.warning(f"The model is not robust at {threat}. {_LINEAR_REMEDY}")

    def _is_above_chance(self, predictions: Tensor) -> bool:
        """A random head may pass through a constant prediction early on, and is no state to restore."""
        labels = self._samples.labels
        majority_count = labels.bincount().max()
        return bool((predictions == labels).sum() > majority_count + (len(labels) - majority_count) / 6)

    def _detect_collapse(self, predictions: Tensor, state: TrainerState) -> _Collapse | None:
        samples, adversary = self._samples, self._adversary
        fraction = adversary.get_eps_fraction(state.global_step, state.max_steps)
        # On imbalanced data, most predictions are correctly the same class.
        predicted_minority, true_minority = (
            len(each) - each.bincount().max() for each in (predictions, samples.labels)
        )
        if predicted_minority < true_minority / 10:
            return _Collapse.CONSTANT_PREDICTION
        # A linear head cannot mask the backbone's gradients, and a custom attack may be weak on purpose.
        can_overfit = adversary.custom_attack is None and self._config.method != "linear"
        if not (can_overfit and adversary.steps < _SAFE_ATTACK_STEPS):
            return None
        threats = [member.scale_eps(fraction) for member in adversary.members]
        is_early = state.global_step < min(state.max_steps / 2, _EARLY_STEPS)
        min_gap = _EARLY_OVERFITTING_GAP if is_early else _OVERFITTING_GAP
        is_overfitted = any(self._is_overfitted(threat, predictions, min_gap) for threat in threats if threat.eps)
        return _Collapse.CATASTROPHIC_OVERFITTING if is_overfitted else None

    def _is_overfitted(self, threat: ThreatModel, predictions: Tensor, min_gap: float) -> bool:
        samples, adversary = self._samples, self._adversary
        adversary.set_threat_model(threat)
        apparently_robust = samples.find_correct(adversary.build_attack())
        candidates = apparently_robust & (predictions == samples.labels)
        robust_count = samples.find_correct(adversary.build_validation_attack(threat), candidates).sum()
        gap = apparently_robust.sum() - robust_count
        return bool(gap > robust_count and gap >= min_gap * len(predictions))

    def _take_snapshot(self, step: int) -> None:
        tensors = [*get_trainable_parameters(self._context.model).values(), *self._context.model.buffers()]
        self._snapshot = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        self._snapshot_step = step

    @torch.no_grad()
    def _recover(self, collapse: _Collapse, state: TrainerState, optimizer: Optimizer, scheduler: object) -> None:
        schedule = self._adversary.schedule
        if collapse is _Collapse.CATASTROPHIC_OVERFITTING:
            schedule.stronger_attack_steps = 2 * self._adversary.steps + 1
            remedy = f"with PGD-{schedule.stronger_attack_steps}"
            if self._snapshot:
                self._adversary.rewind_warmup(self._snapshot_step, state.global_step, state.max_steps)
        elif self._snapshot:
            # Either eps or the learning rate was too large.
            schedule.ramp_start = self._adversary.get_eps_fraction(self._snapshot_step, state.max_steps) / 2
            schedule.ramp_restart, schedule.ramp_length = state.global_step, 0
            _halve_learning_rate(optimizer, scheduler)
            remedy = "at half the learning rate, with a new eps warmup"
        else:
            return
        if self._snapshot:
            for tensor, value in self._snapshot:
                tensor.copy_(value)
            # The momentum points towards the collapse.
            optimizer.state.clear()
        schedule.recoveries, schedule.recovered_at = schedule.recoveries + 1, state.global_step
        origin = f" from the weights of step {self._snapshot_step}" if self._snapshot else ""
        logger.warning(
            f"Collapse at step {state.global_step}: the model {collapse.value}. Continuing{origin} {remedy}."
        )


def _halve_learning_rate(optimizer: Optimizer, scheduler: object) -> None:
    for group in optimizer.param_groups:
        group["lr"] /= 2
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [rate / 2 for rate in scheduler.base_lrs]
