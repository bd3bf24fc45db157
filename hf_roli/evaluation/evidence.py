"""What is kept of an attack's output. It is derived inside the batch, so no perturbation has to stay in memory."""

import base64
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from hf_roli.attacks.task import is_correct
from hf_roli.attacks.threat_models import ThreatModel
from hf_roli.data.splits import subsample_evenly
from hf_roli.evaluation.adversarial_images import SavedImage
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.evaluation.curve import find_breaking_eps

# The gallery is selected from this many samples, after the attacks.
_GALLERY_CANDIDATE_COUNT = 64


class Evidence(TypedDict):
    """The record of one perturbed sample, which the journal stores as JSON."""

    prediction: int
    breaking_eps: float | None
    saved_image: SavedImage | None
    # Only a candidate for the gallery has one. See `decode_perturbation`.
    perturbation: str | None


def collect_evidence(
    context: EvaluationContext,
    threat: ThreatModel,
    indices: Tensor,
    images: Tensor,
    labels: Tensor,
    adversarial: Tensor,
    logits: Tensor,
    selected: Tensor,
) -> list[Evidence | None]:
    """Derive the curve, the PNG files and the gallery's perturbations from a batch of attack outputs.

    Args:
        context: The models and samples.
        threat: The evaluated threat model.
        indices: The samples, of shape `(batch,)`.
        images: Their clean pixels, of shape `(batch, channels, height, width)`.
        labels: Class ids of shape `(batch,)`.
        adversarial: The attack's sanitized output.
        logits: The reference model's output on `adversarial`.
        selected: A boolean mask of the samples to record.

    Returns:
        The evidence of each selected sample, and `None` for the others.
    """
    evidence: list[Evidence | None] = [None] * len(selected)
    indices, images, labels, adversarial, logits = (
        tensor[selected] for tensor in (indices, images, labels, adversarial, logits)
    )
    broken = ~is_correct(logits, labels)
    breaking_eps = find_breaking_eps(context, threat, images, labels, adversarial, broken)
    saved: dict[int, SavedImage | None] = {}
    if context.image_writer:
        keys = indices[broken].tolist()
        files = context.image_writer.save_batch(threat, keys, images[broken], labels[broken], adversarial[broken])
        saved = dict(zip(keys, files, strict=True))
    gallery_candidates = subsample_evenly(range(len(context.images)), _GALLERY_CANDIDATE_COUNT)
    columns = selected.nonzero().flatten().tolist(), indices.tolist(), logits.argmax(dim=1).tolist(), breaking_eps
    for row, index, prediction, eps, perturbation in zip(*columns, adversarial - images, strict=True):
        encoded = _encode_perturbation(perturbation) if index in gallery_candidates else None
        evidence[row] = Evidence(
            prediction=prediction, breaking_eps=eps, saved_image=saved.get(index), perturbation=encoded
        )
    return evidence


def _encode_perturbation(perturbation: Tensor) -> str:
    return base64.b64encode(perturbation.half().cpu().numpy().tobytes()).decode()


def decode_perturbation(encoded: str) -> Tensor:
    """Return the flat fp32 tensor that `encoded`, the `perturbation` of an `Evidence`, represents."""
    return torch.from_numpy(np.frombuffer(base64.b64decode(encoded), np.float16).astype(np.float32))
