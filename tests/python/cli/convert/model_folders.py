"""Makes the folders that `convert` is given, and reads those that it writes."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import assert_all_same

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"}


def make(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        elif name.endswith(".safetensors"):
            save_file(content, path)
        else:
            torch.save(content, path)


def files_in(folder):
    paths = [it for it in Path(folder).rglob("*") if it.is_file()]
    return {str(it.relative_to(folder)): it.read_bytes() for it in paths}


def config_in(folder):
    return json.loads(Path(folder, "config.json").read_bytes())


def cast(tensors, dtype=torch.bfloat16):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def assert_holds(file, wanted):
    got = load_file(file)
    assert got.keys() == wanted.keys()
    assert_all_same({name: got[name] for name in wanted}, wanted)


def lora(module, a, b, **settings):
    tensors = {f"base_model.model.{module}.lora_{k}.weight": v for k, v in (("A", a), ("B", b))}
    config = {"peft_type": "LORA", "r": len(a), "lora_alpha": 2 * len(a)} | settings
    return {"adapter_model.safetensors": tensors, "adapter_config.json": config}
