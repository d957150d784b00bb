"""safetensors' safe_open and load_file."""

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

_FRAMEWORKS = ("pt", "torch", "pytorch")
_INDICES = (int, slice, type(...), type(None))
# PyTorch's own copy to a GPU starts sooner than ours.
_WORTH_READING = 32 << 10
_COST_OF_A_COPY = 4 << 10
# A smaller file is copied sooner than it is mapped.
_WORTH_MAPPING = 16 << 10


def _device_named(device: Any) -> Any:
    """A bare "cuda" is the first GPU, and a number is one of the accelerators."""
    try:
        place = CPU if device is None else torch.device(device)
    except (RuntimeError, TypeError) as failure:
        raise _error(f"device {device!r} is invalid: {failure}") from None
    if place.type == "meta" or (place.type == "mps" and place.index):
        raise _error(f"device {device!r} is invalid; use one such as 'cpu', 'cuda:0' or 'mps'")
    if place.type == "cuda":
        return torch.device("cuda", place.index or 0)
    return CPU if place.type == "cpu" else place


class _File:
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
    def unmapped(self) -> _File | None:
        """For a GPU, as reading is quicker than page faults. None if the name has moved on."""
        if self._is_copied:  # Nothing keeps another file from getting its inode.
            return None
        with contextlib.suppress(OSError, _originals.error_type()):
            again = _File(self._path, False, CPU)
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


class Slice:
    """One tensor of a file. Indexing it reads only the bytes needed."""

    def __init__(self, file: _File, name: str, device: Any) -> None:
        self._file = file
        self._name = name
        self._device = device

    def get_shape(self) -> list[int]:
        """As the header has it."""
        return list(self._file.header[self._name]["shape"])

    def get_dtype(self) -> str:
        """The header's code, such as "F32"."""
        return str(self._file.header[self._name]["dtype"])

    def __getitem__(self, key: Any) -> Any:
        return self._file.part(self._name, key, self._device)

    def _on(self, device: Any) -> Slice:
        return Slice(self._file.unmapped or self._file, self._name, device)


def _open_original(filename: Any, framework: str, device: Any, backend: str) -> Any:
    count("handed_over")
    return _originals.safetensors().safe_open(filename, framework, device, backend=backend)


class safe_open:
    """safetensors.safe_open, with its arguments and results. Any thread may use it.

    On the cpu, tensors map the file as safetensors' do, unless `backend` is "pread". Frameworks
    other than PyTorch get safetensors' own object.
    """

    def __new__(
        cls, filename: Any, framework: str, device: Any = "cpu", **options: Any
    ) -> safe_open:
        if framework in _FRAMEWORKS:
            return super().__new__(cls)
        if _originals.safetensors() is None:
            raise _error(f"framework {framework!r} needs safetensors; or use tensorsmith.open")
        count("handed_over")
        theirs: safe_open = _originals.safetensors().safe_open(
            filename, framework, device, **options
        )
        return theirs

    def __init__(
        self, filename: Any, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise _error(f"backend is 'mmap' or 'pread', not {backend!r}")
        self._device = _device_named(device)
        self._file: _File | None = _File(os.fsdecode(filename), backend == "mmap", self._device)
        count("loads")
        self._open_theirs = functools.partial(_open_original, filename, framework, device, backend)

    def __getattr__(self, name: str) -> Any:
        """What a later safetensors has added, such as `prefetch`, is its own to do."""
        theirs = getattr(_originals.safetensors(), "safe_open", None)
        if name.startswith("_") or not hasattr(theirs, name):
            raise AttributeError(f"'safe_open' object has no attribute {name!r}")
        self._open()
        return getattr(self._theirs, name)

    @functools.cached_property
    def _theirs(self) -> Any:
        return self._open_theirs()

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open().entries)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return list(self._open().entries)

    def metadata(self) -> dict[str, str] | None:
        """The header's text, or None if it has none."""
        metadata = self._open().header.get("__metadata__")
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        """One whole tensor."""
        return self._holding(name).tensors([name], self._device)[0]

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor by name, in one parallel pass."""
        names = self.offset_keys()
        return dict(zip(names, self._open().tensors(names, self._device), strict=True))

    def get_slice(self, name: str) -> Slice:
        """A tensor's shape and dtype, and a way to read a part of it."""
        return Slice(self._holding(name), name, self._device)

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file = None
        if "_theirs" in vars(self):
            self._theirs.__exit__(*exception)

    def _open(self) -> _File:
        if self._file is None:
            raise _error("File is closed; read it inside the `with` block")
        return self._file

    def _holding(self, name: str) -> _File:
        if name not in self._open().entries:
            raise _error(f"File does not contain tensor {name}; keys() lists those that it has")
        return self._open()


def load_file(filename: Any, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    """safetensors.torch.load_file, with its arguments and results."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()
