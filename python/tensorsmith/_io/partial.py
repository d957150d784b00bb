"""Plans the reading of just the bytes that a view needs."""

from __future__ import annotations

import itertools

from .. import _core
from .._tensor import Tensor
from .graph import StoredBytes, StoredTensor

# Systems read whole pages, so a shorter gap is read through.
_SHORTEST_GAP = 4096


def as_meta(node: StoredTensor) -> Tensor:
    size = (node.offset + node.extent) * node.dtype.itemsize
    return _core.view_storage(
        _core.Storage(size, "meta"), node.dtype, node.shape, node.strides, node.offset
    )


def viewed_as(node: StoredTensor, view: Tensor) -> StoredTensor:
    """Another view of the node's storage."""
    other = node.copy()
    other.shape, other.strides, other.offset = (
        tuple(view.shape),
        view.stride(),
        view.storage_offset(),
    )
    other.extent = _core.extent(other.shape, other.strides, other.offset)
    return other


def in_pieces(node: StoredTensor, whole: StoredBytes) -> StoredTensor:
    """The same tensor over a storage that holds only the runs of the file that it touches."""
    width = node.dtype.itemsize
    dims = sorted(
        (d for d, size in enumerate(node.shape) if size > 1), key=lambda d: node.strides[d]
    )
    run = min(node.extent, 1)
    while dims and (node.strides[dims[0]] - run) * width < _SHORTEST_GAP:
        dim = dims.pop(0)
        run += (node.shape[dim] - 1) * node.strides[dim]
    strides = list(node.strides)
    step = run
    for dim in dims:
        strides[dim] = step
        step *= node.shape[dim]
    if step > node.extent:  # Runs would overlap.
        dims, run, strides = [], node.extent, list(node.strides)

    part = StoredBytes(whole.extent, whole.dtype, whole.location)
    part.is_big_endian, part.guard = whole.is_big_endian, whole.guard
    steps = [range(0, node.shape[d] * node.strides[d], node.strides[d]) for d in reversed(dims)]
    starts = itertools.product(*steps) if node.extent else ()
    part.pieces = [((node.offset + sum(start)) * width, run * width) for start in starts]
    packed = node.copy()
    packed.stored, packed.offset, packed.strides = part, 0, tuple(strides)
    part.tensors = [packed.copy()]
    part.tensors[0].stored = None  # no cycle, so the file can close at once
    return packed
