"""Turns the errors of the reference's libraries into one of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from rbln_cli.errors import RblnError


class ReferenceFailure(RblnError):
    """The reference cannot do what it was asked, so there is nothing to compare with."""


@contextmanager
def reference_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (RblnError, MemoryError):
        raise
    except Exception as error:  # these libraries raise many kinds
        raise ReferenceFailure(f"{what}: {' '.join(str(error).split())}") from None
