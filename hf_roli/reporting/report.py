"""The `report.html` of one run, and its plots."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hf_roli.reporting import figures
from hf_roli.reporting.certificate import render_certified_plot
from hf_roli.reporting.figures import CLEAN_COLOR, ROBUST_COLOR, create_axes, draw_line, encode_data_uri, render_plot
from hf_roli.reporting.runs import Run
from hf_roli.reporting.templating import render_template
from hf_roli.results import Results, SampleResult, list_norm_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The file names of the plots. "budget" is accuracy against eps.
PLOT_NAMES = ("budget", "queries", "certified", "accuracy", "loss", "candidates", "examples", "gradients")
_CONFUSION_COUNT = 8
_NORM_COLORS = (CLEAN_COLOR, "#2e8b57", "#7b4fa3", "#555555")


def _render_step_plot(axes: "Axes", run: Run) -> bytes | None:
    if not axes.lines:
        return None
    if any("probe_step" in entry for entry in run.history):
        axes.axvline(0, color="grey", linestyle=":")
        axes.set_xlabel(figures.STEP_LABEL)
    return render_plot(axes)


def _render_accuracy_plot(run: Run) -> bytes | None:
    axes = create_axes("step", "validation accuracy")
    names = {"clean": "smoothed", "robust": "certified, estimated"} if "sigma" in run.settings else {}
    for kind, color in (("clean", CLEAN_COLOR), ("robust", ROBUST_COLOR)):
        draw_line(axes, run.get_validation_curve(f"{kind}_accuracy"), color, label=names.get(kind, kind))
    axes.set_ylim(-0.02, 1.02)
    return _render_step_plot(axes, run)


def _render_loss_plot(run: Run) -> bytes | None:
    axes = create_axes("step", "loss", percent_axes="", legend_rows=2)
    clean, perturbed = ("smoothed", "one noisy copy") if "sigma" in run.settings else ("clean", "adversarial")
    draw_line(axes, run.get_training_loss_curve(), "black", label="training")
    draw_line(axes, run.get_validation_curve("loss"), CLEAN_COLOR, label=f"validation, {clean}")
    draw_line(axes, run.get_validation_curve("robust_loss"), ROBUST_COLOR, label=f"validation, {perturbed}")
    return _render_step_plot(axes, run)


def _render_eps_plot(results: Results) -> bytes:
    members = list_norm_results(results)
    axes = figures.create_eps_axes(results, legend_rows=len(members) + 2 if members else 1)
    for (name, member), color in zip(members, _NORM_COLORS, strict=False):
        points = [(point["eps"] / member["eps"], point["accuracy"]) for point in member["curve"]]
        draw_line(axes, points, color, label=f"{name} alone", linestyle="--", linewidth=1)
    points = [(point["eps"], point["accuracy"]) for point in results["curve"]]
    draw_line(axes, points, ROBUST_COLOR, label="worst case per image" if members else "")
    robust, (low, high) = results["robust_accuracy"], results["robust_interval"]
    label = "reported robust accuracy, with 95% interval"
    position = figures.get_evaluated_position(results)
    axes.errorbar(position, robust, [[robust - low], [high - robust]], fmt="ko", capsize=4, label=label)
    return render_plot(axes, legend_columns=1)


def _render_queries_plot(results: Results | None) -> bytes | None:
    if not (results and (queries := results.get("queries"))):
        return None
    axes = create_axes("queries per image", "accuracy")
    draw_line(axes, [(point["queries"], point["accuracy"]) for point in queries["curve"]], ROBUST_COLOR)
    axes.set(xscale="log", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    return render_plot(axes)


def _render_candidates_plot(run: Run) -> bytes | None:
    settings = run.metadata.training if run.metadata else {}
    entries = [entry for entry in run.history if "eval_clean_accuracy" in entry and "eval_robust_accuracy" in entry]
    if not (entries and isinstance(floor := settings.get("min_clean_accuracy"), int | float)):
        return None
    points = {entry["step"]: (entry["eval_clean_accuracy"], entry["eval_robust_accuracy"]) for entry in entries}
    axes = create_axes("clean validation accuracy", "robust validation accuracy", "xy", legend_rows=2)
    draw_line(axes, list(points.values()), CLEAN_COLOR, label="candidates", linestyle="", markersize=5)
    axes.axvline(floor, color="grey", linestyle="--", label=f"floor, {floor:.1%}")
    for step, point in points.items():
        if step == settings.get("selected_step"):
            style = {"marker": "*", "linestyle": "", "label": f"selected, step {step:g}"}
            draw_line(axes, [point], ROBUST_COLOR, markersize=14, **style)
    axes.margins(0.1)
    return render_plot(axes)


def _count_confusions(samples: Sequence[SampleResult]) -> dict[str, list[tuple[tuple[str, str], int]]]:
    """Return the commonest `(class, prediction)` pairs with their counts, by the title of their table."""
    counts = {
        "Under attack": Counter((each["label"], each["adversarial_prediction"]) for each in samples if each["attack"]),
        "On clean images": Counter(
            (each["label"], each["clean_prediction"]) for each in samples if not each["correct"]
        ),
    }
    return {title: counter.most_common(_CONFUSION_COUNT) for title, counter in counts.items() if counter}


def render_report(run: Run) -> tuple[str, dict[str, bytes]]:
    """Render a run's report.

    Args:
        run: A training run or an evaluation.

    Returns:
        A self-contained HTML page, and the PNG data of its plots by name.
    """
    plots = {
        "budget": _render_eps_plot(run.results) if run.results else None,
        "queries": _render_queries_plot(run.results),
        "certified": render_certified_plot(run.certificate) if run.certificate else None,
        "accuracy": _render_accuracy_plot(run),
        "loss": _render_loss_plot(run),
        "candidates": _render_candidates_plot(run),
    }
    plot_uris = {name: encode_data_uri(png) for name, png in plots.items() if png}
    # For each section, its tensors and the keys of those that are images.
    sections = {
        "examples": (run.examples if run.results else {}, ("images", "attacked", "changes")),
        "gradients": (run.gradients if "after" in run.gradients else {}, ("images", "before", "after")),
    }
    samples: dict[str, list[dict[str, object]]] = {name: [] for name in sections}
    for name, (tensors, image_keys) in sections.items():
        plots[name] = figures.render_image_grid([tensors[key] for key in image_keys]) if tensors else None
        for index in range(len(tensors.get("labels", ()))):
            annotations = {key: batch[index].item() for key, batch in tensors.items() if key not in image_keys}
            uris = [encode_data_uri(figures.encode_png(tensors[key][index])) for key in image_keys]
            samples[name].append({"uris": uris, **annotations})
    validation_sizes = (entry[key] for entry in run.history for key in entry if key.endswith("num_samples"))
    page = render_template(
        "report.html.jinja",
        run=run,
        results=run.results,
        certificate=run.certificate,
        plots=plot_uris,
        labels=run.labels,
        confusions=_count_confusions(run.samples),
        validation_size=next(validation_sizes, None),
        **samples,
    )
    return page, {name: png for name, png in plots.items() if png}
