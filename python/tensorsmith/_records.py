"""Quantized, sparse and nested tensors, as records of their parts. They save back unchanged."""

from __future__ import annotations

from typing import Any

from . import _types


class Record:
    __slots__: tuple[str, ...] = ()

    def __init__(self, **parts: Any) -> None:
        if parts.keys() != set(self.__slots__):
            raise TypeError(f"{type(self).__name__} takes exactly {', '.join(self.__slots__)}")
        for name, part in parts.items():
            setattr(self, name, part)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={part!r}" for name, part in parts_of(self).items())
        return f"{type(self).__name__}({parts})"


def parts_of(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__slots__}


class QuantizedTensor(Record):
    """Stands for (data - zero_point) * scale, where the last two may vary along `axis`.

    `data` holds the integers. For quint4x2 and quint2x4, it is their packed bytes.
    """

    __slots__ = ("axis", "data", "dtype", "qscheme", "scale", "shape", "zero_point")
    data: Any
    dtype: _types.dtype
    shape: _types.Size
    qscheme: _types.qscheme
    scale: Any
    zero_point: Any
    axis: int | None


class SparseTensor(Record):
    """`indices` is (coordinates,) for sparse_coo, and (compressed, plain) for other layouts."""

    __slots__ = ("indices", "is_coalesced", "layout", "shape", "values")
    layout: _types.layout
    shape: _types.Size
    indices: tuple[Any, ...]
    values: Any
    is_coalesced: bool | None


class NestedTensor(Record):
    """`parts` has buffer, sizes, strides and offsets if strided; if jagged, values and more."""

    __slots__ = ("layout", "parts")
    layout: _types.layout
    parts: dict[str, Any]
