"""`make` on a machine whose python3 is too old, as a new Mac's is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# This interpreter, giving its version as 3.9.
OLD_PYTHON = f"""#!/bin/sh
[ "$1" = --version ] && echo Python 3.9.6 && exit
[ "$1" = -c ] && exec {sys.executable} -c "import sys; sys.version_info = (3, 9, 6); $2"
exec {sys.executable} "$@"
"""


def add_old_python(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(OLD_PYTHON)
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    add_old_python(tmp_path / "bin" / "python3")
    for program in ("make", "cat", "rm", "uname"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    shutil.copytree(ROOT / "tools", tmp_path / "checkout" / "tools")
    shutil.copy(ROOT / "Makefile", tmp_path / "checkout")
    return tmp_path / "checkout"


def make(checkout, target):
    only_ours = {"PATH": str(checkout.parent / "bin")}
    return subprocess.run(
        ["make", target], cwd=checkout, env=only_ours, capture_output=True, text=True, check=False
    )


def test_the_demo_says_what_to_install_and_leaves_nothing_behind(checkout):
    before = set(checkout.rglob("*"))
    done = make(checkout, "demo")
    assert done.returncode != 0
    assert "python3 is Python 3.9.6" in done.stderr
    assert "brew install python" in done.stderr
    assert set(checkout.rglob("*")) == before


def test_a_newer_python_is_found_and_replaces_an_old_environment(checkout):
    add_old_python(checkout / ".venv" / "bin" / "python")
    (checkout.parent / "bin" / "python3.12").symlink_to(Path(sys.executable).resolve())
    assert make(checkout, "environment").returncode == 0
    version = subprocess.check_output([checkout / ".venv/bin/python", "--version"], text=True)
    assert version.split()[1] == sys.version.split()[0]
