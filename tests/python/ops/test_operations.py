"""Arithmetic against PyTorch, over random views, and its errors."""

import functools
import random
import re

import pytest
import tensorsmith as ts
import torch
from support import assert_close, our_dtype, ours, storage_bytes, theirs, without_subnormals_on_mps
from views import scattered

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
UNARY = "neg abs exp log sqrt sigmoid tanh relu isfinite bitwise_not".split()
BINARY = """
    add sub mul div floor_divide remainder pow maximum minimum eq ne lt le gt ge bitwise_and
    bitwise_or bitwise_xor
""".split()
REDUCTIONS = "sum mean amax amin argmax argmin any all softmax log_softmax".split()
F = ts.nn.functional


def random_view(generator, shape, dtype):
    size, view = scattered(generator, shape)
    values = (
        torch.randn(size) * 2
        if dtype.is_floating_point
        else torch.randint(
            1 if dtype is not torch.bool else 0, 5 if dtype is not torch.bool else 2, (size,)
        )
    )
    return view(values.to(dtype))


def random_shape(generator):
    return [generator.choice([0, 1, 1, 2, 3, 3, 8, 8, 41]) for _ in range(generator.randrange(4))]


def compare(name, args, device, generator, **options):
    """Returns whether PyTorch has a result. If so ours matches, also through `out=` on a view."""
    try:
        wanted = getattr(torch, name)(*args, **options)
    except (RuntimeError, TypeError, IndexError, NotImplementedError):
        return False
    given = [ours(arg, device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    coarse = {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(wanted.dtype, 2e-5)
    tolerance = {"rtol": coarse, "atol": coarse} if wanted.is_floating_point() else {}
    got = getattr(ts, name)(*given, **options)
    assert got.dtype is our_dtype(wanted.dtype), args
    assert_close(got, wanted, **tolerance)
    out = random_view(generator, wanted.shape, wanted.dtype)
    held = ours(out, device)
    assert getattr(ts, name)(*given, **options, out=held) is held
    out.copy_(theirs(held))
    assert storage_bytes(held) == storage_bytes(out)
    assert_close(held, wanted, **tolerance)
    return True


@pytest.mark.parametrize("name", [*UNARY, *BINARY, "where", "clamp"])
def test_elementwise_on_random_views_dtypes_and_numbers(name, device):
    generator = random.Random(name)
    compared = 0
    for _ in range(150):
        shape = random_shape(generator)

        def operand(dtypes, may_be_number, shape=shape):
            if may_be_number and generator.random() < 0.25:
                return generator.choice([2, 3, 0.5, 1.75])
            own = [generator.choice([size, size, 1]) for size in shape][
                generator.choice([0, 0, 1, 9]) :
            ]
            return random_view(generator, own, generator.choice(dtypes))

        count = 1 if name in UNARY else 2 if name in BINARY else 3
        dtypes = generator.choice([FLOATS + INTEGERS, [generator.choice(FLOATS)], INTEGERS])
        args = [
            operand([torch.bool] if name == "where" else dtypes, False),
            *(operand(dtypes, True) for _ in range(count - 1)),
        ]
        # PyTorch rounds each step of these to 16 bits, or skips rounding a scalar tensor.
        is_stepwise = name in ("floor_divide", "remainder")
        # PyTorch promotes a number as a tensor when the other bound is one.
        if name == "clamp" and torch.is_tensor(args[1]) != torch.is_tensor(args[2]):
            continue
        if is_stepwise and any(getattr(arg, "dtype", None) in FLOATS[1:] for arg in args):
            continue
        compared += compare(name, args, device, generator)
    assert compared > 30


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_on_random_views(name, device):
    generator = random.Random(name)
    compared = 0
    for _ in range(150):
        shape = random_shape(generator)
        dims = generator.sample(range(-len(shape), 0), generator.randrange(len(shape) + 1))
        options = (
            {"dim": (dims or [0])[0] if name.endswith(("gmax", "gmin", "softmax")) else dims}
            if dims or "softmax" in name
            else {}
        )
        if "dim" in options and "softmax" not in name:
            options["keepdim"] = generator.random() < 0.5
        compared += compare(
            name,
            [
                random_view(
                    generator,
                    shape,
                    generator.choice(FLOATS if "softmax" in name else FLOATS * 2 + INTEGERS),
                )
            ],
            device,
            generator,
            **options,
        )
    assert compared > 50


def test_matmul_and_index_select_on_random_views(device):
    generator = random.Random(0)
    for _ in range(200):
        m, k, n = (generator.choice([0, 1, 2, 5, 17]) for _ in range(3))
        dtype = generator.choice([*FLOATS, torch.float32, torch.int64])
        shapes = (
            generator.choice([[k], [m, k], [3, m, k], [2, 1, m, k]]),
            generator.choice([[k], [k, n], [3, k, n], [1, k, n]]),
        )
        a, b = (random_view(generator, shape, dtype) for shape in shapes)
        assert compare("matmul", [a, b], device, generator)
        if k:
            index = torch.randint(k, (2 * n,))[::2]
            assert compare("index_select", [a, -1, index], device, generator)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "sqrt"])
def test_float32_functions_are_accurate_everywhere(name, device):
    special = torch.tensor(
        [0.0, -0.0, float("inf"), -float("inf"), float("nan"), 88.7, -103.9, 1e-45]
    )
    x = torch.cat(
        [
            torch.arange(0, 2**32, 40_009).int().view(torch.float32),
            torch.linspace(-12, 12, 50_000),
            special,
        ]
    )
    x = without_subnormals_on_mps(x, device)
    wanted = getattr(torch, name)(x.double()).float()
    # Metal promises no better, and may flush a result.
    rtol, atol = (7e-7, 2**-126) if device == "mps" else (4e-7, 1e-38)
    assert_close(getattr(ts, name)(ours(x, device)), wanted, rtol=rtol, atol=atol)


def test_long_sums_keep_their_accuracy_and_extremes_their_nans(device):
    x = torch.rand(3_000_001)
    assert_close(ours(x, device).sum(), x.double().sum().float(), rtol=1e-6, atol=0)
    x[[77, 2_000_000]] = float("nan")
    held = ours(x, device)
    assert (held.argmax().item(), held.min(0).indices.item(), held.max().isfinite().item()) == (
        77,
        77,
        False,
    )


def test_operators_and_in_place_writes_on_overlapping_views(device):
    def compute(x):
        x[1:] += x[:-1]
        x.t().mul_(x[0, :1])
        x[:, ::2].clamp_(-30, 30).neg_()
        return (
            (2 - x) / 4 + 2 ** x.clamp(0, 3) * (x > 1) - abs(x) // 3 + 7 % (x * x + 1) + ~(x == 0)
        )

    x = torch.arange(2.0, 14).view(4, 3)
    got = compute(ours(x, device))
    x[1:] += x[:-1].clone()
    x.mul_(x[0, 0].item())[:, ::2].clamp_(-30, 30).neg_()
    assert_close(
        got, (2 - x) / 4 + 2 ** x.clamp(0, 3) * (x > 1) - abs(x) // 3 + 7 % (x * x + 1) + ~(x == 0)
    )


def test_products_that_were_silently_wrong_on_metal(device):
    a, b, base = torch.randn(256, 256), torch.randn(256, 256), torch.ones(256, 512)
    held = ours(base, device)
    ts.matmul(ours(a, device), ours(b, device), out=held[:, 128:384])
    base[:, 128:384] = a @ b
    assert_close(held, base, rtol=1e-4, atol=1e-3)
    assert_close(
        ours(a[:1].expand(64, 256), device) @ ours(b, device),
        a[:1].expand(64, 256) @ b,
        rtol=1e-4,
        atol=1e-3,
    )
    deep = torch.randn(2, 16, 32768)
    assert_close(ours(deep, device) @ ours(deep.mT, device), deep @ deep.mT, rtol=1e-4, atol=2e-2)


def test_new_bounds_each_time_leave_memory_flat(gpu):
    x = ts.tensor(0.5, device=gpu)
    x.clamp(0, 1)
    before = getattr(ts, gpu).memory_stats()["reserved_bytes"]
    assert all(
        x.clamp(low / 2000, 2).item() == pytest.approx(max(0.5, low / 2000)) for low in range(1200)
    )
    assert getattr(ts, gpu).memory_stats()["reserved_bytes"] == before


def argument_table():
    """Each operation, and its tensor arguments by name."""
    x, index = ts.ones(2, 2), ts.zeros(2, dtype=ts.int64)
    whole = x.long()
    table = [(getattr(ts, name), {"input": whole, "out": x.clone()}) for name in UNARY]
    table += [
        (
            getattr(ts, name),
            {"input": whole, "exponent" if name == "pow" else "other": whole, "out": x.clone()},
        )
        for name in BINARY
    ]
    table += [
        (functools.partial(getattr(ts, name), dim=0), {"input": x, "out": x.clone()})
        for name in REDUCTIONS
    ]
    table += [(function, {"input": x, "other": x}) for function in (ts.equal, ts.allclose)]
    return [
        *table,
        (ts.where, {"condition": x > 0, "input": x, "other": x, "out": x.clone()}),
        (ts.clamp, {"input": x, "min": x, "max": x, "out": x.clone()}),
        (ts.matmul, {"input": x, "other": x, "out": x.clone()}),
        (
            lambda **named: ts.index_select(dim=0, **named),
            {"input": x, "index": index, "out": x.clone()},
        ),
        (F.linear, {"input": x, "weight": x, "bias": x[0], "out": x.clone()}),
        (F.embedding, {"input": index, "weight": x}),
        (F.mse_loss, {"input": x, "target": x}),
        (F.cross_entropy, {"input": x, "target": index}),
        (lambda **named: ts.cat(list(named.values())), {"tensors[0]": x, "tensors[1]": x}),
        (lambda **named: ts.stack(list(named.values())), {"tensors[0]": x, "tensors[1]": x}),
        (
            lambda **named: ts.max(named["input"], 0, out=list(named.values())[1:]),
            {"input": x, "out[0]": x[0], "out[1]": index},
        ),
        (
            lambda **named: F.lstm((given := list(named.values()))[0], given[1:3], given[3:]),
            dict.fromkeys(
                [
                    "input",
                    "hx[0] (h0)",
                    "hx[1] (c0)",
                    "weight_ih_l0",
                    "weight_hh_l0",
                    "bias_ih_l0",
                    "bias_hh_l0",
                ],
                x,
            ),
        ),
    ]


def test_each_argument_on_the_wrong_device_is_named(gpu):
    for function, arguments in argument_table():
        for misplaced in arguments:
            given = {
                name: tensor if name == misplaced else tensor.to(gpu)
                for name, tensor in arguments.items()
            }
            with pytest.raises(ts.DeviceMismatchError, match=re.escape(f"{misplaced} is on cpu")):
                function(**given)


def test_a_cpu_scalar_tensor_joins_any_device(gpu):
    result = ts.tensor(2.0, dtype=ts.float64) * ts.ones(2, dtype=ts.float16, device=gpu)
    assert (result.device.type, result.dtype, result.tolist()) == (gpu, ts.float16, [2, 2])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + x.T, ValueError, r"add: other has shape \[3, 2\]"),
        (lambda x: x[0].add_(x), ValueError, r"result has shape \[2, 3\]"),
        (lambda x: x.long().div_(2), TypeError, "float32.*int64"),
        (lambda x: x.long() // (x.long() - 1), ValueError, "holds a 0"),
        (lambda x: x.long() ** -1, ValueError, "negative powers"),
        (lambda x: x.sub(x, alpha=x), TypeError, "alpha must be a number"),
        (lambda x: x.add(x, alpha=ts.tensor(2.0)), TypeError, "alpha must be a number"),
        (lambda x: x + "1", TypeError, "not str"),
        (lambda x: x @ torch.ones(2), TypeError, "tensor, not torch.Tensor; convert"),
        (lambda x: x.sum(dtype=torch.float32), TypeError, "dtype, not torch.dtype; pass"),
        (lambda x: x.sum(1.5), TypeError, "dimensions must be integers"),
        (lambda x: x + x.to("meta"), ValueError, "other is a meta tensor"),
        (lambda x: x.to(ts.float8_e5m2).exp(), TypeError, "float8_e5m2"),
        (lambda x: x @ x, ValueError, r"\[2, 3\].*columns"),
        (lambda x: x @ x.T.half(), TypeError, "other has dtype float16"),
        (lambda x: x.long().mean(), TypeError, "floating"),
        (lambda x: x[:0].max(), IndexError, "size 0"),
        (lambda x: x.sum(2), IndexError, "dimension 2"),
        (lambda x: x.index_select(1, x[0].long() * 3), IndexError, "index 3.*size 3"),
        (lambda x: F.embedding(-x.long(), x), IndexError, "index -1"),
        (lambda x: F.linear(x, x.T), ValueError, r"\[out, in\]"),
        (lambda x: ts.nn.LSTM(4, 2, device=x.device)(x), ValueError, "must be 4"),
        (
            lambda x: ts.nn.LSTM(3, 2, device=x.device)(x, (x, x)),
            ValueError,
            r"h0\) has shape \[2, 3\]; expected \[1, 2\]",
        ),
    ],
)
def test_a_mistake_is_put_plainly(mistake, error, message, device):
    with pytest.raises(error, match=message):
        mistake(ts.ones(2, 3, device=device))


def test_float64_arithmetic_works_or_says_why_not(device):
    x = torch.randn(5, 5, dtype=torch.float64)
    held = ours(x, device)
    if device == "mps":
        with pytest.raises(TypeError, match="no float64 arithmetic"):
            held + 1
    else:
        assert_close((held @ held.T).tanh().sum(0), (x @ x.T).tanh().sum(0), rtol=1e-13, atol=1e-13)
