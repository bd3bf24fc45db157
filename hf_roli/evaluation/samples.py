"""The per-image results of an evaluation."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from statistics import fmean, median

from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.evaluation.cascade import CascadeState
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.results import AdversarialImageCounts, ClassResult, Queries, QueryPoint, SampleResult, compute_scores
from hf_roli.runs.directory import ADVERSARIAL_DIRECTORY
from hf_roli.utils.files import compute_digest

# In characters, each of up to four bytes. File systems allow 255 bytes.
_MAX_STEM_LENGTH = 50


def list_digests(images: ImageDataset, spec: PixelSpec) -> list[str]:
    """Return the digest of each of `images`: of its file or, if it has none, of its pixels under `spec`."""
    return images.digests or [compute_digest(images.load_pixels(index, spec))[:16] for index in range(len(images))]


def _build_image_path(row_index: int, file_name: str) -> str:
    """The row index makes the path unique; the user's text cannot leave the directory, or be invalid on any system."""
    stem = re.sub(r"[^\w-]+", "_", PurePosixPath(file_name).stem)[:_MAX_STEM_LENGTH]
    return f"{ADVERSARIAL_DIRECTORY}/{row_index:05d}-{stem}.png"


def build_sample_results(
    context: EvaluationContext,
    state: CascadeState,
    predictions: Sequence[int],
    digests: Sequence[str],
    is_seen: Sequence[bool],
) -> tuple[list[SampleResult], dict[str, Path]]:
    """Describe the outcome on each sample.

    Args:
        context: The samples.
        state: The outcome of all attacks.
        predictions: The predicted class of each clean image.
        digests: The result of `list_digests`.
        is_seen: Whether each sample is a copy of a training or validation image.

    Returns:
        The results, and the staged PNG files by their path in the output directory.
    """
    images, class_names = context.images, context.images.names or []
    results, staged_images = list[SampleResult](), dict[str, Path]()
    for index, raw_name in enumerate(images.file_names):
        # A file name that is not valid UTF-8 contains surrogates, which cannot be written.
        file_name, image_path = raw_name.encode(errors="backslashreplace").decode(), None
        evidence, attack = state.evidence.get(index), state.broken_by.get(index)
        if evidence and (saved := evidence["saved_image"]) and context.image_writer:
            image_path = _build_image_path(images.row_indices[index], file_name)
            staged_images[image_path] = context.image_writer.directory / saved["file_name"]
        adversarial_prediction = state.get_adversarial_prediction(index) if attack else predictions[index]
        result = SampleResult(
            image=file_name,
            label=class_names[images.labels[index]],
            clean_prediction=class_names[predictions[index]],
            adversarial_prediction=class_names[adversarial_prediction],
            attack=attack,
            robust=index in state.robust,
            adversarial_image=image_path,
            correct=index in state.correct,
            breaking_eps=evidence["breaking_eps"] if evidence else None if index in state.correct else 0.0,
            digest=digests[index],
            seen_in_training=is_seen[index],
        )
        if not context.uses_gradients:
            result["queries"] = state.query_counts.get(index, 0)
        results.append(result)
    return results, staged_images


def compute_class_results(samples: Sequence[SampleResult], labels: Sequence[int]) -> list[ClassResult]:
    """Return the scores of each class in `samples`, in the order of their class ids, `labels`."""
    groups: dict[int, list[SampleResult]] = {}
    for label, sample in zip(labels, samples, strict=True):
        groups.setdefault(label, []).append(sample)
    return [ClassResult(label=group[0]["label"], **compute_scores(group)) for _, group in sorted(groups.items())]


def summarize_queries(samples: Sequence[SampleResult], limit: int, states: Sequence[CascadeState]) -> Queries:
    """Summarize a black-box attack.

    Args:
        samples: The per-image results.
        limit: The query limit per image and norm.
        states: The outcome under each norm.

    Returns:
        The counts, and the accuracy after 1, 2, 5, 10, 20 and so on queries.
    """
    counts = [sample["queries"] for sample in samples if sample["attack"]]
    robust_count, maximum = sum(sample["robust"] for sample in samples), limit * len(states)
    points = {min(digit * 10**power, maximum) for power in range(len(str(maximum)) + 1) for digit in (1, 2, 5)}
    return Queries(
        limit=limit,
        total=sum(sum(state.query_counts.values()) for state in states),
        median=median(counts) if counts else None,
        mean=fmean(counts) if counts else None,
        curve=[
            QueryPoint(queries=point, accuracy=(robust_count + sum(count > point for count in counts)) / len(samples))
            for point in sorted(points)
        ],
    )


def count_adversarial_images(state: CascadeState) -> AdversarialImageCounts:
    """Count the PNG files in the evidence of `state`."""
    saved = [image for evidence in state.evidence.values() if (image := evidence["saved_image"])]
    return AdversarialImageCounts(saved=len(saved), survived_rounding=sum(each["survived_rounding"] for each in saved))
