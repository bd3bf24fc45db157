"""The options of evaluate, predict and report."""

from dataclasses import dataclass
from pathlib import Path

from hf_roli.options.jobs import EVALUATION, INPUT, SOURCES, DatasetOptions
from hf_roli.options.training import OUTPUT, SPEED, THREAT_MODEL
from hf_roli.utils.fields import optional_field, required_field, tristate_field

_PROMPT_TEMPLATE = 'Class text for CLIP or SigLIP. Default: "a photo of a {}."'


@dataclass(kw_only=True)
class EvaluateOptions(DatasetOptions):
    """Measure the robust accuracy of any Hugging Face image classifier."""

    model: list[str] = required_field(
        "Run, model directory, Hub id or ONNX file. Several form an ensemble.", group=INPUT, action="extend"
    )
    dataset: str = required_field(SOURCES, group=INPUT)
    prompt_template: str | None = optional_field(None, _PROMPT_TEMPLATE, group=INPUT)
    eps: list[str] | None = optional_field(None, "One bound per norm. Default: as in training.", group=THREAT_MODEL)
    norm: list[str] | None = optional_field(
        None, "linf, l2, l1, patch, or several. Default: as in training.", group=THREAT_MODEL
    )
    level: str = optional_field("strong", "pgd, strong (default), autoattack or blackbox.", group=EVALUATION)
    max_queries: int | None = optional_field(None, "Queries per image of blackbox. Default: 5000.", group=EVALUATION)
    corruptions: str | None = optional_field(
        None, "Add 19 corruptions, generated or from a CIFAR-10-C directory.", group=EVALUATION, nargs="?", const="true"
    )
    seed: int = optional_field(42, "Seed of the attacks.", group=EVALUATION)
    min_robust_accuracy: float | None = optional_field(None, "Exit with 1 below this fraction.", group=EVALUATION)
    min_clean_accuracy: float | None = optional_field(None, "Exit with 1 below this fraction.", group=EVALUATION)
    baseline: str | None = optional_field(
        None, "Earlier results; exit with 1 if significantly less robust.", group=EVALUATION
    )
    per_device_eval_batch_size: int | None = optional_field(None, "Batch size. Default: by model size.", group=SPEED)
    bf16: bool | None = tristate_field("Run attacks in bf16. Default: on where it is native.", group=SPEED)
    torch_compile: bool | None = tristate_field("Compile the model's blocks. Default: in long runs.", group=SPEED)
    output_dir: str | None = optional_field(None, "Results directory. Default: a new one under runs/.", group=OUTPUT)
    overwrite_output_dir: bool = optional_field(False, "Replace the results in output_dir.", group=OUTPUT)
    save_adversarial: bool = optional_field(False, "Write a PNG of each broken image.", group=OUTPUT)
    disable_tqdm: bool = optional_field(False, "Hide progress bars.", group=OUTPUT)


@dataclass(kw_only=True)
class PredictOptions:
    """Classify images and print one JSON object per image."""

    images: list[Path] = required_field("Image files, or directories to search.", group=INPUT, positional=True)
    model: str = required_field("Run directory, model directory or Hub id.", group=INPUT)
    smoothed: bool | None = tristate_field("Vote under noise. Default: if trained for smoothing.", group=THREAT_MODEL)
    certificate: Path | None = optional_field(None, "Serve what certify wrote to this directory.", group=THREAT_MODEL)
    radius: float | None = optional_field(None, "Vote until this L2 radius is decided.", group=THREAT_MODEL)
    seed: int | None = optional_field(None, "Seed of the noise. Default: unpredictable.", group=THREAT_MODEL)
    labels: list[str] | None = optional_field(None, "Class names for CLIP or SigLIP.", group=INPUT, action="extend")
    prompt_template: str | None = optional_field(None, _PROMPT_TEMPLATE, group=INPUT)


@dataclass(kw_only=True)
class ReportOptions:
    """Compare runs and evaluations in one report: two of them image by image."""

    runs: list[Path] = required_field("Run or evaluation directories.", group=INPUT, positional=True)
    paired: bool | None = tristate_field("Pair two results by image. Default: if they allow it.", group=INPUT)
    output_dir: Path | None = optional_field(None, "Report directory. Default: a new one under runs/.", group=OUTPUT)
