"""The GPU kernels that move packs or work in teams, at the edges of their packs, tiles and runs."""

import itertools

import pytest
import tensorsmith as ts
import torch
from support import (
    assert_close,
    assert_same,
    our_dtype,
    ours,
    random_bits,
    storage_bytes,
    theirs,
    without_subnormals_on_mps,
)

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
EXACT = {
    "add": lambda t, a, b: t.add(a, b, alpha=2),
    "mul": lambda t, a, b: a * b,
    "div": lambda t, a, b: a / b,
    "maximum": lambda t, a, b: t.maximum(a, b),
    "minimum": lambda t, a, b: t.minimum(a, b),
    "clamp": lambda t, a, b: t.clamp(a, -abs(b), abs(b)),
    "abs": lambda t, a, b: abs(a),
    "number": lambda t, a, b: 3 - a * 0.5,
}


def operand_pairs(dtype):
    """Views with whole packs, with elements left over, with no alignment, and broadcast."""
    a, b = torch.randn(2, 37, 80).to(dtype)
    yield from ((a, b), (a.view(-1)[:2500], b.view(-1)[:2500]), (a.view(-1)[:5], b.view(-1)[:5]))
    yield from ((a[:, 8:61], b[:, :53]), (a[:, 1:], b[:, 1:]))
    yield from ((a, b[0]), (a, b[:, 3:4]), (a[:, 1:2], b), (a, b[1, 1]))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_arithmetic_in_packs_is_correctly_rounded(name, dtype, device):
    for a, b in operand_pairs(dtype):
        got = EXACT[name](ts, ours(a, device), ours(b, device))
        if name == "number":
            assert_same(got, EXACT[name](torch, a, b))
        else:
            assert_same(got, EXACT[name](torch, a.float(), b.float()).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sigmoid", "tanh"])
def test_functions_of_every_16_bit_number_are_within_one_step(name, dtype, device):
    numbers = without_subnormals_on_mps(torch.arange(2**16).to(torch.int16).view(dtype), device)
    for x in (numbers, numbers[torch.randperm(len(numbers))]):
        wanted = getattr(torch, name)(x.double()).to(dtype)
        got = getattr(ts, name)(ours(x, device))
        # Arithmetic may lose what is subnormal in float32.
        tiny = 2**-24 if dtype is torch.float16 else 2**-126
        assert_close(got, wanted, rtol=torch.finfo(dtype).eps, atol=tiny)
        assert (theirs(got) != wanted)[wanted.abs() > tiny].float().mean() < 0.002


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_casts_in_packs_give_the_bits_of_the_cpu_even_for_nans(source, target, device):
    base = random_bits((300, 72), source)
    for x in (base, base.view(-1)[:10_003], base[:, 8:69]):
        got = ours(x, device).to(our_dtype(target))
        assert_same(got, ours(x).to(our_dtype(target)))
        numbers = ~x.isnan()
        assert_same(theirs(got)[numbers], x.to(target)[numbers])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_transposes_write_whole_and_ragged_tiles_and_nothing_else(dtype, device):
    for rows, columns in [(64, 64), (8, 9), (65, 31), (33, 97), (130, 160)]:
        source = random_bits((2, columns + 1, rows), dtype)[:, 1:].mT
        target = random_bits((2, rows + 1, columns + 3), dtype)[:, 1:, 2:-1]
        held = ours(target, device).copy_(ours(source, device))
        assert storage_bytes(held) == storage_bytes(target.copy_(source))


# Small whole numbers add up exactly in any order, so one term lost or repeated shows.
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(300, 1), (300, 7), (70, 131), (5, 1030), (3, 16385), (1, 50_001), (2, 70, 24), (1100, 2, 8)],
    ids=str,
)
def test_reductions_take_each_element_once(shape, dtype, device):
    for skipped in (0, 3):
        count = torch.Size(shape).numel()
        x = (torch.randint(-3, 3, (skipped + count,)) + 0.5).to(dtype)[skipped:].view(shape)
        held = ours(x, device)
        assert_same(held.sum(1), x.float().sum(1).to(dtype))
        assert_same(held.sum(0), x.float().sum(0).to(dtype))
        for place in {0, shape[1] // 2, shape[1] - 1}:
            for name, extreme in itertools.product(("amax", "amin"), (9, -9, float("nan"))):
                marked = x.clone()
                marked[::2, place] = extreme
                held.copy_(ours(marked, device))
                assert_close(getattr(held, name)(1), getattr(marked, name)(1), rtol=0, atol=0)
