"""`Run`: the contents of a run directory, as the input of every page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Protocol, runtime_checkable

from hf_roli.attacks.threat_models import Threat
from hf_roli.certificates import Certificate
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.reporting.images import ImageTensors
from hf_roli.results import Results, SampleResult

Points = list[tuple[float, float]]


# `hf_roli.runs.metadata`, a higher layer, implements these protocols.
class Metadata(Protocol):
    """The fields that the metadata of every model has."""

    @property
    def pixels(self) -> PixelSpec: ...
    @property
    def threat(self) -> Threat: ...
    @property
    def method(self) -> str: ...
    @property
    def base_model(self) -> str | None: ...
    @property
    def hub_base(self) -> str | None: ...
    @property
    def training(self) -> Mapping[str, object]: ...


@runtime_checkable
class ClassifierMetadata(Metadata, Protocol):
    """The additional fields of `RunMetadata`."""

    @property
    def labels(self) -> list[str]: ...
    @property
    def dataset(self) -> str | None: ...
    @property
    def prompt_template(self) -> str | None: ...


@runtime_checkable
class BackboneMetadata(Metadata, Protocol):
    """The additional fields of `PretrainingMetadata`."""

    @property
    def tasks(self) -> dict[str, dict[str, float]]: ...
    @property
    def num_samples(self) -> int: ...
    @property
    def is_zero_shot(self) -> bool: ...


@dataclass(frozen=True)
class Run:
    """A training run or an evaluation.

    Attributes:
        metadata: How the model was trained. `None` for an evaluation's directory.
        results: The contents of `results.json`.
        history: The training log of both stages.
        examples: The adversarial examples to show.
        gradients: The input gradients to show.
        is_adapter: Whether the model is a peft adapter.
        samples: The per-image results. Empty for results of format 1, and for a run from the Hub.
        certificate: The certificate in `results.json`.
    """

    metadata: Metadata | None = None
    results: Results | None = None
    history: Sequence[Mapping[str, float]] = ()
    examples: ImageTensors = field(default_factory=dict)
    gradients: ImageTensors = field(default_factory=dict)
    is_adapter: bool = False
    samples: Sequence[SampleResult] = ()
    certificate: Certificate | None = None

    @property
    def is_pretraining(self) -> bool:
        """Whether the model is a backbone that was trained on a pretext task."""
        return isinstance(self.metadata, BackboneMetadata)

    @property
    def labels(self) -> list[str]:
        """The class names, in the order of the logits."""
        stored = self.metadata.labels if isinstance(self.metadata, ClassifierMetadata) else []
        return (self.results.get("labels") if self.results else None) or stored

    @property
    def base_name(self) -> str:
        """The base model's name. Pages are shared, so it is never a local path."""
        assert self.metadata is not None
        unsaved = getattr(self.metadata, "module_class", None) or "random or unsaved weights"
        return self.metadata.hub_base or PureWindowsPath(self.metadata.base_model or unsaved).name

    @property
    def settings(self) -> dict[str, object]:
        """The model and training settings, formatted for display."""
        if (metadata := self.metadata) is None:
            return {}
        size = metadata.pixels.attack_size
        return {
            "base model": self.base_name,
            "method": metadata.method,
            "threat model": "{} at {} x {} px".format(metadata.threat.describe(size), *size),
            "backbone input": "{} x {} px".format(*metadata.pixels.input_size),
            **{
                name: f"{value:.4g}" if isinstance(value, float) else value for name, value in metadata.training.items()
            },
        }

    @property
    def validation_attack(self) -> str:
        """The display name of the attack that validation ran."""
        return str((self.metadata.training.get("validation_attack") if self.metadata else None) or "PGD-10")

    @property
    def test_set_id(self) -> str | None:
        """The digest of the test images, or their class names if the results have no digest."""
        if not self.results:
            return None
        return self.results.get("images_digest") or str([row["label"] for row in self.results["per_class"]])

    @property
    def seconds(self) -> float | None:
        """The training time of both stages. A cached linear probe counts for every run that uses it."""
        times = [entry.get("seconds") or entry.get("train_runtime") for entry in self.history]
        return max(filter(None, times), default=None)

    def get_validation_curve(self, metric: str, *, by_time: bool = False) -> Points:
        """Get a validation metric over both stages.

        Args:
            metric: The logged name, without its `probe_` or `eval_` prefix.
            by_time: Use seconds for x instead of the step, which is 0 at the end of stage 1.

        Returns:
            The `(x, value)` points.
        """
        return self._get_curve(f"probe_{metric}", f"eval_{metric}", by_time)

    def get_training_loss_curve(self) -> Points:
        """Return the `(step, loss)` points of both stages."""
        return self._get_curve("probe_train_loss", "loss", by_time=False)

    def _get_curve(self, probe_key: str, fine_tuning_key: str, by_time: bool) -> Points:
        probe_steps = max((entry.get("probe_step", 0) for entry in self.history), default=0)
        points = []
        for entry in self.history:
            value = entry.get(probe_key if "probe_step" in entry else fine_tuning_key)
            step = entry["probe_step"] - probe_steps if "probe_step" in entry else entry["step"]
            if value is not None and (x := entry.get("seconds") if by_time else step) is not None:
                points.append((x, value))
        return points
