"""From a model's name to a model that is ready to train."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import nn
from transformers import BaseImageProcessor, PreTrainedModel

from hf_roli.data.class_names import build_placeholder_labels, match_class_ids
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec, Size
from hf_roli.modeling import loading
from hf_roli.modeling.classifier import Classifier
from hf_roli.modeling.downsampling import set_input_size
from hf_roli.modeling.families import get_family, resize_model
from hf_roli.modeling.provenance import TrainingProvenance, get_provenance, set_provenance
from hf_roli.modeling.torch_module import (
    ModuleClassifier,
    unwrap_peft_model,
)
from hf_roli.modeling.zero_shot import ZeroShotClassifier
from hf_roli.runs.checkpoints import find_checkpoint
from hf_roli.runs.directory import RunDirectory
from hf_roli.runs.loading import find_run_directory, load_run
from hf_roli.runs.metadata import PretrainingMetadata, RunMetadata
from hf_roli.trainer.arguments import AdversarialTrainingArguments
from hf_roli.trainer.plain_modules import copy_plain_module
from hf_roli.trainer.pretext.checkpoint import read_backbone_tensor_names
from hf_roli.trainer.recipes import RECIPES
from hf_roli.tuners.methods import METHODS, apply_method
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

# Maps the attacked size to the side of the backbone's input.
InputSizeChooser = Callable[[Size], int]


def prepare_model(
    name: str | Path | nn.Module,
    labels: Sequence[str] | None,
    method: str | PeftConfig,
    args: AdversarialTrainingArguments,
    *,
    prompt_template: str | None = None,
    image_shape: Sequence[int] | None = None,
) -> tuple[PreTrainedModel | PeftModel, BaseImageProcessor]:
    """Load a model and apply a method. A saved adapter keeps its own method.

    A model whose classes are `labels`, in any order, keeps its head, its class ids and its preprocessing. Any other
    gets a new head.

    Args:
        name: A Hub id, a model directory, a run directory or `random:NAME`. Or a torch module from `[0, 1]` pixels to
            logits, which is copied with its head.
        labels: The class names, or `None` for pretraining.
        method: One of the values of `--method`, or any peft config. Its `target_modules` default to those of `lora`.
        args: The recipe, which places LoRA, the seed of the new parameters, and the checkpoint to resume from.
        prompt_template: Makes the head of CLIP or SigLIP from text: a sentence with `{}` for the class name.
        image_shape: The (channels, height, width) of an image that a torch module accepts. Default: a square of
            `args.image_size`, or of 224 px.

    Returns:
        The model and its image processor.
    """
    resume = args.resume_from_checkpoint
    checkpoint = find_checkpoint(resume, str(args.output_dir)) if resume else None
    with fork_seeded_rng(args.seed, torch.device("cpu")):
        if isinstance(name, nn.Module):
            model = copy_plain_module(name, labels, prompt_template, image_shape, args.image_size)
            processor = loading.read_pixel_spec(model).to_processor()
        else:
            if loading.is_random_init(name) and (isinstance(method, PeftConfig) or METHODS.get(method)):
                raise RoliError(
                    f"{name} has random weights, so no adapter could be loaded onto it again. Use --method full."
                )
            directory = find_run_directory(name)
            if directory and RunDirectory(directory).has_adapter:
                model = _load_trainable_adapter(name, directory, labels, prompt_template, args)
            else:
                keeps_text_tower = labels is None and is_zero_shot_pretraining(name, args)
                model = _load_with_head(name, directory, labels, prompt_template, keeps_text_tower)
            processor = loading.load_processor(directory or name)
        if not isinstance(model, PeftModel):
            model = _apply_method(model, method, args, checkpoint)
    if checkpoint:
        _adopt_checkpoint_metadata(model, checkpoint, labels)
    return model, processor


def is_zero_shot_pretraining(name: str | Path, args: AdversarialTrainingArguments) -> bool:
    """Decide whether pretraining keeps a model's text tower.

    Args:
        name: The model, as `prepare_model` takes it.
        args: The pretext task, and the checkpoint to resume from, whose run continues as it began.

    Returns:
        Whether it is CLIP or SigLIP under the embedding task, which alone keeps the two towers aligned.
    """
    if resume := args.resume_from_checkpoint:
        return PretrainingMetadata.read(find_checkpoint(resume, str(args.output_dir))).is_zero_shot
    if getattr(args, "task", None) != "embedding" or RunDirectory(find_run_directory(name) or name).has_adapter:
        return False
    return loading.read_zero_shot_config(name) is not None


def _apply_method(
    model: PreTrainedModel, method: str | PeftConfig, args: AdversarialTrainingArguments, checkpoint: Path | None
) -> PreTrainedModel | PeftModel:
    if method == "linear" and isinstance(model, ZeroShotClassifier) and model.config.prompt_template:
        raise RoliError(
            "method='linear' trains only the head, which prompt_template computes from text. Use another method, or "
            "leave prompt_template unset."
        )
    if checkpoint and RunDirectory(checkpoint).has_adapter:
        stored = PeftConfig.from_pretrained(checkpoint)
        if isinstance(method, PeftConfig) or method == "lora" or METHODS.get(method) is type(stored):
            # A resumed run keeps its rank, its dropout and the modules that it trains.
            return get_peft_model(model, replace(stored, inference_mode=False))
    stored_names = read_backbone_tensor_names(checkpoint) if checkpoint else []
    return apply_method(model, method, all_layers=RECIPES[args.recipe].is_adaptive, stored_names=stored_names)


def _has_same_classes(model_labels: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether the names correspond one to one. A match by position is no evidence that the head knows the classes."""
    if len(labels) != len(model_labels) or list(model_labels) == build_placeholder_labels(len(labels)):
        return False
    if all(map(str.isdecimal, labels)) and not any(name[:1].isdecimal() for name in model_labels):
        return False
    try:
        return len(set(match_class_ids(labels, range(len(labels)), model_labels).values())) == len(labels)
    except RoliError:
        return False


def _load_with_head(
    name: str | Path,
    directory: Path | None,
    labels: Sequence[str] | None,
    prompt_template: str | None,
    keeps_text_tower: bool,
) -> PreTrainedModel:
    if RunDirectory(name).has_adapter:
        raise RoliError(f"{name} is an adapter that hf_roli did not train. Pass its base model.")
    if directory and RunMetadata.read(directory).module_class:
        load_run(directory)  # Raises the error that asks for the module.
    config = loading.read_zero_shot_config(name)
    if keeps_text_tower or prompt_template is not None or (labels and getattr(config, "prompt_template", None)):
        return _load_zero_shot(name, directory, labels, prompt_template)
    if config is not None and labels is not None:
        logger.info(f"{name} gets a new head. With --prompt_template, training starts from its zero-shot classifier.")
    has_trained_head = labels is not None and _has_same_classes(loading.read_saved_labels(name), labels)
    if has_trained_head:
        logger.info(f"{name} has the dataset's classes, so it keeps its head, its class ids and its preprocessing.")
    model = loading.load_model(name, None if has_trained_head else labels or build_placeholder_labels(2))
    if directory is None:
        loading.check_single_label(model)
    spec = RunMetadata.read(directory).pixels if directory and has_trained_head else None
    splits = RunDirectory(directory or name).read_splits()
    set_provenance(model, TrainingProvenance(splits, spec=spec, has_trained_head=has_trained_head))
    return model


def _load_zero_shot(
    name: str | Path, directory: Path | None, labels: Sequence[str] | None, prompt_template: str | None
) -> ZeroShotClassifier:
    model = loading.load_zero_shot_model(name)
    if labels is not None:
        model.set_classes(labels, prompt_template)
    spec = RunMetadata.read(directory).pixels if directory and labels is not None else None
    splits = RunDirectory(directory or name).read_splits()
    set_provenance(model, TrainingProvenance(splits, spec=spec, has_trained_head=labels is not None))
    return model


def _load_trainable_adapter(
    name: str | Path,
    directory: Path,
    labels: Sequence[str] | None,
    prompt_template: str | None,
    args: AdversarialTrainingArguments,
) -> PeftModel:
    if labels is None:
        raise RoliError(f"{name} is an adapter. Pretrain its base model, or the output of hf-roli export.")
    run = RunMetadata.read(directory)
    if prompt_template not in (None, run.prompt_template):
        raise RoliError(
            f"The adapter {name} was trained with prompt_template={run.prompt_template!r}, not {prompt_template!r}. "
            "Leave it unset, or start from the output of hf-roli export."
        )
    if list(labels) != run.labels and not _has_same_classes(run.labels, labels):
        raise RoliError(
            f"The adapter {name} has the classes {format_truncated_list(run.labels)}, but the dataset has "
            f"{format_truncated_list(labels)}. Start from its base model, or from the output of hf-roli export."
        )
    logger.info(f"Training continues from the {run.method} adapter {name}, and keeps its head.")
    if args.threat != run.threat:
        logger.warning(f"The adapter was trained against {run.threat}, and is now trained against {args.threat}.")
    model = load_run(directory, trainable=True).model
    set_provenance(model, replace(get_provenance(model), has_trained_head=True))
    return model


def _adopt_checkpoint_metadata(model: PreTrainedModel, checkpoint: Path, labels: Sequence[str] | None) -> None:
    """The checkpoint's weights belong to its class order and preprocessing, whatever a new run would choose."""
    stored = (PretrainingMetadata if labels is None else RunMetadata).read(checkpoint)
    if isinstance(stored, RunMetadata) and _has_same_classes(stored.labels, labels or ()):
        loading.set_labels(model, stored.labels)
    set_provenance(model, replace(get_provenance(model), checkpoint_spec=stored.pixels))


def check_checkpoint_matches(classifier: Classifier, checkpoint: Path) -> None:
    """Raise a `RoliError` if `checkpoint` was trained with other class ids or preprocessing than `classifier` has."""
    stored = RunMetadata.read(checkpoint)
    for name, expected, actual in (
        ("labels", stored.labels, classifier.labels),
        ("pixels", stored.pixels, classifier.spec),
    ):
        if actual != expected:
            raise RoliError(
                f"{checkpoint} was trained with other {name} than this trainer has. Use the same classes, and set "
                "resume_from_checkpoint in the arguments of prepare_model, which then restores both."
            )


def build_classifier(
    model: PreTrainedModel,
    processor: BaseImageProcessor | None,
    images: ImageDataset,
    image_size: int | None,
    choose_input_size: InputSizeChooser | None = None,
) -> Classifier:
    """Give a model its class names and input size. The arguments are those of `fit_to_images`.

    A model that names the dataset's classes keeps its class ids, so convert the labels with `match_classes`.
    """
    loading.check_transformers_model(model)
    model_labels = loading.get_labels(model)
    labels = images.names or model_labels
    if len(set(images.labels)) < 2:
        only = dict(enumerate(labels)).get(images.labels[0], images.labels[0])
        raise RoliError(f"The training images have one class, {only}, and a classifier needs two or more.")
    if len(labels) != len(model_labels):
        remedy = f"Load the model with num_labels={len(labels)} and ignore_mismatched_sizes=True"
        if isinstance(unwrap_peft_model(model), ModuleClassifier):
            remedy = f"Give the module's last layer {len(labels)} outputs"
        raise RoliError(
            f"The dataset has {len(labels)} classes, but the model's head has {len(model_labels)}. {remedy}."
        )
    provenance = get_provenance(model)
    if provenance.has_trained_head or _has_same_classes(model_labels, labels):
        labels = model_labels
    if not provenance.has_trained_head and _was_saved_with_classes(model, labels):
        set_provenance(model, replace(provenance, has_trained_head=True))
    loading.set_labels(model, labels)
    return Classifier(model, fit_to_images(model, processor, images, image_size, choose_input_size), labels)


def _was_saved_with_classes(model: PreTrainedModel, labels: list[str]) -> bool:
    """Tell a trained head from a new one that was named when the user loaded the model."""
    name, revision = loading.get_origin(model)
    # The model is in memory, so its files need not exist any more.
    with suppress(RoliError):
        if name and labels != build_placeholder_labels(len(labels)):
            return loading.read_saved_labels(name, revision) == labels == loading.get_labels(model)
    return False


def fit_to_images(
    model: PreTrainedModel,
    processor: BaseImageProcessor | None,
    images: ImageDataset,
    image_size: int | None,
    choose_input_size: InputSizeChooser | None = None,
) -> PixelSpec:
    """Resolve the attacked size, and resize the model in place to its input size.

    Args:
        model: A transformers or peft model.
        processor: Its image processor, or `None` to load it.
        images: The training images.
        image_size: The backbone's input size, at which photos are also attacked. `None` means the processor's.
        choose_input_size: Maps the attacked size to the side of the backbone's input. It is not called with an
            `image_size`, a trained head, a checkpoint to resume from, or a model that may accept only its own size.

    Returns:
        The preprocessing of the run.
    """
    provenance = get_provenance(model)
    spec = provenance.checkpoint_spec or (provenance.spec if provenance.has_trained_head else None)
    if spec is None or (not provenance.checkpoint_spec and image_size and spec.input_size != (image_size, image_size)):
        keeps_geometry = images.is_normalized or provenance.has_trained_head
        spec = loading.read_pixel_spec(model, processor, compare=keeps_geometry)
        size = (image_size, image_size) if image_size else spec.input_size
        if images.is_normalized:
            # pixel_values have been through the processor's own resizing, which later images must get too.
            spec = replace(spec, input_size=size, upsamples_like_processor=False)
        elif isinstance(unwrap_peft_model(model), ModuleClassifier) and not image_size:
            return spec
        elif not keeps_geometry or size != spec.input_size:
            spec = spec.for_photos(size)
        spec = images.resolve_pixel_spec(spec)
        is_resizable = size[0] == size[1] and get_family(model).is_known
        if choose_input_size and is_resizable and not (image_size or provenance.has_trained_head):
            spec = set_input_size(model, spec, choose_input_size(spec.attack_size))
    # 16-bit weights would round away small updates; mixed precision is the trainer's job.
    resize_model(model.float(), spec.input_size)
    return spec
