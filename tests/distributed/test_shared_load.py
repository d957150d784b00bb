"""tensorsmith.distributed.load, and ranks that open one checkpoint at once."""

import functools
import io
import os
import sys
from pathlib import Path

import pytest
import tensorsmith as ts
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_samples import Cut, save_dcp
from forked_ranks import exit_codes, run, started
from servers import Server, loopback_environment
from support import DEVICES, assert_same
from tensorsmith.distributed import Reader, _choice, _contents, _exchange, _load, load

RANKS = 3


def state():
    base = torch.arange(300_000.0)
    layers = {f"w{n}": base + n for n in range(11)}
    return layers | {
        "base": base,
        "view": base[5:29].view(4, 6).t(),
        "parameter": torch.nn.Parameter(base[:3].clone()),
        "empty": torch.empty(0, 2),
        "meta": torch.empty(3, device="meta"),
        "around": {"step": 4, "pair": (1.5, torch.tensor(2))},
    }


@pytest.fixture
def path(tmp_path):
    torch.save(state(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def copies_read(path, **options):
    """By each rank."""
    before = bytes_read()
    loaded = load(path, framework="torch", **options)
    copies = [None] * RANKS
    dist.all_gather_object(copies, (bytes_read() - before) / path.stat().st_size)
    assert_same(loaded["w5"], state()["w5"])
    return copies


def count_reads(path):
    one_copy, own_copies = (pytest.approx([it] * RANKS, abs=0.02) for it in (1 / RANKS, 1))
    load(path, framework="torch")
    assert copies_read(path, share=True) == one_copy
    assert copies_read(path) == own_copies
    as_machines(link_seconds=0)
    assert copies_read(path) == one_copy
    assert copies_read(path, share=False) == own_copies
    as_machines(link_seconds=1e9)
    assert copies_read(path) == own_copies


def as_machines(link_seconds):
    _choice.machine = lambda: str(dist.get_rank())
    _choice.seconds_to_send = lambda *_: link_seconds


@pytest.mark.skipif(sys.platform != "linux", reason="counts reads in /proc")
def test_the_ranks_read_one_copy_between_them_where_that_pays(path):
    run(RANKS, count_reads, path)


def choose_by_samples():
    def pays(*samples):
        answers = [None] * RANKS
        mine = _choice.sharing_pays(None, "cpu", [_choice.Sample(*it) for it in samples])
        dist.all_gather_object(answers, mine)
        assert answers == [mine] * RANKS
        return mine

    assert pays(*[(10**6, 1e6, 0)] * RANKS)
    assert not pays(*[(10**6, 1e-9, 0)] * RANKS)
    # One rank would read nearly everything anyway.
    assert not pays((0, 0, 10**6), (10, 1e6, 0), (10, 1e6, 0))
    assert not pays(*[(0, 0, 0)] * RANKS)


def test_every_rank_shares_slow_reads_and_none_shares_fast_ones():
    run(RANKS, choose_by_samples)


def test_no_rank_reads_much_more_than_another_before_they_choose():
    even = [{0: 50, 3: 2}, {1: 50}, {2: 49}]
    assert [_choice.sample_of(even, rank) for rank in range(3)] == even
    uneven = [{0: 500}, {1: 30, 3: 4}, {2: 29}]
    assert [_choice.sample_of(uneven, rank) for rank in range(3)] == [{}, *uneven[1:]]


def load_by_url(url):
    with loopback_environment(url):
        assert_same(load(f"{url}/model.pt")["w5"], state()["w5"])


def test_the_ranks_choose_for_a_url(path):
    with Server(path.parent) as server:
        run(RANKS, load_by_url, server.url)


def in_every_mode(work, path):
    for mode in (True, False):
        work(path, functools.partial(load, share=mode))
    for link_seconds in (0, 1e9):
        as_machines(link_seconds)
        work(path, load)


def load_in_every_way(path, load):
    rank, wanted = dist.get_rank(), state()
    _exchange._PIECE_BYTES = 500_000
    loaded = load(path, framework="torch")
    assert list(loaded) == list(wanted)
    assert loaded.pop("meta").is_meta
    del wanted["meta"]
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0, check_stride=True)
    assert loaded["view"].data_ptr() == loaded["base"].data_ptr() + 20
    assert type(loaded["parameter"]) is torch.nn.Parameter

    device = DEVICES[rank % len(DEVICES)]
    loaded = load(path, device, dtype=ts.bfloat16)
    for name in ("view", *(f"w{n}" for n in range(11))):
        assert loaded[name].device.type == device
        assert_same(loaded[name], wanted[name].bfloat16())

    asked = []
    assert_same(load(path, lambda storage, tag: asked.append(tag))["w3"], wanted["w3"])
    assert len(asked) == 15

    pair = dist.new_group([1, 2])
    if rank > 0:
        joined = load(path.with_name("dcp"), process_group=pair, framework="numpy")
        assert all((joined[name] == wanted["w1"].numpy()).all() for name in "ab")


def test_every_rank_gets_what_load_gives(path):
    save_dcp({name: Cut(state()["w1"], [77]) for name in "ab"}, path.with_name("dcp"))
    run(RANKS, in_every_mode, load_in_every_way, path)


def load_own_copy(folder):
    rank = dist.get_rank()
    os.chdir(folder / str(rank))  # as the same path on machines that share no disk
    with open("model.pt", "rb") as file:
        for f in ("model.pt", io.BytesIO(file.read())):
            assert [tensor.tolist() for tensor in load(f, share=True).values()] == [[rank]] * 3


def test_different_files_of_one_name_are_not_mixed(tmp_path):
    for rank in range(RANKS):
        (path := tmp_path / str(rank) / "model.pt").parent.mkdir()
        torch.save({name: torch.tensor([rank]) for name in "abc"}, path)
        os.utime(path, (rank, rank))
    run(RANKS, load_own_copy, tmp_path)


def fail_in_every_way(path, load):
    rank = dist.get_rank()
    with pytest.raises(OSError, match="absent"):
        load(path.with_name("absent") if rank == 1 else path)
    with pytest.raises(ValueError, match="give every rank the same"):
        load(path.with_name("damaged.pt") if rank == 2 else path)
    with pytest.raises(ValueError, match="give every rank the same"):
        load(path, dtype=ts.float16 if rank == 2 else None)
    with pytest.raises(ValueError, match="give every rank the same"):
        load(path, share=rank == 2)
    with pytest.raises(ts.CheckpointError, match="CRC-32"):
        load(path.with_name("damaged.pt"))
    with pytest.raises(ts.Error, match="cuda:99"):
        load(path, "cuda:99" if rank == 0 else "cpu")
    with pytest.raises((ts.Error, ZeroDivisionError), match="division"):
        load(path, progress=lambda done, total: 1 / rank)
    assert_same(load(path)["w5"], state()["w5"])


def test_one_ranks_failure_raises_on_all(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.with_name("damaged.pt").write_bytes(content)
    run(RANKS, in_every_mode, fail_in_every_way, path)


def save_between_openings(module, path):
    open_catalog = module.open_catalog

    def open_and_replace(*arguments, **options):
        module.open_catalog = open_catalog
        if dist.get_rank() == 0:
            opened = open_catalog(*arguments, **options)
            ts.save({name: torch.ones(9) for name in "abc"}, path)
        dist.barrier()
        return opened if dist.get_rank() == 0 else open_catalog(*arguments, **options)

    module.open_catalog = open_and_replace


def load_while_it_is_replaced(path):
    save_between_openings(_load, path)
    assert [tensor.sum().item() for tensor in load(path, share=True).values()] == [9, 9, 9]


def fill_while_it_is_replaced(path):
    save_between_openings(_contents, path)
    with pytest.raises(dcp.CheckpointException, match="saved again while the ranks opened it"):
        dcp.load({"a": torch.zeros(9)}, storage_reader=Reader(path))


@pytest.mark.parametrize("work", [load_while_it_is_replaced, fill_while_it_is_replaced])
def test_a_save_between_two_ranks_openings_mixes_nothing(path, work):
    torch.save({name: torch.zeros(9) for name in "abc"}, path)
    run(RANKS, work, path)


def die_while_reading(path):
    load(path, progress=lambda done, total: dist.get_rank() == 1 and os._exit(7))


def test_a_rank_that_dies_hangs_none(path):
    with started(RANKS, die_while_reading, path) as ranks:
        assert exit_codes(ranks) == [1, 7, 1]
