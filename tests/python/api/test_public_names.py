"""A program that was written against a release keeps working."""

import json

import pytest
import surface
from support import ROOT


def accepts_every_old_call(old, new):
    if old is None or old == new:
        return True
    by_position = [argument for argument in old if not argument.endswith("(keyword)")]
    added = [argument for argument in new or () if argument not in old]
    return (
        new is not None
        and set(old) <= set(new)
        and all(
            was == now or was.startswith("**") for was, now in zip(by_position, new, strict=False)
        )
        and all("=" in argument or argument.startswith("*") for argument in added)
    )


def test_everything_public_in_release_0_1_remains():
    released = json.loads((ROOT / "tests/fixtures/public-0.1.json").read_text())
    now = surface.describe()
    assert len(released) > 600
    assert [name for name in released if name not in now] == []
    broken = [name for name in released if not accepts_every_old_call(released[name], now[name])]
    assert broken == []


@pytest.mark.parametrize(
    "changed",
    [
        ["f", "place=None", "verify=True (keyword)"],
        ["f", "extra=1", "where=None", "verify=True (keyword)"],
        ["f", "where=None", "verify=False (keyword)"],
        ["f", "where=None", "verify=True (keyword)", "needed (keyword)"],
    ],
)
def test_a_break_would_be_noticed(changed):
    old = ["f", "where=None", "verify=True (keyword)"]
    assert accepts_every_old_call(old, [*old, "more=1 (keyword)"])
    assert not accepts_every_old_call(old, changed)
