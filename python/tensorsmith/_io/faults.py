"""How a bad file becomes a CheckpointError."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

from .._core import CheckpointError
from .._limits import limits
from .objects.python_objects import NotPlain

# What unchecked values from a file make Python raise.
_SYMPTOMS: tuple[type[Exception], ...] = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    struct.error,
)


class Damaged(Exception):
    """Says what is wrong with the file that is being read."""


class OverLimit(Exception):
    """Holds what the file does, and the name of the limit."""


class _Blameless(Exception):
    pass


@contextlib.contextmanager
def blameless() -> Iterator[None]:
    """Lets a failure that is no fault of the file through `blaming`."""
    try:
        yield
    except _SYMPTOMS as failure:
        raise _Blameless(failure) from None


@contextlib.contextmanager
def blaming(file: str, *symptoms: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (Damaged, NotPlain, *_SYMPTOMS, *symptoms)
    try:
        yield
    except _Blameless as passed:
        raise passed.args[0] from None
    except OverLimit as fault:
        what, limit = fault.args
        raise CheckpointError(
            f"{file} {what}; if you trust it, "
            f"raise tensorsmith.limits.{limit} (now {getattr(limits, limit)})"
        ) from None
    except RecursionError:
        raise CheckpointError(
            f"{file} nests too deeply; if you trust it, raise sys.setrecursionlimit"
        ) from None
    except faults as fault:
        detail = (
            str(fault) if isinstance(fault, Damaged) else f"it is malformed ({shown(str(fault))})"
        )
        raise CheckpointError(
            f"{file} is damaged: {detail}; download or copy the file again"
        ) from fault


def printable(text: str) -> str:
    """Text from a file, with anything that could act on a terminal escaped."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def shown(text: str) -> str:
    return printable(text if len(text) <= 200 else text[:200] + "...")


class Budget:
    """The work that a file may cause, in items, which grows with the size of its pickles."""

    def __init__(self, left: float = 500_000) -> None:
        self._left = left

    def earn(self, pickle_bytes: int) -> None:
        self._left += limits.max_expansion * pickle_bytes

    def spend(self, items: int) -> None:
        self._left -= items
        if self._left < 0:
            raise OverLimit("expands far beyond its size", "max_expansion")

    def absorb(self, other: Budget) -> None:
        self._left += other._left
