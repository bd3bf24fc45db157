"""The settings that each publisher's checkpoints omit. A wrong mean, std or activation raises no error."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

Statistics = tuple[tuple[float, ...], tuple[float, ...]]

_IMAGENET = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
_VITS = tuple(f"vit_{size}_patch{patch}_224" for size in ("base", "small", "large") for patch in (16, 32))
_SWINS = tuple(f"swin_{size}_patch4_window7_224" for size in ("base", "tiny", "small", "large"))
_CONVNEXTS = tuple(f"convnext_{size}" for size in ("base", "tiny", "small", "large"))
_RESNETS = ("resnet50", "resnet18", "resnet34", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2")
_ARCHITECTURES = _VITS + _SWINS + _CONVNEXTS + _RESNETS


@dataclass(frozen=True)
class CheckpointSource:
    """The conventions of one publisher's checkpoints.

    Attributes:
        architectures: The timm architectures that a file is matched against.
        statistics: The normalization mean and std. `None` if the file or the user must provide them.
        interpolation: The resampling filter for resizing.
        crop_pct: The center crop's fraction of the resized image.
        size: The input size, if it differs from timm's default.
        activations: The activation of each architecture that differs from timm's default.
        ambiguous_activation_prefixes: Name prefixes of architectures whose activation differs between files.
        unused_keys: A regular expression for the keys that the classifier does not use.
        renames: Regular expression substitutions that convert the other keys to timm's.
        by_filename: Sources that replace this one for files whose name starts with a match of the regular expression.
    """

    architectures: tuple[str, ...]
    statistics: Statistics | None = _IMAGENET
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    size: int | None = None
    activations: Mapping[str, str] = field(default_factory=dict)
    ambiguous_activation_prefixes: tuple[str, ...] = ()
    unused_keys: str = r".*\.(relative_position_index|attn_mask)"
    renames: tuple[tuple[str, str], ...] = ()
    by_filename: Mapping[str, "CheckpointSource"] = field(default_factory=dict)


_ARES = CheckpointSource(_ARCHITECTURES, activations={"resnet152": "gelu", "wide_resnet50_2": "gelu"})
_PLAIN_RESNET = CheckpointSource(_RESNETS, interpolation="bilinear")
_CLIP = CheckpointSource(
    ("vit_large_patch14_clip_224", "vit_base_patch16_clip_224", "vit_base_patch32_clip_224"),
    (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD),
    crop_pct=1.0,
    # The ViT-L models start from OpenAI's CLIP. The smaller ones start from it or from LAION's, which has GELU.
    activations={"vit_large_patch14_clip_224": "quick_gelu"},
    ambiguous_activation_prefixes=("vit_",),
    # The text tower, and the projection into its space. The robust features are those of the class token.
    unused_keys=r"(visual\.)?proj|text\..*|(token_embedding|ln_final)\..*|text_projection|logit_(scale|bias)",
    renames=((r"^(?!visual\.)", "visual."),),
)

SOURCES = {
    "ares": replace(
        _ARES,
        by_filename={
            r"(?i).*vit.*_normal": replace(_ARES, statistics=((0.5,) * 3, (0.5,) * 3)),
            # RobustBench's ResNets, which have ReLU.
            r".*ResNet.*_RB": replace(_ARES, activations={}),
        },
    ),
    "madry": replace(_PLAIN_RESNET, statistics=None, unused_keys=r"attacker\..*"),
    "robustbench": CheckpointSource(
        _ARCHITECTURES,
        statistics=None,
        ambiguous_activation_prefixes=("resnet", "wide_resnet"),
        by_filename={
            "Liu2023Comprehensive": _ARES,
            "Salman2020Do": _PLAIN_RESNET,
            "Engstrom2019Robustness": _PLAIN_RESNET,
            "Wong2020Fast": replace(_PLAIN_RESNET, size=288, crop_pct=1.0),
        },
    ),
    "fare": _CLIP,
    "tecoa": _CLIP,
    "torchvision": CheckpointSource(
        _VITS + _RESNETS,
        interpolation="bilinear",
        renames=(
            (r"^class_token", "cls_token"),
            (r"^conv_proj", "patch_embed.proj"),
            (r"^encoder\.pos_embedding", "pos_embed"),
            (r"^encoder\.layers\.encoder_layer_", "blocks."),
            (r"^encoder\.ln", "norm"),
            (r"^heads\.", ""),
            (r"\.ln_", ".norm"),
            (r"self_attention\.in_proj_", "attn.qkv."),
            (r"self_attention\.out_proj", "attn.proj"),
            (r"mlp\.(0|linear_1)", "mlp.fc1"),
            (r"mlp\.(3|linear_2)", "mlp.fc2"),
        ),
    ),
    "microsoft": CheckpointSource(_SWINS),
}
