"""Save and restore the trained weights: an adapter, or a full model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType

from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_model as load_module_weights
from safetensors.torch import save_model
from transformers import PreTrainedModel

from hf_roli.modeling.backbones import BackboneForImageClassification
from hf_roli.modeling.heads import find_logit_layers
from hf_roli.modeling.loading import get_labels, load_model, load_zero_shot_model
from hf_roli.modeling.torch_module import ModuleClassifier
from hf_roli.modeling.zero_shot import ZeroShotClassifier
from hf_roli.runs.directory import CARD_FILE, MODEL_CONFIG_FILE, MODEL_WEIGHTS_FILE
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import read_json, write_json

# In `config.json`: whether the model has a `roli_config.json`, which a partial download may lack.
RUN_MARKER_KEY = "has_roli_config"
# The options of peft's loaders. With `bias="all"`, peft saves the head's bias twice, once under a key that it rejects.
ADAPTER_LOADING_OPTIONS = MappingProxyType(
    {"strict_adapter_check": "error", "key_mapping": {r"\.modules_to_save\.": "."}}
)


def save_weights(model: PreTrainedModel | PeftModel, directory: Path, *, headless: bool = False) -> None:
    """Write a model's config and weights in the format of transformers or peft.

    Args:
        model: A peft model, whose active adapter is saved, or a transformers model.
        directory: An existing staging directory.
        headless: Omit the classification head of a transformers model.
    """
    with TemporaryDirectory(dir=directory) as temporary:
        staging = Path(temporary)
        if isinstance(model, PeftModel):
            _save_adapter(model, staging)
        else:
            _save_full_model(model, staging, headless)
        # safetensors creates files that only their owner can read, whatever the umask.
        for file in staging.glob("*.safetensors"):
            shutil.copymode(next(staging.glob("*config.json")), file)
        for file in staging.iterdir():
            file.replace(directory / file.name)


def _save_adapter(model: PeftModel, staging: Path) -> None:
    model.save_pretrained(str(staging), selected_adapters=[model.active_adapter], save_embedding_layers=False)
    # peft adds its own model card, and saves an adapter that is not named "default" in a subdirectory.
    (staging / CARD_FILE).unlink(missing_ok=True)
    for subdirectory in list(staging.glob("*/")):
        for file in [path for path in subdirectory.rglob("*") if path.is_file()]:
            file.replace(staging / file.name)
        shutil.rmtree(subdirectory)


def _save_full_model(model: PreTrainedModel, staging: Path, headless: bool) -> None:
    if isinstance(model, ZeroShotClassifier | BackboneForImageClassification):
        model.save_pretrained(staging, headless=headless)
    elif isinstance(model, ModuleClassifier):
        # transformers refuses shared tensors that a model does not declare.
        save_model(model, str(staging / MODEL_WEIGHTS_FILE))
        model.config.save_pretrained(staging)
    else:
        head = find_logit_layers(model) if headless else {}
        state = {key: value for key, value in model.state_dict().items() if key.rpartition(".")[0] not in head}
        model.save_pretrained(staging, state_dict=state)
    config = read_json(staging / MODEL_CONFIG_FILE) | {RUN_MARKER_KEY: not headless}
    if hasattr(model, "timm_model"):
        # timm's wrapper saves the class names and the preprocessing that it was loaded with. In a local directory,
        # transformers would prefer that preprocessing to the run's processor.
        config.pop("pretrained_cfg", None)
        config["label_names"] = get_labels(model)[-model.config.num_labels :]
    write_json(staging / MODEL_CONFIG_FILE, config)


def restore_weights(model: PreTrainedModel | PeftModel, directory: Path) -> None:
    """Load saved weights in place. A missing or unexpected key is an error.

    Args:
        model: The model to update.
        directory: The output of `save_weights`.
    """
    if isinstance(model, PeftModel):
        model.load_adapter(str(directory), model.active_adapter, is_trainable=True, **ADAPTER_LOADING_OPTIONS)
    elif isinstance(model, ModuleClassifier):
        load_module_weights(model, directory / MODEL_WEIGHTS_FILE)
    elif isinstance(model, ZeroShotClassifier):
        model.load_state_dict(load_zero_shot_model(directory).state_dict())
    else:
        # transformers renames keys when it saves and loads, so the file's keys may differ from the model's.
        model.load_state_dict(load_model(directory).state_dict())


def check_trained_weights_are_saved(model: PreTrainedModel | PeftModel) -> None:
    """Raise `RoliError` if `model` has trainable parameters that `save_weights` would omit."""
    if not isinstance(model, PeftModel):
        return
    state = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    saved = {tensor.data_ptr() for tensor in state.values()}
    if unsaved := [name for name, p in model.named_parameters() if p.requires_grad and p.data_ptr() not in saved]:
        raise RoliError(
            f"{format_truncated_list(unsaved, 2)} would be trained but not saved. "
            "List their modules in modules_to_save."
        )
