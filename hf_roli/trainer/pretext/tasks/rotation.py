"""Rotation prediction (Gidaris et al., 2018)."""

import torch
from torch import Tensor, nn

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import Encoder
from hf_roli.trainer.pretext.tasks.base import PretextBatch, PretextTask
from hf_roli.utils.errors import RoliError


class Rotation(PretextTask):
    """Predicts by how many quarter turns the image was rotated."""

    name, chance = "rotation", 1 / 4

    def __init__(self, encoder: Encoder, spec: PixelSpec) -> None:
        super().__init__(encoder, spec)
        height, width = spec.attack_size
        if height != width:
            raise RoliError(f"The shape of {width} x {height} px images would reveal their rotation. Crop them square.")
        self.head = nn.Linear(self.feature_count, 4)

    def build_batch(self, images: Tensor, image_ids: Tensor) -> PretextBatch:
        turns = torch.randint(4, (len(images),), device=images.device)
        rotated = torch.stack([images.rot90(turn, (2, 3)) for turn in range(4)])
        return PretextBatch(rotated[turns, torch.arange(len(images), device=images.device)], turns)
