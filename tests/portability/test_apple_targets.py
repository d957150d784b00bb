"""What can be checked of macOS, Arm and the Metal Shading Language without them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TENSORSMITH_BUILD", ROOT / "build" / "test"))
CLANG = shutil.which("clang++-19") or "clang++"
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


def run(*command, source=None):
    return subprocess.run(
        list(map(str, command)), input=source, capture_output=True, text=True, check=False
    )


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


# OpenCL C++ has Metal's address spaces under other names, and can be told to have no double.
OPENCL_PRELUDE = """
#define __METAL_VERSION__ 300
#define device __global
#define thread __private
#define constant __constant
#define kernel
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t, uint;
typedef unsigned long uint64_t; typedef int int32_t; typedef long int64_t;
typedef uint uint4 __attribute__((ext_vector_type(4)));
template <typename To, typename From> To as_type(From);
namespace metal {
uint clz(uint);
float fabs(float), floor(float), trunc(float), fmod(float, float), copysign(float, float);
namespace precise { float exp(float), log(float), sqrt(float), tanh(float), pow(float, float); }
}
"""


def address_space_faults(shader):
    done = run(
        CLANG,
        "-x",
        "clcpp",
        "-cl-std=clc++2021",
        "-target",
        "spir64",
        "-cl-no-stdinc",
        "-cl-single-precision-constant",
        "-Xclang",
        "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space",
        "-fsyntax-only",
        "-Xclang",
        "-ast-dump",
        "-",
        source=OPENCL_PRELUDE + shader.replace("#include <metal_stdlib>", ""),
    )
    # Metal has no generic space. The compiler's own copy operators are unnamed, and do not count.
    unplaced = re.findall(
        r"(?:Var|Field)Decl .*col:\d+ (?:used )?(?!used)\w+ '[^'\n]*__generic.*",
        done.stdout,
    )
    return re.findall(r"error: .*", done.stderr) + unplaced


@pytest.mark.parametrize("family", sorted(path.name for path in ROOT.glob("metal/shaders/*.metal")))
def test_shaders_name_every_address_space_and_use_no_double(family):
    assert address_space_faults((BUILD / "shaders" / family).read_text()) == []


@pytest.mark.parametrize(
    ("right", "planted"),
    [
        ("fill_item(TS_DEVICE u8* out", "fill_item(u8* out"),
        ("reinterpret_cast<TS_DEVICE Chunk*>", "reinterpret_cast<TS_THREAD Chunk*>"),
        ("constant FillArgs& args [[", "device FillArgs& args [["),
        ("const u64 low =", "const double low ="),
    ],
)
def test_a_planted_address_space_fault_is_caught(right, planted):
    shader = (BUILD / "shaders" / "fill.metal").read_text()
    assert right in shader
    assert address_space_faults(shader.replace(right, planted))


@pytest.mark.parametrize("planted", ["buffer(4)", "buffer(31)", "bufer(5)"])
def test_a_bad_buffer_index_stops_the_build(planted):
    spec = importlib.util.spec_from_file_location(
        "wrap_shaders", ROOT / "tests/metal_sim/wrap_shaders.py"
    )
    spec.loader.exec_module(wrapper := importlib.util.module_from_spec(spec))
    with pytest.raises(ValueError, match="fill_runs"):
        wrapper.wrap((BUILD / "shaders" / "fill.metal").read_text().replace("buffer(5)", planted))
