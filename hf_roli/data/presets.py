"""Named datasets from the papers, with the hyperparameters in `presets.yaml`."""

from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import yaml

from hf_roli.utils.errors import RoliError

PRESET_CONFIG = yaml.safe_load((files("hf_roli.data") / "presets.yaml").read_bytes())


@dataclass(frozen=True)
class Preset:
    """A dataset with published splits and hyperparameters.

    Attributes:
        name: The name that `--dataset` accepts.
        hub: The Hub id, or `None` if the dataset is read from an extracted archive.
        epochs: The published number of training epochs.
        per_class: The images per class of each split that the dataset does not define.
        ranli: The base learning rate and weight decay of each method, with a randomly initialized head.
        roli: The same with robust linear initialization.
    """

    name: str
    hub: str | None = None
    epochs: int | None = None
    per_class: dict[str, int] = field(default_factory=dict)
    ranli: dict[str, list[float]] = field(default_factory=dict)
    roli: dict[str, list[float]] = field(default_factory=dict)


PRESETS = {name: Preset(name, **settings) for name, settings in PRESET_CONFIG["datasets"].items()}


def find_preset(source: str | Path) -> tuple[Preset | None, str | Path]:
    """Parse `NAME` or `NAME:DIRECTORY`. An existing path of the same name takes precedence.

    Args:
        source: The user's dataset source.

    Returns:
        The preset or `None`, and the path or Hub id of the images.
    """
    name, _, directory = str(source).partition(":")
    if isinstance(source, Path) or name not in PRESETS or Path(source).exists():
        return None, source
    if not (location := Path(directory).expanduser() if directory else PRESETS[name].hub):
        raise RoliError(f"The preset {name!r} needs the directory of its extracted archive. Pass {name}:DIRECTORY.")
    return PRESETS[name], location
