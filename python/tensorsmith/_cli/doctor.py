"""List the devices, and check kernels, loading, saving and exchange with other libraries."""

from __future__ import annotations

import argparse
import platform
import time

import tensorsmith as ts

from .checks import Check, Skipped, Wrong

# What we, the system and the other libraries raise.
_FAILURES = (
    Wrong,
    ts.Error,
    BufferError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _outcome(check: Check, device: str, timed: bool) -> str:
    started = time.perf_counter()
    try:
        remark = check(device)
    except Skipped as reason:
        return f"skipped: {reason}"
    except _FAILURES as failure:
        return f"FAILED: {failure}"
    timing = f" ({time.perf_counter() - started:.2f} s)" if timed else ""
    return f"ok{timing}: {remark}" if remark else f"ok{timing}"


def run(arguments: argparse.Namespace) -> int:
    # These import NumPy, which no other command should wait for.
    from .checks import exchange, kernels, numbers, speeds

    print(
        f"tensorsmith {ts.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    checks = kernels.CHECKS | numbers.CHECKS | exchange.CHECKS | speeds.CHECKS
    failures = 0
    for kind, family in (("cpu", ts.cpu), ("mps", ts.mps), ("cuda", ts.cuda)):
        try:
            family.get_device_name()
        except ts.DeviceUnavailableError as why:
            print(why)
        for index in range(family.device_count()):
            device = str(ts.empty(0, device=f"{kind}:{index}").device)
            print(f"{device}: {family.get_device_name(device)}", flush=True)
            for name, check in checks.items():
                outcome = _outcome(check, device, timed=not family.is_simulated())
                failures += outcome.startswith("FAILED")
                print(f"  {name:<17} {outcome}", flush=True)
    print(
        f"{failures} checks failed; please report this output" if failures else "All checks passed"
    )
    return int(failures > 0)
