"""What several commands need."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

from .._io.lazy import Checkpoint, UnverifiedReadWarning
from .._io.progress import reporting
from .._tensor import Tensor
from .._types import DTYPES

_PIECE = 1 << 22


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def bytes_in(checkpoint: Checkpoint, name: str) -> int:
    described = checkpoint.get_slice(name)
    return described.shape.numel() * described.dtype.itemsize


def with_progress(checkpoint: Checkpoint, names: Iterable[str], activity: str) -> Iterator[str]:
    sizes = {name: bytes_in(checkpoint, name) for name in names}
    done, total = 0, sum(sizes.values())
    with reporting(True, activity) as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnverifiedReadWarning)  # Commands check whole files first.
        for name, size in sizes.items():
            yield name
            done += size
            if report:
                report(done, total)


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in row-major order, a few million at a time."""
    if tensor.numel() <= _PIECE:
        yield tensor.detach().contiguous().view(-1)
    else:
        for rows in tensor.split(max(1, _PIECE // (tensor.numel() // len(tensor)))):
            yield from pieces(rows.squeeze(0))


def as_reals(piece: Tensor) -> Tensor:
    """float64 values, with two for a complex element. Packed elements count as their bytes."""
    if piece.dtype.is_complex:
        return piece.to(DTYPES["complex128"]).view(DTYPES["float64"])
    return (piece if piece.dtype._is_numeric else piece.view(DTYPES["uint8"])).double()
