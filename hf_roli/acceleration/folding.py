"""Weight folding: reduce a peft wrapper, and a BatchNorm after it, to one base layer's weight and bias."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from peft.tuners import ia3, loha, lokr, lora, oft, vera
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from hf_roli.tuners.base import OffsetLayer, TunerLayer
from hf_roli.utils.attributes import override_attributes
from hf_roli.utils.modes import freeze_model

# Their `merge` is exact, changes nothing but the base layer, and does not synchronize with the host.
_MERGEABLE_LAYERS = (ia3.IA3Layer, loha.LoHaLayer, lokr.LoKrLayer, oft.OFTLayer, vera.VeraLayer)


def _get_unmerged_adapters(layer: lora.LoraLayer) -> list[str]:
    names = [] if layer.disable_adapters else layer.active_adapters
    return [name for name in names if name in layer.lora_A and name not in layer.merged_adapters]


def is_foldable(layer: nn.Module) -> bool:
    """Return whether a frozen layer can replace `layer`. Subclasses are excluded: they may override `forward`."""
    return type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.padding_mode == "zeros")


def _is_lora_or_dora(layer: lora.LoraLayer) -> bool:
    return type(layer) in (lora.Linear, lora.Conv2d) and all(layer.use_dora[name] for name in layer.lora_variant)


def _get_wrapped_layer(module: nn.Module) -> nn.Module | None:
    """Unwrap a wrapper that only changes weights. Adapters and prompts do more, and give `None`."""
    if isinstance(module, ModulesToSaveWrapper):
        names = module.active_adapters
        is_active = names and not module.disable_adapters and all(name in module.modules_to_save for name in names)
        return cast(nn.Module, module.modules_to_save[names[0]] if is_active else module.original_module)
    if _is_lora_or_dora(module) or isinstance(module, _MERGEABLE_LAYERS):
        layer = cast(nn.Module, module.base_layer)
        return layer if is_foldable(layer) and getattr(layer, "groups", 1) == 1 else None
    return module.base_layer if isinstance(module, OffsetLayer) else None


def _merge_with_peft(module: BaseTunerLayer) -> tuple[Tensor, Tensor | None]:
    """Run the layer's own `merge` on copies of its base weights."""
    layer = module.base_layer
    if module.disable_adapters or module.merged:
        return layer.weight, layer.bias
    copies = {name: nn.Parameter(value.clone(), requires_grad=False) for name, value in layer.named_parameters()}
    with override_attributes(layer, **copies), override_attributes(module, merged_adapters=[]), freeze_model(module):
        module.merge()
        return layer.weight, layer.bias


def _merge_weights(module: nn.Module) -> tuple[Tensor, Tensor | None]:
    if (inner := _get_wrapped_layer(module)) is None:
        return cast(tuple[Tensor, Tensor | None], (getattr(module, "weight", None), module.bias))
    if isinstance(module, _MERGEABLE_LAYERS) or (isinstance(module, lora.LoraLayer) and module.lora_variant):
        return _merge_with_peft(module)
    weight, bias = _merge_weights(inner)
    if isinstance(module, OffsetLayer):
        parameter = module.compute_parameter()
        return (weight, parameter) if module.parameter_name == "bias" else (parameter, bias)
    if isinstance(module, lora.LoraLayer):
        for name in _get_unmerged_adapters(module):
            weight = module.get_delta_weight(name).add_(weight)
            if (offset := module.lora_B[name].bias) is not None:
                bias = offset * module.scaling[name] + (0 if bias is None else bias)
    return weight, bias


def get_lora_factors(module: lora.Linear) -> tuple[Tensor, Tensor, float] | None:
    """Get the update of a linear layer with one plain LoRA adapter.

    Args:
        module: Any module.

    Returns:
        A, `(rank, in_features)`, B, `(out_features, rank)`, and the scaling; or `None` for any other module.
    """
    if type(module) is not lora.Linear or module.lora_variant or type(module.base_layer) is not nn.Linear:
        return None
    names = _get_unmerged_adapters(module)
    if len(names) != 1 or module.merged or module.lora_B[names[0]].bias is not None:
        return None
    return module.lora_A[names[0]].weight, module.lora_B[names[0]].weight, module.scaling[names[0]]


@dataclass(frozen=True, eq=False)
class ModuleReference:
    """A submodule of a model, hashed by identity.

    Attributes:
        name: Its qualified name, with a leading dot.
        module: The submodule, which may be a peft wrapper.
        layer: The base layer that `module` folds into, or `module` itself.
    """

    name: str
    module: nn.Module
    layer: nn.Module

    def is_trainable(self) -> bool:
        """Return whether any parameter of `module` requires a gradient."""
        return any(parameter.requires_grad for parameter in self._parameters)

    @cached_property
    def _parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())


def iterate_module_references(module: nn.Module, name: str = "") -> Iterator[ModuleReference]:
    """Traverse a module tree in post-order.

    Args:
        module: The root.
        name: The qualified name of `module`.

    Yields:
        A reference to each submodule, then to `module`.
    """
    layer = module
    while (inner := _get_wrapped_layer(layer)) is not None:
        layer = inner
    # Other peft tuners read their children's weights directly, so those children must not be replaced.
    is_opaque = isinstance(layer, BaseTunerLayer) and not isinstance(layer, TunerLayer)
    for child_name, child in () if is_opaque else layer.named_children():
        yield from iterate_module_references(child, f"{name}.{child_name}")
    yield ModuleReference(name, module, layer)


def compute_folded_weights(reference: ModuleReference, norm: ModuleReference | None) -> tuple[Tensor, Tensor | None]:
    """Fold a layer's active adapters, and the BatchNorm after it, into its weights.

    Args:
        reference: The layer.
        norm: The BatchNorm that consumes its output, if any.

    Returns:
        The weight, in the base layer's shape, and the bias.
    """
    weight, bias = _merge_weights(reference.module)
    if norm is None:
        return weight, bias
    statistics = cast(tuple[Tensor, Tensor, float], (norm.layer.running_mean, norm.layer.running_var, norm.layer.eps))
    return nn.utils.fuse_conv_bn_weights(weight, bias, *statistics, *_merge_weights(norm.module))


type FoldedWeights = dict[ModuleReference, tuple[Tensor, Tensor | None]]


def iterate_folded_weights(
    references: Iterable[ModuleReference], norms: dict[ModuleReference, ModuleReference]
) -> Iterator[FoldedWeights]:
    """Apply `compute_folded_weights` to many layers.

    Args:
        references: The layers.
        norms: The BatchNorm after a layer, if any.

    Yields:
        Batches of results. On an accelerator, LoRA layers of one shape are folded by one matmul, which saves kernel
        launches. On a CPU a batch is one layer, which stays in the cache.
    """
    others: FoldedWeights = {}
    groups: dict[tuple[float, object], list[tuple[ModuleReference, Tensor, Tensor]]] = defaultdict(list)
    for reference in references:
        is_cpu, factors = next(reference.module.parameters()).is_cpu, get_lora_factors(reference.module)
        if factors and is_cpu:
            down, up, scaling = factors
            weight, bias = _merge_weights(reference.layer)
            yield {reference: (torch.addmm(weight, up, down, alpha=scaling), bias)}
        elif factors:
            down, up, scaling = factors
            groups[scaling, (down.shape, up.shape)].append((reference, down, up))
        elif is_cpu:
            yield {reference: compute_folded_weights(reference, norms.get(reference))}
        else:
            others[reference] = compute_folded_weights(reference, norms.get(reference))
    yield others
    for (scaling, _), group in groups.items():
        members, downs, ups = zip(*group, strict=True)
        weights = torch.bmm(torch.stack(ups).mul_(scaling), torch.stack(downs)).unbind()
        torch._foreach_add_(weights, [member.layer.weight for member in members])
        yield {member: (weight, member.layer.bias) for member, weight in zip(members, weights, strict=True)}
