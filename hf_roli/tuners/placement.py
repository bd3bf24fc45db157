"""Fit a method's config to one model: the layers that it adapts, and the modules that it trains directly."""

import copy
import re
from collections.abc import Collection

from peft import IA3Config, PeftConfig
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from transformers import PreTrainedModel

from hf_roli.modeling.heads import find_head_paths
from hf_roli.tuners import targets
from hf_roli.tuners.adapter import ZeroInitAdapterConfig
from hf_roli.tuners.base import TunerConfig
from hf_roli.tuners.bias import BiasOnlyConfig
from hf_roli.tuners.lora import ZeroLoRAConfig
from hf_roli.tuners.tracing import ModelTrace, trace_model
from hf_roli.tuners.vpt import VPTDeepConfig
from hf_roli.tuners.weight_lora import WeightLoRAConfig
from hf_roli.utils.errors import RoliError

_PAPER_LORA_DROPOUT = 0.1

type _Layers = dict[str, nn.Linear | nn.Conv2d]


def _is_within(path: str, names: Collection[str]) -> bool:
    """Match as peft does, by the end of a path: the head `1` of an `nn.Sequential` also selects `0.layer1.1`."""
    return any(f".{name}." in f".{path}." for name in names)


def _find_stem(trace: ModelTrace) -> list[str]:
    """Return the path of the first layer if it is a convolution, such as a patch embedding."""
    return [path for path, layer in list(targets.find_layers(trace).items())[:1] if isinstance(layer, nn.Conv2d)]


def _has_fixed_stem(trace: ModelTrace) -> bool:
    return getattr(trace.model, "has_fixed_stem", False)


def _select_norms_and_stem(trace: ModelTrace, wrapped: Collection[str] = ()) -> list[str]:
    """Name them for `modules_to_save`. peft cannot train one that is inside a module that the method has `wrapped`."""
    excluded = [*find_head_paths(trace.model), *wrapped]
    stem = [] if _has_fixed_stem(trace) else _find_stem(trace)
    paths = [path for path in (*targets.find_norms(trace), *stem) if not _is_within(path, excluded)]
    return list(dict.fromkeys(name for name in targets.shorten_paths(paths, trace.model).values() if name))


def _select_layers(trace: ModelTrace, fully_trained: list[str], all_layers: bool) -> _Layers:
    excluded = [*find_head_paths(trace.model), *fully_trained]
    stem = [] if all_layers and not _has_fixed_stem(trace) else _find_stem(trace)
    layers = targets.find_layers(trace)
    return {path: layer for path, layer in layers.items() if path not in stem and not _is_within(path, excluded)}


def _select_supported_layers(layers: _Layers, trace: ModelTrace) -> _Layers:
    return {path: layer for path, layer in layers.items() if targets.is_supported_by_peft(layer, trace)}


def _has_most_weights(subset: _Layers, layers: _Layers) -> bool:
    subset_size, size = (sum(layer.weight.numel() for layer in each.values()) for each in (subset, layers))
    return 2 * subset_size >= size


def _select_paths(layers: _Layers, all_layers: bool) -> list[str]:
    """The paper adapts the query and value projections, where a model has them."""
    query_value = [path for path in layers if path.rpartition(".")[2] in targets.QUERY_VALUE_NAMES]
    return query_value if query_value and not all_layers else list(layers)


def build_lora_config(model: PreTrainedModel, all_layers: bool) -> PeftConfig:
    """Configure the `lora` method.

    Args:
        model: A transformers image classification model.
        all_layers: Whether to adapt every layer and train the norms and the stem, or else follow the paper.

    Returns:
        A config whose `modules_to_save` lacks the head.
    """
    trace = trace_model(model)
    fully_trained = _select_norms_and_stem(trace) if all_layers else []
    layers = _select_layers(trace, fully_trained, all_layers)
    # peft's own LoRA is preferred, since it loads without this package.
    config = ZeroLoRAConfig.all_layers() if all_layers else ZeroLoRAConfig(lora_dropout=_PAPER_LORA_DROPOUT)
    if _has_most_weights(supported := _select_supported_layers(layers, trace), layers):
        layers = supported
    else:
        config = WeightLoRAConfig(r=config.r)
    paths, default = _select_paths(layers, all_layers), re.compile(str(config.target_modules or "(?!)"))
    # Where the default pattern fits, it also has the names that other versions of transformers give the layers.
    if set(paths) != {path for path, _ in model.named_modules() if default.fullmatch(path)}:
        config.target_modules = targets.build_target_pattern(paths, trace.model)
    config.modules_to_save = fully_trained
    return config


def add_norms_and_stem(config: TunerConfig, model: PreTrainedModel) -> None:
    """Make bottleneck adapters, bias tuning or prompts also train the norms and the stem.

    Args:
        config: The method's config, which is modified in place. Its `modules_to_save` then lacks the head.
        model: A transformers image classification model.
    """
    trace = trace_model(model)
    wrapped: dict[type, list[str]] = {
        ZeroInitAdapterConfig: list(targets.find_mlps(trace).values()),
        VPTDeepConfig: targets.find_attention_modules(trace),
    }
    fully_trained = config.modules_to_save = _select_norms_and_stem(trace, wrapped.get(type(config), ()))
    if isinstance(config, BiasOnlyConfig):
        # In a ResNet, every bias belongs to a norm.
        paths = [path for path in trace.find_owners("bias") if not _is_within(path, fully_trained)]
        config.target_modules = targets.build_target_pattern(paths, trace.model) if paths else DUMMY_TARGET_MODULES


def complete_config(config: PeftConfig, model: PreTrainedModel, all_layers: bool) -> PeftConfig:
    """Fill in the modules that a user's config leaves open, as `build_lora_config` chooses them.

    Args:
        config: Any peft config.
        model: A transformers image classification model.
        all_layers: As for `build_lora_config`.

    Returns:
        A copy of `config`.
    """
    if config.task_type or not hasattr(config, "target_modules"):
        raise RoliError(
            f"A {type(config).__name__} with task_type={config.task_type!r} is for language models. Use a method that "
            "has target_modules, and no task_type."
        )
    config = copy.deepcopy(config)
    needs_targets = config.target_modules is None and not getattr(config, "target_parameters", None)
    needs_feedforward = isinstance(config, IA3Config) and config.feedforward_modules is None
    if isinstance(config, TunerConfig) or not (needs_targets or needs_feedforward):
        return config
    trace = trace_model(model)
    if needs_targets:
        if all_layers and config.modules_to_save is None:
            config.modules_to_save = _select_norms_and_stem(trace)
        layers = _select_supported_layers(_select_layers(trace, config.modules_to_save or [], all_layers), trace)
        # Some methods cannot adapt convolutions, of which a transformer has few.
        linear: _Layers = {path: layer for path, layer in layers.items() if isinstance(layer, nn.Linear)}
        paths = _select_paths(linear if _has_most_weights(linear, layers) else layers, all_layers)
        config.target_modules = targets.build_target_pattern(paths, trace.model)
    if needs_feedforward:
        config.feedforward_modules = targets.build_target_pattern(targets.find_mlps(trace), trace.model)
    return config


def restore_placement(config: PeftConfig, model: PreTrainedModel, tensor_names: Collection[str]) -> None:
    """Make a config adapt and train the modules that a checkpoint without a config has tensors for.

    Args:
        config: The config of `lora` or `bias`, which is modified in place unless the checkpoint is of another method.
        model: A transformers image classification model.
        tensor_names: The parameter names of the checkpoint's peft model.
    """

    def find_paths(attribute: str) -> list[str]:
        matches = (re.match(rf"base_model\.model\.(.+?)\.{attribute}\.", name) for name in tensor_names)
        return list(dict.fromkeys(match[1] for match in matches if match))

    if paths := find_paths("bias_offset" if isinstance(config, BiasOnlyConfig) else "lora_A"):
        config.target_modules = targets.build_target_pattern(paths, model)
        config.modules_to_save = find_paths("modules_to_save")
