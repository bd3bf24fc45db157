"""Downsampling behind the attack, in a form that an export can fold into the patch embedding."""

from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.resampling import build_resize_matrix
from hf_roli.modeling.families import get_family


def _find_patch_embedding(model: PreTrainedModel) -> nn.Conv2d | None:
    if not get_family(model).has_patch_embedding:
        return None
    # timm also builds these families with a convolutional stem.
    layer = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem = getattr(getattr(getattr(model, "timm_model", None), "patch_embed", None), "backbone", None)
    return layer if stem is None and layer.kernel_size == layer.stride and layer.padding in ((0, 0), "valid") else None


def set_input_size(model: PreTrainedModel, spec: PixelSpec, side: int) -> PixelSpec:
    """Change the backbone's input size of a spec, and keep its attacked size.

    Args:
        model: A transformers or peft model.
        spec: The preprocessing.
        side: The height and width of the backbone's input.

    Returns:
        A copy that downsamples each patch separately, if the patches' edges are edges of attacked pixels.
    """
    spec, (height, width) = replace(spec, input_size=(side, side), block_count=1), spec.attack_size
    if height == width > side and (layer := _find_patch_embedding(model)):
        patch_count, remainder = divmod(side, layer.stride[0])
        if patch_count and not remainder and height % patch_count == 0:
            return replace(spec, block_count=patch_count)
    return spec


def fold_downsampling(model: PreTrainedModel, spec: PixelSpec) -> PixelSpec:
    """Enlarge the patch embedding in place, so that the model computes the same logits at the attacked size.

    Only the weights and the config change, so the model must be saved and loaded again before it is run.

    Args:
        model: A transformers model with no adapter.
        spec: Its preprocessing.

    Returns:
        The preprocessing of the changed model; `spec` itself if there is nothing to fold.
    """
    if spec.block_count == 1 or (layer := _find_patch_embedding(model)) is None:
        return spec
    side = spec.attack_size[0]
    patch_size = side // spec.block_count
    # The rows sum to 1, so downsampling commutes with the normalization.
    matrix = build_resize_matrix(patch_size, layer.stride[0], layer.weight)
    layer.weight.data = (matrix.T @ layer.weight.data @ matrix).contiguous()
    config = getattr(model.config, "vision_config", model.config)
    if hasattr(model, "timm_model"):
        image_size = {"img_size": side} if get_family(model).resize else {}
        config.model_args = {**(config.model_args or {}), "patch_size": patch_size, **image_size}
    else:
        config.image_size, config.patch_size = side, patch_size
    return replace(spec, input_size=spec.attack_size, block_count=1)
