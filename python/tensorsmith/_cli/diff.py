"""Compare the tensors of two checkpoints, of any formats."""

from __future__ import annotations

import argparse
import math

import tensorsmith as ts

from .common import (
    as_reals,
    check_checksums,
    dtype_name,
    holds_numbers,
    pieces,
    printable,
    with_progress,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first")
    parser.add_argument("second")
    parser.add_argument(
        "--atol", type=float, default=0.0, help="ignore differences up to this size"
    )


def _largest_difference(first: ts.Tensor, second: ts.Tensor) -> float:
    largest = 0.0
    for a, b in zip(pieces(first), pieces(second), strict=True):
        if a.dtype is b.dtype and a.view(ts.uint8).equal(b.view(ts.uint8)):
            continue
        if a.dtype.is_complex != b.dtype.is_complex or (
            a.dtype is not b.dtype and not (holds_numbers(a.dtype) and holds_numbers(b.dtype))
        ):
            return math.inf
        x, y = as_reals(a), as_reals(b)
        gaps = ts.where((x == y) | ((x != x) & (y != y)), 0, (x - y).abs())
        gap = float(gaps.max()) if len(gaps) else 0.0
        # Large integers can differ and still round to the same float.
        at_least = a.dtype is b.dtype and dtype_name(a.dtype).endswith("int64")
        largest = max(largest, math.inf if math.isnan(gap) else gap, at_least)
    return largest


def _differences(first: ts.Checkpoint, second: ts.Checkpoint, name: str, atol: float) -> list[str]:
    a, b = first.get_slice(name), second.get_slice(name)
    found = (
        [] if a.dtype is b.dtype else [f"dtype {dtype_name(a.dtype)} against {dtype_name(b.dtype)}"]
    )
    if a.shape != b.shape:
        found.append(f"shape {list(a.shape)} against {list(b.shape)}")
    elif (a.location == "meta") != (b.location == "meta"):
        found.append("only one has data")
    elif a.location != "meta" and (gap := _largest_difference(first[name], second[name])) > atol:
        found.append(f"largest difference {gap:.6g}")
    return found


def run(arguments: argparse.Namespace) -> int:
    for file in (arguments.first, arguments.second):
        check_checksums(file)
    with (
        ts.open(arguments.first, verify=False) as first,
        ts.open(arguments.second, verify=False) as second,
    ):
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
