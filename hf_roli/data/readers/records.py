"""Build splits from labelled image files."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset, Features, Image, Value

FEATURES = Features(image=Image(), label=Value("string"))


class ImageRecord(NamedTuple):
    """An image file with its class name, if any, and its split."""

    file: Path
    label: str | None
    split: str


def build_splits(records: Iterable[ImageRecord]) -> dict[str, Dataset]:
    """Group image files by split.

    Args:
        records: The files.

    Returns:
        The splits by name, with the columns `image` and `label` (a string or `None`).
    """
    rows: dict[str, dict[str, list[str | None]]] = {}
    for file, label, split in records:
        columns = rows.setdefault(split, {"image": [], "label": []})
        columns["image"].append(str(file))
        # macOS stores file names in NFD, other systems in NFC.
        columns["label"].append(label and unicodedata.normalize("NFC", label))
    return {split: Dataset.from_dict(columns, FEATURES) for split, columns in rows.items()}
