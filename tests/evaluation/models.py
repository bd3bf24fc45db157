"""Models whose exact robustness is known."""

import itertools
import math

import torch
from torch import nn

SHAPE = (3, 8, 8)


def _compute_max_decrease(slopes, images, norm, eps):
    """Of each margin, whose gradients `slopes` have shape (images, classes, 192)."""
    if norm in ("linf", "l2"):
        return slopes.norm(p=1 if norm == "linf" else 2, dim=2) * eps
    pixels = images.flatten(1)[:, None]
    limits, slopes = torch.where(slopes > 0, pixels, 1 - pixels), slopes.abs()
    if norm == "l1":
        # The dual of the linear program, whose minimum is at one of the slopes.
        prices = slopes[..., None]
        return (prices[..., 0] * eps + ((slopes[:, :, None] - prices).relu() * limits[:, :, None]).sum(3)).amin(dim=2)
    side, gains = math.isqrt(round(eps * 64 * 1000) // 1000), (slopes * limits).unflatten(2, SHAPE)
    corners = itertools.product(range(9 - side), repeat=2)
    return torch.stack([gains[..., y : y + side, x : x + side].sum(dim=(2, 3, 4)) for y, x in corners]).amax(dim=0)


class Linear(nn.Module):
    def __init__(self, classes=5, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(classes, 192, generator=generator) * 0.3)

    def forward(self, images):
        return (images.flatten(1) - 0.5) @ self.weight.T

    def sample(self, count=40, seed=0):
        """Return (image, label) pairs with varying margins, far from the bounds of the pixel range."""
        generator = torch.Generator().manual_seed(seed)
        labels = torch.arange(count) % len(self.weight)
        signal = torch.rand(count, 1, generator=generator) * 0.12
        noise = torch.rand(count, 192, generator=generator) * 0.3 - 0.15
        images = 0.5 + noise + signal * self.weight.detach()[labels].sign()
        return list(zip(images.view(count, *SHAPE), labels.tolist(), strict=True))

    def is_robust(self, rows, norm, eps):
        """Return the exact result."""
        images, labels = torch.stack([row[0] for row in rows]), torch.tensor([row[1] for row in rows])
        logits = self(images)
        margins = logits.gather(1, labels[:, None]) - logits
        max_decrease = _compute_max_decrease((self.weight[labels, None] - self.weight).detach(), images, norm, eps)
        return ((margins > max_decrease) | (torch.arange(len(self.weight)) == labels[:, None])).all(dim=1)


class TransformedModel(nn.Module):
    def __init__(self, model, preprocess=lambda images: images, postprocess=lambda logits: logits):
        super().__init__()
        self.model, self.preprocess, self.postprocess = model, preprocess, postprocess

    def forward(self, images):
        return self.postprocess(self.model(self.preprocess(images)))
