"""Stand-ins for PyTorch and MLX on a Mac, which treat the simulator's buffers as those two do."""

import ctypes
import gc
import io
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import tensorsmith as ts
import torch
from support import exported, load_bytes, saved_by_torch

METAL = 8


class Import:
    """One import of a Metal capsule: the buffer's bytes from its start, and the view in them."""

    def __init__(self, simulator, source):
        self.capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
        described = exported(self.capsule)
        assert described.device[0] == METAL
        self.buffer, self.offset = described.data, described.byte_offset
        self.dtype = np.dtype(f"{'iuf'[described.code]}{described.bits // 8}")
        self.shape = described.shape[: described.ndim]
        self.strides = described.strides[: described.ndim]
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        size = self.offset + (last + 1) * self.dtype.itemsize
        contents = simulator.metal_sim_buffer_contents(ctypes.c_void_p(self.buffer))
        self.bytes = (ctypes.c_uint8 * size).from_address(contents)
        self.bytes.owner = self.capsule


@pytest.fixture
def as_on_a_mac(simulator, monkeypatch):
    monkeypatch.setattr(ts._core, "is_simulated", lambda kind: False)
    return simulator


@pytest.fixture
def mac_torch(as_on_a_mac, monkeypatch):
    """Its storage begins where the buffer does, and `byte_offset` becomes the storage offset."""

    def from_dlpack(source):
        given = Import(as_on_a_mac, source)
        flat = torch.frombuffer(given.bytes, dtype=getattr(torch, given.dtype.name))
        return flat.as_strided(given.shape, given.strides, given.offset // given.dtype.itemsize)

    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)


def small_model():
    return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))


def test_torch_and_safetensors_save_a_model_that_we_loaded(mac_torch, tmp_path):
    state, model = small_model().state_dict(), small_model()
    model.load_state_dict(load_bytes(saved_by_torch(state), "mps", framework="torch"), assign=True)
    content = saved_by_torch(model.state_dict())
    assert len(content) == len(saved_by_torch(state))
    torch.testing.assert_close(torch.load(io.BytesIO(content)), state, rtol=0, atol=0)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == state.keys()


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_every_way_to_load_gives_whole_buffers_and_copies_nothing(name, mac_torch, tmp_path):
    state = {f"v{i}": ts.full((10 + i % 3,), float(i)) for i in range(100)}
    ts.save(state, tmp_path / name)
    checkpoint = ts.open(tmp_path / name, "mps", framework="torch")
    before = ts.mps.counters()
    for loaded in (
        ts.load(tmp_path / name, "mps", framework="torch"),
        checkpoint.load(),
        dict(checkpoint.stream()),
        {key: checkpoint[key] for key in state},
    ):
        assert len({tensor.untyped_storage().data_ptr() for tensor in loaded.values()}) == 100
        for key, tensor in loaded.items():
            assert (tensor.storage_offset(), tensor.tolist()) == (0, state[key].tolist())
            assert tensor.untyped_storage().nbytes() == state[key].nbytes
    assert ts.mps.counters() == before


def test_tensors_that_are_exported_later_have_buffers_of_their_own(mac_torch):
    mine = [ts.full((5,), float(i), device="mps") for i in range(20)]
    borrowed = [torch.from_dlpack(tensor) for tensor in mine]
    assert len({tensor.untyped_storage().data_ptr() for tensor in borrowed}) == 20
    assert {tensor.storage_offset() for tensor in borrowed} == {0}
    part = torch.from_dlpack(mine[7][2:]).fill_(-1)
    assert (part.storage_offset(), mine[7].tolist()) == (2, [7, 7, -1, -1, -1])


def test_ties_and_views_reach_torch_as_one_storage(mac_torch):
    base = torch.arange(12.0).view(3, 4)
    loaded = load_bytes(saved_by_torch([torch.ones(2), base, base[1:].T]), "mps", framework="torch")
    assert loaded[2].data_ptr() == loaded[1][1].data_ptr()
    assert (loaded[2].storage_offset(), loaded[2].tolist()) == (4, base[1:].T.tolist())


@pytest.mark.parametrize(
    ("dtype", "remedy"), [(torch.float64, "dtype="), (torch.complex128, "map_location=")], ids=str
)
def test_a_dtype_that_torchs_mps_lacks_is_refused_by_name(dtype, remedy, mac_torch):
    content = saved_by_torch({"model": {"w": torch.ones(2), "scale": torch.ones(2, dtype=dtype)}})
    for load in (
        lambda: load_bytes(content, "mps", framework="torch"),
        lambda: ts.open(io.BytesIO(content), "mps", framework="torch")["model.scale"],
    ):
        with pytest.raises(TypeError, match=rf"model\.scale.*{str(dtype)[6:]}.*{remedy}"):
            load()
    if dtype is torch.float64:
        cast = load_bytes(content, "mps", framework="torch", dtype=torch.float32)
        assert cast["model"]["scale"].tolist() == [1, 1]


class MlxArray:
    """Before 0.32.5, each import counts as its buffer's one owner, and so is written over."""

    def __init__(self, given, is_donatable):
        strides = [step * given.dtype.itemsize for step in given.strides]
        self.values = np.ndarray(given.shape, given.dtype, given.bytes, given.offset, strides)
        self.dtype, self.is_donatable = sys.modules["mlx.core"].float32, is_donatable

    def __neg__(self):
        return np.negative(self.values, out=self.values if self.is_donatable else None)


@pytest.mark.parametrize(
    ("release", "shares"), [("0.29.3", False), ("0.32.2", False), ("0.32.5", True), ("1.0.0", True)]
)
def test_tied_weights_are_safe_in_each_mlx(release, shares, as_on_a_mac, monkeypatch):
    real = pytest.importorskip("mlx.core")
    mac_mlx = types.ModuleType("mlx.core")
    vars(mac_mlx).update(vars(real), __version__=release)
    mac_mlx.from_dlpack = lambda tensor: MlxArray(Import(as_on_a_mac, tensor), not shares)
    monkeypatch.setitem(sys.modules, "mlx.core", mac_mlx)
    weight = torch.arange(1.0, 5)
    before = ts.mps.memory_allocated()
    loaded = load_bytes(saved_by_torch([weight, weight.view(2, 2)]), "mps", framework="mlx")
    gc.collect()
    assert (ts.mps.memory_allocated() > before) == shares
    assert [(-array).tolist() for array in loaded] == [[-1, -2, -3, -4], [[-1, -2], [-3, -4]]]
