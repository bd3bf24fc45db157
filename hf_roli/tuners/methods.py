"""The fine-tuning methods, keyed by their `--method` name."""

import copy
from collections.abc import Callable, Collection

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTuner, NoMatchingPeftModuleError
from peft.utils.constants import DUMMY_TARGET_MODULES
from transformers import PreTrainedModel

from hf_roli.modeling.blocks import list_last_stage_parameters
from hf_roli.modeling.families import get_family
from hf_roli.modeling.heads import COMMON_HEAD_NAMES, find_head_paths, has_fixed_head, list_head_names
from hf_roli.modeling.loading import check_transformers_model
from hf_roli.tuners.adapter import ZeroInitAdapterConfig
from hf_roli.tuners.bias import BiasOnlyConfig
from hf_roli.tuners.lora import ZeroLoRAConfig
from hf_roli.tuners.placement import add_norms_and_stem, build_lora_config, complete_config, restore_placement
from hf_roli.tuners.vpt import VPTDeepConfig
from hf_roli.tuners.weight_lora import WeightLoRAConfig
from hf_roli.utils.errors import RoliError, check_choice, format_first_line


def _build_head_only_config() -> PeftConfig:
    """LoRA with no target modules: an adapter that contains only the head, and loads in upstream peft."""
    return LoraConfig(target_modules=DUMMY_TARGET_MODULES, modules_to_save=list(COMMON_HEAD_NAMES))


METHODS: dict[str, Callable[[], PeftConfig] | None] = {
    "lora": ZeroLoRAConfig,
    "adapter": ZeroInitAdapterConfig,
    "bias": BiasOnlyConfig,
    "vpt": VPTDeepConfig,
    "linear": _build_head_only_config,
    "partial": None,
    "full": None,
}


def apply_method(
    model: PreTrainedModel, method: str | PeftConfig, *, all_layers: bool = False, stored_names: Collection[str] = ()
) -> PreTrainedModel | PeftModel:
    """Set up a model for one fine-tuning method.

    Args:
        model: The model, which is modified in place.
        method: A key of `METHODS`, or a peft config. The head is added to its `modules_to_save`.
        all_layers: Whether the norms and the stem are trained too, and whether `lora` or a config without
            `target_modules` adapts every layer, or else the paper's.
        stored_names: The parameter names in a checkpoint to resume from. `lora` and `bias` keep its modules.

    Returns:
        A peft model, or `model` itself for `partial` and `full`.
    """
    family = get_family(model).name
    if isinstance(method, PeftConfig):
        config = complete_config(method, model, all_layers)
    else:
        check_choice("method", method, METHODS)
        if (build_config := METHODS[method]) is None:
            return _freeze_untrained_parameters(model, method)
        config = build_lora_config(model, all_layers) if method == "lora" else build_config()
        if all_layers and method in ("adapter", "bias", "vpt"):
            add_norms_and_stem(config, model)
    fully_trained = [name for name in config.modules_to_save or () if name not in COMMON_HEAD_NAMES]
    head = [] if has_fixed_head(model) else find_head_paths(model)
    config.modules_to_save = list(dict.fromkeys([*head, *fully_trained]))
    if method in ("lora", "bias"):
        restore_placement(config, model, stored_names)
    try:
        return get_peft_model(model, config)
    except RoliError:
        raise
    except (TypeError, ValueError, NotImplementedError) as error:
        if isinstance(method, str):
            raise RoliError(f"The {method} method matches no layers of {family}. Use linear or full.") from error
        cause = format_first_line(error).rstrip(".")
        if isinstance(error, NoMatchingPeftModuleError) and method.target_modules is None:
            cause = "peft cannot wrap its layers. Use --method lora"
        elif isinstance(error, NoMatchingPeftModuleError):
            cause = f"target_modules={method.target_modules!r} matches no layers. Omit it to select them from the model"
        raise RoliError(f"The {get_config_name(config)} config does not fit {family}: {cause}.") from error


def _freeze_untrained_parameters(model: PreTrainedModel, method: str) -> PreTrainedModel:
    if method == "partial":
        if not (trainable := set(list_last_stage_parameters(model))):
            raise RoliError(f"The partial method finds no stages in {get_family(model).name}. Use linear or full.")
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)
    for path in find_head_paths(model) if has_fixed_head(model) else ():
        model.get_submodule(path).requires_grad_(False)
    return model


def get_config_name(config: PeftConfig) -> str:
    """Get the name of the method that the peft `config` describes, such as `lora`, `dora` or `ia3`."""
    if isinstance(config, WeightLoRAConfig):
        return "lora"
    return "dora" if getattr(config, "use_dora", False) else str(config.peft_type.value).lower()


def get_method(model: PreTrainedModel | PeftModel) -> str:
    """Infer the method from a model's trainable parameters and peft config.

    Args:
        model: A transformers or peft model.

    Returns:
        A key of `METHODS`. Other PEFT methods are reported as `lora`, whose hyperparameters suit them best.
    """
    check_transformers_model(model)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if trainable <= list_head_names(model):
        return "linear"
    if not isinstance(model, PeftModel):
        return "partial" if trainable <= set(list_last_stage_parameters(model)) else "full"
    return next((name for name, config in METHODS.items() if config is type(model.active_peft_config)), "lora")


def get_method_name(model: PreTrainedModel | PeftModel) -> str:
    """Get the method's display name.

    Args:
        model: A transformers or peft model.

    Returns:
        The result of `get_method`, or for another PEFT method its own name, such as `dora` or `ia3`.
    """
    method = get_method(model)
    return get_config_name(model.active_peft_config) if method == "lora" else method


def is_mergeable(model: PeftModel) -> bool:
    """Check whether the active adapter can be merged into the base weights.

    Args:
        model: A peft model.

    Returns:
        Whether peft merges it without an error. The attempt is made on a copy.
    """
    if not isinstance(model.base_model, BaseTuner):
        return False
    try:
        copy.deepcopy(model.base_model).merge_and_unload()
    except (NotImplementedError, ValueError, AttributeError):  # peft takes DLA's own `base_layer` for a wrapper's.
        return False
    return True
