"""The report's gallery: the perturbations that the attacks found, for a few samples."""

import torch

from hf_roli.data.splits import subsample_evenly
from hf_roli.evaluation.cascade import CascadeState
from hf_roli.evaluation.context import EvaluationContext
from hf_roli.evaluation.evidence import decode_perturbation
from hf_roli.reporting.images import ImageTensors, convert_to_uint8

_GALLERY_SIZE, _MIN_ROBUST_COUNT = 9, 3


def select_examples(context: EvaluationContext, state: CascadeState) -> ImageTensors:
    """Select broken samples across the classes, and then robust ones.

    Args:
        context: The models and samples.
        state: The outcome of the attacks.

    Returns:
        The contents of `examples.safetensors`, which are empty if no sample was attacked.
    """
    stored = {index: encoded for index, each in sorted(state.evidence.items()) if (encoded := each["perturbation"])}
    robust = [index for index in stored if index in state.robust]
    broken_count = _GALLERY_SIZE - min(len(robust), _MIN_ROBUST_COUNT)
    indices = subsample_evenly((index for index in stored if index not in state.robust), broken_count)
    indices += subsample_evenly(robust, _GALLERY_SIZE - len(indices)) if robust else []
    if not indices:
        return {}
    images, labels = context.load_batch(indices)
    perturbations = torch.stack([decode_perturbation(stored[index]) for index in indices]).view_as(images)
    # An attack that found no better image than the clean one leaves no perturbation.
    scales = perturbations.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
    return {
        "images": convert_to_uint8(images),
        "attacked": convert_to_uint8(images + perturbations),
        "changes": convert_to_uint8(0.5 + perturbations / (2 * scales)),
        "labels": labels,
        "answers": torch.tensor([state.get_adversarial_prediction(index) for index in indices]),
        "robust": torch.tensor([index in state.robust for index in indices]),
        "indices": torch.tensor(indices),
    }
