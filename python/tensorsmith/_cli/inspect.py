"""List a checkpoint's tensors and the classes that it names, reading no tensor data."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

import tensorsmith as ts

from .common import byte_size, bytes_in, dtype_name, printable

_DEEPEST_INDENT = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a tree")


def _describe(checkpoint: ts.Checkpoint) -> dict[str, Any]:
    owners: dict[int, str] = {}
    tensors = []
    for name in checkpoint:
        described = checkpoint.get_slice(name)
        stored = described.storage_index
        owner = name if stored is None else owners.setdefault(stored, name)
        tensors.append(
            {
                "name": name,
                "shape": list(described.shape),
                "dtype": dtype_name(described.dtype),
                "bytes": bytes_in(checkpoint, name),
                "device": described.location,
                "shares_storage_with": None if owner == name else owner,
            }
        )
    return {
        "format": checkpoint.format,
        "storage_bytes": sum(checkpoint.get_slice(name).storage_nbytes for name in owners.values()),
        "metadata": checkpoint.metadata,
        "foreign_names": checkpoint.foreign_names,
        "tensors": tensors,
    }


def _tree_rows(tensors: list[dict[str, Any]]) -> Iterator[list[str]]:
    shown: list[str] = []
    for tensor in tensors:
        *groups, leaf = printable(tensor["name"] or "(the whole file)").split(".", _DEEPEST_INDENT)
        for depth, group in enumerate(groups):
            if shown[depth : depth + 1] != [group]:
                shown[depth:] = [group]
                yield ["  " * depth + group]
        shown = groups
        owner = tensor["shares_storage_with"]
        sharing = "" if owner is None else printable(f"shares storage with {owner}")
        size = byte_size(tensor["bytes"])
        yield [
            "  " * len(groups) + leaf,
            str(tensor["shape"]),
            tensor["dtype"],
            size,
            printable(tensor["device"]),
            sharing,
        ]


def run(arguments: argparse.Namespace) -> int:
    with ts.open(arguments.file) as checkpoint:
        described = _describe(checkpoint)
    if arguments.json:
        print(json.dumps(described, indent=2).replace("\x7f", "\\u007f"))
        return 0
    count, size = len(described["tensors"]), byte_size(described["storage_bytes"])
    print(
        f"{printable(arguments.file)}: {described['format']}, {count} tensor{'s' * (count != 1)}, "
        f"{size}"
    )
    rows = list(_tree_rows(described["tensors"]))
    widths = [
        min(48, max(map(len, column)))
        for column in zip(*(row for row in rows if len(row) > 1), strict=True)
    ]
    for row in rows:
        print(("  " + "  ".join(map(str.ljust, row, widths))).rstrip())
    for key, value in described["metadata"].items():
        print(printable(f"metadata: {key} = {value}"))
    if described["foreign_names"]:
        print("Named by the file, and never imported:")
        for name in described["foreign_names"]:
            print(f"  {printable(name)}")
    return 0
