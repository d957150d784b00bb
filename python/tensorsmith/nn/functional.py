"""A few of torch.nn.functional's functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _core, _elementwise
from .._elementwise import sigmoid, tanh, where
from .._factories import arange
from .._options import refuse_options
from .._reductions import log_softmax, softmax
from .._tensor import Tensor
from .._types import DTYPES

__all__ = [
    "cross_entropy",
    "embedding",
    "linear",
    "log_softmax",
    "lstm",
    "mse_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]

_REDUCTIONS = ("none", "mean", "sum")


def _reduction_code(name: str) -> int:
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction is 'none', 'mean' or 'sum', not {name!r}")
    return _REDUCTIONS.index(name)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """input where it is positive, and 0 elsewhere."""
    return _elementwise.relu(input, out=input if inplace else None)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """input @ weight.T + bias."""
    return _core.linear(input, weight, bias, out)


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, **others: Any
) -> Tensor:
    """The rows of `weight` that `input` names. Row `padding_idx` gets no gradient."""
    refuse_options(
        "embedding", others, max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False
    )
    return _core.embedding(input, weight, padding_idx)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    if input.shape != target.shape:
        import warnings

        warnings.warn(
            f"mse_loss: input {list(input.shape)} and target {list(target.shape)} are broadcast",
            stacklevel=2,
        )
    return _core.mse_loss(input, target, _reduction_code(reduction))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **others: Any,
) -> Tensor:
    """The loss of scores [N, C, ...] or [C] against class indices [N, ...] or []."""
    refuse_options("cross_entropy", others, weight=None, label_smoothing=0.0)
    _reduction_code(reduction)
    _core.check_devices("cross_entropy", [("input", input), ("target", target)])
    if target.dtype is not DTYPES["int64"]:
        raise TypeError(
            f"cross_entropy: target has {target.dtype}; it must hold class indices, as int64"
        )
    dim = min(input.ndim - 1, 1)
    if dim < 0 or tuple(target.shape) != (*input.shape[:dim], *input.shape[dim + 1 :]):
        raise ValueError(
            f"cross_entropy: target has shape {list(target.shape)}, which must be input's "
            f"{list(input.shape)} without its classes"
        )
    count = input.shape[dim]
    counted = target != ignore_index
    if (counted & ((target < 0) | (target >= count))).any():
        raise IndexError(f"cross_entropy: target holds a class outside 0 to {count - 1}")
    classes = arange(count, device=input.device).view(count, *[1] * (input.ndim - dim - 1))
    chosen = (classes == target.unsqueeze(dim)) & counted.unsqueeze(dim)
    losses = -where(chosen, log_softmax(input, dim), 0).sum(dim)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


def lstm(
    input: Tensor,
    hx: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    *,
    num_layers: int = 1,
    bias: bool = True,
    batch_first: bool = False,
    bidirectional: bool = False,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """What nn.LSTM computes, from its parameters in order. `hx` is (h0, c0), or None."""
    if isinstance(hx, Tensor):
        raise TypeError("lstm: hx must be the pair (h0, c0), not one tensor")
    output, h_n, c_n = _core.lstm(
        input, hx or (), weights, num_layers, bias, batch_first, bidirectional
    )
    return output, (h_n, c_n)
