"""The Tensor class as a Python object, and the factories."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import tensorsmith as ts
import torch
from support import assert_same, ours, theirs


@pytest.mark.parametrize(
    "make",
    [
        lambda t: t.tensor([[1, 2], [3, 4]]),
        lambda t: t.tensor([True, 2.5]),
        lambda t: t.tensor([[], []]),
        lambda t: t.tensor(1j),
        lambda t: t.tensor(np.arange(4, dtype="i2")),
        lambda t: t.tensor([t.tensor(1.5), np.float32(2)]),
        lambda t: t.full((2,), 7),
        lambda t: t.full((), True),
        lambda t: t.arange(5),
        lambda t: t.arange(5, 0, -2, dtype=t.float16),
        lambda t: t.arange(0, 1, 0.125),
        lambda t: t.ones_like(t.zeros((2, 1), dtype=t.int8)),
        lambda t: t.cat([t.ones(2, 1), t.arange(4).view(2, 2), t.ones(0)], -1),
        lambda t: t.stack([t.arange(3), t.arange(3, 6)], 1),
        lambda t: t.arange(24).view(2, 3, 4).transpose(0, 1).reshape(-1, 2).flatten(),
        lambda t: t.arange(8).as_strided((2, 3), (1, 2), 1).view(t.float64),
        lambda t: t.arange(7).split([2, 5])[1].expand(2, -1).T,
    ],
)
def test_the_same_code_gives_what_torch_gives(make):
    assert_same(make(ts), make(torch))


def test_assignment_takes_lists_arrays_and_surplus_dimensions(device):
    tensor = ts.zeros(3, 2, device=device)
    tensor[0], tensor[1], tensor[2] = [1, 2], np.array([3, 4]), ts.tensor([[[5, 6]]])
    tensor[ts.tensor(0), np.int64(1)] += 10
    assert tensor.tolist() == [[1, 12], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        ([[1], [1, 2]], ValueError),
        ([1, [2]], ValueError),
        ("12", TypeError),
        ([None], TypeError),
        (2**64, ValueError),
    ],
)
def test_bad_data_is_refused(data, error):
    with pytest.raises(error):
        ts.tensor(data)


def test_random_numbers_follow_their_seed_and_distribution(device):
    ts.manual_seed(3)
    uniform, normal = ts.rand(200_000, device=device), ts.randn(200_000, device=device)
    ts.manual_seed(3)
    assert_same(ts.rand(200_000), uniform)
    assert not ts.rand(9).equal(ts.rand(9))
    levels = torch.linspace(0.01, 0.99, 50)
    assert (theirs(uniform).quantile(levels) - levels).abs().max() < 0.005
    assert (torch.special.ndtr(theirs(normal).quantile(levels)) - levels).abs().max() < 0.005
    assert ts.rand(50_000, dtype=ts.bfloat16).max() < 1


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([1.0, 0.0, 1.0]),
        torch.tensor(2.5),
        torch.tensor([[-1.5, 20.25], [float("nan"), 0]]),
        torch.arange(40),
        torch.tensor([1e-6, 3.0]),
        torch.arange(24).view(2, 3, 4),
        torch.arange(2000.0).view(40, 50) / 7 + 1,
        torch.tensor([True, False]),
        torch.ones(2, dtype=torch.int8),
        torch.zeros(0, 2),
        torch.tensor([1 - 2j]),
    ],
)
def test_repr_is_torchs(tensor):
    assert repr(ours(tensor)) == repr(tensor).replace("torch.", "tensorsmith.")


def test_repr_shows_the_device(gpu):
    assert repr(ts.ones(2, device=gpu)) == f"tensor([1., 1.], device='{gpu}:0')"
    assert repr(ts.ones(2, device="meta")) == "tensor(..., device='meta', size=(2,))"


def test_len_iteration_and_numbers(device):
    tensor = ts.arange(6, device=device).view(3, 2)
    assert (len(tensor), [row.tolist() for row in tensor]) == (3, [[0, 1], [2, 3], [4, 5]])
    assert (int(tensor[2, 1]), f"{tensor[1, 0]:03d}", bool(tensor[0, 0]), "abc"[tensor[0, 1]]) == (
        5,
        "002",
        False,
        "b",
    )
    assert (tensor == None, tensor in {tensor}) == (False, True)  # noqa: E711
    with pytest.raises(TypeError):
        len(tensor[0, 0])


def test_pickle_and_deepcopy(device):
    base = ts.nn.Parameter(ts.arange(1000.0, device=device))
    base.note = ["kept"]
    for duplicate in (pickle.loads(pickle.dumps(base)), copy.deepcopy(base)):
        assert (type(duplicate), duplicate.device, duplicate.requires_grad, duplicate.note) == (
            type(base),
            base.device,
            True,
            ["kept"],
        )
        assert duplicate.equal(base)
        assert duplicate.untyped_storage() != base.untyped_storage()
    part = base.detach()[5:7]
    assert len(pickle.dumps(part)) < 500
    first, second = copy.deepcopy([base.detach(), part])
    first.zero_()
    assert (second.tolist(), part.tolist()) == ([0, 0], [5, 6])
    assert pickle.loads(pickle.dumps([ts.float16, ts.device("cuda:1")])) == [
        ts.float16,
        ts.device("cuda", 1),
    ]


def test_storages_move_and_copy(device, other_device):
    storage = ts.UntypedStorage(b"abcde", device=device)
    assert storage.to(device) is storage
    target = ts.UntypedStorage(5, device=other_device).copy_(storage)
    assert (bytes(target.cpu()), target.device.type) == (b"abcde", other_device)
    with pytest.raises(ValueError, match=r"5 bytes.*4"):
        ts.UntypedStorage(4).copy_(storage)


def test_every_public_name_has_a_docstring():
    def undocumented(owner, names):
        for name in names:
            member = getattr(owner, name)
            if callable(member) or isinstance(member, property):
                # pybind11 starts each docstring with the signature.
                text = inspect.getdoc(member) or ""
                if not text or (text.strip().startswith(f"{name}(") and "\n" not in text.strip()):
                    yield f"{owner}.{name}"
            if inspect.isclass(member) and not issubclass(member, BaseException):
                yield from undocumented(member, [n for n in dir(member) if n[0] != "_"])

    owners = {module: module.__all__ for module in (ts, ts.nn, ts.nn.functional, ts.optim)}
    owners[ts.mps] = [name for name in dir(ts.mps) if name[0] != "_"]
    assert [name for owner, names in owners.items() for name in undocumented(owner, names)] == []
