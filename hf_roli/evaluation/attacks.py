"""The evaluation attacks, grouped into stages and levels."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor, nn
from torch.nn import functional as F

from hf_roli.attacks.gradient import build_pgd, run_attack
from hf_roli.attacks.patches import PositionSearch, attack_steepest_position, compute_gradient, search_patch_randomly
from hf_roli.attacks.task import compute_margins, compute_targeted_losses, convert_to_logits
from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.utils.errors import RoliError, check_choice

PGD_STEPS = 10
# AutoAttack targets nine incorrect classes. `strong` continues with more where the margin is low.
TARGET_COUNT, MAX_TARGET_RANK = 9, 19
DEFAULT_MAX_QUERIES = 5000


@dataclass(frozen=True)
class AttackBatch:
    """The input of an attack run: `[0, 1]` images, their labels, a target class for each, and the threat model.

    A run without gradients adds its number of queries per image to `query_counts`.
    """

    images: Tensor
    labels: Tensor
    target_classes: Tensor
    threat: ThreatModel
    query_counts: Tensor | None = None

    def record_queries(self, counts: Tensor) -> None:
        """Add `counts`, of shape `(batch,)`, to `query_counts`."""
        if self.query_counts is not None:
            self.query_counts.add_(counts.long())

    def build_objective(self, model: nn.Module, *, is_targeted: bool) -> Callable[[Tensor], Tensor]:
        """Return a function from images to the lead of the target class, or of the best incorrect one, in `model`."""
        if is_targeted:
            return lambda images: compute_targeted_losses(model(images), self.labels, self.target_classes)
        return lambda images: -compute_margins(model(images), self.labels)[0]

    def get_pyautoattack_options(self) -> dict[str, object]:
        """Return the keyword arguments that override pyautoattack's defaults, which are eps 0.3 and the CPU."""
        return {"norm": self.threat.geometry.pyautoattack_name, "eps": self.threat.eps, "device": self.images.device}


type _Search = Callable[[nn.Module, AttackBatch, int], list[Tensor]]


@dataclass(frozen=True)
class AttackRun:
    """One execution of an attack. The reference model decides whether its candidates are adversarial.

    Args:
        search: Maps a model, a batch and `steps` to one or more batches of candidates.
        steps: The iteration or query count.
        target_rank: Target the incorrect class with the largest clean logit (1), the second largest (2), and so on.
        ranks_by_margin: Whether `target_rank` instead orders the classes by their smallest margin so far.
        uses_gradient: Whether `search` runs backward passes.
        renews_evidence: Whether the curve is derived again from this run's output for the samples that stay robust,
            because it is much stronger than the first run's.
    """

    search: _Search
    steps: int
    target_rank: int = 1
    ranks_by_margin: bool = False
    uses_gradient: bool = True
    renews_evidence: bool = False


@dataclass(frozen=True)
class AttackStage:
    """Attack runs that are reported as one attack. Each run attacks the samples that are still robust.

    Args:
        name: The display name.
        runs: The runs, in order.
        seed_key: Hashed into the seeds. Changing it changes results, so it is independent of `name`.
        use_reference_model: Search on the fp32 model instead of the surrogate.
        max_margin_fraction: Attack only low-margin samples: those whose margin is below this fraction of the decrease
            that attacks have achieved.
        retry_on_reference: Repeat a run on the fp32 model for samples on which it succeeded only on the surrogate.
        escalation: A longer attack that runs last if this one finds the loss not smooth. See `needs_escalation`.
    """

    name: str
    runs: tuple[AttackRun, ...]
    seed_key: str
    use_reference_model: bool = False
    max_margin_fraction: float | None = None
    retry_on_reference: bool = False
    escalation: "AttackStage | None" = None

    def list_runs(self, class_count: int) -> list[AttackRun]:
        """List the runs whose target exists in a model with `class_count` classes."""
        return [run for run in self.runs if run.target_rank < class_count]


@dataclass(frozen=True)
class EvaluationLevel:
    """A value of `level`.

    Args:
        stages: The attacks at the evaluated eps, in order.
        runs_checks: Whether to check for gradient masking.
        stages_by_norm: Replaces `stages` for some norms. An empty value means that the level lacks the norm.
        uses_gradients: False if nothing in the evaluation may differentiate the model.
    """

    stages: tuple[AttackStage, ...]
    runs_checks: bool = True
    stages_by_norm: Mapping[str, tuple[AttackStage, ...]] = field(default_factory=dict)
    uses_gradients: bool = True

    def get_stages(self, norm: str) -> tuple[AttackStage, ...]:
        """Return the attacks under `norm`."""
        return self.stages_by_norm.get(norm, self.stages)

    def count_passes(self, threat: Threat) -> int:
        """Estimate a robust sample's model passes under `threat`. Low-margin stages count as their longest run."""

        def count_norm_passes(stages: tuple[AttackStage, ...]) -> int:
            common = [run.steps for stage in stages if stage.max_margin_fraction is None for run in stage.runs]
            rare = [run.steps for stage in stages if stage.max_margin_fraction is not None for run in stage.runs]
            return sum(common) + max(rare, default=0)

        return sum(count_norm_passes(self.get_stages(each.norm)) for each in threat.members)


class _MarginAPGD(APGDAttack_targeted):
    def dlr_loss_targeted(self, logits: Tensor, labels: Tensor) -> Tensor:
        return compute_targeted_losses(logits, labels, self.y_target)


class _StandardAPGD(_MarginAPGD):
    def dlr_loss_targeted(self, logits: Tensor, labels: Tensor) -> Tensor:
        # The denominator of the DLR loss needs four classes.
        return (APGDAttack_targeted if logits.shape[1] >= 4 else _MarginAPGD).dlr_loss_targeted(self, logits, labels)


def _run_pgd(model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    return [run_attack(model, build_pgd(batch.threat, steps), batch.images, batch.labels)]


def _create_apgd(attack_class: type, model: nn.Module, batch: AttackBatch, steps: int) -> APGDAttack:
    attack = attack_class(model, n_iter=steps, **batch.get_pyautoattack_options())
    attack.y_target = batch.target_classes
    attack.init_hyperparam(batch.images)
    return attack


def _run_apgd(attack_class: type, model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    attack = _create_apgd(attack_class, model, batch, steps)
    if batch.threat.norm == "l1":
        # AutoAttack's schedule for L1: 30% of the steps at three times eps, and 30% at twice eps.
        phase_steps, eps_values = math.ceil(0.3 * steps), [factor * batch.threat.eps for factor in (3, 2, 1)]
        step_counts = [phase_steps, phase_steps, steps - 2 * phase_steps]
        outputs = attack.decr_eps_pgd(batch.images, batch.labels, eps_values, step_counts)
    else:
        outputs = attack.attack_single_run(batch.images, batch.labels)
    highest_loss, _, _, last_misclassified = outputs
    return [highest_loss, last_misclassified]


def _run_apgd_from_linear_maximum(model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    """APGD's L1 steps only approach the best image of a linear model, which one gradient gives."""
    gradient = compute_gradient(batch.build_objective(model, is_targeted=True), batch.images)[1]
    start = batch.threat.geometry.maximize_linear(gradient, batch.images, batch.threat.eps)
    return [_create_apgd(_MarginAPGD, model, batch, steps - 2).attack_single_run(batch.images, batch.labels, start)[0]]


def _run_steepest_patch(model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    objective = batch.build_objective(model, is_targeted=True)
    return [attack_steepest_position(objective, batch.images, batch.threat.eps, steps)]


def _build_position_search_run(search: PositionSearch, *, is_targeted: bool) -> AttackRun:
    def run_search(model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
        return [search.run(batch.build_objective(model, is_targeted=is_targeted), batch.images, batch.threat.eps)]

    return AttackRun(run_search, search.count_passes(), ranks_by_margin=True, renews_evidence=not is_targeted)


def _run_random_patch_search(model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    def compute_objective(images: Tensor, rows: Tensor) -> Tensor:
        return -compute_margins(convert_to_logits(model(images)), batch.labels[rows])[0]

    adversarial, query_counts = search_patch_randomly(compute_objective, batch.images, batch.threat.eps, steps)
    batch.record_queries(query_counts)
    return [adversarial]


def _run_fab(target_rank: int, model: nn.Module, batch: AttackBatch, steps: int) -> list[Tensor]:
    attack = FABAttack_PT(model, n_iter=steps, targeted=True, **batch.get_pyautoattack_options())
    attack.target_class = target_rank + 1
    return [attack.attack_single_run(batch.images, batch.labels, is_targeted=True)]


def _run_square(model: nn.Module, batch: AttackBatch, steps: int, *, is_query_limit: bool = False) -> list[Tensor]:
    images, (height, width) = batch.images, batch.images.shape[-2:]
    if tile_count := batch.threat.geometry.square_attack_tiles:
        # The initial tiles can exceed the image bounds, but not if the height is a multiple of `tile_count`.
        tile_size = height // tile_count
        if not tile_size or any(height % tile_count // 2 > side % tile_size for side in (height, width)):
            images = F.pad(images, (0, 0, 0, -height % tile_count))
    # A short run rescales the schedule of square sizes to complete it; the standard run keeps AutoAttack's schedule.
    attack = SquareAttack(
        lambda padded: convert_to_logits(model(padded[:, :, :height])),
        # Its initialization takes one more query.
        n_queries=steps - is_query_limit,
        resc_schedule=steps < 5000,
        **batch.get_pyautoattack_options(),
    )
    attack.init_hyperparam(images)
    query_counts, adversarial = attack.attack_single_run(images, batch.labels)
    batch.record_queries(query_counts)
    return [adversarial[:, :, :height]]


def _build_targeted_runs(search: _Search, *step_counts: int, ranks_by_margin: bool = False) -> tuple[AttackRun, ...]:
    """Return one run per step count, which target the incorrect classes in order of rank."""
    return tuple(AttackRun(search, steps, rank, ranks_by_margin) for rank, steps in enumerate(step_counts, start=1))


def _build_apgd_runs(attack_class: type, *step_counts: int) -> tuple[AttackRun, ...]:
    """Return one run per step count. A targeted `attack_class` targets the incorrect classes in order of rank."""
    return _build_targeted_runs(partial(_run_apgd, attack_class), *step_counts)


def _build_lower_ranks_stage(search: _Search, steps: int) -> AttackStage:
    """The clean logits predict the easiest target only roughly, so a class below the top nine can break a sample."""
    name = f"targeted APGD on low-margin samples, ranks {TARGET_COUNT + 1} to {MAX_TARGET_RANK}"
    runs = tuple(AttackRun(search, steps, rank) for rank in range(TARGET_COUNT + 1, MAX_TARGET_RANK + 1))
    return AttackStage(name, runs, seed_key=name, max_margin_fraction=0.5)


PGD = AttackStage(f"PGD-{PGD_STEPS}", (AttackRun(_run_pgd, PGD_STEPS),), seed_key="PGD-10")
SHORT_APGD = AttackStage(
    "short targeted APGD", _build_apgd_runs(_MarginAPGD, 10, 10), seed_key="targeted APGD, 2 targets x 10 steps"
)
_LONG_TARGETED_RUNS = _build_apgd_runs(_MarginAPGD, *[30] * TARGET_COUNT)
LONG_APGD = AttackStage("long APGD", _build_apgd_runs(APGDAttack, 30) + _LONG_TARGETED_RUNS, seed_key="APGD")
_build_square_run = partial(AttackRun, _run_square, uses_gradient=False)
SHORT_SQUARE = AttackStage("Square, 150 queries (check)", (_build_square_run(150),), "Square on a sample (check)")
_STRONG_STAGES = (
    PGD,
    AttackStage("APGD-CE, 10 steps", _build_apgd_runs(APGDAttack, 10), seed_key="APGD-CE, 10 steps"),
    AttackStage(
        "targeted APGD",
        _build_apgd_runs(_MarginAPGD, 20, 20, 10, *[5] * 6),
        seed_key="targeted APGD",
        escalation=AttackStage("targeted APGD, 30 steps", _LONG_TARGETED_RUNS, seed_key="targeted APGD, 30 steps"),
    ),
    _build_lower_ranks_stage(partial(_run_apgd, _MarginAPGD), 5),
    AttackStage(
        "targeted APGD on low-margin samples, up to 100 steps",
        _build_targeted_runs(partial(_run_apgd, _MarginAPGD), 100, 50, 50, ranks_by_margin=True),
        seed_key="targeted APGD on close calls, 100 steps",
        use_reference_model=True,
        max_margin_fraction=0.1,
    ),
)
# The standard suite of Croce and Hein (2020).
_FAB_RUNS = tuple(AttackRun(partial(_run_fab, rank), 100, rank) for rank in range(1, TARGET_COUNT + 1))
_build_standard_stage = partial(AttackStage, retry_on_reference=True)
_AUTOATTACK_STAGES = (
    _build_standard_stage("APGD-CE", _build_apgd_runs(APGDAttack, 100), seed_key="APGD-CE"),
    _build_standard_stage("APGD-T", _build_apgd_runs(_StandardAPGD, *[100] * TARGET_COUNT), seed_key="APGD-T"),
    _build_standard_stage("FAB-T", _FAB_RUNS, seed_key="FAB-T"),
    _build_standard_stage("Square", (_build_square_run(5000),), seed_key="Square"),
)
_L1_AUTOATTACK_STAGES = (
    _build_standard_stage("APGD-CE", _build_apgd_runs(APGDAttack, 100) * 5, seed_key="APGD-CE"),
    _build_standard_stage("APGD-T", _build_apgd_runs(_StandardAPGD, *[100] * 5), seed_key="APGD-T"),
    *_AUTOATTACK_STAGES[2:],
)


def _build_stage(name: str, *runs: AttackRun, use_reference_model: bool = False) -> AttackStage:
    return AttackStage(name, runs, seed_key=name, use_reference_model=use_reference_model)


_L1_STRONG_STAGES = (
    PGD,
    _build_stage("targeted L1-APGD", *_build_apgd_runs(_MarginAPGD, 30, 20, 10)),
    _build_stage(
        "targeted L1-APGD from the linear maximum",
        *_build_targeted_runs(_run_apgd_from_linear_maximum, *[6] * TARGET_COUNT),
    ),
    _build_lower_ranks_stage(_run_apgd_from_linear_maximum, 6),
    _STRONG_STAGES[-1],
)
TARGETED_PATCH = _build_stage(
    "targeted patch at the steepest position", *_build_targeted_runs(_run_steepest_patch, 10, 10, *[3] * 7)
)
PATCH_SEARCH = _build_stage(
    "patch search over 8 x 8 cells",
    _build_position_search_run(PositionSearch(8, ((8, 0, 4), (3, 4, 3), (2, 4, 4), (1, 0, 15))), is_targeted=False),
)
_FINE_PATCH_SEARCH = _build_stage(
    "targeted patch search on low-margin samples, 13 x 13 cells",
    _build_position_search_run(PositionSearch(13, ((12, 2, 4), (3, 8, 4), (1, 8, 6), (1, 0, 25))), is_targeted=True),
    use_reference_model=True,
)
# The best position can be a narrow peak, so the first search leaves more of a margin than APGD does under a norm.
_PATCH_STRONG_STAGES = (PGD, TARGETED_PATCH, PATCH_SEARCH, replace(_FINE_PATCH_SEARCH, max_margin_fraction=0.25))
SHORT_PATCH_RANDOM_SEARCH = _build_stage(
    "random patch search, 150 queries (check)", AttackRun(_run_random_patch_search, 150, uses_gradient=False)
)


def _build_blackbox_level(max_queries: int) -> EvaluationLevel:
    """The attacks query the model itself, since an attacker who only sees scores has no surrogate."""
    square, patch = (
        _build_stage(name, AttackRun(search, max_queries, uses_gradient=False), use_reference_model=True)
        for name, search in (
            ("Square", partial(_run_square, is_query_limit=True)),
            ("random patch search", _run_random_patch_search),
        )
    )
    return EvaluationLevel((square,), stages_by_norm={"patch": (patch,)}, uses_gradients=False)


LEVELS = {
    "pgd": EvaluationLevel((PGD,), runs_checks=False),
    "strong": EvaluationLevel(_STRONG_STAGES, stages_by_norm={"l1": _L1_STRONG_STAGES, "patch": _PATCH_STRONG_STAGES}),
    "autoattack": EvaluationLevel(_AUTOATTACK_STAGES, stages_by_norm={"l1": _L1_AUTOATTACK_STAGES, "patch": ()}),
    "blackbox": _build_blackbox_level(DEFAULT_MAX_QUERIES),
}


def get_level(level: str, max_queries: int | None) -> EvaluationLevel:
    """Return the attacks that `level` names. `max_queries` replaces the query limit of `blackbox`."""
    return _build_blackbox_level(max_queries) if max_queries else LEVELS[level]


def check_level(level: str, threat: Threat) -> None:
    """Raise `RoliError` unless `level` names attacks that support every norm of `threat`."""
    check_choice("level", level, LEVELS)
    for member in threat.members:
        if not LEVELS[level].get_stages(member.norm):
            raise RoliError(f"level={level!r} has no attack for norm={member.norm!r}. Use --level strong.")
