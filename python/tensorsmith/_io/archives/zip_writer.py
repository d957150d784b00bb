"""Writes a zip in PyTorch's layout: stored records, aligned to 64 bytes, with data descriptors."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Sequence
from typing import Any

from ... import _core
from ..progress import Report

_ROOT = "archive/"
_ALIGNMENT = 64
_OVERFLOW = 0xFFFFFFFF
_UTF8_NAME = 0x800
_HAS_DESCRIPTOR = 0x8
_EPOCH = 0x21  # 1980-01-01, so that the same object gives the same bytes


class _Entry:
    def __init__(self, name: str, size: int, start: int) -> None:
        self.name = (_ROOT + name).encode()
        self.size = size
        self.start = start
        self.flags = _UTF8_NAME | (_HAS_DESCRIPTOR if size else 0)
        self.is_wide = max(size, start) >= _OVERFLOW

    def _common_fields(self, crc: int, size: int, extra: bytes) -> bytes:
        version = 45 if self.is_wide else 20
        return struct.pack(
            "<5H3I2H",
            version,
            self.flags,
            0,
            0,
            _EPOCH,
            crc,
            size,
            size,
            len(self.name),
            len(extra),
        )

    def header(self) -> bytes:
        # The zip64 field is what tells a reader that the descriptor is wide.
        extra = struct.pack("<2H2Q", 1, 16, 0, 0) if self.is_wide else b""
        padding = -(self.start + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return b"PK\3\4" + self._common_fields(0, 0, extra) + self.name + extra

    def descriptor(self) -> bytes:
        """Its CRC, at byte 4, is left for the core to fill in."""
        return struct.pack(
            "<4sI2Q" if self.is_wide else "<4s3I", b"PK\7\x08", 0, self.size, self.size
        )

    def directory_entry(self, crc: int) -> bytes:
        wide = [value for value in (self.size, self.size, self.start) if value >= _OVERFLOW]
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        common = self._common_fields(crc, min(self.size, _OVERFLOW), extra)
        return (
            b"PK\1\2\0\0"
            + common
            + struct.pack("<3H2I", 0, 0, 0, 0, min(self.start, _OVERFLOW))
            + self.name
            + extra
        )


def _end_records(count: int, start: int, size: int) -> bytes:
    short_count = min(count, 0xFFFF)
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, start)
        + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
        + struct.pack(
            "<4s4H2IH",
            b"PK\5\6",
            0,
            0,
            short_count,
            short_count,
            min(size, _OVERFLOW),
            min(start, _OVERFLOW),
            0,
        )
    )


class PlannedZip:
    """An archive whose every byte has its place, though none is written yet."""

    def __init__(self, records: dict[str, bytes | _core.Storage]) -> None:
        self._parts: list[Any] = []  # each record's header, content and descriptor
        self._entries: list[_Entry] = []
        self._starts: list[int] = []  # of each part, and then of the directory
        position = 0
        for name, content in records.items():
            size = len(content) if isinstance(content, bytes) else content.nbytes()
            entry = _Entry(name, size, position)
            header = entry.header()
            descriptor = entry.descriptor() if size else b""
            self._entries.append(entry)
            self._parts += header, content, (descriptor, 4) if descriptor else b""
            self._starts += position, position + len(header), position + len(header) + size
            position += len(header) + size + len(descriptor)
        self._starts.append(position)

    def _directory(self, crcs: Sequence[int]) -> bytes:
        listing = b"".join(map(_Entry.directory_entry, self._entries, crcs))
        return listing + _end_records(len(self._entries), self._starts[-1], len(listing))

    def write(self, sink: _core.Sink, report: Report | None) -> None:
        crcs = _core.write_parts(sink, self._parts, report)
        _core.write_parts(sink, [self._directory(crcs[1::3])], None)

    def without_data(self, name: str) -> _core.Source:
        """The archive as it will be, but with zeros for its storages and checksums."""
        directory = self._directory([0] * len(self._entries))
        parts = [*self._parts, directory]
        starts = [*self._starts, self._starts[-1] + len(directory)]

        def read_into(offset: int, view: memoryview) -> int:
            index = bisect.bisect_right(starts, offset) - 1
            part, skip = parts[index], offset - starts[index]
            size = min(len(view), starts[index + 1] - offset)
            content = part[0] if isinstance(part, tuple) else part
            view[:size] = content[skip : skip + size] if isinstance(content, bytes) else bytes(size)
            return size

        return _core.Source.of_callback(read_into, name, starts[-1])
