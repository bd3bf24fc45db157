"""Choose the reader for a local directory or file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from datasets import Dataset, load_from_disk

from hf_roli.data.columns import MissingColumnError
from hf_roli.data.readers.containers import extract_archives, find_builder, is_archive, read_shards
from hf_roli.data.readers.files import iter_visible_files, log_skipped_files, select_image_files
from hf_roli.data.readers.layout import parse_class_level, read_class_directories
from hf_roli.data.readers.manifests import read_manifests
from hf_roli.data.readers.records import ImageRecord, build_splits
from hf_roli.data.readers.tables import MANIFEST_SUFFIXES
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

# Of Hugging Face's imagefolder, and of Roboflow.
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")


def read_path(path: Path, image_column: str | None, label_column: str | None, *, labelled: bool) -> dict[str, Dataset]:
    """Read a local source of any supported form.

    Args:
        path: The directory or file.
        image_column: A manifest's path column, or `None` to detect it.
        label_column: A manifest's label column, the `level_N` of the class directories, or `None` to detect it.
        labelled: Whether every image must be in a class directory, or a manifest must have a label column.

    Returns:
        The splits by name. A source that defines no splits is returned as `train`.
    """
    if not path.is_file():
        return _read_directory(path.resolve(), image_column, label_column, labelled)
    path = path.parent.resolve() / path.name
    if builder := find_builder(path):
        return read_shards(builder, path.parent, [path])
    if is_archive(path):
        return _read_directory(extract_archives(path.parent, [path]), image_column, label_column, labelled)
    if path.suffix.lower() not in (*MANIFEST_SUFFIXES, ".parquet"):
        raise RoliError(
            f"{path} is not a CSV, JSON, Excel, Parquet, Arrow, zip or tar file. Pass one, or an image directory."
        )
    return build_splits(read_manifests(path.parent, [path], image_column, label_column, labelled=labelled))


def _read_directory(
    root: Path, image_column: str | None, label_column: str | None, labelled: bool
) -> dict[str, Dataset]:
    files = list(iter_visible_files(root))
    if saved := _find_saved_dataset(files):
        data = load_from_disk(str(saved))
        return {"train": data} if isinstance(data, Dataset) else dict(data)
    level = parse_class_level(label_column)
    metadata = [] if level else [file for file in files if file.name.lower() in _METADATA_NAMES]
    images, others = select_image_files(files)
    shards = [(builder, file) for file in others if not level and (builder := find_builder(file))]
    # A figure or a logo beside the data files is no dataset.
    has_image_directories = len({file.parent for file in images} - {root}) > 1
    if shards and has_image_directories:
        raise RoliError(
            f"{root} has two readings: the rows of {shards[0][1].relative_to(root)}, or image files such as "
            f"{images[0].relative_to(root)}. Pass that file or its directory, or set --label_column level_1."
        )
    if shards:
        builder = shards[0][0]
        return read_shards(builder, root, [file for other, file in shards if other == builder])
    if not images and (archives := list(filter(is_archive, others))):
        return _read_directory(extract_archives(root, archives), image_column, label_column, labelled)
    log_skipped_files(root, [file for file in others if file not in metadata])
    if not images:
        raise RoliError(f"{root} holds no images in a known format, such as JPEG or PNG, and no data files with any.")
    if metadata:
        return build_splits(_read_metadata(root, metadata, images, image_column, label_column, labelled))
    manifests = [file for file in others if file.parent == root and file.suffix.lower() in MANIFEST_SUFFIXES]
    if labelled and not level and label_column not in (None, "label"):
        raise RoliError(
            f"label_column={label_column!r} needs a manifest, but {root} has no metadata.csv. "
            f"Pass {manifests[0] if manifests else 'the manifest'} as the dataset, or omit --label_column."
        )
    records = read_class_directories(root, images, level, labelled=labelled)
    if labelled and not level:
        for manifest in manifests:
            _check_manifest_agrees(root, manifest, records)
    return build_splits(records)


def _find_saved_dataset(files: Sequence[Path]) -> Path | None:
    """Find the output of `save_to_disk` that holds all the Arrow files."""
    arrow_files = [file for file in files if file.suffix == ".arrow"]
    markers = (file.parent for file in files if file.name in ("dataset_dict.json", "state.json") and arrow_files)
    return next((path for path in markers if all(file.is_relative_to(path) for file in arrow_files)), None)


def _read_metadata(
    root: Path,
    metadata: Sequence[Path],
    images: Sequence[Path],
    image_column: str | None,
    label_column: str | None,
    labelled: bool,
) -> list[ImageRecord]:
    try:
        records = read_manifests(root, metadata, image_column, label_column, labelled=labelled)
    except MissingColumnError as error:
        if not labelled:
            return read_class_directories(root, images, None, labelled=False)
        raise RoliError(f"{error} To use the directories as classes instead, set --label_column level_1.") from error
    listed = {record.file for record in records}
    if unlisted := [file.relative_to(root) for file in images if file not in listed]:
        logger.warning(f"Skipped {len(unlisted)} images that no {metadata[0].name} lists, such as {unlisted[0]}.")
    return records


def _check_manifest_agrees(root: Path, manifest: Path, records: Sequence[ImageRecord]) -> None:
    """Refuse directories that only hold files, such as `batch_0`, whose classes are in a manifest beside them."""
    listed: dict[Path, str | None] = {}
    with suppress(RoliError):
        listed = {record.file: record.label for record in read_manifests(root, [manifest], None, None, labelled=True)}
    pairs = {(record.label, label) for record in records if record.label and (label := listed.get(record.file))}
    directories, labels = sorted({pair[0] for pair in pairs}), sorted({pair[1] for pair in pairs})
    if len(pairs) > min(len(directories), len(labels)):
        raise RoliError(
            f"{root} has two readings: its classes may be {format_truncated_list(labels)} (pass {manifest} as the "
            f"dataset) or {format_truncated_list(directories)} (--label_column level_1)."
        )
