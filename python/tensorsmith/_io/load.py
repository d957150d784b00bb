from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .. import _types
from .collector import without_collections
from .containers import parse
from .faults import blaming
from .frameworks.base import default_location, framework_named
from .graph import Archive
from .objects.allowed import Allowed
from .objects.realizer import Realizer
from .placement import MapLocation, Placement
from .progress import Progress
from .reader import Reader
from .sources import FileLike, as_path, is_seekable


def floating_dtype(given: object) -> _types.dtype | None:
    dtype = None if given is None else _types.as_dtype(given)
    if dtype is not None and not (dtype.is_floating_point and dtype._is_numeric):
        raise TypeError(f"dtype= casts floating tensors to a floating type, which {dtype} is not")
    return dtype


def load(
    f: FileLike,
    map_location: MapLocation = None,
    *,
    framework: str | None = None,
    dtype: Any = None,
    mmap: bool | None = False,
    verify: bool = True,
    allow: Iterable[Any] = (),
    progress: Progress = None,
    weights_only: bool | None = True,
) -> Any:
    """Loads a checkpoint of any format from a path, a folder or a binary file. It runs no code.

    map_location: as PyTorch's, or "auto" for the best device present.
    framework: "torch", "numpy", "mlx" or "jax" gives that library's arrays.
    dtype: casts floating tensors as they are read.
    mmap: maps cpu storages privately instead of reading them, where the file allows it.
    verify: checks the file's checksums, which with `mmap` reads every byte once.
    allow: classes, functions or their dotted names to build for real. Others become Opaque.
    progress: True for a bar on a terminal, or a function of (bytes done, bytes in all).
    weights_only: accepted for PyTorch's callers. It changes nothing.
    """
    fallback = default_location(framework)
    allowed = Allowed(allow)
    cast = floating_dtype(dtype)

    # A function, so that the nodes are gone before the collector could visit them.
    def objects_of(archive: Archive) -> Any:
        placement = Placement(fallback if map_location is None else map_location, archive.name)
        reader = Reader(placement, cast, bool(mmap), verify)
        realizer = Realizer(framework_named(framework, reader), allowed, archive.budget)
        reader.read(archive.storages, progress)
        with blaming(archive.name):
            return realizer.realize(archive.root)

    with without_collections():
        archive = parse(f, verify)
        try:
            loaded = objects_of(archive)
        finally:
            archive.release()
    if as_path(f) is None and is_seekable(f):
        f.seek(archive.end)  # type: ignore[union-attr, arg-type]
    return loaded
