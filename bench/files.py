"""Loading and saving. Each trial is a fresh process, with its device already open."""

import concurrent.futures
import gc
import importlib
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tensorsmith as ts
import torch
from loaders import LOADERS, PEERS, is_installed
from timing import US, Result, fastest, race

Shapes = dict[str, tuple[int, ...]]
NAMES = {
    "zip": "model.pt",
    "legacy": "legacy.pt",
    "safetensors": "model.safetensors",
    "sharded": "sharded",
}


def transformer(layers: int, width: int, vocabulary: int) -> Shapes:
    """A GPT-2's tensors: a few large matrices among many small vectors."""
    shapes: Shapes = {"tokens": (vocabulary, width), "positions": (2048, width)}
    for layer in range(layers):
        for part, (rows, columns) in {
            "qkv": (3, 1),
            "out": (1, 1),
            "up": (4, 1),
            "down": (1, 4),
        }.items():
            shapes[f"{layer}.{part}.weight"] = rows * width, columns * width
            shapes[f"{layer}.{part}.bias"] = (rows * width,)
        shapes |= {f"{layer}.norm{i}": (width,) for i in range(4)}
    return shapes


LARGE = transformer(24, 2048, 120_500)
MEDIUM = transformer(16, 1024, 45_400)
TINY: Shapes = {f"tensor.{i}": (4, 4) for i in range(20_000)}


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")
    context.set_forkserver_preload(["safetensors.torch", "tensorsmith"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def wait_for(device: str) -> None:
    getattr(torch, device).synchronize()
    getattr(ts, device).synchronize()


def prepare(device: str, payload: int) -> None:
    gc.collect()  # Importing PyTorch leaves a full collection due, which is no contender's work.
    if device == "cpu":
        script = Path(__file__).with_name("touch_memory.py")
        subprocess.run([sys.executable, script, str(payload * 3 // 2)], check=True)
    wait_for(device)


def make_state(shapes: Shapes, device: str) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {name: torch.rand(shape, device=device) for name, shape in shapes.items()}


def fingerprint(tensors: dict[str, Any]) -> int:
    """Depends on every value, and on which row of which tensor holds it."""
    total = 0
    for number, name in enumerate(sorted(filter(None, tensors))):
        tensor = tensors[name]
        shared = (
            torch.from_numpy(np.array(tensor))
            if type(tensor).__module__ == "mlx.core"
            else torch.from_dlpack(tensor)
        )
        rows = shared.view(torch.int32).view(len(shared), -1).sum(1)
        total += (number + 1) * int(
            (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()
        )
    return total


def write_files(folder: Path, shapes: Shapes, kinds: set[str], device: str) -> int:
    state = make_state(shapes, device)
    expected = fingerprint(state)
    state = {name: tensor.cpu() for name, tensor in state.items()}
    torch.save(state, folder / NAMES["zip"])
    if "legacy" in kinds:
        torch.save(state, folder / NAMES["legacy"], _use_new_zipfile_serialization=False)
    if "safetensors" in kinds:
        safetensors.torch.save_file(state, folder / NAMES["safetensors"])
    if "sharded" in kinds:
        (folder / "sharded").mkdir(exist_ok=True)
        ts.save(
            state, folder / "sharded" / "model.safetensors", max_shard_size=10**9, durable=False
        )
    return expected


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def time_load(name: str, folder: Path, device: str, cold: bool) -> tuple[float, int, int | None]:
    kind, module, load = LOADERS[name]
    path = str(folder / NAMES[kind])
    importlib.import_module(module or "torch")
    torch.empty(1, device=device), ts.empty(1, device=device)
    if cold:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    prepare(device, os.path.getsize(folder / NAMES["zip"]))
    before, started = peak_bytes(), time.perf_counter()
    tensors = load(path, device)
    wait_for(device)
    return time.perf_counter() - started, peak_bytes() - before, tensors and fingerprint(tensors)


def time_save(name: str, folder: Path, shapes: Shapes, device: str) -> tuple[float, int]:
    state, path = make_state(shapes, device), folder / "saved"
    save = {
        US: lambda: ts.save(state, path, durable=False),
        "tensorsmith, durable": lambda: ts.save(state, path),
        "torch.save": lambda: torch.save(state, path),
        "safetensors": lambda: safetensors.torch.save_file(state, path),
    }[name]
    ts.empty(1, device=device)
    prepare(device, sum(tensor.nbytes for tensor in state.values()))
    started = time.perf_counter()
    save()
    seconds = time.perf_counter() - started
    found = fingerprint(ts.load(path, device))
    path.unlink()
    return seconds, found


def time_pinned_copy(payload: int) -> float:
    pinned = torch.ones(1 << 30, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(pinned, device="cuda")
    seconds = race({"": lambda: target.copy_(pinned, non_blocking=True)}, torch.cuda.synchronize)
    return seconds[""] * payload / pinned.nbytes


class Workload:
    def __init__(
        self, folder: Path, shapes: Shapes, device: str, repeats: int, kinds: set[str]
    ) -> None:
        self.folder, self.shapes, self.device, self.repeats = folder, shapes, device, repeats
        self.payload = sum(4 * int(np.prod(shape)) for shape in shapes.values())
        self.size = f"{self.payload / 1e9:.1f} GB"
        self.expected = in_fresh_process(write_files, folder, shapes, kinds, device)
        self.peak_mib = 0.0

    def _check(self, name: str, found: int | None) -> None:
        if found not in (None, self.expected):
            sys.exit(f"{name} gave wrong values")

    def loads(self, names: list[str], cold: bool = False) -> dict[str, float]:
        times: dict[str, list[float]] = {name: [] for name in names if is_installed(name)}
        for _ in range(self.repeats):
            for name in list(times):
                try:
                    seconds, peak, found = in_fresh_process(
                        time_load, name, self.folder, self.device, cold
                    )
                except (OSError, RuntimeError, TypeError) as failure:
                    if name.startswith(US):
                        raise
                    print(f"left out, as it does not run here: {name}: {failure}")
                    del times[name]
                    continue
                self._check(name, found)
                times[name].append(seconds)
                self.peak_mib = max(self.peak_mib, peak / 2**20 if name == US else 0)
        return {name: statistics.median(samples) for name, samples in times.items()}

    def saves(self, target: float | None) -> Result:
        times: dict[str, list[float]] = {
            name: [] for name in (US, "torch.save", "safetensors", "tensorsmith, durable")
        }
        for _ in range(self.repeats):
            for name, samples in times.items():
                seconds, found = in_fresh_process(
                    time_save, name, self.folder, self.shapes, self.device
                )
                self._check(name, found)
                samples.append(seconds)
        seconds = {name: statistics.median(samples) for name, samples in times.items()}
        targets = [(US, "torch.save", target), ("tensorsmith, durable", "torch.save", None)]
        return Result(f"Save {self.size} to a new file", seconds, targets, self.payload)


def on_gpu(folder: Path, device: str, repeats: int, parts: set[str]) -> Iterator[Result]:
    formats = [f"{US}, {kind}" for kind in ("safetensors", "legacy", "sharded", "as torch tensors")]
    work = Workload(
        folder, LARGE, device, repeats, set(NAMES) if "load" in parts else {"safetensors"}
    )
    peers = ["torch.load", *PEERS[device]]
    if "load" in parts:
        seconds = work.loads([US, *formats, *peers])
        targets = [
            (US, "torch.load", 18),
            (US, fastest(seconds, peers), 1.3),
            *((name, US, 0.9) for name in formats),
        ]
        if device == "cuda":
            seconds["pinned copy"] = in_fresh_process(time_pinned_copy, work.payload)
            targets.insert(2, (US, "pinned copy", 0.65))
        note = f"Our load raised peak host memory by {work.peak_mib:.0f} MiB."
        yield Result(f"Load {work.size}, file cached", seconds, targets, work.payload, note)
    if "cold" in parts and hasattr(os, "posix_fadvise"):
        disk = ["disk, buffered", "disk, direct"]
        seconds = work.loads([US, *peers, *disk], cold=True)
        targets = [(US, fastest(seconds, peers), 1), (US, fastest(seconds, disk), 0.9)]
        yield Result(f"Load {work.size}, cache dropped", seconds, targets, work.payload)
    if "save" in parts:
        yield work.saves(2)


def on_cpu(folder: Path, device: str, repeats: int, parts: set[str]) -> Iterator[Result]:
    work = Workload(folder, MEDIUM, device, repeats, {"safetensors"})
    if "load" in parts:
        seconds = work.loads([US, "torch.load", *PEERS[device], "bare threaded read"])
        note = f"Our load peaked {work.peak_mib - work.payload / 2**20:.0f} MiB above the payload."
        targets = [(US, "torch.load", 3), (US, "bare threaded read", 0.8)]
        yield Result(f"Load {work.size} into owned memory", seconds, targets, work.payload, note)
        mapping = ["tensorsmith, mmap", "torch.load, mmap, touched"]
        yield Result(
            f"Map {work.size} unverified, and touch every page",
            work.loads(mapping),
            [(*mapping, 0.9)],
            work.payload,
        )
    if "save" in parts:
        yield work.saves(1.5)


def small_files(folder: Path, device: str, repeats: int) -> Iterator[Result]:
    seconds = Workload(folder, TINY, device, repeats, set()).loads([US, "torch.load"])
    yield Result("Load 20,000 tiny tensors", seconds, [(US, "torch.load", 8)])
    if device == "cpu":
        torch.save(make_state(transformer(1, 64, 100), device), path := folder / "small.pt")
        commands = {
            name: [sys.executable, "-c", f"import {name}; {name}.load({str(path)!r})"]
            for name in (US, "torch")
        }
        seconds = race(
            {
                name: lambda c=command: subprocess.run(c, check=True)
                for name, command in commands.items()
            },
            lambda: None,
        )
        yield Result("Start Python, import, and load a small file", seconds, [(US, "torch", 8)])
