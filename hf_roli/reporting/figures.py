"""The shared plot style, and PNG encoding of plots and images."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

from hf_roli.attacks.threat_models import Threat, ThreatModel
from hf_roli.results import Results, get_threat_model

# Loading a model imports this module and draws nothing, so matplotlib is imported on first use.
if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

CLEAN_COLOR, ROBUST_COLOR = "#2a6fbb", "#d1571b"
STEP_LABEL = "step (stage 1 ends at 0)"
# In inches. At a phone's width, the labels are still ten pixels tall.
_WIDTH, _HEIGHT = 4.6, 3.1


def create_axes(x_label: str, y_label: str, percent_axes: str = "y", legend_rows: int = 1) -> "Axes":
    """Create an empty plot.

    Args:
        x_label, y_label: The axis labels.
        percent_axes: The axes that show fractions as percentages: `"x"`, `"y"`, `"xy"` or `""`.
        legend_rows: The number of legend rows to reserve height for.

    Returns:
        The only axes of a new figure.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=(_WIDTH, _HEIGHT + 0.2 * (legend_rows - 1)), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    for name in percent_axes:
        getattr(axes, f"{name}axis").set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6) + 0:g}%")
    return axes


def create_eps_axes(results: Results, legend_rows: int = 1) -> "Axes":
    """Return an empty plot of accuracy against the eps values of `results`, with room for `legend_rows`."""
    threat, eps_values = get_threat_model(results), [point["eps"] for point in results["curve"]]
    if isinstance(threat, ThreatModel):
        scale, x_label = threat.geometry.eps_denominator, threat.geometry.eps_axis_label
    else:
        scale, x_label = 1, f"multiple of each eps\n({format_compact_threat(threat)})"
    axes = create_axes(x_label, "accuracy", legend_rows=legend_rows)
    axes.set_ylim(-0.02, 1.02)
    axes.set_xticks(eps_values, [f"{eps * scale:.3g}" for eps in eps_values])
    return axes


def get_evaluated_position(results: Results) -> float:
    """Return the x of the evaluated eps on the axes that `create_eps_axes` creates for `results`."""
    return 1.0 if isinstance(eps := results["eps"], list) else eps


def format_compact_threat(threat: Threat) -> str:
    """Return a name of `threat` that fits into a plot."""
    return " + ".join(map(str, threat.members))


def shorten_label(label: str) -> str:
    """Return `label` without its middle if it is too wide for a legend."""
    return label if len(label) <= 40 else f"{label[:19]}…{label[-20:]}"


def draw_line(axes: "Axes", points: Sequence[tuple[float, float]], color: str, **style: str | int) -> list["Line2D"]:
    """Draw a line with markers.

    Args:
        axes: The plot.
        points: The `(x, y)` points.
        color: A matplotlib color.
        **style: Other properties of `Line2D`.

    Returns:
        The line, or an empty list if there are no points.
    """
    lines = axes.plot(*zip(*points, strict=True), color=color, marker="o", markersize=3) if points else []
    for line in lines:
        line.update(style)
    return lines


def render_plot(axes: "Axes", legend_columns: int = 2, legend_entries: Sequence[tuple["Artist", str]] = ()) -> bytes:
    """Add the legend to a plot, and encode it.

    Args:
        axes: The output of `create_axes`.
        legend_columns: The number of columns in the legend.
        legend_entries: Handles with their labels. Empty, the lines' own labels are used.

    Returns:
        PNG data.
    """
    figure, file = cast("Figure", axes.figure), io.BytesIO()
    if entries := legend_entries or list(zip(*axes.get_legend_handles_labels(), strict=True)):
        # Labels are set afterwards: matplotlib hides one that starts with "_", and parses "$" as math.
        handles, placeholders = [handle for handle, _ in entries], ["x"] * len(entries)
        legend = figure.legend(handles, placeholders, loc="outside upper left", ncols=legend_columns, frameon=False)
        for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=label, parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    return file.getvalue()


def encode_png(pixels: Tensor, scale: int = 1) -> bytes:
    """Return the PNG data of uint8 `pixels` of shape `(3, height, width)`, enlarged `scale` times."""
    image, file = to_pil_image(pixels), io.BytesIO()
    image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST).save(file, "png")
    return file.getvalue()


def render_image_grid(rows: Sequence[Tensor]) -> bytes:
    """Return the PNG data of a grid whose `rows` are uint8 batches of shape `(batch, 3, height, width)`."""
    grid = make_grid([image for row in rows for image in row], nrow=len(rows[0]), padding=1, pad_value=255)
    return encode_png(grid, max(128 // rows[0].shape[-1], 1))


def encode_data_uri(png: bytes) -> str:
    """Return `png` as a URI that an HTML page can embed."""
    return "data:image/png;base64," + base64.b64encode(png).decode()
