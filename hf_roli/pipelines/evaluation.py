"""The evaluation and comparison jobs."""

import os
from pathlib import Path

from hf_roli.data.loading import read_source
from hf_roli.evaluation.attacks import LEVELS
from hf_roli.evaluation.evaluate import evaluate_robustness
from hf_roli.options.evaluation import EvaluateOptions, ReportOptions
from hf_roli.pipelines.output_directory import reserve_numbered_directory, reserve_results_directory
from hf_roli.results import Results
from hf_roli.runs.directory import REPORT_FILE
from hf_roli.runs.pages import write_comparison
from hf_roli.utils.errors import check_choice
from hf_roli.utils.logging import logger


def run_evaluation(options: EvaluateOptions) -> Results:
    """Evaluate a model or an ensemble, and write the results and the report.

    Args:
        options: The job's options.

    Returns:
        The contents of `results.json`.
    """
    check_choice("--level", options.level, LEVELS)
    output_dir, _lock = reserve_results_directory(options.output_dir, options.model[0], "evaluation")
    results = evaluate_robustness(
        options.model,
        read_source(options.dataset, **options.get_source_options()),
        eps=options.eps,
        norm=options.norm,
        level=options.level,
        max_queries=options.max_queries,
        max_samples=options.max_eval_samples,
        corruptions={"true": True, "false": False}.get(str(options.corruptions).lower(), options.corruptions),
        output_dir=output_dir,
        overwrite_output_dir=options.overwrite_output_dir,
        save_adversarial=options.save_adversarial,
        min_robust_accuracy=options.min_robust_accuracy,
        min_clean_accuracy=options.min_clean_accuracy,
        baseline=options.baseline,
        prompt_template=options.prompt_template,
        batch_size=options.per_device_eval_batch_size,
        seed=options.seed,
        bf16=options.bf16,
        torch_compile=options.torch_compile,
        disable_tqdm=options.disable_tqdm,
    )
    logger.info(f"Wrote the report to {Path(output_dir) / REPORT_FILE}.")
    return results


def run_comparison(options: ReportOptions) -> str | None:
    """Write the report, tables and plots that compare runs.

    Args:
        options: The job's options.

    Returns:
        The headline of a paired comparison, or `None` if the runs were not paired.
    """
    directories = [directory.expanduser().resolve() for directory in options.runs]
    if not (output_dir := options.output_dir):
        name, _lock = reserve_numbered_directory(str(directories[-1]), "comparison", Path.exists)
        output_dir = Path(name)
    # A run is named by its path below the common parent.
    root = os.path.commonpath([directory.parent for directory in directories])
    named_directories = {path.relative_to(root).as_posix(): path for path in directories}
    pair = write_comparison(named_directories, output_dir, paired=options.paired)
    logger.info(f"Wrote the report to {output_dir / REPORT_FILE}.")
    return pair.format_headline() if pair else None
