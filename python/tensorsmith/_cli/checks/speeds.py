"""Rough speeds, each the best of three."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tensorsmith as ts

from . import Check, Skipped, expect

_ELEMENTS = 1 << 22
_SMALL_TENSORS = 2000


def _family(device: str) -> Any:
    family = getattr(ts, ts.device(device).type)
    if family.is_simulated():
        raise Skipped("a simulator's speed means nothing")
    return family


def _seconds(family: Any, device: str, work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        family.synchronize(device)
        started = time.perf_counter()
        result = work()
        family.synchronize(device)
        times.append(time.perf_counter() - started)
        del result
    return min(times)


def _loads(device: str) -> str:
    family = _family(device)

    def seconds_to_load(count: int, size: int) -> float:
        def load_into_new_memory() -> Any:
            family.empty_cache(device)
            return ts.load(path, device)

        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.pt")
            ts.save([ts.full((size,), float(i)) for i in range(count)], path, durable=False)
            last = [tensor[-1].item() for tensor in load_into_new_memory()]
            expect(last == list(range(count)), "what was loaded is not what was saved")
            return _seconds(family, device, load_into_new_memory)

    large = 16 * 4 * _ELEMENTS
    return (
        f"{large / seconds_to_load(16, _ELEMENTS) / 1e9:.1f} GB/s from a cached file of "
        f"{large >> 20} MiB, {seconds_to_load(_SMALL_TENSORS, 16) / _SMALL_TENSORS * 1e6:.0f} "
        "microseconds a tiny tensor"
    )


def _kernels(device: str) -> str:
    family = _family(device)
    x, out = (ts.ones(8192, 4096, device=device) for _ in range(2))
    halves, turned = out.bfloat16(), out.view(4096, 8192)
    # With the bytes that each moves for one element.
    steps: dict[str, tuple[Callable[[], object], int]] = {
        "cast": (lambda: halves.copy_(x), 6),
        "transpose": (lambda: turned.copy_(x.T), 8),
        "exp": (lambda: ts.exp(x, out=out), 8),
        "sum": (x.sum, 4),
    }
    rates = (
        f"{name} {x.numel() * size / _seconds(family, device, step) / 1e9:.0f}"
        for name, (step, size) in steps.items()
    )
    return f"{', '.join(rates)} GB/s"


CHECKS: dict[str, Check] = {"load speed": _loads, "kernel speed": _kernels}
