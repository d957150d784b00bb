"""Rewrite a checkpoint: another format, dtype or device tag, some of its tensors, or shards."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import tensorsmith as ts

from .common import dtype_name, say
from .values import summarised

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


@contextlib.contextmanager
def _readable_twice(source: str) -> Iterator[str]:
    if os.path.isfile(source) or os.path.isdir(source):
        yield source
        return
    with open(source, "rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield copy.name


def _by_name(checkpoint: ts.Checkpoint, arguments: argparse.Namespace) -> dict[str, Any]:
    selected = checkpoint.load(*arguments.select)
    content = {
        name.removeprefix(arguments.strip_prefix): tensor for name, tensor in selected.items()
    }
    if len(content) != len(selected):
        raise ValueError("--strip-prefix would give two tensors one name; add --select")
    if checkpoint.format not in ("safetensors", "sharded"):
        say("only tensors are kept, under their dotted names")
    lost = [
        name
        for name in checkpoint.plain_values()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.select or ["*"])
    ]
    if lost:
        say(f"not carried over: {summarised(lost)}")
    return content


def _content(
    source: str, is_zip: bool, arguments: argparse.Namespace
) -> tuple[Any, dict[str, str]]:
    options = {"dtype": arguments.dtype, "mmap": True, "progress": True}
    with ts.open(source, **options) as checkpoint:
        if not checkpoint:
            raise ValueError(
                f"{arguments.source} holds no tensor; `tensorsmith inspect` shows what it has"
            )
        is_script = checkpoint.format == "torchscript"
        if (
            is_script
            and os.path.exists(arguments.destination)
            and os.path.samefile(source, arguments.destination)
        ):
            raise ValueError(
                "that would replace a TorchScript file, and lose its code; give another destination"
            )
        if is_script:
            say("a TorchScript module's code is not carried over")
        if is_script or not is_zip or arguments.select or arguments.strip_prefix:
            return _by_name(checkpoint, arguments), checkpoint.metadata
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tensors of a subclass")  # They save back as they were.
        return ts.load(source, "cpu", **options), checkpoint.metadata


def _say_what_is_uncast(file: str, dtype: str) -> None:
    with ts.open(file) as checkpoint:
        dtypes = {name: checkpoint.get_slice(name).dtype for name in checkpoint}
    wanted = dtype.rpartition(".")[2]
    uncast = [
        name
        for name, found in dtypes.items()
        if found.is_floating_point and dtype_name(found) != wanted
    ]
    if uncast:
        say(f"not cast, as they are scales or an object's own arrays: {summarised(uncast)}")


def run(arguments: argparse.Namespace) -> int:
    by_suffix = "safetensors" if arguments.destination.lower().endswith(".safetensors") else "zip"
    is_zip = (arguments.format or by_suffix) == "zip"
    tag = str(ts.device(arguments.device))
    if is_zip and arguments.max_shard_size is not None:
        raise ValueError("--max-shard-size is for safetensors")
    if tag == "meta" or (tag != "cpu" and not is_zip):
        raise ValueError("--device takes a real device, and only a zip records one")
    with _readable_twice(arguments.source) as source:
        content, metadata = _content(source, is_zip, arguments)
    if is_zip and (lost := sorted(metadata.keys() - {"format"})):
        say(f"a zip has no place for the metadata {summarised(lost)}")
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
    if is_zip and arguments.dtype and os.path.isfile(arguments.destination):
        _say_what_is_uncast(arguments.destination, arguments.dtype)
    return 0
