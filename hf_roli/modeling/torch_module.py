"""A plain torch module from `[0, 1]` pixels to logits, behind the interface of a transformers classifier."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.modes import freeze_model

if TYPE_CHECKING:
    from peft import PeftModel

# Channels, height and width.
ImageShape = tuple[int, int, int]

_PROBE_BATCH_SIZE = 3


def expand_single_logit(logits: Tensor) -> Tensor:
    """Give a binary model's logit `z` the form of two classes, `(0, z)`, whose softmax is the sigmoid of `z`.

    Args:
        logits: Shape `(batch,)`, `(batch, 1)` or `(batch, classes)`.

    Returns:
        Shape `(batch, 2)` for a single logit, and otherwise `logits`.
    """
    logits = logits[:, None] if logits.ndim == 1 else logits
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


class _SigmoidRecorder(TorchFunctionMode):
    """Keeps the result of the last sigmoid inside the context."""

    last_result: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) in ("sigmoid", "sigmoid_"):
            self.last_result = result
        return result


def count_logits(module: nn.Module, images: Tensor, name: str, remedy: str = "") -> int:
    """Run a module once, and raise a `RoliError` unless it returns logits.

    Args:
        module: Maps `[0, 1]` pixels to logits.
        images: A batch on the module's device.
        name: The module's name in an error.
        remedy: The end of the error for a module that fails on `images`.

    Returns:
        The number of logits per image.
    """
    with freeze_model(module), torch.no_grad(), _SigmoidRecorder() as recorder:
        try:
            logits = module(images)
        except (AssertionError, RuntimeError, ValueError) as error:
            reason = f"{format_first_line(error).rstrip('.')}. {remedy}".rstrip()
            raise RoliError(f"{name} fails on a batch of shape {tuple(images.shape)}: {reason}") from error
    if not isinstance(logits, Tensor) or logits.ndim not in (1, 2) or len(logits) != len(images):
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise RoliError(
            f"{name} must return a tensor with one logit for each class, or one logit for two classes; got {actual}."
        )
    logit_count = logits[0].numel()
    if recorder.last_result is not None and recorder.last_result.data_ptr() == logits.data_ptr():
        cause = "its prediction is the sign of a logit" if logit_count == 1 else "multi-label models are not supported"
        raise RoliError(f"{name} ends with a sigmoid, but {cause}. Return the logits, for one class per image.")
    return logit_count


class SingleLogitModule(nn.Module):
    """Gives two logits for a `module` that has one, so that attacks and metrics treat it like any classifier."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training, self.labels = module, module.training, getattr(module, "labels", None)

    def forward(self, images: Tensor) -> Tensor:
        """Map `images`, `(batch, channels, height, width)`, to logits of shape `(batch, 2)`."""
        return expand_single_logit(self.module(images).reshape(len(images), 1))


class ModuleConfig(PreTrainedConfig):
    """The config of a `ModuleClassifier`. It has `module_class`, `num_channels`, `image_size` and the class names."""

    model_type = "torch_module"


class ModuleClassifier(PreTrainedModel):
    """Presents a module's own children, parameters and buffers as those of a transformers classifier.

    Their names gain no prefix, so saved weights and adapters load onto the module with safetensors or peft alone.

    Args:
        module: Maps `[0, 1]` pixels to logits. Training this object trains it in place.
        image_shape: The shape of an image that it accepts.
    """

    config_class, main_input_name = ModuleConfig, "pixel_values"
    _module: nn.Module

    def __init__(self, module: nn.Module, image_shape: ImageShape) -> None:
        name = type(module).__name__
        if (parameter := next(module.parameters(), None)) is None:
            raise RoliError(f"model={name} has no parameters to train. Pass another module.")
        images = torch.full((_PROBE_BATCH_SIZE, *image_shape), 0.5, device=parameter.device)
        remedy = "Use the dataset's transform, image_size or prepare_model's image_shape to set another size."
        logit_count = count_logits(module.float(), images, name, remedy)
        sizes = {"num_labels": logit_count, "num_channels": image_shape[0], "image_size": image_shape[1:]}
        super().__init__(ModuleConfig(module_class=name, **sizes))
        self.post_init()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        self.__dict__.update({key: vars(module)[key] for key in shared}, _module=module)

    @property
    def base_model(self) -> nn.Module:
        """The module's child of that name, which the property of `PreTrainedModel` would hide."""
        child: nn.Module = self._modules.get("base_model", self)
        return child

    @property
    def pixel_spec(self) -> PixelSpec:
        """The preprocessing, which neither resizes nor normalizes after the attack."""
        size, channel_count = self.config.image_size, self.config.num_channels
        return PixelSpec(size, size, (0.0,) * channel_count, (1.0,) * channel_count)

    def train(self, mode: bool = True) -> Self:
        """Set the `mode` through the module's own method, which may keep some layers in evaluation mode."""
        self._module.train(mode)
        self.training = mode
        return self

    def forward(self, pixel_values: Tensor) -> ImageClassifierOutput:
        """Compute the logits of `pixel_values`, which are `[0, 1]` pixels."""
        # The module is not among `modules()`, so code that sets the flags directly does not reach it.
        self._module.training = self.training
        return ImageClassifierOutput(logits=self._module(pixel_values).reshape(len(pixel_values), -1))


def unwrap_peft_model(model: nn.Module) -> nn.Module:
    """Return the base model of a peft `model`, with its adapter layers; or any other `model` itself."""
    # Importing peft loads this module through a hook, so a top-level import would be circular.
    from peft import PeftModel

    base: nn.Module = model.get_base_model() if isinstance(model, PeftModel) else model
    return base


def is_plain_module(model: object) -> bool:
    """Return whether `model` is a torch module, or a peft model around one, that is not a transformers model."""
    return isinstance(model, nn.Module) and not isinstance(unwrap_peft_model(model), PreTrainedModel)


def get_channel_count(module: nn.Module) -> int:
    """Return 1 if the first convolution of `module` takes grayscale images, and otherwise 3."""
    layer = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
    return 1 if layer is not None and layer.in_channels == 1 else 3


def wrap_module(module: nn.Module, image_shape: Sequence[int]) -> "PreTrainedModel | PeftModel":
    """Make a plain module trainable. The result shares its layers, and leaves its interface unchanged.

    Args:
        module: Maps `[0, 1]` pixels to logits. It may be a peft model.
        image_shape: The (channels, height, width) of an image that it accepts.

    Returns:
        A `ModuleClassifier`, or a peft model around one.
    """
    if len(image_shape) != 3 or image_shape[0] not in (1, 3) or min(image_shape) < 1:
        raise RoliError(f"image_shape must be (channels, height, width), with 1 or 3 channels; got {image_shape}.")
    channel_count, height, width = image_shape
    wrapped = ModuleClassifier(unwrap_peft_model(module), (channel_count, height, width))
    if unwrap_peft_model(module) is module:
        return wrapped
    outer, tuner = copy.copy(module), copy.copy(module.get_submodule("base_model"))
    tuner._modules, outer._modules = {**tuner._modules, "model": wrapped}, {**outer._modules, "base_model": tuner}
    outer.config = wrapped.config
    return outer
