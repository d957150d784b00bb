"""A checkpoint as parsed: inert nodes, and where each storage's bytes lie.

Numbers, text, bytes, lists and tuples stand for themselves. No node is hashed by its content.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _core, _types
from .faults import Budget, Damaged

if TYPE_CHECKING:
    from .._records import Record
    from .sources import Input

_HIGHEST_RANK = 255


class Global:
    """A class or function, by name."""

    __slots__ = ("module", "name", "path")

    def __init__(self, module: str, name: str) -> None:
        self.module = module
        self.name = name
        self.path = f"{module}.{name}"


class Pairs:
    """A dict, as keys and values in turn."""

    __slots__ = ("items",)

    def __init__(self, items: list[Any]) -> None:
        self.items = items


class Members:
    """A set."""

    __slots__ = ("elements", "kind")

    def __init__(self, kind: type[set[Any] | frozenset[Any]], elements: list[Any]) -> None:
        self.kind = kind
        self.elements = elements


class Call:
    """An object that pickle would make by a call or by __new__, and what it would then add."""

    __slots__ = ("args", "callee", "elements", "is_new", "items", "kwargs", "state")

    def __init__(
        self, callee: Any, args: tuple[Any, ...], is_new: bool = False, kwargs: Any = None
    ) -> None:
        self.callee = callee
        self.args = args
        self.is_new = is_new
        self.kwargs = kwargs
        self.state: Any = None
        self.items: list[Any] = []
        self.elements: list[Any] = []


class Composite:
    """A quantized, sparse or nested tensor."""

    __slots__ = ("kind", "parts")

    def __init__(self, kind: type[Record], **parts: Any) -> None:
        self.kind = kind
        self.parts = parts


class Extent:
    """Bytes in a file."""

    __slots__ = ("crc", "deflated_size", "file", "label", "offset", "size")

    def __init__(
        self,
        file: Input,
        offset: int,
        size: int,
        label: str,
        crc: int | None = None,
        deflated_size: int | None = None,
    ) -> None:
        self.file = file
        self.offset = offset
        self.size = size
        self.label = label
        self.crc = crc
        self.deflated_size = deflated_size

    def as_range(self, into: _core.Storage | None = None, verify: bool = True) -> _core.Range:
        """All of these bytes, for `read_ranges`. With no storage they are only checked."""
        crc = self.crc if verify else None
        return (
            self.file.source,
            self.offset,
            self.size,
            self.label,
            into,
            0,
            crc,
            self.deflated_size,
            1,
            None,
        )


class StoredBytes:
    """One storage of a file."""

    __slots__ = (
        "dtype",
        "extent",
        "guard",
        "is_array",
        "is_big_endian",
        "location",
        "pieces",
        "references",
        "tensors",
    )

    def __init__(self, extent: Extent, dtype: _types.dtype, location: str) -> None:
        self.extent = extent
        self.dtype = dtype
        self.location = location
        self.references = 0
        self.tensors: list[StoredTensor] = []
        self.is_big_endian = False
        self.is_array = False  # saved from a NumPy array
        self.guard: Extent | None = None  # checked when the storage is read
        self.pieces: list[tuple[int, int]] | None = None  # (start, size), if not all is wanted


class StorageView:
    """What a persistent id stands for. Only the legacy formats view less than a whole storage."""

    __slots__ = ("dtype", "size", "start", "stored")

    def __init__(self, stored: StoredBytes, dtype: _types.dtype, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > stored.extent.size:
            raise Damaged(f"a view reaches outside {stored.extent.label}")
        stored.references += 1
        self.stored = stored
        self.dtype = dtype
        self.start = start
        self.size = size


class StoredTensor:
    """A tensor that has not been read. A meta tensor has no `stored`."""

    conj = False
    neg = False
    requires_grad = False
    is_parameter = False
    keeps_dtype = False  # whatever dtype the load asks for
    final_dtype: _types.dtype | None = None
    subclass: Any = None
    state: Any = None

    def __init__(
        self, view: StorageView | None, dtype: _types.dtype, offset: int, shape: Any, strides: Any
    ) -> None:
        shape = plain_sizes(shape)
        strides = plain_sizes(strides)
        extent = _core.extent(shape, strides, whole_number(offset))
        self.stored = None
        if view is not None:
            self.stored = view.stored
            if extent == 0:
                offset = min(offset, view.size // dtype.itemsize)
            elif (offset + extent) * dtype.itemsize > view.size:
                raise Damaged(
                    f"a tensor of shape {list(shape)}, strides {list(strides)} and offset {offset} "
                    f"reaches outside the {view.size} bytes of {view.stored.extent.label}"
                )
            if view.start % dtype.itemsize:
                raise Damaged(f"a tensor is misaligned in {view.stored.extent.label}")
            offset += view.start // dtype.itemsize
            view.stored.tensors.append(self)
        self.dtype = dtype
        self.offset = offset
        self.shape = shape
        self.strides = strides
        self.extent = extent

    def copy(self) -> StoredTensor:
        duplicate = StoredTensor.__new__(StoredTensor)
        vars(duplicate).update(vars(self))
        return duplicate


def whole_number(value: Any) -> int:
    """Checked here, as a library's error would print a wrong value, however large it is."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise Damaged("it has something else where a count must be")
    return value


def plain_sizes(sizes: Any) -> tuple[int, ...]:
    if type(sizes) is Call and getattr(sizes.callee, "path", None) == "torch.Size":
        (sizes,) = sizes.args
    if type(sizes) not in (tuple, list) or len(sizes) > _HIGHEST_RANK:
        raise Damaged("a tensor's shape or strides are not a short list of numbers")
    return tuple(sizes)


class Archive:
    """Everything that parsing a checkpoint finds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.format = ""
        self.root: Any = None
        self.storages: list[StoredBytes] = []
        self.metadata: dict[str, str] = {}
        self.budget = Budget()
        self.end: int | None = None  # of a checkpoint that others may follow in its stream

    def release(self) -> None:
        """Breaks the cycles between storages and tensors, so that files close at once."""
        for stored in self.storages:
            stored.tensors = []
        self.storages = []
        self.root = None
