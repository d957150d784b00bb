"""Damage is found however the bytes are handed out, unless patch() is told not to look."""

import io
from mmap import MAP_SHARED

import pytest
import safetensors.torch
import tensorsmith as ts
import tensorsmith.torch as tt
import torch

GOOD, BAD = torch.arange(1000.0), torch.arange(1000.0, 2000.0)


def damage(path):
    """The last element of BAD becomes 0."""
    content = path.read_bytes()
    end = BAD[-2:].numpy().tobytes()
    assert content.count(end) == 1
    path.write_bytes(content.replace(end, end[:4] + bytes(4)))


@pytest.mark.parametrize("by_setting", [False, True])
def test_a_mapped_zip(path, configure, by_setting):
    configure("load.mmap", by_setting)
    options = {} if by_setting else {"mmap": True}
    torch.save({"good": GOOD, "bad": BAD}, path)
    with tt.patch():
        mapped = torch.load(path, **options)
        assert mapped["bad"].equal(BAD)
        damage(path)
        assert mapped["bad"][-1] == 0  # So it is a mapping.
        with pytest.raises(ts.CheckpointError):
            torch.load(path, **options)


def test_a_shared_mapping_may_change_its_file(path):
    torch.save({"w": torch.zeros(3)}, path)
    with torch.serialization.set_default_mmap_options(MAP_SHARED), tt.patch():
        torch.load(path, mmap=True)["w"][1] = 7
        assert torch.load(path, mmap=True)["w"].tolist() == [0, 7, 0]
        with pytest.raises(ts.CheckpointError, match="damaged"):
            torch.load(path)


@pytest.mark.parametrize("mmap", [False, True])
def test_the_latest_active_patch_decides(path, mmap):
    torch.save(BAD, path)
    damage(path)
    with tt.patch():
        with tt.patch(verify=False):
            assert torch.load(path, mmap=mmap)[-1] == 0
        with pytest.raises(ts.CheckpointError):
            torch.load(path, mmap=mmap)
    tt.patch(verify=False).undo()
    with pytest.raises(ts.CheckpointError):
        tt.load(path, mmap=mmap)


def test_a_load_to_meta_checks_the_pickle_and_reads_no_data(path):
    torch.save({"label": BAD}, path)
    damage(path)
    assert tt.load(path, "meta")["label"].shape == BAD.shape
    path.write_bytes(path.read_bytes().replace(b"label", b"table"))
    with pytest.raises(ts.CheckpointError):
        tt.load(path, "meta")


@pytest.mark.filterwarnings("ignore")
def test_torchscript(path):
    model = torch.nn.Linear(1000, 1, bias=False)
    model.weight.data = BAD[None]
    torch.jit.trace(model, GOOD).save(path)
    assert tt.load(path, weights_only=False).weight[0].equal(BAD)
    damage(path)
    with pytest.raises(ts.CheckpointError):
        tt.load(path, weights_only=False)


def test_zips_without_checksums_are_mapped(path, configure):
    with torch.serialization.skip_data():
        torch.save(GOOD, path)
    assert not tt.load(path, mmap=True).any()
    configure("save.compute_crc32", False)
    torch.save(GOOD, path)
    configure("save.compute_crc32", True)
    assert tt.load(path, mmap=True).equal(GOOD)
    assert tt.load(io.BytesIO(path.read_bytes())).equal(GOOD)


@pytest.fixture
def file(tmp_path):
    tensors = {"good": GOOD, "bad": BAD, "scalar": torch.tensor(3), "empty": torch.empty(2, 0)}
    ts.save(tensors, path := tmp_path / "model.safetensors", metadata={"note": "mine"})
    return path


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_safetensors_with_checksums_load_as_any_other(file, backend):
    loaded = tt.load_file(file, backend=backend)
    torch.testing.assert_close(loaded, safetensors.torch.load_file(file), rtol=0, atol=0)
    assert tt.safe_open(file, "pt").metadata() == {"format": "pt", "note": "mine"}


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize(
    "read",
    [
        lambda opened: opened.get_tensor("bad"),
        lambda opened: opened.get_tensors()["bad"],
        lambda opened: opened.get_slice("bad")[:2],
        lambda opened: opened.get_slice("bad")[[0, 1]],
    ],
)
def test_any_part_of_a_damaged_tensor_is_refused_and_the_others_load(file, backend, read):
    damage(file)
    with tt.patch():
        opened = safetensors.safe_open(file, "pt", backend=backend)
    for _ in range(2):
        with pytest.raises(ts.CheckpointError, match='"bad"'):
            read(opened)
    assert opened.get_slice("good")[5] == 5
    with tt.patch(verify=False):
        assert read(safetensors.safe_open(file, "pt", backend=backend))[0] == BAD[0]


def test_a_mapped_tensor_is_checked_once_so_changing_it_is_no_damage(file):
    opened = tt.safe_open(file, "pt")
    opened.get_tensor("scalar").zero_()
    assert opened.get_tensors()["bad"].equal(BAD)


def test_whole_loads_of_damaged_safetensors(file):
    damage(file)
    for load in (tt.load_file, tt.load, lambda it: tt.safe_open(it, "np")):
        with pytest.raises(ts.CheckpointError):
            load(file)
    with tt.patch(verify=False):
        assert safetensors.torch.load_file(file)["bad"][-1] == 0
        assert safetensors.safe_open(file, "np").get_tensor("bad")[-1] == 0


def test_a_file_that_safetensors_rewrote_with_our_metadata_is_not_damaged(file):
    metadata = safetensors.safe_open(file, "pt").metadata()
    safetensors.torch.save_file({"bad": GOOD}, file, metadata)
    assert tt.load_file(file)["bad"].equal(GOOD)


def test_bytes_after_the_last_tensor_are_refused_as_safetensors_does(file):
    file.write_bytes(file.read_bytes() + b"more")
    with tt.patch(verify=False), pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(file)
