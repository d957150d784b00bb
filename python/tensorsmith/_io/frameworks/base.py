"""What a load makes of tensors and PyTorch's small types, for each `framework`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import _core, _types
from ..._records import Record
from ..._storage import wrap_storage
from ..._tensor import Parameter, Tensor
from ..faults import Budget, blameless
from ..graph import StorageView, StoredTensor
from ..reader import Reader

FRAMEWORKS = (None, "tensorsmith", "torch", "numpy", "mlx", "jax")
# The attribute in which a tensor of a subclass that we lack keeps that class, to save it back.
SUBCLASS = "_saved_subclass"


class Framework:
    """Leaves tensors unread, as nodes."""

    keeps_attributes = False

    def tensor(self, node: StoredTensor, subclass: Any) -> Any:
        return node

    def storage(self, view: StorageView) -> Any:
        return view

    def record(self, record: Record, budget: Budget) -> Any:
        return record

    def constant(self, constant: _types.Constant) -> Any:
        return constant

    def size(self, sizes: tuple[int, ...]) -> Any:
        return _types.Size(sizes)

    def device(self, device: _types.device) -> Any:
        return device


class Reading(Framework):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def storage(self, view: StorageView) -> Any:
        return wrap_storage(*self._reader.bare_storage(view))


def can_require_grad(node: StoredTensor, tensor: Tensor) -> bool:
    return node.requires_grad and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


class Native(Reading):
    keeps_attributes = True

    def __init__(self, reader: Reader, restores_arrays: bool) -> None:
        super().__init__(reader)
        self._restores_arrays = restores_arrays

    def tensor(self, node: StoredTensor, subclass: Any) -> Any:
        tensor = self._reader.tensor(node)
        if (
            self._restores_arrays
            and node.stored
            and node.stored.is_array
            and tensor.device.type == "cpu"
        ):
            return tensor.numpy()
        if node.is_parameter:
            tensor.__class__ = Parameter
        if node.requires_grad:
            tensor.requires_grad = can_require_grad(node, tensor)
        if subclass is not None:
            setattr(tensor, SUBCLASS, subclass)
        return tensor


class Converted(Reading):
    def __init__(self, reader: Reader, convert: Callable[[Tensor], Any]) -> None:
        super().__init__(reader)
        self._convert = convert

    def tensor(self, node: StoredTensor, subclass: Any) -> Any:
        tensor = self._reader.tensor(node)
        with blameless():
            return tensor if tensor.device.type == "meta" else self._convert(tensor)


def default_location(framework: str | None) -> str | None:
    """Where storages go if there is no map_location. None follows their tags."""
    if framework not in FRAMEWORKS:
        raise ValueError(
            f"framework is one of {', '.join(map(repr, FRAMEWORKS))}, not {framework!r}"
        )
    if framework == "mlx":
        return "mps" if _core.device_count("mps") and not _core.is_simulated("mps") else "cpu"
    return "cpu" if framework == "numpy" else None


def framework_named(name: str | None, reader: Reader) -> Framework:
    if name in (None, "tensorsmith"):
        return Native(reader, restores_arrays=name is None)
    if name == "torch":
        from .torch import Torch

        return Torch(reader)
    from ..._interop import arrays

    return Converted(
        reader, {"numpy": arrays.to_numpy, "mlx": arrays.to_mlx, "jax": arrays.to_jax}[str(name)]
    )
