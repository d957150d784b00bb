"""An open safetensors file, which gives PyTorch's tensors by mapping or by reading."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from typing import Any

import torch

from .. import _core
from . import _originals
from ._counters import count
from ._memory import CPU, fill, is_reachable, open_file, open_mapping, view_of
from ._originals import safetensors_error as _error

_INDICES = (int, slice, type(...), type(None))
# PyTorch's own copy to a GPU starts sooner than ours.
_WORTH_READING = 32 << 10
_COST_OF_A_COPY = 4 << 10
# A smaller file is copied sooner than it is mapped.
_WORTH_MAPPING = 16 << 10


class File:
    """Slices keep it open, after their safe_open has been closed too."""

    def __init__(self, path: str, is_mapped: bool, device: Any) -> None:
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            raise FileNotFoundError(f"No such file or directory: {path}") from None
        with file:
            self._path, self._status = path, os.fstat(file.fileno())
            size = self._status.st_size if is_mapped else 0
            self._is_copied = 0 < size < _WORTH_MAPPING
            self._mapping: Any = None
            content: bytes | bytearray
            if self._is_copied:
                content = bytearray(file.read(size))
                self._mapping = torch.frombuffer(content, dtype=torch.uint8).untyped_storage()
            elif size:
                self._mapping = self._map()
            try:
                # Datasets keep thousands of files open, since safetensors holds no descriptor.
                if self._is_copied or (self._mapping is not None and device.type != "cuda"):
                    catalog = open_mapping(self._mapping, path)
                else:
                    catalog = open_file(file, verify=False)
            except _core.CheckpointError as failure:
                raise _error(f"Error while deserializing header: {failure}") from None
            if catalog.format != "safetensors":
                raise _error(f"{path} is not a safetensors file; open it with torch.load")
            if catalog.warnings:  # safetensors refuses all that we doubt.
                raise _error(f"Error while deserializing header: {catalog.warnings[0]}")
            if not self._is_copied:
                content = file.read(8)
                content += file.read(int.from_bytes(content, "little"))
        self._start = content
        items = catalog.root().items
        self.entries: dict[str, _core.StoredTensor] = dict(
            zip(items[::2], items[1::2], strict=True)
        )
        self._catalog = catalog

    def _map(self) -> Any:
        mapping = torch.UntypedStorage.from_file(self._path, False, self._status.st_size)
        # A save may have put another file under the name meanwhile.
        return mapping if os.path.samestat(self._status, os.stat(self._path)) else None

    @functools.cached_property
    def unmapped(self) -> File | None:
        """For a GPU, as reading is quicker than page faults. None if the name has moved on."""
        if self._is_copied:  # Nothing keeps another file from getting its inode.
            return None
        with contextlib.suppress(OSError, _originals.error_type()):
            again = File(self._path, False, CPU)
            if os.path.samestat(self._status, again._status):
                return again
        return None

    @functools.cached_property
    def header(self) -> dict[str, Any]:
        """For what the catalog does not spell as the file does."""
        return dict(json.loads(self._start[8 : 8 + int.from_bytes(self._start[:8], "little")]))

    def tensors(self, names: list[str], device: Any) -> list[Any]:
        if self._is_best_mapped(names, device):
            size = sum(self.entries[name].storage_nbytes for name in names)
            count("bytes_read" if self._is_copied else "bytes_mapped", size)
            tensors = [self._mapped(name) for name in names]
        else:
            tensors = self._read(dict.fromkeys(names), device)
        return tensors if device is CPU else [tensor.to(device) for tensor in tensors]

    def part(self, name: str, key: Any, device: Any) -> Any:
        region = key if type(key) is tuple else (key,)
        is_view = all(type(index) in _INDICES for index in region)
        if key is ...:
            return self.tensors([name], device)[0]
        if is_view and not self._is_best_mapped([name], device):
            return self._read({name: region}, device)[0].to(device)
        return self.tensors([name], CPU)[0][key].to(device)

    def _is_best_mapped(self, names: list[str], device: Any) -> bool:
        return self._mapping is not None and (
            device.type != "cuda"
            or sum(self.entries[name].storage_nbytes + _COST_OF_A_COPY for name in names)
            < _WORTH_READING
        )

    def _dtype(self, name: str) -> Any:
        spelled = self.entries[name].dtype._name
        if spelled == "bits8" or not hasattr(torch, spelled):
            described = self.header[name]
            raise _error(
                f"PyTorch has no dtype for {name!r}, which is {described['dtype']} of shape "
                f"{described['shape']}; tensorsmith.load gives its bytes"
            )
        return getattr(torch, spelled)

    def _mapped(self, name: str) -> Any:
        entry = self.entries[name]
        start = entry.storage_start
        storage = self._mapping[start : start + entry.storage_nbytes]
        return torch.empty(0, dtype=self._dtype(name), device=CPU).set_(storage, 0, entry.shape)

    def _read(self, regions: dict[str, Any], device: Any) -> list[Any]:
        """In one pass, onto the host if the device is beyond our reach."""
        device = device if is_reachable(device) else CPU
        tensors, requests, size = [], [], 0
        for name, region in regions.items():
            entry = self.entries[name]
            shape = entry.shape
            if region is not None:  # PyTorch is the judge of an index.
                shape = torch.empty((), device=CPU).expand(shape)[region].shape
            tensor = torch.empty(shape, dtype=self._dtype(name), device=device)
            tensors.append(tensor)
            if math.prod(shape):
                view = view_of(tensor, entry.dtype, shape, is_new=True)
                requests.append(_core.Request("", entry, region=region, into=view))
                size += tensor.nbytes
        fill(self._catalog, requests, [device], size)
        return tensors
