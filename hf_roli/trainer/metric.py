"""Clean and robust accuracy as an `evaluate` metric that needs no network."""

from collections.abc import Sequence

import datasets
import evaluate
import numpy as np


class RobustAccuracy(evaluate.Metric):
    """An image is robust if both its clean and its adversarial prediction are correct."""

    def _info(self) -> evaluate.MetricInfo:
        columns = ("predictions", "adversarial_predictions", "references")
        return evaluate.MetricInfo(
            description="Clean accuracy, and the fraction of images that are also correct under attack.",
            citation="",
            features=datasets.Features({name: datasets.Value("int64") for name in columns}),
        )

    def _compute(
        self, predictions: Sequence[int], adversarial_predictions: Sequence[int], references: Sequence[int]
    ) -> dict[str, float]:
        clean = np.equal(predictions, references)
        robust = clean & np.equal(adversarial_predictions, references)
        return {"clean_accuracy": float(clean.mean()), "robust_accuracy": float(robust.mean())}
