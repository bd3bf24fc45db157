"""Readers for the extracted archives of the preset datasets."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from scipy.io import loadmat
from timm.data import ImageNetInfo

from hf_roli.data.presets import PRESET_CONFIG
from hf_roli.data.readers.files import list_image_files
from hf_roli.data.readers.records import ImageRecord
from hf_roli.utils.errors import RoliError


def _find_root(directory: Path, marker_path: str) -> Path:
    """Find the directory that contains `marker_path`: `directory` or one of its children."""
    marker = next(directory.glob(marker_path), None) or next(directory.glob(f"*/{marker_path}"), None)
    if marker is None:
        raise RoliError(f"{directory} has no {marker_path}. Pass the directory of the dataset's extracted archives.")
    return marker.parents[marker_path.count("/")]


def _read_caltech256(directory: Path) -> Iterator[ImageRecord]:
    # The paper keeps the clutter class. The glob skips the archive's non-dataset files.
    for file in sorted(_find_root(directory, "257.clutter").glob("[0-9][0-9][0-9].*/[0-9]*.jpg")):
        yield ImageRecord(file, file.parent.name, "train")


def _read_cub200(directory: Path) -> Iterator[ImageRecord]:
    root = _find_root(directory, "train_test_split.txt")
    names, is_train = (
        dict(line.split(maxsplit=1) for line in (root / table).read_text(encoding="utf-8").splitlines() if line)
        for table in ("images.txt", "train_test_split.txt")
    )
    for image_id, name in names.items():
        split = "train" if int(is_train[image_id]) else "test"
        yield ImageRecord(root / "images" / name, PurePosixPath(name).parent.name, split)


def _read_dogs(directory: Path) -> Iterator[ImageRecord]:
    images, lists = _find_root(directory, "Images") / "Images", _find_root(directory, "train_list.mat")
    for split in ("train", "test"):
        for name in loadmat(lists / f"{split}_list.mat", squeeze_me=True)["file_list"]:
            yield ImageRecord(images / name, PurePosixPath(name).parent.name, split)


def _read_restricted_imagenet(directory: Path) -> Iterator[ImageRecord]:
    synsets = ImageNetInfo().label_names()
    groups = {
        synset: group
        for group, ranges in PRESET_CONFIG["restricted_imagenet"].items()
        for first, last in ranges
        for synset in synsets[first : last + 1]
    }
    root = _find_root(directory, f"train/{min(groups)}")
    for subdirectory, split in (("train", "train"), ("val", "test")):
        for synset, group in groups.items():
            yield from (ImageRecord(file, group, split) for file in list_image_files(root / subdirectory / synset))


ARCHIVE_READERS: dict[str, Callable[[Path], Iterator[ImageRecord]]] = {
    "caltech256": _read_caltech256,
    "cub200": _read_cub200,
    "dogs": _read_dogs,
    "restricted_imagenet": _read_restricted_imagenet,
}
