"""Convert a published checkpoint to a timm model in transformers' wrapper, with strict key matching."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import timm
import torch
from timm.data import ImageNetInfo
from transformers import PreTrainedModel, TimmWrapperConfig, TimmWrapperForImageClassification, TimmWrapperModel

from hf_roli.data.class_names import build_placeholder_labels
from hf_roli.modeling.conversion.checkpoint_file import Weights, read_weights
from hf_roli.modeling.conversion.sources import SOURCES, CheckpointSource, Statistics
from hf_roli.utils.errors import RoliError, check_choice, format_truncated_list
from hf_roli.utils.logging import logger

ACTIVATIONS = ("relu", "gelu", "quick_gelu", "silu")
_WRAPPER_PREFIX = re.compile(r"^((module|model|base_model|_orig_mod)\.)+")
_STATISTICS_KEYS = (("normalizer.new_mean", "normalizer.new_std"), ("normalize.mean", "normalize.std"))
_HEAD_WEIGHT_KEYS = ("head.weight", "head.fc.weight", "fc.weight")


def import_checkpoint(
    path: Path,
    source_name: str,
    *,
    architecture: str | None = None,
    activation: str | None = None,
    statistics: Statistics | None = None,
) -> PreTrainedModel:
    """Convert a published checkpoint.

    Args:
        path: The checkpoint file.
        source_name: Its publisher, a key of `SOURCES`.
        architecture: The timm architecture, or `None` to detect it from the keys and shapes.
        activation: One of `ACTIVATIONS`, or `None` for the publisher's default.
        statistics: The normalization mean and std, if neither the file nor the source defines them.

    Returns:
        The model, with its preprocessing in its config. It is a bare backbone if the file has no head.
    """
    check_choice("--source", source_name, SOURCES)
    check_choice("--activation", activation or "relu", ACTIVATIONS)
    if architecture and not timm.is_model(architecture):
        raise RoliError(f"timm has no architecture {architecture}. Omit --architecture to detect it.")
    source = SOURCES[source_name]
    source = next((s for pattern, s in source.by_filename.items() if re.match(pattern, path.name)), source)

    weights = _strip_wrapper_prefixes(read_weights(path))
    mean, std = _pop_statistics(weights, statistics, source)
    weights = _select_and_rename_keys(weights, source)
    num_labels = next((len(weights[key]) for key in _HEAD_WEIGHT_KEYS if key in weights), 0)
    candidates = (architecture,) if architecture else source.architectures
    architecture, weights, default_size = _match_architecture(path, weights, candidates, num_labels)

    activation = activation or source.activations.get(architecture)
    if activation is None and architecture.startswith(source.ambiguous_activation_prefixes):
        raise RoliError(
            f"{source_name} files of {architecture} differ in their activation, which the weights do not record. "
            f"Check the publisher's documentation, and pass --activation with one of {', '.join(ACTIVATIONS)}."
        )
    size = source.size or default_size
    preprocessing = {"input_size": [3, size, size], "interpolation": source.interpolation, "crop_pct": source.crop_pct}
    config = TimmWrapperConfig(
        architecture=architecture,
        model_args={"act_layer": activation} if activation else None,
        pretrained_cfg={**preprocessing, "mean": list(mean), "std": list(std)},
    )
    if num_labels:
        config.id2label = dict(enumerate(_build_class_names(num_labels)))
    model = (TimmWrapperForImageClassification if num_labels else TimmWrapperModel)(config)
    model.timm_model.load_state_dict(weights)
    logger.info(
        f"{architecture} with {num_labels or 'no'} classes, at {size} px, with {activation or 'default activation'}; "
        f"mean {', '.join(f'{v:.4g}' for v in mean)} and std {', '.join(f'{v:.4g}' for v in std)}."
    )
    return model.eval()


def _strip_wrapper_prefixes(stored: Weights) -> Weights:
    weights = {_WRAPPER_PREFIX.sub("", key): tensor for key, tensor in stored.items()}
    if len(weights) < len(stored):
        raise RoliError("The checkpoint contains more than one model. Save one model's state dict to its own file.")
    return weights


def _pop_statistics(weights: Weights, requested: Statistics | None, source: CheckpointSource) -> Statistics:
    """Resolve the normalization mean and std, and remove them from `weights` if they are stored there."""
    for keys in _STATISTICS_KEYS:
        if all(key in weights for key in keys):
            mean, std = (tuple(weights.pop(key).flatten().tolist()) for key in keys)
            if requested and not torch.allclose(torch.tensor(requested), torch.tensor([mean, std]), atol=1e-3):
                raise RoliError("--mean and --std differ from the checkpoint's normalization statistics. Omit them.")
            return mean, std
    if statistics := requested or source.statistics:
        return statistics
    raise RoliError(
        "The checkpoint has no normalization statistics, but the model may still expect normalized input. "
        "Check the publisher's documentation, and pass --mean and --std."
    )


def _select_and_rename_keys(weights: Weights, source: CheckpointSource) -> Weights:
    # In a full CLIP checkpoint, the text tower uses the keys that the image tower uses in a vision-only one.
    text_prefixes = ("transformer.", "positional_embedding") if "visual.class_embedding" in weights else ()
    unused = [key for key in weights if re.fullmatch(source.unused_keys, key) or key.startswith(text_prefixes)]
    if unused:
        logger.info(f"The classifier does not use {format_truncated_list(unused, 3)}.")

    def rename_key(key: str) -> str:
        for pattern, replacement in source.renames:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename_key(key): weights[key] for key in weights if key not in unused}


def _match_architecture(
    path: Path, weights: Weights, architectures: tuple[str, ...], num_labels: int
) -> tuple[str, Weights, int]:
    """Return the matching architecture, the weights under its keys, and its default input size."""
    closest: tuple[int, str, dict[str, list[str]]] | None = None
    for architecture in architectures:
        with torch.device("meta"):
            model = timm.create_model(architecture, num_classes=num_labels)
        converted = _convert_to_timm_layout(weights, model)
        expected = {key: tensor.shape for key, tensor in model.state_dict().items()}
        # `num_batches_tracked` does not affect the logits, and older files lack it.
        converted = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | converted
        mismatches = {
            "lacks": [key for key in expected if key not in converted],
            "has the unexpected keys": [key for key in converted if key not in expected],
            "has a shape mismatch in": [k for k in expected if k in converted and converted[k].shape != expected[k]],
        }
        if not (count := sum(map(len, mismatches.values()))):
            return architecture, converted, model.pretrained_cfg["input_size"][-1]
        if closest is None or count < closest[0]:
            closest = count, architecture, mismatches
    assert closest is not None
    details = "; ".join(f"it {problem} {format_truncated_list(keys)}" for problem, keys in closest[2].items() if keys)
    raise RoliError(f"{path} does not match the closest architecture, {closest[1]}: {details}. Check --source.")


def _convert_to_timm_layout(weights: Weights, model: torch.nn.Module) -> Weights:
    """Apply timm's converter for older layouts, unless it drops or resamples a tensor."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    # The converter raises arbitrary errors on another architecture's weights.
    with suppress(Exception):
        converted: Weights = convert(dict(weights), model) if convert else weights
        if sorted(map(torch.numel, converted.values())) == sorted(map(torch.numel, weights.values())):
            return converted
    return weights


def _build_class_names(count: int) -> list[str]:
    """In every source, a head with 1,000 classes is ImageNet's."""
    if count != 1000:
        return build_placeholder_labels(count)
    imagenet = ImageNetInfo()
    return [imagenet.index_to_description(index) for index in range(count)]
