"""The options of export, push and import-checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from hf_roli.options.jobs import INPUT
from hf_roli.options.training import OUTPUT
from hf_roli.utils.errors import RoliError, check_choice
from hf_roli.utils.fields import optional_field, required_field, tristate_field


@dataclass(kw_only=True)
class ExportOptions:
    """Export a run as a plain transformers model, or as an ONNX model."""

    model: str = required_field("Run directory, or Hub id of a run.", group=INPUT)
    format: str = optional_field("transformers", "transformers (default), or onnx for any method.", group=OUTPUT)
    labels: list[str] | None = optional_field(None, "Class names of a zero-shot model.", group=INPUT, action="extend")
    prompt_template: str | None = optional_field(None, "Text of a class, with {} for its name.", group=INPUT)
    output_dir: Path = required_field("Directory of the exported model.", group=OUTPUT)
    overwrite_output_dir: bool = optional_field(False, "Replace a model in output_dir.", group=OUTPUT)

    def __post_init__(self) -> None:
        check_choice("--format", self.format, ("transformers", "onnx"))
        if self.format != "onnx" and (self.labels or self.prompt_template is not None):
            raise RoliError("--labels and --prompt_template require --format onnx. A transformers export takes any.")


@dataclass(kw_only=True)
class PushOptions:
    """Upload a run, an export or a model directory to the Hugging Face Hub."""

    model: Path = required_field("Directory to upload.", group=INPUT)
    hub_model_id: str = required_field("Hub repository, as owner/name.", group=OUTPUT)
    hub_private_repo: bool | None = tristate_field("false makes a new repository public.", group=OUTPUT)
    overwrite_hub_repo: bool = optional_field(False, "Replace another model in the repository.", group=OUTPUT)
    hub_revision: str | None = optional_field(None, "Branch to upload to. Default: main.", group=OUTPUT)
    hub_token: str | None = optional_field(None, "Hub token. Default: HF_TOKEN or the stored login.", group=OUTPUT)
    include_report: bool = optional_field(False, "Also upload report.html, which embeds dataset images.", group=OUTPUT)


@dataclass(kw_only=True)
class ImportOptions:
    """Convert a published checkpoint file into a model directory."""

    checkpoint: Path = required_field("Checkpoint file, as published.", group=INPUT, positional=True)
    source: str = required_field("ares, madry, robustbench, fare, tecoa, torchvision or microsoft.", group=INPUT)
    architecture: str | None = optional_field(None, "timm name. Default: matched by weight shapes.", group=INPUT)
    activation: str | None = optional_field(None, "relu, gelu, quick_gelu or silu. Default: the source's.", group=INPUT)
    mean: list[float] | None = optional_field(None, "Three channel means of [0, 1] pixels.", group=INPUT, value_count=3)
    std: list[float] | None = optional_field(None, "Three standard deviations.", group=INPUT, value_count=3)
    output_dir: Path = required_field("Directory of the converted model.", group=OUTPUT)
    overwrite_output_dir: bool = optional_field(False, "Replace a model in output_dir.", group=OUTPUT)

    def __post_init__(self) -> None:
        if bool(self.mean) != bool(self.std) or not all(0 < value <= 1 for value in self.std or ()):
            raise RoliError(f"Pass --mean and --std together, for [0, 1] pixels; got {self.mean} and {self.std}.")
        if self.checkpoint.resolve() == (self.output_dir / "model.safetensors").resolve():
            raise RoliError(f"The model would replace the checkpoint {self.checkpoint}. Choose another --output_dir.")
