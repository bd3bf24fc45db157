"""Load a transformers model from a directory or the Hub, and reject checkpoints with missing weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoTokenizer,
    BaseImageProcessor,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_roli.data.class_names import build_binary_labels, build_label_maps, build_placeholder_labels
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.modeling.backbones import convert_backbone_config, has_classification_class, load_backbone_classifier
from hf_roli.modeling.conversion.open_clip import convert_open_clip_config, find_open_clip_config, load_open_clip_tower
from hf_roli.modeling.conversion.open_clip_model import build_clip_config, load_open_clip_model
from hf_roli.modeling.heads import find_logit_layers, list_head_names
from hf_roli.modeling.random_init import RANDOM_INIT_PREFIX, SMALL_RESNETS, build_random_model
from hf_roli.modeling.torch_module import ModuleClassifier, expand_single_logit, is_plain_module, unwrap_peft_model
from hf_roli.modeling.zero_shot import ZERO_SHOT_ARCHITECTURES, ZeroShotClassifier, find_zero_shot_model
from hf_roli.utils.errors import RoliError, format_first_line, format_truncated_list
from hf_roli.utils.files import is_valid_hub_id


@contextmanager
def translate_loading_errors(name: str | Path) -> Iterator[None]:
    """Raise loading errors as a one-line `RoliError`, and silence transformers' warnings about weights.

    Args:
        name: The directory or Hub id that is loaded inside the context.
    """
    is_local = Path(name).exists()
    if not is_local and not is_valid_hub_id(name):
        raise RoliError(f"The model directory {name} does not exist. Check the path.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except RoliError:
        raise
    except Exception as error:  # transformers, safetensors and the Hub client share no error class.
        origin = "" if is_local else " from the Hub (it is not a local directory)"
        raise RoliError(f"Cannot load the model {name}{origin}: {format_first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_processor(name: str | Path) -> BaseImageProcessor:
    """Load a model's image processor.

    Args:
        name: A model directory, a Hub id or `random:NAME`.

    Returns:
        The processor.
    """
    name = str(name).removeprefix(RANDOM_INIT_PREFIX)
    if name in SMALL_RESNETS:
        size = {"height": 32, "width": 32}
        return transformers.ViTImageProcessor(size=size, image_mean=[0.5] * 3, image_std=[0.25] * 3)
    with translate_loading_errors(name):
        if path := find_open_clip_config(name):
            return transformers.TimmWrapperImageProcessor(convert_open_clip_config(path).pretrained_cfg)
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def read_pixel_spec(
    model: PreTrainedModel, processor: BaseImageProcessor | None = None, *, compare: bool = True
) -> PixelSpec:
    """Reproduce a model's own preprocessing, or raise a `RoliError`.

    Args:
        model: A transformers or peft image classification model.
        processor: Its image processor, or `None` to load it.
        compare: Whether to verify the resizing and the crop, which a caller that replaces both can skip.

    Returns:
        A spec whose `attack_size` equals its `input_size`.
    """
    if isinstance(base := unwrap_peft_model(model), ModuleClassifier):
        return base.pixel_spec
    config, name = getattr(model.config, "vision_config", model.config), model.config.model_type
    if model.main_input_name == "input_ids":
        raise RoliError(f"A {name} model takes input_ids, which an attack on pixels cannot perturb. Use another model.")
    channel_count = getattr(getattr(model, "timm_model", None), "in_chans", getattr(config, "num_channels", 3))
    if channel_count not in (1, 3):
        raise RoliError(f"This {name} model has num_channels={channel_count}. Use one for grayscale or RGB images.")
    processor = processor or load_processor(model.config.name_or_path)
    return PixelSpec.from_processor(processor, channel_count, compare=compare)


def load_model(
    name: str | Path,
    labels: Sequence[str] | None = None,
    revision: str | None = None,
    *,
    has_single_logit: bool = False,
) -> PreTrainedModel:
    """Load an image classification model in fp32.

    Args:
        name: A model directory, a Hub id or `random:NAME`.
        labels: The class names of a new, randomly initialized head. `None` keeps the saved head.
        revision: The Hub revision.
        has_single_logit: Whether the new head has one logit for its two classes.

    Returns:
        The model.
    """
    label_maps = {} if labels is None else build_label_maps(labels[1:] if has_single_logit else labels)
    if is_random_init(name):
        if labels is None:
            raise RoliError(f"{name} has random weights. Train it with hf-roli train or pretrain.")
        with translate_loading_errors(architecture := str(name).removeprefix(RANDOM_INIT_PREFIX)):
            return build_random_model(architecture, label_maps)
    with translate_loading_errors(name):
        if path := find_open_clip_config(name, revision):
            model, missing_keys = load_open_clip_tower(name, path, label_maps, revision)
        else:
            model, missing_keys = _load_pretrained(name, label_maps, revision)
    head = list_head_names(model)
    if backbone_keys := [key for key in missing_keys if key not in head]:
        raise RoliError(f"The checkpoint {name} lacks the weights {format_truncated_list(backbone_keys)}.")
    if labels is None and missing_keys:
        raise RoliError(f"{name} is a backbone with no classification head. Train one with hf-roli train.")
    if labels is not None:
        set_labels(model, labels)
        # `from_pretrained` keeps a head whose shape matches, although it was trained for other classes.
        for layer in find_logit_layers(model).values():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                torch.nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    torch.nn.init.zeros_(layer.bias)
    _record_revision(model, revision, path)
    return model


def _record_revision(model: PreTrainedModel, revision: str | None, open_clip_config: Path | None) -> None:
    """transformers does not store the revision, and `main` may later point to another commit."""
    # The cache names the directory of a snapshot by its commit.
    model.loaded_revision = open_clip_config.parent.name if open_clip_config else revision or get_origin(model)[1]


def _load_pretrained(
    name: str | Path, label_maps: Mapping[str, object], revision: str | None
) -> tuple[PreTrainedModel, list[str]]:
    """Return the model, and the keys that the checkpoint has no weights for."""
    stored = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if not has_classification_class(config := convert_backbone_config(stored)):
        return load_backbone_classifier(name, config, label_maps, revision)
    options = {**label_maps, "ignore_mismatched_sizes": True} if label_maps else {}
    if config is not stored:
        config.update(label_maps)
        options = {"config": config}
    model, loading_info = AutoModelForImageClassification.from_pretrained(
        name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    return model, sorted([*loading_info["missing_keys"], *(entry[0] for entry in loading_info["mismatched_keys"])])


def read_zero_shot_config(name: str | Path, revision: str | None = None) -> PreTrainedConfig | None:
    """Recognize a CLIP or SigLIP model that has both towers, without loading its weights.

    Args:
        name: A model directory, a Hub id or `random:NAME`.
        revision: The Hub revision.

    Returns:
        Its config, or `None` for any other model.
    """
    if is_random_init(name):
        return None
    with translate_loading_errors(name):
        if path := find_open_clip_config(name, revision):
            return build_clip_config(path)
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    # SigLIP 2's fixed-resolution repositories name no architecture class.
    architectures = config.architectures or [f"{type(config).__name__.removesuffix('Config')}Model"]
    return config if architectures[0] in ZERO_SHOT_ARCHITECTURES else None


def load_zero_shot_model(name: str | Path, revision: str | None = None) -> ZeroShotClassifier:
    """Load CLIP or SigLIP in fp32.

    Args:
        name: A model directory or a Hub id.
        revision: The Hub revision.

    Returns:
        The model, with the classes that it was fine-tuned on. Any other has none until `set_classes` is called.
    """
    if (config := read_zero_shot_config(name, revision)) is None:
        raise RoliError(
            f"prompt_template requires a CLIP or SigLIP model with a text tower (from open_clip: a ViT), and "
            f"model={str(name)!r} is not one. Leave prompt_template unset."
        )
    with translate_loading_errors(name):
        if path := find_open_clip_config(name, revision):
            whole, missing_keys = load_open_clip_model(name, path, config, revision)
        else:
            whole, loading_info = AutoModel.from_pretrained(
                name, revision=revision, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys:
        raise RoliError(f"The checkpoint {name} lacks the weights {format_truncated_list(missing_keys)}.")
    model = build_zero_shot_model(whole, revision)
    model.vision_model.embeddings.patch_embedding.requires_grad_(False)
    _record_revision(model, revision, path)
    return model


def build_zero_shot_model(whole: PreTrainedModel, revision: str | None = None) -> ZeroShotClassifier:
    """Make a classifier of a `CLIPModel` or a `SiglipModel`, with the tokenizer that was saved with it.

    Args:
        whole: The model, which is not modified.
        revision: The Hub revision.

    Returns:
        The classifier, as `load_zero_shot_model` describes it.
    """
    name, config = whole.config.name_or_path, whole.config
    with translate_loading_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=False)
    # Without its files, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise RoliError(f"{name} has no tokenizer files, which a zero-shot model needs. Save its tokenizer there.")
    model = ZeroShotClassifier(whole, tokenizer)
    if prompt_template := getattr(config, "prompt_template", None):
        model.set_classes(_list_labels(config), prompt_template)
    return model


def read_saved_labels(name: str | Path, revision: str | None = None) -> list[str]:
    """Read the class names of a saved model, without its weights.

    Args:
        name: A model directory, a Hub id or `random:NAME`.
        revision: The Hub revision.

    Returns:
        The names, in the order of the logits. Empty for a model that was saved as a backbone.
    """
    if is_random_init(name):
        return []
    with translate_loading_errors(name):
        if find_open_clip_config(name, revision):
            return []
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    # timm's own repositories name no architecture class.
    if config.architectures and not any("ForImageClassification" in each for each in config.architectures):
        return []
    return _list_labels(config)


def check_transformers_model(model: object) -> None:
    """Raise a `RoliError` unless a model has the config and the outputs that training needs.

    Args:
        model: The trainer's `model` argument.
    """
    if is_plain_module(model) or not isinstance(model, torch.nn.Module):
        raise RoliError(
            f"model must be a transformers image classifier, or a peft model around one; got {type(model).__name__}. "
            "Load one with hf_roli.prepare_model."
        )


def get_logits(output: object) -> torch.Tensor:
    """Get the logits of a forward pass, or raise a `RoliError`.

    Args:
        output: The output of a transformers model.

    Returns:
        Shape `(batch, classes)`. A single logit becomes two.
    """
    logits: torch.Tensor | None = getattr(output, "logits", None)
    if logits is None:
        raise RoliError(f"The model returns a {type(output).__name__}, which has no `logits`. Use another model.")
    return expand_single_logit(logits)


def check_single_label(model: PreTrainedModel) -> None:
    """Raise a `RoliError` unless the model's prediction is its largest logit.

    Args:
        model: A transformers or peft image classification model.
    """
    problem_type = getattr(model.config, "problem_type", None)
    # transformers trains a single logit with the binary cross-entropy under this name.
    is_binary = problem_type == "multi_label_classification" and has_single_logit(model)
    if problem_type not in (None, "single_label_classification") and not is_binary:
        raise RoliError(
            f"{model.config.name_or_path or 'The model'} has problem_type={problem_type!r}, but multi-label and "
            "regression models are not supported. Use a classifier with one class per image, or a backbone."
        )


def is_random_init(name: str | Path) -> bool:
    """Check for the prefix `random:`.

    Args:
        name: A model directory, a Hub id or `random:NAME`.

    Returns:
        Whether it names a randomly initialized model.
    """
    return str(name).startswith(RANDOM_INIT_PREFIX)


def get_labels(model: PreTrainedModel) -> list[str]:
    """Read the class names from a model's config.

    Args:
        model: A transformers or peft image classification model.

    Returns:
        The names, in the order of the logits.
    """
    return _list_labels(model.config)


def has_single_logit(model: PreTrainedModel) -> bool:
    """Return whether the transformers or peft `model` tells two classes apart by the sign of one logit."""
    return getattr(model.config, "num_labels", None) == 1


def set_labels(model: PreTrainedModel, labels: Sequence[str]) -> None:
    """Name a model's classes. A zero-shot model computes its head from them.

    Args:
        model: A transformers or peft image classification model.
        labels: The class names, in the order of the logits.
    """
    if (zero_shot := find_zero_shot_model(model)) is None:
        model.config.update(build_label_maps(labels, has_single_logit=has_single_logit(model)))
    elif list(labels) != get_labels(model):
        zero_shot.set_classes(labels)


def _list_labels(config: PreTrainedConfig) -> list[str]:
    # PVT's config has no default names.
    names = config.id2label or build_placeholder_labels(config.num_labels)
    if config.num_labels == 1:
        return build_binary_labels(str(names[0]), getattr(config, "negative_label", None))
    return [str(names[index]) for index in range(config.num_labels)]


def get_origin(model: PreTrainedModel) -> tuple[str | None, str | None]:
    """Find where a model was loaded from.

    Args:
        model: A transformers or peft image classification model.

    Returns:
        Its absolute directory and `None`; or its Hub id and commit (the loaded one, else the cached `main`); or two
        `None` values for a randomly initialized model.
    """
    name = model.config.name_or_path
    if not name or is_random_init(name):
        return None, None
    if Path(name).exists():
        return str(Path(name).resolve()), None
    if revision := getattr(model, "loaded_revision", None):
        return name, revision
    cached = try_to_load_from_cache(name, "config.json")
    return name, Path(cached).parent.name if isinstance(cached, str) else None
