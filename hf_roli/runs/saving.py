"""Save a classifier with everything that `load` needs to rebuild and verify it."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from hf_roli.modeling.classifier import Classifier, get_device
from hf_roli.modeling.loading import get_origin, has_single_logit
from hf_roli.modeling.provenance import get_provenance
from hf_roli.modeling.zero_shot import get_prompt_template
from hf_roli.runs.directory import SPLIT_FILE
from hf_roli.runs.metadata import FULL_PRECISION_TOLERANCE, HALF_PRECISION_TOLERANCE, RunMetadata
from hf_roli.runs.weights import save_weights
from hf_roli.utils.files import write_json
from hf_roli.utils.modes import PrecisionWrapper, freeze_model


def compute_reference_logits(classifier: Classifier) -> list[float]:
    """Compute a fingerprint of a model from a fixed synthetic image.

    Args:
        classifier: The model, which is run in eval mode and fp32.

    Returns:
        The first 16 logits.
    """
    shape = classifier.spec.attack_shape
    pixels = (torch.arange(math.prod(shape), dtype=torch.float64) * 0.37).sin() * 0.4 + 0.5
    image = pixels.float().view(1, *shape).to(get_device(classifier))
    with freeze_model(classifier):
        logits: list[float] = PrecisionWrapper(classifier, bf16=False)(image)[0, :16].tolist()
    return logits


def _has_half_precision_base(classifier: Classifier) -> bool:
    """Test whether the largest frozen parameter survives a round trip through a 16-bit type."""
    frozen = max((p for p in classifier.parameters() if not p.requires_grad), key=torch.numel, default=None)
    return frozen is not None and any(frozen.equal(frozen.to(t).to(frozen)) for t in (torch.bfloat16, torch.float16))


def save_classifier(directory: Path, classifier: Classifier, method: str, training: Mapping[str, object]) -> None:
    """Write a classifier's weights, processor, splits and metadata.

    Args:
        directory: A staging directory of a `RunDirectory`.
        classifier: The model. Its provenance must have a threat model.
        method: The name of the fine-tuning method.
        training: The training settings to record, as JSON values.
    """
    provenance = get_provenance(classifier)
    model: PreTrainedModel = classifier.model
    assert provenance.threat is not None
    save_weights(model, directory)
    classifier.spec.to_processor().save_pretrained(directory)
    write_json(directory / SPLIT_FILE, provenance.splits)
    base_model, base_revision = get_origin(model)
    RunMetadata(
        labels=classifier.labels,
        pixels=classifier.spec,
        threat=provenance.threat,
        method=method,
        base_model=base_model,
        base_revision=base_revision,
        reference_logits=compute_reference_logits(classifier),
        training=dict(training),
        logit_tolerance=HALF_PRECISION_TOLERANCE if _has_half_precision_base(classifier) else FULL_PRECISION_TOLERANCE,
        dataset=provenance.dataset,
        prompt_template=get_prompt_template(classifier),
        has_single_logit=has_single_logit(model),
        module_class=getattr(model.config, "module_class", None),
    ).write(directory)
