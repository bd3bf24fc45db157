"""The gate: the conditions under which an evaluation fails a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hf_roli.reporting.pairing import SIGNIFICANCE_LEVEL, EvaluationConditions, pair_samples
from hf_roli.reporting.runs import Run
from hf_roli.results import GateResult, Results, SampleResult
from hf_roli.runs.directory import RunDirectory
from hf_roli.utils.errors import RoliError


@dataclass(frozen=True)
class Gate:
    """The requirements on an evaluation. `evaluate_robustness` documents them."""

    min_robust_accuracy: float | None = None
    min_clean_accuracy: float | None = None
    baseline: Run | None = None

    @classmethod
    def build(
        cls,
        min_robust_accuracy: float | None,
        min_clean_accuracy: float | None,
        baseline: str | Path | None,
        output_directory: Path | None,
    ) -> Self | None:
        """Validate the requirements, and read the baseline.

        Args:
            min_robust_accuracy, min_clean_accuracy: Fractions, or `None`.
            baseline: The directory of an earlier evaluation or run, or `None`.
            output_directory: Where the new results are written.

        Returns:
            The gate, or `None` if there is no requirement.
        """
        for kind, floor in (("robust", min_robust_accuracy), ("clean", min_clean_accuracy)):
            if floor is not None and not 0 <= floor <= 1:
                raise RoliError(f"min_{kind}_accuracy must be a fraction from 0 to 1, such as 0.9; got {floor}.")
        if baseline is None:
            is_empty = min_robust_accuracy is None and min_clean_accuracy is None
            return None if is_empty else cls(min_robust_accuracy, min_clean_accuracy)
        path = Path(baseline).expanduser()
        if output_directory and path.resolve() == output_directory.resolve():
            raise RoliError(f"The results would replace baseline={str(baseline)!r}. Choose another --output_dir.")
        run = RunDirectory(path).read_run()
        if run.results is None or not run.samples:
            raise RoliError(
                f"baseline={str(baseline)!r} has no per-image results. "
                "Run hf-roli evaluate on the baseline model, and pass its --output_dir."
            )
        return cls(min_robust_accuracy, min_clean_accuracy, run)

    def check_pairable(self, conditions: EvaluationConditions) -> None:
        """Raise `RoliError` if an evaluation under `conditions` could not be paired with the baseline."""
        if self.baseline and (conflict := EvaluationConditions.from_run(self.baseline).find_conflict(conditions)):
            raise RoliError(f"Cannot pair --baseline with this evaluation: {conflict}")

    def apply(self, results: Results, samples: Sequence[SampleResult]) -> GateResult:
        """Test every requirement.

        Args:
            results: The evaluation.
            samples: Its per-image results.

        Returns:
            The outcome. Its reason has the requirements that failed or, if none did, all of them.
        """
        is_blackbox = results["level"] == "blackbox"
        findings = [
            (False, f"the {'output' if is_blackbox else 'gradient masking'} check '{check['name']}' failed")
            for check in results["checks"]
            if not check["passed"]
        ]
        # Copies of training images must not lift a model over a floor.
        scores = results.get("without_training_images") or results
        images = f"{scores['num_samples']} {'images' if scores is results else 'images not seen in training'}"
        for kind, accuracy, floor in (
            ("robust", scores["robust_accuracy"], self.min_robust_accuracy),
            ("clean", scores["clean_accuracy"], self.min_clean_accuracy),
        ):
            if floor is not None:
                relation = "reaches" if accuracy >= floor else "is below"
                name = "black-box robust" if is_blackbox and kind == "robust" else kind
                text = f"{name} accuracy {accuracy:.1%} on {images} {relation} --min_{kind}_accuracy {floor:g}"
                findings.append((accuracy >= floor, text))
        if self.baseline:
            change = pair_samples(self.baseline.samples, samples).compute_change("robust")
            passed = change.regression_p_value >= SIGNIFICANCE_LEVEL
            text = (
                f"robust accuracy {change.after:.1%} is {'not ' if passed else ''}significantly below the baseline's "
                f"{change.before:.1%} on the same {change.sample_count} images "
                f"({change.lost} lost, {change.gained} gained, p = {change.regression_p_value:.2g})"
            )
            findings.append((passed, text))
        failures = [text for passed, text in findings if not passed]
        reasons = failures or [text for _, text in findings]
        if results.get("without_smoothing"):
            reasons = [*reasons, "this tests `predict --smoothed false`, not the smoothed classifier that is served"]
        return GateResult(passed=not failures, reason="; ".join(reasons))
