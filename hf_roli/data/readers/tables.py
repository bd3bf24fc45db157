"""Parse a manifest's file format into rows of text cells."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from hf_roli.data.class_names import normalize_numeric_label
from hf_roli.data.columns import LABEL_COLUMN_NAMES, MissingColumnError
from hf_roli.data.readers.files import IMAGE_SUFFIXES
from hf_roli.utils.errors import RoliError, format_truncated_list

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".xlsx", *_JSON_SUFFIXES)
# A Unicode noncharacter, which text does not contain.
_END_OF_FILE = "\uffff"

# A row's first line number (its position in a JSON array or a Parquet file), and its cells by column name.
type Row = tuple[int, dict[str, str]]
type _Cells = tuple[int, Sequence[str]]


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case with underscores, as column names are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_path_column(name: str, path_names: Collection[str]) -> bool:
    """Return whether the normalized `name` is among `path_names`, or is imagefolder's `*_file_name` for `file_name`."""
    return name in path_names or ("file_name" in path_names and name.endswith("_file_name"))


def _format_cell(value: object) -> str:
    text = "" if value is None else str(value).strip()
    return normalize_numeric_label(text) if isinstance(value, float) else text


def _is_header(cells: Sequence[str], path_names: Collection[str]) -> bool:
    return any(is_path_column(normalize_column_name(cell), path_names) for cell in cells)


def _iter_csv_cells(text: str, separator: str) -> Iterator[_Cells]:
    """An unclosed quote takes the following rows into one cell, up to the next quote or the end of the file."""
    stream = io.StringIO(f"{text}\n{_END_OF_FILE}", newline="")
    reader, line = csv.reader(stream, delimiter=separator, skipinitialspace=True), 1
    swallowed_row = re.compile(rf"[\r\n].*({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
    try:
        while (cells := next(reader)) != [_END_OF_FILE]:
            if any(cell.endswith(_END_OF_FILE) or (separator in cell and swallowed_row.search(cell)) for cell in cells):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line} opens a quote that it does not close") from None


def _read_csv_cells(text: str, path_names: Collection[str]) -> Iterable[_Cells]:
    """The separator is the first one that gives a header."""
    for separator in ",;\t|":
        lines = csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True)
        if any(_is_header(cells, path_names) for cells in lines):
            return _iter_csv_cells(text, separator)
    return ()


def _read_xlsx_cells(path: Path, path_names: Collection[str]) -> Iterable[_Cells]:
    from openpyxl import load_workbook

    workbook = load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
    sheets = {sheet.title: [[*map(_format_cell, row)] for row in sheet.values] for sheet in workbook.worksheets}
    names = [name for name, rows in sheets.items() if any(_is_header(row, path_names) for row in rows)]
    if len(names) > 1:
        raise ValueError(f"the sheets {format_truncated_list(names)} all list images. Keep one")
    return enumerate(sheets[names[0]], start=1) if names else ()


def _apply_header(table: Iterable[_Cells], path_names: Collection[str]) -> Iterator[Row]:
    """The header is the first row that contains a path column name."""
    rows = iter(table)
    header = next(([cell.strip() for cell in cells] for _, cells in rows if _is_header(cells, path_names)), None)
    if header is None:
        raise MissingColumnError(
            f"no header names a column {format_truncated_list(path_names, 9)}. Set --image_column."
        )
    names = [normalize_column_name(cell) for cell in header]
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {duplicates[0]}")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header. Quote a cell that contains the separator")
        if [normalize_column_name(cell) for cell in cells] != names:
            yield line, dict.fromkeys(header, "") | dict(zip(header, map(str.strip, cells), strict=False))


def _parse_json(text: str) -> Iterator[tuple[int, object]]:
    if text.lstrip().startswith("["):
        yield from enumerate(json.loads(text, parse_constant=lambda _: None), start=1)
        return
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            yield line_number, json.loads(line.strip() or "{}", parse_constant=lambda _: None)
        except ValueError:
            yield line_number, None


def _format_objects(objects: Iterable[tuple[int, object]]) -> Iterator[Row]:
    for line, row in objects:
        if not isinstance(row, dict) or any(isinstance(row.get(name), list) for name in LABEL_COLUMN_NAMES):
            raise ValueError(f"line {line} is not one object with one label")
        yield line, {name: _format_cell(value) for name, value in row.items()}


def read_table(path: Path, path_names: Collection[str]) -> list[Row]:
    """Read a CSV, TSV, Excel, JSON, JSON Lines or Parquet file.

    Args:
        path: The file.
        path_names: The normalized names that identify the header.

    Returns:
        The rows that are not blank.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            rows = _format_objects(enumerate(pq.read_table(path).to_pylist(), start=1))
        elif suffix == ".xlsx":
            rows = _apply_header(_read_xlsx_cells(path, path_names), path_names)
        elif suffix in _JSON_SUFFIXES:
            rows = _format_objects(_parse_json(path.read_bytes().decode("utf-8-sig")))
        else:
            rows = _apply_header(_read_csv_cells(path.read_bytes().decode("utf-8-sig"), path_names), path_names)
        return [(line, row) for line, row in rows if any(row.values())]
    except UnicodeDecodeError:
        raise RoliError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except MissingColumnError:
        raise
    except (ValueError, csv.Error) as error:
        raise RoliError(f"Cannot read {path}: {error}.") from error
