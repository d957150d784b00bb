"""`convert --lora` merges adapters into the weights."""

import pytest
import tensorsmith as ts
import torch
from model_folders import CONFIG, cast, files_in, lora, make
from support import assert_all_same


@pytest.mark.parametrize("destination", ["out", "out.safetensors", "out.pt"])
def test_loras_add_up_and_are_rounded_once(command, weights, destination, monkeypatch):
    monkeypatch.setattr("tensorsmith._cli.convert.weights._BLOCK", 16)
    make(
        "m", {"model.safetensors": weights | {"norm.count": torch.tensor(1)}, "config.json": CONFIG}
    )
    name, wanted = "model.layers.0.q_proj", weights | {"norm.count": torch.tensor(5)}
    for folder in "ab":
        a, b = torch.randint(9, (1, 4)) / 64, torch.randint(9, (6, 1)) / 64
        files = lora(name, a, b)
        files["adapter_model.safetensors"]["base_model.model.norm.count"] = torch.tensor(5)
        make(folder, files)
        wanted[f"{name}.weight"] = wanted[f"{name}.weight"] + 2 * b @ a
    command("convert", "m", destination, "--lora=a", "--lora=b", "--dtype=bf16")
    got = ts.load(destination, framework="torch")
    assert got.pop("norm.count") == wanted.pop("norm.count")
    assert_all_same({name: got[name] for name in wanted}, cast(wanted))


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (lora("k_proj", torch.ones(1, 4), torch.ones(6, 1)), "no weight"),
        (lora("lm_head", torch.ones(1, 4), torch.ones(1, 1)), "[1, 4]"),
        (lora("lm_head", torch.ones(1, 4), torch.ones(9, 1), r=2), "rank 2"),
        (lora("lm_head", torch.ones(0), torch.ones(0), r=2), "ZeRO-3"),
        (lora("lm_head", torch.ones(1, 4), torch.ones(9, 1), lora_alpha="2"), "lora_alpha"),
        (lora("lm_head", torch.ones(1, 4), torch.ones(9, 1), use_later=True), "use_later"),
        (lora("lm_head", torch.ones(1, 4), torch.full((9, 1), torch.nan)), "NaN"),
        (lora("lm_head", torch.ones(1, 4), torch.full((9, 1), 1e5)), "overflow"),
        (
            lora("lm_head", torch.ones(1, 4), torch.ones(9, 1))
            | {"more.bin": {"w": torch.ones(2)}},
            "more.bin",
        ),
    ],
)
def test_a_lora_that_does_not_fit_is_refused(command, weights, adapter, cause):
    make("m", {"model.safetensors": cast(weights, torch.half), "config.json": CONFIG})
    make("a", adapter)
    before = files_in(".")
    for destination in ("out", "m"):
        assert cause in command("convert", "m", destination, "--lora=a", status=2)
        assert files_in(".") == before
