"""Write the page that compares several runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hf_roli.reporting.before_after import CLASS_CHANGES_FILE, REGRESSIONS_FILE, BeforeAfter
from hf_roli.reporting.comparison import render_comparison
from hf_roli.reporting.comparison_plots import COMPARISON_PLOT_NAMES
from hf_roli.reporting.pairing import EvaluationConditions
from hf_roli.reporting.runs import Run
from hf_roli.runs.directory import REPORT_FILE, RunDirectory
from hf_roli.utils.errors import RoliError, format_truncated_list
from hf_roli.utils.logging import logger

COMPARISON_FILES = (
    *(REPORT_FILE, "table.md", "table.csv", "per_class.csv", CLASS_CHANGES_FILE, REGRESSIONS_FILE),
    *(f"plots/{name}.png" for name in COMPARISON_PLOT_NAMES),
)


def _pair_runs(runs: Mapping[str, Run], is_required: bool) -> BeforeAfter | None:
    """Pair two runs if they allow it. A conflict is an error if `is_required`, or if the first run is an audit."""
    if len(runs) != 2:
        conflict: str | None = f"that takes two directories with results, not {len(runs)}."
    elif unpairable := [name for name, run in runs.items() if not (run.results and run.samples)]:
        conflict = f"{unpairable[0]} has no per-image results. Evaluate its model again."
    else:
        (first_name, before), (second_name, after) = runs.items()
        if not (conflict := EvaluationConditions.from_run(before).find_conflict(EvaluationConditions.from_run(after))):
            return BeforeAfter.from_runs((first_name, second_name), before, after)
        is_required |= before.metadata is None
    message = f"Cannot pair {format_truncated_list(runs)}: {conflict}"
    if is_required:
        raise RoliError(f"{message} --paired false lists them side by side.")
    if len(runs) == 2:
        logger.warning(message)
    return None


def write_comparison(
    directories: Mapping[str, Path], output_dir: Path, missing: Sequence[str] = (), *, paired: bool | None = False
) -> BeforeAfter | None:
    """Write `report.html`, its plots and the tables that compare runs.

    Args:
        directories: Run or evaluation directories, by the name to show.
        output_dir: Where to write. It must not contain a run.
        missing: The names of expected runs that have no directory, which the page lists.
        paired: Whether to compare two runs image by image. `None` does so if they allow it.

    Returns:
        The paired comparison, if there is one.
    """
    output = RunDirectory(output_dir)
    output.check_comparison_writable(COMPARISON_FILES)
    runs = {name: RunDirectory(path).read_run() for name, path in directories.items()}
    empty = [name for name, run in runs.items() if not (run.metadata or run.results or run.certificate)]
    if invalid := [directories[name] for name in empty if len(empty) == len(runs) or not directories[name].is_dir()]:
        raise RoliError(f"There is no saved run and no result in {format_truncated_list(invalid)}. Check the path.")
    if missing := [*missing, *empty]:
        logger.warning(f"Skipped, with no saved run and no result: {format_truncated_list(missing)}.")
    runs = {name: run for name, run in runs.items() if name not in empty}
    pair = None if paired is False else _pair_runs(runs, is_required=bool(paired))
    files, plots = render_comparison(runs, missing, pair)
    # Spreadsheets need the byte order mark to detect UTF-8.
    contents = {name: text.encode("utf-8-sig" if name.endswith(".csv") else "utf-8") for name, text in files.items()}
    contents |= {f"plots/{name}.png": png for name, png in plots.items()}
    output.check_comparison_writable(contents)
    output.write_comparison(contents)
    return pair
