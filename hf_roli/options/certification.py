"""The options of certify."""

from dataclasses import dataclass

from hf_roli.options.jobs import EVALUATION, INPUT, SOURCES, DatasetOptions
from hf_roli.options.training import OUTPUT, SPEED, THREAT_MODEL
from hf_roli.utils.fields import optional_field, required_field

DEFAULT_FAILURE_PROBABILITY, DEFAULT_MAX_PASSES = 0.001, 100_000


@dataclass(kw_only=True)
class CertifyOptions(DatasetOptions):
    """Prove a lower bound on L2 robust accuracy, by randomized smoothing."""

    model: list[str] = required_field(
        "Run directory, model directory or Hub id. Several form an ensemble.", group=INPUT, action="extend"
    )
    dataset: str = required_field(SOURCES, group=INPUT)
    prompt_template: str | None = optional_field(
        None, 'Zero-shot text for CLIP and SigLIP. Default: "a photo of a {}."', group=INPUT
    )
    sigma: float | None = optional_field(None, "Noise level. Default: as in training.", group=THREAT_MODEL)
    radius: float | None = optional_field(None, "L2 radius. Default: as in training, or sigma.", group=THREAT_MODEL)
    curve_radii: list[float] | None = optional_field(
        None, "More radii at which every image is decided.", group=THREAT_MODEL, action="extend"
    )
    failure_probability: float = optional_field(
        DEFAULT_FAILURE_PROBABILITY, "Probability that an image's certificate is wrong.", group=EVALUATION
    )
    seed: int = optional_field(42, "Seed of the noise.", group=EVALUATION)
    max_passes: int = optional_field(DEFAULT_MAX_PASSES, "Maximum noisy passes per image.", group=SPEED)
    early_stopping: bool = optional_field(True, "false runs max_passes on every image.", group=SPEED)
    per_device_eval_batch_size: int | None = optional_field(None, "Batch size. Default: by model size.", group=SPEED)
    bf16: bool = optional_field(False, "Certify the bf16 network, which is then the served one.", group=SPEED)
    output_dir: str | None = optional_field(None, "Results directory. Default: a new one under runs/.", group=OUTPUT)
    overwrite_output_dir: bool = optional_field(False, "Replace the results in output_dir.", group=OUTPUT)
    disable_tqdm: bool = optional_field(False, "Hide progress bars.", group=OUTPUT)
