"""Selects the evaluated split, and the default sample count and batch size."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies
from hf_roli.data.holdout import complete_splits
from hf_roli.data.loading import read_source
from hf_roli.data.splits import SPLIT_SEED, sample_stratified
from hf_roli.modeling.provenance import get_provenance
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger

type DatasetSource = str | Path | Mapping[str, Dataset] | Dataset
# Returns the digests of the images that a sample takes first. It decodes the source, so it is called only if needed.
type PriorityLookup = Callable[[], Collection[str]]

# The default limit on forward FLOPs on a CPU if every sample is robust: several minutes on two cores.
_CPU_FLOPS = 8e13
_SAMPLE_COUNTS = (100, 200, 500, 1000, 2000, 5000, 10000)


def get_recorded_splits(models: Iterable[nn.Module]) -> tuple[set[str], set[str]]:
    """Collect the image identities in the models' provenance.

    Args:
        models: The evaluated models.

    Returns:
        The identities of the images that any model was trained or validated on, and of those it was tested on.
    """
    splits = [get_provenance(model).splits for model in models]

    def collect_identities(*names: str) -> set[str]:
        return {entry for split in splits for name in names for entry in split.get(name) or ()}

    return collect_identities("train", "validation"), collect_identities("test")


def select_evaluation_images(
    dataset: DatasetSource, seen: set[str], tested: set[str]
) -> tuple[ImageDataset, PriorityLookup | None]:
    """Select the images to evaluate.

    Args:
        dataset: A source, a mapping of splits, or one split.
        seen: The identities of the training and validation images.
        tested: The identities of the recorded test images.

    Returns:
        The test split, or else the validation split. Of a source with one split: its held-out images if the model was
        trained on it, or else all of them. In that last case, also the images that training would hold out.
    """
    if isinstance(dataset, str | Path):
        dataset = read_source(dataset)
    if not isinstance(dataset, Mapping):
        return ImageDataset(dataset), None
    # Training partitions a source with a single split, whatever that split's name.
    if len(dataset) != 1:
        split = next((name for name in ("test", "validation") if name in dataset), None)
        if split is None:
            raise RoliError(f"dataset has no test or validation split, only {', '.join(dataset)}. Pass a single split.")
        logger.info(f"Evaluating the {split} split.")
        return ImageDataset(dataset[split]), None

    images = ImageDataset(next(iter(dataset.values())))
    identities = (images.identities or []) if seen else []
    if not any(is_seen := find_copies(identities, seen)):
        if images.preset and "train" in images.preset.per_class:
            return ImageDataset(complete_splits(dataset, SPLIT_SEED)["test"]), None
        return images, partial(_find_held_out_digests, dataset) if images.is_deterministic else None
    unseen = [index for index, is_copy in enumerate(is_seen) if not is_copy]
    # A source that contains most of the run's test split is the run's own dataset, so its results are reproduced.
    is_tested = find_copies(identities, tested)
    test_indices = [index for index in unseen if is_tested[index]]
    held_out = test_indices if 2 * len(test_indices) > len(tested - seen) else unseen
    if not held_out:
        raise RoliError("The model was trained or validated on every image of dataset. Pass other images.")
    logger.info(f"The model was trained on this source, so its {len(held_out)} held-out images are evaluated.")
    if skipped_count := len(unseen) - len(held_out):
        logger.warning(f"Skipped {skipped_count} images that the run did not use. Evaluate them separately.")
    return images.select(held_out), None


def _find_held_out_digests(source: Mapping[str, Dataset]) -> set[str]:
    (images,) = map(ImageDataset, source.values())
    images.check_readable()
    try:
        return set(ImageDataset(complete_splits(source, SPLIT_SEED)["test"]).digests or ())
    except RoliError:
        # The source is too small to train on, so there is no run to pair with.
        return set()


def draw_samples(images: ImageDataset, count: int | None, find_priority: PriorityLookup | None) -> ImageDataset:
    """Draw a stratified sample that contains every smaller one, whatever the model's class order.

    Args:
        images: The evaluated split.
        count: The maximum sample size, or `None` for all images.
        find_priority: Finds the test split that training would hold out of `images`. It is sampled first, so that an
            audit and a later run's test result can be paired.

    Returns:
        A view of the sampled images.
    """
    if count is None or count >= len(images):
        return images
    priority = find_priority() if find_priority else ()
    is_first = [digest in priority for digest in images.digests or ()] if priority else [True] * len(images)

    def sample_indices(indices: Sequence[int], size: int) -> list[int]:
        class_ranks: dict[int, int] = {}
        labels = [class_ranks.setdefault(images.labels[index], len(class_ranks)) for index in indices]
        return [indices[position] for position in sample_stratified(labels, size)]

    first = sample_indices([index for index, value in enumerate(is_first) if value], count)
    others = sample_indices([index for index, value in enumerate(is_first) if not value], count - len(first))
    return images.select(sorted(first + others))


def count_forward_flops(model: nn.Module, image: Tensor) -> int:
    """Count FLOPs. The defaults depend on them, not on a timing, so that a command always evaluates the same images.

    Args:
        model: Maps `[0, 1]` pixels to logits.
        image: Shape `(1, channels, height, width)`.

    Returns:
        The FLOPs of one forward pass.
    """
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(image)
    return int(counter.get_total_flops())


def get_default_sample_count(flops: int, pass_count: int, device: torch.device) -> int | None:
    """Return the sample cap for `pass_count` passes of `flops` per sample, or `None` if `device` is an accelerator."""
    # A model that runs outside torch has no counted FLOPs, and gets the smallest cap.
    feasible_counts = (count for count in _SAMPLE_COUNTS if 0 < count * flops * pass_count <= _CPU_FLOPS)
    return max(feasible_counts, default=_SAMPLE_COUNTS[0]) if device.type == "cpu" else None


def get_default_batch_size(flops: int, device: torch.device) -> int:
    """Return the batch size on `device` for a model whose forward pass costs `flops` per image."""
    return (64 if flops < 5e9 else 16) * (1 if device.type == "cpu" else 2)
