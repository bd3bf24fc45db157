"""Base classes of this package's PEFT methods: a config, a wrapper layer, and the tuner that injects it."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn

from hf_roli.modeling.families import ModelFamily, get_family
from hf_roli.modeling.heads import COMMON_HEAD_NAMES
from hf_roli.tuners.targets import build_name_pattern, find_attention_modules, find_mlps
from hf_roli.tuners.tracing import ModelTrace, trace_model
from hf_roli.utils.errors import RoliError


def copy_layer_attributes(layer: nn.Module, replacement: nn.Module) -> None:
    """Give the `replacement` of a `layer` its sizes and geometry, which a model's `forward` may read."""
    for name in getattr(layer, "__constants__", ()):
        if not hasattr(replacement, name) and hasattr(layer, name):
            setattr(replacement, name, getattr(layer, name))


@dataclass
class TunerConfig(PeftConfig):
    """The base config of a method.

    Args:
        target_modules: A regular expression or a list of module names. `None` selects them from the model.
        modules_to_save: The modules that are trained directly and saved with the adapter. The default is the head.
    """

    target_modules: str | list[str] | None = None
    modules_to_save: list[str] | None = field(default_factory=lambda: list(COMMON_HEAD_NAMES))


class TunerLayer(nn.Module, BaseTunerLayer):
    """Wraps one module. Subclasses store each adapter's weights in the dict named by `adapter_layer_names`.

    Args:
        base_layer: The wrapped module.
        parent: The module that contains it.
        family: The model's family.
    """

    adapter_layer_names: tuple[str, ...]
    active_adapters: list[str]

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.merged_adapters: list[str] = []

    def add(self, name: str, config: PeftConfig) -> None:
        """Create the weights of a new adapter.

        Args:
            name: The adapter's name.
            config: Its config.
        """
        raise NotImplementedError

    def live(self) -> list[Any]:
        """Get the adapters that a forward pass must apply.

        Returns:
            The weights of each active, unmerged adapter. Empty while adapters are disabled.
        """
        adapters = getattr(self, self.adapter_layer_names[0])
        return [adapters[name] for name in self._list_live_names()]

    def _list_live_names(self) -> list[str]:
        adapters = getattr(self, self.adapter_layer_names[0])
        names = [] if self.disable_adapters else self.active_adapters
        return [name for name in names if name in adapters and name not in self.merged_adapters]

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Merge adapters into the base layer. Raises a `RoliError` unless a subclass overrides it.

        Args:
            safe_merge: Whether to check for non-finite values first.
            adapter_names: The adapters to merge. The default is the active ones.
        """
        raise RoliError("Bottleneck adapters and prompts add computation and cannot be merged. Use lora or bias.")


class OffsetLayer(TunerLayer):
    """Calls a module with trainable offsets added to its parameter `parameter_name`, which is not modified."""

    parameter_name: str
    weight: Tensor
    bias: Tensor

    def __init__(self, base_layer: nn.Module, parent: nn.Module, family: ModelFamily) -> None:
        super().__init__(base_layer, parent, family)
        copy_layer_attributes(base_layer, self)

    def compute_offset(self, name: str) -> Tensor:
        """Compute the offset of the adapter `name`, in the parameter's shape."""
        raise NotImplementedError

    def compute_parameter(self) -> Tensor:
        """Add the offsets of the active, unmerged adapters to the base layer's parameter, and return the sum."""
        parameter: Tensor = getattr(self.base_layer, self.parameter_name)
        # Autocast would round away a small offset.
        with torch.autocast(parameter.device.type, enabled=False):
            return sum(map(self.compute_offset, self._list_live_names()), parameter).to(parameter.dtype)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Call the base layer with the active offsets.

        Args:
            *args: The base layer's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            Its output.
        """
        if self.disable_adapters and self.merged:
            self.unmerge()
        parameters = {self.parameter_name: self.compute_parameter()}
        output: Tensor = torch.func.functional_call(self.base_layer, parameters, args, kwargs, tie_weights=False)
        return output

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Add offsets to the base layer's parameter in place.

        Args:
            safe_merge: Whether to check for non-finite values first.
            adapter_names: The adapters to merge. The default is the active ones.
        """
        for name in check_adapters_to_merge(self, adapter_names):
            if name in getattr(self, self.adapter_layer_names[0]):
                offset = self.compute_offset(name).detach()
                if safe_merge and not offset.isfinite().all():
                    raise RoliError(f"The adapter {name!r} has non-finite values and cannot be merged.")
                getattr(self.base_layer, self.parameter_name).data += offset
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        """Subtract the merged offsets from the base layer's parameter."""
        while self.merged_adapters:
            offset = self.compute_offset(self.merged_adapters.pop()).detach()
            getattr(self.base_layer, self.parameter_name).data -= offset


class Tuner(BaseTuner):
    """Wraps each target module in `tuner_layer_cls`. Subclasses also set `prefix`, which marks their weights.

    Attributes:
        trace: A trace of the model, during `default_targets`.
    """

    tuner_layer_cls: type[TunerLayer]
    trace: ModelTrace

    def default_targets(self, family: ModelFamily) -> str | list[str]:
        """Choose the modules to wrap if the config has no `target_modules`.

        Args:
            family: The model's family, with its `mlp` and `attention` patterns.

        Returns:
            A regular expression or a list of module names.
        """
        raise NotImplementedError

    def _prepare_adapter_config(self, peft_config: TunerConfig, model_config: dict[str, object]) -> TunerConfig:
        if peft_config.target_modules is None:
            trace = self.trace = trace_model(self.model)
            mlp, attention = (
                build_name_pattern(paths, trace.model) if paths else None
                for paths in (find_mlps(trace).values(), find_attention_modules(trace))
            )
            family = replace(get_family(self.model), mlp=mlp, attention=attention)
            peft_config.target_modules = self.default_targets(family)
            del self.trace
        return peft_config

    def _create_and_replace(
        self, config: TunerConfig, name: str, target: nn.Module, target_name: str, parent: nn.Module, **_: object
    ) -> None:
        if not isinstance(target, self.tuner_layer_cls):
            target = self.tuner_layer_cls(target, parent, get_family(self.model)).train(target.training)
            setattr(parent, target_name, target)
        target.add(name, config)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        # peft's own version copies `.weight`, which an MLP or an attention module does not have.
        setattr(parent, child_name, new_module)
