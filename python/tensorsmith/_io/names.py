"""Dotted names for every tensor within a live object, by the core's rules for a file."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .. import _core
from .._interop import is_foreign
from .._limits import limits
from .._opaque import Opaque
from .._records import Record, parts_of
from .._tensor import Tensor


def _simplify(only_state: bool, value: Any) -> Any:
    """`...` for a tensor, a dict, a tuple or an Opaque for what has parts, and otherwise None."""
    if isinstance(value, Tensor) or (only_state and is_foreign(value)):
        return ...
    if isinstance(value, Opaque):
        return value
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return tuple(value)
    if isinstance(value, Record):
        return parts_of(value)
    return vars(value) if type(value).__name__ in ("Namespace", "SimpleNamespace") else None


def tensors_by_name(root: Any, only_state: bool = False) -> dict[str, Any]:
    """With `only_state`, a module gives just what its state_dict would."""
    return _core.name_tensors(root, functools.partial(_simplify, only_state), only_state, limits)
