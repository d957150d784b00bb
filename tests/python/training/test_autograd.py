"""Gradients of views, in-place writes and LSTMs. test_opinfo.py has those of the arithmetic."""

import gc
import itertools
import random

import pytest
import tensorsmith as ts
import torch
from support import assert_close, our_dtype, ours, theirs
from views import random_views


def test_gradients_through_random_views(device):
    generator = random.Random(0)
    for _ in range(200):
        base = torch.randn(
            [generator.randrange(1, 5) for _ in range(generator.randrange(4))], requires_grad=True
        )
        held = ours(base.detach(), device).requires_grad_()
        for view in random_views(generator, base, held):
            (
                view.flatten().expand(2, -1).clone().reshape(-1).exp().sum() + (view * view).sum()
            ).backward()
        assert_close(held.grad, base.grad)


def in_place_and_assignments(library, x):
    y = x * 2
    y += x.exp()
    y.mul_(x).relu_()
    table = library.zeros(3, 4, device=x.device)
    table.fill_(x[0])
    table[1] = y
    table[1:, 0] = 5
    return (table * table).sum() + x.to(library.float16).cpu().float().sum().to(x.device)


def test_in_place_writes_that_keep_gradients_right(device):
    x = torch.tensor([-1.0, 0.5, 1, 2], requires_grad=True)
    held = ours(x.detach(), device).requires_grad_()
    for _ in range(2):  # Gradients add up.
        in_place_and_assignments(torch, x).backward()
        in_place_and_assignments(ts, held).backward()
    assert_close(held.grad, x.grad)


def overwrite_a_saved_input(x):
    factor = ts.ones(4, device=x.device)
    product = x * factor
    factor[1:].zero_()
    return product


def overwrite_through_a_detached_view(x):
    y = x + 1
    y.detach()[0] = 0
    return y


def update_a_leaf_too_early(x):
    y = x * x
    with ts.no_grad():
        x.view(2, 2)[0].sub_(1)
    return y


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (overwrite_a_saved_input, "that mul needs was overwritten"),
        (overwrite_through_a_detached_view, "result of add was overwritten"),
        (update_a_leaf_too_early, "that mul needs was overwritten"),
        (lambda x: x.add_(1), "leaf"),
        (lambda x: x[:2].zero_(), "leaf"),
        (lambda x: x.exp().add_(1), "would make a gradient wrong"),
        (lambda x: ((y := x + 1), y[:2].mul_(2))[0], "would make a gradient wrong"),
        (
            lambda x: ((y := ts.zeros(8, device=x.device)), y[:4].copy_(x))[0],
            "would make a gradient wrong",
        ),
        (lambda x: ts.add(x, 1, out=ts.empty(4, device=x.device)), "out= records no gradient"),
        (lambda x: x.as_strided((2,), (1,)), "as_strided has no gradient"),
        (lambda x: x.detach() * 2, "nothing that requires a gradient"),
    ],
)
def test_what_would_give_a_wrong_gradient_raises(compute, message, device):
    x = ts.ones(4, device=device, requires_grad=True)
    with pytest.raises(ts.Error, match=message):
        compute(x).sum().backward()
    assert x.grad is None


def test_no_grad_and_retain_graph():
    x = ts.ones(2, requires_grad=True)
    assert not ts.no_grad()(lambda: x * 2)().requires_grad
    y = (x * x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.tolist() == [4, 4]
    with pytest.raises(ts.Error, match="retain_graph"):
        y.backward()


@pytest.mark.parametrize("backward", [False, True])
def test_a_long_graph_neither_overflows_nor_leaks(backward):
    x = ts.ones(1, requires_grad=True)
    gc.collect()
    before = ts.cpu.memory_allocated()
    y = x
    for _ in range(100_000):
        y = (y * 1).relu()
    if backward:
        y.backward()
        assert x.grad.item() == 1
    x.grad = y = None
    assert ts.cpu.memory_allocated() == before


@pytest.mark.parametrize(
    ("layers", "both", "batch_first", "bias"), list(itertools.product([1, 3], *[[False, True]] * 3))
)
def test_lstm_outputs_and_every_gradient(layers, both, batch_first, bias, device):
    options = {
        "num_layers": layers,
        "bidirectional": both,
        "batch_first": batch_first,
        "bias": bias,
    }
    reference, model = torch.nn.LSTM(3, 5, **options), ts.nn.LSTM(3, 5, **options).to(device)
    model.load_state_dict(reference.state_dict())
    count = layers * (1 + both)
    batch = 4 if batch_first else 6
    for shapes in (
        [(4, 6, 3), (count, batch, 5), (count, batch, 5)],
        [(1, 3), (count, 5), (count, 5)],
        [(2, 2, 3)],
    ):
        inputs = [
            torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
            for shape in shapes
        ]
        held = [ours(tensor.detach(), device).requires_grad_() for tensor in inputs]
        results = []
        for module, (x, *hx) in ((model, held), (reference, inputs)):
            module.zero_grad()
            output, (h_n, c_n) = module(x, tuple(hx) or None)
            ((output * output).sum() + h_n.exp().sum() + (c_n**3).sum()).backward()
            results.append(
                [output, h_n, c_n, *(leaf.grad for leaf in (x, *hx, *module.parameters()))]
            )
        for got, wanted in zip(*results, strict=True):
            assert_close(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "batch"),
    [(torch.float16, 2), (torch.bfloat16, 2), (torch.float32, 0), (torch.float32, 16400)],
)
def test_lstm_in_16_bits_with_no_rows_and_with_too_many_for_mpsgraph(dtype, batch, device):
    model, reference = ts.nn.LSTM(3, 2, device=device, dtype=our_dtype(dtype)), torch.nn.LSTM(3, 2)
    reference.load_state_dict({name: theirs(value) for name, value in model.state_dict().items()})
    x = torch.randn(2, batch, 3).to(dtype)
    got, wanted = model(ours(x, device))[0], reference(x.float())[0]
    for output in (got, wanted):
        output.sum().backward()
    assert_close(got, wanted.to(dtype))
    assert_close(
        model.weight_hh_l0.grad, reference.weight_hh_l0.grad.to(dtype), rtol=2e-2, atol=1e-2
    )
