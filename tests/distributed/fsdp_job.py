"""Under torchrun: saves or loads a sharded model and its Adam state, in every way.

Usage: fsdp_job.py save|load FOLDER
"""

import multiprocessing
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensorsmith.distributed import Reader, Writer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SAVES = ["theirs", "ours", "ours in a thread", "ours in a process", "ours by rank"]
READERS = [Reader, dcp.FileSystemReader]


def network(seed):
    """Its sizes divide by no number of ranks, and its last layer leaves some with nothing."""
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(7, 16), torch.nn.Linear(16, 13), torch.nn.Linear(13, 1)
    )


def trained(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * steps)
    for _ in range(steps):
        model(torch.randn(5, 7)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def sharded(model, mesh=None):
    for part in (*model, model):
        fully_shard(part, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def split_by_tensor(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def gathered(state):
    return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, state)


def assert_equal(got, wanted):
    """Bit for bit. The groups hold names, which assert_close does not take."""
    if "optimizer" in wanted:
        assert got["optimizer"]["param_groups"] == wanted["optimizer"]["param_groups"]
        got, wanted = ((it["model"], it["optimizer"]["state"]) for it in (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def save(folder):
    state = state_of(*trained(sharded(network(0)), 2))
    whole = gathered(state)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "theirs"))
    dcp.save(state, storage_writer=Writer(folder / "ours"))
    for kind in dcp.state_dict_saver.AsyncCheckpointerType:
        writer = Writer(folder / f"ours in a {kind.value}")
        dcp.async_save(state, storage_writer=writer, async_checkpointer_type=kind).result()

    own = state | {"rank": dist.get_rank()}
    for name, writer in (("ours by rank", Writer), ("theirs by rank", dcp.FileSystemWriter)):
        dcp.save(own, storage_writer=writer(folder / name), use_collectives=False)
        for reader in READERS:
            other = state_of(*trained(sharded(network(1)), 1)) | {"rank": None}
            dcp.load(other, storage_reader=reader(folder / name))
            assert other["rank"] == dist.get_rank()
            assert_equal(gathered(other), whole)

    for name, merges in (("parts", False), ("merged parts", True)):
        writer = dcp.HuggingFaceStorageWriter(
            str(folder / name), save_distributed=True, enable_consolidation=merges
        )
        dcp.save(state["model"], storage_writer=writer)
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(state, folder / "ranks" / f"rank{dist.get_rank()}.pt")

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    both = sharded(split_by_tensor(network(0), mesh["tensor"]), mesh["data"]).state_dict()
    (folder / "two dimensions").mkdir(exist_ok=True)
    torch.save(both, folder / "two dimensions" / f"rank{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        torch.save(whole, folder / "whole.pt")
        safetensors.torch.save_file(whole["model"], folder / "whole.safetensors")


def load(folder, prepare=sharded):
    whole = torch.load(folder / "whole.pt")
    pairs = [(name, reader) for name in SAVES[:-1] for reader in READERS]
    for name, reader in [*pairs, (SAVES[-1], Reader), ("ranks", Reader), ("whole.pt", Reader)]:
        model, optimizer = trained(prepare(network(1)), 1)
        state = state_of(model, optimizer)
        dcp.load(state, storage_reader=reader(folder / name))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_equal(gathered(state_of(model, optimizer)), whole)

    models = [prepare(network(1))]
    if dist.is_initialized():
        models.append(
            split_by_tensor(network(1), init_device_mesh("cpu", (dist.get_world_size(),)))
        )
    for model in models:
        dcp.load(model.state_dict(), storage_reader=Reader(folder / "whole.safetensors"))
        assert_equal(gathered(dict(model.state_dict())), whole["model"])


if __name__ == "__main__":
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    dist.init_process_group("gloo")
    {"save": save, "load": load}[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down
    # aborts the process, with or without tensorsmith. So the job ends without that shutdown.
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)
