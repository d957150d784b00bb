"""Our Reader and Writer in one process. tests/distributed has them on many ranks."""

import argparse
import dataclasses
import io
import os
import pickle
import resource
import signal
import threading

import pytest
import safetensors.torch
import tensorsmith as ts
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_samples import (
    Cut,
    alone,
    load_dcp,
    only_box,
    save_dcp,
    save_ranks,
    save_without_collectives,
)
from servers import Server, loopback_environment
from support import assert_same, run_python
from tensorsmith.distributed import Reader, Writer, _data_files
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

GRID = torch.arange(64 * 48.0).view(64, 48)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def place(request):
    return request.param


def state_on(place, scale=1):
    grid = GRID.to(place) * scale
    return {
        "model": {"whole": grid, "turned": grid.t(), "part": grid[3:9, ::2], "none": grid[:0]},
        "half": grid.bfloat16(),
        "step": torch.tensor(7 * scale),
        "groups": [{"lr": 0.5 * scale, "betas": (scale, torch.tensor(scale))}],
    }


def blank_on(place):
    state = state_on(place, 0)
    state["model"] = {name: torch.zeros_like(it) for name, it in state["model"].items()}
    return state


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
@pytest.mark.parametrize("reader", [Reader, dcp.FileSystemReader])
def test_ours_and_pytorchs_in_every_pairing(writer, reader, place, tmp_path, monkeypatch):
    monkeypatch.setattr(_data_files, "_BYTES_PER_FILE", 10_000)
    save_dcp(state_on(place), tmp_path, writer)
    loaded = load_dcp(blank_on(place), reader(tmp_path))
    torch.testing.assert_close(loaded, state_on(place), rtol=0, atol=0)
    assert len(list(tmp_path.glob("*.distcp"))) == (4 if writer is Writer else 1)


def test_pytorchs_own_tools_merge_what_we_save(tmp_path):
    save_dcp({"a": {"w": Cut(GRID, [9], [5]), "n": 3}}, tmp_path / "saved", Writer)
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "merged.pt")
    torch.testing.assert_close(torch.load(tmp_path / "merged.pt"), {"a": {"w": GRID, "n": 3}})
    assert sum(file.stat().st_size for file in (tmp_path / "saved").iterdir()) < 2 * GRID.nbytes


def test_the_reader_takes_other_formats(place, path, tmp_path):
    torch.save(state_on("cpu"), path)
    torch.testing.assert_close(load_dcp(blank_on(place), Reader(path)), state_on(place))
    safetensors.torch.save_file({"a.w": GRID}, tmp_path / "model.safetensors")
    target = {"a": {"w": torch.zeros(48, 64, dtype=torch.half, device=place).t()}}
    assert_same(load_dcp(target, Reader(tmp_path))["a"]["w"], GRID.half())
    torch.save(module := torch.nn.Linear(2, 3), path)
    assert_same(load_dcp({"bias": torch.zeros(3)}, Reader(path))["bias"], module.bias)


def test_views_of_a_flat_buffer_are_saved_alone_and_without_copies(place, tmp_path, monkeypatch):
    flat = GRID.to(place).flatten()
    state = {"a": flat[5:11].view(2, 3), "b": flat[100], "c": flat.view(torch.uint8)[3:8]}
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "clone", None)
        (data,) = save_dcp(state, tmp_path, Writer).glob("*.distcp")
    assert data.stat().st_size < GRID.nbytes / 2
    blank = {name: torch.zeros_like(it) for name, it in state.items()}
    torch.testing.assert_close(load_dcp(blank, dcp.FileSystemReader(tmp_path)), state)


def test_a_tensor_that_could_not_be_loaded_is_not_saved(tmp_path):
    freed = GRID.clone()
    freed.untyped_storage().resize_(0)
    faults = {"has been freed": freed, "meta tensor": GRID.to("meta"), "to_dense": GRID.to_sparse()}
    for why, tensor in faults.items():
        with pytest.raises(dcp.CheckpointException, match=why):
            save_dcp({"v": GRID, "w": tensor}, tmp_path, Writer)
    assert os.listdir(tmp_path) == []


def test_targets_that_only_their_own_copy_can_fill(place, path):
    torch.save({"wrapper": GRID, "conjugate": GRID * 1j}, path)
    zeros = torch.zeros_like(GRID, device=place)
    target = {"wrapper": TwoTensor(zeros, zeros.clone()), "conjugate": zeros.cfloat().conj()}
    load_dcp(target, Reader(path))
    assert_same(target["wrapper"].a, GRID)
    assert_same(target["wrapper"].b, GRID)
    assert torch.equal(target["conjugate"].cpu(), GRID * 1j)


@pytest.mark.parametrize("saved", [GRID.numpy(), GRID.to_sparse(), GRID.tolist(), None])
def test_a_tensor_is_never_left_unfilled_in_silence(path, saved):
    torch.save({"w": saved}, path)
    with pytest.raises(ts.CheckpointError, match="'w' as something other than a dense tensor"):
        load_dcp({"w": torch.zeros_like(GRID)}, Reader(path))
    assert type(load_dcp({"w": None}, Reader(path))["w"]) is type(saved)


def test_a_distributed_checkpoints_number_replaces_a_tensor_as_in_pytorch(tmp_path):
    save_dcp({"step": 3}, tmp_path)
    for reader in (Reader, dcp.FileSystemReader):
        assert type(load_dcp({"step": torch.zeros(())}, reader(tmp_path))["step"]) is int


def test_fp8_is_decoded_with_its_scale_and_is_a_plain_float_without_one(path):
    weight, scale = (GRID / 100).to(torch.float8_e4m3fn), torch.tensor([3.0])
    torch.save({"a.weight": weight, "a.weight_scale_inv": scale, "b.weight": weight.clone()}, path)
    target = {"a.weight": torch.zeros_like(GRID), "b.weight": torch.zeros_like(GRID)}
    load_dcp(target, Reader(path))
    assert_same(target["a.weight"], weight.float() * 3)
    assert_same(target["b.weight"], weight.float())


def test_a_hugging_face_head_that_is_tied_to_its_embedding(place, tmp_path):
    safetensors.torch.save_file({"model.embed_tokens.weight": GRID}, tmp_path / "model.safetensors")
    weight = torch.zeros_like(GRID, device=place)
    target = {"model.embed_tokens.weight": weight, "lm_head.weight": weight}
    has_head = '"architectures": ["GPT2LMHeadModel"]'
    untied = "{" + has_head + ', "tie_word_embeddings": false}'
    for config in ("{", "[]", "{}", '{"architectures": ["GPT2Model"]}', untied):
        (tmp_path / "config.json").write_text(config)
        with pytest.raises(RuntimeError, match="Missing key.*lm_head.weight"):
            load_dcp(target, Reader(tmp_path))
    for config in ('{"tie_word_embeddings": true}', "{" + has_head + "}"):
        (tmp_path / "config.json").write_text(config)
        weight.zero_()
        assert_same(load_dcp(target, Reader(tmp_path))["lm_head.weight"], GRID)
    own_head = {"model.embed_tokens.weight": GRID, "text.lm_head.weight": -GRID}
    safetensors.torch.save_file(own_head, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="Missing key.*lm_head.weight"):
        load_dcp(target, Reader(tmp_path))


def test_a_head_is_not_tied_on_a_guess(tmp_path):
    safetensors.torch.save_file({"wte.weight": GRID}, tmp_path / "model.safetensors")
    target = {name: torch.zeros_like(GRID) for name in ("wte.weight", "lm_head.weight")}
    config, silent = tmp_path / "config.json", '{"architectures": ["LlamaForCausalLM"]'
    config.write_text(silent + "}")
    with pytest.raises(ts.CheckpointError, match="neither its config.json nor the model ties"):
        load_dcp(target, Reader(tmp_path))
    config.write_text(silent + ', "text_config": {"tie_word_embeddings": false}}')
    with pytest.raises(RuntimeError, match="Missing key.*lm_head.weight"):
        load_dcp(target, Reader(tmp_path))
    config.write_text(silent + ', "transformers_version": "4.38.0"}')
    assert_same(load_dcp(target, Reader(tmp_path))["lm_head.weight"], GRID)


def test_tied_tensors_need_one_value(place, tmp_path):
    other = GRID.clone()
    other[-1, -1] = 0
    save_dcp({"embed": GRID, "copy": GRID.double(), "head": other}, tmp_path)
    weight = torch.zeros_like(GRID, device=place)
    with pytest.raises(ts.CheckpointError, match="different values for 'embed' and 'head'"):
        load_dcp({"embed": weight, "head": weight.detach()}, Reader(tmp_path))
    assert not weight.any()
    assert_same(load_dcp({"embed": weight, "copy": weight}, Reader(tmp_path))["copy"], GRID)


def load_as_rank(rank, size, path):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        reader, planner, state = Reader(path), dcp.DefaultLoadPlanner(), {"own": torch.zeros(())}
        metadata = reader.read_metadata()
        planner.set_up_planner(state, metadata)
        reader.set_up_storage_reader(metadata, rank == 0, rank=rank)
        reader.read_data(planner.create_local_plan(), planner)
        return state["own"].item()
    finally:
        dist.destroy_process_group()


def test_a_rank_gets_its_own_values_and_never_anothers(tmp_path):
    save_without_collectives(tmp_path, 2, lambda rank: {"own": torch.tensor(rank + 5.0)})
    assert [load_as_rank(rank, 2, tmp_path) for rank in range(2)] == [5, 6]
    assert load_as_rank(0, 1, tmp_path / "__1.metadata") == 6
    for rank, size in ((0, 1), (2, 3)):
        with pytest.raises(ts.CheckpointError, match='differ in "own"'):
            load_as_rank(rank, size, tmp_path)
    for file in ("__1.metadata", "__1_0.distcp"):
        (tmp_path / file).unlink()
    with pytest.raises(ts.CheckpointError, match="rank 1 may never have finished"):
        load_as_rank(1, 2, tmp_path)


def test_fewer_ranks_load_what_the_saving_ranks_agree_on(tmp_path):
    save_without_collectives(tmp_path, 2, lambda rank: {"own": torch.tensor(5.0), "seed": rank})
    assert load_as_rank(0, 1, tmp_path) == 5
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ts.CheckpointError, match='differ in "seed"'):
        load_dcp({"seed": None}, Reader(tmp_path), planner=planner)


class Pickling(dcp.DefaultSavePlanner):
    def transform_object(self, item, value):
        if item.index.fqn == "step":
            return io.BytesIO(pickle.dumps(value))
        return super().transform_object(item, value)

    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        return plans, dataclasses.replace(metadata, planner_data={"codec": "pickle"})


class Recording(dcp.DefaultLoadPlanner):
    def load_bytes(self, item, value):
        self.original_state_dict[item.dest_index.fqn] = value.read()


@pytest.mark.filterwarnings("ignore:.*not what torch.save writes")
@pytest.mark.parametrize("extensions", [[], [ZStandard()]])
def test_a_planner_gets_the_bytes_that_were_stored(tmp_path, extensions):
    state = {"step": 7, "blob": b"abc", "pair": (1, torch.ones(2))}
    save_dcp(state, tmp_path, planner=Pickling(), _extensions=extensions)
    ours, theirs = (
        load_dcp(dict.fromkeys(state), reader(tmp_path), planner=Recording())
        for reader in (Reader, dcp.FileSystemReader)
    )
    assert (ours, pickle.loads(ours["step"])) == (theirs, 7)
    assert Reader(tmp_path).read_metadata().planner_data == {"codec": "pickle"}
    assert load_dcp({"blob": None}, Reader(tmp_path)) == {"blob": b"abc"}
    with pytest.raises(ts.CheckpointError, match="'step' in a form .* the planner that matches"):
        load_dcp({"step": None}, Reader(tmp_path))


@pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])
def test_the_metadata_is_what_pytorchs_reader_gives(tmp_path, writer):
    reader = Reader(save_dcp(state_on("cpu"), tmp_path, writer))
    ours, theirs = reader.read_metadata(), dcp.FileSystemReader(tmp_path).read_metadata()
    assert ours.storage_meta == dataclasses.replace(theirs.storage_meta, load_id=reader.load_id)
    assert ours.planner_data == theirs.planner_data


def test_the_reader_takes_urls(tmp_path):
    save_without_collectives(
        tmp_path / "b/own",
        2,
        lambda rank: {"w": only_box(Cut(GRID, [9], []), rank), f"n{rank}": rank},
    )
    (tmp_path / "b/hf").mkdir()
    safetensors.torch.save_file({"wte.weight": GRID}, tmp_path / "b/hf/model.safetensors")
    (tmp_path / "b/hf/config.json").write_text('{"tie_word_embeddings": true}')
    with Server(tmp_path) as server, loopback_environment(server.url):
        for folder, name in (("own", "w"), ("hf", "lm_head.weight")):
            reader = Reader(f"s3://b/{folder}", storage_options=server.options_for("s3"))
            assert_same(load_dcp({name: torch.zeros_like(GRID)}, reader)[name], GRID)
        reader = Reader("s3://b/own", storage_options=server.options_for("s3"))
        stored = load_dcp({"n1": None}, reader, planner=Recording())["n1"]
        assert torch.load(io.BytesIO(stored)) == 1


@pytest.mark.filterwarnings("ignore:.*only one rank's parts")
def test_one_ranks_file_fills_nothing(tmp_path):
    def state_of(rank):
        return {"w": DTensor.from_local(GRID, init_device_mesh("cpu", (2,)), [Shard(0)])}

    save_ranks(tmp_path, 2, state_of, "rank{rank}.pt")
    with pytest.raises(ts.CheckpointError, match="only one rank's part of 'w'"):
        load_dcp({"w": torch.zeros_like(GRID)}, Reader(tmp_path / "rank0.pt"))
    whole = load_dcp({"w": torch.zeros(128, 48)}, Reader(tmp_path))["w"]
    assert_same(whole, GRID.repeat(2, 1))


def test_a_failure_to_open_arrives_as_itself(path):
    reader = Reader(path)
    with pytest.raises(FileNotFoundError, match="model.pt"):
        load_dcp({"w": torch.zeros_like(GRID)}, reader)
    with pytest.raises(FileNotFoundError):
        reader.read_metadata()
    torch.save({"w": GRID}, path)
    assert_same(load_dcp({"w": torch.zeros_like(GRID)}, reader)["w"], GRID)


def test_a_planner_that_commits_a_temporary_tensor(tmp_path):
    class Negating(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return buffer

        def commit_tensor(self, item, tensor):
            self.lookup_tensor(item.dest_index).copy_(-tensor)

    buffer = torch.empty_like(GRID)
    save_dcp({"a": GRID, "b": GRID + 1}, tmp_path)
    target = {"a": torch.zeros_like(GRID), "b": torch.zeros_like(GRID)}
    load_dcp(target, Reader(tmp_path), planner=Negating())
    torch.testing.assert_close(target, {"a": -GRID, "b": -GRID - 1})


def test_a_value_that_needs_code_must_be_allowed(tmp_path):
    save_dcp({"args": argparse.Action(["-x"], "x"), "w": GRID}, tmp_path)
    target = {"args": None, "w": torch.zeros_like(GRID)}
    with pytest.raises(ts.CheckpointError, match=r"'args'.*allow=\['argparse.Action'\]"):
        load_dcp(target, Reader(tmp_path))
    assert not target["w"].any()
    assert load_dcp(target, Reader(tmp_path, allow=[argparse.Action]))["args"].dest == "x"


def test_the_reader_refuses_a_cast_that_loses_values(tmp_path):
    saved = torch.tensor([0.5, 1e5])
    save_dcp({"w": saved}, tmp_path)
    for dtype in (torch.float16, torch.int32):
        target = {"w": torch.zeros(2, dtype=dtype)}
        with pytest.raises(ts.LossyCastError, match="'w'"):
            load_dcp(target, Reader(tmp_path))
        assert_same(load_dcp(target, Reader(tmp_path, lossy_cast=True))["w"], saved.to(dtype))


def test_the_reader_verifies(tmp_path):
    (data,) = save_dcp({"w": GRID}, tmp_path, Writer).glob("*.distcp")
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)
    with pytest.raises(ts.CheckpointError, match="CRC-32.*left undefined: 'w'"):
        load_dcp({"w": torch.zeros_like(GRID)}, Reader(tmp_path))
    wrong = load_dcp({"w": torch.zeros_like(GRID)}, Reader(tmp_path, verify=False))["w"]
    assert (wrong != GRID).sum() == 1


def test_a_new_save_replaces_the_old_files_and_no_others(tmp_path):
    save_dcp({"w": GRID}, tmp_path)
    (tmp_path / "notes.txt").touch()
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for scale in (2, 3):
        before = ts.open(tmp_path)
        save_dcp({"w": GRID * scale}, tmp_path, Writer, planner)
        assert_same(before["w"], GRID * (scale - 1))
        assert_same(ts.load(tmp_path)["w"], GRID * scale)
        assert len(os.listdir(tmp_path)) == 3
    with pytest.raises(dcp.CheckpointException, match="FileExistsError.*overwrite is False"):
        save_dcp({"w": GRID}, tmp_path, Writer, overwrite=False)


def test_a_save_with_no_room_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(_data_files, "_BYTES_PER_FILE", 10_000)
    save_dcp({"w": GRID}, tmp_path, Writer)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(dcp.CheckpointException, match="File too large"):
            save_dcp({"w": GRID.repeat(9, 1), "v": GRID, "u": GRID}, tmp_path, Writer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(ts.load(tmp_path)["w"], GRID)


def test_files_that_a_failed_save_left_go_before_the_next_one_writes(tmp_path):
    class Looking(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            raise LookupError(sorted(os.listdir(tmp_path)))

    before = sorted(os.listdir(save_dcp({"w": GRID}, tmp_path, Writer)))
    (tmp_path / "__3_0-0123456789ab.distcp").touch()
    (tmp_path / ".tensorsmith-0123abcd.tmp").touch()
    os.utime(tmp_path / ".tensorsmith-0123abcd.tmp", (0, 0))
    with pytest.raises(dcp.CheckpointException) as failure:
        save_dcp({"w": GRID}, tmp_path, Writer, Looking())
    seen = failure.value.failures[0][0].args[0]
    assert [name for name in seen if not name.endswith(".tmp")] == before
    assert sorted(os.listdir(tmp_path)) == before


def test_a_save_whose_files_have_gone_replaces_nothing(tmp_path):
    class Robbed(Writer):
        def finish(self, metadata, results):
            (tmp_path / results[0][0].storage_data.relative_path).unlink()
            super().finish(metadata, results)

    save_dcp({"w": GRID}, tmp_path, Writer)
    with pytest.raises(dcp.CheckpointException, match="nothing was replaced"):
        save_dcp({"w": -GRID}, tmp_path, Robbed)
    assert_same(ts.load(tmp_path)["w"], GRID)


def test_saves_at_once_leave_one_of_them_whole(tmp_path):
    def save_often(step):
        for _ in range(25):
            try:
                state = {"a": GRID + step, "step": step}
                dcp.save(state, storage_writer=Writer(tmp_path, sync_files=False), no_dist=True)
            except dcp.CheckpointException as failure:
                failures.append(str(failure))
            loaded = ts.load(tmp_path, framework="torch")
            outcomes.append(torch.equal(loaded["a"], GRID + loaded["step"]))

    failures, outcomes = [], []
    save_dcp({"a": GRID, "step": 0}, tmp_path, Writer)
    threads = [threading.Thread(target=save_often, args=(step,)) for step in range(3)]
    with alone():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert outcomes == [True] * 75
    assert all("one save at a time" in failure for failure in failures)


@pytest.mark.parametrize("flattens", [True, False])
def test_async_save_keeps_the_values_at_the_call(place, tmp_path, flattens):
    class Late(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            assert has_changed.wait(60)
            return super().create_local_plan()

    def others():
        return {"conjugate": (GRID * 1j).to(place).conj(), "seen": {1}}

    has_changed, state = threading.Event(), state_on(place) | others()
    writer = pickle.loads(pickle.dumps(Writer("unused")))
    with alone():
        saving = dcp.async_save(
            state, checkpoint_id=tmp_path, storage_writer=writer, planner=Late(flattens)
        )
        for tensor in (state["model"]["whole"], state["half"], state["conjugate"].conj()):
            tensor.zero_()
        state["groups"][0]["betas"][1].zero_()
        state["groups"][0]["lr"] = 0
        state["seen"].add(2)
        has_changed.set()
        saving.result()
    loaded, wanted = ts.load(tmp_path, framework="torch"), state_on(place) | others()
    assert loaded.pop("seen") == wanted.pop("seen")
    torch.testing.assert_close(loaded, wanted, rtol=0, atol=0, check_device=False)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 6 * GRID.nbytes


def test_an_async_save_that_nobody_awaits_is_finished_or_fails_the_process(tmp_path):
    program = """
        import multiprocessing, os, sys, threading, torch, torch.distributed.checkpoint as dcp
        from tensorsmith.distributed import Writer
        os.chdir(sys.argv[1])
        class Late(dcp.DefaultSavePlanner):
            def create_local_plan(self):
                threading.main_thread().join(0.5)  # so that the program has ended
                return super().create_local_plan()
        def save(folder, planner=None):
            state = {"w": torch.ones(2)}
            return dcp.async_save(state, storage_writer=Writer(folder), planner=planner)
        open("file", "w").close()
        for work in (lambda: save("file"), lambda: save("file").exception()):
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            child.join()
            print(child.exitcode)
        save("last", Late())
        """
    assert run_python(program, tmp_path).split() == ["120", "0"]
    assert ts.load(tmp_path / "last")["w"].tolist() == [1, 1]


def test_load_needs_no_process_group(path):
    torch.save({"w": GRID}, path)
    assert_same(ts.distributed.load(path, framework="torch")["w"], GRID)
