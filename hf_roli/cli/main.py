"""`hf-roli COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from hf_roli.cli.help import COMMANDS, format_help, get_summary


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        argv: The command and its flags. Defaults to the process's arguments.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "hf-roli",
        description="Train an image classifier adversarially and measure its robust accuracy.",
        epilog="hf-roli COMMAND --help lists a command's flags.",
    )
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in COMMANDS:
        subparsers.add_parser(command, help=get_summary(command))
    command = parser.parse_args(argv[:1]).command
    if "--help" in argv or "-h" in argv:
        print(format_help(command), end="")
        return
    from hf_roli.cli.commands import command_line, run_command  # Imports torch, which takes seconds.

    with command_line():
        run_command(command, argv[1:])
