"""The exceptions: what cannot be read from a model's structure. A model without a row here trains too."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel

from hf_roli.modeling import resizing


@dataclass(frozen=True)
class ModelFamily:
    """The properties of one architecture in one library.

    Attributes:
        name: The display name.
        architectures: transformers `model_type` values, or class names of timm models.
        position_bias: The path from an attention module to the method that computes its relative position bias.
        resize: Changes the input size in place. `None` if the model accepts any size, or only its own.
        has_patch_embedding: Whether the first layer embeds disjoint patches, whose size is the option `patch_size`.
        interpolates_on_request: Whether the upstream model needs `interpolate_pos_encoding=True` for other sizes.
        prone_to_catastrophic_overfitting: Whether training on a small dataset overfits to an attack with few steps.
        mlp: A regular expression for the end of each MLP's dotted path. Only set in the argument of
            `Tuner.default_targets`, from a trace of the model.
        attention: The same for each self-attention module.
    """

    name: str
    architectures: tuple[str, ...] = ()
    position_bias: str | None = None
    resize: Callable[[PreTrainedModel, int], None] | None = None
    has_patch_embedding: bool = False
    interpolates_on_request: bool = False
    prone_to_catastrophic_overfitting: bool = False
    mlp: str | None = None
    attention: str | None = None

    @property
    def is_known(self) -> bool:
        """Whether it is a row of `FAMILIES`."""
        return bool(self.architectures)


_VIT = ModelFamily("ViT", resize=resizing.resize_vit, has_patch_embedding=True, interpolates_on_request=True)
FAMILIES = (
    replace(_VIT, architectures=("vit", "deit", "vit_msn")),
    replace(_VIT, name="CLIP", architectures=("clip", "metaclip_2")),
    replace(_VIT, name="SigLIP", architectures=("siglip",)),
    replace(_VIT, name="DINOv2", architectures=("dinov2", "dinov2_with_registers"), interpolates_on_request=False),
    ModelFamily(
        "ViT",
        ("VisionTransformer", "VisionTransformerDistilled"),
        resize=resizing.resize_timm_vit,
        has_patch_embedding=True,
    ),
    ModelFamily("EVA", ("Eva",), resize=resizing.resize_timm_vit, has_patch_embedding=True),
    ModelFamily("Swin", ("swin",), "relative_position_bias.forward", resizing.resize_swin, has_patch_embedding=True),
    ModelFamily("Swin", ("SwinTransformer",), "_get_rel_pos_bias", resizing.resize_timm_swin, has_patch_embedding=True),
    ModelFamily("ResNet", ("resnet", "ResNet"), prone_to_catastrophic_overfitting=True),
    ModelFamily("ConvNeXt", ("convnext", "convnextv2", "ConvNeXt"), has_patch_embedding=True),
)


def get_family(model: PreTrainedModel) -> ModelFamily:
    """Look up a model's family.

    Args:
        model: A transformers or peft image classification model.

    Returns:
        Its row of `FAMILIES`, or defaults that assume nothing about its structure.
    """
    timm_model = getattr(model, "timm_model", None)
    architecture = model.config.model_type if timm_model is None else type(timm_model).__name__
    default = ModelFamily(getattr(model.config, "module_class", architecture))
    return next((family for family in FAMILIES if architecture in family.architectures), default)


def resize_model(model: PreTrainedModel, size: int | tuple[int, int]) -> None:
    """Change a model's input size in place.

    Args:
        model: A transformers or peft image classification model.
        size: The new side in pixels, or (height, width). A size that is not square can only be the model's own.
    """
    height, width = (size, size) if isinstance(size, int) else size
    if height == width and (resizer := get_family(model).resize):
        resizer(model, height)


def get_patch_size(model: nn.Module) -> int:
    """Get a model's patch size.

    Args:
        model: A backbone.

    Returns:
        The stride of its first convolution, or 1 if it has none.
    """
    return next((module.stride[0] for module in model.modules() if isinstance(module, nn.Conv2d)), 1)
