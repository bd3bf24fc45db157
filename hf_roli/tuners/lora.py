"""LoRA (Hu et al., 2022). It adds no field to peft's config, so its adapters load without this package."""

from dataclasses import dataclass, field
from typing import Any, Self

from peft import LoraConfig

from hf_roli.modeling.heads import COMMON_HEAD_NAMES
from hf_roli.tuners.targets import QUERY_VALUE_NAMES, build_suffix_pattern

# A config has no access to the model, so its defaults name the layers of ViT, Swin, DINOv2, CLIP, ResNet and ConvNeXt,
# in transformers and timm. `apply_method` finds the layers of any model.
_PAPER_LAYERS = (
    *QUERY_VALUE_NAMES,
    *(r"layers\.\d+\.layer\.\d+\.convolution", r"layer\d\.\d+\.conv\d"),
    *("pwconv[12]", r"stages\.\d+\.blocks\.\d+\.mlp\.fc[12]"),
)
_OTHER_LAYERS = (
    *("k_proj", "key", "o_proj", "out_proj", r"attn\.proj", r"attention\.output\.dense"),
    *(r"mlp\.fc[12]", r"downsample\.reduction"),
)
_NORMS_AND_STEMS = (
    *("layernorm_before", "layernorm_after", "layernorm", "layer_norm1", "layer_norm2", "pre_layrnorm"),
    *("norm1", "norm2", "timm_model.norm", "fc_norm", "normalization", "bn1", "bn2", "bn3"),
    *("patch_embeddings.projection", "patch_embed.proj", "patch_embedding"),
    *("embedder.embedder.convolution", "timm_model.conv1"),
)
# peft reads its LoRA variants from this field's metadata.
_INIT_METADATA = LoraConfig.__dataclass_fields__["init_lora_weights"].metadata


@dataclass
class ZeroLoRAConfig(LoraConfig):
    """LoRA on the query and value projections (in ResNet and ConvNeXt, on the blocks' layers), plus the head.

    A is Gaussian and B is zero, so the output is initially unchanged. If both were zero, both gradients would be zero.
    Every argument of `peft.LoraConfig` is accepted.

    Args:
        r: The rank.
        lora_alpha: The update is scaled by `lora_alpha / r`.
    """

    r: int = 16
    lora_alpha: int = 16
    init_lora_weights: bool | str = field(default="gaussian", metadata=_INIT_METADATA)
    target_modules: str | list[str] | None = build_suffix_pattern(*_PAPER_LAYERS)
    modules_to_save: list[str] | None = field(default_factory=lambda: list(COMMON_HEAD_NAMES))

    @classmethod
    def all_layers(cls, **overrides: object) -> Self:
        """Configure rank-64 LoRA on every linear layer, and train the norms and the patch embedding directly.

        Args:
            **overrides: Arguments of `peft.LoraConfig`. `lora_alpha` defaults to `r`.

        Returns:
            The config.
        """
        rank = overrides.get("r", 64)
        defaults = {
            "r": rank,
            "lora_alpha": rank,
            "target_modules": build_suffix_pattern(*_PAPER_LAYERS, *_OTHER_LAYERS),
        }
        options: dict[str, Any] = {**defaults, "modules_to_save": [*COMMON_HEAD_NAMES, *_NORMS_AND_STEMS], **overrides}
        return cls(**options)
