"""Input gradients of a few images before and after stage 2. A robust model's are perceptually aligned."""

from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState

from hf_roli.data.splits import sample_balanced
from hf_roli.modeling.classifier import get_device
from hf_roli.reporting import images as image_io
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.data import TrainingData
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.modes import PrecisionWrapper, freeze_model


@torch.enable_grad()
def render_input_gradients(classifier: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Render the input gradient of each image's log-odds, which unlike the loss does not saturate.

    Args:
        classifier: Maps `[0, 1]` pixels to logits.
        images: Shape `(batch, channels, height, width)`.
        labels: Shape `(batch,)`.

    Returns:
        uint8 images in which gray is zero, and black and white are three standard deviations.
    """
    model, gradients = PrecisionWrapper(classifier, bf16=False), []
    with freeze_model(model):
        for pixels, label in zip(images, labels, strict=True):
            image = pixels[None].to(get_device(model)).requires_grad_()
            logits = model(image)[0]
            log_odds = logits[label] - logits[torch.arange(len(logits)) != label].logsumexp(dim=0)
            gradient = torch.autograd.grad(log_odds, image)[0]
            gradients.append(0.5 + gradient / (6 * gradient.std() + 1e-30))
    return image_io.convert_to_uint8(torch.cat(gradients))


class GradientImagesCallback(TrainerCallback):
    """Renders the gradients of `classifier` on a sample of `data`, for the report."""

    def __init__(self, classifier: nn.Module, data: TrainingData, config: TrainingConfig) -> None:
        self._classifier, self._data, self._config = classifier, data, config
        self._tensors: image_io.ImageTensors = {}

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if state.global_step == 0:
            source = self._data.validation or self._data.train
            indices = sample_balanced(source.labels, image_io.SAMPLE_IMAGE_COUNT)
            with fork_seeded_rng(self._config.seed, self._config.device):
                images = image_io.convert_to_uint8(torch.stack(source.load_batch(indices, self._data.spec)))
            self._tensors = {"images": images, "labels": torch.tensor([source.labels[index] for index in indices])}
            self._tensors["before"] = self._render()

    def on_train_end(self, *args: object, **_: object) -> None:
        if self._tensors:
            self._tensors["after"] = self._render()

    def _render(self) -> Tensor:
        return render_input_gradients(self._classifier, self._tensors["images"] / 255, self._tensors["labels"])

    def save(self, directory: Path) -> None:
        """Write the images into `directory`."""
        image_io.write_image_tensors(directory / image_io.GRADIENTS_FILE, self._tensors)

    def restore(self, checkpoint: Path) -> None:
        """Read the images from the `checkpoint` directory."""
        self._tensors = image_io.read_image_tensors(checkpoint / image_io.GRADIENTS_FILE)
