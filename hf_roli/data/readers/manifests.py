"""Read manifests: tables of image paths, labels and optional splits."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from hf_roli.data.class_names import check_single_label, normalize_numeric_label
from hf_roli.data.columns import LABEL_COLUMN_NAMES, MissingColumnError, find_column
from hf_roli.data.readers.files import IMAGE_SUFFIXES, iter_visible_files
from hf_roli.data.readers.layout import separate_splits
from hf_roli.data.readers.records import ImageRecord
from hf_roli.data.readers.tables import Row, is_path_column, normalize_column_name, read_table
from hf_roli.data.splits import find_split_in_name, parse_split_name
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

_PATH_COLUMN_NAMES = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file", "image", "img")
_ID_COLUMN_NAMES = ("fname", "image_name", "image_id", "imageid", "id_code", "id")
# The missing-value markers of R, pandas, databases and spreadsheets.
_MISSING_VALUE = re.compile(r"n/?a|<na>|nan|null|#(n/a|div/0!|name\?|num!|ref!|value!)", re.IGNORECASE)
_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# fastai's boolean column for the validation split.
_IS_VALID = "is_valid"


def _resolve_path(directory: Path, raw_path: str) -> Path:
    """Also try the path with forward slashes, in NFC and NFD, as written on another operating system."""
    variants = [raw_path, *(unicodedata.normalize(form, raw_path.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = [directory / Path(form).expanduser() for form in variants]
    return next((path for path in paths if path.is_file()), paths[0])


def _parse_labels(path: Path, lines: dict[str, int], *, strict: bool) -> dict[str, str | None]:
    """Map each label to its class name or `None`. `lines` maps each label to a line number, for errors."""
    missing = [label for label in lines if _MISSING_VALUE.fullmatch(label)]
    classes = {label: normalize_numeric_label(label) for label in lines if label and label not in missing}
    if not all(name.removeprefix("-").isdecimal() for name in classes.values()):
        if missing and strict:
            raise RoliError(
                f"Line {lines[missing[0]]} of {path} has the label {missing[0]}, which may be a class or a missing "
                "value. Clear the cells that have no label, or rename the class."
            )
        classes = {label: label for label in classes}
    # As in Parquet and on the Hub, -1 is no label.
    return {label: None if classes.get(label) == "-1" else classes.get(label) for label in lines}


def _find_split_column(path: Path, columns: list[str], rows: Sequence[Row]) -> str | None:
    """Find the column named `split` or `is_valid`, or else the one whose cells are mostly split names."""
    if named := [name for name in ("split", _IS_VALID) if name in columns]:
        return named[0]
    candidates = [c for c in columns if 2 * sum(bool(parse_split_name(row.get(c, ""))) for _, row in rows) > len(rows)]
    if len(candidates) > 1:
        raise RoliError(f"In {path}, the columns {format_truncated_list(candidates)} all name splits. Keep one.")
    return next(iter(candidates), None)


def _parse_split(path: Path, line: int, column: str, cell: str) -> str:
    if column == _IS_VALID and cell.lower() in _BOOLEANS:
        return "validation" if _BOOLEANS[cell.lower()] else "train"
    if not (split := parse_split_name(cell)):
        expected = "true or false" if column == _IS_VALID else "train, validation or test"
        raise RoliError(f"Line {line} of {path} has the split {cell!r}, not {expected}.")
    return split


def _decode_one_hot(path: Path, rows: Sequence[Row], names: dict[str, str]) -> list[str] | None:
    """Return each row's class, if the columns in `names`, which maps them to their spelling, are all one-hot."""
    invalid = [(line, column) for line, row in rows for column in names if row.get(column, "").lower() not in _BOOLEANS]
    if len(names) < 2 or 2 * len(invalid) >= len(names) * len(rows):
        return None
    if invalid:
        raise MissingColumnError(
            f"No column is named label, and the columns are not one-hot: on line {invalid[0][0]}, "
            f"{names[invalid[0][1]]} is not 0 or 1. Correct it, remove that column, or set --label_column."
        )
    labels = []
    for line, row in rows:
        # Roboflow marks an image with no class in a column of its own.
        classes = [name for column, name in names.items() if _BOOLEANS[row[column].lower()] and column != "unlabeled"]
        if len(classes) > 1:
            raise RoliError(
                f"Line {line} of {path} has several labels ({format_truncated_list(classes)}). Multi-label data is not "
                "supported: keep one class per image, or set --label_column to one of these columns."
            )
        labels.append(classes[0] if classes else "")
    return labels


def _locate_files(manifest: Path, raw_paths: Sequence[str], splits: Sequence[str | None]) -> list[Path]:
    """Resolve the listed paths. If none exists, they are ids that lack the extension or the leading directories."""
    files = [_resolve_path(manifest.parent, raw_path) for raw_path in raw_paths]
    if any(file.is_file() for file in files):
        return files
    index: dict[str, list[Path]] = {}
    for file in iter_visible_files(manifest.parent):
        for name in (file.name, file.stem) if file.suffix.lower() in IMAGE_SUFFIXES else ():
            index.setdefault(name, []).append(file.relative_to(manifest.parent))
    for position, (raw_path, split) in enumerate(zip(raw_paths, splits, strict=True)):
        listed = PurePosixPath(raw_path.replace("\\", "/"))
        matches = (
            [file for file in index.get(listed.name, ()) if file.match(str(listed.with_name("*")))]
            if listed.name
            else []
        )
        if len(matches) > 1:
            # Kaggle numbers `train/` and `test/` separately, and lists the former in `train.csv`.
            expected = split or find_split_in_name(manifest.stem)
            matches = [file for file in matches if find_split_in_name(str(file.parent)) == expected] or matches
        if len(matches) > 1:
            raise RoliError(f"{raw_path} in {manifest} may be {matches[0]} or {matches[1]}. List the full path.")
        if matches:
            files[position] = manifest.parent / matches[0]
    return files


def _read_manifest(
    path: Path, image_column: str | None, label_column: str | None, labelled: bool
) -> list[tuple[int, ImageRecord]]:
    """Return each row's line number and record, whose split is empty if no column gives it."""
    path_names = [normalize_column_name(image_column)] if image_column else [*_PATH_COLUMN_NAMES, *_ID_COLUMN_NAMES]
    raw_rows = read_table(path, path_names)
    if not raw_rows:
        raise RoliError(f"{path} lists no images.")
    normalized = {name: normalize_column_name(name) for name in dict.fromkeys(n for _, row in raw_rows for n in row)}
    rows = [(line, {normalized[name]: cell for name, cell in row.items()}) for line, row in raw_rows]
    spellings = {column: name for name, column in normalized.items() if column}
    columns = list(spellings)
    # imagefolder's `*_file_name` is preferred to an id.
    suffixed = [name for name in columns if is_path_column(name, path_names) and name not in path_names]
    image = find_column("image", columns, sorted([*path_names, *suffixed], key=_ID_COLUMN_NAMES.__contains__))
    label_names = [normalize_column_name(label_column)] if label_column else LABEL_COLUMN_NAMES
    split_column = _find_split_column(path, [name for name in columns if name not in label_names], rows)
    others = {column: name for column, name in spellings.items() if column not in (image, split_column, "id")}
    has_label_column = not set(label_names).isdisjoint(columns)
    labels = None if has_label_column or label_column or not labelled else _decode_one_hot(path, rows, others)
    if labels is None:
        label = find_column("label", columns, label_names) if labelled or has_label_column else None
        labels = [row.get(label, "") if label else "" for _, row in rows]
    label_lines = {label: line for (line, _), label in reversed(list(zip(rows, labels, strict=True)))}
    if broken := [line for label, line in label_lines.items() if len(label.splitlines()) > 1]:
        raise RoliError(f"Line {broken[-1]} of {path} has a line break in its label. Close its quote.")
    classes = _parse_labels(path, label_lines, strict=labelled)
    if labelled:
        check_single_label({label: f"Line {line} of {path}" for label, line in reversed(label_lines.items())})
    if empty := [line for line, row in rows if not row.get(image)]:
        raise RoliError(f"Line {empty[0]} of {path} has no {image}. Fill it in, or remove the row.")
    splits = [
        _parse_split(path, line, split_column, row.get(split_column, "")) if split_column else "" for line, row in rows
    ]
    files = _locate_files(path, [row[image] for _, row in rows], splits)
    records = map(ImageRecord, files, [classes[label] for label in labels], splits)
    return [(line, record) for (line, _), record in zip(rows, records, strict=True)]


def _infer_splits(root: Path, records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Take the missing splits from directories such as `train/` and `test/`."""
    if not (pending := [record for record in records if not record.split]):
        return list(records)
    # The file's name stands for a class directory, so that `TrainData/1.png` is read like `TrainData/cat/1.png`.
    paths = [r.file.relative_to(root).parts if r.file.is_relative_to(root) else r.file.parts for r in pending]
    splits = [split for split, _ in separate_splits(paths)]
    are_classes = all(record.label == record.file.parent.name for record in pending) and len(set(map(len, paths))) == 1
    if len(set(splits) - {None}) < 2 or (are_classes and len(paths[0]) == 2):
        splits = ["train"] * len(pending)
    if None in splits:
        file = pending[splits.index(None)].file
        raise RoliError(f"{root} has split directories, but {file} is in none of them. Add a split column.")
    inferred = [record._replace(split=str(split)) for record, split in zip(pending, splits, strict=True)]
    return [record for record in records if record.split] + inferred


def read_manifests(
    root: Path, manifests: Sequence[Path], image_column: str | None, label_column: str | None, *, labelled: bool
) -> list[ImageRecord]:
    """Parse and validate the manifests of one dataset.

    Args:
        root: The directory below which a path may name a split.
        manifests: The files. Each lists paths relative to its own directory.
        image_column: The column of image paths, or `None` to detect it.
        label_column: The label column, or `None` to detect it.
        labelled: Whether a label column is required. A manifest in a test directory needs none.

    Returns:
        The records, sorted like those of an image directory.
    """
    records: dict[Path, ImageRecord] = {}
    for path in manifests:
        try:
            rows = _read_manifest(path, image_column, label_column, labelled)
        except MissingColumnError as error:
            if find_split_in_name(str(path.parent.relative_to(root))) != "test":
                raise MissingColumnError(f"{path}: {error}") from error
            rows = _read_manifest(path, image_column, label_column, labelled=False)
        known_count = len(records)
        for line, record in rows:
            if records.setdefault(record.file, record) != record:
                raise RoliError(
                    f"Line {line} of {path} lists {record.file} again, with another label or split. Keep one."
                )
        if missing := [file for file in dict.fromkeys(record.file for _, record in rows) if not file.is_file()]:
            names = format_truncated_list(missing)
            raise RoliError(f"{path} lists files that do not exist: {names}. Paths are relative to its directory.")
        if duplicate_count := len(rows) - (len(records) - known_count):
            logger.warning(f"Skipped {duplicate_count} duplicate rows of {path}.")
    spellings: dict[str, set[str]] = {}
    for text in {record.label for record in records.values() if record.label}:
        spellings.setdefault(text.casefold(), set()).add(text)
    if collisions := [" and ".join(sorted(names)) for names in spellings.values() if len(names) > 1]:
        logger.warning(f"Labels that differ in case are separate classes: {format_truncated_list(sorted(collisions))}.")
    return sorted(_infer_splits(root, list(records.values())), key=lambda record: (record.label or "", record.file))
