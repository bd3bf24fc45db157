"""Transferred accuracy and transferred robustness: linear probing relative to full fine-tuning."""

from collections.abc import Hashable, Sequence
from itertools import product

from hf_roli.attacks.threat_models import Threat
from hf_roli.reporting.figures import format_compact_threat
from hf_roli.reporting.groups import AccuracyKey, SeedGroup, get_evaluation_conditions
from hf_roli.reporting.runs import Points
from hf_roli.results import get_threat_model

# A clean run and an adversarial run form a pair if these settings are equal.
_PAIRING_KEYS = ("learning_rate", "weight_decay", "head_init", "recipe", "steps", "batch_size", "train_images")


def compute_transfer_points(groups: Sequence[SeedGroup]) -> dict[str, Points]:
    """Compute `(probe - full) / full` for every combination of a `linear` and a `full` configuration.

    Args:
        groups: The runs. A configuration counts if it was trained both with and without an attack.

    Returns:
        The points for each backbone and dataset. x uses the clean accuracy after clean training, and y the robust
        accuracy after adversarial training.
    """
    # By evaluation conditions, then method, then settings.
    accuracies: dict[Hashable, dict[str, dict[Hashable, dict[AccuracyKey, float]]]] = {}
    names, threats = dict[Hashable, str](), dict[Hashable, Threat]()
    for group in groups:
        run = group.runs[0]
        if run.results and run.metadata and run.metadata.method in ("linear", "full"):
            metric: AccuracyKey = "clean_accuracy" if run.settings["objective"] == "clean" else "robust_accuracy"
            methods = accuracies.setdefault(key := get_evaluation_conditions(run), {"linear": {}, "full": {}})
            settings = tuple(run.settings.get(name) for name in _PAIRING_KEYS)
            methods[run.metadata.method].setdefault(settings, {})[metric] = group.get_accuracy(metric) or 0.0
            names[key] = f"{run.base_name.rpartition('/')[2]}, {len(run.labels)} classes"
            threats[key] = get_threat_model(run.results)

    if len(set(threats.values())) > 1:
        names = {key: f"{name}, {format_compact_threat(threats[key])}" for key, name in names.items()}
    points: dict[str, Points] = {}
    for conditions, methods in accuracies.items():
        for probe, full in product(methods["linear"].values(), methods["full"].values()):
            if len(probe) == len(full) == 2 and all(full.values()):
                x, y = (probe[metric] / full[metric] - 1 for metric in ("clean_accuracy", "robust_accuracy"))
                points.setdefault(names[conditions], []).append((x, y))
    return points
