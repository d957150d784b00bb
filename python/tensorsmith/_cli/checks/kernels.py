"""Every GPU kernel and graph, against the cpu."""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from collections.abc import Callable

import tensorsmith as ts
from tensorsmith import Tensor

from . import Check, expect

_Results = list[Tensor]
_FLOATS = (ts.float32, ts.float16, ts.bfloat16)


def _save_and_load(x: Tensor) -> _Results:
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, name) for name in ("x.pt", "x.safetensors")]
        for path in paths:
            ts.save({"x": x, "view": x.T[1:]}, path, durable=False)
        results = [value for path in paths for value in ts.load(path, x.device).values()]
    expect(
        all(got.equal(wanted) for got, wanted in zip(results, [x, x.T[1:]] * 2, strict=True)),
        "what was loaded is not what was saved",
    )
    return results


def _fill(x: Tensor) -> _Results:
    small = (x * 10).to(ts.int8)
    for target in (x, small):
        target[1].zero_()
        target[2, 1:-2].fill_(3)
        target[:, 5].fill_(-1)
    return [x, small]


def _copy(x: Tensor) -> _Results:
    x[:8, 1:] = x[8:16, :-1]
    wide = ts.cat([x, x, x[:, :6]], 1) * 9
    widths = [wide.to(dtype) for dtype in (ts.int8, ts.float16, ts.float32, ts.int64)]
    views = [view for base in widths for view in (base.T, base[::3, ::2], base[:, :16])]
    return [x.clone(), *(view.contiguous() for view in views)]


def _cast(x: Tensor) -> _Results:
    names = ("float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "bool")
    return [
        *((x * 9).to(getattr(ts, name)) for name in names),
        *(x.to(source).to(target) for source, target in itertools.permutations(_FLOATS, 2)),
    ]


def _elementwise(x: Tensor) -> _Results:
    special = ts.tensor([0.0, 100.0, -100.0, float("inf"), float("nan")], device=x.device)
    whole = (x * 100).long()
    functions = [
        (v.exp(), v.abs().log(), v.abs().sqrt(), v.tanh(), v.sigmoid(), v.isfinite())
        for v in (x, special)
    ]
    # Each of these is rounded once, so even 16-bit results must agree.
    arithmetic = [
        (a + b, a * b, a / 4, ts.maximum(a, b), ts.minimum(a, b), a.clamp(-1, 1), a.abs())
        for a, b in ((x.to(dtype), (1 - x).to(dtype)) for dtype in _FLOATS)
    ]
    return [
        *itertools.chain(*functions, *arithmetic),
        x / 3 + x.abs() ** 1.5,
        whole // 7,
        whole % 7,
    ]


def _reductions(x: Tensor) -> _Results:
    whole = (ts.cat([x] * 24, 1) * 2).long()
    exact = [
        reduce(whole.to(dtype), dim)
        for dtype, reduce, dim in itertools.product(_FLOATS, (ts.sum, ts.amax, ts.amin), (0, 1))
    ]
    x[3, 3] = float("nan")
    return [
        *exact,
        whole.float().sum(),
        *(x.sum(0), x.mean(1), x.amax(1), x.amin(0), x.argmax(1), (x > 0).sum(), x.softmax(1)),
    ]


def _products(x: Tensor) -> _Results:
    whole = (x * 3).long()
    small = whole.clamp(-1, 1)
    return [
        x @ x.T,
        x[1:].T @ x[1:],
        small.half() @ small.half().T,
        small.bfloat16() @ small.bfloat16().T,
        whole @ whole.T,
    ]


def _rows(x: Tensor) -> _Results:
    picked = x.requires_grad_().index_select(0, ts.arange(20, device=x.device) % 7)
    picked.backward(picked.detach())
    return [picked, *_gradients([x])]


def _gradients(leaves: list[Tensor]) -> _Results:
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _lstm(x: Tensor) -> _Results:
    model = ts.nn.LSTM(5, 7, num_layers=2, bidirectional=True, device=x.device)
    inputs = [
        ts.randn(*shape, device=x.device, requires_grad=True)
        for shape in ((6, 3, 5), (4, 3, 7), (4, 3, 7))
    ]
    output, (h_n, c_n) = model(inputs[0], inputs[1:])
    ((output * output).sum() + h_n.sum() + (c_n * c_n).sum()).backward()
    return [output, h_n, c_n, *_gradients([*inputs, *model.parameters()])]


def _long_lstm(x: Tensor) -> _Results:
    """So many rows that Metal takes our own cell kernel instead of MPSGraph."""
    source = ts.randn(2, 16384, 1, device=x.device, requires_grad=True)
    output, _ = ts.nn.LSTM(1, 2, device=x.device)(source)
    output.sum().backward()
    return [output, *_gradients([source])]


def _streams(x: Tensor) -> _Results:
    for _ in range(3):
        with ts.Stream(x.device):
            x = x + 1
    return [x]


_COMPUTATIONS: dict[str, Callable[[Tensor], _Results]] = {
    "save and load": _save_and_load,
    "fill": _fill,
    "copy": _copy,
    "cast": _cast,
    "element-wise": _elementwise,
    "reductions": _reductions,
    "matmul": _products,
    "index_select": _rows,
    "lstm": _lstm,
    "lstm cell kernel": _long_lstm,
    "streams": _streams,
}


def _compare(compute: Callable[[Tensor], _Results], device: str) -> None:
    def results_on(place: str) -> _Results:
        ts.manual_seed(0)
        return [result.detach().cpu() for result in compute(ts.randn(37, 45).to(place))]

    for number, (got, wanted) in enumerate(zip(results_on(device), results_on("cpu"), strict=True)):
        expect(
            got.shape == wanted.shape
            and got.double().allclose(wanted.double(), 1e-4, 1e-4, equal_nan=True),
            f"result {number} differs from the cpu's",
        )


CHECKS: dict[str, Check] = {
    name: functools.partial(_compare, compute) for name, compute in _COMPUTATIONS.items()
}
