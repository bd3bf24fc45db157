"""Load both towers of an open_clip repository as transformers' `CLIPModel`."""

import re
from pathlib import Path

import torch
from transformers import CLIPConfig, CLIPModel

from hf_roli.modeling.conversion.checkpoint_file import Weights, read_weights
from hf_roli.modeling.conversion.open_clip import convert_open_clip_config, find_open_clip_weights
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.files import read_json

_TEXT_DEFAULTS = {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12, "mlp_ratio": 4.0}
# With this value, transformers pools the token with the largest id, as open_clip does.
_ARGMAX_EOS_TOKEN_ID = 2
# Applied in order.
_KEY_RULES = (
    (r"^visual\.conv1\.", "vision_model.embeddings.patch_embedding."),
    (r"^visual\.class_embedding", "vision_model.embeddings.class_embedding"),
    (r"^visual\.positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    (r"^visual\.ln_pre\.", "vision_model.pre_layrnorm."),
    (r"^visual\.ln_post\.", "vision_model.post_layernorm."),
    (r"^visual\.transformer\.resblocks\.", "vision_model.encoder.layers."),
    (r"^visual\.proj$", "visual_projection.weight"),
    (r"^token_embedding\.", "text_model.embeddings.token_embedding."),
    (r"^positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^ln_final\.", "text_model.final_layer_norm."),
    (r"^transformer\.resblocks\.", "text_model.encoder.layers."),
    (r"^text_projection$", "text_projection.weight"),
    (r"\.ln_(\d)\.", r".layer_norm\1."),
    (r"\.attn\.", ".self_attn."),
    (r"\.c_fc\.", ".fc1."),
    (r"\.c_proj\.", ".fc2."),
)


def build_clip_config(path: Path) -> CLIPConfig | None:
    """Describe an open_clip model in transformers' terms.

    Args:
        path: An `open_clip_config.json`.

    Returns:
        The config, or `None` unless the model is a ViT with CLIP's own text transformer.
    """
    stored, vision = read_json(path)["model_cfg"], convert_open_clip_config(path).model_args
    text = stored.get("text_cfg")
    if not vision or not text or any(value and key not in _TEXT_DEFAULTS for key, value in text.items()):
        return None
    text = _TEXT_DEFAULTS | text

    def build_tower_config(width: int, depth: int, head_count: int, mlp_ratio: float) -> dict[str, object]:
        sizes = {"hidden_size": width, "intermediate_size": int(width * mlp_ratio), "num_hidden_layers": depth}
        return {**sizes, "num_attention_heads": head_count, "hidden_act": vision["act_layer"]}

    vision_config = build_tower_config(vision["embed_dim"], vision["depth"], vision["num_heads"], vision["mlp_ratio"])
    vision_config |= {"image_size": vision["img_size"], "patch_size": vision["patch_size"]}
    text_config = build_tower_config(text["width"], text["layers"], text["heads"], text["mlp_ratio"])
    text_config |= {"vocab_size": text["vocab_size"], "max_position_embeddings": text["context_length"]}
    text_config |= {"bos_token_id": 0, "eos_token_id": _ARGMAX_EOS_TOKEN_ID}
    return CLIPConfig(
        vision_config=vision_config,
        text_config=text_config,
        projection_dim=stored["embed_dim"],
        architectures=[CLIPModel.__name__],
    )


def _convert_weights(stored: Weights) -> Weights:
    weights: Weights = {}
    for key, tensor in stored.items():
        for pattern, replacement in _KEY_RULES:
            key = re.sub(pattern, replacement, key)
        if "in_proj_" in key:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            weights |= {key.replace("in_proj_", f"{name}_proj."): part.clone() for name, part in parts}
        else:
            weights[key] = tensor.T.contiguous() if key.endswith("_projection.weight") else tensor
    return weights


def load_open_clip_model(
    name: str | Path, config_path: Path, config: CLIPConfig, revision: str | None
) -> tuple[CLIPModel, list[str]]:
    """Load and convert the weights.

    Args:
        name: A directory or a Hub id.
        config_path: The result of `find_open_clip_config`.
        config: The result of `build_clip_config`.
        revision: The Hub revision.

    Returns:
        The fp32 model, and the keys that the repository has no weights for.
    """
    weights = _convert_weights(read_weights(find_open_clip_weights(name, revision)))
    model, loading_info = CLIPModel.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if unexpected_keys := sorted(loading_info["unexpected_keys"]):
        keys = format_truncated_list(unexpected_keys)
        raise RoliError(f"{name} has the unexpected keys {keys}, which {config_path.name} omits. Use another model.")
    model.config.name_or_path = str(name)
    return model, sorted(loading_info["missing_keys"])
