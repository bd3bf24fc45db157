"""`load_unlabelled`: images to pretrain on, pooled from several sources."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from hf_roli.data.columns import find_image_column, select_image_column
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies, get_file_digest, get_pixel_digest, group_copies
from hf_roli.data.holdout import KnownSplits, complete_splits
from hf_roli.data.loading import build_labelled_splits, read_raw_splits
from hf_roli.data.origin import DatasetOrigin, get_dataset_origin, set_dataset_origin
from hf_roli.data.readers.records import FEATURES
from hf_roli.data.splits import SPLIT_SEED
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger

_VALIDATION_FRACTION, _MAX_VALIDATION_SIZE = 0.05, 1024


def _build_test_split(
    raw_splits: dict[str, Dataset], source: str | Path, image_column: str | None, label_column: str | None, seed: int
) -> Dataset | None:
    """Build the test split of `load_images`, or return `None` if the source has none."""
    try:
        data = complete_splits(build_labelled_splits(raw_splits, source, image_column, label_column, quiet=True), seed)
    except RoliError:
        return None
    return data["test"] if data["test"].features["label"].num_classes > 1 else None


def _find_recorded_rows(identities: Sequence[str], known_splits: KnownSplits) -> dict[str, list[int]]:
    """Return the rows of a run's training and validation images, in the recorded order."""
    rows = {get_file_digest(identity): row for row, identity in enumerate(identities)}
    digests = {name: map(get_file_digest, known_splits.get(name) or ()) for name in ("train", "validation")}
    return {name: [rows[digest] for digest in split if digest in rows] for name, split in digests.items()}


def load_unlabelled(
    *sources: str | Path,
    config: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    seed: int = SPLIT_SEED,
    known_splits: KnownSplits | None = None,
    warn_without_labels: bool = True,
) -> DatasetDict:
    """Pool the images of several sources for pretraining.

    Duplicates, the test split of `load_images` and its copies are excluded, so that a model which is later fine-tuned
    on the same source has not been trained on its test images.

    Args:
        *sources: Any sources that `load_images` accepts. They need no labels.
        config: The configuration (subset) of a Hub dataset.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, which determines the test split, or `None` to detect it.
        seed: Seeds the splits. Pass the same value to `load_images`.
        known_splits: The contents of the `split.json` of a run that is being resumed, whose splits are kept.
        warn_without_labels: Whether to warn about a source that has no test split to exclude.

    Returns:
        The splits `train` and `validation`, with the single column `image`.
    """
    parts, test_parts, origin = [], [], DatasetOrigin()
    for source in sources:
        raw_splits = read_raw_splits(source, config, image_column, label_column, labelled=False)
        for name, split in raw_splits.items():
            column = "image" if split.features == FEATURES else find_image_column(split.features, image_column)
            images = select_image_column(split, column)
            if name == "test" and len(raw_splits) > 1:
                test_parts.append(images)
            else:
                parts.append(images)
        test_split = _build_test_split(raw_splits, source, image_column, label_column, seed)
        if test_split is not None:
            test_parts.append(select_image_column(test_split, "image"))
            origin.signatures.update(get_dataset_origin(test_split).signatures)
        elif warn_without_labels and "test" not in raw_splits:
            logger.warning(
                f"{source} has no class labels, so all its images are used. To test on some of them later, "
                "set --label_column or remove them from the source."
            )
    if not parts:
        raise RoliError("`sources` is empty. Pass at least one dataset.")

    pool = concatenate_datasets([*parts, *test_parts])
    set_dataset_origin(pool, origin)
    all_identities, count = ImageDataset(pool, labelled=False).identities or [], sum(map(len, parts))
    identities = all_identities[:count]
    is_test_copy = find_copies(identities, all_identities[count:])
    unique_rows = {get_pixel_digest(identity): row for row, identity in enumerate(identities)}
    rows = [row for row in unique_rows.values() if not is_test_copy[row]]
    if len(rows) < count:
        test_count, duplicate_count = len(unique_rows) - len(rows), count - len(unique_rows)
        logger.info(f"Left out {test_count} test images and {duplicate_count} repeated images.")
    if len(rows) < 4:
        raise RoliError(f"Pretraining needs at least four different images; got {len(rows)}.")
    order = np.random.default_rng(seed).permutation(rows)
    validation_size = min(max(round(_VALIDATION_FRACTION * len(rows)), 2), _MAX_VALIDATION_SIZE)
    groups = group_copies(identities)[order]
    is_validation = np.isin(groups, groups[:validation_size])
    if is_validation.all():
        raise RoliError(f"The {len(rows)} images are copies of at most {validation_size}. Pass more images.")
    train_rows, validation_rows = np.sort(order[~is_validation]), order[is_validation]
    split_rows = {"train": train_rows.tolist(), "validation": validation_rows.tolist()}
    recorded = _find_recorded_rows(identities, known_splits or {})
    if all(recorded.values()) and any(set(recorded[name]) - set(split_rows[name]) for name in recorded):
        split_rows = recorded
    return DatasetDict({name: pool.select(indices) for name, indices in split_rows.items()})
