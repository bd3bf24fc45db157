"""Converts the `model` argument to one pixels-to-logits module with its class names and attacked size."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedModel

from hf_roli.attacks.threat_models import EpsInput, NormInput, Threat, complete_threat_model
from hf_roli.data.class_names import build_placeholder_labels
from hf_roli.data.dataset import ImageDataset
from hf_roli.data.preprocessing import PixelSpec
from hf_roli.evaluation.ensemble import Ensemble
from hf_roli.evaluation.opaque_models import OpaqueModel
from hf_roli.evaluation.workers import get_distributed_state
from hf_roli.modeling.classifier import Classifier, get_device, needs_classes, with_zero_shot_classes
from hf_roli.modeling.loading import build_zero_shot_model, get_labels, get_origin, read_pixel_spec
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.torch_module import SingleLogitModule, count_logits, is_plain_module
from hf_roli.modeling.zero_shot import ZERO_SHOT_ARCHITECTURES, find_zero_shot_model, get_prompt_template
from hf_roli.runs.loading import load_classifier
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.utils.devices import get_default_device
from hf_roli.utils.errors import RoliError

type ModelSource = str | Path | nn.Module


@dataclass(frozen=True)
class EvaluationTarget:
    """The evaluated model.

    Args:
        module: Maps `[0, 1]` pixels to logits.
        labels: The class names, in the order of the logits.
        spec: Converts images to pixels at the attacked size.
        name: A Hub id or the last component of a path: results are uploaded, so it is never a local path.
        hub_commit: The commit of a model that was loaded by its Hub id.
        has_training_record: Whether the training images of every member are known.
        is_served_smoothed: Whether `module` is only the network of the smoothed classifier that the user serves.
    """

    module: nn.Module
    labels: list[str]
    spec: PixelSpec
    name: str
    hub_commit: str | None
    has_training_record: bool
    is_served_smoothed: bool


def load_models(
    model: ModelSource | Sequence[ModelSource], processor: BaseImageProcessor | None
) -> dict[str, nn.Module]:
    """Load the `model` argument of `evaluate_robustness`.

    Args:
        model: One model, or a list of ensemble members.
        processor: The image processor of transformers and peft models. `None` loads the one saved with the model.

    Returns:
        Pixels-to-logits fp32 modules by unique name. The names are hashed into the transfer attack's seeds.
    """
    if not (models := _list_sources(model)):
        raise RoliError(f"model={model!r} is empty. Pass at least one model.")
    names = [Path(source).resolve().name if isinstance(source, str | Path) else "model" for source in models]
    names = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, start=1)]
    return {name: _load_model(source, processor) for name, source in zip(names, models, strict=True)}


def _list_sources(model: ModelSource | Sequence[ModelSource]) -> list[ModelSource]:
    return list(model) if isinstance(model, list | tuple) else [cast(ModelSource, model)]


def _load_model(model: object, processor: BaseImageProcessor | None) -> nn.Module:
    if isinstance(model, str | Path):
        state = get_distributed_state()
        return load_classifier(model).to(state.device if state else get_default_device())
    if isinstance(model, SmoothedClassifier):
        return model.network
    if not isinstance(model, nn.Module):
        raise RoliError(f"model must be a directory, a Hub id or a torch module; got {type(model).__name__}.")
    if type(model).__name__ in ZERO_SHOT_ARCHITECTURES and isinstance(model, PreTrainedModel):
        model = build_zero_shot_model(model)
    is_transformers_model = not is_plain_module(model)
    if is_transformers_model and (spec := get_provenance(model).spec):
        return Classifier(model, spec, get_labels(model))
    if any(parameter.is_floating_point() and parameter.dtype != torch.float32 for parameter in model.parameters()):
        model = copy.deepcopy(model).float()
    return Classifier(model, read_pixel_spec(model, processor), get_labels(model)) if is_transformers_model else model


def resolve_threat_model(models: Mapping[str, nn.Module], norm: NormInput | None, eps: EpsInput) -> Threat:
    """Complete the threat model from the models' training settings.

    Args:
        models: The result of `load_models`.
        norm: The user's norm, or `None`.
        eps: The user's eps, or `None`.

    Returns:
        The threat model. A value that is neither given nor recorded is `ThreatModel`'s default.
    """
    trained = {provenance.threat for provenance in map(get_provenance, models.values()) if provenance.threat}
    return complete_threat_model(norm, eps, trained)


def build_target(
    models: Mapping[str, nn.Module],
    images: ImageDataset,
    source: ModelSource | Sequence[ModelSource] | None = None,
    prompt_template: str | None = None,
) -> EvaluationTarget:
    """Combine models into one module, and validate its output on one image.

    Args:
        models: The result of `load_models`. Several models form an ensemble.
        images: The evaluated split, which determines the attacked size unless training has.
        source: What `models` were loaded from or are saved as, which names them. Defaults to the modules.
        prompt_template: Gives each zero-shot model the classes of `images`. One that has none gets them in any case.

    Returns:
        The model to evaluate.
    """
    given = zip(models, _list_sources(source or []), strict=False)
    smoothed = {name: each for name, each in given if isinstance(each, SmoothedClassifier)}
    spec = _resolve_pixel_spec(list(models.values()), images, [each.spec for each in smoothed.values() if each.spec])
    # A new prompt brings the dataset's classes.
    given_labels = {name: each.labels for name, each in smoothed.items() if prompt_template is None}
    example = images.load_pixels(0, spec)[None]
    sources = _list_sources(source or [*models.values()])
    names, commits = zip(*map(_identify_model, models.values(), sources), strict=True)
    models = _set_zero_shot_classes(models, images, prompt_template)
    members = list(models.values())
    modules, labels = zip(
        *(_check_logits(name, model, example, given_labels.get(name)) for name, model in models.items()), strict=True
    )
    module = modules[0] if len(modules) == 1 else Ensemble(list(modules), list(labels), list(models))
    hub_commit = " + ".join(commits) if all(commits) else None
    has_training_record = all(get_provenance(member).splits.get("train") for member in members)
    templates = dict.fromkeys(filter(None, map(get_prompt_template, members)))
    name = " + ".join(names) + "".join(f' with the prompt "{template}"' for template in templates)
    is_served_smoothed = bool(smoothed) or any(get_provenance(member).sigma for member in members)
    return EvaluationTarget(module, labels[0], spec, name, hub_commit, has_training_record, is_served_smoothed)


def _set_zero_shot_classes(
    models: Mapping[str, nn.Module], images: ImageDataset, prompt_template: str | None
) -> dict[str, nn.Module]:
    if prompt_template is None:
        names = [name for name, model in models.items() if needs_classes(model)]
    else:
        # With no zero-shot member, the first one raises the error.
        names = [name for name, model in models.items() if find_zero_shot_model(model) is not None] or [*models]
    labels = images.names or []
    return {**models, **{name: with_zero_shot_classes(models[name], labels, prompt_template) for name in names}}


def _identify_model(model: nn.Module, source: ModelSource) -> tuple[str, str | None]:
    """Return a model's public name, and its Hub commit if its weights are known to be that commit's."""
    provenance = get_provenance(model)
    if isinstance(model, OpaqueModel):
        return model.display_name, model.revision
    if isinstance(source, Path) or (isinstance(source, str) and Path(source).exists()):
        return Path(source).resolve().name, None
    if not isinstance(model, Classifier):
        return type(model).__name__, None
    origin, commit = get_origin(model.model)
    if isinstance(source, str):
        # A run from the Hub is loaded from a snapshot directory, which is named after its commit.
        return source, provenance.directory.name if provenance.directory else commit
    if provenance.directory:
        return provenance.directory.name, None
    name = Path(origin).name if origin and Path(origin).is_absolute() else origin or type(model.model).__name__
    return f"{name}, fine-tuned" if provenance.threat else name, None


def _resolve_pixel_spec(models: list[nn.Module], images: ImageDataset, served_specs: list[PixelSpec]) -> PixelSpec:
    classifiers = [model for model in models if isinstance(model, Classifier)]
    # The attacked size is part of the threat model that training stored.
    if stored_specs := served_specs or [spec for model in models if (spec := get_provenance(model).spec)]:
        if len(sizes := {spec.attack_size for spec in stored_specs}) > 1:
            raise RoliError(f"An ensemble is attacked at one size, but its models were trained at {sorted(sizes)} px.")
        return stored_specs[0]
    if classifiers:
        return images.resolve_pixel_spec(classifiers[0].spec)
    size = images.get_common_size()
    if size is None or images.is_normalized:
        raise RoliError(
            "A plain torch module has no image processor, so it requires [0, 1] images of one size. Resize them in "
            "the dataset's transform."
        )
    first_image = images.get_image(0)
    channels = len(first_image) if isinstance(first_image, Tensor) and first_image.ndim == 3 else 3
    return PixelSpec(size, size, mean=(0.0,) * channels, std=(1.0,) * channels)


def _check_logits(
    name: str, model: nn.Module, example: Tensor, labels: list[str] | None
) -> tuple[nn.Module, list[str]]:
    """Return the model with one logit for each class, and its class names."""
    # Two images, since a module that squeezes its output returns a scalar for one.
    logit_count = count_logits(model, torch.cat([example, example]).to(get_device(model)), name)
    if labels and len(labels) != max(logit_count, 2):
        raise RoliError(f"labels has {len(labels)} names, but {name} has {logit_count} logits. Name each class once.")
    labels = list(labels or getattr(model, "labels", None) or build_placeholder_labels(max(logit_count, 2)))
    return SingleLogitModule(model) if logit_count == 1 else model, labels
