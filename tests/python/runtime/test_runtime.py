"""The allocator, streams, threads and processes."""

import concurrent.futures
import gc
import random
import threading

import pytest
import tensorsmith as ts
from support import run_python

MIB = 1 << 20


def test_small_blocks_are_reused_and_on_cuda_share_buffers(gpu):
    family = getattr(ts, gpu)
    before = family.memory_stats()
    for _ in range(3):
        tensors = [ts.full((100,), i, device=gpu) for i in range(1000)]
        assert tensors[-1][0].item() == 999
        del tensors
    after = family.memory_stats()
    assert after["buffers"] - before["buffers"] <= (2 if gpu == "cuda" else 1000)
    assert after["allocated_bytes"] == before["allocated_bytes"]
    family.empty_cache()
    assert family.memory_stats()["reserved_bytes"] == before["reserved_bytes"]


def test_the_peak_and_its_reset(device):
    family = getattr(ts, device)
    gc.collect()
    family.reset_peak_memory_stats()
    ts.empty(8 * MIB, dtype=ts.uint8, device=device)
    assert family.max_memory_allocated() - family.memory_allocated() == 8 * MIB
    family.reset_peak_memory_stats()
    assert family.max_memory_allocated() == family.memory_allocated()


def test_the_cache_is_given_up_before_memory_runs_out(gpu):
    family = getattr(ts, gpu)
    family.set_memory_limit(family.memory_stats()["reserved_bytes"] + 64 * MIB)
    for size in (40, 50, 30):
        assert ts.ones(size * MIB, dtype=ts.uint8, device=gpu)[-1].item() == 1
    kept = ts.ones(40 * MIB, dtype=ts.uint8, device=gpu)
    with pytest.raises(ts.OutOfMemoryError, match=r"allocate 41.00 MiB.*MiB in use.*limit .*MiB"):
        ts.empty(41 * MIB, dtype=ts.uint8, device=gpu)
    assert (kept[:2] + ts.ones(2, device=gpu)).tolist() == [2, 2]


def test_ever_new_sizes_do_not_grow_the_cache(gpu):
    code = """
        import sys, tensorsmith as ts
        for size in range(2, 100):
            ts.empty(size << 20, dtype=ts.uint8, device=sys.argv[1])
        print(getattr(ts, sys.argv[1]).memory_stats()["peak_reserved_bytes"] >> 20)
    """
    assert int(run_python(code, gpu)) < 450  # of 4,949 MiB in all


def test_a_reused_block_is_not_overwritten_by_its_old_work(gpu):
    for _ in range(20):
        ts.empty(100_000, device=gpu).fill_(7)
        assert ts.ones(100_000).to(gpu).cpu().sum().item() == 100_000


def test_uploads_outlive_their_sources(gpu):
    targets = [ts.zeros(100_000, device=gpu) for _ in range(3)]
    for value, target in enumerate(targets):
        source = ts.full((100_000,), float(value))
        target.copy_(source, non_blocking=True)
        source.fill_(-1)
    assert [set(target.to("cpu", non_blocking=True).tolist()) for target in targets] == [
        {0},
        {1},
        {2},
    ]


def test_the_current_stream_belongs_to_a_thread_and_a_block(device):
    family = getattr(ts, device)
    seen = []
    with ts.Stream(device) as outer:
        with family.stream(family.Stream()) as inner:
            assert family.current_stream() == inner != outer
        thread = threading.Thread(target=lambda: seen.append(family.current_stream()))
        thread.start()
        thread.join()
        assert family.current_stream() == outer
    assert seen == [family.current_stream()] == [family.default_stream()]


def test_work_on_a_tensor_is_ordered_across_streams(gpu):
    tensor = ts.zeros(300_000, device=gpu)
    copies = []
    for _ in range(6):
        with ts.Stream(gpu):
            tensor += 1
        with ts.Stream(gpu):
            copies.append(tensor.clone())
    assert [(copy.min().item(), copy.max().item()) for copy in copies] == [
        (n, n) for n in range(1, 7)
    ]


def test_events_order_and_time_work(device):
    first, second = ts.Stream(device), ts.Stream(device)
    start, end = ts.Event(enable_timing=True), getattr(ts, device).Event(enable_timing=True)
    assert start.query()
    start.record(first)
    with first:
        ts.ones(4_000_000, device=device)
        end.record()
    second.wait_event(end)
    second.synchronize()
    assert first.query()
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        first.record_event().elapsed_time(end)


def test_eight_threads_of_mixed_work_give_right_values_with_flat_memory(gpu, path):
    family = getattr(ts, gpu)
    ts.save({"w": ts.arange(3000)}, path)
    shared = ts.arange(64, device=gpu)

    def work(seed, rounds):
        generator = random.Random(seed)
        streams = [ts.Stream(gpu) for _ in range(3)]
        for value in range(rounds):  # Each round is at least five operations.
            with generator.choice(streams):
                filled = ts.empty(generator.randrange(64, 5000), dtype=ts.int64, device=gpu).fill_(
                    value
                )
            with generator.choice(streams):
                filled[1:33].copy_(shared[::2])
                copied = filled.clone()
            if value % 25 == 0:
                assert ts.load(path, gpu)["w"][-1].item() == 2999
            if value % 5 == 0:
                assert copied[:34].tolist() == [value, *range(0, 64, 2), value]

    def reserved_after(rounds):
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8), [rounds] * 8))
        family.synchronize()
        return family.memory_stats()["reserved_bytes"]

    allocated = family.memory_allocated()
    warm = reserved_after(300)
    assert reserved_after(2500) <= warm + 8 * MIB
    assert family.memory_allocated() == allocated


def test_a_forked_child_is_told_to_spawn_and_still_loads_onto_the_cpu(gpu, path):
    output = run_python(
        """
        import os, sys, tensorsmith as ts
        path, gpu = sys.argv[1:]
        ts.save(ts.ones(3_000_000), path)
        inherited = ts.ones(3_000_000).to(gpu).mul_(2)
        if os.fork() == 0:
            for touch in (inherited.tolist, lambda: ts.ones(1, device=gpu)):
                try:
                    touch()
                except ts.DeviceUnavailableError as error:
                    print('"spawn"' in str(error))
            del inherited
            print(ts.load(path, "auto").sum().item(), flush=True)
            sys.exit()
        assert os.wait()[1] == 0
        print(inherited[-1].item())
        """,
        path,
        gpu,
    )
    assert output.split() == ["True", "True", "3000000.0", "2.0"]


def test_the_interpreter_exits_with_work_in_flight(device, path):
    code = """
        import sys, threading, time, tensorsmith as ts
        path, device = sys.argv[1:]
        ts.save(ts.ones(1_000_000), path)
        def spin():
            while True:
                (ts.load(path, device, progress=lambda *_: None) + 1)[0].item()
        for _ in range(3):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.2)
        pending = ts.ones(1_000_000, device=device).exp_()
        print("leaving")
    """
    assert {run_python(code, path, device) for _ in range(3)} == {"leaving\n"}


def test_each_limit_that_fails_a_load_leaks_nothing(gpu, path):
    family = getattr(ts, gpu)
    ts.save([ts.full((size * MIB // 4,), float(size)) for size in (2, 3, 4, 5)], path)
    before = family.memory_stats()
    for room in (0, 2, 5, 9):
        family.set_memory_limit(before["reserved_bytes"] + room * MIB)
        with pytest.raises(ts.OutOfMemoryError):
            ts.load(path, gpu)
        assert family.memory_allocated() == before["allocated_bytes"]
    family.set_memory_limit(None)
    assert [tensor[-1].item() for tensor in ts.load(path, gpu)] == [2, 3, 4, 5]
