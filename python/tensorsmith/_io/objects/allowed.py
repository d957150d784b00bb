"""The classes and functions that the caller lets a file use for real."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from ..._opaque import attributes_in
from ..faults import Damaged, shown
from ..graph import Call, Global


class Allowed(dict[str, Any]):
    """By dotted name. One that was given as a name is imported when a file uses it."""

    def __init__(self, given: Iterable[Any]) -> None:
        for entry in [given] if isinstance(given, (str, type)) else given:
            if isinstance(entry, str):
                self[entry] = None
            elif isinstance(entry, tuple):
                self[entry[1]] = entry[0]
            elif hasattr(entry, "__qualname__"):
                self[f"{entry.__module__}.{entry.__qualname__}"] = entry
            else:
                raise TypeError(
                    f"allow takes classes, functions, names and (class, name) pairs, not {entry!r}"
                )

    def resolve(self, named: Global) -> Any:
        if self[named.path] is None:
            module = importlib.import_module(named.module)
            self[named.path] = functools.reduce(getattr, named.name.split("."), module)
        return self[named.path]


def build_allowed(
    node: Call, realize: Callable[[Any], Any], remember: Callable[[Any, Any], Any]
) -> Any:
    """Does what pickle would."""
    callee, args, kwargs = realize(node.callee), realize(node.args), realize(node.kwargs) or {}
    made = remember(node, callee.__new__(callee, *args, **kwargs) if node.is_new else callee(*args))
    is_ours = any(made is arg for arg in args) or type(made).__module__.startswith(
        "tensorsmith._types"
    )
    if (isinstance(made, type) or is_ours) and (
        node.state is not None or node.items or node.elements
    ):
        raise Damaged(f"its pickle tries to alter what {shown(node.callee.path)} returns")
    for element in node.elements:
        made.append(realize(element))
    for key, value in zip(node.items[::2], node.items[1::2], strict=True):
        made[realize(key)] = realize(value)
    if node.state is None:
        return made
    state = realize(node.state)
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
    elif isinstance(state, dict):
        vars(made).update(state)
    else:
        for name, value in attributes_in(state).items():
            object.__setattr__(made, name, value)
    return made
