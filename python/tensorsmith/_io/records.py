"""PyTorch's set of named records, whether in a zip or unzipped to a folder."""

from __future__ import annotations

import abc
import os
from typing import Any

from .._core import CheckpointError
from .._limits import limits
from .faults import Damaged, OverLimit, shown
from .graph import Archive, Call, Extent, Pairs, StoredBytes
from .objects.torch_names import ARRAY_KEYS_RECORD
from .sources import open_path
from .storages import StorageTable, read_extent
from .unpickler import Unpickler

_NEWEST_VERSION = 10
_FREE_PICKLE_BYTES = 1 << 20


class Records(abc.ABC):
    def __init__(self, archive: Archive, verify: bool) -> None:
        self._archive = archive
        self._verify = verify

    @abc.abstractmethod
    def find(self, name: str) -> Extent | None:
        """A record, by its path from the folder that holds data.pkl."""

    def read_into_archive(self) -> None:
        version = int(self._content(".data/version") or self._content("version") or b"1")
        if version > _NEWEST_VERSION:
            raise CheckpointError(
                f"{self._archive.name} has archive version {version}, and this release reads up to "
                f"{_NEWEST_VERSION}; upgrade tensorsmith"
            )
        order = self._content("byteorder") or b"little"
        if order not in (b"little", b"big"):
            raise Damaged("its byteorder record is neither little nor big")
        root, storages = self._unpickle("data")
        self._archive.root = root
        for key in self._content(ARRAY_KEYS_RECORD).decode().split():
            storages[key].is_array = True
        if self.find("constants.pkl") is not None:
            self._archive.format = "torchscript"
            constants, more = self._unpickle("constants")
            storages |= {f"constants/{key}": stored for key, stored in more.items()}
            if constants and type(root) is Call:
                # Where TorchScript's own code finds them.
                attributes = (
                    root.state.items if type(root.state) is Pairs else ["state", root.state]
                )
                root.state = Pairs([*attributes, "CONSTANTS", constants])
        if order == b"big":
            for stored in storages.values():
                stored.is_big_endian = True

    def _content(self, name: str) -> bytes:
        extent = self.find(name)
        if extent is None:
            return b""
        if (
            extent.deflated_size is not None
            and extent.size > _FREE_PICKLE_BYTES + limits.max_inflation * extent.deflated_size
        ):
            raise OverLimit(f"inflates {extent.label} to {extent.size} bytes", "max_inflation")
        return read_extent(extent, self._verify)

    def _unpickle(self, stem: str) -> tuple[Any, dict[str, StoredBytes]]:
        def locate(key: str, size: int) -> Extent:
            extent = self.find(f"{stem}/{key}")
            if extent is None:
                raise Damaged(f"the record {stem}/{shown(key)} is missing")
            return extent

        table = StorageTable(self._archive, locate)
        return Unpickler(
            self._content(f"{stem}.pkl"), self._archive, table.resolve
        ).load(), table.by_key


class FolderRecords(Records):
    def __init__(self, archive: Archive, folder: str) -> None:
        super().__init__(archive, verify=False)
        self._folder = folder

    def find(self, name: str) -> Extent | None:
        path = os.path.join(self._folder, name)
        # One spelling for each file, and none that leaves the folder.
        if {"", ".", ".."} & set(name.split("/")) or not os.path.isfile(path):
            return None
        file = open_path(path, keep_open=False)
        return Extent(file, 0, file.size, f"record {shown(name)}")


def unzipped_root(folder: str) -> str | None:
    """The folder that holds data.pkl: this one, or the only one within it."""
    for _ in range(3):
        if os.path.isfile(os.path.join(folder, "data.pkl")):
            return folder
        inside = [name for name in os.listdir(folder) if not name.startswith((".", "__MACOSX"))]
        if len(inside) != 1 or not os.path.isdir(folder := os.path.join(folder, inside[0])):
            break
    return None
