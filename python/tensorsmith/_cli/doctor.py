"""List the devices, and check loading, saving and every kind of kernel on each against the cpu."""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
import time
from collections.abc import Callable

from .. import _core
from .._factories import arange, manual_seed, randn, tensor
from .._io.load import load
from .._io.save import save
from .._streams import Stream
from .._tensor import Tensor
from .._types import DTYPES

_Results = list[Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _save_and_load(x: Tensor) -> _Results:
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, name) for name in ("x.pt", "x.safetensors")]
        for path in paths:
            save({"x": x, "view": x.T[1:]}, path, durable=False)
        results = [value for path in paths for value in load(path, x.device).values()]
    if not all(got.equal(wanted) for got, wanted in zip(results, [x, x.T[1:]] * 2, strict=True)):
        raise _core.Error("what was loaded is not what was saved")
    return results


def _fill(x: Tensor) -> _Results:
    small = (x * 10).to(DTYPES["int8"])
    for target in (x, small):
        target[1].zero_()
        target[2, 1:-2].fill_(3)
        target[:, 5].fill_(-1)
    return [x, small]


def _copy(x: Tensor) -> _Results:
    x[:8, 1:] = x[8:16, :-1]
    return [x.clone(), x.T.contiguous(), x[::3, ::2].contiguous(), x.half().T.contiguous()]


def _cast(x: Tensor) -> _Results:
    names = ("float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "bool")
    return [(x * 9).to(DTYPES[name]) for name in names]


def _elementwise(x: Tensor) -> _Results:
    special = tensor([0.0, 100.0, -100.0, float("inf"), float("nan")], device=x.device)
    whole = (x * 100).long()
    functions = [
        (v.exp(), v.abs().log(), v.abs().sqrt(), v.tanh(), v.sigmoid(), v.isfinite())
        for v in (x, special)
    ]
    return [
        *functions[0],
        *functions[1],
        x / 3 + x.abs() ** 1.5,
        x.clamp(-1, 1),
        whole // 7,
        whole % 7,
        x.bfloat16() * 2,
    ]


def _reductions(x: Tensor) -> _Results:
    x[3, 3] = float("nan")
    return [x.sum(0), x.mean(1), x.amax(1), x.amin(0), x.argmax(1), (x > 0).sum(), x.softmax(1)]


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
    picked = x.requires_grad_().index_select(0, arange(20, device=x.device) % 7)
    picked.backward(picked.detach())
    return [picked, *_gradients([x])]


def _gradients(leaves: list[Tensor]) -> _Results:
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _lstm(x: Tensor) -> _Results:
    from ..nn import LSTM

    model = LSTM(5, 7, num_layers=2, bidirectional=True, device=x.device)
    inputs = [
        randn(*shape, device=x.device, requires_grad=True)
        for shape in ((6, 3, 5), (4, 3, 7), (4, 3, 7))
    ]
    output, (h_n, c_n) = model(inputs[0], inputs[1:])
    ((output * output).sum() + h_n.sum() + (c_n * c_n).sum()).backward()
    return [output, h_n, c_n, *_gradients([*inputs, *model.parameters()])]


def _long_lstm(x: Tensor) -> _Results:
    """So many rows that Metal takes our own cell kernel instead of MPSGraph."""
    from ..nn import LSTM

    source = randn(2, 16384, 1, device=x.device, requires_grad=True)
    output, _ = LSTM(1, 2, device=x.device)(source)
    output.sum().backward()
    return [output, *_gradients([source])]


def _streams(x: Tensor) -> _Results:
    for _ in range(3):
        with Stream(x.device):
            x = x + 1
    return [x]


_CHECKS: dict[str, Callable[[Tensor], _Results]] = {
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


def _outcome(check: Callable[[Tensor], _Results], device: str) -> str:
    def results_on(place: str) -> _Results:
        manual_seed(0)
        return [result.detach().cpu().double() for result in check(randn(37, 45).to(place))]

    try:
        for number, (got, wanted) in enumerate(
            zip(results_on(device), results_on("cpu"), strict=True)
        ):
            if got.shape != wanted.shape or not got.allclose(wanted, 1e-4, 1e-4, equal_nan=True):
                return f"FAILED: result {number} differs from the cpu's"
    except (_core.Error, OSError, TypeError, ValueError) as failure:
        return f"FAILED: {failure}"
    return "ok"


def run(arguments: argparse.Namespace) -> int:
    print(
        f"tensorsmith {_core.__version__}, Python {platform.python_version()}, "
        f"{platform.platform()}"
    )
    failures = 0
    for kind in ("cpu", "mps", "cuda"):
        if (why := _core.why_unavailable(kind)) is not None:
            print(f"{kind}: not available: {why}")
        for index in range(_core.device_count(kind)):
            device = str(_core.resolve_device(f"{kind}:{index}"))
            print(f"{device}: {_core.device_name(device)}", flush=True)
            for name, check in _CHECKS.items():
                started = time.perf_counter()
                outcome = _outcome(check, device)
                failures += outcome != "ok"
                timing = (
                    "" if _core.is_simulated(kind) else f" ({time.perf_counter() - started:.2f} s)"
                )
                print(f"  {name:<17} {outcome}{timing}", flush=True)
    print(
        f"{failures} checks failed; please report this output" if failures else "All checks passed"
    )
    return int(failures > 0)
