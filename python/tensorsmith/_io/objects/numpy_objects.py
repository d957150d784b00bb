"""NumPy's dtypes, scalars and arrays. They are built from checked values, not by NumPy's own
unpickling, which trusts its input."""

from __future__ import annotations

import math
import re
import sys
from typing import Any

import numpy as np

from ..._types import as_dtype
from ..faults import Budget, Damaged
from ..graph import Archive, Extent, StorageView, StoredBytes, StoredTensor, whole_number
from ..sources import of_bytes
from .python_objects import NotPlain, as_bytes, expect

_CODE = re.compile(r"[biufcSUVOMm]\d{0,9}")
_TIME_UNIT = re.compile(r"\[[1-9]\d{0,8}[A-Za-z]{1,2}\]")
_MOST_DIMENSIONS = 64


def _dtype(code: Any, state: Any, budget: Budget) -> Any:
    if type(code) is not str or not _CODE.fullmatch(code) or type(state) is not tuple:
        raise NotPlain
    order, subarray, names, fields = state[1:5]
    if code[0] in "Mm":
        code += _time_unit(*state[8][1][:2])
    dtype = np.dtype("O" if code[0] == "O" else code)
    if subarray is not None:
        base, shape = subarray
        dtype = np.dtype((_checked(base), shape if type(shape) is int else _integers(shape)))
    elif names is not None:
        budget.spend(len(names))
        dtype = _structure(expect(names, str), fields, whole_number(state[5]))
    if dtype.hasobject and code[0] != "O":
        raise NotPlain
    _count_values(dtype, budget)
    return dtype.newbyteorder(order) if order == ">" else dtype


def _time_unit(name: Any, count: Any) -> str:
    if as_bytes(name) == b"generic":
        return ""
    unit = f"[{count:d}{as_bytes(name).decode()}]"
    if not _TIME_UNIT.fullmatch(unit):
        raise Damaged("a NumPy date has an unknown unit")
    return unit


def _structure(names: tuple[str, ...], fields: Any, size: int) -> Any:
    formats = [_checked(fields[name][0]) for name in names]
    offsets = [whole_number(fields[name][1]) for name in names]
    # NumPy's own check overflows, and it then reads outside the array.
    if any(at + field.itemsize > size for at, field in zip(offsets, formats, strict=True)):
        raise Damaged("a NumPy dtype has a field outside its items")
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _count_values(dtype: Any, budget: Budget) -> int:
    """In one item. Its size is no bound, as fields can overlap, be empty and share a dtype."""
    budget.spend(1)
    if dtype.subdtype is not None:
        return max(1, math.prod(dtype.shape)) * _count_values(dtype.subdtype[0], budget)
    return sum(_count_values(dtype[name], budget) for name in dtype.names or ()) or 1


def _integers(values: Any) -> tuple[int, ...]:
    if len(values) > _MOST_DIMENSIONS:
        raise NotPlain
    return expect(tuple(values), int)


def _checked(dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        raise NotPlain
    return dtype


def _array(content: Any, dtype: Any, shape: Any, order: str, budget: Budget) -> Any:
    count = math.prod(map(whole_number, _integers(shape)))
    budget.spend(len(content))
    if _checked(dtype).hasobject:
        if len(content) != count:
            raise Damaged("a NumPy array's data does not match its shape")
        array = np.empty(count, dtype)
        for i, element in enumerate(content):
            array[i] = element
        return array.reshape(shape)
    data = bytearray(as_bytes(content))
    if len(data) != count * dtype.itemsize:
        raise Damaged("a NumPy array's data does not match its shape")
    budget.spend(max(0, count * _count_values(dtype, budget) - len(data)))
    array = np.ndarray(shape, dtype, data, order="F" if order == "F" else "C").copy(order="K")
    _check_text(array, budget)
    return array


def _check_text(array: Any, budget: Budget) -> None:
    """NumPy raises SystemError when it meets a code point that does not exist."""
    for field in array.dtype.names or ():
        budget.spend(1)
        _check_text(array[field], budget)
    if array.dtype.kind == "U" and array.nbytes:
        budget.spend(array.nbytes)
        codes = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if codes.max() > sys.maxunicode:
            raise Damaged("a NumPy string holds something that is not a character")


def build(name: str, args: tuple[Any, ...], state: Any, budget: Budget) -> Any:
    if name == "dtype":
        return _dtype(args[0], state, budget)
    if name == "scalar":
        return _array(args[1], args[0], (), "C", budget)[()]
    if name == "_frombuffer":
        array = _array(args[0], args[1], args[2], args[3], budget)
        return array if len(args) < 5 or args[4] is None else array.transpose(_integers(args[4]))
    if args[0].name != "numpy.ndarray":
        raise NotPlain
    shape, dtype, is_fortran, content = state[-4:]
    return _array(content, dtype, shape, "F" if is_fortran else "C", budget)


def array_as_stored(archive: Archive, node: Any) -> StoredTensor:
    """The data of a tensor that was saved as an array, from a device with no storages."""
    shape, dtype_node, is_fortran, content = node.state[-4:]
    dtype = _dtype(dtype_node.args[0], dtype_node.state[:5], archive.budget)
    array = _array(content, dtype, shape, "F" if is_fortran else "C", archive.budget)
    array = array.astype(dtype.newbyteorder("="), order="C")
    element = as_dtype(array.dtype)
    stored = StoredBytes(
        Extent(of_bytes(array.tobytes(), archive.name), 0, array.nbytes, "an array"), element, "cpu"
    )
    archive.storages.append(stored)
    strides = [stride // array.itemsize for stride in array.strides]
    return StoredTensor(StorageView(stored, element, 0, array.nbytes), element, 0, shape, strides)
