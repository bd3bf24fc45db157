"""Recognize this package's files in a directory that has no record, as releases up to 0.4 wrote them.

The names are those of the stored formats, and do not follow later changes.
"""

from contextlib import suppress
from pathlib import Path

from hf_roli.utils.files import read_json

_FULL_MODEL = ("config.json", "model.safetensors")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_EVALUATION = ("results.json", "examples.safetensors", "report.html", "plots/budget.png", "plots/examples.png")
_RUN = (
    *("roli_config.json", "pretraining.json", "preprocessor_config.json", "split.json", "history.json", "README.md"),
    *("gradients.safetensors", "plots/accuracy.png", "plots/loss.png", "plots/gradients.png", *_EVALUATION),
)
_COMPARISON = ("report.html", "table.md", "table.csv", "per_class.csv")
_COMPARISON_PLOTS = ("time", "parameters", "validation", "validation-time", "loss", "transfer")
# The report was written last, but for its plots.
_PLOT_DELAY_SECONDS = 10


def _read_keys(file: Path, section: str | None = None) -> set[str]:
    with suppress(OSError, KeyError, TypeError, ValueError):
        return set(read_json(file)[section] if section else read_json(file))
    return set()


def _list_names(directory: Path) -> list[str]:
    names = ["trials.csv"] if (directory / "sweep.db").exists() else []
    if any("threat" in _read_keys(directory / name) for name in ("roli_config.json", "pretraining.json")):
        return [*_RUN, *(_ADAPTER if (directory / _ADAPTER[0]).exists() else _FULL_MODEL)]
    if _read_keys(directory / "results.json") >= {"format_version", "robust_accuracy", "attack_size"}:
        names += _EVALUATION
    elif all((directory / name).exists() for name in _COMPARISON):
        names += [*_COMPARISON, *(f"plots/{name}.png" for name in _COMPARISON_PLOTS)]
    # An imported checkpoint. timm's own configurations have more keys.
    if _read_keys(directory / "config.json", "pretrained_cfg") == {
        "input_size",
        "interpolation",
        "crop_pct",
        "mean",
        "std",
    }:
        names += _FULL_MODEL
    return names


def list_unrecorded_files(directory: Path) -> dict[str, bool]:
    """List the files that a release without a record wrote.

    Args:
        directory: Any directory, which need not exist.

    Returns:
        For each file's relative path, whether it was edited, as judged by its modification time.
    """
    times = {
        name: (directory / name).stat().st_mtime for name in _list_names(directory) if (directory / name).is_file()
    }
    return {name: time > times.get("report.html", time) + _PLOT_DELAY_SECONDS for name, time in times.items()}
