"""Hands tensors to the PyTorch and MLX that are installed."""

from __future__ import annotations

import gc
import importlib
import io
from typing import Any

import tensorsmith as ts

from . import Check, Skipped, expect


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Skipped(f"{name.partition('.')[0]} is not installed") from None


def _saved(state: Any) -> io.BytesIO:
    file = io.BytesIO()
    ts.save(state, file)
    file.seek(0)
    return file


def _load(state: Any, device: str, framework: str) -> tuple[Any, str]:
    """Also says whether the library's arrays are in our memory."""
    family = getattr(ts, ts.device(device).type)
    gc.collect()
    before = family.memory_allocated(device)
    loaded = ts.load(_saved(state), device, framework=framework)
    gc.collect()
    return loaded, "shared" if family.memory_allocated(device) > before else "copied"


def _small_and_tied() -> dict[str, ts.Tensor]:
    state = {f"bias{i}": ts.arange(6.0) + i for i in range(4)}
    return {**state, "count": ts.arange(3), "tied": state["bias1"], "part": state["bias2"][2:]}


def _values(state: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor.tolist() for name, tensor in state.items()}


def _torch(device: str) -> str:
    torch, kind = _library("torch"), ts.device(device).type
    if getattr(ts, kind).is_simulated() or (
        kind != "cpu" and not getattr(torch, kind).is_available()
    ):
        raise Skipped(f"this PyTorch cannot use {device}")
    state = _small_and_tied()
    loaded, how = _load(state, device, "torch")
    doubled = {name: tensor * 2 for name, tensor in loaded.items()}
    expect(
        _values(doubled) == _values({name: tensor * 2 for name, tensor in state.items()}),
        "PyTorch computes other values from what was loaded",
    )
    expect(
        all(loaded[f"bias{i}"].untyped_storage().nbytes() == 24 for i in range(4)),
        "a storage holds more than its own bytes",
    )
    by_torch = io.BytesIO()
    torch.save(loaded, by_torch)
    by_torch.seek(0)
    for saver, file in (("torch.save", by_torch), ("tensorsmith.save", _saved(loaded))):
        expect(_values(ts.load(file, "cpu")) == _values(state), f"{saver} wrote other values")
    if how == "shared":
        ours = ts.arange(6.0, device=device)
        torch.from_dlpack(ours[2:]).add_(10).cpu()
        expect(ours.tolist() == [0, 1, 12, 13, 14, 15], "PyTorch's write did not reach our tensor")
    return f"{torch.__version__}, {how}"


def _mlx(device: str) -> str:
    mx, state = _library("mlx.core"), _small_and_tied()
    loaded, how = _load(state, device, "mlx")
    # With no other reference to an array, MLX may write a result over it.
    converted = {name: loaded.pop(name).astype(mx.int32) + 1 for name in state}
    expect(
        _values(converted) == _values({name: tensor + 1 for name, tensor in state.items()}),
        "MLX computes other values from what was loaded",
    )
    saved = ts.load(_saved(converted), "cpu")
    expect(_values(saved) == _values(converted), "tensorsmith.save wrote other values")
    return f"{mx.__version__}, {how}"


CHECKS: dict[str, Check] = {"PyTorch": _torch, "MLX": _mlx}
