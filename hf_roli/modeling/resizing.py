"""Change a model's input size in place. Adapters may already be attached."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from hf_roli.utils.errors import RoliError
from hf_roli.utils.logging import logger


class InputTooSmallError(RoliError):
    """The input size is below the minimum that the model supports."""


def _check_patch_size(size: int, patch: int) -> None:
    if size < patch:
        raise InputTooSmallError(f"image_size {size} is smaller than the model's {patch} px patches. Increase it.")
    if size % patch:
        logger.warning(f"image_size {size} is not a multiple of the patch size {patch}: {size % patch} px are ignored.")


def _interpolate_positions(positions: Tensor, rows: int, columns: int, side: int) -> Tensor:
    """Resample the patches' embeddings to a square grid. transformers assumes that they already form one."""
    prefix, patches = positions.split([positions.shape[1] - rows * columns, rows * columns], dim=1)
    grid = F.interpolate(patches.mT.unflatten(2, (rows, columns)), (side, side), mode="bicubic")
    return torch.cat([prefix, grid.flatten(2).mT], dim=1)


def resize_vit(model: PreTrainedModel, size: int) -> None:
    """Resize a ViT of transformers by applying its own position embedding interpolation once.

    Args:
        model: The model, which is modified in place.
        size: The new height and width in pixels.
    """
    config = getattr(model.config, "vision_config", model.config)
    if config.image_size == size:
        return
    _check_patch_size(size, config.patch_size)
    embeddings = next(module for module in model.modules() if hasattr(module, "interpolate_pos_encoding"))
    with torch.no_grad():
        if isinstance(config.image_size, int) or len(set(config.image_size)) == 1:
            positions = embeddings.interpolate_pos_encoding(torch.empty(1, 0, config.hidden_size), size, size)
        else:
            rows, columns = (side // config.patch_size for side in config.image_size)
            positions = _interpolate_positions(embeddings.position_embeddings, rows, columns, size // config.patch_size)
    config.image_size = size
    if hasattr(embeddings, "position_ids"):
        embeddings.position_embedding.weight.data = positions[0]
        embeddings.position_ids = torch.arange(positions.shape[1], device=positions.device)[None]
        embeddings.image_size = size
    else:
        embeddings.position_embeddings.data = positions
        embeddings.image_size = (size, size)


def _get_last_feature_map_size(size: int, patch: int, stage_count: int) -> int:
    stride: int = patch * 2 ** (stage_count - 1)
    if size <= stride:
        raise InputTooSmallError(f"image_size {size} leaves one token in Swin's last stage. Use more than {stride}.")
    return math.ceil(size / stride)


def resize_swin(model: PreTrainedModel, size: int) -> None:
    """Resize transformers' Swin, whose single window size must not exceed the last feature map.

    Args:
        model: The model, which is modified in place.
        size: The new height and width in pixels.
    """
    config = model.config
    if config.image_size == size:
        return
    if config.use_absolute_embeddings:
        raise RoliError(f"This Swin has absolute position embeddings and accepts only {config.image_size} px images.")
    old_window = config.window_size
    new_window = min(old_window, _get_last_feature_map_size(size, config.patch_size, len(config.depths)))
    config.image_size, config.window_size = size, new_window
    for module in model.modules():
        if hasattr(module, "shift_size"):
            module.window_size = new_window
        if hasattr(module, "blocks"):
            # A forward pass disables the shift in a stage that fits in one window, so reset every shift.
            for index, block in enumerate(module.blocks):
                block.shift_size = index % 2 * (new_window // 2)
        if "relative_position_bias_table" in module._parameters:
            table = module.relative_position_bias_table
            # The offsets within a smaller window are the center of the table.
            center = slice(old_window - new_window, old_window + new_window - 1)
            table.data = table.data.unflatten(0, (2 * old_window - 1, -1))[center, center].flatten(0, 1).contiguous()
            resized = type(module)(table.shape[1], (new_window, new_window))
            module.window_size, module.window_area = resized.window_size, resized.window_area
            module.relative_position_index = resized.relative_position_index.to(table.device)


def _resize_timm(model: PreTrainedModel, size: int, **options: int) -> None:
    model.timm_model.set_input_size(img_size=(size, size), **options)
    model.config.model_args = {**(model.config.model_args or {}), "img_size": size, **options}
    input_size = [getattr(model.timm_model, "in_chans", 3), size, size]
    model.config.pretrained_cfg = {**getattr(model.config, "pretrained_cfg", {}), "input_size": input_size}


def resize_timm_vit(model: PreTrainedModel, size: int) -> None:
    """Resize timm's ViT or EVA.

    Args:
        model: The model, which is modified in place.
        size: The new height and width in pixels.
    """
    patch_embed = model.timm_model.patch_embed
    if patch_embed.img_size != (size, size):
        _check_patch_size(size, patch_embed.patch_size[0])
        _resize_timm(model, size)


def resize_timm_swin(model: PreTrainedModel, size: int) -> None:
    """Resize timm's Swin.

    Args:
        model: The model, which is modified in place.
        size: The new height and width in pixels.
    """
    swin = model.timm_model
    if swin.patch_embed.img_size != (size, size):
        _check_patch_size(size, swin.patch_embed.patch_size[0])
        _get_last_feature_map_size(size, swin.patch_embed.patch_size[0], len(swin.layers))
        _resize_timm(model, size, window_size=swin.layers[0].blocks[0].window_size[0])
