"""The command table and `--help`. Imports neither torch nor transformers."""

from argparse import ArgumentParser, HelpFormatter
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields
from functools import partial

from hf_roli.options import jobs
from hf_roli.options.benchmark import BenchmarkOptions
from hf_roli.options.certification import CertifyOptions
from hf_roli.options.evaluation import EvaluateOptions, PredictOptions, ReportOptions
from hf_roli.options.models import ExportOptions, ImportOptions, PushOptions
from hf_roli.options.training import PretrainingOptions, TrainingOptions

# The dataclasses that declare each command's options. The first one's docstring describes the command.
COMMANDS: Mapping[str, Sequence[type]] = {
    "train": (jobs.TrainJobOptions, TrainingOptions),
    "evaluate": (EvaluateOptions,),
    "certify": (CertifyOptions,),
    "predict": (PredictOptions,),
    "pretrain": (jobs.PretrainJobOptions, PretrainingOptions),
    "sweep": (jobs.SweepOptions,),
    "report": (ReportOptions,),
    "export": (ExportOptions,),
    "push": (PushOptions,),
    "import-checkpoint": (ImportOptions,),
    "benchmark": (BenchmarkOptions,),
}


def get_summary(command: str) -> str:
    """Return the one-line description of a command."""
    return (COMMANDS[command][0].__doc__ or "").partition("\n")[0]


def list_options(command: str) -> list[Field[object]]:
    """Return the fields that hf_roli declares for a command, those of `DatasetOptions` last."""
    options = [option for options_class in COMMANDS[command] for option in fields(options_class)]
    return sorted(options, key=lambda option: option in fields(jobs.DatasetOptions))


def format_option_name(option: Field[object]) -> str:
    """Return `--name`, or `NAME` for a positional argument."""
    return option.name.upper() if option.metadata.get("positional") else f"--{option.name}"


def describe_option(option: Field[object]) -> str:
    """Return a field's help text, followed by its default unless the text states it."""
    text: str = option.metadata["help"]
    if option.default is MISSING:
        return f"{text} Required."
    is_implied = option.default is None or option.default is False or "default" in text.lower()
    return text if is_implied else f"{text} Default: {option.default}."


def format_help(command: str) -> str:
    """Format a command's `--help`.

    Args:
        command: A key of `COMMANDS`.

    Returns:
        The options that have a `group`, in one section per group.
    """
    options = list_options(command)
    positionals = "".join(f" {option.name.upper()}" for option in options if option.metadata.get("positional"))
    epilog = "" if command == "sweep" else "--config FILE reads flags from YAML; the command line overrides it."
    if not all(option.metadata.get("group") for option in options):
        epilog += " --help-all also lists the other flags, including those of transformers.TrainingArguments."
    formatter = partial(HelpFormatter, max_help_position=35)
    usage, description = f"hf-roli {command} [flags]{positionals}", COMMANDS[command][0].__doc__
    parser = ArgumentParser(None, usage, description, epilog, formatter_class=formatter, add_help=False)
    sections = {group: parser.add_argument_group(group) for group in jobs.GROUPS}
    for option in options:
        if section := sections.get(option.metadata.get("group", "")):
            name = format_option_name(option)
            # `store_true` lists a flag without a placeholder for its value.
            section.add_argument(name, action="store_true" if name[0] == "-" else "store", help=describe_option(option))
    return parser.format_help()
