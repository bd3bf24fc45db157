"""The training attacks: PGD from torchattacks, and a subclass for N-FGSM, TRADES and custom losses."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack

from hf_roli.attacks.task import compute_kl_divergence, compute_losses, compute_margins
from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.modes import freeze_model

AttackFactory = Callable[[nn.Module], Attack]
# Maps a model's outputs and the labels to per-sample losses.
Loss = Callable[[Tensor, Tensor], Tensor]


def _get_relative_step_size(steps: int) -> float:
    """Return a quarter of eps, or more if `steps` such steps would cover less than 1.5 times eps."""
    return max(0.25, 1.5 / steps)


class ProjectedGradientAttack(Attack):
    """Projected gradient ascent from a random start, made of tensor operations only.

    Args:
        model: Maps `[0, 1]` pixels to logits.
        threat: The norm and eps.
        steps: The iteration count.
        noisy: Run N-FGSM (de Jorge et al., 2022), which prevents catastrophic overfitting: noise of `2 * eps`, a step
            of `eps`, and no projection. The result exceeds eps, so it is for training only.
        maximize_kl: Maximize the KL divergence from the clean prediction, as TRADES does, and ignore the labels.
        loss: Replaces the cross-entropy.
        eps: A scalar on the device that replaces `threat.eps`, so that a CUDA graph can follow the eps warmup.
    """

    def __init__(
        self,
        model: nn.Module,
        threat: ThreatModel,
        steps: int,
        noisy: bool,
        maximize_kl: bool,
        loss: Loss | None,
        eps: Tensor | None,
    ) -> None:
        super().__init__("ProjectedGradientAttack", model)
        self.threat, self.steps, self.noisy, self.maximize_kl = threat, steps, noisy, maximize_kl
        self.loss, self.eps = loss or compute_losses, threat.eps if eps is None else eps

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return adversarial examples for `images` of shape `(batch, channels, height, width)` and their `labels`."""
        geometry, eps, loss = self.threat.geometry, self.eps, self.loss
        if self.maximize_kl:
            with torch.no_grad():
                loss, labels = compute_kl_divergence, self.get_logits(images)
        if self.noisy:
            step_size, noise = 1.0, torch.empty_like(images).uniform_(-1, 1).mul_(eps * 2)
            adversarial = self.threat.clip(noise.add_(images))
        else:
            step_size, adversarial = _get_relative_step_size(self.steps), geometry.sample_start(images, eps)
        for _ in range(self.steps):
            logits = self.get_logits(adversarial.requires_grad_())
            (gradient,) = torch.autograd.grad(loss(logits, labels).mean(), adversarial)
            adversarial = adversarial.detach()
            change = geometry.compute_step(gradient, adversarial, images, eps, step_size).add_(adversarial).sub_(images)
            adversarial = self.threat.clip(
                (change if self.noisy else geometry.project(change, images, eps)).add_(images)
            )
        return adversarial


class _WorstCaseAttack(Attack):
    def __init__(self, model: nn.Module, attacks: Sequence[AttackFactory], loss: Loss | None) -> None:
        super().__init__("WorstCaseAttack", model)
        self.factories = attacks
        # The largest cross-entropy need not be misclassified when another candidate is.
        self.loss = loss or (lambda logits, labels: -compute_margins(logits, labels)[0])

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        candidates = torch.stack([attack(self.model)(images, labels).detach() for attack in self.factories])
        with torch.no_grad():
            losses = torch.stack([self.loss(self.get_logits(each), labels) for each in candidates])
        # A pretext task may have several losses per image.
        worst = losses.view(len(candidates), len(images), -1).mean(dim=2).argmax(dim=0)
        return candidates[worst, torch.arange(len(images), device=images.device)]


def build_worst_case_attack(attacks: Sequence[AttackFactory], loss: Loss | None = None) -> AttackFactory:
    """Build an attack that runs several, and keeps the worst case per image.

    Args:
        attacks: One or more attacks.
        loss: Ranks their outputs. Default: the negative margin.

    Returns:
        A function from a model to a torchattacks attack.
    """
    return attacks[0] if len(attacks) == 1 else lambda model: _WorstCaseAttack(model, attacks, loss)


def build_pgd(threat: Threat, steps: int, loss: Loss | None = None) -> AttackFactory:
    """Build PGD with a random start.

    Args:
        threat: The norm and eps. Each member of a union is attacked.
        steps: The iteration count.
        loss: Replaces the cross-entropy.

    Returns:
        A function from a model to a torchattacks attack.
    """
    attacks = [build_training_attack(member, steps, noisy=False, loss=loss) for member in threat.members]
    return build_worst_case_attack(attacks, loss)


def build_training_attack(
    threat: ThreatModel,
    steps: int,
    *,
    noisy: bool,
    maximize_kl: bool = False,
    loss: Loss | None = None,
    eps: Tensor | None = None,
) -> AttackFactory:
    """Build the attack of a training step: the PGD of torchattacks, unless it lacks the norm or an option.

    Args:
        threat: The norm and eps.
        steps: The iteration count.
        noisy: Allow the result to exceed eps: N-FGSM if `steps` is 1 and the norm supports it, and a larger patch.
        maximize_kl: Maximize the KL divergence from the clean prediction.
        loss: Replaces the cross-entropy.
        eps: A scalar on the device that replaces `threat.eps`.

    Returns:
        A function from a model to a torchattacks attack.
    """
    if noisy:
        threat = replace(threat, eps=threat.geometry.enlarge_for_training(threat.eps))
        eps = None if eps is None else threat.geometry.enlarge_for_training(eps)
    noisy, pgd_class = noisy and steps == 1 and threat.geometry.supports_nfgsm, threat.geometry.torchattacks_pgd
    if noisy or maximize_kl or loss is not None or eps is not None or pgd_class is None:
        return lambda model: ProjectedGradientAttack(model, threat, steps, noisy, maximize_kl, loss, eps)
    step_size = threat.eps * _get_relative_step_size(steps)
    return partial(pgd_class, eps=threat.eps, alpha=step_size, steps=steps)


def run_attack(model: nn.Module, attack: AttackFactory, images: Tensor, labels: Tensor) -> Tensor:
    """Run a torchattacks attack without changing the model's modes, statistics or gradients.

    Args:
        model: Maps `[0, 1]` pixels to logits.
        attack: Builds the attack from `model`.
        images: Shape `(batch, channels, height, width)`, in `[0, 1]`.
        labels: Class ids of shape `(batch,)`.

    Returns:
        The attack's output, detached and not validated. See `ThreatModel.sanitize`.
    """
    # Some attacks reseed the global generator, which would give every later batch the same noise. Those that are
    # captured in a CUDA graph do not, and a capture forbids it.
    is_capturing = images.is_cuda and torch.cuda.is_current_stream_capturing()
    rng = nullcontext() if is_capturing else fork_seeded_rng(int(torch.randint(2**62, ())), images.device)
    with freeze_model(model), rng, torch.enable_grad():
        adversarial: Tensor = attack(model)(images, labels)
    return adversarial.detach()
