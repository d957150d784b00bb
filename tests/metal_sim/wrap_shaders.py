"""Turns each flattened shader into a C++ file that registers its kernels with the simulator.

Usage: wrap_shaders.py COMPILER SHADERS OUTPUT. Arguments are bound by the attributes in the shader
itself. A kernel with a barrier becomes a coroutine, which stops there.
"""

import sys
from pathlib import Path

import shader_text


def as_function(kernel):
    body, arrays = shader_text.THREADGROUP_ARRAY.subn(
        r"auto& \2 = metal_sim::threadgroup_array<\1\3>();", kernel.body
    )
    if arrays > 1:
        raise ValueError(f"{kernel.name}: only one threadgroup array is simulated")
    result = "metal_sim::Thread" if shader_text.BARRIER in body else "void"
    body = body.replace(shader_text.BARRIER, "co_await std::suspend_always()")
    return f"static {result} {kernel.name}({kernel.signature}) {{{body}}}"


def registration(kernel):
    bindings, arguments = "", []
    for parameter in kernel.parameters:
        if isinstance(parameter.source, str):
            arguments.append(parameter.source)
            continue
        name = f"bound{parameter.source}"
        bindings += (
            f"auto* {name} = metal_sim::bound<{parameter.type[:-1]}>(bindings, {parameter.source});"
        )
        arguments.append(f"*{name}" if parameter.type.endswith("&") else name)
    thread = f"[&](uint group, uint lane) {{ return {kernel.name}({', '.join(arguments)}); }}"
    launcher = (
        "[](const metal_sim::Bindings& bindings, metal_sim::Grid grid) "
        f"{{ {bindings} metal_sim::run_grid(grid, {thread}); }}"
    )
    return f'{{"{kernel.name}", {{{kernel.largest_group}, {launcher}}}}}'


def wrap(compiler, source):
    code = shader_text.expand(compiler, source)
    kernels = list(shader_text.kernels(code))
    for kernel in kernels:
        code = code.replace(kernel.text, as_function(kernel))
    registrations = ",\n".join(map(registration, kernels))
    return (
        f'#include "threadgroups.h"\n#include <metal_stdlib>\n{code}\n'
        f'static const bool registered = metal_sim::register_shader(R"msl({source})msl", '
        f"{{\n{registrations}}});\n"
    )


if __name__ == "__main__":
    compiler, shaders, output = sys.argv[1:]
    for shader in Path(shaders).glob("*.metal"):
        Path(output, f"{shader.stem}_shader.cpp").write_text(wrap(compiler, shader.read_text()))
