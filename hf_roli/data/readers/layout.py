"""Infer splits and classes from the directories that image files are in."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hf_roli.data.readers.records import ImageRecord
from hf_roli.data.splits import find_split_in_name, parse_split_name
from hf_roli.utils.errors import RoliError, format_truncated_list

# The directories between the root and a file.
type Directories = tuple[str, ...]

_CONTAINER_NAMES = ("images", "imgs")


def parse_class_level(label_column: str | None) -> int | None:
    """Parse the `label_column` that selects a directory level.

    Args:
        label_column: The user's `label_column`.

    Returns:
        1 for `level_1` and so on, or `None` for any other value.
    """
    match = re.fullmatch(r"level_([1-9])", label_column or "")
    return int(match[1]) if match else None


def _strip_common_directories(paths: Sequence[Directories]) -> list[Directories]:
    """Drop the levels above the first one that branches, such as the directory that an archive extracts to."""
    distinct, depth = set(paths), 0
    while all(len(path) > depth for path in distinct) and len({path[depth] for path in distinct}) == 1:
        depth += 1
    if not all(len(path) > depth for path in distinct):
        # Nothing branches, so there is one class, or none as in `test/test` and `test/images`.
        common = next(iter(distinct))[:depth]
        is_container = [name.lower() in _CONTAINER_NAMES or bool(parse_split_name(name)) for name in common]
        depth = [*is_container, False].index(False)
    return [path[depth:] for path in paths]


def _find_split_directories(paths: set[Directories]) -> dict[str, str]:
    """Map top-level directories to splits. A `train` directory of images beside others is a class."""
    top_level = {path[0] if path else "" for path in paths}
    nested = {path[0] for path in paths if len(path) > 1}
    splits = {top: split for top in top_level if (split := parse_split_name(top))}
    # Kaggle's seg_train and test_set. A single such name may be a class, as in "steam train".
    inferred = {top: split for top in top_level if (split := find_split_in_name(top))}
    if len({split for top, split in inferred.items() if top in nested or inferred.keys() == top_level}) > 1 and nested:
        # If `test` exists, `test_blurred` is neither a class nor part of the test split.
        split_counts = Counter(inferred.values())
        splits |= {top: split for top, split in inferred.items() if split_counts[split] == 1}
    return splits if splits.keys() == top_level or not nested.isdisjoint(splits) else {}


def separate_splits(paths: Sequence[Directories]) -> list[tuple[str | None, Directories]]:
    """Find the split directories, which are above or directly below the class directories.

    Args:
        paths: The directories of each file.

    Returns:
        Each file's split and its other directories. The split is `train` if there are no split directories, and `None`
        for a file outside of them.
    """
    paths = _strip_common_directories(paths)
    distinct = set(paths)
    second_level = {parse_split_name(path[1]) if len(path) > 1 else None for path in distinct}
    splits = _find_split_directories(distinct)
    if not splits and len(second_level) > 1 and None not in second_level:
        return [(parse_split_name(path[1]), (path[0], *path[2:])) for path in paths]
    if not splits:
        return [("train", path) for path in paths]
    return [(splits[path[0]], path[1:]) if path and path[0] in splits else (None, path) for path in paths]


def _find_level_ambiguity(paths: Sequence[Directories]) -> str | None:
    """Describe both readings if the second level could hold the classes as well as the first."""
    nested = [
        path[:2] for path in paths if len(path) > 1 and path[1].lower() not in (*_CONTAINER_NAMES, path[0].lower())
    ]
    pairs = set(nested)
    first, second = sorted({path[0] for path in paths if path}), sorted({pair[1] for pair in pairs})
    is_shared = len(pairs) > len(second)
    is_finer = len(pairs) > len({pair[0] for pair in pairs})
    if len(second) < 2 or not (is_shared or (is_finer and 2 * len(nested) > len(paths))):
        return None
    return (
        f"its classes may be {format_truncated_list(first)} (--label_column level_1) or "
        f"{format_truncated_list(second)} (--label_column level_2)"
    )


def _read_tiny_imagenet_labels(files: Sequence[Path]) -> dict[Path, str]:
    """Tiny ImageNet lists the classes of `val/images` in a table with no header."""
    labels: dict[Path, str] = {}
    for directory in {file.parent for file in files}:
        if directory.name == "images" and (table := directory.with_name("val_annotations.txt")).is_file():
            rows = filter(None, map(str.split, table.read_text(encoding="utf-8").splitlines()))
            labels |= {directory / row[0]: row[1] for row in rows}
    return labels


def read_class_directories(
    root: Path, files: Sequence[Path], class_level: int | None, *, labelled: bool
) -> list[ImageRecord]:
    """Label image files by their directories.

    Args:
        root: The dataset's directory.
        files: The image files below it.
        class_level: Which directory level has the classes, from 1, not counting split directories or levels that do
            not branch. `None` is the first, unless the second is as plausible.
        labelled: Whether to raise an error if an image's class is unknown or ambiguous.

    Returns:
        The record of each file.
    """
    # datasets' imagefolder looks for split names in file and class names too, and drops the other files.
    root_depth = len(root.parts)
    located = separate_splits([file.parts[root_depth:-1] for file in files])
    outside = {path[0] if path else file.name for file, (split, path) in zip(files, located, strict=True) if not split}
    if outside and labelled:
        names = format_truncated_list(sorted(outside))
        raise RoliError(f"{root} has split directories, but {names} is in none of them. Move or remove it.")
    by_split: dict[str, dict[Path, Directories]] = {}
    for file, (split, path) in zip(files, located, strict=True):
        by_split.setdefault(split or "train", {})[file] = path
    records, level = [], class_level or 1
    for split, members in by_split.items():
        paths = list(members.values())
        # The training split's class may be the only directory of another split, and be named `train` or `images`.
        is_class_level = split != "train" and {path[0] for path in paths if path} <= _list_classes(by_split)
        paths = paths if is_class_level else _strip_common_directories(paths)
        if not class_level and (ambiguity := _find_level_ambiguity(paths)):
            if labelled:
                raise RoliError(f"{root} has two readings: {ambiguity}. Pass one of these flags, or a subdirectory.")
            paths = [()] * len(paths)
        listed = _read_tiny_imagenet_labels(list(members)) if split == "validation" else {}
        for file, path in zip(members, paths, strict=True):
            records.append(ImageRecord(file, path[level - 1] if len(path) >= level else listed.get(file), split))
    # A competition's test split has no labels at all.
    labelled_splits = {record.split for record in records if record.label} | {"train"}
    unlabelled = [record.file for record in records if not record.label and record.split in labelled_splits]
    if labelled and unlabelled:
        raise RoliError(
            f"No class directory contains {format_truncated_list([file.relative_to(root) for file in unlabelled])} in "
            f"{root}. Create one directory per class, or pass a CSV file of paths and labels."
        )
    return records


def _list_classes(by_split: dict[str, dict[Path, Directories]]) -> set[str]:
    """Return the top-level directories of the training split, if it has several."""
    names = {path[0] for path in by_split.get("train", {}).values() if path}
    return names if len(names) > 1 else set()
