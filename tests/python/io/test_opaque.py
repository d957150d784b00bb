"""Classes that a file names: inert by default, real when allowed."""

import io

import numpy as np
import pytest
import tensorsmith as ts
import torch
from samples import AttributeDict, Colour, Config, Keywords, Slotted, Stack, Tagged, zoo
from support import assert_same, load_bytes, saved_by_torch, saved_by_us


def assert_is_the_zoo(loaded):
    assert [type(item) for item in loaded] == [type(item) for item in zoo()]
    config, colour, mapping, stack, slotted, keywords, inner, function = loaded
    assert (config.name, type(config.weights), config.itself is config) == ("net", np.ndarray, True)
    assert (colour, mapping, mapping.frozen, stack) == (Colour.RED, {"lr": 0.1}, True, [1, 2])
    assert (slotted.value, keywords.size, inner, function) == (
        5,
        4,
        Config.Inner,
        torch.nn.functional.silu,
    )


@pytest.mark.parametrize("protocol", [2, 4])
def test_unknown_objects_can_be_read_and_save_back(protocol):
    loaded = load_bytes(saved_by_torch(zoo(), pickle_protocol=protocol))
    assert all(type(item) is ts.Opaque for item in loaded)
    config, _, mapping, stack, slotted, *_, function = loaded
    assert (config.name, config.attributes["name"], config.itself is config) == (
        "samples.Config",
        "net",
        True,
    )
    assert (mapping["lr"], mapping.lr, mapping.frozen, dict(mapping.items())) == (
        0.1,
        0.1,
        True,
        {"lr": 0.1},
    )
    assert (list(stack), slotted.value, function.name) == ([1, 2], 5, "torch.nn.functional.silu")
    with pytest.raises(TypeError, match="allow="):
        function(1)
    assert_is_the_zoo(torch.load(io.BytesIO(saved_by_us(loaded)), weights_only=False))


def test_real_objects_are_saved_as_pickle_would():
    assert_is_the_zoo(torch.load(io.BytesIO(saved_by_us(zoo())), weights_only=False))


def test_allow_builds_only_what_it_names():
    content = saved_by_torch(zoo(), pickle_protocol=4)
    names = [
        Config,
        Colour,
        AttributeDict,
        Stack,
        Slotted,
        Keywords,
        Config.Inner,
        "torch.nn.functional.silu",
    ]
    assert_is_the_zoo(load_bytes(content, allow=names))
    assert [type(item) for item in load_bytes(content, allow=[Config])[:2]] == [Config, ts.Opaque]


def test_a_whole_module_has_its_state_dict_names_and_saves_back():
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), torch.nn.Sequential(shared)).eval()
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    loaded = load_bytes(saved_by_torch(model))
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert_same(getattr(loaded, "0").weight, shared.weight)
    with ts.open(io.BytesIO(saved_by_torch({"model": model}))) as lazy:
        assert_same(lazy["model.2.0.bias"], shared.bias)
    back = torch.load(io.BytesIO(saved_by_us(loaded)), weights_only=False)
    assert torch.equal(back(torch.ones(2, 3)), model(torch.ones(2, 3)))


def test_a_tensor_subclass_loads_as_a_tensor_and_saves_back():
    content = saved_by_torch(torch.arange(3.0).as_subclass(Tagged))
    loaded = load_bytes(content)
    assert loaded.tolist() == [0, 1, 2]
    assert type(torch.load(io.BytesIO(saved_by_us(loaded)), weights_only=False)) is Tagged
    assert type(load_bytes(content, framework="torch", allow=[Tagged])) is Tagged
