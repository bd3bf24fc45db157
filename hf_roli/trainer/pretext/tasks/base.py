"""A pretext task is a transform, a head and a loss."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from hf_roli.attacks.gradient import Loss
from hf_roli.attacks.task import compute_losses
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import get_device
from hf_roli.modeling.encoders import Encoder
from hf_roli.utils.modes import freeze_model


class PretextBatch(NamedTuple):
    """The transformed `images`, which attacks perturb; their `labels`; and what the head gets besides the features."""

    images: Tensor
    labels: Tensor
    head_input: Tensor | None = None


class PretextTask(nn.Module):
    """The base class of pretext tasks.

    Args:
        encoder: The backbone, whose feature count sizes the head.
        spec: The preprocessing.

    Attributes:
        trains_on_clean: Whether half of the loss is on clean images, as in Chen et al. (2020).
        attack_loss: What an attack maximizes, if not the cross-entropy.
        chance: The accuracy of random guessing.
    """

    name: ClassVar[str]
    trains_on_clean: ClassVar[bool] = True
    attack_loss: Loss | None = None
    chance: float

    def __init__(self, encoder: Encoder, spec: PixelSpec) -> None:
        super().__init__()
        with freeze_model(encoder), torch.no_grad():
            self.feature_count = encoder(torch.zeros(1, *spec.attack_shape, device=get_device(encoder))).shape[1]

    def build_encoder(self, encoder: Encoder, spec: PixelSpec) -> nn.Module:
        """Get the module that maps this task's images to features; by default the backbone's `encoder`."""
        return encoder

    def build_batch(self, images: Tensor, image_ids: Tensor) -> PretextBatch:
        """Transform `images`. `image_ids` number the training and then the validation images."""
        raise NotImplementedError

    def forward(self, features: Tensor, head_input: Tensor | None) -> Tensor:
        """Compute logits, with the classes in dimension 1."""
        logits: Tensor = self.get_submodule("head")(features)
        return logits

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute each image's loss, summed over its predictions."""
        return compute_losses(logits, labels).view(len(labels), -1).sum(dim=1)

    def is_correct(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Get a mask of shape `(batch, predictions per image)`."""
        return (logits.argmax(dim=1) == labels).view(len(labels), -1)
