"""Products that MPSGraph gets wrong or that take too long, on each simulated macOS."""

import ctypes
import os

import pytest
import tensorsmith as ts
import torch
from support import ROOT, assert_same, ours, run_python

MIB = 1 << 20
ON_AN_OLDER_SYSTEM = """
    import ctypes, tensorsmith as ts, torch
    from support import assert_close, assert_same, ours
    graphs_encoded = ctypes.CDLL(ts._core.__file__).metal_sim_graphs_encoded

    # Sums of these are exact in float32, so one term lost or repeated shows.
    def numbers(*shape, dtype):
        return torch.randint(-2, 3, shape).to(dtype)

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for m, k, n in ((3, 2, 32769), (70_001, 2, 3), (2, 32769, 3), (16, 32767, 16)):
            x, weight, bias = (numbers(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
            before = graphs_encoded()
            got = ours(x, "mps") @ ours(weight, "mps").T
            print(graphs_encoded() - before)
            wanted = x.float() @ weight.float().T
            assert_same(got, wanted.to(dtype))
            got = ts.nn.functional.linear(*(ours(t, "mps") for t in (x, weight, bias)))
            assert_close(got, (wanted + bias).to(dtype), rtol=torch.finfo(dtype).eps, atol=0)
    a, b = numbers(2, 2, 3, dtype=torch.float32), numbers(2, 3, 40_000, dtype=torch.float32)
    assert_same(ours(a, "mps") @ ours(b, "mps"), a @ b)

    for batch, width in ((32769, 2), (2, 32769)):
        reference, x = torch.nn.LSTM(width, 3), torch.randn(2, batch, width) / width**0.5
        model = ts.nn.LSTM(width, 3, device="mps")
        model.load_state_dict(reference.state_dict())
        got, wanted = model(ours(x, "mps"))[0], reference(x)[0]
        got.mean().backward()
        wanted.mean().backward()
        assert_close(got.detach(), wanted, rtol=1e-4, atol=1e-5)
        assert_close(model.weight_ih_l0.grad, reference.weight_ih_l0.grad, rtol=1e-3, atol=1e-5)
"""
# The pieces of each shape. A long bfloat16 product is summed in float32, under its rules.
CUT, WHOLE = [2, 4, 2, 2], [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("version", "pieces"),
    [("13.0", CUT * 3), ("14.3", CUT * 3), ("14.4", [*WHOLE * 2, 2, 4, 1, 2]), ("15.0", WHOLE * 3)],
)
def test_wide_and_long_products_go_to_mpsgraph_in_pieces(version, pieces, simulator):
    environment = {**os.environ, "METAL_SIM_MACOS": version}
    printed = run_python(ON_AN_OLDER_SYSTEM, env=environment, cwd=ROOT / "tests" / "python")
    assert list(map(int, printed.split())) == pieces


@pytest.mark.parametrize("dtype", [ts.float16, ts.bfloat16], ids=str)
def test_a_16_bit_weight_is_not_copied(dtype, simulator):
    weight = ts.ones(1024, 1024, dtype=dtype, device="mps")
    ts.mps.reset_peak_memory_stats()
    result = ts.nn.functional.linear(weight[5], weight, weight[7] * 8)
    assert set(result.tolist()) == {1032}
    assert ts.mps.max_memory_allocated() - ts.mps.memory_allocated() < MIB // 16


def test_the_copy_that_mpsgraph_needs_of_a_view_counts_against_the_limit(simulator):
    matrix = ts.ones(2049, 1024, device="mps")
    ts.mps.set_memory_limit(ts.mps.memory_stats()["reserved_bytes"] + 4 * MIB)
    try:
        assert set((matrix @ matrix[0]).tolist()) == {1024}
        with pytest.raises(ts.OutOfMemoryError, match="allocate 8.00 MiB"):
            matrix[1:] @ matrix[0]
    finally:
        ts.mps.set_memory_limit(None)


def test_a_long_kernel_is_spread_over_command_buffers_that_are_all_checked(simulator):
    a, b = torch.randint(-9, 9, (2, 520, 520))
    held = ours(a, "mps"), ours(b, "mps")
    ts.mps.synchronize()
    for failing in (0, 1):
        simulator.metal_sim_fail_command_buffer(ctypes.c_long(failing))
        submissions = ts.mps.counters()["submissions"]
        with pytest.raises(ts.Error, match="Simulated GPU fault"):
            (held[0] @ held[1]).cpu()
        assert ts.mps.counters()["submissions"] == submissions + 1
    assert_same(held[0] @ held[1], a @ b)
