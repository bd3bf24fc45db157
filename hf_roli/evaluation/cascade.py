"""The attack cascade: each stage attacks the samples that are still robust, which keeps the worst case per sample."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from hf_roli.attacks.task import compute_margins, is_correct
from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.evaluation.attacks import MAX_TARGET_RANK, AttackBatch, AttackRun, AttackStage
from hf_roli.evaluation.context import AttackableModel, EvaluationContext
from hf_roli.evaluation.evidence import Evidence, collect_evidence
from hf_roli.results import AttackResult

# An attack stops or turns at a margin of zero, which another pass may round up. It has succeeded on the surrogate if
# at most this fraction of the clean margin remains.
_SURROGATE_SUCCESS_FRACTION = 0.01
# A margin is high if it is at least this fraction of the decrease that attacks have achieved.
_HIGH_MARGIN_FRACTION = 0.75
# Where the loss is smooth, a later attack breaks at most this fraction of its samples despite a high margin.
_MAX_HIGH_MARGIN_BROKEN_FRACTION = 0.02
# Whether a sample is broken, its smallest margin, the runner-up class of that margin, whether the attack succeeded on
# the model that it searched on, its number of queries, and any evidence.
type _Outcome = tuple[bool, float, int, bool, int, Evidence | None]


@dataclass(frozen=True)
class MarginRecord:
    """The margins of a correctly classified sample.

    Args:
        clean_margin: The margin of the clean image.
        ranked_classes: The incorrect classes, in descending order of their clean logits.
        class_margins: The smallest margin so far, for each class that has been the runner-up.
    """

    clean_margin: float
    ranked_classes: Sequence[int]
    class_margins: Mapping[int, float]

    def record_margin(self, runner_up_class: int, margin: float) -> Self:
        """Return a record that includes an attack's `margin` over `runner_up_class`."""
        is_lower = margin < self.class_margins.get(runner_up_class, math.inf)
        return replace(self, class_margins={**self.class_margins, runner_up_class: margin}) if is_lower else self

    def get_target_class(self, run: AttackRun) -> int:
        """Return the class that `run` targets."""
        by_margin = sorted(self.class_margins, key=self.class_margins.__getitem__) if run.ranks_by_margin else []
        return list(dict.fromkeys([*by_margin, *self.ranked_classes]))[run.target_rank - 1]

    def is_low_margin(self, fraction: float) -> bool:
        """Return whether the margin is below `fraction` of the decrease that attacks have achieved."""
        margin = min(self.class_margins.values())
        return margin < fraction * (self.clean_margin - margin)


@dataclass(frozen=True)
class CascadeState:
    """The outcome of the attacks so far. Evaluators return a new state and never modify one.

    Args:
        threat: The threat model of the attacks.
        correct: The correctly classified samples, with their clean margins, by index.
        robust: The samples that no attack has broken, with their smallest margins, by index.
        attacks: One result per attack, in order.
        attacked_indices: The samples of each of `attacks`.
        broken_by: The name of the attack that broke each sample, by index.
        evidence: For each attacked sample, that of the run that broke it or, if it is robust, of the first run
            or the last one that `renews_evidence`.
        query_counts: The queries that runs without gradients made for each sample, by index.
    """

    threat: ThreatModel
    correct: Mapping[int, MarginRecord]
    robust: Mapping[int, MarginRecord]
    attacks: tuple[AttackResult, ...] = ()
    attacked_indices: tuple[frozenset[int], ...] = ()
    broken_by: Mapping[int, str] = field(default_factory=dict)
    evidence: Mapping[int, Evidence] = field(default_factory=dict)
    query_counts: Mapping[int, int] = field(default_factory=dict)

    def get_adversarial_prediction(self, index: int) -> int:
        """Return the class predicted for the attacked sample `index`: for its saved image, if it has one."""
        evidence = self.evidence[index]
        return (evidence["saved_image"] or evidence)["prediction"]

    def record_attack(
        self,
        name: str,
        attacked: Collection[int],
        broken: Collection[int],
        seconds: float,
        evidence: Mapping[int, Evidence],
    ) -> Self:
        """Account for one attack.

        Args:
            name: The attack's display name.
            attacked: The indices of the samples that it attacked. Those that are not in `robust` are ignored.
            broken: The indices of the samples on which it succeeded. Those that are not in `robust` are ignored.
            seconds: Its duration.
            evidence: The evidence that it collected, by index.

        Returns:
            A state without the broken samples, and with the attack's result appended.
        """
        robust = {index: record for index, record in self.robust.items() if index not in broken}
        count, seconds = len(self.robust) - len(robust), round(seconds, 2)
        attacked_count = len(self.robust.keys() & attacked)
        result = AttackResult(name=name, attacked=attacked_count, broken=count, remaining=len(robust), seconds=seconds)
        broken_by = {**self.broken_by, **{index: name for index in self.robust if index in broken}}
        attacks, evidence = (*self.attacks, result), {**self.evidence, **evidence}
        indices = (*self.attacked_indices, frozenset(attacked))
        return replace(
            self, robust=robust, attacks=attacks, attacked_indices=indices, broken_by=broken_by, evidence=evidence
        )


def classify_clean_images(context: EvaluationContext) -> tuple[list[int], dict[int, MarginRecord]]:
    """Classify every sample with the reference model.

    Args:
        context: The models and samples.

    Returns:
        The predicted class of each sample, and the records of the correctly classified samples, by index.
    """

    def classify_batch(images: Tensor, labels: Tensor) -> list[tuple[int, bool, float, list[int]]]:
        logits = context.reference_model(images)
        # A stable sort ranks the true class of a correct sample first, even in a tie.
        ranked_classes = logits.argsort(dim=1, descending=True, stable=True)[:, 1 : MAX_TARGET_RANK + 1]
        columns = logits.argmax(dim=1), is_correct(logits, labels), compute_margins(logits, labels)[0], ranked_classes
        return list(zip(*(column.tolist() for column in columns), strict=True))

    rows, _ = context.map_samples("Clean images", classify_batch, seed_key="Clean images")
    return [row[0] for row in rows], {
        index: MarginRecord(margin, ranked, {ranked[0]: margin})
        for index, (_, correct, margin, ranked) in enumerate(rows)
        if correct
    }


def run_stage(
    context: EvaluationContext,
    state: CascadeState,
    stage: AttackStage,
    indices: Iterable[int] | None = None,
    *,
    keep_evidence: bool = True,
) -> CascadeState:
    """Attack robust samples with each run of a stage.

    Args:
        context: The models and samples.
        state: The outcome of the earlier attacks.
        stage: The attack.
        indices: The robust samples to attack. `None` selects all.
        keep_evidence: False if `state.threat` is not the evaluated threat model.

    Returns:
        The state after the stage.
    """
    threat, records, class_count = state.threat, dict(state.robust), context.reference_model.class_count
    selected = list(records if indices is None else indices) if threat.eps else []
    if stage.max_margin_fraction is not None:
        selected = [index for index in selected if records[index].is_low_margin(stage.max_margin_fraction)]
    runs = stage.list_runs(class_count)
    broken: set[int] = set()
    evidence, query_counts = dict(state.evidence), Counter(state.query_counts)
    seconds, pass_limit = 0.0, 0

    def count_passes(batch_size: int) -> None:
        bar.update(min(batch_size * context.runner.process_count, pass_limit - bar.n))

    with context.open_progress_bar(f"{stage.name} at {threat}", len(selected) * sum(run.steps for run in runs)) as bar:
        for run_index, run in enumerate(runs):
            pass_limit += len(selected) * run.steps
            pending = [index for index in selected if index not in broken]
            # The second iteration repeats the run on the reference model, for the samples that need it.
            for is_reference, suffix in ((stage.use_reference_model, ""), (True, " in fp32")):
                model = (context.reference_model if is_reference else context.surrogate_model).model
                counted = AttackableModel(model, class_count, context.runner.device, count_passes)
                seed_key = f"{stage.seed_key} {run_index} {threat.seed_key}{suffix}"
                subset = replace(state, robust={index: records[index] for index in pending}, evidence=evidence)
                may_retry = stage.retry_on_reference and not is_reference
                outcomes, run_seconds = _attack_samples(
                    context, subset, counted, run, seed_key, may_retry, keep_evidence
                )
                seconds, pending = seconds + run_seconds, []
                for index, outcome in zip(subset.robust, outcomes, strict=True):
                    is_broken, margin, runner_up, needs_retry, query_count, new_evidence = outcome
                    query_counts[index] += query_count
                    if new_evidence:
                        breaking_eps = [each["breaking_eps"] for each in (new_evidence, evidence.get(index)) if each]
                        evidence[index] = new_evidence | {"breaking_eps": min(filter(None, breaking_eps), default=None)}
                    if is_broken:
                        broken.add(index)
                    elif needs_retry:
                        pending.append(index)
                    records[index] = records[index].record_margin(runner_up, margin)
            bar.update(pass_limit - bar.n)
    state = replace(state, robust=records, query_counts=dict(query_counts))
    return state.record_attack(stage.name, selected, broken, seconds, evidence)


def needs_escalation(previous: CascadeState, state: CascadeState) -> bool:
    """Return whether a stage broke many samples with a high margin, so that a longer attack may break any sample.

    Args:
        previous: The state before the stage.
        state: The state after it.
    """
    broken = [record for index, record in previous.robust.items() if index not in state.robust]
    high_margin_count = sum(not record.is_low_margin(_HIGH_MARGIN_FRACTION) for record in broken)
    return bool(state.robust) and high_margin_count > _MAX_HIGH_MARGIN_BROKEN_FRACTION * len(previous.robust)


def _attack_samples(
    context: EvaluationContext,
    state: CascadeState,
    model: AttackableModel,
    run: AttackRun,
    seed_key: str,
    retry: bool,
    keep_evidence: bool,
) -> tuple[list[_Outcome], float]:
    """Attack `state.robust` on `model`, and verify the candidates on the reference model.

    Returns:
        The outcomes and the seconds spent. Success on `model` is tested only if `retry`.
    """

    def load_batch(indices: list[int]) -> tuple[Tensor, ...]:
        records = [state.robust[index] for index in indices]
        targets = torch.tensor([each.get_target_class(run) for each in records])
        is_first_run = torch.tensor([index not in state.evidence for index in indices])
        clean_margins = torch.tensor([each.clean_margin for each in records])
        return *context.load_indexed_batch(indices), targets, clean_margins, is_first_run

    def attack_batch(
        indices: Tensor, images: Tensor, labels: Tensor, targets: Tensor, clean_margins: Tensor, is_first_run: Tensor
    ) -> list[_Outcome]:
        query_counts = torch.zeros_like(labels)
        outputs = run.search(model, AttackBatch(images, labels, targets, state.threat, query_counts), run.steps)
        candidates = torch.stack([state.threat.sanitize(output, images) for output in outputs])
        succeeded = torch.zeros_like(labels, dtype=torch.bool)
        for candidate in candidates if retry else ():
            succeeded |= ~(compute_margins(model(candidate), labels)[0] > _SURROGATE_SUCCESS_FRACTION * clean_margins)
        all_logits = torch.stack([context.reference_model(candidate) for candidate in candidates])
        margins = torch.stack([compute_margins(each, labels)[0] for each in all_logits])
        # A tie has a margin of zero whether or not it is misclassified.
        all_correct = torch.stack([is_correct(each, labels) for each in all_logits])
        ranks = margins.nan_to_num(0).masked_fill(all_correct & ~all_correct.all(dim=0), torch.inf)
        worst = ranks.argmin(dim=0), torch.arange(len(labels), device=labels.device)
        logits, is_broken = all_logits[worst], ~all_correct[worst]
        selected = (is_broken | is_first_run | run.renews_evidence) & keep_evidence
        evidence = collect_evidence(context, state.threat, indices, images, labels, candidates[worst], logits, selected)
        columns = is_broken, *compute_margins(logits, labels), succeeded, query_counts
        return list(zip(*(column.tolist() for column in columns), evidence, strict=True))

    return context.runner.map_batches(seed_key, list(state.robust), load_batch, attack_batch)
