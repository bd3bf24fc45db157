"""Group the runs that differ only in their seed."""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from hf_roli.reporting.runs import Run
from hf_roli.results import format_level

AccuracyKey = Literal["clean_accuracy", "robust_accuracy"]
# Recorded with the settings, but decided during training.
_SCHEDULE_KEYS = (
    "ramp_start",
    "ramp_end",
    "ramp_restart",
    "ramp_length",
    "stronger_attack_steps",
    "recoveries",
    "recovered_at",
)


def _average(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed, and the name to show for them."""

    name: str
    runs: list[Run]

    def get_accuracy(self, key: AccuracyKey) -> float | None:
        """Return the mean of `key` over the runs that have results."""
        return _average(run.results[key] for run in self.runs if run.results)

    @property
    def seconds(self) -> float | None:
        """The mean training time."""
        return _average(run.seconds for run in self.runs)

    @property
    def parameter_count(self) -> int | None:
        """The number of trained parameters."""
        count = self.runs[0].settings.get("trained_parameters")
        return count if isinstance(count, int) else None


def get_evaluation_conditions(run: Run) -> tuple[str | None, ...]:
    """Return a key for the base model, the test images and the attack of `run`."""
    attack = [str(run.results and run.results.get(key)) for key in ("norm", "eps", "attack_size")]
    attack.append(format_level(run.results) if run.results else "")
    return run.metadata.base_model if run.metadata else None, run.test_set_id, *attack


def group_by_seed(runs: Mapping[str, Run]) -> list[SeedGroup]:
    """Group the runs whose names differ only in `seed=N` or `seed-N`, and whose settings differ only in the seed.

    Args:
        runs: The runs by name.

    Returns:
        The groups, in the order of their first runs.
    """
    groups: dict[Hashable, dict[str, Run]] = {}
    for name, run in runs.items():
        settings = {key: value for key, value in run.settings.items() if key not in ("seed", *_SCHEDULE_KEYS)}
        key = (_strip_seed(name), str(settings), get_evaluation_conditions(run)) if run.metadata else name
        groups.setdefault(key, {})[name] = run
    names = [_strip_seed(next(iter(group))) if len(group) > 1 else next(iter(group)) for group in groups.values()]
    return [
        SeedGroup(name if names.count(name) == 1 else ", ".join(members), list(members.values()))
        for name, members in zip(names, groups.values(), strict=True)
    ]


def _strip_seed(name: str) -> str:
    return re.sub(r"[-_/]?(?<!data_)seed[-=_]?\d+", "", name).strip("-_/") or "all seeds"
