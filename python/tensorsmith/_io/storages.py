"""Persistent ids, and the storages that they name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _core
from .._storage import wrap_storage
from .faults import Damaged
from .graph import Archive, Extent, StorageView, StoredBytes, whole_number
from .rebuild import storage_dtype

_LONGEST_KEY = 255


class StorageTable:
    """The storages of one pickle, by key. `locate` finds the bytes of a key of a given size."""

    def __init__(self, archive: Archive, locate: Callable[[str, int], Extent]) -> None:
        self.by_key: dict[str, StoredBytes] = {}
        self._archive = archive
        self._locate = locate

    def resolve(self, identifier: Any) -> Any:
        if type(identifier) is not tuple:
            raise Damaged("it has a persistent id of an unknown form")
        if identifier[0] == "module":  # a class, followed by its source code
            return identifier[1]
        word, kind, key, location, count = identifier[:5]
        if type(key) is int and 0 <= key < 2**64:
            key = str(key)
        if (word, type(key), type(location), type(count)) != ("storage", str, str, int) or not (
            0 <= count < 2**63 and len(key) + len(location) <= _LONGEST_KEY
        ):
            raise Damaged("it has a persistent id of an unknown form")
        dtype = storage_dtype(kind)
        size = count * dtype.itemsize
        stored = self.by_key.get(key)
        if stored is None:
            stored = self.by_key[key] = StoredBytes(self._locate(key, size), dtype, location)
            self._archive.storages.append(stored)
        if stored.extent.size != size:
            raise Damaged(
                f"{stored.extent.label} has {stored.extent.size} bytes where its pickle expects "
                f"{size}"
            )
        if len(identifier) == 5 or identifier[5] is None:
            return StorageView(stored, dtype, 0, size)
        _, start, count = identifier[5]
        return StorageView(
            stored,
            dtype,
            whole_number(start) * dtype.itemsize,
            whole_number(count) * dtype.itemsize,
        )


def read_extent(extent: Extent, verify: bool = True) -> bytes:
    """The bytes of a record that is not tensor data."""
    extent.file.source.check_range(extent.offset, extent.deflated_size or extent.size, extent.label)
    held = _core.Storage(extent.size, "cpu")
    _core.read_ranges([extent.as_range(held, verify)], None)
    return bytes(wrap_storage(held))
