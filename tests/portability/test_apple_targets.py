"""What can be checked of macOS and Arm without them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TENSORSMITH_BUILD", ROOT / "build" / "test"))
ZIG = [sys.executable, "-m", "ziglang", "c++", "-std=c++20", "-Wno-nullability-completeness"]
FOR_MACOS = [
    *ZIG,
    "-target",
    "aarch64-macos.13.0",
    "-O0",
    "-g0",
    "-fno-sanitize=undefined",
    f"-I{ROOT}/include",
    f"-I{ROOT}/src",
]
OBJECTIVE_C = [
    "-fobjc-arc",
    "-Werror=unguarded-availability",
    "-DTENSORSMITH_METAL_IS_SIMULATED=false",
    f"-I{BUILD}/apple",
    f"-I{ROOT}/tests/metal_sim/include",
]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)


def relative(path):
    return str(path.relative_to(ROOT))


def sources():
    portable = [path for path in ROOT.glob("src/**/*.cpp") if path.parent.name != "cuda"]
    return sorted([*portable, *ROOT.glob("metal/*.mm"), *ROOT.glob("python/bindings/*.cpp")])


@pytest.mark.parametrize("source", sources(), ids=relative)
def test_compiles_for_macos_13_on_arm(source, tmp_path):
    options = OBJECTIVE_C if source.suffix == ".mm" else []
    if source.parent.name == "bindings":
        includes = run(sys.executable, "-m", "pybind11", "--includes").stdout.split()
        # Debian's pyconfig.h only forwards to one for each Linux target.
        headers = shutil.copytree(includes[0][2:], tmp_path / "python")
        for real in Path("/usr/include").glob(f"*-linux-gnu/{Path(includes[0]).name}/pyconfig.h"):
            shutil.copy(real, headers)
        includes[0] = f"-I{headers}"
        options = [*includes, '-DTENSORSMITH_VERSION=""']
    done = run(*FOR_MACOS, *options, "-c", source, "-o", tmp_path / "object.o")
    assert done.returncode == 0, done.stderr


def test_an_unguarded_method_of_macos_15_is_caught(tmp_path):
    planted = tmp_path / "planted.mm"
    planted.write_text(
        "#import <Metal/Metal.h>\nvoid f(MTLCompileOptions* o) { o.mathMode = MTLMathModeSafe; }"
    )
    assert (
        "only available on macOS 15"
        in run(*FOR_MACOS, *OBJECTIVE_C, "-c", planted, "-o", tmp_path / "object.o").stderr
    )


def test_the_arm_crc_instructions_under_qemu(tmp_path):
    files = ROOT / "tests/cpp/crc32_test.cpp", ROOT / "src/io/bytes/crc32.cpp"
    built = run(
        "aarch64-linux-gnu-g++",
        "-std=c++20",
        "-O2",
        "-static",
        f"-I{ROOT}/src",
        *files,
        "-o",
        tmp_path / "crc",
    )
    assert built.returncode == 0, built.stderr
    assert run("qemu-aarch64", tmp_path / "crc").returncode == 0
