"""Faster forward methods for the linear layers of the trained model. Their gradients are exact."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from hf_roli.acceleration.folding import get_lora_factors
from hf_roli.acceleration.layers import apply_to_leading_tokens


def _forward_lora(layer: lora.Linear, inputs: Tensor) -> Tensor:
    (name,) = layer.active_adapters
    weight, bias, scaling = layer.base_layer.weight, layer.base_layer.bias, layer.scaling[name]
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    # Merging replaces three products with each factor by one full weight gradient, which is cheaper in a narrow layer.
    # Autocast would round away a small update.
    if weight.numel() < 3 * (down.numel() + up.numel()) and not torch.is_autocast_enabled(inputs.device.type):
        return F.linear(inputs, torch.addmm(weight, up, down, alpha=scaling), bias)
    if torch.compiler.is_compiling():
        return F.linear(inputs, weight, bias) + F.linear(F.linear(inputs, down) * scaling, up)
    # Accumulating in the matmul saves peft's scaling and addition, each a pass over the output.
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_autocast_enabled(inputs.device.type):
        rows = rows.to(torch.get_autocast_dtype(inputs.device.type))
    outputs = F.linear(rows, weight, bias)
    return outputs.addmm_(F.linear(rows, down), up.mT.to(outputs.dtype), alpha=scaling).view(*inputs.shape[:-1], -1)


def _is_plain_lora(module: nn.Module) -> bool:
    if not isinstance(module, lora.Linear) or get_lora_factors(module) is None or len(module.active_adapters) > 1:
        return False
    # `_forward_lora` calls no child, so it would skip their hooks.
    children = [child for child in module.modules() if child is not module]
    return not any(isinstance(each, nn.Dropout) or each._forward_hooks or each._forward_pre_hooks for each in children)


def build_training_forwards(
    model: nn.Module, token_counts: Mapping[nn.Module, int]
) -> dict[nn.Module, Callable[..., object]]:
    """Build replacements for `forward` methods, for passes of which only the output of `model` is used.

    Args:
        model: The trained model.
        token_counts: For a linear layer, the number of leading tokens that the output depends on in evaluation mode.

    Returns:
        The replacement for each module that has one.
    """
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        module: MethodType(_forward_lora, module) for module in modules if _is_plain_lora(module)
    }
    # Batch statistics mix the tokens, and a custom loss may read the hidden states.
    configs = [vars(module).get("config") for module in model.modules()]
    uses_all_tokens = any(isinstance(module, _BatchNorm) for module in modules) or any(
        getattr(config, "output_hidden_states", False) or getattr(config, "output_attentions", False)
        for config in configs
    )
    for module in () if uses_all_tokens else modules:
        if count := token_counts.get(module):
            forwards[module] = partial(apply_to_leading_tokens, forwards.get(module, module.forward), token_count=count)
    return {**forwards}
