"""Naming the extra that a missing package belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; install Isotrope with its '{extra}' extra, "
            f"isotrope[{extra}]",
            name=error.name,
        ) from None
