"""Training-time augmentation, on whole batches and on the model's device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_roli.data.preprocessing import Size

AUGMENTATIONS = ("none", "crop", "crop_flip", "resized_crop", "photo")
_MIN_CROP_AREA, _MAX_ASPECT_RATIO, _COLOR_JITTER = 0.5, 4 / 3, 0.4


def augment_batch(images: Tensor, size: Size, kind: str) -> Tensor:
    """Crop each image at a random offset.

    Images that already have `size` are first padded by an eighth on each side (4 px for CIFAR), by reflection.

    Args:
        images: uint8 or `[0, 1]` pixels of shape `(batch, 3, height, width)`.
        size: The crop's height and width.
        kind: One of `AUGMENTATIONS`. `"crop_flip"` adds a random horizontal flip. `"resized_crop"` resizes a crop of
            at least half the area, with a random aspect ratio, and pads nothing. `"photo"` then also changes its
            saturation, contrast and brightness.

    Returns:
        `[0, 1]` pixels of shape `(batch, 3, *size)`.
    """
    if kind.startswith("crop"):
        images = _crop_randomly(images, size, flip=kind == "crop_flip")
    images = images if images.is_floating_point() else images / 255
    if kind in ("resized_crop", "photo"):
        images = _resize_random_crops(images, size)
    return _jitter_colors(images) if kind == "photo" else images


def _crop_randomly(images: Tensor, size: Size, *, flip: bool) -> Tensor:
    height, width = size
    if images.shape[-2:] == size:
        images = F.pad(images, (width // 8, width // 8, height // 8, height // 8), mode="reflect")
    batch_size, device = len(images), images.device

    def sample_crop_indices(length: int, available: int) -> Tensor:
        offsets = torch.randint(available - length + 1, (batch_size, 1), device=device)
        return offsets + torch.arange(length, device=device)

    rows, columns = sample_crop_indices(height, images.shape[-2]), sample_crop_indices(width, images.shape[-1])
    if flip:
        columns = torch.where(torch.rand(batch_size, 1, device=device) < 0.5, columns.flip(1), columns)
    return images.take_along_dim(rows[:, None, :, None], dim=2).take_along_dim(columns[:, None, None, :], dim=3)


def _resize_random_crops(images: Tensor, size: Size) -> Tensor:
    """torchvision's `RandomResizedCrop` draws one crop for a whole batch, on the host."""
    area, aspect, x, y = torch.rand(4, len(images), device=images.device)
    area, aspect = _MIN_CROP_AREA + (1 - _MIN_CROP_AREA) * area, _MAX_ASPECT_RATIO ** (2 * aspect - 1)

    def sample_coordinates(fraction: Tensor, offset: Tensor, length: int) -> Tensor:
        fraction = fraction.sqrt().clamp(max=1)[:, None]
        centers = (2 * torch.arange(length, device=images.device) + 1) / length - 1
        return fraction * centers + (1 - fraction) * (2 * offset[:, None] - 1)

    columns, rows = sample_coordinates(area * aspect, x, size[1]), sample_coordinates(area / aspect, y, size[0])
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=-1)
    # Rounding can put an interpolated value just outside the pixel range.
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False).clamp_(0, 1)


def _jitter_colors(images: Tensor) -> Tensor:
    """Each image gets its own factors. The hue is kept, since it often defines a class."""
    noise = 2 * torch.rand(3, len(images), 1, 1, 1, device=images.device) - 1
    saturation, contrast, brightness = 1 + _COLOR_JITTER * noise
    images = torch.lerp(images.mean(dim=1, keepdim=True), images, saturation)
    return torch.lerp(images.mean(dim=(1, 2, 3), keepdim=True), images, contrast).mul_(brightness).clamp_(0, 1)
