"""Read files that contain images, through `datasets`: Parquet, Arrow, WebDataset and archives."""

import tarfile
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
from datasets import Dataset, config, load_dataset
from datasets.utils.extract import Extractor
from filelock import FileLock

from hf_roli.data.readers.files import IMAGE_SUFFIXES
from hf_roli.data.splits import find_split_in_name
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import compute_digest
from hf_roli.utils.logging import logger

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_archive(file: Path) -> bool:
    """Return whether `file` is named like a zip or tar archive."""
    return file.name.lower().endswith(_ARCHIVE_SUFFIXES)


def _is_webdataset_shard(file: Path) -> bool:
    """In a shard, an image and its annotations are adjacent, and share a name up to the first dot."""
    if not is_archive(file) or not tarfile.is_tarfile(file):
        return False
    with tarfile.open(file) as archive:
        members = [Path(member.name) for member in islice(archive, 16) if member.isfile()]
    images, annotations = (
        {(path.parent, path.name.partition(".")[0]) for path in members if path.suffix.lower() in suffixes}
        for suffixes in (IMAGE_SUFFIXES, (".cls", ".json", ".txt"))
    )
    return bool(images) and 2 * len(images & annotations) >= len(images)


def find_builder(file: Path) -> str | None:
    """Find the `datasets` builder for a file.

    Args:
        file: Any file.

    Returns:
        `parquet`, `arrow` or `webdataset` if the file's rows contain images, or else `None`.
    """
    if file.suffix.lower() == ".parquet":
        return "parquet" if any("binary" in str(field.type) for field in pq.read_schema(file)) else None
    if file.suffix.lower() == ".arrow":
        return "arrow"
    return "webdataset" if _is_webdataset_shard(file) else None


def read_shards(builder: str, root: Path, files: Sequence[Path]) -> dict[str, Dataset]:
    """Load files whose rows contain images.

    Args:
        builder: The result of `find_builder`.
        root: The directory below which a path may name a split.
        files: The files.

    Returns:
        The splits by name.
    """
    by_split: dict[str | None, list[str]] = {}
    for file in files:
        by_split.setdefault(find_split_in_name(str(file.relative_to(root))), []).append(str(file))
    if None in by_split and len(by_split) > 1:
        unassigned = format_truncated_list(by_split[None])
        raise RoliError(f"Cannot infer the split of {unassigned}. Put train, validation or test in its name.")
    splits = load_dataset(builder, data_files={split or "train": names for split, names in by_split.items()})
    if builder == "webdataset":
        # A label may be a field of each sample's JSON file.
        splits = splits.flatten()
        columns = next(iter(splits.values())).column_names
        fields = {name: name.removeprefix("json.") for name in columns}
        splits = splits.rename_columns({name: field for name, field in fields.items() if field not in columns})
    return dict(splits)


def extract_archives(root: Path, files: Sequence[Path]) -> Path:
    """Extract archives into the cache of `datasets`, unless they are there and unchanged.

    Args:
        root: The directory that contains the archives.
        files: The archives.

    Returns:
        A directory with the contents of one archive, or with a subdirectory for each of several.
    """
    key = compute_digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    output_directory = Path(config.EXTRACTED_DATASETS_PATH).resolve() / f"hf_roli-{key}"
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output_directory}.lock"):
        if not output_directory.exists():
            logger.info(f"Extracting {format_truncated_list([file.name for file in files])} to {output_directory}.")
            with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary:
                staging = Path(temporary, "contents")
                for file in files:
                    if not (archive_format := Extractor.infer_extractor_format(file)):
                        raise RoliError(f"{file} is not a complete zip or tar archive. Download or create it again.")
                    stem = file.relative_to(root).with_name(file.name.partition(".tar")[0]).with_suffix("")
                    Extractor.extract(file, staging / stem if len(files) > 1 else staging, archive_format)
                staging.rename(output_directory)
    return output_directory
