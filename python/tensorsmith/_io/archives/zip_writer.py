"""Writes a zip in PyTorch's layout: stored records, aligned to 64 bytes, with data descriptors."""

from __future__ import annotations

import struct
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


def write_zip(
    sink: _core.Sink, records: dict[str, bytes | _core.Storage], report: Report | None
) -> None:
    parts: list[Any] = []
    entries: dict[int, _Entry] = {}  # by the place of their content among the parts
    position = 0
    for name, content in records.items():
        entry = _Entry(
            name, len(content) if isinstance(content, bytes) else content.nbytes(), position
        )
        header = entry.header()
        descriptor = entry.descriptor() if entry.size else b""
        entries[len(parts) + 1] = entry
        parts += header, content, (descriptor, 4) if descriptor else b""
        position += len(header) + entry.size + len(descriptor)
    crcs = _core.write_parts(sink, parts, report)
    directory = b"".join(entry.directory_entry(crcs[index]) for index, entry in entries.items())
    _core.write_parts(
        sink, [directory + _end_records(len(entries), position, len(directory))], None
    )
