from __future__ import annotations

import itertools
import struct
import zipfile

from .._core import CheckpointError
from .._limits import limits
from .faults import Damaged, OverLimit, blaming, shown
from .graph import Archive, Extent
from .records import Records
from .sources import Input, Window

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_FREE_INFLATED_BYTES = 256 << 20
_TORCH_FLAGS = 0x808
_ENCRYPTED = 1


class ZipRecords(Records):
    def __init__(self, archive: Archive, file: Input, verify: bool) -> None:
        super().__init__(archive, verify)
        self._file = file
        entries, directory_start = self._read_directory()
        self._entries = {entry.filename: entry for entry in entries}
        if len(self._entries) != len(entries):
            raise Damaged("two of its records have the same name")
        starts = [*sorted(entry.header_offset for entry in entries), directory_start]
        self._next_start = dict(itertools.pairwise(starts))
        if len(self._next_start) != len(entries):
            raise Damaged("two of its records lie in the same place")
        self._root = self._find_root()
        self._inflated = 0

    def _read_directory(self) -> tuple[list[zipfile.ZipInfo], int]:
        end = self._file.size
        while True:
            window = Window(self._file, end)
            try:
                with (
                    blaming(self._file.name, NotImplementedError),
                    zipfile.ZipFile(window) as directory,
                ):
                    entries, start = directory.infolist(), directory.start_dir
            except zipfile.BadZipFile:
                raise CheckpointError(
                    f"{self._file.name} is cut short or damaged: it begins as a zip archive, "
                    "but its "
                    "directory of records is missing or unreadable; download or copy it again"
                ) from None
            first = min((entry.header_offset for entry in entries), default=0)
            if first <= 0:
                self._archive.end = end
                return entries, start
            # zipfile found a later archive in the same stream. Ours ends where that begins.
            self._archive.budget.spend(1000)
            end = min(self._file.start + first, end - 1)

    def _find_root(self) -> str:
        roots = [
            name.removesuffix("data.pkl")
            for name in self._entries
            if name.endswith("data.pkl")
            and name.rpartition("/")[2] == "data.pkl"
            and not name.startswith("__MACOSX/")
        ]
        depth = min((root.count("/") for root in roots), default=0)
        roots = [root for root in roots if root.count("/") == depth]
        if len(roots) == 1:
            return roots[0]
        example = shown(next(iter(self._entries), ""))
        if example.endswith(".npy"):
            raise CheckpointError(
                f"{self._file.name} is a NumPy .npz file; open it with numpy.load"
            )
        raise CheckpointError(
            f"{self._file.name} is a zip archive with "
            f"{'several checkpoints' if roots else 'no data.pkl'} "
            f"(its first entry is '{example}'); unzip it, and load the checkpoint that it holds"
        )

    def find(self, name: str) -> Extent | None:
        entry = self._entries.get(self._root + name)
        if entry is None:
            return None
        label = f"record {shown(name)}"
        size = entry.compress_size
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise CheckpointError(
                f"{self._file.name}: {label} is encrypted, or compressed by a method other than "
                "deflate; unzip the file and load the folder"
            )
        offset = self._payload_offset(entry, label)
        if offset + size > self._next_start[entry.header_offset]:
            raise Damaged(f"{label} runs into the next record")
        deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        if deflated:
            self._count_inflation(entry)
        elif size != entry.file_size:
            raise Damaged(f"{label} has two sizes")
        # A CRC of 0 means that none was computed.
        return Extent(
            self._file,
            self._file.start + offset,
            entry.file_size,
            label,
            entry.CRC or None,
            size if deflated else None,
        )

    def _payload_offset(self, entry: zipfile.ZipInfo, label: str) -> int:
        start = entry.header_offset
        header_end = start + _LOCAL_HEADER.size + len(entry.filename)
        # PyTorch's layout gives the offset away, which spares a small read for each record.
        if entry.flag_bits == _TORCH_FLAGS and entry.create_version == 0 and entry.CRC:
            descriptor = 24 if max(start, entry.compress_size) >= 0xFFFFFFFF else 16
            offset = self._next_start[start] - descriptor - entry.compress_size
            if offset % 64 == 0 and start >= 0 and 4 <= offset - header_end < 128:
                return offset
        if not 0 <= start <= self._file.size - self._file.start - _LOCAL_HEADER.size:
            raise Damaged(f"{label} lies outside the file")
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(
            self._file.source.read(self._file.start + start, _LOCAL_HEADER.size)
        )
        if signature != b"PK\3\4":
            raise Damaged(f"{label} has lost its header")
        return int(start + _LOCAL_HEADER.size + name_size + extra_size)

    def _count_inflation(self, entry: zipfile.ZipInfo) -> None:
        self._inflated += entry.file_size
        if self._inflated > _FREE_INFLATED_BYTES + limits.max_inflation * self._file.size:
            raise OverLimit(f"inflates to {self._inflated} bytes or more", "max_inflation")
