"""PyTorch's tensors. Whole storages cross as bytes, so every dtype and every view survives."""

from __future__ import annotations

from typing import Any

import torch

from .. import _core
from .._storage import flat_view
from .._tensor import Tensor
from .._types import DTYPES, as_dtype
from .dlpack import from_dlpack

_BYTE = DTYPES["uint8"]


def _can_share(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.version.hip is None
    if device_type == "mps":  # Older releases ignore a buffer's offset.
        return not _core.is_simulated("mps") and bool(torch.__version__ >= "2.10")
    return device_type == "cpu"


def can_write_in_place(tensor: Any) -> bool:
    """Whether from_torch gives a view of this dense tensor's own memory."""
    kind = tensor.device.type
    return (
        _can_share(kind)
        and not (kind == "mps" and torch.__version__ < "2.12")
        and _core.why_unavailable(str(tensor.device)) is None
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.untyped_storage().data_ptr() % tensor.element_size() == 0
    )


def bytes_to_torch(storage: _core.Storage) -> Any:
    """A uint8 tensor of the storage's bytes, on its device."""
    device = storage.device()
    if device.type == "meta" or storage.nbytes() == 0:
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=str(device))
    flat = flat_view(storage, _BYTE)
    if device.type == "cpu" or (
        _can_share(device.type) and getattr(torch, device.type).is_available()
    ):
        return torch.from_dlpack(_core.to_dlpack(flat, False))
    if not getattr(torch, device.type).is_available():
        raise _core.DeviceUnavailableError(
            f"this PyTorch cannot use {device}; load with map_location='cpu', "
            "or install a build that can"
        )
    return torch.from_dlpack(flat.cpu()).to(str(device))


def view_in_torch(base: Any, tensor: Tensor) -> Any:
    """What `tensor` views, in the result of bytes_to_torch for its storage."""
    dtype = getattr(torch, tensor.dtype._name, None)
    if dtype is None:
        raise TypeError(f"PyTorch {torch.__version__} has no {tensor.dtype._name}; upgrade it")
    offset = base.storage_offset() // tensor.dtype.itemsize + tensor.storage_offset()
    view = torch.empty(0, dtype=dtype, device=base.device)
    return view.set_(base.untyped_storage(), offset, tensor._sizes(), tensor._strides())


def storage_from_torch(storage: Any) -> _core.Storage:
    if storage.device.type == "meta":
        return _core.Storage(storage.nbytes(), "meta")
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    # Before 2.12, buffers on mps are Private.
    private = flat.device.type == "mps" and torch.__version__ < "2.12"
    return from_dlpack(
        flat if _can_share(flat.device.type) and not private else flat.cpu()
    )._storage()


def from_torch(tensor: Any) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            "a sparse, quantized or nested tensor is not one array; make it dense first"
        )
    storage = storage_from_torch(tensor.untyped_storage())
    return _core.view_storage(
        storage, as_dtype(tensor.dtype), tensor.shape, tensor.stride(), tensor.storage_offset()
    )
