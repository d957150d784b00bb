"""DLPack's Python protocol."""

from __future__ import annotations

from typing import Any

from .. import _core
from .._tensor import Tensor
from . import library_of

_CPU = 1


def to_dlpack(
    tensor: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Exports finished data, so the consumer's `stream` needs no ordering."""
    if tensor.requires_grad:
        raise BufferError("another library would not record gradients; share .detach() instead")
    shared = tensor
    if dl_device is not None and tuple(dl_device) != tensor.__dlpack_device__():
        if copy is False or dl_device[0] != _CPU:
            raise BufferError(f"the tensor is on {tensor.device}; move it with .to() first")
        shared = tensor.cpu()
    if copy and shared is tensor:
        shared = tensor.clone()
    is_versioned = max_version is not None and max_version[0] >= 1
    return _core.to_dlpack(shared, is_versioned, shared is not tensor)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule.

    It can be on cpu, cuda or mps. An array that is marked read-only is copied.
    """
    if not hasattr(source, "__dlpack__"):
        if type(source).__name__ != "PyCapsule":
            raise TypeError(f"from_dlpack: {type(source).__name__} does not support DLPack")
        return _core.from_dlpack(source)
    if library_of(source) == "torch":
        from .torch import share_from_torch

        return share_from_torch(source)
    return import_array(source)


def import_array(source: Any) -> Tensor:
    stream = _core.dlpack_stream(*source.__dlpack_device__())
    ordering = {} if stream is None else {"stream": stream}
    try:
        capsule = source.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:
        capsule = source.__dlpack__(**ordering)
    return _core.from_dlpack(capsule)
