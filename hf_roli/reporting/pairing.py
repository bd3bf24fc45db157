"""Pair two evaluations image by image, and test their difference."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isclose
from typing import Literal, Self

from scipy.stats import binom

from hf_roli.attacks.threat_models import Threat
from hf_roli.reporting.runs import Run
from hf_roli.results import SampleResult, format_level, get_threat_model

# One-sided. A gate runs on every build, so the usual 0.05 would fail up to one unchanged model in twenty.
SIGNIFICANCE_LEVEL = 0.01


def _number_copies(digests: Iterable[str]) -> list[tuple[str, int]]:
    """Return a unique key for each image: identical images are paired in order."""
    counts, keys = Counter[str](), []
    for digest in digests:
        keys.append((digest, counts[digest]))
        counts[digest] += 1
    return keys


@dataclass(frozen=True)
class EvaluationConditions:
    """What two evaluations must share to be paired: the threat model, the attacks and the images' digests."""

    threat: Threat
    attack_size: tuple[int, ...]
    level: str
    # The result of `format_level`.
    attacks: str
    digests: Sequence[str]

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the conditions of `run`, which must have results."""
        assert run.results is not None
        digests = [sample["digest"] for sample in run.samples]
        threat, size = get_threat_model(run.results), tuple(run.results["attack_size"])
        return cls(threat, size, run.results["level"], format_level(run.results), digests)

    def find_conflict(self, other: Self) -> str | None:
        """Return why these conditions cannot be paired with `other`, with the remedy, or `None` if they can."""
        members = zip(self.threat.members, other.threat.members, strict=True)
        if self.threat.norm != other.threat.norm or not all(isclose(a.eps, b.eps, rel_tol=1e-6) for a, b in members):
            return f"the threat models differ ({self.threat} and {other.threat}). Use one --norm and --eps."
        if self.attack_size != other.attack_size:
            sizes = " and ".join("{} x {} px".format(*each.attack_size) for each in (self, other))
            return f"the threat models differ in the attacked size ({sizes}). Use models with one input size."
        if self.level != other.level:
            return f"the attacks differ (--level {self.level} and {other.level}). Use one --level."
        if self.attacks != other.attacks:
            return f"the attacks differ ({self.attacks}, and {other.attacks}). Use one --max_queries and `attacks`."
        # An audit covers a whole directory, and a run trained on that directory is tested on a subset of it.
        first, second = (set(_number_copies(each.digests)) for each in (self, other))
        if not (first <= second or second <= first):
            counts = f"{len(first)} and {len(second)} images, {len(first & second)} in common"
            return f"the images differ ({counts}). Use one --dataset and --max_eval_samples."
        return None


@dataclass(frozen=True)
class AccuracyChange:
    """The change of one accuracy on paired images.

    Attributes:
        sample_count: The number of pairs.
        before, after: The accuracies.
        lost, gained: The numbers of images that count only before, and only after.
    """

    sample_count: int
    before: float
    after: float
    lost: int
    gained: int

    @property
    def regression_p_value(self) -> float:
        """The p-value of the exact one-sided McNemar test for a decrease."""
        return float(binom.cdf(self.gained, self.lost + self.gained, 0.5))

    @property
    def p_value(self) -> float:
        """The p-value of the exact two-sided McNemar test."""
        return min(1.0, 2 * float(binom.cdf(min(self.lost, self.gained), self.lost + self.gained, 0.5)))


@dataclass(frozen=True)
class PairedSamples:
    """The `(before, after)` results of each image that two evaluations share."""

    pairs: Sequence[tuple[SampleResult, SampleResult]]

    def compute_change(self, outcome: Literal["correct", "robust"]) -> AccuracyChange:
        """Return the change of the clean accuracy (`outcome="correct"`) or of the robust accuracy."""
        counts, total = Counter((before[outcome], after[outcome]) for before, after in self.pairs), len(self.pairs)
        kept, lost, gained = counts[True, True], counts[True, False], counts[False, True]
        return AccuracyChange(total, (kept + lost) / total, (kept + gained) / total, lost, gained)

    def group_by_class(self) -> dict[str, "PairedSamples"]:
        """Return the pairs of each class, by its name."""
        groups: dict[str, list[tuple[SampleResult, SampleResult]]] = {}
        for before, after in self.pairs:
            groups.setdefault(after["label"], []).append((before, after))
        return {label: PairedSamples(pairs) for label, pairs in groups.items()}


def pair_samples(before: Sequence[SampleResult], after: Sequence[SampleResult]) -> PairedSamples:
    """Match the images of two evaluations by content.

    Args:
        before, after: The per-image results of evaluations whose conditions have no conflict.

    Returns:
        The common images, without those that either model was trained on unless there are no others.
    """
    first, second = (
        dict(zip(_number_copies(sample["digest"] for sample in samples), samples, strict=True))
        for samples in (before, after)
    )
    pairs = [(first[key], sample) for key, sample in second.items() if key in first]
    return PairedSamples([pair for pair in pairs if not any(each["seen_in_training"] for each in pair)] or pairs)
