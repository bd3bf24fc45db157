"""Embedding matching, as in FARE (Schlarmann et al., 2024)."""

import torch
from torch import Tensor

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.encoders import Encoder
from hf_roli.trainer.pretext.tasks.base import PretextBatch, PretextTask

# An embedding counts as correct if it is nearer to its own target than to this many other targets.
_DISTRACTOR_COUNT = 99


class Embedding(PretextTask):
    """Keeps an adversarial example's embedding near the original model's embedding of the clean image."""

    name, chance, trains_on_clean = "embedding", 1 / (_DISTRACTOR_COUNT + 1), False

    def __init__(self, encoder: Encoder, spec: PixelSpec) -> None:
        super().__init__(encoder, spec)
        self.attack_loss = self.compute_losses
        self.targets = torch.empty(0)

    def set_targets(self, targets: Tensor) -> None:
        """Set the original model's embeddings, indexed by image id. They stay on the CPU."""
        self.targets = targets
        self._total_variance = float(targets.var(dim=0).sum().clamp(min=1e-12))
        self._distractors = targets[torch.linspace(0, len(targets) - 1, min(_DISTRACTOR_COUNT, len(targets))).long()]
        self.chance = 1 / (len(self._distractors) + 1)

    def build_batch(self, images: Tensor, image_ids: Tensor) -> PretextBatch:
        return PretextBatch(images, self.targets[image_ids.cpu()].to(images.device))

    def forward(self, features: Tensor, head_input: Tensor | None) -> Tensor:
        return features

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the squared distance, scaled so that the mean embedding scores 1."""
        return (logits - labels).square().sum(dim=1) / self._total_variance

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        distractors = self._distractors.to(labels.device)
        is_nearer = (logits[:, None] - distractors).norm(dim=2) <= (logits - labels).norm(dim=1, keepdim=True)
        is_own_target = (labels[:, None] == distractors).all(dim=2)
        mask: Tensor = ~(is_nearer & ~is_own_target).any(dim=1, keepdim=True)
        return mask
