"""`load_images`: any source of labelled images as train, validation and test splits."""

from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, concatenate_datasets, load_dataset
from sklearn.datasets import load_digits

from hf_roli.data.class_names import check_single_label
from hf_roli.data.columns import find_label_column, read_raw_column, standardize_splits
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.holdout import KnownSplits, complete_splits, restore_positional_splits
from hf_roli.data.origin import DatasetOrigin, get_dataset_origin, set_dataset_origin
from hf_roli.data.presets import find_preset
from hf_roli.data.readers.local import read_path
from hf_roli.data.readers.presets import ARCHIVE_READERS
from hf_roli.data.readers.records import FEATURES, build_splits
from hf_roli.data.splits import SPLIT_SEED, check_split_classes, parse_split_name
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import is_valid_hub_id

DIGITS = "sklearn:digits"
_Splits = dict[str, Dataset]


def load_images(
    source: str | Path,
    *,
    config: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    seed: int = SPLIT_SEED,
    known_splits: KnownSplits | None = None,
) -> DatasetDict:
    """Load a labelled image dataset.

    Args:
        source: An image directory or archive, a manifest, Parquet files, WebDataset shards, a `save_to_disk`
            directory, a Hub id, a preset such as `"cifar100"` or `"cub200:DIRECTORY"`, or `"sklearn:digits"`.
        config: The configuration (subset) of a Hub dataset.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, the `level_N` of the class directories, or `None` to detect it.
        seed: Seeds the hash of each image's content that holds missing splits out of the training images.
        known_splits: The contents of a run's `split.json`. Its images and their copies keep their splits.

    Returns:
        The splits `train`, `validation` and `test`, each with the columns `image` and `label`.
    """
    raw = read_raw_splits(source, config, image_column, label_column, labelled=True)
    splits = build_labelled_splits(raw, source, image_column, label_column)
    # Every split is decoded here, so that one error lists all damaged images before any training.
    combined = concatenate_datasets(list(splits.values()), info=next(iter(splits.values())).info)
    ImageDataset(combined).check_readable()
    data = None
    if known_splits:
        released = build_labelled_splits(raw, source, image_column, label_column, quiet=True, text_order=True)
        for split in released.values():
            set_dataset_origin(split, get_dataset_origin(combined))
        data = restore_positional_splits(released, seed, known_splits)
    data = data or complete_splits(splits, seed, known_splits)
    check_split_classes(data)
    return data


def read_source(
    source: str | Path, config: str | None = None, image_column: str | None = None, label_column: str | None = None
) -> _Splits:
    """Load the splits that a source defines, without creating the missing ones.

    Args:
        source: Any source that `load_images` accepts.
        config: The configuration (subset) of a Hub dataset.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, or `None` to detect it.

    Returns:
        The splits by name, with the columns `image` and `label`.
    """
    raw = read_raw_splits(source, config, image_column, label_column, labelled=True)
    return build_labelled_splits(raw, source, image_column, label_column)


def read_raw_splits(
    source: str | Path, config: str | None, image_column: str | None, label_column: str | None, *, labelled: bool
) -> _Splits:
    """Load every row of a source.

    Args:
        source: Any source that `load_images` accepts.
        config: The configuration (subset) of a Hub dataset.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, or `None` to detect it.
        labelled: Whether labels are required.

    Returns:
        The splits by name, with the source's columns.
    """
    if source == DIGITS:
        return {"train": _load_digits()}
    preset, location = find_preset(source)
    path = Path(location).expanduser()
    if not path.exists() and (isinstance(location, Path) or not is_valid_hub_id(location)):
        raise RoliError(f"The dataset {location} does not exist. Check the path.")
    try:
        if preset and preset.name in ARCHIVE_READERS:
            return build_splits(ARCHIVE_READERS[preset.name](path.resolve()))
        if path.exists():
            return _name_splits(read_path(path, image_column, label_column, labelled=labelled), path, labelled)
        return _read_hub(str(location), config, labelled)
    except RoliError:
        raise
    except Exception as error:  # datasets, pyarrow and the Hub client share no error class.
        context = "" if path.exists() else " from the Hub (it is not a local path)"
        raise RoliError(f"Cannot load the dataset {location}{context}: {format_first_line(error)}") from error


def build_labelled_splits(
    raw: _Splits,
    source: str | Path,
    image_column: str | None,
    label_column: str | None,
    *,
    quiet: bool = False,
    text_order: bool = False,
) -> _Splits:
    """Standardize the columns, drop unlabelled rows and record the dataset's origin.

    Args:
        raw: The result of `read_raw_splits`.
        source: The source that they were read from.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, or `None` to detect it.
        quiet: Whether to omit the warning about unlabelled rows.
        text_order: Whether to sort numeric class names as text, as released runs did.

    Returns:
        The splits by name, with the columns `image` and `label`.
    """
    preset, location = find_preset(source)
    # The directory and manifest readers already produce the standard columns.
    features = next(iter(raw.values())).features
    columns = (None, None) if features == FEATURES else (image_column, label_column)
    named_splits = {name: split for name, split in raw.items() if parse_split_name(name)}
    splits = standardize_splits(named_splits, *columns, quiet=quiet, text_order=text_order)
    # The manifest reader checks its own labels, and a directory's name is always one class.
    if not (quiet or _has_file_paths(raw) or isinstance(features[find_label_column(features, columns[1])], ClassLabel)):
        check_single_label(dict.fromkeys(next(iter(splits.values())).features["label"].names, str(source)))
    path = Path(location).expanduser().resolve()
    if source == DIGITS or not path.exists():
        origin = DatasetOrigin(None if source == DIGITS else str(location), preset, str(location))
    else:
        root = path if path.is_dir() else path.parent
        origin = DatasetOrigin(None, preset, preset.name if preset else path.name, str(root))
    for dataset in splits.values():
        set_dataset_origin(dataset, origin)
    return splits


def _has_file_paths(raw: _Splits) -> bool:
    """Check for the output of the directory and manifest readers, whose images are paths."""
    split = next(iter(raw.values()))
    return split.features == FEATURES and not read_raw_column(split.select([0]), "image")[0]["bytes"]


def _read_hub(name: str, config: str | None, labelled: bool) -> _Splits:
    return _name_splits(load_dataset(name, config), name, labelled)


def _name_splits(source_splits: _Splits, name: str | Path, labelled: bool) -> _Splits:
    splits = {split: dataset for key, dataset in source_splits.items() if (split := parse_split_name(key))}
    if splits and not labelled:
        # In STL-10, for example, the `unlabeled` split contains most of the images.
        splits |= {key: dataset for key, dataset in source_splits.items() if key.lower().startswith("unlabel")}
    if not splits and len(source_splits) > 1:
        raise RoliError(f"None of the splits of {name} ({', '.join(source_splits)}) is train, validation or test.")
    return splits or {"train": next(iter(source_splits.values()))}


def _load_digits() -> Dataset:
    digits = load_digits()
    images = list((digits.images * 255 / 16).round().astype(np.uint8))
    features = Features(image=Image(), label=ClassLabel(names=[str(digit) for digit in digits.target_names]))
    return Dataset.from_dict({"image": images, "label": digits.target}, features)
