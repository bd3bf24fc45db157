"""Split names, and seeded stratified samples."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np
from datasets import Dataset, DatasetDict

from hf_roli.data.columns import read_raw_column
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

SPLIT_SEED = 42
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Resolve an alias such as `val`, ignoring case.

    Args:
        name: A split's name in the source.

    Returns:
        `"train"`, `"validation"`, `"test"` or `None`.
    """
    return _SPLIT_ALIASES.get(name.lower())


def find_split_in_name(name: str) -> str | None:
    """Find a split name among the words of `seg_train`, `TrainData`, `testset` or `data/test-00001`.

    Args:
        name: A file or directory name.

    Returns:
        The first split that a word names, or `None`.
    """
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    stems = (re.sub(r"(data|set|images|imgs)+$", "", word.lower()) for word in words)
    return next(filter(None, map(parse_split_name, stems)), None)


def shuffle_indices_by_class(labels: Sequence[int], rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffle the rows of each class.

    Args:
        labels: The class id of each row.
        rng: The random generator.

    Returns:
        The row indices of each class that has any.
    """
    order = rng.permutation(len(labels))
    order = order[np.argsort(np.asarray(labels)[order], kind="stable")]
    return np.split(order, np.cumsum(np.unique(labels, return_counts=True)[1])[:-1])


def sample_stratified(labels: Sequence[int], count: int | None, seed: int = SPLIT_SEED) -> list[int]:
    """Sample rows in proportion to class frequency. With one seed, larger samples contain smaller ones.

    Args:
        labels: The class id of each row.
        count: The maximum sample size, or `None` for all rows.
        seed: The random seed.

    Returns:
        Sorted row indices.
    """
    if count is None or count >= len(labels):
        return list(range(len(labels)))
    rng = np.random.default_rng(seed)
    rank = np.empty(len(labels))
    for indices in shuffle_indices_by_class(labels, rng):
        rank[indices] = (np.arange(len(indices)) + rng.random()) / len(indices)
    return sorted(np.argsort(rank)[:count].tolist())


def subsample_dataset(dataset: Dataset, count: int | None, seed: int) -> Dataset:
    """Sample a dataset, stratified by its `label` column if it has one.

    Args:
        dataset: The dataset.
        count: The maximum sample size, or `None` for all rows.
        seed: The random seed.

    Returns:
        The sampled rows, in their original order.
    """
    labels = read_raw_column(dataset, "label") if "label" in dataset.features else [0] * len(dataset)
    return dataset.select(sample_stratified(labels, count, seed))


def sample_balanced(labels: Sequence[int], count: int) -> list[int]:
    """Sample rows from the classes round-robin, with a fixed seed.

    Args:
        labels: The class id of each row.
        count: The maximum sample size.

    Returns:
        Row indices, in sampling order.
    """
    rank = np.empty(len(labels))
    rng = np.random.default_rng(SPLIT_SEED)
    for indices in shuffle_indices_by_class(labels, rng):
        rank[indices] = np.arange(len(indices)) + rng.random()
    return [int(index) for index in np.argsort(rank)[:count]]


def check_split_classes(data: DatasetDict) -> None:
    """Log the split sizes, warn of classes that a split lacks, and reject disjoint classes.

    Args:
        data: The splits `train`, `validation` and `test`.
    """
    names = data["train"].features["label"].names
    train, test = (set(read_raw_column(data[split], "label")) for split in ("train", "test"))
    counts = ", ".join(f"{len(split):,} {name}" for name, split in data.items())
    logger.info(f"The dataset has {len(names)} classes ({format_truncated_list(names)}) and {counts} images.")
    if train.isdisjoint(test):
        trained, tested = (format_truncated_list([names[i] for i in sorted(ids)]) for ids in (train, test))
        raise RoliError(
            f"The test split's classes ({tested}) are disjoint from the training split's ({trained}). "
            "Give them the same names, or remove a test split that has no labels."
        )
    if untrained := [names[label] for label in sorted(test - train)]:
        logger.warning(f"No training image has the class {format_truncated_list(untrained)}, so it cannot be learned.")
    if untested := [names[label] for label in sorted(train - test)]:
        logger.warning(f"No test image has the class {format_truncated_list(untested)}, so no metric covers it.")


def subsample_evenly(indices: Iterable[int], count: int) -> list[int]:
    """Sample with a constant stride, which covers all classes of a list sorted by class.

    Args:
        indices: The candidates.
        count: The maximum sample size.

    Returns:
        At most `count` of `indices`.
    """
    candidates = list(indices)
    return candidates[:: math.ceil(len(candidates) / count) or 1]
