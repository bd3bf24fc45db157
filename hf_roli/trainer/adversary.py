"""The training attack and its eps warmup."""

import math
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

import torch

from hf_roli.attacks.gradient import AttackFactory, Loss, build_pgd, build_training_attack, build_worst_case_attack
from hf_roli.attacks.margin import TargetedMarginAttack
from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.evaluation.attacks import PGD_STEPS
from hf_roli.trainer.config import TrainingConfig


@dataclass
class EpsScheduleState:
    """The schedule's adaptive part. The field names are keys in stored checkpoints.

    Attributes:
        ramp_start: The fraction of eps at which the warmup starts. RoLI sets it to the max tolerated eps.
        ramp_end: The fraction of eps at which it ends; below 1 only for a linear head on a non-robust backbone.
        ramp_restart: The step at which the warmup restarted after a collapse, or 0.
        ramp_length: The steps of the restarted warmup, or 0 for the rest of the run.
        stronger_attack_steps: The attack's steps after catastrophic overfitting, or 0.
        recoveries: The number of recoveries from a collapse.
        recovered_at: The step of the last recovery, or 0.
    """

    ramp_start: float = 0.0
    ramp_end: float = 1.0
    ramp_restart: int = 0
    ramp_length: float = 0
    stronger_attack_steps: int = 0
    recoveries: int = 0
    recovered_at: int = 0

    @classmethod
    def from_settings(cls, settings: dict[str, object]) -> Self:
        """Read the state from a checkpoint's training `settings`, of which format 1 has only some."""
        return cls(**{each.name: settings[each.name] for each in fields(cls) if each.name in settings})  # type: ignore[arg-type]


def _list_trained_members(threat: Threat) -> list[ThreatModel]:
    """E-AT (Croce and Hein, 2022) omits an L2 ball that lies in the convex hull of the L-inf and L1 balls."""
    eps = {member.norm: member.eps for member in threat.members}
    # A lower bound of the largest L2 radius in that hull.
    implied_l2_eps = math.sqrt(eps.get("linf", 0) * eps.get("l1", 0))
    return [each for each in threat.members if not (each.norm == "l2" and 0 < each.eps <= implied_l2_eps)]


class Adversary:
    """Decides the norm, the eps and the attack of each step. Steps alternate between the norms of a union.

    Args:
        config: The run's config.
        custom_attack: The user's own attack, which has a fixed eps and no warmup.

    Attributes:
        eps_factor: The full training eps as a multiple of the run's eps.
        members: The threat models that steps alternate between, at their full training eps.
        threat: The threat model of the current step.
    """

    def __init__(self, config: TrainingConfig, custom_attack: AttackFactory | None) -> None:
        self._config, self.custom_attack, self.schedule = config, custom_attack, EpsScheduleState()
        self.eps_factor = config.eps_factor if custom_attack is None else 1.0
        self.members = _list_trained_members(config.threat.scale_eps(self.eps_factor))
        self.threat, self._eps = self.members[0], torch.full((), self.members[0].eps, device=config.device)

    @property
    def steps(self) -> int:
        """The current number of attack steps."""
        return self.schedule.stronger_attack_steps or self._config.attack_steps

    def get_member(self, step: int) -> ThreatModel:
        """Get the threat model whose turn it is at the optimizer `step`, at its full eps."""
        return self.members[step % len(self.members)]

    def get_eps_fraction(self, step: int, max_steps: int) -> float:
        """Get the progress of the eps warmup.

        Args:
            step: The optimizer step, counted from 1.
            max_steps: The length of stage 2.

        Returns:
            The fraction of eps that this step attacks with.
        """
        schedule, is_adversarial = self.schedule, self._config.objective.is_adversarial
        if not is_adversarial or self.custom_attack is not None:
            return float(is_adversarial)
        elapsed, length = self._get_warmup_progress(step, max_steps)
        if elapsed >= length:
            return schedule.ramp_end
        return schedule.ramp_start + (schedule.ramp_end - schedule.ramp_start) * elapsed / length

    def _get_warmup_progress(self, step: int, max_steps: int) -> tuple[int, float]:
        """The elapsed and the total steps of the current warmup."""
        restart = self.schedule.ramp_restart
        length = (self.schedule.ramp_length or max_steps - restart) if restart else self._config.eps_ramp * max_steps
        return max(step - restart, 0), length

    def rewind_warmup(self, restored_step: int, step: int, max_steps: int) -> None:
        """Continue the warmup where it was at `restored_step`, since that step's weights withstand no larger eps.

        Args:
            restored_step: The step whose weights have been restored.
            step: The current step.
            max_steps: The length of stage 2, which the warmup does not exceed.
        """
        schedule, (elapsed, length) = self.schedule, self._get_warmup_progress(restored_step, max_steps)
        if (remaining := min(length - elapsed, max_steps - step)) > 0:
            schedule.ramp_start = self.get_eps_fraction(restored_step, max_steps)
            schedule.ramp_restart, schedule.ramp_length = step, remaining

    def get_threat_model(self, step: int, max_steps: int) -> ThreatModel:
        """Get the threat model at a step. The arguments are those of `get_eps_fraction`."""
        return self.get_member(step).scale_eps(self.get_eps_fraction(step, max_steps))

    def set_threat_model(self, threat: ThreatModel) -> None:
        """Make `threat` the one that `build_attack` uses, also in attacks that a CUDA graph has captured."""
        self.threat = threat
        self._eps.fill_(threat.eps)

    def build_attack(self, *, maximize_divergence: bool = False, loss: Loss | None = None) -> AttackFactory | None:
        """Build the training attack for the current threat model.

        Args:
            maximize_divergence: Whether to move away from the clean prediction instead of the label.
            loss: What to maximize in place of the cross-entropy.

        Returns:
            The attack, or `None` if eps is zero.
        """
        if self.custom_attack is not None or self.threat.eps == 0:
            return self.custom_attack
        # The paper's protocol uses torchattacks' own PGD, whose eps is a Python float.
        is_adaptive = self._config.recipe.is_adaptive
        eps = self._eps if is_adaptive else None
        return build_training_attack(
            self.threat, self.steps, noisy=is_adaptive, maximize_kl=maximize_divergence, loss=loss, eps=eps
        )

    def build_validation_attack(self, threat: Threat) -> AttackFactory:
        """Build the attack of validation and the collapse guard: about 10 gradient steps per norm of `threat`."""
        if self._config.recipe.is_adaptive:
            return build_worst_case_attack([partial(TargetedMarginAttack, threat=each) for each in threat.members])
        return build_pgd(threat, PGD_STEPS)
