"""Mathematical functions and awkward products, against NumPy in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

import tensorsmith as ts

from . import Check, Skipped, expect

_FUNCTIONS: dict[str, Any] = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
# The gap after 1, the least normal number, and the error allowed in such gaps.
_PRECISION = {
    ts.float32: (2.0**-23, 2.0**-126, 6),
    ts.float16: (2.0**-10, 2.0**-14, 1),
    ts.bfloat16: (2.0**-7, 2.0**-126, 1),
}


def _doubles(tensor: ts.Tensor) -> Any:
    return tensor.cpu().double().numpy()


def _functions(device: str) -> str:
    """On every 16-bit number, and as many float32 numbers."""
    codes, worst = ts.arange(1 << 16), {}
    for dtype, (gap, least, allowed) in _PRECISION.items():
        bits = (codes * 65537).to(ts.int32) if dtype is ts.float32 else codes.to(ts.int16)
        x = bits.view(dtype)
        x = ts.where(x.double().abs() < 2.0**-126, 0, x)
        for name, reference in _FUNCTIONS.items():
            got = _doubles(getattr(x.to(device), name)())
            with np.errstate(all="ignore"):
                wanted = _doubles(ts.tensor(reference(_doubles(x))).to(dtype))
                error = np.abs(got - wanted) / (gap * np.maximum(np.abs(wanted), least))
                same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
                flushed = np.abs(got - wanted) < 2.0**-126
            worst[dtype, name] = np.where(same | flushed, 0, error).max()
            expect(
                worst[dtype, name] <= allowed,
                f"{name} in {dtype} is off by {worst[dtype, name]:.1f} epsilon",
            )
    return f"float32 within {max(worst[ts.float32, name] for name in _FUNCTIONS):.1f} epsilon"


def _subnormals(device: str) -> str:
    tiny = ts.full((64,), 2.0**-130, device=device)
    expect(tiny.bfloat16().float().cpu().equal(tiny.cpu()), "a cast lost a subnormal number")
    small = ts.full((64,), 2.0**-20, device=device)
    expect(small.half().float().cpu().equal(small.cpu()), "a cast lost a subnormal float16")
    return f"arithmetic {'keeps' if (tiny * 2)[0].item() else 'flushes'} them"


def _check_products(device: str, *shapes: tuple[int, int, int]) -> None:
    """Sums of small whole numbers are exact in float32."""
    generator = np.random.default_rng(0)
    for rows, terms, columns in shapes:
        a, b = (generator.integers(-2, 3, (n, terms)).astype(np.float32) for n in (rows, columns))
        wanted = ts.tensor(a @ b.T)
        for dtype in _PRECISION:
            left, right = (ts.tensor(factor).to(dtype).to(device) for factor in (a, b))
            expect(
                (left @ right.T).cpu().equal(wanted.to(dtype)),
                f"[{rows}, {terms}] @ [{terms}, {columns}] is wrong in {dtype}",
            )


def _is_real_gpu(device: str) -> bool:
    kind = ts.device(device).type
    return kind != "cpu" and not getattr(ts, kind).is_simulated()


def _wide_products(device: str) -> None:
    short = 1025 if _is_real_gpu(device) else 17
    _check_products(device, (short, 1, 32769), (32769, 4, 3), (short, 3, 32768))


def _long_products(device: str) -> None:
    _check_products(device, (16, 32766, 16), (16, 32767, 17), (2, 70_001, 15))


def _watchdog(device: str) -> None:
    """No library multiplies integers, and one dispatch of this size has been killed."""
    if not _is_real_gpu(device):
        raise Skipped("only a real GPU has one")
    ones = ts.ones(4096, 4096, dtype=ts.int32, device=device)
    expect((ones[:1024] @ ones == 4096).all().item(), "a long kernel left some results out")


CHECKS: dict[str, Check] = {
    "functions": _functions,
    "subnormals": _subnormals,
    "wide products": _wide_products,
    "long products": _long_products,
    "watchdog": _watchdog,
}
