"""A few of torch.nn's modules, with its names, defaults and state_dict keys."""

from .._tensor import Parameter
from . import functional
from ._layers import LSTM, CrossEntropyLoss, Embedding, Linear, MSELoss, ReLU, Sequential
from ._module import Module

__all__ = [
    "LSTM",
    "CrossEntropyLoss",
    "Embedding",
    "Linear",
    "MSELoss",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "functional",
]
