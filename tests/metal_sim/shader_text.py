"""Finds the kernels in a flattened shader, and checks their attributes."""

import dataclasses
import re
import subprocess

HEAD = re.compile(
    r"\[\[kernel, max_total_threads_per_threadgroup\((\d+)\)\]\] void (\w+)\((.*?)\)\s*\{",
    re.DOTALL,
)
PARAMETER = re.compile(r"\s*(.*?)\s*\w+\s*\[\[(.*)\]\]\s*", re.DOTALL)
THREADGROUP_ARRAY = re.compile(r"threadgroup ([\w:]+) (\w+)(\[[^;]*\]);")
BARRIER = "metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup)"
POSITIONS = {"threadgroup_position_in_grid": "group", "thread_position_in_threadgroup": "lane"}


@dataclasses.dataclass
class Parameter:
    type: str
    source: int | str  # a buffer index, "group" or "lane"


@dataclasses.dataclass
class Kernel:
    name: str
    largest_group: int
    signature: str  # the parameters, without their attributes
    parameters: list[Parameter]
    body: str
    text: str


def expand(compiler, source):
    """The shader after the preprocessor, and without the standard library."""
    return subprocess.run(
        [compiler, "-E", "-P", "-undef", "-D__METAL_VERSION__=300", "-x", "c++", "-"],
        input=source.replace("#include <metal_stdlib>", ""),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout


def _parameters(kernel, declared):
    taken = set()
    for parameter in declared.split(","):
        kind, attribute = PARAMETER.fullmatch(parameter).groups()
        bound = re.fullmatch(r"buffer\((\d+)\)", attribute)
        if attribute in POSITIONS and kind == "uint":
            yield Parameter(kind, POSITIONS[attribute])
        elif bound is None or not kind.startswith(("device ", "constant ")):
            raise ValueError(f"{kernel}: cannot bind `{parameter.strip()}`")
        elif int(bound[1]) in taken or int(bound[1]) > 30:
            raise ValueError(f"{kernel}: buffer index {bound[1]} is repeated or above 30")
        else:
            taken.add(int(bound[1]))
            yield Parameter(kind, int(bound[1]))


def _end_of_block(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError("a kernel's body is not closed")


def kernels(expanded):
    for head in HEAD.finditer(expanded):
        largest_group, name, declared = head.groups()
        end = _end_of_block(expanded, head.end())
        yield Kernel(
            name,
            int(largest_group),
            re.sub(r"\s*\[\[.*?\]\]", "", declared),
            list(_parameters(name, declared)),
            expanded[head.end() : end],
            expanded[head.start() : end + 1],
        )
