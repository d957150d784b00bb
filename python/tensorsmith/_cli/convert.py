"""Rewrite a checkpoint: another format, dtype or device tag, some of its tensors, or shards."""

from __future__ import annotations

import argparse
import re

import tensorsmith as ts

from .common import say

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB or 500MiB")
    return int(float(match[1]) * _UNITS[match[2]])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source")
    parser.add_argument("destination")
    parser.add_argument(
        "--format", choices=("zip", "safetensors"), help="by default, from the destination's suffix"
    )
    parser.add_argument("--dtype", help="cast floating tensors, for example to bfloat16")
    parser.add_argument(
        "--device",
        default="cpu",
        help="the device that a zip's tensors are tagged with (default: cpu)",
    )
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep only matching names, such as 'model.*'; repeatable",
    )
    parser.add_argument(
        "--strip-prefix", default="", metavar="PREFIX", help="remove this from the start of names"
    )
    parser.add_argument(
        "--max-shard-size", type=_size, metavar="SIZE", help="shard safetensors, for example at 5GB"
    )


def run(arguments: argparse.Namespace) -> int:
    by_suffix = "safetensors" if arguments.destination.lower().endswith(".safetensors") else "zip"
    is_zip = (arguments.format or by_suffix) == "zip"
    tag = str(ts.device(arguments.device))
    if is_zip and arguments.max_shard_size is not None:
        raise ValueError("--max-shard-size is for safetensors")
    if tag == "meta" or (tag != "cpu" and not is_zip):
        raise ValueError("--device takes a real device, and only a zip records one")
    options = {"dtype": arguments.dtype, "mmap": True, "progress": True}
    metadata = None
    if is_zip and not arguments.select and not arguments.strip_prefix:
        content = ts.load(arguments.source, "cpu", **options)
    else:
        with ts.open(arguments.source, **options) as checkpoint:
            selected = checkpoint.load(*arguments.select)
            metadata = checkpoint.metadata
            if checkpoint.format not in ("safetensors", "sharded"):
                say("only tensors are kept, under their dotted names")
        content = {
            name.removeprefix(arguments.strip_prefix): tensor for name, tensor in selected.items()
        }
        if len(content) != len(selected):
            raise ValueError("--strip-prefix would give two tensors one name; add --select")
    if is_zip:
        ts.save(
            content, arguments.destination, format=arguments.format, location=tag, progress=True
        )
    else:
        ts.save(
            content,
            arguments.destination,
            format="safetensors",
            metadata=metadata,
            max_shard_size=arguments.max_shard_size,
            progress=True,
        )
    return 0
