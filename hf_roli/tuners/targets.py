"""Select the modules that a method adapts, from a trace of the model."""

import re
from collections.abc import Collection

from torch import nn

from hf_roli.modeling.blocks import find_blocks
from hf_roli.tuners.tracing import ModelTrace

QUERY_VALUE_NAMES = ("q_proj", "v_proj", "query", "value", "qkv")


def build_suffix_pattern(*patterns: str) -> str:
    """Combine patterns into a `target_modules` value.

    Args:
        *patterns: Regular expressions for the end of a module's dotted path.

    Returns:
        A regular expression for the full paths that end in any of them.
    """
    return rf"(.*\.)?({'|'.join(dict.fromkeys(patterns))})"


def _list_suffixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def shorten_paths(paths: Collection[str], model: nn.Module) -> dict[str, str | None]:
    """Find short names that select some modules and no others. peft matches a name to the end of a path.

    Args:
        paths: The dotted paths of the modules.
        model: The model that contains them.

    Returns:
        The shortest such suffix of each path, or `None` if the whole path is also a suffix of another module's.
    """
    others = {name for name, _ in model.named_modules()}.difference(paths)
    ambiguous = {suffix for name in others for suffix in _list_suffixes(name)}
    return {path: next((each for each in _list_suffixes(path) if each not in ambiguous), None) for path in paths}


def build_name_pattern(paths: Collection[str], model: nn.Module) -> str:
    """Build a pattern that selects some modules and no others.

    Args:
        paths: The dotted paths of the modules.
        model: The model that contains them.

    Returns:
        An argument of `build_suffix_pattern`.
    """
    names = (re.escape(name) if name else f"^{re.escape(path)}" for path, name in shorten_paths(paths, model).items())
    return f"(?:{'|'.join(dict.fromkeys(names)) or '(?!)'})"


def build_target_pattern(paths: Collection[str], model: nn.Module) -> str:
    """Build the `target_modules` value that selects the modules of `model` at `paths`, and no others."""
    return build_suffix_pattern(build_name_pattern(paths, model))


def find_layers(trace: ModelTrace) -> dict[str, nn.Linear | nn.Conv2d]:
    """Find the layers whose weight can take a low-rank update.

    Args:
        trace: The model's trace.

    Returns:
        The linear layers and the convolutions that are not depthwise, by dotted path, in the order of their calls.
    """
    return {
        path: module
        for path, module in trace.find_owners("weight").items()
        if isinstance(module, nn.Linear)
        or (isinstance(module, nn.Conv2d) and not 1 < module.groups == module.in_channels)
    }


def is_supported_by_peft(layer: nn.Module, trace: ModelTrace) -> bool:
    """Check whether peft's own methods adapt a layer in a way that can be merged.

    Args:
        layer: A result of `find_layers`.
        trace: The model's trace.

    Returns:
        `False` for a subclass, which may pad its input or standardize its weight; for a grouped or dilated
        convolution; and for one whose geometry the model reads.
    """
    if type(layer) is not nn.Conv2d:
        return type(layer) is nn.Linear
    is_dense = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
    return is_dense and layer not in trace.inspected_layers


def find_norms(trace: ModelTrace) -> list[str]:
    """Find the normalization layers that have a weight.

    Args:
        trace: The model's trace.

    Returns:
        Their dotted paths.
    """
    owners = trace.find_owners("weight")
    return [path for path, module in owners.items() if any("Norm" in each.__name__ for each in type(module).__mro__)]


def _list_called_blocks(trace: ModelTrace) -> list[str]:
    return [path for path in find_blocks(trace.model) if path in trace.calls]


def _is_pointwise(layer: nn.Linear | nn.Conv2d) -> bool:
    return isinstance(layer, nn.Linear) or (layer.kernel_size, layer.stride, layer.groups) == ((1, 1), (1, 1), 1)


def find_mlps(trace: ModelTrace) -> dict[str, str]:
    """Find each block's MLP: pointwise layers that end the block, and widen its features and project them back.

    Args:
        trace: The model's trace.

    Returns:
        For the dotted path of each MLP's last layer, that of the MLP, or its own if no module holds only the MLP.
    """
    mlps, layers, owners = {}, find_layers(trace), list(trace.find_owners("weight"))
    for block in _list_called_blocks(trace):
        *earlier, last = [path for path in layers if path.startswith(f"{block}.")] or [""]
        if not (earlier and _is_pointwise(layers[last])):
            continue
        width, hidden_width = layers[last].weight.shape[:2]
        inputs = [path for path in earlier if _is_pointwise(layers[path]) and layers[path].weight.shape[1] == width]
        if inputs and hidden_width >= width:
            parent = last.rpartition(".")[0]
            first = next(path for path in owners if path.startswith(f"{parent}."))
            mlps[last] = parent if parent != block and parent in trace.calls and first in inputs else last
    return mlps


def find_attention_modules(trace: ModelTrace) -> list[str]:
    """Find each block's self-attention.

    Args:
        trace: The model's trace.

    Returns:
        The dotted paths of the blocks' children whose class name contains "Attention".
    """
    blocks = set(_list_called_blocks(trace))
    return [
        path
        for path, call in trace.calls.items()
        if path.rpartition(".")[0] in blocks and "Attention" in type(call.module).__name__
    ]
