from __future__ import annotations

import contextlib
import threading

from . import _core


class _GradMode(contextlib.ContextDecorator, threading.local):
    _enabled: bool

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(_core.set_grad_enabled(self._enabled))

    def __exit__(self, *exception: object) -> None:
        _core.set_grad_enabled(self._before.pop())


class no_grad(_GradMode):
    """Stops this thread from recording gradients, in a `with` block or a decorated function."""

    _enabled = False


class enable_grad(_GradMode):
    """Undoes `no_grad`, in a `with` block or a decorated function."""

    _enabled = True


def is_grad_enabled() -> bool:
    """Whether this thread records gradients."""
    return _core.is_grad_enabled()
