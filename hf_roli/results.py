"""The contents of `results.json`, and the text that accompanies every robust accuracy."""

import math
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from statistics import fmean
from typing import NotRequired, TypedDict

from hf_roli.attacks.threat_models import Threat, ThreatModel

RESULTS_FILE, SAMPLES_FILE, PREDICTIONS_FILE = "results.json", "samples.json", "predictions.csv"
FORMAT_VERSION = 2
_LIBRARIES = ("hf_roli", "torch", "transformers", "peft", "timm", "torchattacks", "pyautoattack")
_LEVEL_NAMES = {
    "pgd": "PGD-10",
    "strong": "the strong cascade",
    "autoattack": "AutoAttack",
    "blackbox": "a black-box attack",
}


class Check(TypedDict):
    """The outcome of one gradient masking check."""

    name: str
    passed: bool
    detail: str


class AttackResult(TypedDict):
    """The sample counts of one attack: those it was run on, those it succeeded on, and those still robust."""

    name: str
    attacked: int
    broken: int
    remaining: int
    seconds: float


class Scores(TypedDict):
    """The counts and accuracies of a set of images."""

    num_samples: int
    num_correct: int
    num_robust: int
    clean_accuracy: float
    robust_accuracy: float


class ClassResult(Scores):
    """The scores of one class."""

    label: str


class SampleResult(TypedDict):
    """The outcome on one image. `samples.json` is a list of these; it has file names, so it is never uploaded."""

    # The file's path within the dataset, or the row index of an image that has none.
    image: str
    label: str
    clean_prediction: str
    # The clean prediction, unless an attack broke the image.
    adversarial_prediction: str
    # The attack that broke the image.
    attack: str | None
    robust: bool
    # Relative to the output directory.
    adversarial_image: str | None
    correct: bool
    # The smallest eps of the curve at which the image was misclassified. For a union, a multiple of each eps.
    breaking_eps: float | None
    digest: str
    seen_in_training: bool
    # At the blackbox level: the attack's queries, up to the one that broke the image.
    queries: NotRequired[int]


class AdversarialImageCounts(TypedDict):
    """The number of saved PNG files, and of those that needed no attack after rounding to 8 bits."""

    saved: int
    survived_rounding: int


class GateResult(TypedDict):
    """The outcome of the gate."""

    passed: bool
    reason: str


class CurvePoint(TypedDict):
    """The accuracy under attack at one eps."""

    eps: float
    accuracy: float


class Corruptions(TypedDict):
    """The accuracies under common corruptions."""

    source: str
    num_samples: int
    mean_accuracy: float
    # For each corruption, the accuracy at severities 1 to 5.
    accuracy: dict[str, list[float]]


class Transfer(TypedDict):
    """The accuracies of an ensemble and its members under transfer attacks."""

    attack: str
    # The members, then the ensemble. `accuracy[i][j]` is that of model j under the attack generated on model i.
    models: list[str]
    clean_accuracy: list[float]
    accuracy: list[list[float]]


class QueryPoint(TypedDict):
    """The accuracy under a black-box attack that is stopped after some queries."""

    queries: int
    accuracy: float


class Queries(TypedDict):
    """The queries of a black-box attack. Those of the clean pass, the verification and the checks are not counted."""

    # Per image and norm.
    limit: int
    total: int
    # Over the broken images; None if there are none.
    median: float | None
    mean: float | None
    curve: list[QueryPoint]


class NormResult(Scores):
    """The result under one member of a union, which equals that of an evaluation under that member alone."""

    norm: str
    eps: float
    robust_interval: list[float]
    attacks: list[AttackResult]
    curve: list[CurvePoint]
    transfer: Transfer | None
    queries: Queries | None


class Results(TypedDict):
    """The result of one evaluation. The keys are stored in `results.json`."""

    format_version: int
    # Format 1 lacks these three. A name is a Hub id or the last component of a path, since this file is uploaded.
    model: NotRequired[str]
    # The Hub commit, or "sha256:" and a digest of the weights.
    model_revision: NotRequired[str]
    dataset_name: NotRequired[str | None]
    # False if a check failed; None at a level that runs no checks.
    reliable: bool | None
    checks: list[Check]
    clean_accuracy: float
    robust_accuracy: float
    clean_interval: list[float]
    robust_interval: list[float]
    num_samples: int
    num_correct: int
    num_robust: int
    num_available: int
    # The Hub id of the evaluated images, if they have one.
    dataset: NotRequired[str | None]
    # A digest of the evaluated image files.
    images_digest: NotRequired[str | None]
    # Whether the sample size is the default limit for a CPU, as opposed to the user's choice.
    capped: bool
    # None if the model has no record of its training images.
    num_seen_in_training: int | None
    # None unless some, but not all, of the images were seen in training.
    without_training_images: NotRequired[Scores | None]
    # For a union, the norms joined with "+", and the list of their eps.
    norm: str
    eps: float | list[float]
    # None unless the threat model is a union.
    per_norm: NotRequired[list[NormResult] | None]
    attack_size: list[int]
    level: str
    # The names of the user's own attacks.
    custom_attacks: NotRequired[list[str]]
    # None unless the level is blackbox.
    queries: NotRequired[Queries | None]
    attacks: list[AttackResult]
    per_class: list[ClassResult]
    # The indices in the evaluated split of the images that were "misclassified", "broken" or "robust".
    per_image: dict[str, list[int]]
    curve: list[CurvePoint]
    corruptions: Corruptions | None
    transfer: Transfer | None
    seed: int
    batch_size: int
    search_precision: str
    versions: dict[str, str]
    # The model's classes, in the order of its logits.
    labels: NotRequired[list[str]]
    # Whether the attacks ran on the network of a smoothed classifier, which is not what `predict` serves.
    without_smoothing: NotRequired[bool]
    adversarial_images: NotRequired[AdversarialImageCounts | None]
    gate: NotRequired[GateResult | None]


def get_library_versions() -> dict[str, str]:
    """Return the installed version of each library that affects the results."""
    return {name: version(name) for name in _LIBRARIES}


def compute_confidence_interval(successes: int, trials: int) -> list[float]:
    """Return the exact (Clopper-Pearson) 95% interval `[low, high]` of the proportion `successes / trials`."""
    from scipy.stats import binomtest  # Loading a model imports this module, and needs no statistics.

    return [float(bound) for bound in binomtest(successes, trials).proportion_ci()]


def compute_scores(samples: Sequence[SampleResult]) -> Scores:
    """Return the counts and accuracies of one or more `samples`."""
    correct_count, robust_count = sum(each["correct"] for each in samples), sum(each["robust"] for each in samples)
    return Scores(
        num_samples=len(samples),
        num_correct=correct_count,
        num_robust=robust_count,
        clean_accuracy=correct_count / len(samples),
        robust_accuracy=robust_count / len(samples),
    )


def compute_accuracy_curve(samples: Sequence[SampleResult], eps_values: Iterable[float]) -> list[CurvePoint]:
    """Return, for each of `eps_values`, the fraction of `samples` that were not misclassified at or below it."""
    thresholds = [math.inf if sample["breaking_eps"] is None else sample["breaking_eps"] for sample in samples]
    return [CurvePoint(eps=eps, accuracy=sum(each > eps for each in thresholds) / len(samples)) for eps in eps_values]


def get_threat_model(results: Results | NormResult) -> Threat:
    """Return the threat model under which `results` were measured."""
    return ThreatModel.parse(results["norm"], results["eps"])


def format_threat_model(results: Results) -> str:
    """Return the display name of the threat model of `results`, without the attacked size."""
    return get_threat_model(results).describe(results["attack_size"])


def format_attacks(level: str, query_limit: int | None, custom_attacks: Sequence[str]) -> str:
    """Return the display name of a `level`, with its `query_limit` and the names of any `custom_attacks`."""
    name = _LEVEL_NAMES[level] + (f" of {query_limit:,} queries" if query_limit else "")
    return f"{name} plus {', '.join(custom_attacks)}" if custom_attacks else name


def format_level(results: Results) -> str:
    """Return the display name of the attacks of `results`. Results are comparable only if it is equal."""
    query_limit = queries["limit"] if (queries := results.get("queries")) else None
    return format_attacks(results["level"], query_limit, results.get("custom_attacks", ()))


def list_norm_results(results: Results) -> list[tuple[str, NormResult]]:
    """Return each member of the union of `results` with its display name, or nothing for a single norm."""
    return [(get_threat_model(each).describe(results["attack_size"]), each) for each in results.get("per_norm") or ()]


def list_transfers(results: Results) -> list[tuple[str, Transfer]]:
    """Return the transfer matrices of `results`, one per norm, with the display name of its threat model."""
    parts: list[tuple[str, Results | NormResult]] = [(format_threat_model(results), results)]
    parts += list_norm_results(results)
    return [(name, transfer) for name, part in parts if (transfer := part["transfer"])]


def list_failed_checks(results: Results) -> list[str]:
    """Return a warning for each gradient masking check that failed in `results`."""
    return [f"UNRELIABLE: {check['detail']}" for check in results["checks"] if not check["passed"]]


def is_correct_on_single_class(results: Results) -> bool:
    """Return whether `results` look like those of a constant classifier, which is trivially robust."""
    return len(results["per_class"]) > 1 and sum(row["num_correct"] > 0 for row in results["per_class"]) == 1


def is_overestimated_by_pgd(results: Results) -> bool:
    """Return whether later attacks succeeded on over half of the first attack's robust samples, and 10% of all."""
    parts: list[Results | NormResult] = [*(results.get("per_norm") or ())] or [results]
    for part in parts:
        broken_later = part["attacks"][0]["remaining"] - part["num_robust"]
        if broken_later > part["num_robust"] and broken_later >= part["num_samples"] / 10:
            return True
    return False


def format_headline(results: Results) -> str:
    """Return the robust accuracy of `results` with its attack, threat model, sample count and interval."""
    height, width = results["attack_size"]
    low, high = results["robust_interval"]
    return (
        f"Robust accuracy {results['robust_accuracy']:.1%}{' (unreliable)' if results['reliable'] is False else ''} "
        f"under {format_level(results)} at {format_threat_model(results)} on {height} x {width} px: "
        f"{results['num_robust']} of {results['num_samples']} images, 95% interval {low:.1%} to {high:.1%}. "
        f"Clean accuracy {results['clean_accuracy']:.1%}."
    )


def format_queries(results: Results) -> str | None:
    """Return the query counts of `results` as one line, or `None` if its level counts none."""
    if not (queries := results.get("queries")):
        return None
    text = f"The attack made {queries['total']:,} queries in total"
    if queries["median"] is None:
        return f"{text}, and broke no image."
    return f"{text}. A broken image took a median of {queries['median']:,.0f} and a mean of {queries['mean']:,.0f}."


def format_passed_checks(results: Results) -> str:
    """Return the sentence that says that all checks of `results` passed."""
    return f"All {len(results['checks'])} {'output' if results.get('queries') else 'gradient masking'} checks passed."


def format_gate(gate: GateResult) -> str:
    """Return the outcome of `gate` as one line."""
    return f"Gate {'passed' if gate['passed'] else 'failed'}: {gate['reason']}."


def format_adversarial_image_counts(results: Results) -> str | None:
    """Return how many broken images of `results` have a PNG file, or `None` if none were requested."""
    if not (counts := results.get("adversarial_images")):
        return None
    return (
        f"Saved a verified 8-bit PNG for {counts['saved']} of {results['num_correct'] - results['num_robust']} broken "
        f"images: {counts['survived_rounding']} survived rounding, and "
        f"{counts['saved'] - counts['survived_rounding']} needed further attack steps."
    )


def list_caveats(results: Results) -> list[str]:
    """Return a sentence for each limitation of `results`."""
    caveats = []
    if results.get("without_smoothing"):
        caveats.append(
            "This is the network without noise, as `predict --smoothed false` runs it. It says nothing about the "
            "smoothed classifier that is served by default: use `certify` for that."
        )
    sample = f"{results['num_samples']} of the {results['num_available']} images"
    if results["capped"]:
        caveats.append(f"The sample was capped at {sample} on a CPU. Set --max_eval_samples for more.")
    elif results["num_samples"] < results["num_available"]:
        caveats.append(f"This is a stratified sample of {sample}.")
    if seen := results["num_seen_in_training"]:
        caveats.append(f"{seen} of these images were also used in training or validation, which inflates accuracy.")
    elif seen is None:
        caveats.append("The overlap of these images with the model's training data is unknown: it has no record of it.")
    if unseen := results.get("without_training_images"):
        caveats.append(
            f"Without them, robust accuracy is {unseen['robust_accuracy']:.1%} and clean accuracy is "
            f"{unseen['clean_accuracy']:.1%}, on {unseen['num_samples']} images."
        )
    if is_correct_on_single_class(results):
        caveats.append("The model is correct on one class only, like a constant classifier.")
    rows = results["per_class"]
    if (absent := len(results.get("labels", ())) - len(rows)) > 0:
        caveats.append(f"{absent} of the model's {absent + len(rows)} classes have no evaluated image.")
    largest_fraction = max(row["num_samples"] for row in rows) / results["num_samples"]
    if largest_fraction >= min(max(3 / len(rows), 0.25), 0.75) and len(rows) > 1:
        clean, robust = fmean(row["clean_accuracy"] for row in rows), fmean(row["robust_accuracy"] for row in rows)
        caveats.append(
            f"One class has {largest_fraction:.0%} of these images. "
            f"The class-balanced accuracies are {robust:.1%} robust and {clean:.1%} clean."
        )
    if results["level"] == "pgd":
        unchecked = "" if results["checks"] else ", and no checks were run"
        caveats.append(f"PGD alone overstates robustness{unchecked}. Use the strong level for reporting.")
    if results["level"] == "blackbox":
        caveats.append(
            "This holds against an attacker who only sees scores. One who has the weights, a similar model or more "
            "queries breaks more images."
        )
    return caveats
