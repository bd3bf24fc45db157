"""Look through torch's `DataLoader`, `Subset` and other wrappers of a dataset."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import datasets
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)
from torchvision.datasets import DatasetFolder

from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

Collator = Callable[[list[Any]], Mapping[str, Any] | Sequence[Any]]

# These choose an order or a frequency. Any other sampler may select a split.
_WHOLE_DATASET_SAMPLERS = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)


def unwrap_data_loader(loader: DataLoader[object]) -> tuple[torch.utils.data.Dataset[object], Collator | None]:
    """Find the images that a loader yields. Its batch size, order and workers are not used.

    Args:
        loader: A loader of a map-style dataset.

    Returns:
        The rows that its sampler can select, and its `collate_fn` if that is not the default.
    """
    dataset, batches = loader.dataset, loader.batch_sampler
    if isinstance(dataset, IterableDataset) or batches is None:
        raise RoliError("`dataset` is a DataLoader that is streamed or has batch_size=None. Pass a map-style dataset.")
    sampler = getattr(batches, "sampler", None)
    if isinstance(sampler, WeightedRandomSampler):
        logger.warning("The weights of the DataLoader's WeightedRandomSampler are not used: every image counts once.")
    if not isinstance(sampler, _WHOLE_DATASET_SAMPLERS):
        with torch.random.fork_rng(devices=[]):
            dataset = Subset(dataset, sorted({int(index) for index in sampler or chain.from_iterable(batches)}))
    return dataset, None if loader.collate_fn is default_collate else loader.collate_fn


def get_stored_targets(dataset: object) -> list[int] | None:
    """Return the class ids of an `ImageFolder` without decoding its images, or `None` for any other `dataset`."""
    is_standard = getattr(type(dataset), "__getitem__", None) is DatasetFolder.__getitem__
    if isinstance(dataset, DatasetFolder) and is_standard and dataset.target_transform is None:
        return [class_id for _, class_id in dataset.samples]
    return None


def unwrap_subsets(dataset: datasets.Dataset) -> tuple[datasets.Dataset, Sequence[int]]:
    """Return the dataset inside any torch `Subset`s around `dataset`, and the indices into it."""
    if type(dataset) is not Subset:
        return dataset, range(len(dataset))
    inner, indices = unwrap_subsets(dataset.dataset)
    return inner, [indices[int(index)] for index in dataset.indices]


def find_class_names(dataset: object, depth: int = 0) -> list[str] | None:
    """Find the class names of a torchvision or Hugging Face dataset, or of the datasets that a wrapper holds."""
    if isinstance(dataset, datasets.Dataset):
        features = [feature for feature in dataset.features.values() if isinstance(feature, datasets.ClassLabel)]
        return features[0].names if len(features) == 1 else None
    if (classes := getattr(dataset, "classes", None)) is not None:
        # torchvision's ImageNet lists the synonyms of each class.
        return [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
    if isinstance(dataset, torch.utils.data.ConcatDataset):
        parts = list(dataset.datasets)
    else:
        attributes = getattr(dataset, "__dict__", {}).values() if depth < 8 else ()
        parts = [value for value in attributes if isinstance(value, datasets.Dataset | torch.utils.data.Dataset)]
    name_lists = {tuple(names) for part in parts if (names := find_class_names(part, depth + 1))}
    if len(name_lists) > 1:
        first, second, *_ = map(format_truncated_list, sorted(name_lists))
        raise RoliError(f"`dataset` joins datasets with different classes: ({first}) and ({second}). Use one list.")
    return list(name_lists.pop()) if name_lists else None


def collate_rows(collator: Collator, rows: list[Any]) -> list[object]:
    """Call `collator` on `rows`, and split its batch into rows again."""
    batch = collator(rows)
    if isinstance(batch, Mapping):
        return [{key: values[index] for key, values in batch.items()} for index in range(len(rows))]
    return [[values[index] for values in batch] for index in range(len(rows))]


def convert_row(row: object) -> Mapping[str, Any]:
    """Return `row`, which is a mapping, an (image, label) pair or an image, as a mapping."""
    if isinstance(row, tuple | list):
        return dict(zip(("image", "label"), row, strict=False))
    return row if isinstance(row, Mapping) else {"image": row}
