"""Checks that stop a run which would train incorrectly."""

from collections.abc import Callable, Collection

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.classifier import Classifier, get_device
from hf_roli.modeling.families import get_family
from hf_roli.modeling.heads import get_head_layers
from hf_roli.runs.weights import check_trained_weights_are_saved
from hf_roli.trainer.config import TrainingConfig
from hf_roli.tuners.methods import get_method_name
from hf_roli.utils.errors import RoliError, format_first_line, format_truncated_list
from hf_roli.utils.modes import enable_gradients_for, get_trainable_parameters


def check_trainable(classifier: Classifier, config: TrainingConfig) -> None:
    """Require that every parameter of a PEFT method gets a gradient and is saved; freeze unused ones otherwise."""
    model: PreTrainedModel = classifier.model
    get_head_layers(model)
    check_trained_weights_are_saved(model)
    unused = find_unused_parameters(model, model, classifier, classifier.spec, config)
    if unused and isinstance(model, PeftModel):
        names = format_truncated_list(unused, 2)
        raise RoliError(
            f"method={get_method_name(model)!r} does not fit {get_family(model).name}: no gradient reaches {names}."
        )
    for parameter in unused.values():
        # DistributedDataParallel would wait for the gradient of a mask token, for example.
        parameter.requires_grad_(False)


def find_unused_parameters(
    model: nn.Module,
    backbone: PreTrainedModel,
    forward: Callable[[Tensor], Tensor],
    spec: PixelSpec,
    config: TrainingConfig,
) -> dict[str, nn.Parameter]:
    """Run a forward and backward pass on two images.

    Args:
        model: The module whose parameters are checked.
        backbone: The transformers model inside it.
        forward: Maps `[0, 1]` pixels to the module's output.
        spec: The image sizes.
        config: The run's config.

    Returns:
        The trainable parameters that the output does not depend on, by name.
    """
    family = get_family(backbone).name
    if config.gradient_checkpointing and not backbone.supports_gradient_checkpointing:
        raise RoliError(f"{family} has no gradient checkpointing. Lower --per_device_train_batch_size instead.")
    trainable = get_trainable_parameters(model)
    with enable_gradients_for(model, list(trainable.values())):
        try:
            total = forward(torch.full((2, *spec.attack_shape), 0.5, device=get_device(model))).sum()
        except (AssertionError, RuntimeError, ValueError) as error:
            raise RoliError(f"{family} fails at image_size={spec.input_size[0]}: {format_first_line(error)}") from error
        gradients = torch.autograd.grad(total, list(trainable.values()), allow_unused=True)
    return {name: p for (name, p), gradient in zip(trainable.items(), gradients, strict=True) if gradient is None}


def check_finite(values: Collection[Tensor], model: nn.Module, config: TrainingConfig, step: int) -> None:
    """Raise an error that names the cause if a value is NaN or infinite.

    Args:
        values: Losses, features or weights.
        model: The model that produced them.
        config: The run's config.
        step: The last completed step of stage 2.
    """
    if not values or torch.stack([value.isfinite().all() for value in values]).all():
        return
    invalid = [(name, parameter) for name, parameter in model.named_parameters() if not parameter.isfinite().all()]
    if frozen := [name for name, parameter in invalid if not parameter.requires_grad]:
        cause = f"the model's frozen weight {frozen[0]} contains NaN or infinity. Check its checkpoint"
    elif config.mixed_precision == "fp16" and not invalid:
        cause = "the model overflows in fp16. Pass --fp16 false, or --bf16 true"
    elif step == 0:
        cause = "the model's output is NaN or infinite from the start. Check its checkpoint"
        cause += "" if config.head_init == "ranli" else ", or lower --probe_learning_rate"
    else:
        symptom = f"{invalid[0][0]} has become NaN or infinite" if invalid else "the activations overflow"
        cause = f"{symptom}. Lower --learning_rate from {config.learning_rate:g}, or set --max_grad_norm"
    raise RoliError(f"The loss is not finite after step {step}: {cause}.")
