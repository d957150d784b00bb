from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._interop import adopt, is_foreign
from .._tensor import Tensor
from .._types import DeviceLike, device
from .._warnings import warn
from .archives.zip_writer import PlannedZip
from .destinations import is_torchscript, misleading_suffix, name_of, sink_for
from .objects.pickler import Pickler
from .objects.torch_names import ARRAY_KEYS_RECORD
from .progress import Progress, Report, reporting
from .refusals import culprit, refuse
from .rehearsal import require_loadable
from .sources import FileLike, as_path


def save(
    obj: Any,
    f: FileLike,
    *,
    format: str | None = None,
    durable: bool = True,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | None = None,
    location: DeviceLike | None = None,
    progress: Progress = None,
) -> None:
    """Saves an object to a path, atomically, or to a binary file.

    Its tensors may be ours, PyTorch's, NumPy's, MLX's or JAX's, on any device.

    format: "zip", as torch.save writes, or "safetensors". By default it follows the suffix.
    durable: whether the data reaches the disk before it replaces an older file.
    metadata: text for a safetensors header.
    max_shard_size: above this many bytes, safetensors are written as shards and an index.
    location: the device that a zip tags every storage with, and so where they load by default.
        It need not be present. Without it, each is tagged with the device that it lies on.
    progress: True for a bar on a terminal, or a function of (bytes done, bytes in all).
    """
    chosen = _chosen_format(f, format)
    if chosen == "zip" and (metadata is not None or max_shard_size is not None):
        raise ValueError("metadata and max_shard_size are for format='safetensors'")
    if chosen != "zip" and location is not None:
        raise ValueError("safetensors records no device; leave location out, or use format='zip'")
    tag = None if location is None else _tag_for(location)
    if format is None and chosen == "zip" and (suffix := misleading_suffix(f)):
        warn(
            f"{name_of(f)!r} is saved in PyTorch's zip format, which is not what {suffix} means; "
            "end the name with .pt or .safetensors, or pass format="
        )
    with reporting(progress, "saving") as report:
        if chosen == "zip":
            _save_zip(obj, f, durable, report, tag)
        else:
            _save_safetensors(
                _named_tensors(obj), f, dict(metadata or {}), max_shard_size, durable, report
            )


def _chosen_format(f: FileLike, format: str | None) -> str:
    if format not in (None, "zip", "safetensors"):
        raise ValueError(f"format is 'zip' or 'safetensors', not {format!r}")
    return format or ("safetensors" if name_of(f).lower().endswith(".safetensors") else "zip")


def _tag_for(location: DeviceLike) -> str:
    place = device(location)
    if place.type == "meta":
        raise ValueError("location must be a device that holds data, such as 'cpu', not 'meta'")
    # PyTorch cannot load the tag "cpu:0", and writes mps with no index.
    return place.type if place.type in ("cpu", "mps") else str(place)


def _save_zip(
    obj: Any, f: FileLike, durable: bool, report: Report | None, location: str | None
) -> None:
    pickler = Pickler(location)
    archive = PlannedZip(_records(obj, pickler))
    require_loadable(archive)
    if pickler.holds_torchscript:
        _guard_torchscript(as_path(f))
    with sink_for(f, durable) as sink:
        archive.write(sink, report)


def _guard_torchscript(path: str | None) -> None:
    loss = "a TorchScript module is saved without its code, so PyTorch cannot load it"
    if path is not None and is_torchscript(path):
        raise ValueError(f"{path!r} is TorchScript, and is left as it is: {loss}; use another name")
    warn(f"{loss}; save its .state_dict() instead")


def _records(obj: Any, pickler: Pickler) -> dict[str, bytes | _core.Storage]:
    try:
        pickled, storages = pickler.run(obj)
    except RecursionError:
        raise ValueError("the object nests too deeply to be saved; flatten it") from None
    except Exception as cause:
        refuse(*culprit(pickler.failed_within), cause)
    records: dict[str, bytes | _core.Storage] = {"data.pkl": pickled, "byteorder": b"little"}
    records |= {f"data/{storage.key}": storage.held for storage in storages}
    records["version"] = b"3\n"
    if pickler.array_keys:
        records[ARRAY_KEYS_RECORD] = " ".join(pickler.array_keys).encode()
    return records


def _named_tensors(obj: Any) -> list[tuple[str, Tensor]]:
    remedy = "safetensors holds one dict of named tensors; flatten it, or use format='zip'"
    if not isinstance(obj, Mapping):
        raise TypeError(f"cannot save a {type(obj).__name__}: {remedy}")
    named = list(obj.items())
    for name, value in named:
        if not isinstance(name, str) or not (isinstance(value, Tensor) or is_foreign(value)):
            raise TypeError(f"cannot save {name!r}, a {type(value).__name__}: {remedy}")
    return [(name, _adopt_named(name, value)) for name, value in named]


def _adopt_named(name: str, value: Any) -> Tensor:
    try:
        return adopt(value)
    except Exception as cause:
        refuse(name, value, cause)


def _save_safetensors(
    tensors: list[tuple[str, Tensor]],
    f: FileLike,
    metadata: dict[str, str],
    max_shard_size: int | None,
    durable: bool,
    report: Report | None,
) -> None:
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("safetensors metadata maps text to text; convert the rest with str()")
    path = as_path(f)
    if max_shard_size is not None and not hasattr(max_shard_size, "__index__"):
        raise TypeError(f"max_shard_size is bytes as an int, such as 10**9, not {max_shard_size!r}")
    if max_shard_size is not None and (path is None or max_shard_size <= 0):
        raise ValueError("max_shard_size needs a path, and a number of bytes above 0")
    if path is None:
        with sink_for(f, durable) as sink:
            _core.write_safetensors(sink, tensors, metadata, report)
        return
    for remark in _core.save_safetensors(
        path, tensors, metadata, max_shard_size or 0, durable, report
    ):
        warn(os.fsdecode(remark))
