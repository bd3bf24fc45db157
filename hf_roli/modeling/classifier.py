"""`Classifier`: a transformers model behind its preprocessing, from `[0, 1]` pixels to logits."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import batched, chain
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from torch import Tensor, nn

from hf_roli.data.decoding import ImageSource
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.data.signatures import check_images_readable
from hf_roli.modeling.heads import find_logit_layers, pool_head_input
from hf_roli.modeling.loading import check_single_label, get_logits
from hf_roli.modeling.provenance import get_provenance, set_provenance
from hf_roli.modeling.zero_shot import find_zero_shot_model, get_prompt_template
from hf_roli.utils.errors import RoliError


class Prediction(TypedDict):
    """The top class of one image and its softmax probability."""

    label: str
    score: float


def get_device(model: nn.Module) -> torch.device:
    """Get the device of a module.

    Args:
        model: Any module.

    Returns:
        The device of its first parameter or buffer, or the default device if it has none.
    """
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


@contextmanager
def capture_head_inputs(model: nn.Module) -> Iterator[list[Tensor]]:
    """Record the inputs of the classification head during the forward passes inside the context.

    Args:
        model: A transformers model, or a module that contains one (peft, `DistributedDataParallel`, `Classifier`).

    Yields:
        A list that receives one `(batch, features)` tensor for each head layer that runs, in execution order. A
        distilled DeiT has two such layers. A tensor may be a view of all tokens: clone it to store it.
    """
    inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in find_logit_layers(model).values():
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args: inputs.append(pool_head_input(args[0])))
            )
        yield inputs


class Classifier(nn.Module):
    """Maps `[0, 1]` pixels to fp32 logits, which is the interface that attack libraries expect.

    Args:
        model: A transformers or peft image classification model.
        spec: The preprocessing.
        labels: The class names, in the order of the logits.
    """

    def __init__(self, model: nn.Module, spec: PixelSpec, labels: Sequence[str]) -> None:
        super().__init__()
        # Training makes a single-label model, whatever the config of its backbone says.
        if hasattr(model, "config") and get_provenance(model).threat is None:
            check_single_label(model)
        self.model = model
        self.spec = spec
        self.labels = list(labels)
        self.training = model.training

    def preprocess(self, images: Tensor) -> Tensor:
        """Resize and normalize a batch, differentiably.

        Args:
            images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.

        Returns:
            The model's `pixel_values`, of shape `(batch, 3, *spec.input_size)`.
        """
        return self.spec.to_model_input(images)

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logits.

        Args:
            images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.

        Returns:
            fp32 logits of shape `(batch, classes)`.
        """
        # accelerate's mixed precision replaces `forward`, which would put the fp32 reference model under autocast.
        forward = vars(self.model).get("_original_forward", self.model)
        return get_logits(forward(pixel_values=self.preprocess(images))).float()

    def forward_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the logits and the head's input in one forward pass.

        Args:
            images: `[0, 1]` pixels of shape `(batch, 3, height, width)`.

        Returns:
            fp32 logits of shape `(batch, classes)` and fp32 features of shape `(batch, features)`. The inputs of
            several head layers are concatenated.
        """
        with capture_head_inputs(self.model) as head_inputs:
            logits = self(images)
        return logits, torch.cat(head_inputs, dim=1).float()

    @torch.no_grad()
    def predict(self, images: ImageSource | Iterable[ImageSource], batch_size: int = 32) -> list[Prediction]:
        """Classify images.

        Args:
            images: A path or a PIL image, or an iterable of images.
            batch_size: The number of images per forward pass.

        Returns:
            The top class of each image, with its probability.
        """
        predictions = []
        for batch in batched([images] if isinstance(images, str | Path | Image.Image) else images, batch_size):
            if files := [image for image in batch if isinstance(image, str | Path)]:
                check_images_readable(files)
            pixels = torch.stack([self.spec.pixels(image) for image in batch]).to(get_device(self))
            scores, class_ids = self(pixels).softmax(dim=1).max(dim=1)
            pairs = zip(class_ids.tolist(), scores.tolist(), strict=True)
            predictions += [Prediction(label=self.labels[class_id], score=score) for class_id, score in pairs]
        return predictions


def needs_classes(model: nn.Module) -> bool:
    """Return whether `model` contains a zero-shot classifier that has no classes yet."""
    return find_zero_shot_model(model) is not None and get_prompt_template(model) is None


def with_zero_shot_classes(model: nn.Module, labels: Sequence[str], prompt_template: str | None) -> Classifier:
    """Give a zero-shot classifier other classes, or other prompts.

    Args:
        model: A `Classifier` around a zero-shot model. It is not modified.
        labels: The class names.
        prompt_template: A sentence with `{}` for the class name, or `None` for the model's own.

    Returns:
        A copy that shares the image tower's weights.
    """
    if not isinstance(model, Classifier) or find_zero_shot_model(model) is None:
        raise RoliError(
            "labels and prompt_template apply to CLIP and SigLIP, and to their runs that were trained with a "
            "prompt_template. This model has its own head, so leave them unset."
        )
    result = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    zero_shot = find_zero_shot_model(result)
    assert zero_shot is not None
    zero_shot.set_classes(labels, prompt_template)
    result.labels = list(labels)
    if (result.labels, get_prompt_template(result)) != (model.labels, get_prompt_template(model)):
        # The results and the certificate in the run directory are of another classifier.
        set_provenance(zero_shot, replace(get_provenance(model), directory=None))
    return result
