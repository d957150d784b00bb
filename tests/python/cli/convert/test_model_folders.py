"""`convert` to a folder. tests/libraries has what transformers and peft then make of it."""

import os
import shutil
from pathlib import Path

import pytest
import tensorsmith as ts
import torch
from model_folders import CONFIG, assert_holds, cast, config_in, files_in, lora, make
from quantized_models import SCHEMES, two_layers, write_gguf, write_model
from safetensors import safe_open


def test_a_snapshot_of_the_cache_becomes_real_files(command, weights):
    config = CONFIG | {"text_config": {"torch_dtype": "float32"}}
    make(
        "blobs", {"pytorch_model.bin": weights, "config.json": config, "tokenizer.model": "pieces"}
    )
    os.makedirs("snapshots/1")
    for name in (blobs := files_in("blobs")):
        os.symlink(f"../../blobs/{name}", f"snapshots/1/{name}")
    command("convert", "snapshots/1", "deep/Model-0.5B", "--dtype=bf16", "--metadata=by=a=b")
    out = Path("deep/Model-0.5B")
    assert files_in(out).keys() == {"config.json", "model.safetensors", "tokenizer.model"}
    assert not any(it.is_symlink() for it in out.iterdir())
    assert config_in(out) == CONFIG | {
        "dtype": "bfloat16",
        "text_config": {"torch_dtype": "bfloat16"},
    }
    assert_holds(out / "model.safetensors", cast(weights))
    assert safe_open(out / "model.safetensors", "pt").metadata()["by"] == "a=b"
    assert "Hugging Face cache" in command("convert", "snapshots/1", "snapshots/1", status=2)
    os.remove("blobs/tokenizer.model")
    assert "tokenizer.model" in command("convert", "snapshots/1", "other", status=2)
    assert files_in("blobs").items() < blobs.items()
    assert sorted(os.listdir()) == ["blobs", "deep", "snapshots"]


def test_what_the_destination_is(command, weights):
    make("m", {"model.safetensors": weights, "config.json": CONFIG})
    make(".", {"lone.pt": weights, "full/notes.txt": "mine", "taken": "mine"})
    os.mkdir("empty", 0o700)
    for source, destination in (("m", "a"), ("lone.pt", "b/"), ("m/model.safetensors", "empty")):
        command("convert", source, destination)
        assert_holds(f"{destination}/model.safetensors", weights)
    assert files_in("empty").keys() == files_in("m").keys()
    assert os.stat("empty").st_mode & 0o777 == 0o700
    assert files_in("b").keys() == {"model.safetensors"}
    command("convert", "lone.pt", "c")
    assert "config.json" in command("convert", "m", "d.pt")
    assert os.path.isfile("c") and os.path.isfile("d.pt")
    before = files_in(".")
    assert "not empty" in command("convert", "m", "full", status=2)
    assert "is a file" in command("convert", "m", "taken", status=2)
    assert files_in(".") == before
    os.mkdir("here")
    os.chdir("here")
    command("convert", "../m", ".")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_one_shard_is_no_model(command, weights):
    make("m", {"config.json": CONFIG})
    ts.save(weights, "m/model.safetensors", max_shard_size=150)
    assert "only a part" in command("convert", "m/model-00001-of-00003.safetensors", "a/", status=2)
    command("convert", "m/model.safetensors.index.json", "a/")
    assert files_in("a").keys() == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("setting", [True, False, None])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_head_is_written_once_only_if_it_is_tied_and_equal(command, weights, setting, is_equal):
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-1, -1] += not is_equal
    config = CONFIG | ({} if setting is None else {"tie_word_embeddings": setting})
    make("m", {"model.safetensors": weights, "config.json": config})
    command("convert", "m", "out")
    if setting and is_equal:
        del weights["lm_head.weight"]
    assert_holds("out/model.safetensors", weights)
    assert config_in("out").get("tie_word_embeddings") == (setting and is_equal)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_config_is_quantized_if_the_weights_are(command, scheme):
    stored, wanted = two_layers(scheme)
    write_model(Path("m"), stored, SCHEMES[scheme][1], model_type="llama")
    command("convert", "m", "same")
    assert files_in("same")["config.json"] == files_in("m")["config.json"]
    assert_holds("same/model.safetensors", stored)
    make("m", {"quantize_config.json": {}})
    make(".", {"trained.pt": wanted})
    for source, options in (("m", ["--dequantize"]), ("trained.pt", ["--like", "m"])):
        command("convert", source, f"from-{source}/", *options)
        assert files_in(f"from-{source}").keys() == {"config.json", "model.safetensors"}
        assert config_in(f"from-{source}") == {"model_type": "llama", "dtype": "float32"}
        assert_holds(f"from-{source}/model.safetensors", wanted)
    assert "--dequantize" in command("convert", "m", "m", "--dtype=fp32", status=2)
    command("convert", "m", "m", "--dequantize")
    assert files_in("m") == files_in("from-m")


def test_further_weights_are_converted_and_a_trainers_files_are_named(command, weights):
    dense, projector = {"linear.weight": torch.randn(3, 4)}, {"w": torch.randn(5), "n": 3}
    carried = {
        "config.json": CONFIG,
        "1_Pooling/config.json": {},
        "merges.bin": "a b",
        "args.pt": {"lr": 1},
    }
    left = {
        "optimizer.pt": dense,
        "rng_state_0.pth": dense,
        "checkpoint-5/model.safetensors": dense,
    }
    left |= {"pytorch_model.bin": weights, "onnx/model.onnx": "graph", "latest": "tag"}
    left |= {"tag/mp_rank_00_model_states.pt": dense, "zero_to_fp32.py": "code"}
    further = {"2_Dense/pytorch_model.bin": dense, "projector.bin": projector}
    make("m", {"model.safetensors": weights, ".git/HEAD": "", **carried, **left, **further})
    said = command("convert", "m", "out", "--dtype=fp16", "--keep-dtype=2_Dense.*")
    assert all(name.partition("/")[0] in said for name in left)
    written = {"model.safetensors", "2_Dense/model.safetensors", "projector.bin"}
    assert files_in("out").keys() == {*carried, *written}
    assert_holds("out/2_Dense/model.safetensors", dense)
    got = torch.load("out/projector.bin")
    assert got["n"] == 3 and torch.equal(got["w"], projector["w"].half())
    said = command("convert", "m", "one.safetensors", status=2)
    assert "projector.bin" in said and "2_Dense" in said and "args.pt" not in said
    command("convert", "m/model.safetensors", "one.safetensors")


def test_a_pipeline_and_its_variants(command):
    unet, vae = {"conv.weight": torch.randn(3, 4)}, {"conv.weight": torch.randn(2).half()}
    index = {name: ["diffusers", "Model"] for name in ("unet", "vae")}
    name = "diffusion_pytorch_model{}.safetensors".format
    files = {"model_index.json": index | {"scheduler": ["diffusers", "Scheduler"]}}
    files |= {"scheduler/scheduler_config.json": {}, "unet/config.json": {}, "vae/config.json": {}}
    files |= {f"unet/{name('')}": unet, f"unet/{name('.fp16')}": cast(unet, torch.half)}
    make("m", files | {f"vae/{name('.fp16')}": vae})
    command("convert", "m", "same")
    assert files_in("same").keys() == files_in("m").keys()
    assert f"unet/{name('.fp16')}" in command("convert", "m", "out", "--dtype=bf16")
    assert_holds(f"out/unet/{name('')}", cast(unet))
    assert_holds(f"out/vae/{name('')}", cast(vae))
    assert "scheduler_config.json" in command("convert", "m", "one.safetensors")
    assert "component" in command("convert", "m", "new", "--select=unet.*", status=2)
    os.remove(f"m/vae/{name('.fp16')}")
    assert "vae" in command("convert", "m", "new", status=2)
    assert not os.path.exists("new")


def test_gguf_keeps_its_names(command):
    os.mkdir("m")
    wanted = write_gguf(Path("m/tiny.gguf"))
    command("convert", "m", "out")
    assert files_in("out").keys() == {"model.safetensors"}
    assert_holds("out/model.safetensors", wanted)


def test_whose_side_files_win(command, weights):
    make("base", {"model.safetensors": weights, "config.json": CONFIG, "LICENSE": "base"})
    make("base", {"tokenizer.json": "base", "vocab.json": "base"})
    make(
        "run", {"model_world_size_1.pt": weights, "tokenizer.json": "run", "config.json": {"lr": 1}}
    )
    make("tuned", lora("lm_head", torch.ones(1, 4), torch.ones(9, 1)) | {"tokenizer.json": "tuned"})
    for options, tokenizer in (([], b"run"), (["--lora=tuned"], b"tuned")):
        command("convert", "run", "out", "--like=base", *options)
        files = files_in("out")
        assert files.keys() == {"model.safetensors", "config.json", "LICENSE", "tokenizer.json"}
        assert files["tokenizer.json"] == tokenizer and config_in("out") == CONFIG
        shutil.rmtree("out")
    assert "over run/config.json" in command("convert", "run", "run", "--like=base", status=2)
    make("verl", {"model.pt": weights, "huggingface/config.json": CONFIG})
    command("convert", "verl", "out")
    assert files_in("out").keys() == {"model.safetensors", "config.json"}


def test_a_path_that_does_not_open_gets_a_remedy(command, weights):
    assert "write hf://owner/gpt-1.5" in command("convert", "owner/gpt-1.5", "out", status=2)
    assert "hf://" not in command("inspect", "typo/model.pt", status=2)
    for step in (9, 10):
        with ts.CheckpointManager("run").save(step) as folder:
            torch.save(weights, f"{folder}/state.pt")
        make(f"hf/checkpoint-{step}", {"model.safetensors": weights, "trainer_state.json": {}})
    make("hf/checkpoint-11", {"model.safetensors": weights})
    for arguments, latest in {
        "inspect run": "run/step-10",
        "convert run out": "run/step-10",
        "convert hf out.pt": "hf/checkpoint-10",
        "convert run/step-9 out --lora hf": "hf/checkpoint-10",
    }.items():
        assert command(*arguments.split(), status=2).endswith(f"{latest}\n")
