"""Turns each flattened shader into a CUDA file that registers its kernels with launcher.cpp.

Usage: wrap_shaders.py COMPILER SHADERS OUTPUT. Only qualifiers change.
"""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "metal_sim"))
import shader_text

QUALIFIERS = {
    "inline": "__device__ __forceinline__",
    "constant": "const",
    "device": "",
    "thread": "",
    "threadgroup": "",
}
POSITIONS = {"group": "blockIdx.x", "lane": "threadIdx.x"}


def as_functions(kernel):
    """The kernel as a device function, and a CUDA kernel that binds its arguments."""
    body = shader_text.THREADGROUP_ARRAY.sub(r"__shared__ \1 \2\3;", kernel.body)
    bound = sorted(
        (p for p in kernel.parameters if p.source not in POSITIONS), key=lambda p: p.source
    )
    declared = ", ".join(
        f"__grid_constant__ {p.type[:-1]} bound{p.source}"
        if p.type.endswith("&")
        else f"{p.type} bound{p.source}"
        for p in bound
    )
    arguments = ", ".join(POSITIONS.get(p.source, f"bound{p.source}") for p in kernel.parameters)
    return (
        f"inline void {kernel.name}({kernel.signature}) {{{body}}}\n"
        f"__global__ void __launch_bounds__({kernel.largest_group}) msl_{kernel.name}({declared}) "
        f"{{ {kernel.name}({arguments}); }}\n"
    )


def wrap(compiler, source):
    code = shader_text.expand(compiler, source)
    kernels = list(shader_text.kernels(code))
    for kernel in kernels:
        code = code.replace(kernel.text, as_functions(kernel))
    code = re.sub(rf"\b({'|'.join(QUALIFIERS)})\b", lambda word: QUALIFIERS[word[0]], code)
    functions = ",\n".join(f'{{"{k.name}", (const void*)msl_{k.name}}}' for k in kernels)
    return (
        f'#include <metal_stdlib>\n#include "functions.h"\nnamespace shader {{\n{code}\n'
        f"static const bool registered = metal_on_cuda::add_functions({{\n{functions}}});\n}}\n"
    )


if __name__ == "__main__":
    compiler, shaders, output = sys.argv[1:]
    for shader in Path(shaders).glob("*.metal"):
        Path(output, f"{shader.stem}_shader.cu").write_text(wrap(compiler, shader.read_text()))
