"""`RoliError`, and helpers that format its messages."""

import difflib
from collections.abc import Collection


class RoliError(ValueError):
    """Invalid input. The message gives the cause and the remedy; the command line prints it without a traceback."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `RoliError` if the `value` of the parameter `name` is not one of `choices`."""
    if value not in choices:
        raise RoliError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def build_unknown_name_error(kind: str, name: str, known: Collection[str]) -> RoliError:
    """Build the error for an unknown `name` of some `kind`, suggesting the closest of the `known` names."""
    matches = difflib.get_close_matches(name, known, n=1)
    return RoliError(f"Unknown {kind} {name}. " + (f"Did you mean {matches[0]}?" if matches else "See --help."))


def format_first_line(error: BaseException) -> str:
    """Return the first line of `error`, for use inside another message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_truncated_list(names: Collection[object], limit: int = 4) -> str:
    """Join the first `limit` of `names`, and count the rest."""
    head = ", ".join(str(name) for name in list(names)[:limit])
    return head if len(names) <= limit else f"{head} and {len(names) - limit} more"
