"""Find a model's repeated blocks and its stages from its module tree."""

import math
import re
from collections import Counter

from timm.models import group_parameters
from torch import Tensor, nn

from hf_roli.modeling.heads import list_head_names

# A number that is not a version, as in `dinov2`.
_FIRST_INDEX = re.compile(r"(.*?)(?<![v\d])(\d+)\.")


def list_base_weights(module: nn.Module) -> list[Tensor]:
    """List the weights of a module's layers, without those of peft adapters.

    Args:
        module: Any module.

    Returns:
        The weights that have two or more dimensions.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    module = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    module = module.original_module if isinstance(module, ModulesToSaveWrapper) else module
    weight = module._parameters.get("weight")
    own: list[Tensor] = [weight] if weight is not None and weight.ndim > 1 else []
    return own + [each for child in module.children() for each in list_base_weights(child)]


def find_blocks(model: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """Find the repeated blocks: numbered modules with two or more weight matrices.

    Args:
        model: Any module.
        path: Its own dotted path, if it is a submodule.

    Returns:
        The blocks by dotted path. A module that contains blocks is a stage, and is replaced by them.
    """
    blocks: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        blocks |= find_blocks(child, f"{path}.{name}" if path else name)
    if not path[-1:].isdecimal() or isinstance(model, nn.ModuleList | nn.ModuleDict):
        return blocks
    # A block may contain one numbered module with two matrices, but not as the first: squeeze-and-excitation.
    is_stage = len(blocks) > 1 or any(name.endswith("0") for name in blocks)
    return blocks if is_stage or len(list_base_weights(model)) < 2 else {path: model}


def list_last_stage_parameters(model: nn.Module) -> list[str]:
    """List the parameters that the `partial` method trains.

    Args:
        model: A backbone with its head.

    Returns:
        The parameter names from the last quarter of its stages or blocks onward. Empty if it has neither.
    """
    parameters, head = dict(model.named_parameters()), list_head_names(model)
    groups = [[name for name in group if name not in head] for group in _group_parameters(model)]
    stages = [index for index, group in enumerate(groups) if any(parameters[name].ndim > 1 for name in group)]
    if len(stages) < 2:
        return []
    # The first group is the stem.
    start = stages[-math.ceil((len(stages) - 1) / 4)]
    selected = head.union(*groups[start:])
    return [name for name in parameters if name in selected]


def _group_parameters(model: nn.Module) -> list[list[str]]:
    """Split the parameter names into the stem, the stages and what follows them."""
    if timm_model := getattr(model, "timm_model", None):
        matches = group_parameters(timm_model, timm_model.group_matcher(coarse=True))
        return [[f"timm_model.{name}" for name in names] for names in matches.values()]
    # The stages are numbered, as `encoder.stages.2` or `layer2`, under the prefix that holds the most weights.
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if match := _FIRST_INDEX.match(name):
            sizes[match[1]] += parameter.numel()
    prefix, current_index = max(sizes, key=sizes.__getitem__, default=None), None
    groups: list[list[str]] = [[]]
    for name, _ in model.named_parameters():
        if (match := _FIRST_INDEX.match(name)) and match[1] == prefix and match[2] != current_index:
            groups.append([])
            current_index = match[2]
        groups[-1].append(name)
    return groups
