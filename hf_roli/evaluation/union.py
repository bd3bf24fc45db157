"""The result under a union of threat models: the worst case per image, and the result under each member."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hf_roli.evaluation.cascade import CascadeState
from hf_roli.evaluation.curve import list_curve_eps
from hf_roli.evaluation.evidence import Evidence
from hf_roli.evaluation.samples import summarize_queries
from hf_roli.results import (
    Check,
    NormResult,
    SampleResult,
    Transfer,
    compute_accuracy_curve,
    compute_confidence_interval,
    compute_scores,
)


class NormOutcome(NamedTuple):
    """The outcome of all attacks under one threat model, the checks of those attacks, and any transfer matrix."""

    state: CascadeState
    checks: list[Check]
    transfer: Transfer | None


def merge_outcomes(outcomes: Sequence[NormOutcome]) -> NormOutcome:
    """Combine the `outcomes` under the members of a union as if their attacks had been one cascade.

    Returns:
        The worst case per sample, or the only outcome. Attacks and checks are prefixed with their norm, and a
        breaking eps is a multiple of each member's eps. The state must not be attacked further.
    """
    if len(outcomes) == 1:
        return outcomes[0]
    states = [outcome.state for outcome in outcomes]
    merged = CascadeState(states[0].threat, states[0].correct, robust=states[0].correct)
    checks, query_counts = list[Check](), dict.fromkeys(merged.correct, 0)
    for state, member_checks, _ in outcomes:
        label = state.threat.geometry.label
        for index in merged.robust:
            query_counts[index] += state.query_counts.get(index, 0)
        for attack, attacked in zip(state.attacks, state.attacked_indices, strict=True):
            broken = {index for index, name in state.broken_by.items() if name == attack["name"]}
            merged = merged.record_attack(f"{label}: {attack['name']}", attacked, broken, attack["seconds"], {})
        checks += [
            Check(name=f"{label}: {each['name']}", passed=each["passed"], detail=f"{label}: {each['detail']}")
            for each in member_checks
        ]
    broken_by, evidence = dict(merged.broken_by), dict[int, Evidence]()
    for index in merged.correct:
        # The first member that broke the sample, unless only a later one has an 8-bit image to show for it.
        source = min(states, key=lambda state: (index in state.robust, not state.evidence[index]["saved_image"]))
        if index in broken_by:
            broken_by[index] = f"{source.threat.geometry.label}: {source.broken_by[index]}"
        breaking_eps = [(state.evidence[index]["breaking_eps"], state.threat.eps) for state in states]
        multiples = [round(eps / full_eps, 6) for eps, full_eps in breaking_eps if eps is not None]
        evidence[index] = {**source.evidence[index], "breaking_eps": min(multiples, default=None)}
    return NormOutcome(replace(merged, broken_by=broken_by, evidence=evidence, query_counts=query_counts), checks, None)


def build_norm_result(outcome: NormOutcome, samples: Sequence[SampleResult], query_limit: int | None) -> NormResult:
    """Summarize one member of a union.

    Args:
        outcome: The outcome under that member.
        samples: Its per-image results.
        query_limit: The queries per image of a black-box attack, or `None`.

    Returns:
        An entry of `per_norm`.
    """
    state = outcome.state
    return NormResult(
        norm=state.threat.norm,
        eps=state.threat.eps,
        **compute_scores(samples),
        robust_interval=compute_confidence_interval(len(state.robust), len(samples)),
        attacks=list(state.attacks),
        curve=compute_accuracy_curve(samples, list_curve_eps(state.threat)),
        transfer=outcome.transfer,
        queries=summarize_queries(samples, query_limit, [state]) if query_limit else None,
    )
