"""What `doctor` checks. Each check takes a device, and may return a remark to print."""

from __future__ import annotations

from collections.abc import Callable

Check = Callable[[str], str | None]


class Skipped(Exception):
    """The check does not apply here."""


class Wrong(Exception):
    """A value is not what it must be."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)
