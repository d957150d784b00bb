"""The plain values around a checkpoint's tensors: comparing, checking and naming them."""

from __future__ import annotations

import cmath
import collections
import re
import reprlib
from collections.abc import Iterable
from typing import Any

import tensorsmith as ts

_MOST_LISTED = 40
_LONGEST_RUN = 8


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, ts.Opaque):
        # Such as a masked array, whose numbers are bytes to us.
        parts = [*value.args, *(value.state if type(value.state) is tuple else ())]
        return [
            repr(value),
            *(part for part in parts if isinstance(part, (bytes, str, int, float))),
        ]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [leaf for part in value for leaf in _leaves(part)]
    return [value]


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex)) or type(value).__name__.endswith("longdouble")


def _is_nan(value: Any) -> bool:
    return _is_number(value) and not isinstance(value, int) and cmath.isnan(value)


def count_nans(value: Any) -> int:
    return sum(map(_is_nan, _leaves(value)))


def difference(first: Any, second: Any, atol: float) -> str | None:
    def are_same(a: Any, b: Any) -> bool:
        if not (_is_number(a) and _is_number(b)):
            return type(a) is type(b) and repr(a) == repr(b)
        is_huge = any(isinstance(number, int) and number.bit_length() > 999 for number in (a, b))
        return bool(a == b or (_is_nan(a) and _is_nan(b)) or (not is_huge and abs(a - b) <= atol))

    a, b = _leaves(first), _leaves(second)
    if len(a) == len(b) and all(map(are_same, a, b)):
        return None
    return f"{reprlib.repr(first)} against {reprlib.repr(second)}"


def summarised(names: Iterable[str]) -> str:
    """Every name or a pattern that covers it: numbered runs are folded, and then whole groups."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name or "(the whole file)")
    shown = [
        name
        for pattern, group in groups.items()
        for name in (group if len(group) <= _LONGEST_RUN else [pattern])
    ]
    rest = (re.sub(r"\..*", ".*", name) for name in shown[_MOST_LISTED:])
    return ", ".join([*shown[:_MOST_LISTED], *dict.fromkeys(rest)])
