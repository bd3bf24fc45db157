"""`certify`, and the certification of a loaded model."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from torch import nn
from transformers import BaseImageProcessor

from hf_roli.certificates import (
    CERTIFICATE_VERSION,
    CERTIFICATES_FILE,
    Certificate,
    CertifiedClass,
    CertifiedPoint,
    ImageCertificate,
)
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies
from hf_roli.evaluation import selection
from hf_roli.evaluation.target import EvaluationTarget, ModelSource, build_target, load_models
from hf_roli.evaluation.vote_sampling import sample_bounds
from hf_roli.evaluation.workers import BatchRunner
from hf_roli.modeling.classifier import Classifier, get_device
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.zero_shot import get_prompt_template
from hf_roli.options.certification import DEFAULT_FAILURE_PROBABILITY, DEFAULT_MAX_PASSES
from hf_roli.reporting.tables import format_csv
from hf_roli.results import compute_confidence_interval, get_library_versions
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.saving import compute_reference_logits
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.smoothing.sequential import (
    SELECTION_PASSES,
    ImageBounds,
    SequentialTest,
    check_sigma,
)
from hf_roli.utils.devices import fork_seeded_rng, retain_freed_memory
from hf_roli.utils.errors import RoliError
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import is_main_process, logger
from hf_roli.utils.modes import freeze_model
from hf_roli.utils.resource_errors import translate_resource_errors

# For the default sample size on a CPU.
_TYPICAL_PASSES = 1000
_CURVE_STEPS_PER_SIGMA = 10


@dataclass(frozen=True)
class CertificationConfig:
    """The options of `certify`, which documents them."""

    sigma: float
    radius: float
    curve_radii: Sequence[float] = ()
    failure_probability: float = DEFAULT_FAILURE_PROBABILITY
    max_passes: int = DEFAULT_MAX_PASSES
    early_stopping: bool = True
    max_samples: int | None = None
    batch_size: int | None = None
    seed: int = 42
    bf16: bool = False
    disable_tqdm: bool = False

    def __post_init__(self) -> None:
        self.test.check_radius("radius", self.radius)
        if not isinstance(self.curve_radii, list | tuple):
            raise RoliError(f"curve_radii must be a list of numbers; got {self.curve_radii!r}.")
        for radius in self.curve_radii:
            self.test.check_radius("curve_radii", radius)
        for name in ("max_samples", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise RoliError(f"{name} must be more than zero; got {value}.")

    @property
    def test(self) -> SequentialTest:
        """The sequential test."""
        return SequentialTest(self.sigma, self.failure_probability, self.max_passes, self.early_stopping)

    @property
    def radii(self) -> list[float]:
        """The radii at which every image is decided."""
        return sorted({self.radius, *self.curve_radii})


@dataclass(frozen=True)
class CertificationOutput:
    """What a certification writes: the `certificate` in `results.json`, and the `rows` of `certificates.csv`."""

    certificate: Certificate
    rows: list[ImageCertificate]

    def write(self, directory: RunDirectory) -> None:
        """Replace the certificate in `directory`."""
        directory.write_certificate(self.certificate, {CERTIFICATES_FILE: format_csv(self.rows)})


def certify(
    model: ModelSource | Sequence[ModelSource],
    dataset: selection.DatasetSource,
    *,
    sigma: float | None = None,
    radius: float | None = None,
    curve_radii: Sequence[float] = (),
    failure_probability: float = DEFAULT_FAILURE_PROBABILITY,
    max_passes: int = DEFAULT_MAX_PASSES,
    early_stopping: bool = True,
    max_samples: int | None = None,
    output_dir: str | Path | None = None,
    overwrite_output_dir: bool = False,
    prompt_template: str | None = None,
    processor: BaseImageProcessor | None = None,
    batch_size: int | None = None,
    seed: int = 42,
    bf16: bool | None = None,
    disable_tqdm: bool = False,
) -> Certificate:
    """Prove a lower bound on the L2 robust accuracy of a model's smoothed classifier, by randomized smoothing.

    Args:
        model: As in `evaluate_robustness`, but no function and no ONNX model.
        dataset: As in `evaluate_robustness`.
        sigma: The standard deviation of the Gaussian noise, in `[0, 1]` pixels. Defaults to that of training, and is
            required for a model that was not trained with noise.
        radius: The L2 radius. Defaults to the eps of a smoothing run at its own sigma, or else to `sigma`.
        curve_radii: More radii at which every image is decided. They tighten the curve, and cost more passes.
        failure_probability: For each image, the largest probability that its certified radius is too large.
        max_passes: The most noisy passes per image.
        early_stopping: `False` runs `max_passes` on every image, as Cohen et al. do, which tightens the whole curve.
        max_samples: The size of a stratified sample. Defaults to all images on an accelerator, and on a CPU to a cap
            derived from the model's FLOPs.
        output_dir: The directory of `results.json`, `certificates.csv` and `report.html`. An interrupted certification
            resumes from it. The model's own run directory also gets the certificate in its card.
        overwrite_output_dir: Replace existing results in `output_dir`.
        prompt_template: The text of a zero-shot model's class, with `{}` for its name.
        processor: The image processor of a transformers or peft model. Defaults to the one saved with the model.
        batch_size: The noisy copies per forward pass. The default is derived from the model's FLOPs.
        seed: The seed of the noise. The sample does not depend on it.
        bf16: Certify the network under bf16 autocast, in which it must then be served. Defaults to fp32, or to
            the precision of a `SmoothedClassifier`.
        disable_tqdm: Hide the progress bar.

    Returns:
        The certificate, as stored in `results.json`.
    """
    path = None if output_dir is None else Path(output_dir).expanduser()
    models = load_models(model, processor)
    first_model = next(iter(models.values()))
    if isinstance(model, SmoothedClassifier):
        sigma, bf16 = model.sigma if sigma is None else sigma, model.bf16 if bf16 is None else bf16
    sigma, radius = resolve_noise(models.values(), sigma, radius)
    test_options = curve_radii, failure_probability, max_passes, early_stopping
    config = CertificationConfig(sigma, radius, *test_options, max_samples, batch_size, seed, bool(bf16), disable_tqdm)
    if directory := path and RunDirectory(path, overwrite=overwrite_output_dir):
        source = get_provenance(first_model).directory if len(models) == 1 else None
        directory.check_results_writable(source, is_certificate=True)

    with fork_seeded_rng(seed, get_device(first_model)):
        seen, tested = selection.get_recorded_splits(models.values())
        images, find_priority = selection.select_evaluation_images(dataset, seen, tested)
        target = build_target(models, images, model, prompt_template)
        if directory and prompt_template is not None and directory.has_model:
            directory.check_results_writable(get_provenance(target.module).directory, is_certificate=True)
        output = run_certification(target, images, config, seen, path, find_priority)

    if directory and is_main_process():
        output.write(directory)
        directory.write_pages()
        directory.remove_journal()
    return output.certificate


def resolve_noise(models: Collection[nn.Module], sigma: float | None, radius: float | None) -> tuple[float, float]:
    """Return `sigma` and `radius`, each completed from the training settings of `models` if it is `None`."""
    records = [get_provenance(model) for model in models]
    trained = {record.sigma for record in records}
    if sigma is None and len(trained) == 1:
        (sigma,) = trained
    if sigma is None:
        raise RoliError("sigma is required for a model that was not trained at one sigma. Pass --sigma, such as 0.25.")
    check_sigma(sigma)
    if trained != {sigma}:
        logger.warning(
            f"The model has no record of training at sigma={sigma}, so it may certify few images. "
            f"Fine-tune it with --objective smoothing --sigma {sigma}."
        )
    trained_radius = records[0].threat.members[0].eps if trained == {sigma} and records[0].threat else sigma
    return sigma, trained_radius if radius is None else radius


@translate_resource_errors("--per_device_eval_batch_size")
def run_certification(
    target: EvaluationTarget,
    images: ImageDataset,
    config: CertificationConfig,
    seen: Collection[str],
    directory: Path | None,
    find_priority: selection.PriorityLookup | None = None,
) -> CertificationOutput:
    """Certify a model. It writes only the journal, and leaves the model and the random state unchanged.

    Args:
        target: The network.
        images: The split from which the samples are drawn.
        config: The options.
        seen: The identities of the training and validation images.
        directory: The output directory, whose journal lets an interrupted run resume. `None` keeps no journal.
        find_priority: See `draw_samples`.

    Returns:
        The certificate, in total and per image.
    """
    network, device, images = target.module, get_device(target.module), images.match_classes(target.labels)
    model = SmoothedClassifier(network, config.sigma, bf16=config.bf16, spec=target.spec, labels=target.labels)
    with freeze_model(network), retain_freed_memory(), fork_seeded_rng(config.seed, device):
        first_image = images.load_pixels(0, target.spec)[None].to(device)
        flops = selection.count_forward_flops(network, first_image)
        passes = _TYPICAL_PASSES if config.early_stopping else config.max_passes
        limit = config.max_samples or selection.get_default_sample_count(flops, passes, device)
        samples = selection.draw_samples(images, limit, find_priority)
        # Without a backward pass, an accelerator has the memory for larger batches than an attack's.
        default_batch_size = selection.get_default_batch_size(flops, device) * (1 if device.type == "cpu" else 8)
        model.batch_size = config.batch_size or default_batch_size
        logger.info(
            f"Certifying {len(samples)} of {len(images)} images at L2 radius {config.radius:g}, with sigma "
            f"{config.sigma:g}, in {model.precision}."
        )
        weights_digest, versions = compute_digest(*network.state_dict().values()), get_library_versions()
        settings = config.sigma, config.max_passes, model.precision, model.batch_size, device.type, versions
        # The logits of one image cover what the weights do not: the model's code and its preprocessing.
        model_digest = compute_digest(weights_digest, network(first_image), settings)
        journal_path = directory and RunDirectory(directory).journal_path
        chunk_count = max(model.batch_size // 8, 1)
        with closing(BatchRunner(chunk_count, config.seed, device, journal_path, model_digest)) as runner:
            bounds = sample_bounds(model, samples, config.test, config.radii, runner, disable_tqdm=config.disable_tqdm)

    rows = _build_rows(samples, bounds, target.labels, config.radius)
    per_class, count = _count_per_class(rows, target.labels), len(rows)
    correct_count, certified_count = (
        sum(row["num_correct"] for row in per_class),
        sum(row["num_certified"] for row in per_class),
    )
    identities = samples.identities if seen else None
    seen_count = sum(find_copies(identities, seen)) if identities else 0
    certificate = Certificate(
        certificate_version=CERTIFICATE_VERSION,
        model=target.name,
        model_revision=target.hub_commit or f"sha256:{weights_digest}",
        dataset_name=images.source_name,
        certified_accuracy=certified_count / count,
        certified_interval=compute_confidence_interval(certified_count, count),
        smoothed_accuracy=correct_count / count,
        num_samples=count,
        num_correct=correct_count,
        num_certified=certified_count,
        num_abstained=sum(each.radius is None for each in bounds),
        num_available=len(images),
        dataset=images.hub_id,
        images_digest=compute_digest(samples.digests) if samples.digests else None,
        capped=config.max_samples is None and count < len(images),
        num_seen_in_training=seen_count if seen_count or (identities and target.has_training_record) else None,
        norm="l2",
        radius=config.radius,
        sigma=config.sigma,
        attack_size=list(target.spec.attack_size),
        failure_probability=config.failure_probability,
        precision=model.precision,
        device=device.type,
        num_passes=sum(SELECTION_PASSES + each.passes for each in bounds),
        max_passes=config.max_passes,
        early_stopping=config.early_stopping,
        curve=_compute_curve(bounds, samples.labels, config),
        per_class=per_class,
        seed=config.seed,
        batch_size=model.batch_size,
        versions=versions,
        labels=target.labels,
        prompt_template=get_prompt_template(network),
        pixels=json.loads(json.dumps(asdict(target.spec))),
        reference_logits=compute_reference_logits(network) if isinstance(network, Classifier) else None,
    )
    return CertificationOutput(certificate, rows)


def _build_rows(
    images: ImageDataset, bounds: Sequence[ImageBounds], labels: Sequence[str], radius: float
) -> list[ImageCertificate]:
    return [
        ImageCertificate(
            # A file name that is not valid UTF-8 contains surrogates, which cannot be written.
            image=name.encode(errors="backslashreplace").decode(),
            label=labels[label],
            prediction=each.get_label(labels),
            radius=each.radius,
            certified=each.is_certified(label, radius),
            votes=each.votes,
            passes=each.passes,
        )
        for name, label, each in zip(images.file_names, images.labels, bounds, strict=True)
    ]


def _count_per_class(rows: Sequence[ImageCertificate], labels: Sequence[str]) -> list[CertifiedClass]:
    totals = Counter(row["label"] for row in rows)
    correct = Counter(row["label"] for row in rows if row["prediction"] == row["label"])
    certified = Counter(row["label"] for row in rows if row["certified"])
    return [
        CertifiedClass(label=name, num_samples=totals[name], num_correct=correct[name], num_certified=certified[name])
        for name in dict.fromkeys(labels)
        if totals[name]
    ]


def _compute_curve(
    bounds: Sequence[ImageBounds], labels: Sequence[int], config: CertificationConfig
) -> list[CertifiedPoint]:
    step = config.sigma / _CURVE_STEPS_PER_SIGMA
    grid = np.arange(0, config.test.max_radius, step).round(12).tolist()
    pairs = list(zip(bounds, labels, strict=True))
    return [
        CertifiedPoint(
            radius=radius,
            certified_accuracy=sum(each.is_certified(label, radius) for each, label in pairs) / len(pairs),
            max_accuracy=sum(each.max_radius > radius for each in bounds) / len(bounds),
            targeted=radius in config.radii,
        )
        for radius in sorted({*grid, *config.radii})
    ]
