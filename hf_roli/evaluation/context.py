"""The models and images that every evaluator reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.evaluation.adversarial_images import AdversarialImageWriter
from hf_roli.evaluation.workers import BatchRunner
from hf_roli.utils.logging import create_progress_bar


class AttackableModel(nn.Module):
    """Lets attacks complete on any model, so that the checks can diagnose it.

    Args:
        model: Maps `[0, 1]` pixels to logits.
        class_count: The number of logits.
        device: The device of `model`.
        on_forward: Called with the batch size before each forward pass.
    """

    def __init__(
        self, model: nn.Module, class_count: int, device: torch.device, on_forward: Callable[[int], None] | None = None
    ) -> None:
        super().__init__()
        self.model, self.class_count, self._on_forward = model, class_count, on_forward
        # torchattacks takes the device from the first parameter, and a model may have none.
        self.zero = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        """Return logits of shape `(batch, classes)` for `images`, which may be empty."""
        if self._on_forward:
            self._on_forward(len(images))
        logits = self.model(images) if len(images) else images.new_zeros(0, self.class_count)
        # A model that detaches the graph gets a zero gradient instead of an autograd error.
        return logits + self.zero * images.flatten(1)[:, :1]


@dataclass(frozen=True)
class EvaluationContext:
    """The read-only input of every evaluator.

    Args:
        reference_model: The fp32 model, which decides whether a sample is misclassified.
        surrogate_model: The faster model that most attacks search on.
        members: The fp32 members, if the model is an ensemble.
        images: The evaluated samples.
        spec: Converts them to pixels at the attacked size.
        runner: Runs per-sample computations in batches.
        disable_tqdm: Hide the progress bars.
        image_writer: Saves the adversarial examples, if they were requested.
        uses_gradients: False if the models must not be differentiated.
    """

    reference_model: AttackableModel
    surrogate_model: AttackableModel
    members: Sequence[AttackableModel]
    images: ImageDataset
    spec: PixelSpec
    runner: BatchRunner
    disable_tqdm: bool
    image_writer: AdversarialImageWriter | None
    uses_gradients: bool = True

    def load_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the pixels `(batch, channels, height, width)` and labels `(batch,)` of the samples at `indices`."""
        pixels = torch.stack(self.images.load_batch(indices, self.spec))
        return pixels, torch.tensor([self.images.labels[index] for index in indices])

    def load_indexed_batch(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `indices` as a tensor, followed by the result of `load_batch`."""
        return torch.tensor(indices), *self.load_batch(indices)

    def open_progress_bar(self, description: str, total: int) -> tqdm:
        """Return a transient progress bar of `total` units, labelled `description`, for use in a `with` statement."""
        layout, disable = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}", self.disable_tqdm or not total
        return create_progress_bar(description, total, disable=disable, leave=False, bar_format=layout)

    def map_samples[T](
        self, description: str, compute: Callable[..., list[T]], seed_key: str, indices: Sequence[int] | None = None
    ) -> tuple[list[T], float]:
        """Compute one value per sample, with a progress bar.

        Args:
            description: The label of the progress bar.
            compute: Maps a batch of images and their labels to JSON-serializable values.
            seed_key: Hashed into the seeds. Changing it changes results.
            indices: The samples. `None` selects all.

        Returns:
            The values, and the seconds spent on them.
        """
        indices = range(len(self.images)) if indices is None else indices
        with self.open_progress_bar(description, len(indices)) as bar:
            return self.runner.map_batches(seed_key, indices, self.load_batch, compute, bar.update)
