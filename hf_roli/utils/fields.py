"""Dataclass fields that are also command-line flags, and their metadata. Imports only the standard library."""

from dataclasses import MISSING, field, fields
from enum import Flag, auto
from typing import Any


class Role(Flag):
    """How resuming, the probe cache and sweeps treat an option."""

    NONE = 0
    # The trained weights do not depend on it, so it may change when an unfinished run is resumed.
    WEIGHT_INDEPENDENT = auto()
    # A resumed run uses the value stored in its checkpoint instead of the recipe's current value.
    RESTORED_ON_RESUME = auto()
    # Head initialization depends on it, so it is part of the probe cache key.
    PROBE_CACHE_KEY = auto()
    # It changes what validation measures, so a sweep may compare its values but not search them.
    NOT_SEARCHABLE = auto()
    # A sweep assigns it for each trial.
    SET_BY_SWEEP = auto()
    # A pretraining run inside a sweep inherits it from the fine-tuning run.
    SHARED_WITH_PRETRAINING = auto()


class _Metadata(dict[str, object]):
    """`HfArgumentParser` passes every enumerated key to `add_argument`, so ours can be looked up but are not listed."""

    def __init__(self, parser_options: dict[str, object], **unlisted: object) -> None:
        super().__init__(parser_options)
        self._unlisted = unlisted

    def __missing__(self, key: str) -> object:
        return self._unlisted[key]

    def get(self, key: str, default: object = None) -> object:
        return self._unlisted.get(key, super().get(key, default))


def optional_field(
    default: object, help_text: str, roles: Role = Role.NONE, group: str | None = None, **parser_options: object
) -> Any:
    """Declare an option.

    Args:
        default: The default value.
        help_text: The description in `--help`.
        roles: How resuming, the probe cache and sweeps treat the option.
        group: The section of `--help` that lists the option. `None` lists it only in `--help-all`.
        **parser_options: Keyword arguments for `ArgumentParser.add_argument`.

    Returns:
        A dataclass field.
    """
    return field(default=default, metadata=_Metadata({"help": help_text, **parser_options}, roles=roles, group=group))


def required_field(help_text: str, roles: Role = Role.NONE, group: str | None = None, **parser_options: object) -> Any:
    """Declare an option that has no default. The arguments are those of `optional_field`."""
    return optional_field(MISSING, help_text, roles, group, **parser_options)


def tristate_field(help_text: str, roles: Role = Role.NONE, group: str | None = None) -> Any:
    """Declare a boolean option whose default is `None`. The arguments are those of `optional_field`."""
    return optional_field(None, help_text, roles, group, nargs="?", const=True)


def list_field_names(options_class: type, role: Role) -> list[str]:
    """List the fields that have a role.

    Args:
        options_class: A dataclass.
        role: The role to select.

    Returns:
        The field names, in declaration order.
    """
    return [option.name for option in fields(options_class) if role in option.metadata.get("roles", Role.NONE)]
