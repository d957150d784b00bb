"""Times the Metal shaders, compiled as CUDA, against our CUDA kernels and PyTorch.

This shows whether their design wastes bandwidth. It is not the speed of any Mac.
Run it with `make test-shaders-on-cuda`, which builds what it needs.
"""

import argparse
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import report
import tensorsmith as ts
import torch
from timing import US, Result, race

SHADERS = f"{US}, Metal's shaders"
SIDE = 16384
FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# A name, the step, and its tensors, each of which is read or written once.
Case = tuple[str, Callable[..., Any], tuple[torch.Tensor, ...]]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def movement(x: torch.Tensor) -> Iterator[Case]:
    yield "Dense fill", lambda t, out: out.fill_(1.5), (x.clone(),)
    for dtype in (torch.float32, torch.uint8):
        step = lambda t, out: (out[:, 1:-1].fill_(3), out)[1]  # noqa: E731
        yield f"Fill of `[:, 1:-1]`, {name_of(dtype)}", step, (x.to(dtype),)
    for source in FLOATS:
        for target in FLOATS:
            if source != target:
                work = f"Cast {name_of(source)} to {name_of(target)}"
                yield work, lambda t, out, x: out.copy_(x), (x.to(target).clone(), x.to(source))
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        inputs = x.to(dtype).clone(), x.to(dtype)
        yield f"Transposed copy, {name_of(dtype)}", lambda t, out, x: out.copy_(x.T), inputs


def elementwise(x: torch.Tensor) -> Iterator[Case]:
    for dtype in FLOATS:
        a, b, out = x.to(dtype), x.flip(0).to(dtype), torch.empty_like(x, dtype=dtype)
        for name in ("add", "div"):
            step = lambda t, a, b, out, name=name: getattr(t, name)(a, b, out=out)  # noqa: E731
            yield f"{name}, {name_of(dtype)}", step, (a, b, out)
        for name in ("exp", "log", "tanh", "sigmoid"):
            step = lambda t, a, out, name=name: getattr(t, name)(a, out=out)  # noqa: E731
            yield f"{name}, {name_of(dtype)}", step, (a, out)


def sums(x: torch.Tensor) -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        inputs = (x.to(dtype),)
        yield f"sum, {name_of(dtype)}", lambda t, x: x.sum(), inputs
        yield f"sum of each row, {name_of(dtype)}", lambda t, x: x.sum(1), inputs
        yield f"sum of each column, {name_of(dtype)}", lambda t, x: x.sum(0), inputs


def measure(switch: Any, case: Case, against: str, target: float) -> Result:
    work, step, inputs = case
    mine = [ts.tensor(tensor, device="cuda") for tensor in inputs]

    def run_ours(with_shaders: bool) -> Any:
        switch.metal_on_cuda_enable(with_shaders)
        return step(ts, *mine)

    dispatches = switch.metal_on_cuda_dispatches()
    torch.testing.assert_close(torch.from_dlpack(run_ours(True)), step(torch, *inputs))
    if switch.metal_on_cuda_dispatches() == dispatches:
        raise AssertionError(f"{work} ran no shader")
    contenders = {
        SHADERS: lambda: run_ours(True),
        US: lambda: run_ours(False),
        "torch": lambda: step(torch, *inputs),
    }
    seconds = race(contenders, torch.cuda.synchronize, rest=0)
    return Result(work, seconds, [(SHADERS, against, target)], sum(x.nbytes for x in inputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libmetal_on_cuda.so, from the same build as the package")
    switch = ctypes.CDLL(parser.parse_args().library)
    print(f"{ts.cuda.get_device_name()}, torch {torch.__version__}")
    x = torch.rand(SIDE, SIDE, device="cuda") + 0.5
    for cases, against, target in (
        (movement, US, 0.85),
        (elementwise, US, 0.85),
        (sums, "torch", 0.7),
    ):
        for case in cases(x):
            result = measure(switch, case, against, target)
            print(*report.rows(result), *report.remarks(result), sep="\n", flush=True)


if __name__ == "__main__":
    main()
