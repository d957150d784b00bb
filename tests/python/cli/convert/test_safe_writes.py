"""`convert` loses nothing when it replaces its source, meets another, or is killed."""

import os
import signal

import pytest
import tensorsmith as ts
import torch
from model_folders import CONFIG, assert_holds, cast, config_in, files_in, lora, make
from support import run_python
from tensorsmith._cli.convert import staging


def test_onto_itself_the_other_files_stay(command, weights):
    others = {"optimizer.pt": weights, "notes/a.txt": "a", ".git/HEAD": "main"}
    make("m", {"pytorch_model.bin": weights, "config.json": CONFIG, **others})
    os.chmod("m/pytorch_model.bin", 0o600)
    before = files_in("m")
    assert "lose lm_head.weight" in command("convert", "m", "m", "--select=model.*", status=2)
    assert files_in("m") == before
    command("convert", "m", "./m/", "--dtype=bf16")
    after = files_in("m")
    assert after.keys() == {"model.safetensors", "config.json", *others}
    assert all(after[name] == before[name] for name in others)
    assert os.stat("m/model.safetensors").st_mode & 0o777 == 0o600
    assert_holds("m/model.safetensors", cast(weights))
    assert config_in("m")["dtype"] == "bfloat16"


def test_onto_itself_nothing_is_lost(command, weights):
    saved = {"model": weights, "optimizer": {"exp_avg": weights}, "epoch": 3}
    make("a", {"pytorch_model.bin": saved, "config.json": CONFIG})
    assert "optimizer" in command("convert", "a", "a", status=2)
    make("b", {"last.pt": saved, "config.json": CONFIG})
    before = files_in("b")
    command("convert", "b", "b")
    assert files_in("b").items() > before.items()
    assert_holds("b/model.safetensors", weights)
    make("c", {"model.safetensors": weights, "pytorch_model.bin": weights})
    make("tuned", lora("lm_head", torch.ones(1, 4), torch.ones(9, 1)))
    assert "pytorch_model.bin" in command("convert", "c", "c", "--lora=tuned", status=2)
    make("d", {"model.safetensors": weights})
    os.symlink("../c", "d/2_Dense")
    assert "outside" in command("convert", "d", "d", "--dtype=bf16", status=2)


def test_two_converts_do_not_share_a_destination(command, weights):
    make("m", {"model.safetensors": weights})
    with staging.Stage("out", is_source=False).opened():
        assert "another convert" in command("convert", "m", "out", status=2)


KILLED = """
import os, shutil, signal, sys
from tensorsmith._cli import main

def convert(copy, lives):
    def killing(call):
        def counted(*arguments, **options):
            nonlocal lives
            if (lives := lives - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)
        return counted
    os.chdir(shutil.copytree("start", copy))
    os.rename, os.unlink = killing(os.rename), killing(os.unlink)
    os._exit(main(sys.argv[1:]))

for lives in range(99):
    if (child := os.fork()) == 0:
        convert(f"killed-{lives}", lives)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(status, flush=True)
    if status >= 0:
        break
"""


@pytest.mark.parametrize("destination", ["out", "m"])
def test_a_kill_at_any_step_leaves_no_mixture(command, weights, destination, tmp_path):
    make("start/m", {"config.json": CONFIG, "2_Dense/model.safetensors": weights})
    ts.save(weights, "start/m/model.safetensors", max_shard_size=250)
    make("start/a", lora("lm_head", torch.ones(1, 4), torch.ones(9, 1)))
    arguments = ["convert", "m", destination, "--lora=a", "--dtype=bf16", "--max-shard-size=150"]
    *kills, last = map(int, run_python(KILLED, *arguments).split())
    assert set(kills) == {-signal.SIGKILL} and last == 0
    old = files_in(f"start/{destination}")
    new = files_in(f"killed-{len(kills)}/{destination}")
    assert new != old
    for number in range(len(kills)):
        os.chdir(tmp_path / f"killed-{number}")
        seen = {k: v for k, v in files_in(destination).items() if not k.startswith(".")}
        if seen not in (old, new):
            assert destination == "m"
            with pytest.raises(ts.CheckpointError):
                ts.load("m")
        if seen != new:
            command(*arguments)
            assert files_in(destination) == new
            assert sorted(os.listdir()) == sorted({"a", "m", destination})
