"""Turns each flattened shader into a C++ file that registers its kernels with the simulator.

Usage: wrap_shaders.py SHADERS OUTPUT. Arguments are bound by the attributes in the shader itself.
"""

import re
import sys
from pathlib import Path

KERNEL = re.compile(r"^kernel void (\w+)\((.*?)\)\s*\{", re.MULTILINE | re.DOTALL)
PARAMETER = re.compile(r"\s*(.*?)\s*\w+\s*\[\[(.*)\]\]\s*", re.DOTALL)


def argument(kernel, parameter, taken):
    kind, attribute = PARAMETER.fullmatch(parameter).groups()
    if attribute == "thread_position_in_grid" and kind == "uint":
        return None
    bound = re.fullmatch(r"buffer\((\d+)\)", attribute)
    if bound is None or not kind.startswith(("device ", "constant ")):
        raise ValueError(f"{kernel}: cannot bind `{parameter.strip()}`")
    index = int(bound[1])
    if index in taken or index > 30:
        raise ValueError(f"{kernel}: buffer index {index} is repeated or above 30")
    taken.add(index)
    pointer = f"metal_sim::bound<{kind[:-1]}>(bindings, {index})"
    return f"*{pointer}" if kind.endswith("&") else pointer


def launcher(kernel, parameters):
    taken = set()
    arguments = [argument(kernel, parameter, taken) for parameter in parameters.split(",")]
    bindings = "".join(f"auto&& a{i} = {a}; " for i, a in enumerate(arguments) if a)
    names = ", ".join(f"a{i}" if a else "id" for i, a in enumerate(arguments))
    # Backwards, since Metal promises no order.
    loop = f"for (uint id = threads; id-- > 0;) {kernel}({names});"
    head = "[](const metal_sim::Bindings& bindings, uint threads)"
    return f'{{"{kernel}", {head} {{{bindings}{loop}}}}}'


def wrap(source):
    launchers = ",\n".join(launcher(*found) for found in KERNEL.findall(source))
    return (
        f'#include "shader_registry.h"\n#define __METAL_VERSION__ 300\n{source}\n'
        f'static const bool registered = metal_sim::register_shader(R"msl({source})msl", '
        f"{{\n{launchers}}});\n"
    )


if __name__ == "__main__":
    for shader in Path(sys.argv[1]).glob("*.metal"):
        Path(sys.argv[2], f"{shader.stem}_shader.cpp").write_text(wrap(shader.read_text()))
