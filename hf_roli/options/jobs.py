"""The options of train, pretrain and sweep. A class's docstring is the command's description in `--help`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TypedDict

from hf_roli.options.training import OUTPUT, SPEED, THREAT_MODEL, TRAINING
from hf_roli.utils.errors import RoliError
from hf_roli.utils.fields import Role, optional_field, required_field

INPUT, EVALUATION = "input", "evaluation"
# The sections of `--help`, in order.
GROUPS = (INPUT, THREAT_MODEL, TRAINING, EVALUATION, SPEED, OUTPUT)

_PROTOCOL = Role.NOT_SEARCHABLE | Role.SHARED_WITH_PRETRAINING
_PEFT_CONFIG = "YAML or JSON file of any peft config, in place of --method."
SOURCES = "Image directory, archive, manifest, Parquet, Hub dataset or preset."


class SourceOptions(TypedDict):
    """The keyword arguments of the data loading functions that select a subset and its columns."""

    config: str | None
    image_column: str | None
    label_column: str | None


@dataclass(kw_only=True)
class DatasetOptions:
    """Options of every command that reads a dataset."""

    dataset_config: str | None = optional_field(None, "Subset of a Hub dataset.", _PROTOCOL, INPUT)
    image_column: str | None = optional_field(None, "Image column.", Role.SHARED_WITH_PRETRAINING, INPUT)
    label_column: str | None = optional_field(None, "Label column, or level_N of a directory tree.", _PROTOCOL, INPUT)
    max_eval_samples: int | None = optional_field(
        None, "Maximum test images, stratified.", Role.NOT_SEARCHABLE, EVALUATION
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.name.endswith("_samples") and (value := getattr(self, option.name)) is not None and value < 1:
                raise RoliError(f"--{option.name} must be more than zero; got {value}.")

    def get_source_options(self) -> SourceOptions:
        """Return the keyword arguments that select the dataset's subset and columns."""
        return {"config": self.dataset_config, "image_column": self.image_column, "label_column": self.label_column}


@dataclass(kw_only=True)
class TrainJobOptions(DatasetOptions):
    """Fine-tune an image classifier adversarially and evaluate it on the test split."""

    model: str = required_field("Hub id, model directory, random:NAME, or an adapter to train further.", group=INPUT)
    dataset: str | None = optional_field(None, f"{SOURCES} Default: scikit-learn's digits.", _PROTOCOL, INPUT)
    unlabelled_dataset: list[str] | None = optional_field(
        None, "More images to train on, labelled by the model before training.", group=INPUT, action="extend"
    )
    max_train_samples: int | None = optional_field(None, "Maximum training images, stratified.", group=INPUT)
    method: str = optional_field("lora", "lora (default), adapter, bias, vpt, linear, partial or full.", group=TRAINING)
    peft_config: str | None = optional_field(None, _PEFT_CONFIG, group=TRAINING)
    head_init: str = optional_field("roli", "roli (default), ranli, stdli or regli.", group=TRAINING)
    prompt_template: str | None = optional_field(
        None, 'Start CLIP or SigLIP from its zero-shot head, e.g. "a photo of a {}."', group=INPUT
    )
    pretext: str | None = optional_field(None, "Pretext task added to the supervised loss: rotation or jigsaw.")
    pretext_weight: float = optional_field(0.5, "Weight of the pretext loss.")
    level: str = optional_field(
        "strong",
        "pgd, strong (default), autoattack or blackbox.",
        Role.WEIGHT_INDEPENDENT | Role.NOT_SEARCHABLE,
        EVALUATION,
    )


@dataclass(kw_only=True)
class PretrainJobOptions(DatasetOptions):
    """Pretrain a robust backbone on unlabelled images."""

    model: str = required_field("Hub id, model directory, or random:NAME for random weights.", group=INPUT)
    dataset: list[str] = required_field(f"{SOURCES} Several are pooled.", _PROTOCOL, INPUT, action="extend")
    max_train_samples: int | None = optional_field(None, "Maximum training images, sampled at random.", group=INPUT)
    method: str = optional_field(
        "full", "full (default), lora (default for CLIP, SigLIP), partial or bias.", group=TRAINING
    )
    peft_config: str | None = optional_field(None, _PEFT_CONFIG, group=TRAINING)


@dataclass(kw_only=True)
class SweepOptions:
    """Search hyperparameters and compare many runs.

    Any other flag is passed to every run and overrides the sweep file.
    """

    config: Path = required_field("Sweep file, in YAML.", group=INPUT)
    output_dir: Path | None = optional_field(None, "Sweep directory; reuse it to resume or add a worker.", group=OUTPUT)
    retry_failed: bool = optional_field(False, "Run the failed trials again.", group=TRAINING)
