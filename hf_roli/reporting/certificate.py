"""The plot of a certificate, and its entries in the Hub's metadata and in comparisons."""

from collections.abc import Sequence
from statistics import fmean

from hf_roli.certificates import Certificate, format_certified_conditions, is_certified_on_single_class
from hf_roli.reporting.figures import ROBUST_COLOR, create_axes, render_plot


def render_certified_plot(certificate: Certificate) -> bytes:
    """Return the PNG data of the certified accuracy of `certificate` against the radius, with its undecided band."""
    curve = certificate["curve"]
    radii, lower = [point["radius"] for point in curve], [point["certified_accuracy"] for point in curve]
    upper, targeted = [point["max_accuracy"] for point in curve], [point for point in curve if point["targeted"]]
    axes = create_axes("L2 radius", "smoothed classifier's accuracy", legend_rows=2)
    # Between two radii, only the value at the larger one is proven.
    axes.plot(radii, lower, color=ROBUST_COLOR, drawstyle="steps-pre", label="certified")
    axes.fill_between(radii, lower, upper, step="pre", color="grey", alpha=0.2, linewidth=0, label="undecided")
    accuracies = [point["certified_accuracy"] for point in targeted]
    axes.plot([point["radius"] for point in targeted], accuracies, "ko", markersize=5, label="requested radius")
    axes.set_ylim(-0.02, 1.02)
    return render_plot(axes)


def _describe_conditions(certificate: Certificate) -> str:
    sigma, count = certificate["sigma"], certificate["num_samples"]
    failure = f"failure probability {certificate['failure_probability']:g}"
    return f"{format_certified_conditions(certificate)}, sigma {sigma:g}, {failure}, {count} images"


def _list_warnings(certificate: Certificate) -> list[str]:
    warnings = {
        "seen in training": certificate["num_seen_in_training"],
        "correct on one class only": is_certified_on_single_class(certificate),
    }
    return [warning for warning, applies in warnings.items() if applies]


def are_certificates_comparable(certificates: Sequence[Certificate]) -> bool:
    """Return whether `certificates` are of the same radius and images. Their sigma may differ: it is the defense's."""
    keys = ("radius", "attack_size", "failure_probability", "num_samples", "images_digest")
    return len({str([each.get(key) for key in keys]) for each in certificates}) <= 1


def list_certified_metrics(certificate: Certificate) -> list[dict[str, object]]:
    """Return the `model-index` metrics of `certificate`; none if it includes training images."""
    name = f"Certified accuracy of the smoothed classifier ({_describe_conditions(certificate)})"
    metric = {"type": "certified_accuracy", "name": name, "value": certificate["certified_accuracy"]}
    return [] if certificate["num_seen_in_training"] else [metric]


def get_certified_columns(certificate: Certificate | None) -> dict[str, object]:
    """Return the columns of `certificate` in the `table.csv` of a comparison."""
    if certificate is None:
        return {}
    return {
        "certified_accuracy": certificate["certified_accuracy"],
        "certificate": _describe_conditions(certificate),
        "certificate_warning": ", ".join(_list_warnings(certificate)),
    }


def format_certified_cell(certificates: Sequence[Certificate]) -> str:
    """Return the mean certified accuracy in percent under each of the conditions that `certificates` have."""
    groups: dict[str, list[float]] = {}
    for certificate in certificates:
        groups.setdefault(_describe_conditions(certificate), []).append(100 * certificate["certified_accuracy"])
    cell = "; ".join(f"{fmean(values):.1f} ({conditions})" for conditions, values in groups.items())
    warnings = sorted({warning for certificate in certificates for warning in _list_warnings(certificate)})
    return cell + (f" ({'; '.join(warnings)})" if warnings else "")
