"""Encoders, which map pixels to the input features of a backbone's classification head."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.families import get_family, get_patch_size, resize_model
from hf_roli.modeling.resizing import InputTooSmallError


class Encoder(nn.Module):
    """Maps whole images to features.

    Args:
        model: A transformers or peft image classification model.
        spec: The preprocessing.
    """

    def __init__(self, model: PreTrainedModel, spec: PixelSpec) -> None:
        super().__init__()
        # Not named "classifier", which `COMMON_HEAD_NAMES` would match.
        self.wrapped = Classifier(model, spec, [])

    def forward(self, images: Tensor) -> Tensor:
        """Encode a batch.

        Args:
            images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.

        Returns:
            fp32 features of shape `(batch, features)`.
        """
        return self.wrapped.forward_features(images)[1]


def split_into_tiles(images: Tensor, count: int) -> Tensor:
    """Split images into a square grid of tiles, in row-major order.

    Args:
        images: Shape `(batch, channels, height, width)`, with sides divisible by `count`.
        count: The number of tiles per side.

    Returns:
        Shape `(batch, count ** 2, channels, height // count, width // count)`.
    """
    tiles: Tensor = images.unflatten(3, (count, -1)).unflatten(2, (count, -1))
    return tiles.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def permute_tiles(images: Tensor, count: int, order: Tensor) -> Tensor:
    """Permute the tiles of each image. Pixels outside the grid are set to 0.5.

    Args:
        images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.
        count: The number of tiles per side.
        order: Shape `(batch, count ** 2)`. Tile `order[n, i]` of image `n` moves to index `i`.

    Returns:
        Images of the same shape.
    """
    height, width = (side - side % count for side in images.shape[-2:])
    tiles = split_into_tiles(images[..., :height, :width], count).take_along_dim(order[..., None, None, None], dim=1)
    result = torch.full_like(images, 0.5)
    result[..., :height, :width] = tiles.unflatten(1, (count, count)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    return result


class TileEncoder(nn.Module):
    """Encodes each tile of a square grid separately.

    Args:
        model: A transformers or peft image classification model.
        spec: The preprocessing of whole images.
        count: The number of tiles per side.
    """

    def __init__(self, model: PreTrainedModel, spec: PixelSpec, count: int) -> None:
        super().__init__()
        model, side = _build_resized_copy(model, spec.input_size[0] // count)
        tile_spec = replace(spec, input_size=(side, side), block_count=1, upsamples_like_processor=False)
        self.count, self.encoder = count, Encoder(model, tile_spec)

    def forward(self, images: Tensor) -> Tensor:
        """Encode a batch.

        Args:
            images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.

        Returns:
            The concatenated features of the tiles, of shape `(batch, count ** 2 * features)`.
        """
        height, width = (side - side % self.count for side in images.shape[-2:])
        tiles = split_into_tiles(images[..., :height, :width], self.count)
        # Batch statistics would leak the first row of tiles, which Selfie masks, into the other rows.
        has_batch_statistics = any(isinstance(m, _BatchNorm) and m.training for m in self.modules())
        parts = tiles.tensor_split([self.count], dim=1) if has_batch_statistics else [tiles]
        return torch.cat([self.encoder(part.flatten(0, 1)).reshape(len(images), -1) for part in parts], dim=1)


def _build_resized_copy(model: PreTrainedModel, side: int) -> tuple[PreTrainedModel, int]:
    """Return a copy for a valid input size of at least `side`, and that size.

    The copy shares every parameter whose shape does not depend on the input size.
    """
    if get_family(model).resize is None:
        return model, side
    resized, patch_size = copy.deepcopy(model), get_patch_size(model)
    side = math.ceil(side / patch_size) * patch_size
    while True:
        try:
            resize_model(resized, side)
            break
        except InputTooSmallError:
            side *= 2
    for name, parameter in model.named_parameters():
        if resized.get_parameter(name).shape == parameter.shape:
            owner, _, attribute = name.rpartition(".")
            resized.get_submodule(owner).register_parameter(attribute, parameter)
    return resized, side
