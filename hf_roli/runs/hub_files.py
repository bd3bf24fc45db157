"""The versions of a run's files that are uploaded, which name Hub ids instead of local paths."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageClassification

from hf_roli.modeling.backbones import has_classification_class
from hf_roli.modeling.conversion.open_clip import find_open_clip_config
from hf_roli.modeling.families import get_family, resize_model
from hf_roli.modeling.loading import translate_loading_errors
from hf_roli.reporting.cards import HubLocation, UpstreamLoading, get_full_model_loading, render_card
from hf_roli.runs.directory import ADAPTER_CONFIG_FILE, CARD_FILE, MODEL_CONFIG_FILE, MODEL_FILES, RunDirectory
from hf_roli.runs.file_record import RECORD_FILE, FileRecord
from hf_roli.runs.loading import load
from hf_roli.runs.metadata import RunMetadata
from hf_roli.utils.files import read_json, write_json

_USAGE_SECTION = re.compile(r"^## Use\n.*?(?=^## )", re.DOTALL | re.MULTILINE)


def write_public_files(source: RunDirectory, target: Path, location: HubLocation) -> None:
    """Write a classifier's metadata, adapter config and model card as they are uploaded.

    Args:
        source: A run or an export.
        target: An empty directory.
        location: The repository and branch that the card's snippets load.
    """
    record = FileRecord(source.path)
    metadata, names = RunMetadata.read(source.path), source.list_existing(*MODEL_FILES)
    if not (metadata.module_class or (source.list_existing(RECORD_FILE) and all(map(record.is_unchanged, names)))):
        # Loading verifies that the directory still gives the model that was evaluated.
        load(source.path)
    metadata = replace(metadata, base_model=metadata.hub_base)
    metadata.write(target)
    if source.has_adapter:
        config = read_json(source.path / ADAPTER_CONFIG_FILE)
        pinned = {"base_model_name_or_path": metadata.base_model, "revision": metadata.base_revision}
        write_json(target / ADAPTER_CONFIG_FILE, config | pinned)
        upstream = _get_lora_loading(metadata) if config["peft_type"] == "LORA" and metadata.base_model else None
    else:
        upstream = get_full_model_loading(read_json(source.path / MODEL_CONFIG_FILE))
    run = source.read_run()
    card = render_card(run, upstream, location)
    if source.has_edited_card:
        edited = (source.path / CARD_FILE).read_text(encoding="utf-8", errors="replace")
        # The local card's snippets have a placeholder path. The user's text is otherwise uploaded as it is.
        local, public = (_USAGE_SECTION.findall(text)[0] for text in (source.render_card(run), card))
        card = edited.replace(local, public).replace(HubLocation().name, location.name)
    (target / CARD_FILE).write_text(card, encoding="utf-8")


def _get_lora_loading(metadata: RunMetadata) -> UpstreamLoading | None:
    """Return `None` if peft alone cannot load the adapter, because transformers cannot rebuild its base."""
    base_model = str(metadata.base_model)
    with translate_loading_errors(base_model):
        if (
            metadata.prompt_template
            or metadata.has_single_logit
            or find_open_clip_config(base_model, metadata.base_revision)
        ):
            return None
        original = AutoConfig.from_pretrained(base_model, revision=metadata.base_revision, trust_remote_code=False)
    if not has_classification_class(original):
        return None
    window_size, original_args = (
        getattr(original, "window_size", None),
        dict(getattr(original, "model_args", None) or {}),
    )
    # Only the resized config is needed, so no weights are allocated.
    with torch.device("meta"):
        model = AutoModelForImageClassification.from_config(original)
        resize_model(model, metadata.pixels.input_size)
    if window_size != getattr(model.config, "window_size", None):
        return None
    if (timm_args := getattr(model.config, "model_args", None) or {}) != original_args:
        window = {"window_size": timm_args["window_size"]} if "window_size" in timm_args else {}
        return UpstreamLoading(timm_size={"img_size": metadata.pixels.input_size, **window})
    return UpstreamLoading(interpolates=get_family(model).interpolates_on_request)
