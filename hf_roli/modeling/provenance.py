"""The record of a model's training, stored as an attribute of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from hf_roli.attacks.threat_models import Threat
from hf_roli.data.preprocessing import PixelSpec

# The image digests of each split, or `None` for images that are not stored files.
Splits = dict[str, list[str] | None]

_ATTRIBUTE = "roli_provenance"


@dataclass(frozen=True)
class TrainingProvenance:
    """How a model was trained.

    Attributes:
        splits: The images that the model has been trained, validated or tested on.
        threat: The threat model of its fine-tuning. `None` for a backbone that awaits fine-tuning.
        spec: The preprocessing of its fine-tuning. `None` for a backbone that awaits fine-tuning.
        directory: The run directory that it was loaded from.
        dataset: The Hub id of the training data.
        has_trained_head: Whether its head was trained on the dataset's classes. Further training then keeps the head,
            its class ids and its preprocessing.
        checkpoint_spec: The preprocessing of the checkpoint that training is about to resume from.
        sigma: The noise level, if it was trained for randomized smoothing.
    """

    splits: Splits = field(default_factory=dict)
    threat: Threat | None = None
    spec: PixelSpec | None = None
    directory: Path | None = None
    dataset: str | None = None
    has_trained_head: bool = False
    checkpoint_spec: PixelSpec | None = None
    sigma: float | None = None

    def merge_splits(self, digests: Mapping[str, list[str] | None]) -> Splits:
        """Append a run's images to the training and validation images of earlier runs.

        Args:
            digests: The run's image digests by split.

        Returns:
            The combined digests, without duplicates.
        """
        return dict(digests) | {
            name: list(dict.fromkeys([*earlier, *(digests.get(name) or ())]))
            for name in ("train", "validation")
            if (earlier := self.splits.get(name))
        }


def set_provenance(model: nn.Module, provenance: TrainingProvenance) -> None:
    """Store the record on the transformers model inside any peft wrapper, where copies and wrappers find it.

    Args:
        model: A transformers or peft model.
        provenance: The record.
    """
    owner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    setattr(owner, _ATTRIBUTE, provenance)


def get_provenance(model: nn.Module) -> TrainingProvenance:
    """Get a model's training record.

    Args:
        model: A transformers model, or a peft model or `Classifier` that wraps one.

    Returns:
        The record, which is empty for a model that this package has not trained.
    """
    records = (vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module))
    return next(records, TrainingProvenance())
