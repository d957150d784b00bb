"""What a load makes of tensors and PyTorch's small types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import _types
from ..._core import StoredTensor
from ..._records import Record
from ..._storage import wrap_storage
from ..._tensor import Parameter, Tensor
from ..faults import Budget

# The attribute in which a tensor of a subclass that we lack keeps that class, to save it back.
SUBCLASS = "_saved_subclass"


class Framework:
    """Leaves everything as ours."""

    keeps_attributes = False
    converts_tensors = False

    def tensor(self, tensor: Tensor, node: StoredTensor, subclass: Any) -> Any:
        return tensor

    def storage(self, elements: Tensor) -> Any:
        """A storage that the object holds by itself."""
        return wrap_storage(alone_in_storage(elements)._storage(), elements.dtype)

    def record(self, record: Record, budget: Budget) -> Any:
        return record

    def constant(self, constant: _types.Constant) -> Any:
        return constant

    def size(self, sizes: tuple[int, ...]) -> Any:
        return _types.Size(sizes)

    def device(self, device: _types.device) -> Any:
        return device


def alone_in_storage(elements: Tensor) -> Tensor:
    return elements if elements.nbytes == elements._storage().nbytes() else elements.clone()


def can_require_grad(node: StoredTensor, tensor: Tensor) -> bool:
    return node.requires_grad and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


class Native(Framework):
    keeps_attributes = True

    def __init__(self, restores_arrays: bool) -> None:
        self._restores_arrays = restores_arrays

    def tensor(self, tensor: Tensor, node: StoredTensor, subclass: Any) -> Any:
        if node.is_plain:
            return tensor
        if self._restores_arrays and node.is_array and _has_array(tensor):
            return tensor.numpy()
        if node.is_parameter:
            tensor.__class__ = Parameter
        if node.requires_grad:
            tensor.requires_grad = can_require_grad(node, tensor)
        if subclass is not None:
            setattr(tensor, SUBCLASS, subclass)
        return tensor


def _has_array(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return tensor.device.type == "cpu" and dtype._is_numeric and dtype._name != "complex32"


class Converted(Framework):
    converts_tensors = True

    def __init__(self, convert: Callable[[Tensor], Any]) -> None:
        self._convert = convert

    def tensor(self, tensor: Tensor, node: StoredTensor, subclass: Any) -> Any:
        return tensor if tensor.device.type == "meta" else self._convert(tensor)
