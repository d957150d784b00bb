"""Seeded chains of views and writes, with whole storages compared bit for bit against PyTorch."""

import os
import random

import pytest
import torch
from support import assert_same, our_dtype, ours, random_bits, storage_bytes, theirs
from views import random_views, scattered

ROUNDS = int(os.environ.get("TENSORSMITH_TEST_ROUNDS", "60"))
NUMERIC = [
    getattr(torch, name)
    for name in """
    bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz
""".split()
]
PACKED = [torch.complex32, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.bits8, torch.bits16]


def seeded(*seed):
    generator = random.Random(repr(seed))
    torch.manual_seed(generator.getrandbits(32))
    return generator


def random_shape(generator):
    return [
        generator.choice([1, 2, 3, 4, 8, 9, 17]) for _ in range(generator.randrange(4))
    ] + generator.choice([[], [], [70]])


def as_integers(tensor):
    """PyTorch cannot copy every dtype itself."""
    if tensor.dtype is torch.complex128:
        return torch.view_as_real(tensor).view(torch.int64)
    return tensor.view(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))


@pytest.mark.parametrize("dtype", NUMERIC + PACKED, ids=str)
def test_views_fills_and_copies_touch_only_their_elements(dtype, device, other_device):
    generator = seeded(dtype)
    for _ in range(ROUNDS):
        base = random_bits(random_shape(generator), dtype)
        held = ours(base, device)
        wanted, got = random_views(generator, base, held)
        assert got.shape == wanted.shape
        assert not wanted.numel() or got.storage_offset() == wanted.storage_offset()
        assert_same(got.contiguous(), wanted)
        action = generator.choice(["zero", "fill", "copy", "copy"])
        if action == "copy":
            shape = [generator.choice([size, size, size, 1]) for size in wanted.shape]
            size, view = scattered(generator, shape[generator.choice([0, 0, 1]) :])
            source = random_bits([size], dtype)
            held_source = ours(source, other_device)
            got.copy_(view(held_source), non_blocking=generator.random() < 0.5)
            as_integers(wanted).copy_(as_integers(view(source)))
            assert storage_bytes(held_source) == storage_bytes(source)
        elif action == "fill" and dtype in NUMERIC:
            signed = dtype.is_signed and dtype is not torch.bool
            value = generator.choice([0, 1, 2, 100, *([-1, -0.0] if signed else [])])
            got.fill_(value)
            as_integers(wanted).copy_(
                as_integers(torch.tensor(value, dtype=torch.float64).to(dtype))
            )
        else:
            got.zero_()
            as_integers(wanted).zero_()
        assert storage_bytes(held) == storage_bytes(base)


def values_for(source, target, size):
    """Random values whose cast is defined."""
    if source.is_floating_point or source.is_complex:
        if not (target.is_floating_point or target.is_complex or target is torch.bool):
            return ((torch.rand(size) - (0.5 if target.is_signed else 0)) * 120).to(source)
        scale = 2.0 ** torch.randint(-30, 8, (size,))
        values = torch.randn(size, dtype=torch.complex128 if source.is_complex else torch.float64)
        return (
            (values * scale).to(source).view(source)
            if source.itemsize > 1
            else (values * scale).clamp(-200, 200).to(source)
        )
    values = random_bits([size], source)
    # Before 2.13, PyTorch made NaN of what overflows float8_e4m3fn.
    return (as_integers(values) % 100).to(source) if target is torch.float8_e4m3fn else values


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", NUMERIC, ids=str)
def test_casts_between_random_layouts_round_as_torch_does(source, device, other_device):
    generator = seeded(source)
    for target in NUMERIC * max(1, ROUNDS // 30):
        shape = random_shape(generator)
        (in_size, in_view), (out_size, out_view) = (
            scattered(generator, shape),
            scattered(generator, shape),
        )
        given, base = values_for(source, target, in_size), random_bits([out_size], target)
        if (
            target is torch.float8_e4m3fn
            and source.itemsize > 1
            and (source.is_floating_point or source.is_complex)
        ):
            given = torch.where(given.abs() < 400, given, 0)
        held_given, held = ours(given, other_device), ours(base, device)
        out_view(held).copy_(in_view(held_given))
        out_view(base).copy_(in_view(given))
        assert storage_bytes(held) == storage_bytes(base), (source, target)
        assert storage_bytes(held_given) == storage_bytes(given)


@pytest.mark.parametrize(
    "narrow",
    [dtype for dtype in NUMERIC if dtype.is_floating_point and dtype.itemsize < 4],
    ids=str,
)
def test_every_narrow_float_and_every_tie_between_two(narrow, device):
    codes = (
        torch.arange(256**narrow.itemsize)
        .to(getattr(torch, f"int{8 * narrow.itemsize}"))
        .view(narrow)
    )
    exact = codes.float().sort().values
    ties = exact[1:] / 2 + exact[:-1] / 2
    wide = torch.cat(
        [
            exact,
            ties,
            ties.nextafter(exact[1:]),
            ties.nextafter(exact[:-1]),
            random_bits([9999], torch.float32),
        ]
    )
    if narrow is torch.float8_e4m3fn and torch.__version__ < "2.13":
        wide = wide.clamp(-448, 448)
    for given, target in ((codes, torch.float32), (codes, torch.float64), (wide, narrow)):
        got, wanted = theirs(ours(given, device).to(our_dtype(target))), given.to(target)
        assert torch.equal(got.float().isnan(), wanted.float().isnan())
        numbers = ~wanted.float().isnan()
        assert torch.equal(as_integers(got)[numbers], as_integers(wanted)[numbers])


def test_an_overlapping_copy_reads_its_source_first(device):
    generator = seeded("overlap")
    for _ in range(3 * ROUNDS):
        shape = random_shape(generator)
        (first_size, first), (second_size, second) = (
            scattered(generator, shape),
            scattered(generator, shape),
        )
        base = random_bits(
            [max(first_size, second_size)], generator.choice([torch.uint8, torch.int32])
        )
        held = ours(base, device)
        first(held[:first_size]).copy_(second(held[:second_size]))
        first(base[:first_size]).copy_(second(base[:second_size]).clone())
        assert storage_bytes(held) == storage_bytes(base)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.complex128], ids=str
)
def test_large_transposes_and_many_dimensions(dtype, device):
    for shape, order in [
        ((300, 517), (1, 0)),
        ((256, 512), (1, 0)),
        ((3, 70, 9, 130), (0, 3, 2, 1)),
        ((2,) * 11, range(10, -1, -1)),
    ]:
        base = random_bits(shape, dtype)
        assert_same(ours(base, device).permute(*order).contiguous(), base.permute(*order))
