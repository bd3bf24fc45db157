"""The options of benchmark."""

from dataclasses import dataclass
from pathlib import Path

from hf_roli.options.jobs import INPUT
from hf_roli.options.training import OUTPUT, SPEED, TRAINING
from hf_roli.utils.fields import optional_field, tristate_field


@dataclass(kw_only=True)
class BenchmarkOptions:
    """Check this machine, and time a training step beside transformers, peft and torchattacks."""

    model: str | None = optional_field(
        None,
        "vit_b (GPU default), vit_ti (CPU default), swin_t, dinov2_s, convnext_t, resnet_50, a directory or a Hub id.",
        group=INPUT,
    )
    image_size: str | None = optional_field(
        None, "Backbone input size, or auto for the recipe's. Default: 224 on a GPU, else 64.", group=INPUT
    )
    data_size: int = optional_field(224, "Side of the generated images.", group=INPUT)
    method: str = optional_field("lora", "lora (default), adapter, bias, vpt, linear, partial or full.", group=TRAINING)
    recipe: str = optional_field("auto", "auto (default) or paper.", group=TRAINING)
    batch_size: int | None = optional_field(None, "Images per step. Default: the recipe's.", group=TRAINING)
    attack_steps: int | None = optional_field(None, "PGD iterations. Default: the recipe's.", group=TRAINING)
    variants: list[str] | None = optional_field(
        None, "Baselines: fp32, autocast, compiled, tuned. Default: all on a GPU.", group=SPEED, action="extend"
    )
    torch_compile: bool | None = tristate_field("Compile hf_roli's step. Default: true.", group=SPEED)
    rounds: int = optional_field(5, "Timed rounds, in which the variants alternate.", group=SPEED)
    steps: int | None = optional_field(None, "Steps per round. Default: 20 on a GPU, else 1.", group=SPEED)
    timeout: float = optional_field(450.0, "Seconds after which unfinished work is recorded as failed.", group=SPEED)
    reuse_compile_cache: bool = optional_field(False, "Keep torch's compiler cache: a faster start-up.", group=SPEED)
    skip_checks: bool = optional_field(False, "Only time; do not check training, loading and evaluation.", group=SPEED)
    output: Path | None = optional_field(None, "JSON file. Default: a new one under runs/.", group=OUTPUT)
