"""Distillation from the model as it was before training: its embeddings, and its predictions on unlabelled images."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import PixelSpec, Size
from hf_roli.data.splits import sample_stratified
from hf_roli.modeling.encoders import Encoder
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.heads import get_head_layers
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.torch_module import expand_single_logit
from hf_roli.trainer.config import TrainingConfig
from hf_roli.trainer.data import TrainingData
from hf_roli.trainer.optim.linear_head import fit_linear_head, get_max_fit_samples
from hf_roli.trainer.pretext.embeddings import compute_embeddings

# The fitted head is strongly regularized, so its probabilities are sharpened.
_FITTED_HEAD_TEMPERATURE = 0.5
# At twice the student's input side, embedding every image costs about half of a training epoch.
_MAX_INPUT_SCALE = 2


@dataclass(frozen=True)
class Teacher:
    """The teacher's outputs for the clean images, computed once, so that no second model runs during training.

    Attributes:
        embeddings: The head's input for each training image and then each unlabelled image, on the device.
        weight: The teacher's head, of shape `(classes, features)`.
        bias: Its bias.
    """

    embeddings: Tensor
    weight: Tensor
    bias: Tensor

    def predict(self, indices: Tensor) -> Tensor:
        """Get the class probabilities of the images at `indices`, with shape `(batch, classes)`."""
        return expand_single_logit(F.linear(self.embeddings[indices], self.weight, self.bias)).softmax(dim=1)

    def get_directions(self, indices: Tensor) -> Tensor:
        """Get the embeddings of the images at `indices` with a norm of 1, so that mixing them weights each by area."""
        return F.normalize(self.embeddings[indices])


def copy_sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Copy the modules of `model` but not its weights' memory, so that resizing one leaves the other as it is."""
    memo: dict[int, object] = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def choose_teacher_size(model: PreTrainedModel, spec: PixelSpec, native_side: int) -> Size:
    """Choose the teacher's input size. A backbone's embeddings are more accurate near the size it was pretrained at.

    Args:
        model: The model before training.
        spec: The student's preprocessing.
        native_side: The input size of the model's processor.

    Returns:
        At least the attacked size and the student's input size. A trained head gets the larger of those two.
    """
    size = max(spec.attack_size, spec.input_size)
    if get_provenance(model).has_trained_head or native_side <= spec.input_size[0]:
        return size
    side = min(native_side, _MAX_INPUT_SCALE * spec.input_size[0])
    return max(size, (side, side))


def build_teacher(model: PreTrainedModel, size: Size, data: TrainingData, config: TrainingConfig) -> Teacher:
    """Embed every image, and take the model's trained head or else fit one.

    Args:
        model: A copy of the model from before it was resized or trained.
        size: The teacher's input size.
        data: The labelled and unlabelled images.
        config: The run's config.

    Returns:
        The teacher.
    """
    has_trained_head = get_provenance(model).has_trained_head
    resize_model(model.float(), size)
    spec = data.spec if size == data.spec.input_size else replace(data.spec, input_size=size, block_count=1)
    encoder = Encoder(model, spec)
    # Untrained prompts would change the output.
    with model.disable_adapter() if isinstance(model, PeftModel) and not has_trained_head else nullcontext():
        embeddings = compute_embeddings(encoder, data.training_sets, data.spec, config)
    if has_trained_head:
        # A distilled DeiT averages two layers.
        layers = get_head_layers(model)
        weight = torch.cat([layer.weight.detach().flatten(1) for layer in layers], dim=1) / len(layers)
        bias = sum((layer.bias.detach() for layer in layers if layer.bias is not None), weight.new_zeros(len(weight)))
        bias = bias / len(layers)
    else:
        class_count = model.config.num_labels
        indices = sample_stratified(data.train.labels, get_max_fit_samples(class_count))
        head = fit_linear_head(embeddings[indices], torch.tensor(data.train.labels)[indices], class_count)
        weight, bias = (values / _FITTED_HEAD_TEMPERATURE for values in head)
    return Teacher(*(tensor.to(config.device, torch.float32) for tensor in (embeddings, weight, bias)))
