"""`roli_config.json` and `pretraining.json`: how a model was trained, and what it takes to rebuild it."""

from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import ClassVar, Self

from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.files import read_json, write_json

CONFIG_FILE = "roli_config.json"
PRETRAINING_FILE = "pretraining.json"
# Tolerances of the reference logits, relative to the largest. They allow for another device's arithmetic, and for the
# rounding of a base model that was loaded in 16 bits.
FULL_PRECISION_TOLERANCE, HALF_PRECISION_TOLERANCE = 2e-3, 0.05


def is_local(name: str) -> bool:
    """Return whether the stored model `name` is a local path, which is absolute and may be from another OS."""
    return PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute()


@dataclass(frozen=True)
class _MetadataFile:
    FILE: ClassVar[str]
    VERSION: ClassVar[int]

    def write(self, directory: Path) -> None:
        """Write the file into `directory`."""
        write_json(directory / self.FILE, {"format_version": self.VERSION, **asdict(self)})

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Return the metadata stored in `directory`, in this or an earlier format."""
        path = directory / cls.FILE
        try:
            stored = read_json(path)
            version = stored.pop("format_version")
            if version <= cls.VERSION:
                nested = {
                    "pixels": PixelSpec.from_dict(stored["pixels"]),
                    "threat": ThreatModel.parse(**stored["threat"]),
                }
                return cls(**stored | nested)
        except (KeyError, TypeError, ValueError) as error:
            raise RoliError(f"{path} is corrupt ({format_first_line(error)}). Restore it from a backup.") from error
        raise RoliError(f"{path} has format version {version}, which is newer than this hf_roli. Upgrade hf_roli.")


@dataclass(frozen=True)
class RunMetadata(_MetadataFile):
    """The contents of `roli_config.json`, which `load` needs to rebuild a classifier."""

    FILE = CONFIG_FILE
    VERSION = 3

    labels: list[str]
    pixels: PixelSpec
    threat: Threat
    method: str
    base_model: str | None
    base_revision: str | None
    # The first logits of a fixed image. They detect a model that is rebuilt incorrectly, as on another base model.
    reference_logits: list[float]
    training: dict[str, object]
    # Format 1 lacks these two.
    logit_tolerance: float = HALF_PRECISION_TOLERANCE
    # The Hub id of the training data.
    dataset: str | None = None
    # Of a zero-shot model, whose head is computed from the labels.
    prompt_template: str | None = None
    # Whether the model has one logit, which is positive for the second of its two labels.
    has_single_logit: bool = False
    # The class name of a plain torch module, which only its owner can build.
    module_class: str | None = None

    @property
    def hub_base(self) -> str | None:
        """The base model, unless it is a local directory."""
        return None if self.base_model is None or is_local(self.base_model) else self.base_model


@dataclass(frozen=True)
class PretrainingMetadata(_MetadataFile):
    """The contents of `pretraining.json`. A backbone also loads without it."""

    FILE = PRETRAINING_FILE
    VERSION = 2

    pixels: PixelSpec
    threat: Threat
    method: str
    # A Hub id, or the last part of a path.
    base_model: str
    hub_base: str | None
    training: dict[str, object]
    # On held-out images, for each task: `chance`, `clean_accuracy` and `robust_accuracy`.
    tasks: dict[str, dict[str, float]]
    num_samples: int
    # Whether it was saved with the text tower of CLIP or SigLIP.
    is_zero_shot: bool = False


def read_training_settings(directory: Path) -> dict[str, object]:
    """Return the training settings of the fine-tuning or pretraining run or checkpoint in `directory`."""
    kind = PretrainingMetadata if (directory / PRETRAINING_FILE).exists() else RunMetadata
    return kind.read(directory).training
