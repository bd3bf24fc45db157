"""Ensembles, and transfer attacks between their members (Chen et al., 2020)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hf_roli.attacks.gradient import build_pgd, run_attack
from hf_roli.attacks.task import is_correct
from hf_roli.evaluation.cascade import CascadeState
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.evaluation.evidence import Evidence, collect_evidence
from hf_roli.results import Transfer
from hf_roli.utils.errors import RoliError, format_truncated_list

_TRANSFER_STEPS = 20


class _PermutedClassifier(nn.Module):
    def __init__(self, model: nn.Module, class_order: list[int]) -> None:
        super().__init__()
        self.model, self.class_order = model, class_order

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        return logits[:, self.class_order]


class Ensemble(nn.Module):
    """Outputs the log of the members' mean probability, so that an attack's loss does not apply softmax twice.

    Args:
        members: Modules from `[0, 1]` pixels to logits.
        labels: Each member's class names. The output has the class order of the first.
        names: Each member's display name.
    """

    def __init__(self, members: Sequence[nn.Module], labels: Sequence[list[str]], names: Sequence[str]) -> None:
        super().__init__()
        self.names, self.members = list(names), nn.ModuleList()
        for member, classes, name in zip(members, labels, names, strict=True):
            if sorted(classes) != sorted(labels[0]):
                difference = format_truncated_list(sorted(set(classes) ^ set(labels[0])))
                raise RoliError(f"Ensemble members need equal classes; {names[0]} and {name} differ in {difference}.")
            class_order = [classes.index(label) for label in labels[0]]
            self.members.append(member if classes == labels[0] else _PermutedClassifier(member, class_order))

    def forward(self, images: Tensor) -> Tensor:
        """Return log-probabilities of shape `(batch, classes)` for `images`."""
        log_probabilities = torch.stack([member(images).float().log_softmax(dim=1) for member in self.members])
        return log_probabilities.logsumexp(dim=0) - math.log(len(self.members))


def compute_transfer_matrix(
    context: EvaluationContext, state: CascadeState, member_names: Sequence[str]
) -> tuple[Transfer, CascadeState]:
    """Attack each member and the ensemble, and evaluate each attack's output on all of them.

    Args:
        context: The models and samples.
        state: The outcome of the earlier attacks.
        member_names: The display names of `context.members`.

    Returns:
        The matrix, and the state without the samples that the ensemble misclassified under any of these attacks.
    """
    threat, attack_name = state.threat, f"PGD-{_TRANSFER_STEPS}"
    models, names = [*context.members, context.reference_model], [*member_names, "ensemble"]
    evidence: dict[int, Evidence] = {}

    def classify_batch(images: Tensor, labels: Tensor) -> list[list[bool]]:
        return torch.stack([is_correct(model(images), labels) for model in models], dim=1).tolist()

    def load_batch(indices: list[int]) -> tuple[Tensor, ...]:
        is_robust = torch.tensor([index in state.robust and index not in evidence for index in indices])
        return *context.load_indexed_batch(indices), is_robust

    def attack_batch(
        source: nn.Module, indices: Tensor, images: Tensor, labels: Tensor, is_robust: Tensor
    ) -> list[tuple[list[bool], Evidence | None]]:
        output = run_attack(source, build_pgd(threat, _TRANSFER_STEPS), images, labels) if threat.eps else images
        adversarial = threat.sanitize(output, images)
        logits = [model(adversarial) for model in models]
        correct = torch.stack([is_correct(each, labels) for each in logits], dim=1)
        broken = is_robust & ~correct[:, -1]
        found = collect_evidence(context, threat, indices, images, labels, adversarial, logits[-1], broken)
        return list(zip(correct.tolist(), found, strict=True))

    clean = torch.tensor(context.map_samples("Ensemble members", classify_batch, seed_key="Members on clean images")[0])
    threat_key = threat.geometry.seed_format.format(threat.eps * threat.geometry.eps_denominator)
    accuracy, indices, total_seconds = [], range(len(context.images)), 0.0
    for number, (name, source) in enumerate(zip(names, models, strict=True), start=1):
        seed_key = f"Transfer from {name} ({number} of {len(models)}) at {threat_key}"
        with context.open_progress_bar(f"Transfer from {name}", len(indices)) as bar:
            compute = partial(attack_batch, source)
            rows, seconds = context.runner.map_batches(seed_key, indices, load_batch, compute, bar.update)
        accuracy.append((clean & torch.tensor([correct for correct, _ in rows])).double().mean(dim=0).tolist())
        evidence |= {index: found for index, (_, found) in enumerate(rows) if found}
        total_seconds += seconds
    clean_accuracy = clean.double().mean(dim=0).tolist()
    state = state.record_attack(f"{attack_name} transfer attacks", state.robust, evidence, total_seconds, evidence)
    return Transfer(attack=attack_name, models=names, clean_accuracy=clean_accuracy, accuracy=accuracy), state
