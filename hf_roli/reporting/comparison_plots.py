"""The plots that compare runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullFormatter

from hf_roli.attacks.threat_models import Threat
from hf_roli.reporting.figures import (
    STEP_LABEL,
    create_axes,
    draw_line,
    format_compact_threat,
    render_plot,
    shorten_label,
)
from hf_roli.reporting.groups import SeedGroup
from hf_roli.reporting.runs import Points, Run
from hf_roli.reporting.transfer import compute_transfer_points
from hf_roli.results import get_threat_model

COMPARISON_PLOT_NAMES = (
    "time",
    "parameters",
    "validation",
    "validation-time",
    "certified-validation",
    "loss",
    "transfer",
    "budget",
)
_MARKERS = "osD^vP*X"
# For each legend entry, a solid curve and optionally a dashed one.
_Series = dict[str, list[Points]]


@dataclass(frozen=True)
class _Plot:
    x_label: str
    y_label: str
    series: _Series
    percent_axes: str = "y"
    is_scatter: bool = False
    set_limits: Callable[[Axes], None] | None = None
    # The threat model of each series, which the legend shows if they differ.
    threats: Sequence[Threat | None] = ()

    def render(self) -> bytes | None:
        names = [shorten_label(name) for name in self.series]
        if len(set(self.threats) - {None}) > 1:
            names = [_append_threat(*pair) for pair in zip(names, self.threats, strict=True)]
        columns = 2 if max(map(len, names), default=0) <= 19 else 1
        row_count = math.ceil(len(names) / columns) + sum(name.count("\n") for name in names)
        axes = create_axes(self.x_label, self.y_label, self.percent_axes, row_count)
        legend: dict[int, tuple[Line2D, str]] = {}
        for index, (name, curves) in enumerate(zip(names, self.series.values(), strict=True)):
            # The style depends only on the index, so a run looks the same in every plot.
            color, marker = f"C{index % 10}", _MARKERS[index // 10 % len(_MARKERS)]
            for points, dashes in zip(curves, ("-", "--"), strict=False):
                linestyle, size = ("", 7) if self.is_scatter else (dashes, 3)
                for line in draw_line(axes, points, color, marker=marker, markersize=size, linestyle=linestyle):
                    legend.setdefault(index, (line, name))
        if legend and self.set_limits:
            self.set_limits(axes)
        return render_plot(axes, columns, list(legend.values())) if legend else None


def _append_threat(name: str, threat: Threat | None) -> str:
    suffix = f"at {format_compact_threat(threat)}" if threat else ""
    return name + ("\n" if len(name + suffix) > 44 else " ") + suffix


def _set_time_limits(axes: Axes) -> None:
    # Accuracy starts at zero: limits that fit the points would make noise look like a difference.
    axes.set(xlim=(0, 1.1 * axes.dataLim.xmax), ylim=(-0.01, 1.1 * axes.dataLim.ymax + 0.01))


def _set_parameter_limits(axes: Axes) -> None:
    _set_time_limits(axes)
    low, high = axes.dataLim.intervalx
    axes.set_xlim(10 ** math.floor(math.log10(low / 1.2)), 10 ** math.ceil(math.log10(high * 1.2)))
    axes.set_xscale("log")
    axes.xaxis.set(major_formatter=EngFormatter(), minor_formatter=NullFormatter())


def _average_curves(curves: Sequence[Points]) -> Points:
    return [(fmean(x for x, _ in points), fmean(y for _, y in points)) for points in zip(*curves, strict=False)]


def render_comparison_plots(groups: Sequence[SeedGroup]) -> dict[str, bytes]:
    """Return the PNG data, by name, of each plot for which `groups` have data."""

    def build_scatter(get_x: Callable[[SeedGroup], float | None]) -> _Series:
        points = {group.name: (get_x(group), group.get_accuracy("robust_accuracy")) for group in groups}
        return {name: [[] if x is None or y is None else [(x, y)]] for name, (x, y) in points.items()}

    def build_curves(*getters: Callable[[Run], Points], smoothed: bool = False) -> _Series:
        """A smoothing run validates without an attack, so its curves share no plot with those of other runs."""
        selected = {g.name: [run for run in g.runs if ("sigma" in run.settings) == smoothed] for g in groups}
        return {
            name: [_average_curves([get(run) for run in runs]) for get in getters] for name, runs in selected.items()
        }

    seconds, test, validation = "training time (s)", "robust accuracy", "robust validation accuracy"
    by_step = build_curves(lambda run: run.get_validation_curve("robust_accuracy"))
    by_time = build_curves(lambda run: run.get_validation_curve("robust_accuracy", by_time=True))
    estimates = build_curves(lambda run: run.get_validation_curve("robust_accuracy"), smoothed=True)
    losses = build_curves(lambda run: run.get_validation_curve("robust_loss"), Run.get_training_loss_curve)
    times, sizes = build_scatter(lambda group: group.seconds), build_scatter(lambda group: group.parameter_count)
    transfer = {name: [points] for name, points in compute_transfer_points(groups).items()}
    runs = [group.runs[0] for group in groups]
    tested = [get_threat_model(run.results) if run.results else None for run in runs]
    build_test_plot = partial(_Plot, is_scatter=True, threats=tested)
    build_validation_plot = partial(_Plot, threats=[run.metadata.threat if run.metadata else None for run in runs])
    plots = {
        "time": build_test_plot(seconds, test, times, set_limits=_set_time_limits),
        "parameters": build_test_plot("trained parameters", test, sizes, set_limits=_set_parameter_limits),
        "validation": build_validation_plot(STEP_LABEL, validation, by_step),
        "validation-time": build_validation_plot(seconds, validation, by_time),
        "certified-validation": build_validation_plot(STEP_LABEL, "estimated certified accuracy", estimates),
        "loss": build_validation_plot(
            STEP_LABEL, "robust validation loss;\ndashed: training loss", losses, percent_axes=""
        ),
        "transfer": _Plot("transferred accuracy", "transferred robustness", transfer, "xy", is_scatter=True),
    }
    return {name: png for name, plot in plots.items() if (png := plot.render())}
