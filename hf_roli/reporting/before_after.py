"""The comparison of two evaluations on the same images."""

from dataclasses import dataclass

from hf_roli.reporting.figures import (
    ROBUST_COLOR,
    create_eps_axes,
    draw_line,
    get_evaluated_position,
    render_plot,
    shorten_label,
)
from hf_roli.reporting.pairing import AccuracyChange, PairedSamples, pair_samples
from hf_roli.reporting.runs import Run
from hf_roli.reporting.tables import Row, format_csv
from hf_roli.results import Results, SampleResult, compute_accuracy_curve, format_level, format_threat_model

CLASS_CHANGES_FILE, REGRESSIONS_FILE = "class_changes.csv", "regressions.csv"
_REGRESSION_COLUMNS = ("image", "label", "before", "after")


def _describe_outcome(sample: SampleResult) -> str:
    if sample["robust"]:
        return "robust"
    if sample["correct"]:
        return f"broken by {sample['attack']}, as {sample['adversarial_prediction']}"
    return f"misclassified as {sample['clean_prediction']}"


@dataclass(frozen=True)
class BeforeAfter:
    """Two evaluations whose conditions have no conflict.

    Attributes:
        names: The names to show for them.
        results: Their results.
        samples: The images that they share.
    """

    names: tuple[str, str]
    results: tuple[Results, Results]
    samples: PairedSamples

    @classmethod
    def from_runs(cls, names: tuple[str, str], before: Run, after: Run) -> "BeforeAfter":
        """Pair the runs `before` and `after`, which are shown as `names`."""
        assert before.results is not None and after.results is not None
        return cls(names, (before.results, after.results), pair_samples(before.samples, after.samples))

    @property
    def changes(self) -> dict[str, AccuracyChange]:
        """The changes of the `robust` and the `clean` accuracy."""
        return {"robust": self.samples.compute_change("robust"), "clean": self.samples.compute_change("correct")}

    def format_headline(self) -> str:
        """Return both changes, with the attack, the threat model and the sample count."""
        (robust, clean), after = self.changes.values(), self.results[1]
        height, width = after["attack_size"]
        return (
            f"Robust accuracy went from {robust.before:.1%} to {robust.after:.1%}, and clean accuracy from "
            f"{clean.before:.1%} to {clean.after:.1%}, on the same {robust.sample_count} images, under "
            f"{format_level(after)} at {format_threat_model(after)} on {height} x {width} px."
        )

    def list_class_changes(self) -> list[Row]:
        """Return each class's accuracies before and after, starting with the smallest gain in robust accuracy."""
        changes = [
            (label, samples.compute_change("robust"), samples.compute_change("correct"))
            for label, samples in self.samples.group_by_class().items()
        ]
        changes.sort(key=lambda row: [change.after - change.before for change in row[1:]])
        return [
            {
                "label": label,
                "num_samples": robust.sample_count,
                "clean_before": clean.before,
                "clean_after": clean.after,
                "robust_before": robust.before,
                "robust_after": robust.after,
            }
            for label, robust, clean in changes
        ]

    def list_regressions(self) -> list[Row]:
        """Return the images that are no longer robust, or no longer classified correctly."""
        rows = (
            (after["image"], after["label"], _describe_outcome(before), _describe_outcome(after))
            for before, after in self.samples.pairs
            if before["robust"] > after["robust"] or before["correct"] > after["correct"]
        )
        return [dict(zip(_REGRESSION_COLUMNS, row, strict=True)) for row in rows]

    def format_tables(self) -> dict[str, str]:
        """Return the CSV files by name."""
        regressions = format_csv(self.list_regressions(), _REGRESSION_COLUMNS)
        return {CLASS_CHANGES_FILE: format_csv(self.list_class_changes()), REGRESSIONS_FILE: regressions}

    def render_eps_plot(self) -> bytes:
        """Return the PNG data of both accuracy curves on the shared images."""
        axes, entries = create_eps_axes(self.results[1], legend_rows=2), []
        for index, (role, color) in enumerate((("before", "#555555"), ("after", ROBUST_COLOR))):
            eps_values = [point["eps"] for point in self.results[index]["curve"]]
            curve = compute_accuracy_curve([pair[index] for pair in self.samples.pairs], eps_values)
            (line,) = draw_line(axes, [(point["eps"], point["accuracy"]) for point in curve], color)
            entries.append((line, f"{role}: {shorten_label(self.names[index])}"))
        axes.axvline(get_evaluated_position(self.results[1]), color="grey", linestyle=":")
        return render_plot(axes, 1, entries)
