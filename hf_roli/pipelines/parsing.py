"""Convert text, from a command line or a YAML file, to typed options."""

import json
from argparse import SUPPRESS, Action, ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers.hf_argparser import HfArgumentParser, string_to_bool

from hf_roli.utils.errors import RoliError, format_first_line
from hf_roli.utils.fields import Role, list_field_names

# YAML whose scalars are all strings.
type TextValue = str | list[TextValue] | dict[str, TextValue]
type TextOptions = dict[str, TextValue]


class OptionParser(HfArgumentParser):
    """A parser that returns only the options that were given, and leaves defaults to the dataclasses.

    Args:
        classes: The dataclasses whose fields are the options.
    """

    def __init__(self, classes: Sequence[type]) -> None:
        self.actions: dict[str, Action] = {}
        super().__init__(classes, add_help=False, allow_abbrev=False, usage=SUPPRESS)

    def add_argument(self, *names: str, **settings: Any) -> Action:
        """Add an option. A field's metadata may set `positional`, or `value_count` for a list of fixed length."""
        settings.pop("required", None)
        if settings.get("type") is string_to_bool:
            # Upstream requires a value if the default is `None`.
            settings |= {"nargs": "?", "const": True}
        if "value_count" in settings:
            settings["nargs"] = settings.pop("value_count")
        if settings.pop("positional", False):
            names = (names[0].removeprefix("--"),)
        action: Action = super().add_argument(*names, **settings | {"default": SUPPRESS})
        self.actions.setdefault(action.dest, action)
        return action

    def error(self, message: str) -> NoReturn:
        """Raise a `RoliError` instead of printing a usage message of hundreds of flags."""
        raise RoliError(f"{message}. See --help.")

    def convert_values(self, values: Mapping[str, TextValue]) -> dict[str, object]:
        """Convert YAML values by the rules of the command line.

        Args:
            values: Text values by option name. Null values are dropped.

        Returns:
            The typed values by option name.
        """
        return {name: self._convert(name, value) for name, value in values.items() if value not in ("", "null", "~")}

    def _convert(self, name: str, value: TextValue) -> object:
        action, items = self.actions[name], value if isinstance(value, list) else [value]
        expected_count = action.nargs if isinstance(action.nargs, int) else 1
        if len(items) != expected_count and not (action.nargs == "+" and items):
            self.error(f"--{name} takes {expected_count} value(s); got {value}")
        assert callable(action.type)
        try:
            converted = [action.type(item if isinstance(item, str) else json.dumps(item)) for item in items]
        except (ArgumentTypeError, TypeError, ValueError) as error:
            self.error(f"--{name} has the invalid value {value!r}: {str(error).rstrip('.')}")
        if action.choices and converted[0] not in action.choices:
            self.error(f"--{name} must be one of {', '.join(map(str, action.choices))}; got {value!r}")
        return converted[0] if action.nargs in (None, "?") else converted


def read_yaml(path: Path) -> TextValue:
    """Read a YAML file with every scalar as a string: YAML's own typing reads `no` as false and `1e-3` as text.

    Args:
        path: The file.

    Returns:
        The file's contents.
    """
    try:
        return yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise RoliError(f"Cannot read the config file {path}: {' '.join(str(error).split())}") from error


def build_options[T](options_class: type[T], values: Mapping[str, object]) -> T:
    """Instantiate a dataclass, and raise a `RoliError` for a missing or invalid value.

    Args:
        options_class: The dataclass.
        values: Typed values by option name. Names that are not its fields are ignored.

    Returns:
        The instance.
    """
    options = [option for option in fields(options_class) if option.init]  # type: ignore[arg-type]
    for option in options:
        if option.name not in values and option.default is MISSING and option.default_factory is MISSING:
            raise RoliError(f"--{option.name} is required. See --help.")
    try:
        return options_class(**{option.name: values[option.name] for option in options if option.name in values})
    except RoliError:
        raise
    except ValueError as error:  # `TrainingArguments` raises these.
        raise RoliError(format_first_line(error)) from error


def list_option_names(classes: Sequence[type], role: Role) -> list[str]:
    """List the options that have a role.

    Args:
        classes: The dataclasses of one job.
        role: The role to select.

    Returns:
        The field names.
    """
    return [name for options_class in classes for name in list_field_names(options_class, role)]
