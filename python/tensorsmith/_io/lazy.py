"""`open`: a checkpoint whose tensors are read on demand."""

from __future__ import annotations

import collections
import fnmatch
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _types
from .containers import parse
from .faults import blaming, shown
from .frameworks.base import Framework, default_location, framework_named
from .graph import StoredBytes, StoredTensor
from .load import floating_dtype
from .names import tensors_by_name
from .objects.allowed import Allowed
from .objects.realizer import Realizer
from .partial import as_meta, in_pieces, viewed_as
from .placement import MapLocation, Placement
from .progress import Progress
from .reader import Reader
from .sources import FileLike


class UnverifiedReadWarning(UserWarning):
    """Part of a record was read, and its checksum covers only the whole."""


class TensorSlice:
    """One tensor of an open checkpoint. Indexing it reads only the bytes needed."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint = checkpoint
        self._name = name
        node = checkpoint._node(name)
        self.shape = _types.Size(node.shape)
        self.dtype = node.final_dtype or node.dtype
        self.location = "meta" if node.stored is None else node.stored.location

    def __getitem__(self, key: Any) -> Any:
        node = self._checkpoint._node(self._name)
        return self._checkpoint._read(
            {self._name: viewed_as(node, as_meta(node)[key])}, exactly=True
        )[self._name]

    def __repr__(self) -> str:
        described = f"{self.dtype._name} {list(self.shape)}, saved on {self.location!r}"
        return f"<TensorSlice {self._name!r}: {described}>"


class Checkpoint(Mapping[str, Any]):
    """Every tensor of a checkpoint by dotted name. Each access reads the file anew.

    `format` names the container, `metadata` is that of a safetensors file, and `foreign_names`
    lists the classes and functions in the file that would load as Opaque.
    """

    def __init__(
        self,
        f: FileLike,
        map_location: MapLocation,
        framework: str | None,
        dtype: Any,
        mmap: bool,
        verify: bool,
        progress: Progress,
    ) -> None:
        fallback = default_location(framework)
        self._framework = framework or "tensorsmith"
        self._options = floating_dtype(dtype), mmap, verify
        self._progress = progress
        self._archive = archive = parse(f, verify)
        self._placement = Placement(
            fallback if map_location is None else map_location, archive.name
        )
        realizer = Realizer(Framework(), Allowed(()), archive.budget)
        with blaming(archive.name):
            self._nodes: dict[str, StoredTensor] | None = tensors_by_name(
                realizer.realize(archive.root), budget=archive.budget
            )
        self.format = archive.format
        self.metadata = archive.metadata
        self.foreign_names = sorted(realizer.foreign_names)

    def get_slice(self, name: str) -> TensorSlice:
        """A tensor's shape, dtype and saved location, and a way to read a part of it."""
        return TensorSlice(self, name)

    def load(self, *patterns: str) -> dict[str, Any]:
        """The tensors that match any name or shell-style pattern, or all, in one parallel pass."""
        nodes = self._open_nodes()
        chosen = set() if patterns else set(nodes)
        for pattern in patterns:
            matches = (
                [pattern]
                if pattern in nodes
                else [name for name in nodes if fnmatch.fnmatchcase(name, pattern)]
            )
            chosen.update(matches or [self._missing(pattern)])
        return self._read({name: node for name, node in nodes.items() if name in chosen})

    def close(self) -> None:
        """Closes the file. Tensors that were read stay valid."""
        self._nodes = None
        self._archive.release()

    def __getitem__(self, name: str) -> Any:
        return self._read({name: self._node(name)})[name]

    def __contains__(self, name: object) -> bool:
        return name in self._open_nodes()

    def __iter__(self) -> Iterator[str]:
        return iter(self._open_nodes())

    def __len__(self) -> int:
        return len(self._open_nodes())

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._nodes is None else f"{len(self)} tensors"
        return f"<Checkpoint {self._archive.name}: {state}>"

    def _open_nodes(self) -> dict[str, StoredTensor]:
        if self._nodes is None:
            raise ValueError(
                f"{self._archive.name} has been closed; read it inside the `with` block"
            )
        return self._nodes

    def _node(self, name: str) -> StoredTensor:
        return self._open_nodes().get(name) or self._missing(name)

    def _missing(self, name: str) -> Any:
        raise KeyError(f"{self._archive.name} has no tensor {name!r}; list() it to see the names")

    def _read(self, nodes: dict[str, StoredTensor], exactly: bool = False) -> dict[str, Any]:
        needed: collections.Counter[StoredBytes] = collections.Counter()
        for node in nodes.values():
            if node.stored is not None:
                needed[node.stored] += as_meta(node).nbytes
        for name, node in nodes.items():
            # Most of a storage is worth reading whole, which verifies it and keeps its sharing.
            stored = node.stored
            if (
                stored
                and stored.extent.deflated_size is None
                and needed[stored] * (1 if exactly else 2) < stored.extent.size
            ):
                nodes[name] = self._in_pieces(name, node, stored)
        reader = Reader(self._placement, *self._options)
        framework = framework_named(self._framework, reader)
        reader.read(
            dict.fromkeys(node.stored for node in nodes.values() if node.stored), self._progress
        )
        with blaming(self._archive.name):
            return {name: framework.tensor(node, None) for name, node in nodes.items()}

    def _in_pieces(self, name: str, node: StoredTensor, stored: StoredBytes) -> StoredTensor:
        if self._options[-1] and stored.extent.crc is not None and node.extent:
            warnings.warn(
                f"'{shown(name)}' was read unverified, "
                f"as it is only a part of {stored.extent.label} "
                f"in {self._archive.name}; pass verify=False to accept that, "
                "or run `tensorsmith verify`",
                UnverifiedReadWarning,
                stacklevel=4,
            )
        return in_pieces(node, stored)


def open(
    f: FileLike,
    map_location: MapLocation = "cpu",
    *,
    framework: str | None = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    progress: Progress = None,
) -> Checkpoint:
    """Opens a checkpoint without reading any tensor data. The arguments are those of `load`."""
    return Checkpoint(f, map_location, framework, dtype, mmap, verify, progress)
