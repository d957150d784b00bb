"""The formats from before PyTorch 1.6: a stream of pickles and raw storages, and a tar."""

from __future__ import annotations

import struct
import zlib
from typing import Any

from .._core import CheckpointError
from .faults import Damaged, shown
from .graph import Archive, Extent, StorageView, StoredBytes, StoredTensor, whole_number
from .rebuild import storage_dtype
from .sources import Input, Window, of_bytes
from .storages import StorageTable
from .unpickler import PersistentLoad, read_pickle

_MAGIC = 119547037146038801333356
_COUNT = struct.Struct("<q")
_FIRST_GUESS = 1 << 20


def read_stream(archive: Archive, file: Input) -> tuple[Any, int]:
    """Returns the object and where its data ends. A plain pickle is read too."""

    def orphaned(identifier: Any) -> Any:
        raise CheckpointError(
            f"{file.name} is only the pickle of a checkpoint, without its tensors' data; load the "
            "whole file, or the folder that it was unzipped to"
        )

    first, at = read_pickle(file, file.start, archive, lambda: orphaned)
    if type(first) is not int or first != _MAGIC:
        archive.format = "pickle"
        return first, at
    version, at = read_pickle(file, at, archive)
    if version != 1001:
        raise Damaged("its format version is not 1001")
    _, at = read_pickle(file, at, archive)  # about the machine that saved it

    tables: list[StorageTable] = []

    def start_attempt() -> PersistentLoad:
        tables[:] = [
            StorageTable(archive, lambda key, size: Extent(file, 0, size, f"storage {shown(key)}"))
        ]
        return tables[0].resolve

    root, at = read_pickle(file, at, archive, start_attempt, _FIRST_GUESS)
    unplaced = tables[0].by_key
    keys, at = read_pickle(file, at, archive, guess=512 + 32 * len(unplaced))
    for key in keys:
        stored = unplaced.pop(str(whole_number(key)) if type(key) is not str else key, None)
        if stored is None:
            raise Damaged("it lists a storage that its pickle does not use")
        at = _place(stored, at)
    for stored in unplaced.values():
        raise Damaged(f"{stored.extent.label} has no data")
    return root, at


def _place(stored: StoredBytes, at: int) -> int:
    extent = stored.extent
    extent.file.source.check_range(at, min(_COUNT.size + extent.size, 2**63), extent.label)
    extent.offset = at + _COUNT.size
    # The count before the data is checked in the same pass as the data, by its CRC.
    count = _COUNT.pack(extent.size // stored.dtype.itemsize)
    stored.guard = Extent(
        extent.file, at, _COUNT.size, f"the size of {extent.label}", zlib.crc32(count)
    )
    return extent.offset + extent.size


def read_embedded(archive: Archive, content: bytes) -> Any:
    """A storage that was pickled outside torch.save, as a whole legacy file."""
    return read_stream(archive, of_bytes(content, archive.name))[0]


class TarReader:
    def __init__(self, archive: Archive, file: Input) -> None:
        self._archive = archive
        self._file = file
        self._objects: dict[int, Any] = {}
        self._at = 0

    def read(self) -> Any:
        import tarfile

        try:
            with tarfile.open(fileobj=Window(self._file, self._file.size), mode="r:") as tar:
                starts = {member.name: self._file.start + member.offset_data for member in tar}
        except tarfile.TarError as fault:
            raise Damaged(f"its tar is cut short or unreadable ({shown(str(fault))})") from fault
        if not {"storages", "tensors", "pickle"} <= starts.keys():
            raise CheckpointError(
                f"{self._file.name} is a tar archive, but not PyTorch's; unpack it, "
                "and load the checkpoint that it holds"
            )
        self._at = starts["storages"]
        self._read_storages()
        self._at = starts["tensors"]
        for _ in range(whole_number(self._pickle())):
            self._read_tensor()
        return read_pickle(
            self._file, starts["pickle"], self._archive, lambda: self._resolve, _FIRST_GUESS
        )[0]

    def _resolve(self, identifier: Any) -> Any:
        return identifier[0] if type(identifier) is tuple else self._objects[int(identifier)]

    def _pickle(self) -> Any:
        value, self._at = read_pickle(self._file, self._at, self._archive)
        return value

    def _numbers(self, count: int) -> tuple[int, ...]:
        self._at += 8 * count
        return struct.unpack(f"<{count}q", self._file.source.read(self._at - 8 * count, 8 * count))

    def _read_storages(self) -> None:
        for _ in range(whole_number(self._pickle())):
            key, location, kind = self._pickle()
            if type(location) is not str:
                raise Damaged("a storage has no location")
            dtype = storage_dtype(kind)
            size = whole_number(self._numbers(1)[0] * dtype.itemsize)
            extent = Extent(self._file, self._at, size, f"storage {whole_number(key)}")
            self._file.source.check_range(self._at, size, extent.label)
            self._at += size
            self._archive.storages.append(StoredBytes(extent, dtype, location))
            self._objects[key] = StorageView(self._archive.storages[-1], dtype, 0, size)
        for key, root_key, start, count in self._pickle():
            root = self._objects[whole_number(root_key)]
            width = root.dtype.itemsize
            self._objects[whole_number(key)] = StorageView(
                root.stored,
                root.dtype,
                root.start + whole_number(start) * width,
                whole_number(count) * width,
            )

    def _read_tensor(self) -> None:
        key, storage_key, _ = self._pickle()
        view = self._objects[whole_number(storage_key)]
        rank = self._numbers(1)[0] & 0xFFFFFFFF
        numbers = self._numbers(2 * rank + 1)
        shape, strides = numbers[:rank], numbers[rank:-1]
        self._objects[whole_number(key)] = StoredTensor(
            view, view.dtype, numbers[-1], shape, strides
        )
