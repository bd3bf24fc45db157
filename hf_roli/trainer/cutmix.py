"""CutMix (Yun et al., 2019), with a region and a source image per image, on the batch's device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_roli.trainer.data import TrainingBatch

_MAX_REGION_AREA = 0.5


def apply_cutmix(batch: TrainingBatch, probability: float, class_count: int) -> TrainingBatch:
    """Paste a region of another image of the batch into each image, and mix their targets by area.

    torchvision's `CutMix` draws one region for a whole batch, on the host, which a CUDA graph cannot repeat.

    Args:
        batch: An augmented batch.
        probability: The probability that an image receives a region.
        class_count: The number of classes.

    Returns:
        A batch with soft labels. The teacher's embeddings are mixed as the labels are.
    """
    images = batch.images
    area, selection, order, *offsets = torch.rand(5, len(images), 1, device=images.device)
    side, sources = (_MAX_REGION_AREA * area * (selection < probability)).sqrt(), order.flatten().argsort()

    def build_span_mask(offset: Tensor, length: int) -> Tensor:
        positions = (torch.arange(length, device=images.device) + 0.5) / length - offset * (1 - side)
        return torch.logical_and(positions >= 0, positions < side)

    rows, columns = map(build_span_mask, offsets, images.shape[-2:])
    fractions = rows.float().mean(dim=1, keepdim=True) * columns.float().mean(dim=1, keepdim=True)
    targets = F.one_hot(batch.labels, class_count).float() if batch.soft_targets is None else batch.soft_targets
    targets, embeddings = targets.lerp(targets[sources], fractions), batch.teacher_embeddings
    return TrainingBatch(
        torch.where(rows[:, None, :, None] & columns[:, None, None, :], images[sources], images),
        targets.argmax(dim=1),
        None if embeddings is None else embeddings.lerp(embeddings[sources], fractions),
        targets,
        has_soft_labels=True,
    )
