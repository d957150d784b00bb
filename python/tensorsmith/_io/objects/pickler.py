"""Pickles an object as torch.save would, at protocol 2, and lists the storages that it uses."""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ... import _core, _types
from ..._interop import adopt, library_of
from ..._opaque import Opaque
from ..._records import NestedTensor, QuantizedTensor, Record, SparseTensor
from ..._storage import UntypedStorage
from ..._tensor import Parameter, Tensor
from ..._types import DTYPES, LAYOUTS, as_dtype
from ..frameworks.base import SUBCLASS
from ..placement import tag_of
from .torch_names import QUANTIZED, STORAGE_CLASSES

_BYTE = DTYPES["uint8"]
_PLAIN = frozenset({type(None), bool, int, float, str, tuple, list, dict})
_Reduced = tuple[Any, ...]


class SavedStorage(NamedTuple):
    """Stands in the pickle for its persistent id."""

    key: str
    held: _core.Storage
    dtype: _types.dtype | None  # of its class; None for UntypedStorage
    tag: str


# The Python implementation, as only it can write the name of a class that is not imported.
_PythonPickler: Any = pickle._Pickler


class Pickler(_PythonPickler):  # type: ignore[misc]
    def __init__(self, location: str | None = None) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, protocol=2)
        self._location = location
        self._names: dict[tuple[str, str], Opaque] = {}
        self._storages: dict[Any, SavedStorage] = {}
        self._owners: list[Any] = []  # so that no identity is reused
        self._objects_open = 0
        self.array_keys: list[str] = []
        self.holds_torchscript = False
        self.failed_within: list[Any] = []  # what could not be saved, and all that holds it

    def run(self, obj: Any) -> tuple[bytes, list[SavedStorage]]:
        self.dump(obj)
        return self._output.getvalue(), list(self._storages.values())

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        kind = type(obj)
        try:
            if kind in _PLAIN or id(obj) in self.memo:
                super().save(obj)
            elif kind is SavedStorage:
                self._save_id(obj)
            elif kind is collections.OrderedDict and not obj and not vars(obj):
                self.save_reduce(kind, (), obj=obj)  # Every tensor has one, and this is quicker.
            elif kind is Opaque:
                self._save_opaque(obj)
            elif (stored := self._bare_storage(obj)) is not None:
                self._save_id(stored)
            elif isinstance(obj, _types.Constant) and not isinstance(obj, _types.layout):
                self.save(self._named("torch", obj._name))
            elif (reduced := self._reduce(obj)) is not None:
                self.save_reduce(*reduced, obj=obj)
            else:
                with self._inside(not kind.__module__.startswith("collections")):
                    super().save(obj)
        except Exception:
            self.failed_within.append(obj)
            raise

    @contextlib.contextmanager
    def _inside(self, is_object: bool = True) -> Iterator[None]:
        self._objects_open += is_object
        yield
        self._objects_open -= is_object

    def _named(self, module: str, name: str) -> Opaque:
        if (module, name) not in self._names:
            self._names[module, name] = Opaque(module, name)
        return self._names[module, name]

    def _rebuilder(self, name: str) -> Opaque:
        return self._named("torch._utils", f"_rebuild_{name}")

    # Storages

    def _storage(
        self, identity: Any, held: _core.Storage, dtype: _types.dtype | None, device: str
    ) -> SavedStorage:
        """The first use of a storage fixes its class, as PyTorch's loader ignores later ones."""
        if identity not in self._storages:
            if device == "meta":
                raise ValueError(
                    "a storage on the meta device has no data to save; save a tensor of it"
                )
            is_typed = (
                dtype in STORAGE_CLASSES
                and dtype is not None
                and held.nbytes() % dtype.itemsize == 0
            )
            tag = self._location or tag_of(held, device)
            self._storages[identity] = SavedStorage(
                str(len(self._storages)), held, dtype if is_typed else None, tag
            )
        return self._storages[identity]

    def _own_storage(self, held: _core.Storage, dtype: _types.dtype | None) -> SavedStorage:
        return self._storage(held.identity(), held, dtype, str(held.device()))

    def _torch_storage(
        self, untyped: Any, dtype: _types.dtype | None, *distinction: Any
    ) -> SavedStorage:
        from ..._interop.torch import storage_from_torch

        identity = ("torch", untyped._cdata, *distinction)
        if identity not in self._storages:
            self._owners.append(untyped)
            self._storage(identity, storage_from_torch(untyped), dtype, str(untyped.device))
        return self._storages[identity]

    def _exactly_as(self, held: _core.Storage, dtype: _types.dtype | None) -> SavedStorage:
        """Saves a second copy if the storage has been used under another class."""
        saved = self._own_storage(held, dtype)
        if (saved.dtype or _BYTE) is (dtype or _BYTE):
            return saved
        return self._storage((held.identity(), dtype), held, dtype, str(held.device()))

    def _bare_storage(self, obj: Any) -> SavedStorage | None:
        if isinstance(obj, UntypedStorage):
            return self._exactly_as(obj._bytes, obj._saved_dtype)
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(obj, (torch.UntypedStorage, torch.TypedStorage)):
            return None
        is_typed = isinstance(obj, torch.TypedStorage)
        untyped, dtype = (obj._untyped_storage, as_dtype(obj.dtype)) if is_typed else (obj, None)
        saved = self._torch_storage(untyped, dtype)
        return (
            saved
            if (saved.dtype or _BYTE) is (dtype or _BYTE)
            else self._torch_storage(untyped, dtype, dtype)
        )

    def _save_id(self, storage: SavedStorage) -> None:
        dtype = storage.dtype
        kind = (
            self._named("torch", STORAGE_CLASSES[dtype])
            if dtype
            else self._named("torch.storage", "UntypedStorage")
        )
        count = storage.held.nbytes() // (dtype or _BYTE).itemsize
        self.save(("storage", kind, storage.key, sys.intern(storage.tag), count))
        self.write(pickle.BINPERSID)

    # Tensors

    def _view(
        self, storage: SavedStorage, dtype: _types.dtype, tensor: Any, requires_grad: bool
    ) -> _Reduced:
        args: _Reduced = (
            storage,
            tensor.storage_offset(),
            tuple(tensor.shape),
            tensor.stride(),
            requires_grad,
            collections.OrderedDict(),
        )
        if storage.dtype is dtype and dtype not in QUANTIZED:
            return self._rebuilder("tensor_v2"), args
        return self._rebuilder("tensor_v3"), (*args, dtype)

    def _tensor(self, tensor: Tensor) -> _Reduced:
        attributes = dict(vars(tensor))
        subclass = attributes.pop(SUBCLASS, None)
        if isinstance(tensor, Parameter):
            data = tensor.detach()
            if subclass is not None:
                setattr(data, SUBCLASS, subclass)
            args: _Reduced = data, tensor.requires_grad, collections.OrderedDict()
            return (
                (self._rebuilder("parameter_with_state"), (*args, attributes))
                if attributes
                else (self._rebuilder("parameter"), args)
            )
        if tensor.device.type == "meta":
            described = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.requires_grad
            plain: _Reduced = self._rebuilder("meta_tensor_no_storage"), described
        else:
            plain = self._view(
                self._own_storage(tensor._storage(), tensor.dtype),
                tensor.dtype,
                tensor,
                tensor.requires_grad,
            )
        if subclass is None and not attributes:
            return plain
        kind = subclass or self._named("torch", "Tensor")
        return self._named("torch._tensor", "_rebuild_from_type_v2"), (
            plain[0],
            kind,
            plain[1],
            attributes,
        )

    def _torch_tensor(self, tensor: Any) -> _Reduced | None:
        """PyTorch itself reduces all but the plain ones."""
        from ..._interop.torch import require_values, with_zeros_stored

        torch = sys.modules["torch"]
        if type(tensor) is torch.Tensor and (stored := with_zeros_stored(tensor)) is not tensor:
            reduced: _Reduced = stored.__reduce_ex__(self.proto)
            return reduced
        require_values(tensor)
        if type(tensor) is not torch.Tensor or vars(tensor) or tensor.layout != torch.strided:
            return None
        if tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            return None
        if tensor.device.type not in ("cpu", "cuda", "mps"):
            return None
        dtype = as_dtype(tensor.dtype)
        return self._view(
            self._torch_storage(tensor.untyped_storage(), dtype),
            dtype,
            tensor,
            tensor.requires_grad,
        )

    def _array(self, array: Any, library: str) -> _Reduced | None:
        """An object's own NumPy arrays stay arrays, as its class expects."""
        if library == "numpy" and (
            self._objects_open
            or array.dtype.name not in DTYPES
            or type(array).__name__ not in ("ndarray", "memmap")
        ):
            return None
        tensor = adopt(array)
        tensor = tensor.clone() if tensor._storage().nbytes() > tensor.nbytes else tensor
        reduced = self._tensor(tensor)
        if library == "numpy":
            self.array_keys.append(reduced[1][0].key)
        return reduced

    def _record(self, record: Record) -> _Reduced:
        if isinstance(record, SparseTensor):
            coalesced = () if record.is_coalesced is None else (record.is_coalesced,)
            return self._rebuilder("sparse_tensor"), (
                record.layout,
                (*record.indices, record.values, record.shape, *coalesced),
            )
        if isinstance(record, NestedTensor):
            if record.layout is LAYOUTS["jagged"]:
                return self._named("torch.nested._internal.nested_tensor", "_rebuild_njt"), (
                    record.parts,
                )
            return self._rebuilder("nested_tensor"), tuple(
                record.parts[name] for name in ("buffer", "sizes", "strides", "offsets")
            )
        assert isinstance(record, QuantizedTensor)
        data = adopt(record.data)
        is_packed = QUANTIZED[record.dtype][1] > 1
        place = _core.empty(record.shape, _BYTE, "meta") if is_packed else data
        scheme = (
            record.qscheme,
            record.scale,
            record.zero_point,
            *(() if record.axis is None else (record.axis,)),
        )
        storage = self._exactly_as(data._storage(), record.dtype)
        hooks: dict[Any, Any] = collections.OrderedDict()
        return self._rebuilder("qtensor"), (
            storage,
            place.storage_offset(),
            tuple(record.shape),
            place.stride(),
            scheme,
            False,
            hooks,
        )

    # Everything else

    def _reduce(self, obj: Any) -> _Reduced | None:
        if isinstance(obj, Tensor):
            return self._tensor(obj)
        if library := library_of(obj):
            return self._torch_tensor(obj) if library == "torch" else self._array(obj, library)
        if isinstance(obj, Record):
            return self._record(obj)
        if isinstance(obj, _types.layout):
            return self._named("torch.serialization", "_get_layout"), (f"torch.{obj._name}",)
        if isinstance(obj, _types.Size):
            return self._named("torch", "Size"), (tuple(obj),)
        if isinstance(obj, _types.device):
            return self._named("torch", "device"), (obj.type,) if obj.index is None else (
                obj.type,
                obj.index,
            )
        if type(obj) in (set, frozenset):
            return type(obj), (sorted(obj, key=_stable_order),)
        if type(obj) is bytes and not obj:  # PyTorch's safe mode refuses pickle's own spelling.
            return self._named("_codecs", "encode"), ("", "latin1")
        return None

    def _save_opaque(self, obj: Opaque) -> None:
        if obj._callee is None:
            self._save_name(obj)
            return
        self.holds_torchscript |= obj._path[0].partition(".")[0] == "__torch__"
        with self._inside():
            if obj._opaque_kwargs:
                self.save(self._named("copyreg", "__newobj_ex__"))
                self.save((obj._callee, obj._opaque_args, obj._opaque_kwargs))
            else:
                self.save(obj._callee)
                self.save(obj._opaque_args)
            self.write(pickle.NEWOBJ if obj._is_new and not obj._opaque_kwargs else pickle.REDUCE)
            if id(obj) in self.memo:  # by a cycle through its arguments
                self.write(pickle.POP + self.get(self.memo[id(obj)][0]))
                return
            self.memoize(obj)
            for element in obj._opaque_elements:
                self.save(element)
                self.write(pickle.APPEND)
            for key, value in obj._items.items():
                self.save(key)
                self.save(value)
                self.write(pickle.SETITEM)
            if obj._opaque_state is not None:
                self.save(obj._opaque_state)
                self.write(pickle.BUILD)

    def _save_name(self, obj: Opaque) -> None:
        module, name = obj._path
        if "\n" in module + name:
            raise ValueError(f"{obj!r} cannot be saved, as its name has a line break")
        outer, dot, inner = name.rpartition(".")
        if dot:
            self.save_reduce(getattr, (self._named(module, outer), inner), obj=obj)
        else:
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
            self.memoize(obj)


def _stable_order(member: Any) -> str:
    """A set's own order changes from one process to the next."""
    if isinstance(member, (frozenset, tuple)):
        parts = list(map(_stable_order, member))
        return f"[{', '.join(sorted(parts) if isinstance(member, frozenset) else parts)}]"
    return repr(member) if isinstance(member, (str, bytes, int, float, complex, type(None))) else ""
