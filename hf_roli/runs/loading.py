"""`load`: a run directory, a Hub repository or a plain classifier as a pixels-to-logits module."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import cast

import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

import hf_roli.tuners.methods  # noqa: F401  (registers this package's methods with peft)
from hf_roli.modeling import loading as model_loading
from hf_roli.modeling.classifier import Classifier, needs_classes, with_zero_shot_classes
from hf_roli.modeling.conversion.open_clip import find_model_file
from hf_roli.modeling.families import resize_model
from hf_roli.modeling.provenance import TrainingProvenance, set_provenance
from hf_roli.modeling.torch_module import wrap_module
from hf_roli.runs.directory import MODEL_CONFIG_FILE, RUN_FILES, RunDirectory
from hf_roli.runs.metadata import CONFIG_FILE, PRETRAINING_FILE, PretrainingMetadata, RunMetadata, is_local
from hf_roli.runs.saving import compute_reference_logits
from hf_roli.runs.serving import select_served_classifier
from hf_roli.runs.weights import ADAPTER_LOADING_OPTIONS, RUN_MARKER_KEY, restore_weights
from hf_roli.smoothing.classifier import SmoothedClassifier
from hf_roli.utils.devices import fork_seeded_rng
from hf_roli.utils.errors import RoliError
from hf_roli.utils.files import read_json

# How many directories above a run are searched for a base model that was moved with it.
_PROJECT_DEPTH = 5


def load(
    folder_or_hub_id: str | Path,
    *,
    labels: Sequence[str] | None = None,
    prompt_template: str | None = None,
    module: nn.Module | None = None,
    smoothed: bool | None = None,
    certificate: str | Path | None = None,
) -> Classifier | SmoothedClassifier:
    """Load a run of this package, any Hugging Face image classifier, or CLIP or SigLIP as a zero-shot classifier.

    Args:
        folder_or_hub_id: A run directory, a checkpoint, a model directory or a Hub id.
        labels: The class names of a zero-shot model. Default: those that it was fine-tuned on.
        prompt_template: The text of a zero-shot model's class, with `{}` for its name. Default: that of fine-tuning,
            or `"a photo of a {}."`.
        module: For a run that trained a plain torch module: that module as it was before training. It is copied.
        smoothed: Return the `SmoothedClassifier`, which is the only classifier that a certificate holds for. Default:
            for a run that was trained for smoothing.
        certificate: The output directory of `certify`, if it is not the run's own. Implies `smoothed`.

    Returns:
        A frozen module in eval mode and fp32, on the CPU, that maps `[0, 1]` pixels of shape
        `(batch, 3, height, width)` to logits of shape `(batch, classes)`.
    """
    classifier = load_classifier(folder_or_hub_id, module)
    has_chosen_classes = labels is not None or prompt_template is not None
    if has_chosen_classes or (needs_classes(classifier) and certificate is None):
        labels = classifier.labels if labels is None else labels
        classifier = with_zero_shot_classes(classifier, labels, prompt_template)
    return select_served_classifier(classifier, smoothed, certificate, keep_classes=has_chosen_classes)


def load_classifier(name: str | Path, module: nn.Module | None = None) -> Classifier:
    """Load a model as `load` does, but leave a zero-shot model without classes if none were saved with it.

    Args:
        name: A run directory, a checkpoint, a model directory or a Hub id.
        module: The plain torch module that the run started from.

    Returns:
        The frozen classifier.
    """
    directory = find_run_directory(name)
    if module is not None and (directory is None or not RunMetadata.read(directory).module_class):
        raise RoliError(f"module applies to a run that trained a plain torch module, and {name} is not one. Omit it.")
    with fork_seeded_rng(0, torch.device("cpu")):
        classifier = _load_plain(name) if directory is None else load_run(directory, module=module)
    return classifier.eval().requires_grad_(False)


def find_run_directory(name: str | Path) -> Path | None:
    """Locate a run, downloading it if it is on the Hub.

    Args:
        name: A directory, a Hub id or `random:NAME`.

    Returns:
        The local directory, or `None` for a model that this package did not fine-tune.
    """
    if Path(name).exists():
        return Path(name) if (Path(name) / CONFIG_FILE).exists() else None
    if model_loading.is_random_init(name):
        return None
    with model_loading.translate_loading_errors(name):
        try:
            hf_hub_download(str(name), CONFIG_FILE)
        except LocalEntryNotFoundError as error:
            # A mirror reports a missing file with a bare 404, which the client takes for a connection error.
            is_missing = isinstance(cause := error.__cause__, HfHubHTTPError) and cause.response.status_code == 404
            if is_missing or _is_cached_as_plain_model(str(name)):
                return None
            raise RoliError(
                f"Cannot load the model {name}: it is not a local directory, the Hub is unreachable or offline mode is "
                f"on, and the cache does not show whether it has a {CONFIG_FILE}. Check the name and the connection; "
                "for a cached model that hf_roli did not train, set HF_HUB_OFFLINE=1."
            ) from error
        except EntryNotFoundError:
            return None
        return Path(snapshot_download(str(name), allow_patterns=list(RUN_FILES)))


def _is_cached_as_plain_model(name: str) -> bool:
    """Without the Hub, only the cache can tell that a model has no threat model to load with it."""
    # A file that an earlier request found absent gives a sentinel.
    if try_to_load_from_cache(name, CONFIG_FILE) is not None:
        return True
    config = try_to_load_from_cache(name, MODEL_CONFIG_FILE)
    return constants.HF_HUB_OFFLINE and isinstance(config, str) and not read_json(Path(config)).get(RUN_MARKER_KEY)


def _load_plain(name: str | Path) -> Classifier:
    if RunDirectory(name).has_adapter:
        raise RoliError(f"The adapter in {name} has no {CONFIG_FILE}, so its labels and image size are unknown.")
    if model_loading.read_zero_shot_config(name) is None:
        model = model_loading.load_model(name)
    else:
        model = model_loading.load_zero_shot_model(name)
        if path := find_model_file(name, PRETRAINING_FILE):
            threat = PretrainingMetadata.read(path.parent).threat
            set_provenance(model, TrainingProvenance(RunDirectory(path.parent).read_splits(), threat))
    return Classifier(model, model_loading.read_pixel_spec(model), model_loading.get_labels(model))


def load_run(directory: Path, *, trainable: bool = False, module: nn.Module | None = None) -> Classifier:
    """Rebuild a saved classifier, and verify it against its reference logits.

    Args:
        directory: A local run directory or checkpoint.
        trainable: Load an adapter for further training.
        module: The plain torch module that the run started from.

    Returns:
        The classifier, with its training provenance set.
    """
    metadata = RunMetadata.read(directory)
    bases = _list_base_candidates(directory, metadata) if RunDirectory(directory).has_adapter else [metadata.base_model]
    for base_model in bases:
        classifier = build_saved_classifier(directory, metadata, base_model, trainable=trainable, module=module)
        if matches_reference_logits(classifier, metadata):
            return classifier
    raise RoliError(
        f"{directory} does not reproduce the reference logits that were saved with it. "
        f"Its weights or those of its base model {bases[0] or metadata.module_class} have changed."
    )


def _list_base_candidates(directory: Path, metadata: RunMetadata) -> list[str | None]:
    """List the stored base model and, for a local one, where it is if a directory above both was moved or renamed."""
    if (stored := metadata.base_model) is None or not is_local(stored):
        return [stored]
    # This class splits at the separators of every OS.
    parts, parents = PureWindowsPath(stored).parts, directory.resolve().parents[:_PROJECT_DEPTH]
    moved = (parent.joinpath(*parts[start:]) for parent in parents for start in range(1, len(parts)))
    paths, names = dict.fromkeys([Path(stored), *moved]), (MODEL_CONFIG_FILE, "open_clip_config.json")
    if found := [str(path) for path in paths if RunDirectory(path).list_existing(*names)]:
        return [*found]
    raise RoliError(
        f"The base model of {directory} is no longer in {stored}. Move it beside that directory as {parts[-1]}, "
        f"or set base_model in {directory / CONFIG_FILE} to its absolute path."
    )


def matches_reference_logits(classifier: Classifier, metadata: RunMetadata) -> bool:
    """Return whether `classifier` reproduces the reference logits of `metadata`, within their tolerance."""
    expected, actual = torch.tensor(metadata.reference_logits), torch.tensor(compute_reference_logits(classifier))
    return bool((actual - expected).abs().max() <= metadata.logit_tolerance * expected.abs().max() + 1e-4)


def build_saved_classifier(
    directory: Path,
    metadata: RunMetadata,
    base_model: str | None,
    *,
    trainable: bool = False,
    module: nn.Module | None = None,
) -> Classifier:
    """Rebuild a saved classifier, without verifying it.

    Args:
        directory: A local run directory or checkpoint.
        metadata: Its metadata.
        base_model: The Hub id or directory of an adapter's base model.
        trainable: Load an adapter for further training.
        module: The plain torch module that the run started from.

    Returns:
        The classifier, with its training provenance set.
    """
    run = RunDirectory(directory)
    if metadata.module_class:
        model = _copy_module(directory, metadata, module)
    elif not run.has_adapter:
        model = (model_loading.load_zero_shot_model if metadata.prompt_template else model_loading.load_model)(
            directory
        )
    elif base_model is None:
        raise RoliError(f"The base model of {directory} was never saved, so its adapter cannot be loaded.")
    else:
        model = _load_base_model(base_model, metadata)
    with model_loading.translate_loading_errors(directory):
        if run.has_adapter:
            model = PeftModel.from_pretrained(
                model, str(directory), is_trainable=trainable, torch_device="cpu", **ADAPTER_LOADING_OPTIONS
            )
        elif metadata.module_class:
            restore_weights(model, directory)
    model_loading.set_labels(model, metadata.labels)
    provenance = TrainingProvenance(
        run.read_splits(), metadata.threat, metadata.pixels, directory.resolve(), metadata.dataset
    )
    set_provenance(model, replace(provenance, sigma=cast(float | None, metadata.training.get("sigma"))))
    return Classifier(model, metadata.pixels, metadata.labels)


def _load_base_model(name: str, metadata: RunMetadata) -> PreTrainedModel:
    labels, revision = metadata.labels, metadata.base_revision
    if metadata.prompt_template:
        model = model_loading.load_zero_shot_model(name, revision)
        model.set_classes(labels, metadata.prompt_template)
    else:
        model = model_loading.load_model(name, labels, revision, has_single_logit=metadata.has_single_logit)
    resize_model(model, metadata.pixels.input_size)
    return model


def _copy_module(directory: Path, metadata: RunMetadata, module: nn.Module | None) -> PreTrainedModel:
    expected = metadata.module_class
    if not isinstance(module, nn.Module):
        raise RoliError(
            f"{directory} holds the weights of a plain torch module, without its code. Build the {expected} in Python, "
            f"and call hf_roli.load({str(directory)!r}, module=...)."
        )
    if any(isinstance(layer, BaseTunerLayer) for layer in module.modules()):
        raise RoliError(f"module already has adapter layers. Pass the {expected} as it was before training.")
    spec = metadata.pixels
    return wrap_module(copy.deepcopy(module).cpu(), (len(spec.mean), *spec.input_size))
