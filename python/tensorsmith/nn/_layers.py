from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import _types
from .._factories import rand, randn
from .._options import refuse_options
from .._tensor import Parameter, Tensor
from .._types import DTYPES, DeviceLike
from . import functional
from ._module import Module

_Device = DeviceLike | None
_DType = _types.dtype | None


def _uniform(shape: tuple[int, ...], fan: int, device: _Device, dtype: _DType) -> Parameter:
    bound = fan**-0.5 if fan else 0
    return Parameter(
        ((rand(shape) * 2 - 1) * bound).to(device=device, dtype=dtype or DTYPES["float32"])
    )


class Sequential(Module):
    """Modules applied in turn, given one by one or as a mapping of names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = (
            modules[0]
            if len(modules) == 1 and isinstance(modules[0], Mapping)
            else dict(enumerate(modules))
        )
        for name, module in named.items():
            if not isinstance(module, Module):
                raise TypeError(f"Sequential takes modules, not {type(module).__name__}")
            setattr(self, str(name), module)

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def __len__(self) -> int:
        return len(dict(self.named_children()))

    def __getitem__(self, index: int) -> Module:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        """Applies each module to the result of the one before."""
        for module in self:
            input = module(input)
        return input


class Linear(Module):
    """input @ weight.T + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: _Device = None,
        dtype: _DType = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = _uniform((out_features, in_features), in_features, device, dtype)
        self.bias = _uniform((out_features,), in_features, device, dtype) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        """[..., in_features] to [..., out_features]."""
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        """The sizes."""
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    """A table of vectors, looked up by index."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: _Device = None,
        dtype: _DType = None,
        **others: Any,
    ) -> None:
        super().__init__()
        refuse_options(
            "Embedding",
            others,
            max_norm=None,
            norm_type=2.0,
            scale_grad_by_freq=False,
            sparse=False,
        )
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        weight = randn(num_embeddings, embedding_dim, device=device, dtype=dtype)
        if padding_idx is not None:
            weight[padding_idx] = 0
        self.weight = Parameter(weight)

    def forward(self, input: Tensor) -> Tensor:
        """Indices [...] to vectors [..., embedding_dim]."""
        return functional.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        """The sizes."""
        return f"{self.num_embeddings}, {self.embedding_dim}"


class LSTM(Module):
    """Long short-term memory, in any number of layers and one or both directions."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: _Device = None,
        dtype: _DType = None,
    ) -> None:
        super().__init__()
        refuse_options(
            "LSTM", {"dropout": dropout, "proj_size": proj_size}, dropout=0.0, proj_size=0
        )
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError("LSTM: input_size, hidden_size and num_layers must be at least 1")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.bidirectional = bidirectional
        self._weight_names = []
        suffixes = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            width = input_size if layer == 0 else hidden_size * len(suffixes)
            columns = {
                "weight_ih": (width,),
                "weight_hh": (hidden_size,),
                "bias_ih": (),
                "bias_hh": (),
            }
            for suffix in suffixes:
                for kind in list(columns)[: 4 if bias else 2]:
                    self._weight_names.append(name := f"{kind}_l{layer}{suffix}")
                    setattr(
                        self,
                        name,
                        _uniform((4 * hidden_size, *columns[kind]), hidden_size, device, dtype),
                    )

    def forward(
        self, input: Tensor, hx: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Returns (output, (h_n, c_n)). `hx` is (h0, c0), by default zeros."""
        return functional.lstm(
            input,
            hx,
            [getattr(self, name) for name in self._weight_names],
            num_layers=self.num_layers,
            bias=self.bias,
            batch_first=self.batch_first,
            bidirectional=self.bidirectional,
        )

    def extra_repr(self) -> str:
        """The sizes."""
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"


class ReLU(Module):
    """max(input, 0)."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        """Applies `functional.relu`."""
        return functional.relu(input, self.inplace)


class MSELoss(Module):
    """The squared error, by default its mean."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Applies `functional.mse_loss`."""
        return functional.mse_loss(input, target, reduction=self.reduction)


class CrossEntropyLoss(Module):
    """The negative log-likelihood of class indices under the softmax of scores."""

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean", **others: Any) -> None:
        super().__init__()
        refuse_options("CrossEntropyLoss", others, weight=None, label_smoothing=0.0)
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Applies `functional.cross_entropy`."""
        return functional.cross_entropy(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )
