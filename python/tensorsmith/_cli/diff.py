"""Compare the tensors of two checkpoints, of any formats."""

from __future__ import annotations

import argparse
import math

from .._elementwise import where
from .._io import lazy
from .._io.faults import printable
from .._io.reader import check_checksums
from .._tensor import Tensor
from .._types import DTYPES
from .common import as_reals, pieces, with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first")
    parser.add_argument("second")
    parser.add_argument(
        "--atol", type=float, default=0.0, help="ignore differences up to this size"
    )


def _largest_difference(first: Tensor, second: Tensor) -> float:
    largest = 0.0
    for a, b in zip(pieces(first), pieces(second), strict=True):
        if a.dtype is b.dtype and a.view(DTYPES["uint8"]).equal(b.view(DTYPES["uint8"])):
            continue
        if a.dtype.is_complex != b.dtype.is_complex or (
            a.dtype is not b.dtype and not (a.dtype._is_numeric and b.dtype._is_numeric)
        ):
            return math.inf
        x, y = as_reals(a), as_reals(b)
        gaps = where((x == y) | ((x != x) & (y != y)), 0, (x - y).abs())
        gap = float(gaps.max()) if len(gaps) else 0.0
        # Large integers can differ and still round to the same float.
        at_least = a.dtype is b.dtype and a.dtype._name.endswith("int64")
        largest = max(largest, math.inf if math.isnan(gap) else gap, at_least)
    return largest


def _differences(
    first: lazy.Checkpoint, second: lazy.Checkpoint, name: str, atol: float
) -> list[str]:
    a, b = first.get_slice(name), second.get_slice(name)
    found = [] if a.dtype is b.dtype else [f"dtype {a.dtype._name} against {b.dtype._name}"]
    if a.shape != b.shape:
        found.append(f"shape {list(a.shape)} against {list(b.shape)}")
    elif (a.location == "meta") != (b.location == "meta"):
        found.append("only one has data")
    elif a.location != "meta" and (gap := _largest_difference(first[name], second[name])) > atol:
        found.append(f"largest difference {gap:.6g}")
    return found


def run(arguments: argparse.Namespace) -> int:
    with lazy.open(arguments.first) as first, lazy.open(arguments.second) as second:
        for checkpoint in (first, second):
            check_checksums(checkpoint._archive.storages, True)
        lines = [f"{name}: only in {arguments.first}" for name in first if name not in second]
        lines += [f"{name}: only in {arguments.second}" for name in second if name not in first]
        shared = [name for name in first if name in second]
        for name in with_progress(first, shared, "comparing"):
            if found := _differences(first, second, name, arguments.atol):
                lines.append(f"{name}: {'; '.join(found)}")
    for line in lines:
        print(printable(line))
    print(f"{len(lines)} tensors differ" if lines else f"All {len(shared)} tensors match")
    return int(bool(lines))
