"""`run_evaluation`: runs the evaluators in order and assembles `Results`."""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hf_roli.acceleration.precision import select_surrogate_dtypes
from hf_roli.acceleration.surrogate import SurrogateModel, select_calibration_images
from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies
from hf_roli.evaluation import samples as sample_results
from hf_roli.evaluation.adversarial_images import AdversarialImageWriter
from hf_roli.evaluation.attacks import DEFAULT_MAX_QUERIES, LEVELS, AttackStage, check_level, get_level
from hf_roli.evaluation.cascade import CascadeState, classify_clean_images, needs_escalation, run_stage
from hf_roli.evaluation.checks import check_attacks, check_convergence, check_model
from hf_roli.evaluation.context import AttackableModel, EvaluationContext
from hf_roli.evaluation.corruptions import build_corruption_source, compute_corruption_accuracy
from hf_roli.evaluation.curve import list_curve_eps
from hf_roli.evaluation.custom_attacks import CustomAttack, build_custom_stages, check_custom_attacks
from hf_roli.evaluation.ensemble import Ensemble, compute_transfer_matrix
from hf_roli.evaluation.examples import select_examples
from hf_roli.evaluation.gate import Gate
from hf_roli.evaluation.selection import (
    PriorityLookup,
    count_forward_flops,
    draw_samples,
    get_default_batch_size,
    get_default_sample_count,
)
from hf_roli.evaluation.target import EvaluationTarget
from hf_roli.evaluation.union import NormOutcome, build_norm_result, merge_outcomes
from hf_roli.evaluation.workers import BatchRunner
from hf_roli.modeling.classifier import get_device
from hf_roli.reporting.images import ImageTensors
from hf_roli.reporting.pairing import EvaluationConditions
from hf_roli.reporting.tables import format_predictions
from hf_roli.results import (
    FORMAT_VERSION,
    PREDICTIONS_FILE,
    SAMPLES_FILE,
    Results,
    SampleResult,
    compute_accuracy_curve,
    compute_confidence_interval,
    compute_scores,
    format_attacks,
    get_library_versions,
)
from hf_roli.runs.directory import RunDirectory
from hf_roli.utils.devices import fork_seeded_rng, retain_freed_memory
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import logger
from hf_roli.utils.modes import PrecisionWrapper, freeze_model
from hf_roli.utils.resource_errors import translate_resource_errors


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of `evaluate_robustness`, which documents them."""

    level: str = "strong"
    max_samples: int | None = None
    corruptions: bool | str | Path | None = None
    batch_size: int | None = None
    seed: int = 42
    bf16: bool | None = None
    torch_compile: bool | None = None
    disable_tqdm: bool = False
    save_adversarial: bool = False
    gate: Gate | None = None
    max_queries: int | None = None
    attacks: Sequence[CustomAttack] = ()

    def __post_init__(self) -> None:
        check_choice("level", self.level, LEVELS)
        for name in ("max_samples", "batch_size", "max_queries"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RoliError(f"{name} must be more than zero; got {value}.")
        if self.max_queries and self.level != "blackbox":
            raise RoliError(f"max_queries={self.max_queries} applies only to --level blackbox; got {self.level!r}.")
        check_custom_attacks(self.attacks)
        if self.attacks and self.level == "blackbox":
            raise RoliError(
                "attacks cannot be added to level='blackbox', which must count every query and use no gradient. "
                "Evaluate the torch model at another level."
            )

    @property
    def query_limit(self) -> int | None:
        """The queries per image and norm, or `None` if the level counts none."""
        return (self.max_queries or DEFAULT_MAX_QUERIES) if self.level == "blackbox" else None


@dataclass(frozen=True)
class EvaluationOutput:
    """What an evaluation writes.

    Attributes:
        results: The contents of `results.json`.
        examples: The contents of `examples.safetensors`.
        samples: The contents of `samples.json` and `predictions.csv`.
        adversarial_images: The staged PNG files, by their path in the output directory.
    """

    results: Results
    examples: ImageTensors
    samples: list[SampleResult]
    adversarial_images: dict[str, Path]

    def write(self, directory: RunDirectory) -> None:
        """Replace the results in `directory`."""
        tables = {PREDICTIONS_FILE: format_predictions(self.samples), SAMPLES_FILE: json.dumps(self.samples)}
        directory.write_results(self.results, self.examples, {**tables, **self.adversarial_images})


@translate_resource_errors("--per_device_eval_batch_size")
def run_evaluation(
    target: EvaluationTarget,
    images: ImageDataset,
    threat: Threat,
    config: EvaluationConfig,
    seen: Collection[str],
    directory: Path | None,
    find_priority: PriorityLookup | None = None,
) -> EvaluationOutput:
    """Evaluate a model. It writes only temporary files, and leaves the model and the random state unchanged.

    Args:
        target: The model.
        images: The split from which the evaluated samples are drawn.
        threat: The norms and their eps.
        config: The options.
        seen: The identities of the training and validation images.
        directory: The output directory, whose journal lets an interrupted evaluation resume. `None` keeps no journal.
        find_priority: See `draw_samples`.

    Returns:
        The results, in total and per image.
    """
    check_level(config.level, threat)
    threat.check_image_size(target.spec.attack_size)
    model, level, device = target.module, get_level(config.level, config.max_queries), get_device(target.module)
    images, class_count = images.match_classes(target.labels), len(target.labels)
    corruption_source = build_corruption_source(config.corruptions, target.spec, target.labels)
    dtypes = select_surrogate_dtypes(config.bf16, device)
    run_directory, query_limit = directory and RunDirectory(directory), config.query_limit

    with freeze_model(model), retain_freed_memory(), fork_seeded_rng(config.seed, device), ExitStack() as stack:
        reference, *members = (
            AttackableModel(PrecisionWrapper(module, bf16=False), class_count, device)
            for module in (model, *(model.members if isinstance(model, Ensemble) else ()))
        )
        first_image = images.load_pixels(0, target.spec)[None].to(device)
        flops = count_forward_flops(reference, first_image)
        sample_limit = config.max_samples or get_default_sample_count(flops, level.count_passes(threat), device)
        custom_stages = build_custom_stages(config.attacks, reference, first_image)
        custom_names = [stage.name for stage in custom_stages]
        samples = draw_samples(images, sample_limit, find_priority)
        digests = sample_results.list_digests(samples, target.spec)
        if config.gate:
            attacks = format_attacks(config.level, query_limit, custom_names)
            conditions = EvaluationConditions(threat, target.spec.attack_size, config.level, attacks, digests)
            config.gate.check_pairable(conditions)
        logger.info(f"Evaluating {len(samples)} of {len(images)} images at {threat}, at the {config.level} level.")

        weights_digest = compute_digest(*model.state_dict().values())
        options = config.torch_compile, config.save_adversarial, query_limit
        settings = threat.seed_key, dtypes, options, len(samples), FORMAT_VERSION
        # The logits of one image cover what the weights do not: the model's code and its preprocessing.
        model_digest = compute_digest(weights_digest, reference(first_image), settings, get_library_versions())
        batch_size = config.batch_size or get_default_batch_size(flops, device)
        journal_path = run_directory.journal_path if run_directory else None
        runner = stack.enter_context(closing(BatchRunner(batch_size, config.seed, device, journal_path, model_digest)))
        surrogate, attackable, writer = None, reference, None
        if level.uses_gradients:
            calibration_images = select_calibration_images(samples, target.spec).to(device)
            surrogate = SurrogateModel(model, calibration_images, batch_size, dtypes)
            attackable = AttackableModel(surrogate, class_count, device)
        if run_directory and config.save_adversarial:
            staging = run_directory.image_staging
            writer = AdversarialImageWriter(staging, model, reference, samples, target.spec, level.uses_gradients)
        context = EvaluationContext(
            reference,
            attackable,
            members,
            samples,
            target.spec,
            runner,
            config.disable_tqdm,
            writer,
            level.uses_gradients,
        )

        predictions, correct = classify_clean_images(context)
        # A gate must not pass a model that masks its gradients, at any level.
        runs_checks = bool(level.runs_checks or config.gate)

        def attack_samples(member: ThreatModel) -> NormOutcome:
            state, transfer, escalations = CascadeState(member, correct, robust=correct), None, []
            stages = [each for each in (*level.get_stages(member.norm), *custom_stages) if each.list_runs(class_count)]
            for index, stage in enumerate(stages):
                # The first stage may break every sample, so the later stages do not count towards compiling for it.
                upcoming = stages[index:] if index else [stage]
                _compile_surrogate(surrogate, upcoming, len(state.robust) / runner.process_count, config.torch_compile)
                previous, state = state, run_stage(context, state, stage)
                if stage.escalation and needs_escalation(previous, state):
                    escalations.append(stage.escalation)
            if isinstance(model, Ensemble) and level.uses_gradients:
                transfer, state = compute_transfer_matrix(context, state, model.names)
            checks, state = check_attacks(context, state) if runs_checks and level.uses_gradients else ([], state)
            # After the checks, since it would break the samples by which the gradient-free attack detects masking.
            for stage in escalations:
                state = run_stage(context, state, stage)
                checks.append(check_convergence(state.attacks[-1]))
            return NormOutcome(state, checks, transfer)

        # Each norm attacks every correct sample, so that it has its own robust accuracy.
        outcomes = [attack_samples(member) for member in threat.members]
        state, attack_checks, transfer = merge_outcomes(outcomes)
        checks = [*check_model(context), *attack_checks] if runs_checks else []
        examples = select_examples(context, state)
        corruptions = compute_corruption_accuracy(context, corruption_source) if corruption_source else None

    identities = samples.identities if seen else None
    is_seen = find_copies(identities, seen) if identities else [False] * len(samples)
    describe_samples = partial(
        sample_results.build_sample_results, context, predictions=predictions, digests=digests, is_seen=is_seen
    )
    rows, staged_images = describe_samples(state)
    is_overlap_known = any(is_seen) or bool(identities and target.has_training_record)
    unseen, sample_count, robust = [row for row in rows if not row["seen_in_training"]], len(samples), state.robust
    norm_results = [build_norm_result(outcome, describe_samples(outcome.state)[0], query_limit) for outcome in outcomes]
    states = [outcome.state for outcome in outcomes]
    results = Results(
        format_version=FORMAT_VERSION,
        model=target.name,
        model_revision=target.hub_commit or f"sha256:{weights_digest}",
        dataset_name=images.source_name,
        reliable=all(check["passed"] for check in checks) if checks else None,
        checks=checks,
        **compute_scores(rows),
        clean_interval=compute_confidence_interval(len(correct), sample_count),
        robust_interval=compute_confidence_interval(len(robust), sample_count),
        num_available=len(images),
        dataset=images.hub_id,
        images_digest=compute_digest(samples.digests) if samples.digests else None,
        capped=config.max_samples is None and sample_count < len(images),
        num_seen_in_training=sum(is_seen) if is_overlap_known else None,
        without_training_images=compute_scores(unseen) if 0 < len(unseen) < sample_count else None,
        norm=threat.norm,
        eps=threat.eps if isinstance(threat, ThreatModel) else list(threat.eps),
        per_norm=norm_results if len(outcomes) > 1 else None,
        attack_size=list(target.spec.attack_size),
        level=config.level,
        custom_attacks=custom_names,
        queries=sample_results.summarize_queries(rows, query_limit, states) if query_limit else None,
        attacks=list(state.attacks),
        per_class=sample_results.compute_class_results(rows, samples.labels),
        per_image={
            "misclassified": [position for index, position in enumerate(samples.row_indices) if index not in correct],
            "broken": [samples.row_indices[index] for index in correct if index not in robust],
            "robust": [samples.row_indices[index] for index in robust],
        },
        curve=compute_accuracy_curve(rows, list_curve_eps(threat)),
        corruptions=corruptions,
        transfer=transfer,
        seed=config.seed,
        batch_size=batch_size,
        search_precision=surrogate.precision if surrogate else "fp32",
        versions=get_library_versions(),
        labels=target.labels,
        adversarial_images=sample_results.count_adversarial_images(state) if writer else None,
        without_smoothing=target.is_served_smoothed,
        gate=None,
    )
    if config.gate:
        results["gate"] = config.gate.apply(results, rows)
    return EvaluationOutput(results, examples, rows, staged_images)


def _compile_surrogate(
    surrogate: SurrogateModel | None, stages: Sequence[AttackStage], sample_count: float, torch_compile: bool | None
) -> None:
    runs = [run for stage in stages if not stage.use_reference_model for run in stage.runs]
    for gradient in (True, False):
        pass_count = sample_count * sum(run.steps for run in runs if run.uses_gradient == gradient)
        # A forward-only pass halves both the run time and the compile time, so one threshold serves both kinds.
        if surrogate and pass_count and surrogate.should_compile(pass_count, torch_compile):
            surrogate.compile(gradient=gradient)
