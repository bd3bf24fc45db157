"""The source of a dataset and the signatures of its images, stored on the `datasets.Dataset` itself."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Self

from datasets import Dataset, DatasetInfo

from hf_roli.data.presets import Preset
from hf_roli.data.signatures import SignatureCache


@dataclass(frozen=True)
class DatasetOrigin:
    """Where `load_images` read a dataset from.

    Attributes:
        hub_id: The id of the Hub dataset, or `None` for a local source.
        preset: The preset that the source named, if any.
        name: The Hub id, the preset's name or the last component of a local path.
        root: The directory that file names are reported relative to.
    """

    hub_id: str | None = None
    preset: Preset | None = None
    name: str | None = field(default=None, compare=False)
    root: str | None = field(default=None, compare=False)

    @cached_property
    def signatures(self) -> SignatureCache:
        """The images of the source that have been decoded. Derived datasets share it, and pickling drops it."""
        return {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self)}


# `datasets` copies the info object into every derived dataset, but drops Arrow schema metadata and removed features.
@dataclass
class _InfoWithOrigin(DatasetInfo):
    origin: DatasetOrigin = DatasetOrigin()


def set_dataset_origin(dataset: Dataset, origin: DatasetOrigin) -> None:
    """Store the origin so that it survives `select`, `map`, `with_transform`, copying and pickling.

    Args:
        dataset: The dataset, which is modified in place.
        origin: Its origin.
    """
    dataset._info = _InfoWithOrigin(**vars(dataset.info) | {"origin": origin})


def get_dataset_origin(dataset: object) -> DatasetOrigin:
    """Get the origin of a dataset.

    Args:
        dataset: A dataset of any type.

    Returns:
        Its origin, which is empty unless the dataset derives from a split of `load_images`.
    """
    info = getattr(dataset, "info", None)
    return info.origin if isinstance(info, _InfoWithOrigin) else DatasetOrigin()
