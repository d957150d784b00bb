"""`convert` finds the model in a trainer's file, and gives its tensors the model's names."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from model_folders import CONFIG, assert_holds, cast, config_in, make
from safetensors.torch import load_file


@pytest.mark.parametrize("options", [["--like=base"], []], ids=["like", "its own config"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "llm.", "model._orig_mod."])
def test_the_model_is_found_in_a_trainers_file(command, weights, prefix, options):
    make(
        "base", {"model.safetensors": cast(weights), "config.json": CONFIG | {"dtype": "bfloat16"}}
    )
    model = {prefix + name: tensor for name, tensor in weights.items()}
    saved = {
        "state_dict": model,
        "optimizer_states": [{"exp_avg": weights}],
        "step": torch.tensor(3),
    }
    make("run", {"last.ckpt": saved} | ({} if options else {"config.json": config_in("base")}))
    assert "optimizer_states" in command("convert", "run", "out", *options)
    assert_holds("out/model.safetensors", weights)
    assert config_in("out") == CONFIG
    make("run", {"last.ckpt": saved | {"ema": cast(model)}})
    assert "--select" in command("convert", "run", "new", *options, status=2)
    command("convert", "run", "new", "--select=ema.*", *options)
    assert_holds("new/model.safetensors", cast(weights))


@pytest.mark.parametrize("destination", ["out", "out.safetensors"])
@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.layers.0.q_proj.weight", None, "lacks model.layers.0.q_proj.weight"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
        ("v_head.weight", torch.ones(4), "also has v_head.weight"),
        ("lm_head.weight", torch.ones(10, 4), "[10, 4], not [9, 4]"),
    ],
)
def test_like_refuses_what_would_not_load(command, weights, name, tensor, cause, destination):
    make(
        "base",
        {"model.safetensors": weights, "config.json": CONFIG | {"tie_word_embeddings": False}},
    )
    torch.save({k: v for k, v in (weights | {name: tensor}).items() if v is not None}, "a.pt")
    assert cause in command("convert", "a.pt", destination, "--like=base", status=2)
    assert sorted(os.listdir()) == ["a.pt", "base"]


def test_renames_apply_in_order(command, weights):
    torch.save(weights, "a.pt")
    renames = [
        r"--rename-regex=layers\.(\d+)(?=\.q)=h\1",
        "--rename=h0.=first.",
        "--rename-regex=^lm_=",
    ]
    command("convert", "a.pt", "b.safetensors", "--strip-prefix=model.", *renames)
    names = ["embed_tokens.weight", "first.q_proj.weight", "head.weight"]
    assert_holds("b.safetensors", dict(zip(names, weights.values(), strict=True)))
    assert "no name" in command("convert", "a.pt", "c.pt", "--rename-regex=^q=k", status=2)
    assert "both" in command("convert", "a.pt", "c.pt", "--rename-regex=.+=w", status=2)
    assert "safetensors" in command("convert", "a.pt", "c.pt", "--metadata=a=b", status=2)


BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
ENCODER = ["embeddings.word.weight", "encoder.layer.0.weight"]
CLASSIFIER = [*(f"bert.{it}" for it in ENCODER), "classifier.weight"]
UNET = ["conv_in.weight", "down_blocks.0.weight"]


def save_as_lightning(config, held, beside=()):
    """Returns the tensors of the model that has the prefix and names in `held`."""
    prefix, names = held
    model = {name: torch.randn(2, 3) for name in names}
    state = {prefix + k: v for k, v in model.items()} | {it: torch.ones(3) for it in beside}
    key = f"ModelCheckpoint{dict.fromkeys(['monitor', 'mode', 'every_n_train_steps'], 0.5)}"
    callback = {"kth_value": torch.ones(()), "dirpath": "a", "best_model_path": "b"}
    rest = {"pytorch-lightning_version": "2.5", "callbacks": {key: callback}}
    torch.save({"state_dict": state, **rest}, "a.ckpt")
    make("cfg", {"config.json": config})
    return model


def written(folder):
    return next(Path(folder).glob("*.safetensors"))


@pytest.mark.parametrize(
    ("config", "held"),
    [
        (BERT, ("net.", CLASSIFIER)),
        (BERT, ("model.", ENCODER)),
        (BERT, ("", CLASSIFIER)),
        ({"model_type": "new"}, ("thing.", ["a.weight", "b.weight"])),
        (BERT | {"model_type": "roberta"}, ("bert.", ENCODER)),
        ({"model_type": "camembert"}, ("", [*(f"roberta.{it}" for it in ENCODER), "lm_head.bias"])),
        ({"architectures": ["GPT2LMHeadModel"]}, ("model.", ["wte.weight", "h.0.weight"])),
        (
            {"model_type": "whisper"},
            ("asr.", ["encoder.conv1.weight", "decoder.embed_tokens.weight"]),
        ),
        ({"model_type": "clip"}, ("m.", ["text_model.embeddings.w", "vision_model.embeddings.w"])),
        ({"_class_name": "UNet2DModel"}, ("unet.", UNET)),
        ({"_class_name": "AutoencoderKL"}, ("vae.", ["encoder.conv_in.w", "decoder.conv_in.w"])),
    ],
)
def test_a_lightning_modules_attribute_is_removed(command, config, held):
    model = save_as_lightning(config, held, ["loss.weight"])
    said = command("convert", "a.ckpt", "out", "--like=cfg")
    assert_holds(written("out"), model)
    assert "state_dict.loss.weight" in said
    assert "callbacks.ModelCheckpoint*" in said and "monitor" not in said


@pytest.mark.parametrize(
    ("config", "held", "beside"),
    [
        (BERT, ("net.", CLASSIFIER), ["head.weight"]),
        (BERT, ("model._orig_mod.", CLASSIFIER), ["mean"]),
        (BERT, ("encoder.", ENCODER), ["classifier.weight"]),
        (BERT, ("model.", ENCODER), ["classifier.weight"]),
        ({"_class_name": "UNet2DModel"}, ("unet.", UNET), ["vae.quant_conv.weight"]),
        ({"model_type": "new"}, ("thing.", ["a.weight", "b.weight"]), ["head.weight"]),
        ({"model_type": "new"}, ("model.", ["a.weight", "b.weight"]), ["head.weight"]),
    ],
)
def test_a_doubtful_prefix_is_refused_with_options_that_work(command, config, held, beside):
    model = save_as_lightning(config, held, beside)
    said = command("convert", "a.ckpt", "out", "--like=cfg", status=2)
    assert all(name in said for name in beside) and not os.path.exists("out")
    options = re.search(r"pass ((--select \S+ )?--strip-prefix \S+\.)[,.] ", said)[1]
    command("convert", "a.ckpt", "out", "--like=cfg", *shlex.split(options))
    assert_holds(written("out"), model)
    names = {held[0] + name: tensor for name, tensor in model.items() if "_orig" not in held[0]}
    make("m", {"model.safetensors": (names := names or model), "config.json": config})
    command("convert", "m", "same")
    assert_holds(written("same"), names)


@pytest.mark.parametrize("destination", ["out/", "out/model.safetensors"])
def test_a_pickled_module_becomes_its_state_dict(command, destination):
    model = torch.nn.Sequential(*(torch.nn.Conv1d(1, 1, 1) for _ in range(3)))
    model[0].register_buffer("cache", torch.ones(2), persistent=False)
    torch.save({"ema": model, "ema_decay": torch.ones(2)}, "a.pt")
    said = command("convert", "a.pt", destination, "--select=ema.*", "--strip-prefix=ema")
    assert_holds("out/model.safetensors", model.state_dict())
    assert "state_dict(): ema.0.cache;" in said
    assert not re.search(r"not carried over:.*ema\.(\d\.)?\*", said)
    command("convert", "a.pt", "b.safetensors", "--select=*", "--select=ema.0.cache")
    assert "ema.0.cache" in load_file("b.safetensors")
    command("convert", "a.pt", "b.pt")
    assert torch.load("b.pt", weights_only=False)["ema"][0].cache.tolist() == [1, 1]
    assert "empty part" in command("convert", "a.pt", "c.pt", "--rename=ema=", status=2)
