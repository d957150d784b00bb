"""Tensors past 2^32 bytes or elements."""

import gc
import zipfile

import pytest
import tensorsmith as ts
import torch

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def give_memory_back(device):
    yield
    gc.collect()
    getattr(ts, device).empty_cache()


def is_everywhere(value, tensor):
    flat = tensor.view(-1)
    pieces = (torch.from_dlpack(piece.cpu()).aminmax() for piece in flat.split(1 << 27))
    return all(low == value == high for low, high in pieces)


def test_uploading_and_copying_4_gib(device):
    uploaded = ts.ones(2**30).to(device)
    assert is_everywhere(1, uploaded)
    assert is_everywhere(1, uploaded.clone())


def test_fills_past_4_gib_reach_the_end(device):
    tensor = ts.ones(2, 2**31 + 5, dtype=ts.int8, device=device)
    assert is_everywhere(1, tensor)
    flat = tensor.view(-1)
    flat[4:-2].fill_(3)
    assert (flat[:5].tolist(), flat[-3:].tolist()) == ([1, 1, 1, 1, 3], [3, 1, 1])
    assert is_everywhere(3, flat[4:-2])


def test_a_thin_slice_across_more_than_2_to_the_32_elements(device):
    tensor = ts.zeros(5, 2**30 + 3, dtype=ts.int8, device=device)
    tensor[:, 7:9] = ts.arange(1, 11).view(5, 2)
    tensor[:, -1] = 20
    assert tensor[:, 6:10].tolist() == [[0, n, n + 1, 0] for n in range(1, 11, 2)]
    pieces = (torch.from_dlpack(piece.cpu()) for piece in tensor.view(-1).split(1 << 27))
    assert sum(int(piece.count_nonzero()) for piece in pieces) == 15


def test_a_kernel_with_more_than_2_to_the_32_items(device):
    tensor = ts.zeros(2**31 + 9, 2, dtype=ts.int8, device=device)
    tensor.copy_(ts.tensor([5, 5], dtype=ts.int8, device=device)[:1])
    assert is_everywhere(5, tensor)


def test_a_storage_over_4_gib_passes_both_ways_with_torch(device, path):
    big = ts.full((2**32 + 100,), 9, dtype=ts.uint8, device=device)
    big[-1] = 4
    ts.save({"big": big, "after": ts.arange(3)}, path, durable=False)
    del big
    getattr(ts, device).empty_cache()
    assert zipfile.ZipFile(path).testzip() is None
    mapped = torch.load(path, "cpu", mmap=True)
    assert (mapped["big"][-2:].tolist(), mapped["after"].tolist()) == ([9, 4], [0, 1, 2])
    rewritten = path.with_name("torch.pt")
    torch.save(mapped, rewritten)
    del mapped
    path.unlink()
    loaded = ts.load(rewritten, device)
    rewritten.unlink()
    assert is_everywhere(9, loaded["big"][:-1])
    assert (loaded["big"][-1].item(), loaded["after"].tolist()) == (4, [0, 1, 2])


def test_a_batched_product_with_more_than_2_to_the_32_outputs(device):
    if device == "cpu" or getattr(ts, device).is_simulated():
        pytest.skip("it takes hours without a GPU")
    a = ts.zeros(65552, 256, 64, dtype=ts.float16, device=device)
    a[-1] = 1
    a[15] = 2
    product = a @ a.transpose(1, 2)
    assert [
        is_everywhere(value, product[index]) for index, value in ((-1, 64), (15, 256), (65535, 0))
    ] == [True] * 3
