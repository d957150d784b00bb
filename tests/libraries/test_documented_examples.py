"""The programs among the docs' `py` blocks, which need libraries that `make test` lacks."""

import re

import tensorsmith.torch as tt
from drop_in_support import counting
from support import ROOT


def test_the_examples_of_transformers_and_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, made = (ROOT / "docs" / "pytorch.md").read_text(), {}
    programs = re.findall(r"^```py\n(import .*?)^```", page, re.MULTILINE | re.DOTALL)
    with counting() as risen:
        exec("\n".join(programs), made)
    assert risen["loads"] > 0
    assert type(made["trainer"].strategy.checkpoint_io) is tt.AsyncCheckpointIO
