"""Parse a command's flags and its `--config` file."""

from argparse import SUPPRESS, HelpFormatter
from collections.abc import Sequence
from pathlib import Path

from hf_roli.cli.help import COMMANDS, format_help, list_options
from hf_roli.options.jobs import SweepOptions
from hf_roli.pipelines.parsing import OptionParser, TextOptions, build_options, read_yaml
from hf_roli.utils.errors import RoliError, build_unknown_name_error


def _create_parser(command: str, argv: Sequence[str]) -> OptionParser:
    classes = COMMANDS[command]
    if command in ("train", "pretrain"):
        from hf_roli.pipelines.training import JOB_CLASSES  # Imports the trainers.

        classes = JOB_CLASSES[command]
    parser = OptionParser(classes)
    if {"-h", "--help", "--help-all"}.isdisjoint(argv):
        return parser
    print(format_help(command))
    if "--help-all" in argv:
        for option in list_options(command):
            if option.metadata.get("group"):
                parser.actions[option.name].help = SUPPRESS
        parser.formatter_class = HelpFormatter
        print(parser.format_help(), end="")
    raise SystemExit(0)


def parse_flags(command: str, argv: Sequence[str]) -> dict[str, object]:
    """Parse the flags of any command but `sweep`. A flag overrides the `--config` file.

    Args:
        command: The command's name.
        argv: The arguments after the command's name.

    Returns:
        The typed values of the options that were given, by name.
    """
    parser = _create_parser(command, argv)
    names = list(parser.actions)
    parser.add_argument("--config", type=Path)
    namespace, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        raise build_unknown_name_error("flag", unknown[0].partition("=")[0], [f"--{name}" for name in names])
    values = dict(vars(namespace))
    file_values = read_yaml(path) if (path := values.pop("config", None)) else {}
    if not isinstance(file_values, dict):
        raise RoliError(f"--config {path} must contain a YAML mapping, such as `eps: 8/255`.")
    for name in file_values.keys() - set(names):
        raise build_unknown_name_error(f"key in {path}:", name, names)
    return parser.convert_values({name: value for name, value in file_values.items() if name not in values}) | values


def parse_sweep_flags(argv: Sequence[str]) -> tuple[SweepOptions, TextOptions]:
    """Parse the flags of `sweep`.

    Args:
        argv: The arguments after the command's name.

    Returns:
        The sweep's options, and the other flags as text: the overrides of the sweep file.
    """
    namespace, unknown = _create_parser("sweep", argv).parse_known_args(argv)
    overrides: dict[str, list[str]] = {}
    for argument in unknown:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            values = overrides[name.replace("-", "_")] = [value] if equals else []
        elif overrides:
            values.append(argument)
        else:
            raise RoliError(f"Unknown argument {argument}. Pass the sweep file as --config.")
    return build_options(SweepOptions, vars(namespace)), {
        name: [*values] if len(values) > 1 else next(iter(values), "true") for name, values in overrides.items()
    }
