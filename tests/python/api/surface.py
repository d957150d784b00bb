"""Describes the public Python names, their arguments and the command's flags.

Run with a release installed, it prints that release's file for tests/fixtures.
"""

import argparse
import inspect
import json

import tensorsmith as ts
from tensorsmith._cli import _parser


def arguments_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # The extension's functions have only a docstring.
        return None
    return [
        str(parameter.replace(annotation=parameter.empty)) + kind_of(parameter)
        for parameter in parameters
    ]


def kind_of(parameter):
    return {parameter.KEYWORD_ONLY: " (keyword)", parameter.POSITIONAL_ONLY: " (position)"}.get(
        parameter.kind, ""
    )


def members_of(owner):
    if inspect.ismodule(owner):
        return (
            owner.__all__
            if hasattr(owner, "__all__")
            else [
                name
                for name, value in vars(owner).items()
                if not name.startswith("_") and getattr(value, "__module__", None) == owner.__name__
            ]
        )
    kinds = inspect.getmro(owner if inspect.isclass(owner) else type(owner))
    ours = [kind for kind in kinds if kind.__module__.startswith("tensorsmith")]
    names = {name for kind in ours for name in vars(kind)}
    is_operator = lambda name: name.endswith("__") and inspect.isroutine(getattr(owner, name, None))  # noqa: E731
    return [
        name
        for name in names
        if not name.startswith("_") or (is_operator(name) and "pybind" not in name)
    ]


def python_names():
    found = {}
    owners = {
        "": ts,
        "nn.": ts.nn,
        "nn.functional.": ts.nn.functional,
        "optim.": ts.optim,
        **{f"{name}.": getattr(ts, name) for name in ("cpu", "cuda", "mps", "limits")},
    }
    pending = list(owners.items())
    for prefix, owner in pending:
        for name in members_of(owner):
            value = getattr(owner, name)
            found[prefix + name] = arguments_of(value) if callable(value) else None
            if inspect.isclass(value) and inspect.ismodule(owner):
                pending.append((f"{prefix}{name}.", value))
    return found


def flags_of(parser, command="tensorsmith"):
    found = {f"{command} (positional)": []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags_of(subparser, f"{command} {name}")
        elif not action.option_strings:
            found[f"{command} (positional)"].append(action.dest)
        for flag in action.option_strings:
            found[f"{command} {flag}"] = [f"{type(action).__name__} {action.default!r}"]
    return found


def describe():
    return python_names() | flags_of(_parser())


if __name__ == "__main__":
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(describe().items())
    )
    print("{\n" + ",\n".join(lines) + "\n}")
