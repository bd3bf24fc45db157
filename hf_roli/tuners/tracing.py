"""Record which modules a model's logits depend on, from one forward pass."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_roli.modeling.families import get_family
from hf_roli.modeling.heads import list_head_names
from hf_roli.modeling.loading import get_logits, read_pixel_spec
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError, format_first_line


class ModuleCall(NamedTuple):
    """A module and the arguments of its first call."""

    module: nn.Module
    args: tuple[object, ...]
    kwargs: dict[str, object]


@dataclass(frozen=True)
class ModelTrace:
    """One forward pass of a model.

    Attributes:
        model: The traced copy, which has no adapters and shares the storage of the weights.
        calls: The modules outside the head that were called, by dotted path, in the order of their first call. A
            layer whose weight is read without a call is absent, since that would bypass its adapter.
        used_parameters: The names of the parameters that the logits depend on.
        inspected_layers: The convolutions whose geometry the model reads, as MobileNet does to pad their input.
    """

    model: PreTrainedModel
    calls: dict[str, ModuleCall]
    used_parameters: set[str]
    inspected_layers: set[nn.Module]

    def find_owners(self, parameter_name: str) -> dict[str, nn.Module]:
        """Find the called modules whose own `weight` or `bias` the logits depend on.

        Args:
            parameter_name: `"weight"` or `"bias"`.

        Returns:
            The modules by dotted path, in the order of their first call.
        """
        used = self.used_parameters
        return {path: call.module for path, call in self.calls.items() if f"{path}.{parameter_name}" in used}


class _AttributeRecorder(nn.Module):
    """Wraps a layer as peft would, and records reads of the attributes that peft's wrappers lack."""

    def __init__(self, layer: nn.Module, inspected_layers: set[nn.Module]) -> None:
        super().__init__()
        vars(self).update(forward=layer, _record=partial(inspected_layers.add, layer))

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name not in ("weight", "bias"):
            vars(self)["_record"]()
        value: Tensor | nn.Module = getattr(self.forward, name)
        return value


def _copy_without_adapters(model: PreTrainedModel) -> PreTrainedModel:
    """Copy the modules, because some models cache tensors or change their own settings in a forward pass."""
    memo: dict[int, object] = {id(p): nn.Parameter(p.detach(), p.is_floating_point()) for p in model.parameters()}
    model = copy.deepcopy(model, memo)
    for path, module in reversed(list(model.named_modules())):
        if isinstance(module, BaseTunerLayer):
            model.set_submodule(path, module.get_base_layer())
        elif isinstance(module, ModulesToSaveWrapper):
            model.set_submodule(path, module.original_module)
    return model.eval()


def _iterate_input_shapes(model: PreTrainedModel) -> Iterator[tuple[int, ...]]:
    """Yield the shape that the config declares, then the processor's. A model in memory may have no processor."""
    config = getattr(model.config, "vision_config", model.config)
    channel_count, size = getattr(config, "num_channels", 3), getattr(config, "image_size", None) or 224
    if timm_model := getattr(model, "timm_model", None):
        settings = timm_model.pretrained_cfg | (getattr(config, "pretrained_cfg", None) or {})
        channel_count, *size = settings["input_size"]
        size = (config.model_args or {}).get("img_size", size)
    yield channel_count, *((size, size) if isinstance(size, int) else size)
    yield read_pixel_spec(model, compare=False).attack_shape


def _list_leaf_tensors(output: Tensor) -> set[Tensor]:
    """Walk the autograd graph, which costs nothing next to a backward pass."""
    visited, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [producer for producer, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}


def _run_trace(model: PreTrainedModel, shape: tuple[int, ...]) -> ModelTrace:
    model, calls = _copy_without_adapters(model), dict[str, ModuleCall]()
    head = list_head_names(model)
    paths = {module: path for path, module in model.named_modules() if path and path not in head}

    def record_call(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        calls.setdefault(paths[module], ModuleCall(module, args, kwargs))

    for module in paths:
        module.register_forward_pre_hook(record_call, with_kwargs=True)
    convolutions, inspected_layers = [module for module in paths if type(module) is nn.Conv2d], set[nn.Module]()
    for layer in convolutions:
        model.set_submodule(paths[layer], _AttributeRecorder(layer, inspected_layers))
    with torch.enable_grad(), fork_seeded_rng(0, model.device):
        logits = get_logits(model(pixel_values=torch.zeros(1, *shape, device=model.device, dtype=model.dtype)))
    for layer in convolutions:
        model.set_submodule(paths[layer], layer)
    leaves = _list_leaf_tensors(logits)
    used_parameters = {name for name, parameter in model.named_parameters() if parameter in leaves}
    return ModelTrace(model, dict(calls), used_parameters, inspected_layers)


def trace_model(model: PreTrainedModel) -> ModelTrace:
    """Run a copy of a model on one image, or raise a `RoliError`.

    Args:
        model: A transformers image classification model. It may already contain adapters.

    Returns:
        The trace.
    """
    for shape in _iterate_input_shapes(model):
        try:
            return _run_trace(model, shape)
        except RoliError:
            raise
        except Exception as error:  # Models share no error class.
            cause = error
    name = get_family(model).name
    raise RoliError(f"{name} fails at its processor's size {shape}: {format_first_line(cause)}") from cause
