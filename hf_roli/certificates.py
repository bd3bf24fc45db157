"""The certificate in `results.json`, and the text that accompanies every certified accuracy."""

from collections.abc import Mapping
from typing import TypedDict, cast

CERTIFICATES_FILE = "certificates.csv"
CERTIFICATE_VERSION = 1
# Beside an evaluation, which has some of the same keys, the certificate is nested and these keys are repeated.
_SECTION, _HEADLINE_KEYS = "certificate", ("num_certified", "certified_accuracy")


class CertifiedPoint(TypedDict):
    """The bounds on the smoothed classifier's certifiable accuracy at one radius."""

    radius: float
    certified_accuracy: float
    # The fraction of images that more passes could certify: those that the votes do not rule out.
    max_accuracy: float
    # Whether images were sampled until they were decided at this radius. Elsewhere the bounds may be far apart.
    targeted: bool


class CertifiedClass(TypedDict):
    """The counts of one class."""

    label: str
    num_samples: int
    num_correct: int
    num_certified: int


class ImageCertificate(TypedDict):
    """A row of `certificates.csv`, which has file names and so is never uploaded."""

    image: str
    label: str
    # These two are None where the smoothed classifier abstains. The radius is that of the prediction, right or wrong.
    prediction: str | None
    radius: float | None
    certified: bool
    # The votes for the selected class among the passes after its selection.
    votes: int
    passes: int


class Certificate(TypedDict):
    """The result of one certification. The keys are stored in `results.json`."""

    certificate_version: int
    model: str
    model_revision: str
    dataset_name: str | None
    certified_accuracy: float
    certified_interval: list[float]
    # An abstention counts as incorrect.
    smoothed_accuracy: float
    num_samples: int
    num_correct: int
    num_certified: int
    num_abstained: int
    num_available: int
    # The Hub id of the images, if they have one.
    dataset: str | None
    images_digest: str | None
    # Whether the sample size is the default limit for a CPU.
    capped: bool
    # None if the model has no record of its training images.
    num_seen_in_training: int | None
    norm: str
    radius: float
    sigma: float
    attack_size: list[int]
    # For each image, the largest probability that its radius is too large.
    failure_probability: float
    # "fp32" or "bf16", and the type of the device.
    precision: str
    device: str
    # Forward passes over all images, including those that select a class.
    num_passes: int
    max_passes: int
    early_stopping: bool
    curve: list[CertifiedPoint]
    per_class: list[CertifiedClass]
    seed: int
    batch_size: int
    versions: dict[str, str]
    labels: list[str]
    # What `load` needs to serve this classifier: a zero-shot model's prompt, the `PixelSpec`, and logits that identify
    # the network, which are None for a module that `load` cannot rebuild.
    prompt_template: str | None
    pixels: dict[str, object]
    reference_logits: list[float] | None


def split_stored_results(stored: Mapping[str, object]) -> tuple[dict[str, object] | None, Certificate | None]:
    """Return the evaluation and the certificate in `stored`, the contents of `results.json`. Either may be `None`."""
    if "certificate_version" in stored:
        return None, cast(Certificate, stored)
    evaluation = {key: value for key, value in stored.items() if key not in (_SECTION, *_HEADLINE_KEYS)}
    return evaluation or None, cast(Certificate | None, stored.get(_SECTION))


def join_stored_results(
    evaluation: Mapping[str, object] | None, certificate: Mapping[str, object] | None
) -> dict[str, object]:
    """Return the contents of `results.json` for an `evaluation`, a `certificate`, or both."""
    if evaluation and certificate:
        return {**evaluation, **{key: certificate[key] for key in _HEADLINE_KEYS}, _SECTION: certificate}
    return dict(evaluation or certificate or {})


def format_certified_conditions(certificate: Certificate) -> str:
    """Return the radius and the image size of `certificate`."""
    return "L2 radius {:g} on {} x {} px".format(certificate["radius"], *certificate["attack_size"])


def format_certified_headline(certificate: Certificate) -> str:
    """Return the certified accuracy of `certificate` with its radius, noise, sample count and interval."""
    low, high = certificate["certified_interval"]
    return (
        f"Certified accuracy {certificate['certified_accuracy']:.1%} at {format_certified_conditions(certificate)}, "
        f"with sigma {certificate['sigma']:g}: {certificate['num_certified']} of {certificate['num_samples']} images, "
        f"95% interval {low:.1%} to {high:.1%}. The smoothed classifier is correct on "
        f"{certificate['smoothed_accuracy']:.1%} and abstains on {certificate['num_abstained']}."
    )


def is_certified_on_single_class(certificate: Certificate) -> bool:
    """Return whether `certificate` looks like that of a constant classifier, which is trivially certified."""
    rows = certificate["per_class"]
    return len(rows) > 1 and sum(row["num_correct"] > 0 for row in rows) == 1


def list_certificate_notes(certificate: Certificate) -> list[str]:
    """Return a sentence for each condition and limitation of `certificate`."""
    count, available = certificate["num_samples"], certificate["num_available"]
    notes = [
        f"Only the smoothed classifier is certified: the majority vote of the network in {certificate['precision']} "
        "under Gaussian noise. A single pass of the network has no guarantee.",
        f"Each image's certificate is wrong with probability at most {certificate['failure_probability']:g}. An image "
        f"took {certificate['num_passes'] / count:,.0f} passes on average, of at most {certificate['max_passes']:,}.",
    ]
    if certificate["capped"]:
        notes.append(
            f"The sample was capped at {count} of {available} images on a CPU. Set --max_eval_samples for more."
        )
    elif count < available:
        notes.append(f"This is a stratified sample of {count} of the {available} images.")
    if seen := certificate["num_seen_in_training"]:
        notes.append(f"{seen} of these images were also used in training or validation, which inflates accuracy.")
    elif seen is None:
        notes.append("The overlap of these images with the model's training data is unknown: it has no record of it.")
    if is_certified_on_single_class(certificate):
        notes.append("Under this noise the model is correct on one class only, like a constant classifier.")
    return notes


def format_certificate_summary(certificate: Certificate) -> str:
    """Return a multi-line summary of `certificate` for a terminal."""
    lines = [format_certified_headline(certificate), *list_certificate_notes(certificate)]
    points = [point for point in certificate["curve"] if point["targeted"]]
    if len(points) > 1:
        lines += [f"  radius {point['radius']:g}: {point['certified_accuracy']:.1%} certified" for point in points]
    return "\n".join(lines)
