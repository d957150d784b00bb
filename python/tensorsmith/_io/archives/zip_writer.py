"""Writes a zip in PyTorch's layout: stored records, aligned to 64 bytes, with data descriptors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ... import _core
from ..._storage import flat_view
from ..._tensor import Tensor
from ..._types import DTYPES
from ..progress import Report
from ..snapshots import snapshot

Content = bytes | _core.Storage | Tensor
# A record's number, and the contents from there on. If the number is the last round's, one more
# piece of that record.
Round = tuple[int, Sequence[Content]]

_ROOT = "archive/"
_ALIGNMENT = 64
_OVERFLOW = 0xFFFFFFFF
_UTF8_NAME = 0x800
_HAS_DESCRIPTOR = 0x8
_EPOCH = 0x21  # 1980-01-01, so that the same object gives the same bytes

_HEADER = struct.Struct("<4s2H4xH12x2H")
_LISTING = struct.Struct("<4s2x2H4xH4x2I2H10xI")
_DESCRIPTOR = struct.Struct("<4s4x2I")
_WIDE_DESCRIPTOR = struct.Struct("<4s4x2Q")
_CRC = struct.Struct("<I")
_CRC_IN_DESCRIPTOR = 4
_CRC_IN_LISTING = 16
_PADDINGS = [struct.pack("<2sH", b"FB", size) + b"Z" * size for size in range(_ALIGNMENT)]


def size_of(content: Content) -> int:
    if isinstance(content, _core.Storage):
        return content.nbytes()
    return len(content) if isinstance(content, bytes) else content.nbytes


def _zip64_field(*values: int) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values)


def _frame(name: bytes, size: int, start: int) -> tuple[bytes, bytes, bytes]:
    """A record's header, its descriptor, and its listing in the directory, with no CRC yet."""
    flags = _UTF8_NAME | _HAS_DESCRIPTOR if size else _UTF8_NAME
    version, descriptor, extra, listed_extra = 20, _DESCRIPTOR, b"", b""
    listed_size, listed_start = size, start
    if size >= _OVERFLOW or start >= _OVERFLOW:
        # The header's zip64 field is what tells a reader that the descriptor is wide.
        version, descriptor, extra = 45, _WIDE_DESCRIPTOR, _zip64_field(0, 0)
        listed_extra = _zip64_field(*(it for it in (size, size, start) if it >= _OVERFLOW))
        listed_size, listed_start = min(size, _OVERFLOW), min(start, _OVERFLOW)
    length = len(name)
    extra += _PADDINGS[-(start + _HEADER.size + length + len(extra) + 4) % _ALIGNMENT]
    listing = _LISTING.pack(
        b"PK\1\2",
        version,
        flags,
        _EPOCH,
        listed_size,
        listed_size,
        length,
        len(listed_extra),
        listed_start,
    )
    return (
        _HEADER.pack(b"PK\3\4", version, flags, _EPOCH, length, len(extra)) + name + extra,
        descriptor.pack(b"PK\7\x08", size, size) if size else b"",
        listing + name + listed_extra,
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


def _with_crc(seam: bytes | tuple[bytes, int], crcs: list[int]) -> bytes:
    if isinstance(seam, bytes):
        return seam
    literal, at = seam
    return literal[:at] + _CRC.pack(crcs[-1]) + literal[at + _CRC.size :]


class PlannedZip:
    """An archive whose every byte has its place, though none is written yet."""

    def __init__(self, records: Mapping[str, Content]) -> None:
        self.contents = list(records.values())
        # What lies before each content and after the last: a descriptor and the next header. One
        # that is a pair says where the core is to put the CRC of the content before it.
        self._seams: list[bytes | tuple[bytes, int]] = []
        self._directory = bytearray()
        self._listings: list[int] = []
        position, descriptor = 0, b""
        for name, content in records.items():
            size = size_of(content)
            header, following, listing = _frame((_ROOT + name).encode(), size, position)
            self._seams.append((descriptor + header, _CRC_IN_DESCRIPTOR) if descriptor else header)
            self._listings.append(len(self._directory))
            self._directory += listing
            descriptor = following
            position += len(header) + size + len(descriptor)
        self._seams.append((descriptor, _CRC_IN_DESCRIPTOR) if descriptor else b"")
        self.size_of_records = position - len(descriptor)
        self._directory += _end_records(len(records), position, len(self._directory))

    def _parts(self, first: int, contents: Sequence[Content]) -> list[Any]:
        parts: list[Any] = [None] * (2 * len(contents))
        parts[::2] = self._seams[first : first + len(contents)]
        parts[1::2] = contents
        return parts

    def take_snapshot(self, on_device: bool) -> None:
        """From now on it holds copies, so what it was made of may change."""
        live = {
            number: flat_view(it, DTYPES["uint8"]) if isinstance(it, _core.Storage) else it
            for number, it in enumerate(self.contents)
            if not isinstance(it, bytes)
        }
        for number, copy in zip(live, snapshot(list(live.values()), on_device), strict=True):
            self.contents[number] = copy

    def write(
        self,
        sink: _core.Sink,
        report: Report | None,
        in_rounds: Callable[[Sequence[Content]], Iterable[Round]] = lambda whole: [(0, whole)],
    ) -> None:
        crcs: list[int] = []
        done = size = 0

        def report_round(written: int, total: int) -> None:
            nonlocal size
            size = total
            if report:
                report(done + written, self.size_of_records)

        for first, contents in in_rounds(self.contents):
            if first < len(crcs):
                (crc,) = _core.write_parts(sink, list(contents), report_round)
                crcs[-1] = _core.join_crcs(crcs[-1], crc, size)
            else:
                parts = self._parts(first, contents)
                parts[0] = _with_crc(parts[0], crcs)
                crcs += _core.write_parts(sink, parts, report_round)[1::2]
                del parts
            done += size
            del contents  # before the next round is read
        for listing, crc in zip(self._listings, crcs, strict=True):
            _CRC.pack_into(self._directory, listing + _CRC_IN_LISTING, crc)
        _core.write_parts(sink, [_with_crc(self._seams[-1], crcs), bytes(self._directory)], None)

    def without_data(self, name: str) -> _core.Source:
        """The archive as it will be, but with zeros for its storages and checksums."""
        ending = [self._seams[-1], bytes(self._directory)]
        return _core.without_data(self._parts(0, self.contents) + ending, name)
