"""Detect a dataset's image and label columns, and convert them to standard names and types."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, Image, LargeList, List, Value

from hf_roli.data.class_names import sort_class_names
from hf_roli.data.soft_labels import read_soft_label
from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger

_IMAGE_COLUMN_NAMES = ("image", "img")
LABEL_COLUMN_NAMES = ("label", "labels", "fine_label", "class", "category", "target", "cls")


class MissingColumnError(RoliError):
    """A table has no recognizable image or label column."""


def find_column(kind: str, columns: Collection[str], names: Sequence[str], typed_columns: Sequence[str] = ()) -> str:
    """Find a column by name, ignoring case, or else by type.

    Args:
        kind: `"image"` or `"label"`, for the error message.
        columns: The available column names.
        names: The accepted names, in order of preference.
        typed_columns: The columns of the expected type. A single one is used if no name matches.

    Returns:
        The column's name.
    """
    named = [c for name in names for c in sorted(columns, key=name.__ne__) if name in (c, c.lower())]
    if not named and len(typed_columns) != 1:
        raise MissingColumnError(f"Cannot identify the {kind} column among {', '.join(columns)}. Set --{kind}_column.")
    return (named or typed_columns)[0]


def find_image_column(features: Mapping[str, object], requested: str | None = None) -> str:
    """Find the image column.

    Args:
        features: The dataset's features by column name.
        requested: The user's `image_column`, which disables detection.

    Returns:
        The column's name.
    """

    def is_image_feature(feature: object) -> bool:
        return isinstance(feature, Image) or (isinstance(feature, dict) and set(feature) == {"bytes", "path"})

    typed_columns = [name for name, feature in features.items() if is_image_feature(feature) and not requested]
    return find_column("image", features, [requested] if requested else _IMAGE_COLUMN_NAMES, typed_columns)


def find_label_column(features: Mapping[str, object], requested: str | None = None) -> str:
    """Find the label column.

    Args:
        features: The dataset's features by column name.
        requested: The user's `label_column`, which disables detection.

    Returns:
        The column's name.
    """
    typed_columns = [name for name, feature in features.items() if isinstance(feature, ClassLabel) and not requested]
    return find_column("label", features, [requested] if requested else LABEL_COLUMN_NAMES, typed_columns)


def convert_label(value: object) -> int:
    """Convert one row's label to a class id, or raise a `RoliError`.

    Args:
        value: An integer in any container, or a whole float, as the binary cross-entropy takes it. A vector of class
            probabilities gives its most probable class.

    Returns:
        The class id.
    """
    if (probabilities := read_soft_label(value)) is not None:
        return int(probabilities.argmax())
    try:
        label = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        label = torch.tensor(torch.nan)
    if label.numel() != 1:
        raise RoliError(
            f"An image has {label.numel()} label values. Multi-label data is not supported: give each image one "
            "integer class id."
        )
    if not float(label).is_integer():
        raise RoliError("Each label must be one integer class id. load_images converts names to ids.")
    return int(label)


def read_raw_column(dataset: Dataset, name: str) -> list[Any]:
    """Read a column, bypassing the dataset's format and transform.

    Args:
        dataset: The dataset.
        name: The column's name.

    Returns:
        The stored value of each row.
    """
    return list(dataset.with_format("arrow").select_columns(name)[:][name].to_pylist())


def select_image_column(dataset: Dataset, column: str) -> Dataset:
    """Drop all columns but the images.

    Args:
        dataset: The dataset.
        column: The name of its image column.

    Returns:
        A dataset with the single column `image`, of type `Image`.
    """
    images = dataset.select_columns(column).cast_column(column, Image())
    return images if column == "image" else images.rename_column(column, "image")


def standardize_splits(
    splits: dict[str, Dataset],
    image_column: str | None,
    label_column: str | None,
    *,
    quiet: bool = False,
    text_order: bool = False,
) -> dict[str, Dataset]:
    """Convert splits to the columns `image` and `label`, with one shared list of class names.

    Args:
        splits: The source's splits by name.
        image_column: The image column, or `None` to detect it.
        label_column: The label column, or `None` to detect it.
        quiet: Whether to omit the warning about unlabelled rows.
        text_order: Whether to sort numeric class names as text, as released runs did.

    Returns:
        The labelled rows of each split that has any.
    """
    features = next(iter(splits.values())).features
    image, label = find_image_column(features, image_column), find_label_column(features, label_column)
    feature = features[label]
    if isinstance(feature, List | LargeList):
        raise RoliError(
            f"label_column={label!r} has a list for each image. Multi-label data is not supported: set --label_column "
            "to a column with one class per image."
        )
    if not isinstance(feature, ClassLabel | Value) or "float" in str(feature.dtype):
        raise RoliError(f"label_column={label!r} is not one class per image. Set --label_column to another column.")

    values = {name: read_raw_column(split, label) for name, split in splits.items()}
    classes: Sequence[object]
    if isinstance(feature, ClassLabel):
        names, classes = feature.names, list(range(feature.num_classes))
    else:
        classes = sorted({value for column in values.values() for value in column} - {None, "", -1})
        if all(isinstance(value, str) for value in classes) and not text_order:
            classes = sort_class_names([*map(str, classes)])
        names = [str(value) for value in classes]
    class_ids = {value: class_id for class_id, value in enumerate(classes)}

    result = {}
    for name, split in splits.items():
        ids = np.array([class_ids.get(value, -1) for value in values[name]], dtype=np.int64)
        labelled = np.flatnonzero(ids >= 0)
        table = select_image_column(split, image).add_column("label", ids, feature=ClassLabel(names=names))
        if len(labelled) < len(ids):
            if not quiet:
                row_counts = f"{len(ids) - len(labelled)} of {len(ids)} rows of the {name} split"
                logger.warning(f"Skipped {row_counts}: no label, or label -1.")
            table = table.select(labelled)
        if len(labelled):
            result[name] = table
    if not result:
        raise RoliError(f"No row has a label in label_column={label!r}. Set --label_column to another column.")
    return result
