"""Hold the missing splits out of the training images, by content."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from datasets import Dataset, DatasetDict

from hf_roli.data.columns import read_raw_column
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.duplicates import find_copies, get_file_digest, get_pixel_digest, group_copies
from hf_roli.data.origin import get_dataset_origin
from hf_roli.data.presets import Preset
from hf_roli.data.splits import shuffle_indices_by_class
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger

# The contents of a run's `split.json`. Images under the key `pretraining` may be in any split but `test`.
type KnownSplits = Mapping[str, Sequence[str] | None]

_SPLIT_NAMES = ("train", "validation", "test")
# In this order: the validation split is a fraction of what the test split leaves.
_FRACTIONS = {"test": 0.2, "validation": 0.1}


def _assign_source_splits(source_splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    splits = dict(source_splits) if len(source_splits) > 1 else {"train": next(iter(source_splits.values()))}
    if "train" not in splits:
        raise RoliError(f"The dataset has no training split, only {' and '.join(splits)}.")
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
    return splits


def _get_exact_size(name: str, class_size: int, preset: Preset | None) -> int:
    """Return how many images of a class the split takes: at least one, but one is kept for training."""
    per_class = preset.per_class if preset else {}
    size = per_class.get(name, round(_FRACTIONS[name] * class_size))
    if name == "test" and "train" in per_class:
        size = class_size - sum(per_class.values())
    return min(max(size, 1), class_size - 1)


class _Groups:
    """The groups of copies in a training split, from which the missing splits are taken in turn."""

    def __init__(self, dataset: Dataset, seed: int, known_splits: KnownSplits) -> None:
        images = ImageDataset(dataset)
        identities, self._seed, self._preset = images.identities or [], seed, images.preset
        self.group_by_row = group_copies(identities)
        self._sizes = np.bincount(self.group_by_row)
        # The member with the lowest pixel digest gives a group its sampling key and its class.
        members = sorted(zip(map(get_pixel_digest, identities), images.labels, self.group_by_row.tolist(), strict=True))
        first_members = {group: (digest, label) for digest, label, group in reversed(members)}
        self._digests, labels = zip(*(first_members[group] for group in range(len(self._sizes))), strict=True)
        self._labels = np.array(labels)
        self.splits = np.full(len(self._sizes), "train", dtype=object)
        self._known_splits = np.full(len(self._sizes), "", dtype=object)
        # Training comes last, so that a group which was ever trained on is never held out.
        for name in ("test", "pretraining", "validation", "train"):
            self._known_splits[self.group_by_row[find_copies(identities, known_splits.get(name) or ())]] = name

    def hold_out(self, name: str) -> None:
        """Move the groups of split `name` out of the training split."""
        if name != "test":
            self._known_splits[self._known_splits == "pretraining"] = ""
        digests = (hashlib.sha256(f"{self._seed}:{name}:{digest}".encode()).digest() for digest in self._digests)
        keys = np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])
        order = np.lexsort((keys, self._labels))
        order = order[self.splits[order] == "train"]
        classes = np.split(order, np.flatnonzero(np.diff(self._labels[order])) + 1)
        selected = np.concatenate([self._select_groups(name, groups, keys) for groups in classes])
        if not len(selected) and self._known_splits.any():
            logger.warning(f"The model was trained on all the images, so the {name} split has some of those.")
            self._known_splits[:] = ""
            return self.hold_out(name)
        if not len(selected):
            raise RoliError(
                f"Too few images to hold out a {name} split. Provide at least 3 images per class that are not copies "
                "of each other."
            )
        self.splits[selected] = name

    def _select_groups(self, name: str, groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Select among the `groups` of one class, which are sorted by key."""
        known, unknown = groups[self._known_splits[groups] == name], groups[self._known_splits[groups] == ""]
        if self._preset:
            # A published dataset does not change, and its split sizes are exact.
            remaining = _get_exact_size(name, self._sizes[groups].sum(), self._preset) - self._sizes[known].sum()
            selected = list(known)
            for group in unknown:
                if self._sizes[group] <= remaining:
                    selected.append(group)
                    remaining -= self._sizes[group]
            return np.array(selected, dtype=np.int64)
        # Without a record of this split, the unknown groups have to supply the whole class's fraction.
        count = len(known) + np.sum(keys[unknown if len(known) else groups] < _FRACTIONS[name])
        count = min(max(min(count, (len(groups) - 1) // 2), 1), len(groups) - 1)
        return np.concatenate([known, unknown[: max(count - len(known), 0)]])


def complete_splits(
    source_splits: Mapping[str, Dataset], seed: int, known_splits: KnownSplits | None = None
) -> DatasetDict:
    """Hold the missing splits out of the training images. The copies of an image stay in one split.

    A hash of an image's pixels and `seed` decides its split. Other images matter only if its class would have no image
    in a split, or half of its images in a held-out one, and for a preset, whose split sizes are exact.

    Args:
        source_splits: The splits that the source defines.
        seed: The random seed.
        known_splits: Recorded images by split. They and their copies keep that split.

    Returns:
        The splits `train`, `validation` and `test`.
    """
    splits = _assign_source_splits(source_splits)
    if "validation" in source_splits and "validation" not in splits and len(source_splits) > 1:
        logger.info("The dataset has no labelled test split, so its validation split is used as the test split.")
    if missing := [name for name in _FRACTIONS if name not in splits]:
        pool = splits["train"]
        groups = _Groups(pool, seed, known_splits or {})
        if copy_count := len(pool) - len(groups.splits):
            logger.info(f"{copy_count:,} images are copies of others. Each stays in the split of its original.")
        for name in missing:
            groups.hold_out(name)
        for name in ("train", *missing):
            splits[name] = pool.select(np.flatnonzero(groups.splits[groups.group_by_row] == name))
    return DatasetDict({name: splits[name] for name in _SPLIT_NAMES})


def restore_positional_splits(
    source_splits: Mapping[str, Dataset], seed: int, known_splits: KnownSplits
) -> DatasetDict | None:
    """Rebuild the splits of a released run, which shuffled the rows. Its checkpoints do not record the test split.

    Args:
        source_splits: The splits that the source defines.
        seed: The random seed.
        known_splits: The run's recorded images by split.

    Returns:
        The splits `train`, `validation` and `test`, or `None` if they are not the recorded ones.
    """
    splits = _assign_source_splits(source_splits)
    preset = get_dataset_origin(splits["train"]).preset
    for name in [name for name in _FRACTIONS if name not in splits]:
        pool = splits["train"]
        is_held_out = np.zeros(len(pool), dtype=bool)
        for rows in shuffle_indices_by_class(read_raw_column(pool, "label"), np.random.default_rng(seed)):
            is_held_out[rows[: _get_exact_size(name, len(rows), preset)]] = True
        if not is_held_out.any():
            return None
        splits["train"], splits[name] = (pool.select(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
    return DatasetDict({name: splits[name] for name in _SPLIT_NAMES}) if _matches_record(splits, known_splits) else None


def _matches_record(splits: Mapping[str, Dataset], known_splits: KnownSplits) -> bool:
    """Check that the splits contain their recorded images. A record may also have images of other sources."""
    digests = {name: set(ImageDataset(split).digests or ()) for name, split in splits.items()}
    present = set[str]().union(*digests.values())
    recorded = {name: present & set(map(get_file_digest, known_splits.get(name) or ())) for name in splits}
    return bool(recorded["train"] and recorded["validation"]) and all(recorded[n] <= digests[n] for n in splits)
