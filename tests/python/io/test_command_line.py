import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.torch
import tensorsmith as ts
import torch
from samples import Config
from support import DEVICES, assert_same, tagged
from tensorsmith._cli import main

WEIGHT = torch.arange(6.0).view(2, 3)
STATE = {
    "model": {"fc.weight": WEIGHT, "fc.row": WEIGHT[1], "steps": torch.tensor(2**60)},
    "config": Config("net"),
}


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        output = capsys.readouterr()
        return output.out + output.err

    return run


def test_inspect_shows_a_tree_and_json(command, path):
    path.write_bytes(tagged(STATE, "cuda:3"))
    assert command("inspect", path).splitlines() == [
        f"{path}: zip, 3 tensors, 32 B",
        "  model",
        "    fc",
        "      weight  [2, 3]  float32  24 B  cuda:3",
        "      row     [3]     float32  12 B  cuda:3  shares storage with model.fc.weight",
        "    steps     []      int64    8 B   cuda:3",
        "Named by the file, and never imported:",
        "  samples.Config",
    ]
    assert json.loads(command("inspect", "--json", path))["tensors"][1] == {
        "name": "model.fc.row",
        "shape": [3],
        "dtype": "float32",
        "bytes": 12,
        "device": "cuda:3",
        "shares_storage_with": "model.fc.weight",
    }


def test_names_cannot_put_control_characters_on_the_terminal(command, tmp_path):
    name = "\x1b[2J\x9b\u202e\r\x7f"
    first, second = tmp_path / "first.safetensors", tmp_path / "second.pt"
    ts.save({name: ts.zeros(1)}, first, metadata={name: name})
    ts.save([ts.Opaque(name, name), ts.ones(1)], second)
    output = (
        command("inspect", first) + command("inspect", second) + command("inspect", "--json", first)
    )
    output += command("verify", first, status=1) + command("diff", first, second, status=1)
    first.write_bytes(first.read_bytes()[:-1])
    output += command("inspect", first, status=2)
    assert output.replace("\n", "").isprintable()


def test_verify_finds_damage_and_bad_values(command, path):
    torch.save({"w": WEIGHT, "bias": torch.zeros(2), "huge": torch.ones(1).expand(2**40)}, path)
    assert "bias: all zero\nOK" in command("verify", path)
    command("verify", "--strict", path, status=1)
    path.write_bytes(path.read_bytes().replace(WEIGHT.numpy().tobytes(), bytes(24)))
    assert "record data/0 has CRC-32" in command("verify", path, status=1)
    torch.save({"w": torch.tensor([float("nan"), -float("inf"), float("inf")]).bfloat16()}, path)
    assert "w: 1 NaN, 2 Inf" in command("verify", path, status=1)


def test_convert_between_formats(command, path, tmp_path):
    path.write_bytes(tagged(STATE, "cuda:3"))
    flat = tmp_path / "out" / "model.safetensors"
    flat.parent.mkdir()
    command(
        "convert", path, flat, "--dtype=bfloat16", "--select=model.fc.*", "--strip-prefix=model."
    )
    converted = safetensors.torch.load_file(flat)
    assert converted.keys() == {"fc.weight", "fc.row"}
    assert_same(converted["fc.row"], WEIGHT[1].bfloat16())
    command("convert", path, flat, "--max-shard-size=0.02KB")
    assert len(list(flat.parent.glob("model-*-of-00002.safetensors"))) == 2
    assert "All 3 tensors match" in command("diff", path, flat.parent)
    command("convert", path, path, "--device=mps")
    assert ts.open(path).get_slice("model.steps").location == "mps"
    assert torch.load(path, "cpu", weights_only=False)["config"] == Config("net")


def test_diff_reports_each_kind_of_difference(command, tmp_path):
    first, second = tmp_path / "a.pt", tmp_path / "b.pt"
    nan = torch.tensor([float("nan")])
    torch.save(
        {
            "gone": WEIGHT,
            "shape": WEIGHT,
            "value": WEIGHT,
            "big": torch.tensor(2**60),
            "nan": nan,
            "same": nan,
        },
        first,
    )
    torch.save(
        {
            "shape": WEIGHT.T,
            "value": WEIGHT.half() + 0.25,
            "big": torch.tensor(2**60 + 1),
            "nan": torch.ones(1),
            "same": nan,
        },
        second,
    )
    assert command("diff", first, second, status=1).splitlines() == [
        f"gone: only in {first}",
        "shape: shape [2, 3] against [3, 2]",
        "value: dtype float32 against float16; largest difference 0.25",
        "big: largest difference 1",
        "nan: largest difference inf",
        "5 tensors differ",
    ]


def test_errors_are_one_line(command, path):
    assert command("inspect", path, status=2).count("\n") == 1
    ts.save(STATE, path)
    for option in ("--dtype=int8", "--select=nothing", "--max-shard-size=1GB", "--device=a b"):
        output = command("convert", path, path.with_name("out.pt"), option, status=2)
        assert (output.startswith("tensorsmith: "), output.count("\n")) == (True, 1)
    assert list(path.parent.iterdir()) == [path]


def test_a_closed_pipe_is_not_an_error_message(path):
    ts.save([ts.ones(1)] * 9, path)
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run(
        [sys.executable, "-m", "tensorsmith", "inspect", path],
        stdout=write_end,
        stderr=subprocess.PIPE,
        check=False,
    )
    assert (done.returncode, done.stderr) == (141, b"")


def test_doctor_passes_and_can_fail(command, monkeypatch):
    report = command("doctor")
    assert report.count("  fill              ok") >= len(DEVICES)
    assert ("not Apple hardware" in report) == ts.mps.is_simulated()
    monkeypatch.setattr(ts.Tensor, "exp", lambda self: self + len(calls.append(1) or calls))
    calls = []
    assert "element-wise      FAILED" in command("doctor", status=1)


def test_finding_no_tensors_is_never_success(command, path):
    torch.save({"epoch": 1}, path)
    assert "no tensor" in command("verify", path, status=1)
    assert "neither file holds a tensor" in command("diff", path, path, status=1)
    assert "no tensor" in command("convert", path, path.with_name("out.safetensors"), status=2)
    assert list(path.parent.iterdir()) == [path]


def test_what_is_not_carried_over_compared_or_cast_is_named(command, path):
    other = path.with_name("out.safetensors")
    state = {"w": WEIGHT, "losses": [0.5] * 999, "config": Config("net", np.ones(1))}
    torch.save(state, path)
    assert "not carried over: losses.*, config.name\n" in command("convert", path, other)
    assert f"only {path} has them: losses.*, config.name\n" in command("diff", path, other)
    said = command("convert", path, other.with_suffix(".pt"), "--dtype=float16")
    assert "an object's own arrays: config.weights\n" in said
    torch.save(state | {"config": Config("other", np.ones(1))}, other)
    assert "config.name: 'net' against 'other'" in command("diff", path, other, status=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_convert_writes_a_torchscript_modules_state_dict(command, path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.jit.script(model).save(path)
    assert "code is not carried over" in command("convert", path, path.with_name("state.pt"))
    model.load_state_dict(torch.load(path.with_name("state.pt"), weights_only=True))
    assert "lose its code" in command("convert", path, path, status=2)
    assert_same(torch.jit.load(path)(WEIGHT.T), model(WEIGHT.T))


def test_commands_read_a_pipe(command, path, tmp_path):
    torch.save({"w": WEIGHT}, path)
    os.mkfifo(pipe := tmp_path / "pipe")
    for arguments in (["verify", pipe], ["diff", pipe, path], ["convert", pipe, path]):
        writer = threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()])
        writer.start()
        command(*arguments)
        writer.join()
