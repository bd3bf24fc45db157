"""Jigsaw puzzles (Noroozi and Favaro, 2016)."""

import numpy as np
import torch
from torch import Tensor, nn

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import Encoder, permute_tiles
from hf_roli.trainer.pretext.tasks.base import PretextBatch, PretextTask
from hf_roli.utils.errors import RoliError

_GRID_SIZE, _PERMUTATION_COUNT = 4, 30


def _select_permutations() -> Tensor:
    """Greedily maximize the minimum Hamming distance within a fixed pool."""
    # The legacy generator gives the same numbers in every release.
    pool = np.random.RandomState(0).rand(2000, _GRID_SIZE**2).argsort(axis=1)
    selected = pool[:1]
    while len(selected) < _PERMUTATION_COUNT:
        selected = np.vstack([selected, pool[(pool[:, None] != selected).sum(axis=2).min(axis=1).argmax()]])
    return torch.from_numpy(selected)


class Jigsaw(PretextTask):
    """Predicts which of 30 permutations was applied to the 4 x 4 tiles."""

    name, chance = "jigsaw", 1 / _PERMUTATION_COUNT
    orders: Tensor

    def __init__(self, encoder: Encoder, spec: PixelSpec) -> None:
        super().__init__(encoder, spec)
        if min(spec.attack_size) < _GRID_SIZE:
            raise RoliError(f"Images under {_GRID_SIZE} px cannot be cut into {_GRID_SIZE} x {_GRID_SIZE} tiles.")
        self.head = nn.Linear(self.feature_count, _PERMUTATION_COUNT)
        self.register_buffer("orders", _select_permutations())

    def build_batch(self, images: Tensor, image_ids: Tensor) -> PretextBatch:
        labels = torch.randint(_PERMUTATION_COUNT, (len(images),), device=images.device)
        return PretextBatch(permute_tiles(images, _GRID_SIZE, self.orders[labels]), labels)
