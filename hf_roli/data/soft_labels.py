"""Class probabilities as labels, from a dataset or from a collator that mixes images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_roli.data.class_names import match_class_ids, match_unnamed_labels
from hf_roli.utils.errors import RoliError


def read_soft_label(value: object) -> Tensor | None:
    """Return the label `value` as a tensor of shape `(classes,)` if it is a probability vector, and else `None`."""
    try:
        label = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    is_vector = label.is_floating_point() and label.ndim == 1 and len(label) > 1
    return label.float() if is_vector and label.min() >= 0 and abs(label.sum() - 1) < 0.01 else None


def build_soft_targets(
    values: Sequence[object], source_names: Sequence[str] | None, classes: Sequence[str]
) -> Tensor | None:
    """Convert a batch's labels to probabilities of a model's classes.

    Args:
        values: The label of each image, as the dataset or the collator gave it.
        source_names: The dataset's class names, if it has any.
        classes: The model's class names.

    Returns:
        Shape `(batch, classes)`, or `None` if the labels are class ids.
    """
    labels = [label for value in values if (label := read_soft_label(value)) is not None]
    if not labels:
        return None
    if len(labels) < len(values) or any(len(label) != len(classes) for label in labels):
        raise RoliError(
            f"Soft labels must have one probability for each of the {len(classes)} classes and sum to 1, for every "
            f"image of a batch; got {len(labels[0])} values. Check the collator's num_classes."
        )
    columns = range(len(classes))
    class_ids = (
        match_class_ids(source_names, columns, classes) if source_names else match_unnamed_labels(columns, classes)
    )
    targets = torch.zeros(len(labels), len(classes))
    return targets.index_add_(1, torch.tensor([class_ids[column] for column in columns]), torch.stack(labels))
