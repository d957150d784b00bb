"""Reads an archive's storages in one parallel pass, and makes tensors of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _core, _types
from .._elementwise import bitwise_xor, neg
from .._storage import flat_view
from .._tensor import Tensor
from .._types import DTYPES
from .faults import Damaged
from .graph import StorageView, StoredBytes, StoredTensor
from .placement import Placement
from .progress import Progress, reporting

_Cast = tuple[_types.dtype, _types.dtype]


class Reader:
    def __init__(
        self, placement: Placement, dtype: _types.dtype | None, mmap: bool, verify: bool
    ) -> None:
        self._placement = placement
        self._dtype = dtype
        self._mmap = mmap
        self._verify = verify
        self._ranges: list[_core.Range] = []
        self._storages: dict[StoredBytes, _core.Storage] = {}
        self._casts: dict[StoredBytes, _Cast] = {}
        self._derived: dict[tuple[Any, ...], _core.Storage] = {}

    def read(self, wanted: Iterable[StoredBytes], progress: Progress) -> None:
        # Every device is checked before any memory is taken.
        stops = [(stored, *self._placement.first_stop(stored.location)) for stored in wanted]
        for stored, device, _ in stops:
            self._storages[stored] = self._plan(stored, device)
        with reporting(progress, "loading") as report:
            _core.read_ranges(self._ranges, report)
        self._ranges = []
        for stored, _, is_asked in stops:
            if is_asked:
                self._storages[stored] = self._placement.finish(
                    self._storages[stored], stored.location
                )

    def _plan(self, stored: StoredBytes, device: str) -> _core.Storage:
        extent = stored.extent
        source = extent.file.source
        cast = self._cast_while_reading(stored) if self._dtype else None
        swap = _swap_width(stored) if stored.is_big_endian else 1
        pieces = stored.pieces
        size = extent.size if pieces is None else sum(size for _, size in pieces)
        if cast:
            self._casts[stored] = cast
            size = size // cast[0].itemsize * cast[1].itemsize
        if device == "meta":
            return _core.Storage(size, device)
        if stored.guard:
            self._ranges.append(stored.guard.as_range())
        crc = extent.crc if self._verify and pieces is None else None
        if (
            self._mmap
            and device == "cpu"
            and not (cast or pieces)
            and swap == 1
            and (mapped := _mapped(stored))
        ):
            if crc is not None:
                self._ranges.append(extent.as_range())
            return mapped
        held = _core.Storage(size, device)
        filled = 0
        for start, length in ((0, extent.size),) if pieces is None else pieces:
            self._ranges.append(
                (
                    source,
                    extent.offset + start,
                    length,
                    extent.label,
                    held,
                    filled,
                    crc,
                    extent.deflated_size,
                    swap,
                    cast,
                )
            )
            filled += length // cast[0].itemsize * cast[1].itemsize if cast else length
        return held

    def _target_dtype(self, tensor: StoredTensor) -> _types.dtype:
        dtype = tensor.final_dtype or tensor.dtype
        is_cast = (
            self._dtype and dtype.is_floating_point and dtype._is_numeric and not tensor.keeps_dtype
        )
        return self._dtype or dtype if is_cast else dtype

    def _cast_while_reading(self, stored: StoredBytes) -> _Cast | None:
        """Only if nothing needs the bytes as they are."""
        casts = {(tensor.dtype, self._target_dtype(tensor)) for tensor in stored.tensors}
        if len(casts) != 1 or stored.references > len(stored.tensors):
            return None
        source, target = casts.pop()
        fits = source.is_floating_point and stored.extent.size % source.itemsize == 0
        return (source, target) if fits and source is not target else None

    def bare_storage(self, view: StorageView) -> tuple[_core.Storage, _types.dtype]:
        """A storage that the object holds by itself, and the dtype of its elements."""
        held = self._storages[view.stored]
        saved, dtype = self._casts.get(view.stored, (view.dtype, view.dtype))
        if view.size != view.stored.extent.size:
            start, count = view.start // saved.itemsize, view.size // saved.itemsize
            held = flat_view(held, dtype)[start : start + count].clone()._storage()
        return held, dtype

    def tensor(self, node: StoredTensor) -> Tensor:
        dtype = self._target_dtype(node) if self._dtype or node.final_dtype else node.dtype
        stored = node.stored
        if stored is None:
            held = _core.Storage(node.extent * dtype.itemsize, "meta")
            return _core.view_storage(held, dtype, node.shape, node.strides, 0)
        held = self._storages[stored]
        held_dtype = self._casts[stored][1] if stored in self._casts else node.dtype
        if held_dtype is not dtype or node.conj or node.neg:
            key = stored, held_dtype, dtype, node.conj, node.neg
            if key not in self._derived:
                flat = flat_view(held, held_dtype).to(dtype, copy=True)
                self._derived[key] = _resolve_flags(flat, node)._storage()
            held = self._derived[key]
        return _core.view_storage(held, dtype, node.shape, node.strides, node.offset)


def _swap_width(stored: StoredBytes) -> int:
    dtypes = [tensor.dtype for tensor in stored.tensors] or [stored.dtype]
    width = max(dtype.itemsize // (2 if dtype.is_complex else 1) for dtype in dtypes)
    return width if stored.extent.size % width == 0 else 1


def _mapped(stored: StoredBytes) -> _core.Storage | None:
    extent = stored.extent
    alignment = max((tensor.dtype.itemsize for tensor in stored.tensors), default=1)
    if extent.deflated_size is not None or extent.offset % alignment:
        return None
    return extent.file.source.map(extent.offset, extent.size)


def _resolve_flags(flat: Tensor, node: StoredTensor) -> Tensor:
    """Conjugates and negates by flipping sign bits, which needs no arithmetic of the dtype."""
    dtype = flat.dtype
    if flat.device.type == "meta" or not (node.neg or (node.conj and dtype.is_complex)):
        return flat
    if not dtype.is_floating_point and not dtype.is_complex:
        return neg(flat, out=flat)
    if dtype.itemsize == 1:
        raise Damaged(f"a tensor of {dtype._name} is marked as negated")
    as_bytes = flat.view(DTYPES["uint8"])
    flips = {dtype.itemsize: node.neg != (node.conj and dtype.is_complex)}
    if dtype.is_complex:
        flips[dtype.itemsize // 2] = node.neg
    for end, flipped in flips.items():
        if flipped:
            signs = as_bytes[end - 1 :: dtype.itemsize]
            bitwise_xor(signs, 0x80, out=signs)
    return flat


def check_checksums(storages: list[StoredBytes], progress: Progress) -> tuple[int, int]:
    """Keeps no data. Returns how many storages have a checksum, and how many have none."""
    summed = [stored.extent for stored in storages if stored.extent.crc is not None]
    guards = [stored.guard for stored in storages if stored.guard]
    with reporting(progress, "checking") as report:
        _core.read_ranges([extent.as_range() for extent in summed + guards], report)
    return len(summed), sum(stored.extent.size > 0 for stored in storages) - len(summed)
