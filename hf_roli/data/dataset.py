"""A uniform interface to the dataset types that the trainer and the evaluator accept."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import datasets
import torch
from torch import Tensor
from torchvision.datasets.folder import DatasetFolder, default_loader
from torchvision.transforms.v2.functional import pil_to_tensor

from hf_roli.data.cache import PixelCache
from hf_roli.data.class_names import match_class_ids, match_unnamed_labels
from hf_roli.data.columns import convert_label, find_image_column, find_label_column, read_raw_column
from hf_roli.data.decoding import EncodedImage, ImageSource, get_file_name, get_image_size
from hf_roli.data.duplicates import get_file_digest
from hf_roli.data.origin import get_dataset_origin
from hf_roli.data.preprocessing import PixelSpec, Size
from hf_roli.data.signatures import ImageSignature, scan_images
from hf_roli.data.soft_labels import build_soft_targets, read_soft_label
from hf_roli.data.splits import sample_stratified, subsample_evenly
from hf_roli.data.torch_datasets import (
    Collator,
    collate_rows,
    convert_row,
    find_class_names,
    get_stored_targets,
    unwrap_data_loader,
    unwrap_subsets,
)
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger


def _shorten_path(path: Path, root: str | None) -> str:
    if root and path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    return (Path(path.parent.name, path.name) if path.is_absolute() else path).as_posix()


class ImageDataset:
    """Images with class ids, read lazily from a `datasets.Dataset`, any sequence of rows or a `DataLoader` of one.

    Args:
        dataset: Each row is an (image, label) pair, or a mapping with a label and either an image or the processor's
            normalized `pixel_values`.
        collator: Converts a list of rows to such a mapping of batches. Only `load_training_batch` lets it mix rows.
        labelled: If false, a row may be just an image, and its label is its row index.

    Attributes:
        names: The class names, if the dataset has any.
        source_name: The Hub id, the preset or the last path component that `load_images` was given.
    """

    def __init__(self, dataset: datasets.Dataset, collator: Collator | None = None, *, labelled: bool = True) -> None:
        if isinstance(dataset, torch.utils.data.DataLoader):
            dataset, own_collator = unwrap_data_loader(dataset)
            collator = collator or own_collator
        if isinstance(dataset, Mapping):
            raise RoliError(f"`dataset` is a mapping of splits ({', '.join(dataset)}). Pass one split.")
        if not hasattr(dataset, "__len__") or len(dataset) == 0:
            raise RoliError("`dataset` is empty or streamed. Pass one with a length and at least one image.")
        dataset, self.row_indices = unwrap_subsets(dataset)
        self._origin = origin = get_dataset_origin(dataset)
        self._collator, self.hub_id, self.preset, self.source_name = collator, origin.hub_id, origin.preset, origin.name
        self._dataset = dataset
        self._table = dataset if isinstance(dataset, datasets.Dataset) else None
        features = dataset.features if self._table is not None else {}
        self._image_columns = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
        untransformed = self._table is not None and dataset.format["type"] != "custom" and collator is None
        if untransformed:
            # Disable the decoding of `datasets`, so that every entry point decodes files identically.
            self._dataset = self._dataset.with_format("numpy" if "pixel_values" in features else None)
            for name in self._image_columns:
                self._dataset = self._dataset.cast_column(name, datasets.Image(decode=False))

        first_row = self._get_rows([0, 0])[0]
        columns = {name: features.get(name) for name in first_row}
        self.is_normalized = "pixel_values" in columns
        self._image_column = "pixel_values" if self.is_normalized else find_image_column(columns)
        self._label_column = find_label_column(columns) if labelled else ""
        self._has_soft_labels = read_soft_label(first_row.get(self._label_column)) is not None
        if not labelled:
            self.labels = list(self.row_indices)
        # A transform or a collator may be random, so only untransformed files are cached.
        is_cacheable = untransformed and not self._has_soft_labels
        self._cache = PixelCache() if is_cacheable and self._image_column in self._image_columns else None
        class_columns = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel)]
        # A transform may rename the label column.
        fallback = class_columns[0] if len(class_columns) == 1 else None
        self._stored_label_column = self._label_column if self._label_column in features else fallback
        label_feature = features.get(self._stored_label_column)
        self.names: list[str] | None = getattr(label_feature, "names", None) or find_class_names(dataset)
        self._source_names = self.names

    def __len__(self) -> int:
        return len(self.row_indices)

    def _get_rows(self, indices: Sequence[int]) -> list[Mapping[str, Any]]:
        rows = [self._dataset[self.row_indices[index]] for index in indices]
        return [convert_row(row) for row in (collate_rows(self._collator, rows) if self._collator else rows)]

    def _get_row(self, index: int) -> Mapping[str, Any]:
        # timm's Mixup takes only pairs. An image that is mixed with itself is unchanged.
        return self._get_rows([index] * (2 if self._has_soft_labels and self._collator else 1))[0]

    def get_image(self, index: int) -> ImageSource:
        """Read an image without preprocessing.

        Args:
            index: An index into this view.

        Returns:
            The image as the dataset stores it, or its `pixel_values`.
        """
        image: ImageSource = self._get_row(index)[self._image_column]
        return image

    @cached_property
    def labels(self) -> list[int]:
        """The class id of each image."""
        if self._collator is None and (targets := get_stored_targets(self._dataset)):
            return [targets[row] for row in self.row_indices]
        if self._stored_label_column is None:
            return [self._read_label(index) for index in range(len(self))]
        # Reading a row may decode and transform its image, so read one row for each stored label.
        column = read_raw_column(self._table, self._stored_label_column)
        stored = [str(column[row]) for row in self.row_indices]
        index_by_value = {value: index for index, value in enumerate(stored)}
        label_by_value = {value: self._read_label(index) for value, index in index_by_value.items()}
        return [label_by_value[value] for value in stored]

    def _read_label(self, index: int) -> int:
        return convert_label(self._get_row(index)[self._label_column])

    def select(self, indices: Sequence[int]) -> Self:
        """Select a subset, which shares the pixel cache.

        Args:
            indices: Indices into this view.

        Returns:
            A view of those images, in that order.
        """
        subset = copy.copy(self)
        subset.row_indices = [self.row_indices[index] for index in indices]
        subset.labels = [self.labels[index] for index in indices]
        if signatures := self.__dict__.get("_signatures"):
            subset._signatures = [signatures[index] for index in indices]
        return subset

    def sample(self, count: int | None) -> Self:
        """Draw a stratified sample with a fixed seed.

        Args:
            count: The maximum sample size, or `None` for all images.

        Returns:
            A view of the sampled images.
        """
        return self.select(sample_stratified(self.labels, count))

    def match_classes(self, classes: Sequence[str]) -> Self:
        """Convert the labels to a model's class ids, by name if the dataset has class names.

        Args:
            classes: The model's class names.

        Returns:
            A view with the converted labels.
        """
        matched, used_labels = self.select(range(len(self))), sorted(set(self.labels))
        if self.names is None:
            class_ids = match_unnamed_labels(used_labels, classes)
        elif invalid := [label for label in used_labels if not 0 <= label < len(self.names)]:
            raise RoliError(f"The label {format_truncated_list(invalid)} is not a class id below {len(self.names)}.")
        else:
            class_ids = match_class_ids(self.names, used_labels, classes)
        matched.labels = [class_ids[label] for label in self.labels]
        matched.names = list(classes)
        return matched

    @property
    def is_deterministic(self) -> bool:
        """Whether the images are stored files with no transform or collator."""
        return self._cache is not None

    def _iter_stored_images(self) -> Iterator[ImageSource] | None:
        """Iterate over the images before any transform, or return `None` if they are computed on access."""
        if self._table is not None and len(self._image_columns) == 1:
            column = self._table.with_format("arrow").select_columns(self._image_columns).select(self.row_indices)
            values = (value for batch in column.iter(256) for value in batch.column(0).to_pylist())
            return (value or EncodedImage(path="", bytes=None) for value in values)
        # torchvision's `ImageFolder`.
        if isinstance(self._dataset, DatasetFolder) and self._dataset.loader is default_loader:
            return (self._dataset.samples[row][0] for row in self.row_indices)
        if isinstance(self._dataset, list | tuple) and self._collator is None and not self.is_normalized:
            return map(self.get_image, range(len(self)))
        return None

    @cached_property
    def _signatures(self) -> list[ImageSignature] | None:
        images = self._iter_stored_images()
        return None if images is None else scan_images(images, len(self), self._origin.signatures)

    def check_readable(self) -> None:
        """Decode the stored images, and raise one `RoliError` that lists every unreadable one."""
        _ = self._signatures

    @property
    def identities(self) -> list[str] | None:
        """Each image's entry for `split.json` and `find_copies`, or `None` if the images are computed on access."""
        return None if self._signatures is None else [signature.identity for signature in self._signatures]

    @property
    def digests(self) -> list[str] | None:
        """The first 16 hex digits of the SHA-256 of each file or in-memory image, or `None` like `identities`."""
        identities = self.identities
        return identities and [*map(get_file_digest, identities)]

    @property
    def file_names(self) -> list[str]:
        """Each image's path relative to the source (else its last two components), or `row N` if it has no path."""
        paths = map(get_file_name, self._iter_stored_images() or [""] * len(self))
        rows = zip(paths, self.row_indices, strict=True)
        return [_shorten_path(Path(path), self._origin.root) if path else f"row {row}" for path, row in rows]

    def resolve_pixel_spec(self, photo_spec: PixelSpec) -> PixelSpec:
        """Choose the attack size: the images' size if they all share one that is at most the backbone's input size.

        Args:
            photo_spec: The preprocessing for large images or images of mixed sizes.

        Returns:
            `photo_spec`, or a copy of it with the images' size as `attack_size`.
        """
        if self.is_normalized:
            return self._resolve_normalized_spec(photo_spec)
        probes = subsample_evenly(range(len(self)), 16)
        size, count = Counter(get_image_size(self.get_image(index)) for index in probes).most_common(1)[0]
        if 2 * count < len(probes) or size[0] > photo_spec.input_size[0] or size[1] > photo_spec.input_size[1]:
            return photo_spec
        if not (outliers := [index for index, other in enumerate(self._iter_sizes()) if other != size]):
            return photo_spec.for_small_images(size)
        names, attack_size = self.select(outliers).file_names, photo_spec.attack_size
        logger.warning(
            f"Most images are {size[0]}x{size[1]} px, but not {format_truncated_list(names)}. So all are resized, "
            f"cropped and attacked at {attack_size[0]}x{attack_size[1]} px, which is another threat model. To attack "
            f"at {size[0]}x{size[1]} px, resize or remove those images."
        )
        return photo_spec

    def get_common_size(self) -> Size | None:
        """Compare the sizes of all images.

        Returns:
            Their (height, width), or `None` if they differ.
        """
        size = get_image_size(self.get_image(0))
        return size if all(other == size for other in self._iter_sizes()) else None

    def _iter_sizes(self) -> Iterator[Size]:
        if self.is_deterministic and self._signatures:
            return (signature.size for signature in self._signatures)
        return (get_image_size(self.get_image(index)) for index in range(len(self)))

    def _resolve_normalized_spec(self, photo_spec: PixelSpec) -> PixelSpec:
        values = torch.stack([torch.as_tensor(self.get_image(i)) for i in range(0, len(self), len(self) // 32 + 1)])
        if any(photo_spec.mean) and values.min() >= 0 and values.max() <= 1:
            raise RoliError(
                "The dataset's pixel_values lie in [0, 1], so they appear to be unnormalized and eps would not mean "
                "pixels. Normalize them with the model's processor, or rename the column to `image`."
            )
        size: Size = (values.shape[-2], values.shape[-1])
        return photo_spec if size == photo_spec.attack_size else photo_spec.for_small_images(size)

    def load_pixels(self, index: int, spec: PixelSpec, *, uncropped: bool = False) -> Tensor:
        """Load one image, bypassing the cache.

        Args:
            index: An index into this view.
            spec: The preprocessing.
            uncropped: Whether to keep the margin for a random crop, which makes the result larger.

        Returns:
            `[0, 1]` pixels of shape `(3, *spec.attack_size)`.
        """
        return self._convert_image(self.get_image(index), spec, uncropped)

    def _convert_image(self, image: ImageSource, spec: PixelSpec, uncropped: bool) -> Tensor:
        if not self.is_normalized:
            return spec.pixels(image, uncropped=uncropped)
        pixels = spec.from_model_input(torch.as_tensor(image, dtype=torch.float32).squeeze(0))
        if pixels.shape[-2:] != spec.attack_size:
            size = tuple(pixels.shape[-2:])
            raise RoliError(f"pixel_values has size {size}, but attack_size is {spec.attack_size}. Pass raw images.")
        return pixels

    def load_batch(self, indices: Sequence[int], spec: PixelSpec, *, uncropped: bool = False) -> list[Tensor]:
        """Load several images. Stored files are decoded in parallel threads and cached.

        Args:
            indices: Indices into this view.
            spec: The preprocessing.
            uncropped: Whether to keep the margin for a random crop, which makes the result larger.

        Returns:
            For each index, `[0, 1]` pixels of shape `(3, *spec.attack_size)`.
        """
        if self._cache is None:
            return [self.load_pixels(index, spec, uncropped=uncropped) for index in indices]
        return [pixels / 255 for pixels in self.load_uint8_batch(indices, spec, uncropped=uncropped)]

    def load_training_batch(
        self, indices: Sequence[int], spec: PixelSpec, *, uncropped: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return what `load_batch` does, but collated together, and any soft labels of shape `(batch, classes)`."""
        if self._collator is None and not self._has_soft_labels:
            return self.load_batch(indices, spec, uncropped=uncropped), None
        rows = self._get_rows([*indices, *indices[: len(indices) % 2 * self._has_soft_labels]])[: len(indices)]
        targets = build_soft_targets([row[self._label_column] for row in rows], self._source_names, self.names or ())
        return [self._convert_image(row[self._image_column], spec, uncropped) for row in rows], targets

    def load_uint8_batch(self, indices: Sequence[int], spec: PixelSpec, *, uncropped: bool = False) -> list[Tensor]:
        """Load several images of a dataset that `is_deterministic`, without scaling them.

        Args:
            indices: Indices into this view.
            spec: The preprocessing.
            uncropped: Whether to keep the margin for a random crop, which makes the result larger.

        Returns:
            For each index, uint8 pixels of shape `(3, *spec.attack_size)`.
        """
        assert self._cache is not None
        rows = [self.row_indices[index] for index in indices]
        pixels = {row: hit for row in rows if (hit := self._cache.get((spec, uncropped, row))) is not None}
        if missing := [row for row in dict.fromkeys(rows) if row not in pixels]:
            files = self._dataset[missing][self._image_column]
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                decoded = list(pool.map(partial(spec.resize_and_crop, uncropped=uncropped), files))
            for row, image in zip(missing, decoded, strict=True):
                pixels[row] = pil_to_tensor(image).contiguous()
                self._cache.put((spec, uncropped, row), pixels[row])
        return [pixels[row] for row in rows]


class PixelDataset(torch.utils.data.Dataset[dict[str, Tensor | int]]):
    """A `DataLoader` dataset whose rows have `images` (`[0, 1]` pixels), `labels` and `indices`.

    Args:
        source: The images.
        spec: The preprocessing.
        uncropped: Whether to keep the margin for a random crop.
    """

    def __init__(self, source: ImageDataset, spec: PixelSpec, *, uncropped: bool = False) -> None:
        self.source, self.spec, self.uncropped = source, spec, uncropped

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Tensor | int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Tensor | int]]:
        images = zip(indices, self.source.load_batch(indices, self.spec, uncropped=self.uncropped), strict=True)
        return [{"images": pixels, "labels": self.source.labels[index], "indices": index} for index, pixels in images]
