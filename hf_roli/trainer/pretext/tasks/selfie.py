"""Selfie (Trinh et al., 2019)."""

import math

import torch
from torch import Tensor, nn

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import Encoder, TileEncoder, permute_tiles
from hf_roli.trainer.pretext.tasks.base import PretextBatch, PretextTask
from hf_roli.utils.errors import RoliError

_WIDTH, _LAYERS = 128, 2


class Selfie(PretextTask):
    """Matches masked tiles to their positions. They form the first row, and `head_input` has the original indices."""

    name = "selfie"

    def __init__(self, encoder: Encoder, spec: PixelSpec) -> None:
        super().__init__(encoder, spec)
        # The paper has 4 at 32 px and 7 at 224 px.
        self.grid_size = 4 if min(spec.attack_size) < 224 else 7
        if min(spec.attack_size) < self.grid_size:
            raise RoliError(
                f"Images under {self.grid_size} px cannot be cut into {self.grid_size} x {self.grid_size} tiles."
            )
        self.chance = 1 / self.grid_size
        layer = nn.TransformerEncoderLayer(_WIDTH, 4, 2 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.head = nn.ModuleDict(
            {
                "narrow": nn.Sequential(nn.Linear(self.feature_count, _WIDTH), nn.LayerNorm(_WIDTH)),
                "rows": nn.Embedding(self.grid_size, _WIDTH),
                "columns": nn.Embedding(self.grid_size, _WIDTH),
                "start": nn.Embedding(1, _WIDTH),
                "pool": nn.TransformerEncoder(layer, _LAYERS, nn.LayerNorm(_WIDTH), enable_nested_tensor=False),
            }
        )

    def build_encoder(self, encoder: Encoder, spec: PixelSpec) -> nn.Module:
        return TileEncoder(encoder.wrapped.model, spec, self.grid_size)

    def build_batch(self, images: Tensor, image_ids: Tensor) -> PretextBatch:
        order = torch.rand(len(images), self.grid_size**2, device=images.device).argsort(dim=1)
        labels = torch.arange(self.grid_size, device=images.device).repeat(len(images), 1)
        return PretextBatch(permute_tiles(images, self.grid_size, order), labels, order)

    def compute_queries(self, features: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        """Return each masked position's query, which is the visible tiles' summary plus its embedding, and the keys."""
        head, masked_count = self.head, self.grid_size
        tiles = head["narrow"](features.view(*order.shape, -1))
        positions = head["rows"](order // self.grid_size) + head["columns"](order % self.grid_size)
        start = head["start"](torch.zeros_like(order[:, :1]))
        summary = head["pool"](torch.cat([start, tiles[:, masked_count:] + positions[:, masked_count:]], dim=1))[:, :1]
        return summary + positions[:, :masked_count], tiles[:, :masked_count]

    def forward(self, features: Tensor, head_input: Tensor | None) -> Tensor:
        assert head_input is not None
        queries, keys = self.compute_queries(features, head_input)
        # Both are layer-normalized, so an unscaled product would start overconfident.
        return keys @ queries.mT / math.sqrt(_WIDTH)
