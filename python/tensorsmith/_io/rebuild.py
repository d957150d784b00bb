"""What PyTorch's rebuild functions, and a few of pickle's helpers, mean as graph nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import _core, _types
from .._records import NestedTensor, QuantizedTensor, SparseTensor
from .._types import DTYPES, LAYOUTS, QSCHEMES, Size
from .faults import Damaged, shown
from .graph import Archive, Call, Composite, Global, Pairs, StorageView, StoredTensor, plain_sizes
from .objects.torch_names import QUANTIZED, STORAGE_DTYPES

REBUILDERS: dict[str, Callable[..., Any]] = {}


def _rebuilds(*paths: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        REBUILDERS.update(dict.fromkeys(paths, function))
        return function

    return register


def storage_dtype(kind: Any) -> _types.dtype:
    if kind.path not in STORAGE_DTYPES:
        raise Damaged(f"it has a storage of the unknown class {shown(kind.path)}")
    return STORAGE_DTYPES[kind.path]


def _dtype(named: Any) -> _types.dtype:
    if named.module != "torch" or named.name not in DTYPES:
        raise Damaged(f"it has a tensor of the unknown dtype {shown(named.path)}")
    return DTYPES[named.name]


def _tensor(node: Any) -> StoredTensor:
    if type(node) is not StoredTensor:
        raise Damaged("its pickle has something else where a tensor must be")
    return node


def _view(node: Any) -> StorageView:
    if type(node) is not StorageView:
        raise Damaged("its pickle has something else where a storage must be")
    return node


def _with_flags(tensor: StoredTensor, requires_grad: Any, metadata: Any) -> StoredTensor:
    if requires_grad:
        tensor.requires_grad = True
    if metadata is not None:
        flags = metadata.items
        if len(flags) > 4 or any(name not in ("conj", "neg") for name in flags[::2]):
            raise Damaged("a tensor has flags other than conj and neg")
        for name, value in zip(flags[::2], flags[1::2], strict=True):
            setattr(tensor, name, bool(value))
    return tensor


@_rebuilds("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
def _typed(
    _: Archive,
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    metadata: Any = None,
) -> StoredTensor:
    tensor = StoredTensor(_view(storage), storage.dtype, offset, shape, strides)
    return _with_flags(tensor, requires_grad, metadata) if requires_grad or metadata else tensor


@_rebuilds("torch._utils._rebuild_tensor_v3")
def _untyped(
    _: Archive,
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    dtype: Any,
    metadata: Any = None,
) -> StoredTensor:
    return _with_flags(
        StoredTensor(_view(storage), _dtype(dtype), offset, shape, strides), requires_grad, metadata
    )


@_rebuilds("torch._utils._rebuild_meta_tensor_no_storage")
def _meta(_: Archive, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> StoredTensor:
    return _with_flags(StoredTensor(None, _dtype(dtype), 0, shape, strides), requires_grad, None)


@_rebuilds("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
def _parameter(_: Archive, data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Any:
    if type(data) is not StoredTensor:  # a sparse tensor, or one of a wrapper subclass
        function = "_rebuild_parameter" if state is None else "_rebuild_parameter_with_state"
        return Call(
            Global("torch._utils", function),
            (data, requires_grad, hooks, state)[: 3 if state is None else 4],
        )
    tensor = data.copy()
    tensor.is_parameter = True
    tensor.requires_grad = bool(requires_grad)
    if state is not None:
        tensor.state = state
    return tensor


@_rebuilds("torch.nn.parameter.Parameter")
def _old_parameter(archive: Archive, data: Any = None, requires_grad: Any = True) -> Any:
    return _parameter(
        archive, _empty(DTYPES["float32"]) if data is None else data, requires_grad, None
    )


def _empty(dtype: _types.dtype) -> StoredTensor:
    """A tensor whose data a later BUILD supplies."""
    return StoredTensor(None, dtype, 0, (0,), (1,))


REBUILDERS.update(
    dict.fromkeys(
        ["torch.Tensor", "torch.autograd.variable.Variable"]
        + [path.replace("Storage", "Tensor") for path in STORAGE_DTYPES if "Untyped" not in path],
        lambda _: _empty(DTYPES["float32"]),
    )
)


def apply_tensor_state(tensor: StoredTensor, state: Any) -> None:
    """BUILD on a tensor, in the forms that old releases wrote."""
    if type(state) is not tuple or len(state) not in (3, 4, 5):
        raise Damaged("a tensor has a state of an unknown form")
    if len(state) == 4:
        vars(tensor).update(vars(StoredTensor(_view(state[0]), state[0].dtype, *state[1:])))
        return
    if len(state) == 5:
        vars(tensor).update(vars(_tensor(state[0])))
    tensor.requires_grad = bool(state[0 if len(state) == 3 else 3])


@_rebuilds(
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
)
def _from_other_device(
    archive: Archive, data: Any, dtype: Any, device: Any, requires_grad: Any
) -> StoredTensor:
    if type(data) is not StoredTensor:
        from .objects.numpy_objects import array_as_stored

        data = array_as_stored(archive, data)
    tensor = _with_flags(data.copy(), requires_grad, None)
    tensor.final_dtype = _dtype(dtype)
    if tensor.stored is not None and type(device) is str:
        tensor.stored.location = device
    return tensor


@_rebuilds("torch.serialization._get_layout")
def _layout(_: Archive, name: Any) -> _types.layout:
    return LAYOUTS[name.removeprefix("torch.")]


@_rebuilds("torch._utils._rebuild_sparse_tensor", "torch._utils._rebuild_sparse_csr_tensor")
def _sparse(_: Archive, layout: Any, data: Any) -> Composite:
    if type(layout) is not _types.layout:
        raise Damaged("a sparse tensor has an unknown layout")
    count = 1 if layout is LAYOUTS["sparse_coo"] else 2
    values, shape, *coalesced = data[count : count + 3]
    return Composite(
        SparseTensor,
        layout=layout,
        shape=Size(plain_sizes(shape)),
        indices=tuple(map(_tensor, data[:count])),
        values=_tensor(values),
        is_coalesced=coalesced[0] if coalesced else None,
    )


@_rebuilds("torch._utils._rebuild_qtensor")
def _quantized(
    _: Archive,
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    scheme: Any,
    requires_grad: Any,
    hooks: Any,
) -> Composite:
    integers, packing = QUANTIZED[_view(storage).dtype]
    shape = plain_sizes(shape)
    if packing == 1:
        data = StoredTensor(storage, integers, offset, shape, strides)
    elif (
        offset == 0
        and _core.extent(shape, strides, 0) == math.prod(shape) <= storage.size * packing
    ):
        data = StoredTensor(storage, integers, 0, (storage.size,), (1,))
    else:
        raise Damaged(f"a packed tensor does not fit {storage.stored.extent.label}")
    kind, scale, zero_point, *axis = scheme[:4]
    for parameter in (scale, zero_point):
        if type(parameter) is StoredTensor:
            parameter.keeps_dtype = True
    return Composite(
        QuantizedTensor,
        data=data,
        dtype=storage.dtype,
        shape=Size(shape),
        qscheme=QSCHEMES[kind.name],
        scale=scale,
        zero_point=zero_point,
        axis=axis[0] if axis else None,
    )


@_rebuilds("torch._utils._rebuild_nested_tensor")
def _nested(_: Archive, buffer: Any, sizes: Any, strides: Any, offsets: Any) -> Composite:
    parts = ["buffer", buffer, "sizes", sizes, "strides", strides, "offsets", offsets]
    return Composite(NestedTensor, layout=LAYOUTS["strided"], parts=Pairs(parts))


@_rebuilds("torch.nested._internal.nested_tensor._rebuild_njt")
def _jagged(_: Archive, parts: Any) -> Composite:
    return Composite(NestedTensor, layout=LAYOUTS["jagged"], parts=Pairs(parts.items))


@_rebuilds(
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "tensor", "double", "bool")),
    "torch.jit._pickle.restore_type_tag",
)
def _first(_: Archive, value: Any, *tag: Any) -> Any:
    return value


@_rebuilds("torch.storage._load_from_bytes")
def _embedded(archive: Archive, content: Any) -> Any:
    from .legacy import read_embedded

    archive.budget.spend(len(content))
    return read_embedded(archive, content)


@_rebuilds("_codecs.encode")
def _encoded(archive: Archive, text: Any, encoding: Any = None) -> bytes:
    if type(text) is not str or encoding not in ("latin1", "latin-1"):
        raise Damaged("its pickle encodes something other than bytes")
    archive.budget.spend(len(text))
    return text.encode("latin-1")


@_rebuilds("copyreg._reconstructor")
def _reconstructed(_: Archive, kind: Any, base: Any, content: Any) -> Call:
    if base.path == "builtins.object":
        return Call(kind, (), True)
    if base.path not in ("builtins.dict", "builtins.list"):
        return Call(kind, (content,), True)
    made = Call(kind, (), True)
    if type(content) is list:
        made.elements = content
    else:
        made.items = content.items
    return made


@_rebuilds("copyreg.__newobj__")
def _new(_: Archive, kind: Any, *args: Any) -> Call:
    return Call(kind, args, True)


@_rebuilds("copyreg.__newobj_ex__")
def _new_with_keywords(archive: Archive, kind: Any, args: Any, kwargs: Any) -> Call:
    archive.budget.spend(len(args))
    return Call(kind, tuple(args), True, kwargs)
