"""Model cards."""

from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from hf_roli.modeling.backbones import BackboneForImageClassification
from hf_roli.modeling.random_init import SMALL_RESNETS
from hf_roli.modeling.zero_shot import build_prompts
from hf_roli.reporting.certificate import list_certified_metrics
from hf_roli.reporting.runs import BackboneMetadata, ClassifierMetadata, Run
from hf_roli.reporting.templating import render_template
from hf_roli.results import NormResult, Results, format_level, format_threat_model, list_norm_results

_TASK, _ZERO_SHOT_TASK = "image-classification", "zero-shot-image-classification"


@dataclass(frozen=True)
class HubLocation:
    """The repository id or path, and the branch, from which a card's snippets load the model."""

    name: str = "path/to/this/directory"
    revision: str | None = None


@dataclass(frozen=True)
class UpstreamLoading:
    """How a snippet that uses only transformers and peft sets the input size.

    Attributes:
        interpolates: Whether it passes `interpolate_pos_encoding=True`.
        timm_size: The arguments of timm's `set_input_size`, if it must be called.
    """

    interpolates: bool = False
    timm_size: Mapping[str, object] | None = None


def get_full_model_loading(config: Mapping[str, object]) -> UpstreamLoading | None:
    """Return how transformers loads the model with this `config.json`, or `None` if only hf_roli registers it."""
    has_own_head = config.get("architectures") == [BackboneForImageClassification.__name__]
    is_unknown = config.get("architecture") in SMALL_RESNETS or has_own_head or "module_class" in config
    return None if is_unknown else UpstreamLoading()


def _list_metrics(results: Results) -> list[dict[str, object]]:
    height, width = results["attack_size"]
    count = f"{results['num_samples']} images" + (", without smoothing" if results.get("without_smoothing") else "")
    metrics = [{"type": "accuracy", "name": f"Clean accuracy ({count})", "value": results["clean_accuracy"]}]
    # The Hub shows a metric without the card's warnings.
    if results["reliable"] is not False and not results["num_seen_in_training"]:
        parts: list[tuple[str, Results | NormResult]] = [(format_threat_model(results), results)]
        for threat, scores in [*parts, *list_norm_results(results)]:
            name = f"Robust accuracy ({format_level(results)}, {threat} at {height} x {width} px, {count})"
            metrics.append({"type": "robust_accuracy", "name": name, "value": scores["robust_accuracy"]})
    return metrics


def _build_model_index(run: Run, name: str) -> list[object]:
    sections = [(run.results.get("dataset"), _list_metrics(run.results))] if run.results else []
    sections += [(run.certificate["dataset"], list_certified_metrics(run.certificate))] if run.certificate else []
    entries = []
    for dataset, metrics in sections:
        images = {"type": dataset or "imagefolder", "name": dataset or "the author's own images"}
        entries += [{"task": {"type": _TASK}, "dataset": images, "metrics": metrics}] if metrics else []
    return [{"name": name, "results": entries}] if entries else []


def _list_evaluation_sources(results: Mapping[str, object]) -> list[str]:
    """Name what was evaluated. Results of earlier releases lack these keys."""
    keys = {"model": "model", "revision": "model_revision", "dataset": "dataset_name"}
    return [f"{label} {results[key]}" for label, key in keys.items() if results.get(key)]


def render_card(run: Run, upstream: UpstreamLoading | None, location: HubLocation | None = None) -> str:
    """Render the model card of a classifier or a pretrained backbone.

    Args:
        run: A run with metadata.
        upstream: How to load the model without this package. `None` omits that snippet.
        location: Where the model is published. `None` gives a placeholder path.

    Returns:
        Markdown with YAML front matter.
    """
    metadata = run.metadata
    assert metadata is not None
    training_kind = "fine-tuned for randomized smoothing" if "sigma" in run.settings else "adversarially fine-tuned"
    fields: dict[str, object] = {
        "library_name": "peft" if run.is_adapter else "transformers",
        "tags": ["adversarial-robustness", "hf_roli"],
        "base_model": metadata.hub_base,
        "base_model_relation": metadata.hub_base and ("adapter" if run.is_adapter else "finetune"),
        "pipeline_tag": "image-feature-extraction" if run.is_pretraining else _TASK,
    }
    prompts = None
    if isinstance(metadata, BackboneMetadata) and metadata.is_zero_shot:
        fields["pipeline_tag"] = _ZERO_SHOT_TASK
    if isinstance(metadata, ClassifierMetadata) and metadata.prompt_template:
        fields["pipeline_tag"], prompts = _ZERO_SHOT_TASK, build_prompts(metadata.labels, metadata.prompt_template)
    if isinstance(metadata, ClassifierMetadata):
        fields["datasets"] = metadata.dataset and [metadata.dataset]
        fields["model-index"] = _build_model_index(run, f"{run.base_name}, {training_kind}")
    return render_template(
        "backbone.md.jinja" if run.is_pretraining else "card.md.jinja",
        front_matter=yaml.safe_dump({name: value for name, value in fields.items() if value}, sort_keys=False),
        settings=run.settings,
        metadata=metadata,
        results=run.results,
        certificate=run.certificate,
        training_kind=training_kind,
        validation_attack=run.validation_attack,
        evaluated=_list_evaluation_sources(run.results or {}),
        is_adapter=run.is_adapter,
        upstream=upstream,
        prompts=prompts,
        location=location or HubLocation(),
    )
