"""Read a sweep file: the cells to compare, and the search space of each.

Option values stay text here, because directory names and the stored settings derive from the text.
"""

import itertools
import re
from contextlib import suppress
from dataclasses import dataclass

from hf_roli.data.presets import PRESET_CONFIG
from hf_roli.pipelines.parsing import OptionParser, TextOptions, TextValue, build_options, list_option_names
from hf_roli.pipelines.training import JOB_CLASSES
from hf_roli.trainer.objectives import get_objective
from hf_roli.trainer.recipes import get_paper_rate_scale
from hf_roli.utils.errors import RoliError, build_unknown_name_error, check_choice
from hf_roli.utils.fields import Role

_KEYS = ("command", "flags", "compare", "search", "trials", "prune")


@dataclass(frozen=True)
class Range:
    """An interval to search, on a logarithmic scale if `log` is set."""

    low: float
    high: float
    log: bool


type SearchSpace = dict[str, list[str] | Range]


@dataclass(frozen=True)
class Cell:
    """One combination of the compared values. `options["model"]` may be the options of a pretraining job."""

    name: str
    options: TextOptions
    search_space: SearchSpace

    def list_grid_points(self) -> list[dict[str, str]]:
        """Return every combination of the searched lists."""
        lists = {name: values for name, values in self.search_space.items() if isinstance(values, list)}
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


@dataclass(frozen=True)
class Plan:
    """A sweep. `trial_count` is the trials per cell of an adaptive search, or `None` for a grid search."""

    command: str
    cells: list[Cell]
    trial_count: int | None
    prune: bool


def slugify(text: str) -> str:
    """Return `text` with only characters that are safe in a directory name."""
    return re.sub(r"[^\w.=+-]+", "_", text).strip("._")


def build_plan(document: TextValue, overrides: TextOptions) -> Plan:
    """Expand a sweep file into its cells.

    Args:
        document: The sweep file's contents.
        overrides: Options that replace the file's. An overridden option is neither compared nor searched.

    Returns:
        The plan.
    """
    if not isinstance(document, dict):
        raise RoliError(f"A sweep file must be a YAML mapping with keys from {', '.join(_KEYS)}.")
    for key in document.keys() - set(_KEYS):
        raise build_unknown_name_error("key in the sweep file:", key, _KEYS)
    check_choice("command", command := str(document.get("command", "train")), JOB_CLASSES)
    check_choice("prune", prune := str(document.get("prune", "true")).lower(), ("true", "false"))
    trial_count = int(trials) if (trials := str(document.get("trials"))).isdecimal() else None
    if "trials" in document and not trial_count:
        raise RoliError(f"trials must be a positive integer; got {trials!r}.")

    parser, cells = OptionParser(JOB_CLASSES[command]), []
    axes = [_read_axis(*axis) for axis in _get_section(document, "compare").items() if axis[0] not in overrides]
    for groups in itertools.product(*axes):
        compared = {name: value for _, group in groups for name, value in group.items()}
        if conflicts := sorted(compared.keys() & overrides.keys()):
            raise RoliError(f"--{conflicts[0]} conflicts with a named group of the sweep. Change it in the sweep file.")
        recipe: TextOptions = {"recipe": "paper"} if document.get("search") == "paper" else {}
        options = recipe | _get_section(document, "flags") | compared | overrides
        space = _build_paper_grid(options) if recipe else _read_search_space(_get_section(document, "search"), parser)
        space = {name: values for name, values in space.items() if name not in compared | overrides}
        _check_names([*options, *space], parser)
        if isinstance(pretraining := options.get("model"), dict):
            _check_names(list(pretraining), OptionParser(JOB_CLASSES["pretrain"]))
            inherited = list_option_names(JOB_CLASSES["pretrain"], Role.SHARED_WITH_PRETRAINING)
            options["model"] = {name: options[name] for name in inherited if name in options} | pretraining
        if trial_count is None and any(isinstance(values, Range) for values in space.values()):
            raise RoliError("A range under search requires an adaptive search. Set trials, or list the values.")
        cells.append(Cell(slugify("_".join(name for name, _ in groups)) or "search", options, space))
    if len({cell.name.casefold() for cell in cells}) < len(cells):
        raise RoliError("Two values under compare have the same name. Name each one, as in `name: {flag: value}`.")
    return Plan(command, cells, trial_count, prune == "true")


def validate_plan(plan: Plan) -> None:
    """Raise a `RoliError` for invalid options that would fail every trial of a cell.

    Args:
        plan: The plan to validate.
    """
    parsers = {command: OptionParser(classes) for command, classes in JOB_CLASSES.items()}
    for cell in plan.cells:
        options = cell.options | {
            name: values[0] if isinstance(values, list) else str(values.low)
            for name, values in cell.search_space.items()
        }
        jobs = [(plan.command, options)]
        if isinstance(pretraining := options.get("model"), dict):
            jobs = [("pretrain", pretraining), (plan.command, options | {"model": "pretrained"})]
        try:
            for command, text_values in jobs:
                values = parsers[command].convert_values(text_values)
                for options_class in JOB_CLASSES[command]:
                    build_options(options_class, values)
        except RoliError as error:
            raise RoliError(f"In the sweep's cell {cell.name}: {error}") from error


def _get_section(document: TextOptions, key: str) -> TextOptions:
    if not isinstance(section := document.get(key) or {}, dict):
        raise RoliError(f"In a sweep file, {key} must be a mapping such as `flag: value`; got {section!r}.")
    return section


def _check_names(names: list[str], parser: OptionParser) -> None:
    for name in names:
        if name in list_option_names(parser.dataclass_types, Role.SET_BY_SWEEP):
            raise RoliError(f"A sweep sets {name} itself. Remove it.")
        if name not in parser.actions:
            raise build_unknown_name_error("flag in the sweep:", name, parser.actions)


def _get_strings(values: TextValue) -> list[str]:
    """Return the items of a list of strings, and an empty list for any other value."""
    is_flat_list = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return list(map(str, values)) if is_flat_list else []


def _read_axis(axis: str, values: TextValue) -> list[tuple[str, TextOptions]]:
    """Return the named option groups of an axis: an option with a list of values, or a mapping of groups."""
    if strings := _get_strings(values):
        names = [value.rstrip("/").rpartition("/")[2] if axis in ("model", "dataset") else value for value in strings]
        names = [name if name[:1].isalpha() and name not in ("true", "false") else f"{axis}={name}" for name in names]
        return [(name, {axis: value}) for name, value in zip(names, strings, strict=True)]
    if values and isinstance(values, dict) and all(isinstance(group, dict) for group in values.values()):
        return [(name, _get_section(values, name)) for name in values]
    raise RoliError(f"Under compare, {axis} must be a list of values, or named groups such as `name: {{flag: value}}`.")


def _read_search_space(section: TextOptions, parser: OptionParser) -> SearchSpace:
    space: SearchSpace = {}
    for name, values in section.items():
        if name in list_option_names(parser.dataclass_types, Role.NOT_SEARCHABLE):
            raise RoliError(f"{name} changes what validation measures, so it cannot be searched. Put it under compare.")
        is_integer = name in parser.actions and parser.actions[name].type is int
        space[name] = list(dict.fromkeys(_get_strings(values))) or _read_range(name, values, is_integer)
    objectives = _get_strings(section.get("objective", []))
    if len({get_objective(name).adds_noise for name in objectives}) > 1:
        raise RoliError(
            f"objective={objectives} mixes training under noise with training under attack, whose validation measures "
            "different things, so it cannot be searched. Put it under compare."
        )
    return space


def _read_range(name: str, values: TextValue, is_integer: bool) -> Range:
    if isinstance(values, dict) and values.keys() <= {"low", "high", "log"}:
        with suppress(ValueError):
            low, high = ((int if is_integer else float)(str(values.get(bound))) for bound in ("low", "high"))
            log = str(values.get("log")).lower() == "true"
            if low < high and (low > 0 or not log):
                return Range(low, high, log)
    raise RoliError(f"Under search, {name} must be a list, or a range such as {{low: 1e-4, high: 1e-2, log: true}}.")


def _build_paper_grid(options: TextOptions) -> SearchSpace:
    method, grid = str(options.get("method", "lora")), PRESET_CONFIG["grid"]
    check_choice("With search: paper, method", method, grid["base_rate"])
    rates = grid["base_rate"][method]
    if options.get("head_init") != "ranli" and method != "linear":
        rates = [*rates, *(rate / 10 for rate in rates)]
    batch_size = int(str(options.get("per_device_train_batch_size") or 0))
    scale = get_paper_rate_scale(batch_size, int(str(options.get("gradient_accumulation_steps") or 1)))
    return {
        "learning_rate": list(dict.fromkeys(f"{rate * scale:.6g}" for rate in rates)),
        "weight_decay": [f"{decay:g}" for decay in grid["weight_decay"]],
    }
