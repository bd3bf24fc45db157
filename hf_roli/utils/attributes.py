"""Temporary attribute values."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def override_attributes(owner: object, **values: object) -> Iterator[None]:
    """Set attributes inside a context.

    Args:
        owner: An object that already has the attributes.
        **values: The temporary values.
    """
    with ExitStack() as restore:
        for name, value in values.items():
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
