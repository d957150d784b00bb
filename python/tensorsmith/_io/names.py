"""Dotted names for every tensor within an object."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from .._interop import is_foreign
from .._limits import limits
from .._opaque import MODULE_TABLES, Opaque
from .._records import Record, parts_of
from .._tensor import Tensor
from .faults import Budget, OverLimit
from .graph import StoredTensor

_ATOMS = (str, bytes, int, float, type(None))
_Children = Iterable[tuple[Any, Any]]


def _module_children(attributes: dict[Any, Any], only_state: bool) -> _Children:
    skipped = attributes.get("_non_persistent_buffers_set") if only_state else None
    for table in MODULE_TABLES:
        for name, child in _children(attributes.get(table), only_state):
            if not isinstance(skipped, set) or name not in skipped:
                yield name, child
    if not only_state:
        yield from (
            (name, child) for name, child in attributes.items() if name not in MODULE_TABLES
        )


def _children(value: Any, only_state: bool) -> _Children:
    if isinstance(value, dict):
        yield from dict.items(value)
    elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        yield from enumerate(value)
    elif isinstance(value, Record):
        yield from parts_of(value).items()
    elif isinstance(value, Opaque):
        attributes = value.attributes
        if "_parameters" in attributes and "_modules" in attributes:
            yield from _module_children(attributes, only_state)
            return
        yield from attributes.items() if attributes else [("state", value.state)]
        yield from value.items()
        yield from enumerate(value.elements)
        yield "args", value.args
        yield "kwargs", value.kwargs
    elif type(value).__name__ in ("Namespace", "SimpleNamespace"):
        yield from vars(value).items()


def _spelled(key: Any) -> str:
    if isinstance(key, str):
        return key
    is_small = isinstance(key, (float, type(None))) or (isinstance(key, int) and abs(key) < 2**64)
    return str(key) if is_small else f"<{type(key).__name__}>"


class _Namer:
    def __init__(self, only_state: bool, budget: Budget) -> None:
        self.found: dict[str, Any] = {}
        self._only_state = only_state
        self._budget = budget
        self._open: set[int] = set()
        self._barren: dict[int, Any] = {}
        self._repeats: collections.Counter[str] = collections.Counter()

    def visit(self, name: str, value: Any) -> None:
        self._budget.spend(1 + len(name) // 16)
        if isinstance(value, (StoredTensor, Tensor)) or (self._only_state and is_foreign(value)):
            self._add(name, value)
        elif id(value) not in self._open and id(value) not in self._barren:
            if len(self._open) > limits.max_depth:
                raise OverLimit("nests too deeply", "max_depth")
            before = len(self.found)
            self._open.add(id(value))
            for key, child in _children(value, self._only_state):
                self._budget.spend(1)
                if not isinstance(child, _ATOMS):
                    self.visit(f"{name}.{_spelled(key)}" if name else _spelled(key), child)
            self._open.remove(id(value))
            if len(self.found) == before:
                self._barren[id(value)] = value

    def _add(self, name: str, tensor: Any) -> None:
        unique = name
        while unique in self.found:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name] + 1}"
        self.found[unique] = tensor


def tensors_by_name(
    root: Any, only_state: bool = False, budget: Budget | None = None
) -> dict[str, Any]:
    """With `only_state`, a module gives just what its state_dict would."""
    namer = _Namer(only_state, budget or Budget(10_000_000))
    namer.visit("", root)
    return namer.found
