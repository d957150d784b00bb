"""What can be checked of the Metal Shading Language without Apple's compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHADERS = Path(os.environ.get("TENSORSMITH_BUILD", ROOT / "build" / "test"), "shaders")
CLANG = shutil.which("clang++-19") or "clang++"

sys.path.insert(0, str(ROOT / "tests" / "metal_sim"))
import shader_text  # noqa: E402

# OpenCL C++ has Metal's address spaces under other names, and can be told to have no double.
OPENCL_PRELUDE = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define thread __private
#define constant __constant
#define threadgroup __local
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t, uint;
typedef unsigned long uint64_t; typedef int int32_t; typedef long int64_t;
typedef uint uint4 __attribute__((ext_vector_type(4)));
template <typename To, typename From> To as_type(From);
namespace metal {
enum class mem_flags { mem_threadgroup };
void threadgroup_barrier(mem_flags);
uint clz(uint);
float fabs(float), floor(float), trunc(float), fmod(float, float), copysign(float, float);
namespace precise { float exp(float), log(float), sqrt(float), tanh(float), pow(float, float); }
namespace fast { float exp(float), log(float), divide(float, float); }
}
"""


AS_OPENCL = """
    -x clcpp -cl-std=clc++2021 -target spir64 -cl-no-stdinc -cl-single-precision-constant
    -Xclang -cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space
    -fsyntax-only -Xclang -ast-dump -
""".split()


def address_space_faults(shader):
    code = shader_text.expand(CLANG, shader)
    for kernel in shader_text.kernels(code):
        # OpenCL allows such an array only in its own kind of kernel.
        body = shader_text.THREADGROUP_ARRAY.sub(r"threadgroup \1* \2 = nullptr;", kernel.body)
        code = code.replace(kernel.text, f"void {kernel.name}({kernel.signature}) {{{body}}}")
    done = subprocess.run(
        [CLANG, *AS_OPENCL],
        input=OPENCL_PRELUDE + code,
        capture_output=True,
        text=True,
        check=False,
    )
    # Metal has no generic space. The compiler's own copy operators are unnamed, and do not count.
    unplaced = re.findall(
        r"(?:Var|Field)Decl .*col:\d+ (?:used )?(?!used)\w+ '[^'\n]*__generic.*",
        done.stdout,
    )
    return re.findall(r"error: .*", done.stderr) + unplaced


@pytest.mark.parametrize("family", sorted(path.name for path in ROOT.glob("metal/shaders/*.metal")))
def test_shaders_name_every_address_space_and_use_no_double(family):
    assert address_space_faults((SHADERS / family).read_text()) == []


@pytest.mark.parametrize(
    ("right", "planted"),
    [
        ("load_pack(TS_DEVICE const u8* at", "load_pack(const u8* at"),
        ("reinterpret_cast<TS_DEVICE Chunk*>", "reinterpret_cast<TS_THREAD Chunk*>"),
        ("constant name##_body::Args& args", "device name##_body::Args& args"),
        ("TS_THREADGROUP Shared* tile", "TS_DEVICE Shared* tile"),
        ("const u64 bits = load_bits", "const double bits = load_bits"),
    ],
)
def test_a_planted_address_space_fault_is_caught(right, planted):
    shader = (SHADERS / "copy.metal").read_text()
    assert right in shader
    assert address_space_faults(shader.replace(right, planted))


@pytest.mark.parametrize("planted", ["buffer(3)", "buffer(31)", "bufer(4)"])
def test_a_bad_buffer_index_stops_the_build(planted):
    shader = (SHADERS / "fill.metal").read_text().replace("buffer(4)", planted)
    with pytest.raises(ValueError, match="fill_runs"):
        list(shader_text.kernels(shader_text.expand(CLANG, shader)))
