"""Load the image tower of an open_clip repository as a timm model in transformers' wrapper."""

import sys
from collections.abc import Mapping
from pathlib import Path

from timm.data.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers import TimmWrapperConfig, TimmWrapperForImageClassification
from transformers.utils import CONFIG_NAME, cached_file

from hf_roli.modeling.conversion.checkpoint_file import read_weights
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import read_json

_CONFIG_FILE = "open_clip_config.json"
_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
# The options that are converted, or that affect only training or the projection into the text space.
_KNOWN_OPTIONS = frozenset(
    {"image_size", "layers", "width", "head_width", "patch_size", "mlp_ratio", "patch_dropout", "timm_model_name"}
    | {"timm_model_pretrained", "timm_proj", "timm_proj_bias", "timm_drop", "timm_drop_path"}
)


def find_model_file(name: str | Path, file_name: str, revision: str | None = None) -> Path | None:
    """Return the local path of `file_name` in the directory or Hub repository `name`, or `None` if it has none."""
    options = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    path = cached_file(name, file_name, revision=revision, **options)
    return None if path is None else Path(path)


def find_open_clip_config(name: str | Path, revision: str | None = None) -> Path | None:
    """Recognize a repository that only open_clip can load.

    Args:
        name: A directory or a Hub id.
        revision: The Hub revision.

    Returns:
        The local path of its `open_clip_config.json`; `None` if it has none, or has a transformers config too.
    """
    return None if find_model_file(name, CONFIG_NAME, revision) else find_model_file(name, _CONFIG_FILE, revision)


def find_open_clip_weights(name: str | Path, revision: str | None) -> Path:
    """Return the local path of the weights of the open_clip repository `name` at `revision`."""
    path = next(filter(None, (find_model_file(name, file_name, revision) for file_name in _WEIGHT_FILES)), None)
    if path is None:
        raise RoliError(f"{name} has {_CONFIG_FILE}, but neither {' nor '.join(_WEIGHT_FILES)}.")
    return path


def convert_open_clip_config(path: Path) -> TimmWrapperConfig:
    """Describe the image tower in timm's terms.

    Args:
        path: An `open_clip_config.json`.

    Returns:
        The architecture, with its preprocessing in `pretrained_cfg`.
    """
    stored = read_json(path)
    vision, preprocessing = stored["model_cfg"]["vision_cfg"], stored.get("preprocess_cfg", {})
    unknown = [f"{key}={value!r}" for key, value in vision.items() if value and key not in _KNOWN_OPTIONS]
    if unknown or not isinstance(vision.get("layers", 0), int):
        options = format_truncated_list(unknown or [f"layers={vision['layers']}"])
        raise RoliError(f"The image tower in {path} has {options}, which is not supported. Use a ViT or a ConvNeXt.")
    size, width = vision.get("image_size", 224), vision.get("width", 768)
    vit_options = {
        "img_size": size,
        "patch_size": vision.get("patch_size", 16),
        "embed_dim": width,
        "depth": vision.get("layers", 12),
        "num_heads": width // vision.get("head_width", 64),
        "mlp_ratio": vision.get("mlp_ratio", 4.0),
        "act_layer": "quick_gelu" if stored["model_cfg"].get("quick_gelu") else "gelu",
    }
    return TimmWrapperConfig(
        architecture=vision.get("timm_model_name") or "vit_base_patch16_clip_224",
        model_args=None if vision.get("timm_model_name") else vit_options,
        pretrained_cfg={
            "input_size": [3, size, size],
            "interpolation": preprocessing.get("interpolation", "bicubic"),
            "crop_pct": 1.0,
            "mean": list(preprocessing.get("mean", OPENAI_CLIP_MEAN)),
            "std": list(preprocessing.get("std", OPENAI_CLIP_STD)),
        },
    )


def load_open_clip_tower(
    name: str | Path, config_path: Path, label_maps: Mapping[str, object], revision: str | None
) -> tuple[TimmWrapperForImageClassification, list[str]]:
    """Load the image tower under a new head, without the projection into the text space.

    Args:
        name: A directory or a Hub id.
        config_path: The result of `find_open_clip_config`.
        label_maps: The result of `build_label_maps`.
        revision: The Hub revision.

    Returns:
        The model in evaluation mode, and the keys that the repository has no weights for.
    """
    path = find_open_clip_weights(name, revision)
    config = convert_open_clip_config(config_path)
    config.update({**label_maps, "name_or_path": str(name)})
    model, stored = TimmWrapperForImageClassification(config), read_weights(path)
    tower = model.timm_model
    if config.model_args:
        stored = {key: tensor for key, tensor in stored.items() if key != "visual.proj"}
        weights = sys.modules[type(tower).__module__].checkpoint_filter_fn(stored, tower)
    else:
        prefix = "visual.trunk."
        weights = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    missing_keys, unexpected_keys = tower.load_state_dict(weights, strict=False)
    if unexpected_keys:
        raise RoliError(f"{path} has the unexpected keys {format_truncated_list(unexpected_keys)}. Use another model.")
    return model.eval(), [f"timm_model.{key}" for key in missing_keys]
