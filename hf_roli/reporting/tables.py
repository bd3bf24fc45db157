"""Format rows as CSV or Markdown, with the user's text escaped."""

import csv
import io
from collections.abc import Mapping, Sequence

from hf_roli.reporting.templating import escape_markdown
from hf_roli.results import SampleResult

Row = Mapping[str, object]


def list_columns(rows: Sequence[Row]) -> list[str]:
    """Return the keys of all `rows`, in order of first appearance."""
    return list(dict.fromkeys(name for row in rows for name in row))


def _escape_formula(value: object) -> object:
    """A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def format_csv(rows: Sequence[Row], columns: Sequence[str] = ()) -> str:
    """Return `rows` as CSV with a header: `columns`, or else all keys. A missing key gives an empty cell."""
    columns, text = columns or list_columns(rows), io.StringIO()
    lines: list[Sequence[object]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, line) for line in lines)
    return text.getvalue()


def format_predictions(samples: Sequence[SampleResult]) -> str:
    """Return `samples` as the contents of `predictions.csv`."""
    columns = ("image", "label", "clean_prediction", "adversarial_prediction", "attack", "robust", "adversarial_image")
    return format_csv(samples, (*columns, "queries") if "queries" in samples[0] else columns)


def format_markdown_table(rows: Sequence[Row]) -> str:
    """Return `rows` as a Markdown table. A missing key gives an empty cell."""
    columns = list_columns(rows)
    lines: list[Sequence[object]] = [columns, ["---"] * len(columns)]
    lines += [[row.get(name, "") for name in columns] for row in rows]
    return "".join(f"| {' | '.join(map(escape_markdown, line))} |\n" for line in lines)
