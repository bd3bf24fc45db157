"""Atomic writes, JSON, stable digests and Hub ids."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` atomically if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented UTF-8."""
    with write_file_atomically(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Parse the file at `path`."""
    return json.loads(path.read_bytes())


def compute_digest(*parts: object) -> str:
    """Hash the bytes of the tensors among `parts`, and the `repr` of the others."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            hasher.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:32]


def is_valid_hub_id(name: str | Path) -> bool:
    """Whether `name` has the syntax of a repository id."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)))
