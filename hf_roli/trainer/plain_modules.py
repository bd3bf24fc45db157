"""Turn a plain torch module into the model that `prepare_model` and the trainer work on."""

import copy
from collections.abc import Sequence

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from hf_roli.data.dataset import ImageDataset
from hf_roli.modeling.torch_module import (
    ModuleClassifier,
    get_channel_count,
    is_plain_module,
    unwrap_peft_model,
    wrap_module,
)
from hf_roli.utils.errors import RoliError

_DEFAULT_SIDE = 224


def copy_plain_module(
    module: nn.Module,
    labels: Sequence[str] | None,
    prompt_template: str | None,
    image_shape: Sequence[int] | None,
    image_size: int | None,
) -> PreTrainedModel:
    """Wrap a copy of `module`. The other arguments are those of `prepare_model`."""
    if not is_plain_module(module):
        raise RoliError(f"name is a {type(module).__name__}. Pass its Hub id or directory, or give it to the trainer.")
    if labels is None or prompt_template is not None:
        raise RoliError("A plain torch module can only be fine-tuned: pass its labels, and no prompt_template.")
    side = image_size or _DEFAULT_SIDE
    return wrap_module(copy.deepcopy(module), image_shape or (get_channel_count(module), side, side))


def adapt_plain_module(model: nn.Module, images: ImageDataset, image_size: int | None) -> PreTrainedModel | PeftModel:
    """Fit a plain torch module to the trainer, and to the size of the training images.

    Args:
        model: The trainer's `model` argument. Any other model is returned unchanged.
        images: The training images.
        image_size: The side to which images are resized. `None` requires images of one size.

    Returns:
        A transformers or peft model that shares the layers of `model`.
    """
    base = unwrap_peft_model(model)
    if not is_plain_module(model) and not isinstance(base, ModuleClassifier):
        return model
    size = (image_size, image_size) if image_size else images.get_common_size()
    if size is None or images.is_normalized:
        raise RoliError(
            "A plain torch module has no image processor, so it requires [0, 1] images of one size. Resize them in "
            "the dataset's transform, or set image_size."
        )
    if not isinstance(base, ModuleClassifier):
        return wrap_module(model, (get_channel_count(model), *size))
    base.config.image_size = size
    return model
