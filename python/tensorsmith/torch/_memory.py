"""Memory from PyTorch's allocator, as the core's requests see it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _core, _types
from .._interop.torch import is_on_our_stream
from .._io.faults import printable
from .._io.sources import source_of_stream
from .._limits import limits
from .._tensor import Tensor
from ._counters import count

BYTE = _types.DTYPES["uint8"]
CPU = torch.device("cpu")
# Every request brings its destination and casts nothing, so there is nothing to place or warn of.
_READING = _core.Reading(
    device_for=str,
    place=None,
    dtype=None,
    mmap=False,
    progress=None,
    warn_unverified=None,
    note_failure=None,
)


def open_file(file: Any, verify: bool) -> _core.Catalog:
    """Without the catalog's warnings, which are about what tensorsmith.load would give."""
    return _core.Catalog.of_source(source_of_stream(file), bool(verify), limits)


def open_mapping(storage: Any, name: str) -> _core.Catalog:
    """Of a file that PyTorch has mapped. It holds the mapping, and no descriptor."""
    source = _core.Source.of_memory(storage.data_ptr(), storage.nbytes(), storage, printable(name))
    return _core.Catalog.of_source(source, False, limits)


@functools.cache
def is_reachable(device: Any) -> bool:
    """Whether the core can move bytes to and from PyTorch's addresses on this device."""
    if device.type == "cuda":
        return torch.version.hip is None and _core.why_unavailable(str(device)) is None
    return bool(device.type == "cpu")


def view_of(
    owner: Any, dtype: _types.dtype, shape: Sequence[int], *, is_new: bool = False
) -> Tensor:
    """Of a storage or a contiguous tensor, on a device that is reachable."""
    return _core.view_memory(owner.data_ptr(), dtype, shape, str(owner.device), owner, is_new)


def bytes_of(owner: Any, size: int) -> _core.Storage | bytes:
    if not size:
        return b""
    if owner.device == CPU:
        return _core.wrap_host_memory(owner.data_ptr(), size, owner)
    return view_of(owner, BYTE, (size,))._storage()


def wait_for(devices: Iterable[Any]) -> None:
    """PyTorch orders its copies, and its reuse of memory, on the current stream."""
    for device in set(devices):
        if device.type == "cuda" and not is_on_our_stream(device.index):
            torch.cuda.current_stream(device).synchronize()


def fill(
    catalog: _core.Catalog, requests: Sequence[_core.Request], devices: Iterable[Any], size: int
) -> None:
    wait_for(devices)
    catalog.read(requests, _READING, is_streamed=False)
    count("bytes_read", size)
