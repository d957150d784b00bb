"""Modules, optimizers, and examples/train_lstm.py against the same script on PyTorch."""

import copy
import io
import os
import sys

import pytest
import tensorsmith as ts
import torch
from support import (
    DEVICES,
    ROOT,
    assert_close,
    load_bytes,
    ours,
    run_python,
    saved_by_torch,
    saved_by_us,
)

EXAMPLE = (ROOT / "examples" / "train_lstm.py").read_text()
ON_TORCH = EXAMPLE.replace("import tensorsmith as ts", "import torch as ts").replace(
    "from tensorsmith", "from torch"
)


@pytest.fixture
def train(monkeypatch, capsys):
    def run(script, device, epochs, checkpoint):
        monkeypatch.setattr(
            sys,
            "argv",
            ["train", f"--device={device}", f"--epochs={epochs}", f"--checkpoint={checkpoint}"],
        )
        exec(script, {"__name__": "__main__"})
        return [
            float(line.split()[-1])
            for line in capsys.readouterr().out.splitlines()
            if "loss" in line
        ]

    return run


def save_untrained(path):
    names = {"__name__": "example"}
    exec(ON_TORCH, names)
    torch.manual_seed(0)
    model = names["Forecaster"]()
    torch.save(
        {
            "model": model.state_dict(),
            "optimizer": torch.optim.Adam(model.parameters(), 0.01).state_dict(),
            "epoch": 0,
        },
        path,
    )
    return path


def test_losses_follow_torchs(train, device, tmp_path):
    wanted = train(ON_TORCH, "cpu", 10, save_untrained(tmp_path / "torch.pt"))
    assert wanted[-1] < wanted[0] / 100
    assert train(EXAMPLE, device, 10, save_untrained(tmp_path / "ours.pt")) == pytest.approx(
        wanted, rel=1e-4
    )


def test_a_run_handed_from_torch_to_us_and_back_ends_where_an_unbroken_one_does(
    train, device, tmp_path
):
    place = "cuda" if torch.cuda.is_available() else "cpu"
    unbroken, handed = (
        save_untrained(tmp_path / "unbroken.pt"),
        save_untrained(tmp_path / "handed.pt"),
    )
    train(ON_TORCH, place, 10, unbroken)
    for script, where, until, count in (
        (ON_TORCH, place, 3, 3),
        (EXAMPLE, device, 7, 4),
        (ON_TORCH, "cpu", 10, 3),
    ):
        assert len(train(script, where, until, handed)) == count
    torch.testing.assert_close(
        torch.load(handed, "cpu")["model"],
        torch.load(unbroken, "cpu")["model"],
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("gpu", DEVICES[1:])
def test_states_left_on_the_cpu_stop_the_first_step(train, gpu, path):
    with pytest.raises(ts.DeviceMismatchError) as caught:
        train(EXAMPLE.replace(", device=windows.device", ""), gpu, 10, path)
    assert str(caught.value) == (
        f"lstm: hx[0] (h0) and hx[1] (c0) are on cpu but input is on {gpu}:0; "
        f'create them with device="{gpu}" or move them with .to("{gpu}")'
    )
    assert not path.exists()


@pytest.mark.skipif(
    not os.path.exists("/proc/self/statm"), reason="needs Linux's count of resident pages"
)
def test_memory_is_flat_over_10_000_steps(device):
    code = """
        import sys, tensorsmith as ts
        device = sys.argv[1]
        model = ts.nn.LSTM(1, 4, batch_first=True).to(device)
        optimizer = ts.optim.Adam(model.parameters())
        x = ts.rand(2, 3, 1, device=device)
        for step in range(1, 10_001):
            optimizer.zero_grad()
            loss = model(x)[0][:, -1].pow(2).mean()
            loss.backward()
            optimizer.step()
            loss.item()
            if step in (1000, 10_000):
                print(getattr(ts, device).memory_stats()["reserved_bytes"])
                print(open("/proc/self/statm").read().split()[1])
    """
    reserved, pages, reserved_later, pages_later = map(int, run_python(code, device).split())
    assert reserved_later <= reserved
    assert pages_later - pages < 500


def classifier(nn):
    return nn.Sequential(
        nn.Embedding(7, 4, padding_idx=0),
        nn.Linear(4, 6),
        nn.ReLU(inplace=True),
        nn.Linear(6, 3, bias=False),
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        (
            "SGD",
            {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True},
        ),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.8, 0.5), "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_optimizers_step_as_torchs_and_exchange_state(name, options, device):
    reference, model = classifier(torch.nn), classifier(ts.nn).to(device)
    model.load_state_dict(reference.state_dict())
    tokens, labels = torch.tensor([0, 3, 3, 6]), torch.tensor([2, 0, -100, 1])
    theirs, mine = (
        getattr(library.optim, name)(net.parameters(), **options)
        for library, net in ((torch, reference), (ts, model))
    )
    assert mine.state_dict() == theirs.state_dict()
    for _ in range(4):
        for optimizer, loss in (
            (theirs, torch.nn.CrossEntropyLoss()(reference(tokens), labels)),
            (mine, ts.nn.CrossEntropyLoss()(model(ours(tokens, device)), ours(labels, device))),
        ):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        swapped = saved_by_us(mine.state_dict()), saved_by_torch(theirs.state_dict())
        theirs.load_state_dict(torch.load(io.BytesIO(swapped[0]), "cpu"))
        mine.load_state_dict(load_bytes(swapped[1]))
    assert list(model.state_dict()) == list(reference.state_dict())
    for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(got, wanted, rtol=1e-4, atol=1e-5)


def test_load_state_dict_names_every_fault_and_changes_nothing():
    model = classifier(ts.nn)
    before = copy.deepcopy(model).state_dict()
    state = {name: ts.zeros_like(value) for name, value in before.items()} | {
        "extra": ts.ones(1),
        "1.bias": ts.ones(5),
    }
    del state["3.weight"]
    with pytest.raises(
        ts.Error,
        match=r"missing.*'3.weight'; unexpected keys: 'extra'; '1.bias' has shape \[5\].*\[6\]",
    ):
        model.load_state_dict(state)
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    del state["1.bias"]
    assert model.load_state_dict(state, strict=False) == (["1.bias", "3.weight"], ["extra"])


def test_to_moves_parameters_in_place_and_modes_spread(device):
    model = classifier(ts.nn)
    model.register_buffer("steps", ts.tensor(3))
    weight = model[1].weight
    model(ts.tensor([1])).sum().backward()
    model.to(device, ts.float16).eval()
    assert model[1].weight is weight
    assert (weight.device.type, weight.grad.dtype, model.steps.dtype, model.steps.device.type) == (
        device,
        ts.float16,
        ts.int64,
        device,
    )
    assert [module.training for module in model.modules()] == [False] * 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: ts.nn.LSTM(2, 2, 2, dropout=0.5),
        lambda: ts.nn.LSTM(2, 4, proj_size=2),
        lambda: ts.nn.Embedding(2, 2, max_norm=1.0),
        lambda: ts.nn.CrossEntropyLoss(weight=ts.ones(2)),
        lambda: ts.nn.CrossEntropyLoss(label_smoothing=0.1),
        lambda: ts.optim.Adam(classifier(ts.nn).parameters(), differentiable=True),
    ],
)
def test_an_option_that_we_lack_is_refused(make):
    with pytest.raises(NotImplementedError, match="not supported"):
        make()


def test_another_optimizers_state_is_refused():
    state = torch.optim.SGD(classifier(torch.nn).parameters()).state_dict()
    with pytest.raises(ValueError, match="not Adam's"):
        ts.optim.Adam(classifier(ts.nn).parameters()).load_state_dict(state)
