from __future__ import annotations

import os
import threading

_lock = threading.Lock()
# A DataLoader may fork while another thread counts.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_counts = dict.fromkeys(
    ["loads", "saves", "bytes_read", "bytes_mapped", "bytes_written", "handed_over"], 0
)


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


def count_save(size: int) -> None:
    with _lock:
        _counts["saves"] += 1
        _counts["bytes_written"] += size


def counters() -> dict[str, int]:
    """What this module has done since the process began.

    loads, saves: the files that it opened or wrote itself.
    bytes_read, bytes_mapped, bytes_written: the tensor data of those.
    handed_over: the calls in which PyTorch or safetensors moved the data instead.
    """
    with _lock:
        return dict(_counts)
