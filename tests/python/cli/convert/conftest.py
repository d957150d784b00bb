import pytest
import torch


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def weights():
    shapes = {"model.embed_tokens": (9, 4), "model.layers.0.q_proj": (6, 4), "lm_head": (9, 4)}
    return {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
