"""Runs clang-tidy on every C++ and Objective-C++ file, with the options of a build."""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def check(build: str, source: Path, is_built: bool) -> str:
    how = (
        ["-p", build, "--extra-arg=-Wno-unknown-warning-option"]
        if is_built
        else ["--", "-std=c++20", f"-I{ROOT}/include"]
    )
    done = subprocess.run(
        ["clang-tidy", "--quiet", source, *how], capture_output=True, text=True, check=False
    )
    return "" if done.returncode == 0 else done.stdout or done.stderr


def main(build: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    built = {Path(command["file"]) for command in commands}
    listed = subprocess.check_output(
        ["git", "ls-files", "*.cpp", "*.mm"], cwd=ROOT, text=True
    ).split()
    # A back end that this build lacks cannot be parsed.
    sources = [
        ROOT / name for name in listed if ROOT / name in built or name.startswith("examples/")
    ]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        complaints = list(
            filter(None, pool.map(lambda source: check(build, source, source in built), sources))
        )
    print(
        *complaints,
        f"clang-tidy: {len(complaints)} of {len(sources)} files have findings",
        sep="\n",
    )
    return len(complaints) > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
