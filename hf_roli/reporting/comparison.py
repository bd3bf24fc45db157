"""The page and the tables that compare runs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from hf_roli.reporting.before_after import BeforeAfter
from hf_roli.reporting.certificate import are_certificates_comparable, format_certified_cell, get_certified_columns
from hf_roli.reporting.comparison_plots import render_comparison_plots
from hf_roli.reporting.figures import encode_data_uri
from hf_roli.reporting.groups import SeedGroup, group_by_seed
from hf_roli.reporting.runs import BackboneMetadata, Run
from hf_roli.reporting.tables import Row, format_csv, format_markdown_table, list_columns
from hf_roli.reporting.templating import render_template
from hf_roli.results import format_level, format_threat_model, is_correct_on_single_class, list_norm_results

# The columns that must be equal for accuracies to be comparable: the displayed name, and the name in `table.csv`.
_CONDITION_COLUMNS = {"attack": "attack", "threat model": "budget", "images": "images"}


def _get_metrics(run: Run) -> Row:
    """Return a run's metrics under their column names in `table.csv`."""
    if (results := run.results) is None:
        if not (isinstance(metadata := run.metadata, BackboneMetadata) and metadata.tasks):
            return {}
        tasks = metadata.tasks.values()
        return {
            **{key: fmean(task[key] for task in tasks) for key in ("clean_accuracy", "robust_accuracy")},
            "attack": f"{run.validation_attack} on the {metadata.training['task']} task",
            "budget": run.settings["threat model"],
            "images": metadata.num_samples,
        }
    warnings = {
        "unreliable": results["reliable"] is False,
        "without smoothing": results.get("without_smoothing"),
        "seen in training": results["num_seen_in_training"],
        "correct on one class only": is_correct_on_single_class(results),
    }
    return {
        "clean_accuracy": results["clean_accuracy"],
        "robust_accuracy": results["robust_accuracy"],
        "robust_low": results["robust_interval"][0],
        "robust_high": results["robust_interval"][1],
        "attack": format_level(results),
        "budget": "{} at {} x {} px".format(format_threat_model(results), *results["attack_size"]),
        "images": results["num_samples"],
        "warning": ", ".join(warning for warning, applies in warnings.items() if applies),
        **{f"robust_accuracy at {name}": member["robust_accuracy"] for name, member in list_norm_results(results)},
    }


def _format_row(group: SeedGroup) -> dict[str, str]:
    """Format the mean of a group's metrics, with their range over the seeds."""
    metrics, row = [_get_metrics(run) for run in group.runs], {"run": group.name}
    for kind in ("robust", "clean"):
        values = [100 * value for m in metrics if isinstance(value := m.get(f"{kind}_accuracy"), int | float)]
        row[f"{kind}, %"] = f"{fmean(values):.1f}" if values else "not measured"
        if len(values) > 1:
            row[f"{kind}, %"] += f" ({min(values):.1f} to {max(values):.1f})"
    if warnings := sorted({str(m["warning"]) for m in metrics if m.get("warning")}):
        row["robust, %"] += f" ({'; '.join(warnings)})"
    if len(metrics) > 1:
        row["seeds"] = str(len(metrics))
    elif results := group.runs[0].results:
        row["95% interval"] = " to ".join(f"{100 * bound:.1f}" for bound in results["robust_interval"])
    members = [list_norm_results(run.results) for run in group.runs if run.results]
    for by_seed in zip(*members, strict=True):
        row[f"{by_seed[0][0]} alone, %"] = f"{fmean(100 * each['robust_accuracy'] for _, each in by_seed):.1f}"
    row |= {name: str(metrics[0][key]) for name, key in _CONDITION_COLUMNS.items() if key in metrics[0]}
    if certificates := [run.certificate for run in group.runs if run.certificate]:
        row["certified, %"] = format_certified_cell(certificates)
    if group.seconds:
        row["minutes"] = f"{group.seconds / 60:.1f}"
    if group.parameter_count:
        row["trained parameters"] = f"{group.parameter_count:,}"
    return row


def render_comparison(
    runs: Mapping[str, Run], missing: Sequence[str], pair: BeforeAfter | None
) -> tuple[dict[str, str], dict[str, bytes]]:
    """Render the comparison page, its tables and its plots.

    Args:
        runs: The runs by the name to show.
        missing: The names of runs that have no results.
        pair: The paired comparison of `runs`, if they are two that allow it.

    Returns:
        The text files by file name, and the PNG data by plot name.
    """
    groups = group_by_seed(runs)
    rows = [_format_row(group) for group in groups]
    conditions = {name: {row.get(name) for row in rows} for name in _CONDITION_COLUMNS}
    shared = {name: value for name, values in conditions.items() if len(values) == 1 for value in values if value}
    test_sets = {run.test_set_id for run in runs.values() if run.results}
    certificates = [run.certificate for run in runs.values() if run.certificate]
    has_only_certificates = len(certificates) == len(runs) and not test_sets
    attacks_match = has_only_certificates or (len(shared) == len(conditions) and len(test_sets) <= 1)
    settings = [{"run": group.name, **group.runs[0].settings} for group in groups]
    differing = [name for name in list_columns(settings) if len({str(row.get(name)) for row in settings}) > 1]
    # An audit has no training to compare with.
    compares_training = not pair or all(run.metadata for run in runs.values())
    plots = render_comparison_plots(groups) if compares_training else {}
    plots |= {"budget": pair.render_eps_plot()} if pair else {}
    attacked_runs = [run for run in runs.values() if run.metadata and "sigma" not in run.settings]
    page = render_template(
        "comparison.html.jinja",
        pair=pair,
        compares_training=compares_training,
        validation_attack=" or ".join(sorted({run.validation_attack for run in attacked_runs})),
        rows=rows,
        columns=[name for name in list_columns(rows) if name not in shared],
        shared=shared,
        missing=missing,
        comparable=attacks_match and are_certificates_comparable(certificates),
        settings=[{name: row.get(name, "") for name in differing} for row in settings] if differing else [],
        plots={name: encode_data_uri(png) for name, png in plots.items()},
    )
    per_run = [
        {
            "run": name,
            **_get_metrics(run),
            **get_certified_columns(run.certificate),
            "seconds": run.seconds,
            **run.settings,
        }
        for name, run in runs.items()
    ]
    per_class = [{"run": name, **row} for name, run in runs.items() if run.results for row in run.results["per_class"]]
    files = {"report.html": page, "table.md": format_markdown_table(rows), "table.csv": format_csv(per_run)}
    return files | {"per_class.csv": format_csv(per_class)} | (pair.format_tables() if pair else {}), plots
