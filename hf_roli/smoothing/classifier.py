"""`SmoothedClassifier`: the classifier that a certificate holds for. Certification and serving both run its votes."""

import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from torch import Tensor, nn

from hf_roli.acceleration.executor import ModelExecutor
from hf_roli.acceleration.training_layers import build_training_forwards
from hf_roli.data.decoding import ImageSource
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.signatures import check_images_readable
from hf_roli.modeling.classifier import get_device
from hf_roli.modeling.torch_module import expand_single_logit
from hf_roli.smoothing.sequential import Integers, SequentialTest
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError
from hf_roli.utils.modes import freeze_model

_FORWARD_DRAWS = 100
# A server's threads share the random generator, and the layers whose `forward` a vote replaces.
_LOCK = threading.RLock()


class SmoothedPrediction(TypedDict):
    """The class of one image, its fraction of the votes, and the L2 radius in which it is proven not to change.

    `label` and `radius` are `None` where the classifier abstains, because no class has a significant majority.
    """

    label: str | None
    score: float
    radius: float | None


def build_executor(network: nn.Module, *, bf16: bool) -> ModelExecutor:
    """Wrap `network` to run in bf16 or fp32, with its LoRA layers merged where that is cheaper."""
    executor = ModelExecutor(network, get_device(network), torch.bfloat16 if bf16 else torch.float32)
    executor.layer_forwards = build_training_forwards(network, {})
    return executor


class SmoothedClassifier(nn.Module):
    """The majority vote of a network under Gaussian noise (Cohen et al., 2019).

    Args:
        network: Maps `[0, 1]` pixels to logits. The noise is not clamped, so it also receives other values.
        sigma: The standard deviation of the noise.
        bf16: Whether the network runs under bf16 autocast. Otherwise it runs in fp32, without TF32.
        spec: Converts images to pixels for `predict`. Default: that of `network`.
        labels: The class names for `predict`. Default: those of `network`.

    Attributes:
        batch_size: The noisy copies per forward pass.
        seed: Makes every call draw the same noise. `None`, the default, draws noise that an attacker cannot know, which
            the guarantee requires.
    """

    def __init__(
        self,
        network: nn.Module,
        sigma: float,
        *,
        bf16: bool = False,
        spec: PixelSpec | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._test = SequentialTest(sigma)
        self.network, self.sigma, self.bf16, self.training = network, sigma, bf16, network.training
        self.spec: PixelSpec | None = spec or getattr(network, "spec", None)
        self.labels = list(labels or getattr(network, "labels", ()))
        self.batch_size = 64
        self.seed: int | None = None

    @property
    def precision(self) -> str:
        """`"fp32"` or `"bf16"`."""
        return "bf16" if self.bf16 else "fp32"

    @torch.no_grad()
    def count_votes(self, images: Tensor, draw_counts: Sequence[int]) -> Tensor:
        """Classify noisy copies, with noise from torch's global generator.

        Args:
            images: `[0, 1]` pixels of shape `(batch, channels, height, width)`.
            draw_counts: The number of copies of each image.

        Returns:
            The votes, of shape `(batch, classes)`.
        """
        # Not stored, since the network may be moved or changed between calls.
        executor = build_executor(self.network, bf16=self.bf16)
        indices, votes = torch.repeat_interleave(torch.tensor(draw_counts)).to(images.device), torch.empty(0)
        has_nan = images.new_zeros((), dtype=torch.bool)
        with freeze_model(executor):
            for batch in indices.split(self.batch_size):
                copies = images[batch].float()
                logits = executor(copies.add_(torch.randn_like(copies), alpha=self.sigma))
                logits = expand_single_logit(logits.reshape(len(batch), -1))
                has_nan |= logits.isnan().any()
                votes = votes if votes.numel() else indices.new_zeros(len(images), logits.shape[1])
                votes.index_put_((batch, logits.argmax(dim=1)), torch.ones_like(batch), accumulate=True)
        if has_nan:
            raise RoliError(
                f"The model returns NaN under noise of sigma={self.sigma:g}, which is not clamped and so leaves "
                "[0, 1]. Clamp the pixels inside the model, before any power, root or logarithm."
            )
        return votes

    @contextmanager
    def _fork_rng(self) -> Iterator[None]:
        with _LOCK, fork_seeded_rng(secrets.randbits(63) if self.seed is None else self.seed, get_device(self)):
            yield

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logarithm of each class's fraction of 100 votes. It has no gradient, and never abstains.

        Args:
            images: `[0, 1]` pixels of shape `(batch, channels, height, width)`.

        Returns:
            Shape `(batch, classes)`.
        """
        with self._fork_rng():
            return (self.count_votes(images, [_FORWARD_DRAWS] * len(images)) / _FORWARD_DRAWS).log()

    def predict(
        self, images: ImageSource | Iterable[ImageSource], batch_size: int = 32, *, radius: float = 0.0
    ) -> list[SmoothedPrediction]:
        """Classify images, or abstain. A class or radius is wrong with probability at most 0.001.

        Args:
            images: A path or a PIL image, or an iterable of images.
            batch_size: The number of images that are sampled together.
            radius: Sample each image until it is certified at this L2 radius, or cannot be.

        Returns:
            The prediction for each image.
        """
        self._test.check_radius("radius", radius)
        if self.spec is None or not self.labels:
            raise RoliError("predict requires spec and labels, which this network lacks. Pass both to the constructor.")
        predictions = []
        with self._fork_rng():
            for batch in batched([images] if isinstance(images, str | Path | Image.Image) else images, batch_size):
                if files := [image for image in batch if isinstance(image, str | Path)]:
                    check_images_readable(files)
                pixels = torch.stack([self.spec.pixels(image) for image in batch]).to(get_device(self))
                bounds = self._test.run(partial(self._count_pass_range, pixels), len(batch), [radius])
                predictions += [
                    SmoothedPrediction(
                        label=each.get_label(self.labels), score=each.votes / each.passes, radius=each.radius
                    )
                    for each in bounds
                ]
        return predictions

    def _count_pass_range(self, pixels: Tensor, indices: Integers, passes: range) -> Integers:
        return self.count_votes(pixels[indices.tolist()], [len(passes)] * len(indices)).cpu().numpy()
