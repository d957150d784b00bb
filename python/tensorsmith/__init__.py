"""Any PyTorch checkpoint, onto any device, without PyTorch.

Where PyTorch has the same thing, it has the same name, arguments and meaning here.
"""

import importlib as _importlib
import typing as _typing

from . import _libraries, _types
from ._combining import cat, index_select, matmul, stack
from ._core import CheckpointError, DeviceMismatchError, DeviceUnavailableError, Error, OutOfMemoryError, __version__
from ._devices import cpu, cuda, mps
from ._dtypes import bool, uint8, int8, int16, short, int32, int, int64, long, uint16, uint32, uint64, float16, half, bfloat16, float32, float, float64, double, complex32, chalf, complex64, cfloat, complex128, cdouble, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu, float4_e2m1fn_x2, bits8, bits16, bits1x8, bits2x4, bits4x2, qint8, quint8, qint32, quint4x2, quint2x4
from ._elementwise import add, sub, div, pow, where, clamp, mul, floor_divide, remainder, maximum, minimum, eq, ne, lt, le, gt, ge, bitwise_and, bitwise_or, bitwise_xor, bitwise_not, neg, abs, exp, log, sqrt, sigmoid, tanh, relu, isfinite
from ._factories import tensor, empty, zeros, ones, rand, randn, manual_seed, full, arange, empty_like, zeros_like, ones_like, from_numpy
from ._grad_mode import no_grad, enable_grad, is_grad_enabled
from ._interop.dlpack import from_dlpack
from ._io.lazy import Checkpoint, TensorSlice, UnverifiedReadWarning, open
from ._io.load import load
from ._io.placement import register_package
from ._io.save import save
from ._limits import limits
from ._opaque import Opaque
from ._records import NestedTensor, QuantizedTensor, SparseTensor
from ._reductions import sum, mean, max, min, amax, amin, argmax, argmin, any, all, softmax, log_softmax, equal, allclose
from ._storage import UntypedStorage
from ._streams import Event, Stream
from ._tensor import Tensor
from ._types import Size, device, dtype

if _typing.TYPE_CHECKING:
    from . import nn, optim

__all__ = ['Checkpoint', 'CheckpointError', 'DeviceMismatchError', 'DeviceUnavailableError', 'Error', 'Event', 'NestedTensor', 'Opaque', 'OutOfMemoryError', 'QuantizedTensor', 'Size', 'SparseTensor', 'Stream', 'Tensor', 'TensorSlice', 'UntypedStorage', 'UnverifiedReadWarning', '__version__', 'abs', 'add', 'all', 'allclose', 'amax', 'amin', 'any', 'arange', 'argmax', 'argmin', 'bfloat16', 'bits16', 'bits1x8', 'bits2x4', 'bits4x2', 'bits8', 'bitwise_and', 'bitwise_not', 'bitwise_or', 'bitwise_xor', 'bool', 'cat', 'cdouble', 'cfloat', 'chalf', 'clamp', 'complex128', 'complex32', 'complex64', 'cpu', 'cuda', 'device', 'div', 'double', 'dtype', 'empty', 'empty_like', 'enable_grad', 'eq', 'equal', 'exp', 'float', 'float16', 'float32', 'float4_e2m1fn_x2', 'float64', 'float8_e4m3fn', 'float8_e4m3fnuz', 'float8_e5m2', 'float8_e5m2fnuz', 'float8_e8m0fnu', 'floor_divide', 'from_dlpack', 'from_numpy', 'full', 'ge', 'gt', 'half', 'index_select', 'int', 'int16', 'int32', 'int64', 'int8', 'is_grad_enabled', 'isfinite', 'le', 'limits', 'load', 'log', 'log_softmax', 'long', 'lt', 'manual_seed', 'matmul', 'max', 'maximum', 'mean', 'min', 'minimum', 'mps', 'mul', 'ne', 'neg', 'nn', 'no_grad', 'ones', 'ones_like', 'open', 'optim', 'pow', 'qint32', 'qint8', 'quint2x4', 'quint4x2', 'quint8', 'rand', 'randn', 'register_package', 'relu', 'remainder', 'save', 'short', 'sigmoid', 'softmax', 'sqrt', 'stack', 'sub', 'sum', 'tanh', 'tensor', 'uint16', 'uint32', 'uint64', 'uint8', 'where', 'zeros', 'zeros_like']

_libraries.announce_library_folders()


def __getattr__(name: str) -> _typing.Any:
    """Imports `nn` and `optim` on first use, and finds layouts, qschemes and rare dtypes."""
    if name in ("nn", "optim"):
        return _importlib.import_module(f".{name}", __name__)
    if name in _types.CONSTANTS:
        return _types.CONSTANTS[name]
    raise AttributeError(f"module 'tensorsmith' has no attribute {name!r}")
