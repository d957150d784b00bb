"""An FSDP2 model and its Adam state, saved by four ranks under torchrun."""

import subprocess
import sys

import fsdp_job
import pytest
import tensorsmith as ts
import torch


def torchrun(ranks, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    subprocess.run([*launch, *options, fsdp_job.__file__, *arguments], check=True, timeout=900)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    torchrun(4, "save", folder)
    return folder


@pytest.mark.parametrize("ranks", [2, 3])
def test_it_loads_on_fewer_ranks(folder, ranks):
    torchrun(ranks, "load", folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_it_loads_into_a_plain_model(folder):
    fsdp_job.load(folder, prepare=lambda model: model)


@pytest.mark.parametrize("name", [*fsdp_job.SAVES[:-1], "ranks"])
def test_load_gives_it_whole(folder, name):
    fsdp_job.assert_equal(
        ts.load(folder / name, framework="torch"), torch.load(folder / "whole.pt")
    )


@pytest.mark.parametrize("name", ["ours by rank", "theirs by rank"])
def test_only_what_the_ranks_agree_on_is_given(folder, name):
    with pytest.raises(ts.CheckpointError, match='differ in "rank"'):
        ts.load(folder / name)
    wanted = torch.load(folder / "whole.pt")["model"]
    with ts.open(folder / name, framework="torch") as file:
        fsdp_job.assert_equal({key: file[f"model.{key}"] for key in wanted}, wanted)


@pytest.mark.filterwarnings("ignore:.*records neither its ranks")
@pytest.mark.parametrize("name", ["parts", "merged parts", "merged parts/sharded"])
def test_the_hugging_face_writers_files(folder, name):
    wanted = torch.load(folder / "whole.pt")["model"]
    fsdp_job.assert_equal(ts.load(folder / name, framework="torch"), wanted)


def test_rank_files_of_fsdp_over_tensor_parallelism(folder):
    loaded = ts.load(folder / "two dimensions", framework="torch")
    fsdp_job.assert_equal(loaded, fsdp_job.network(0).state_dict())
