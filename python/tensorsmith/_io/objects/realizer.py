"""Turns a graph of nodes into the objects that a load returns."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ... import _types
from ..._limits import limits
from ..._opaque import Opaque, attributes_in
from ..._types import CONSTANTS
from ..faults import Budget, Damaged, OverLimit
from ..frameworks.base import Framework
from ..graph import Call, Composite, Global, Members, Pairs, StorageView, StoredTensor
from .allowed import Allowed, build_allowed
from .python_objects import CONTAINERS, TYPES, VALUES, NotPlain, expect

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, bytearray})
_SETS = {"builtins.set": set, "builtins.frozenset": frozenset}
_NUMPY = {"numpy.dtype": "dtype"} | {
    f"numpy.{core}.{module}.{name}": name
    for core in ("core", "_core")
    for module, name in (
        ("multiarray", "scalar"),
        ("multiarray", "_reconstruct"),
        ("numeric", "_frombuffer"),
    )
}
_PLAIN_KEYS = frozenset({str, bytes, float, bool, type(None)})


class Realizer:
    def __init__(self, framework: Framework, allowed: Allowed, budget: Budget) -> None:
        self._framework = framework
        self._allowed = allowed
        self._budget = budget
        self._made: dict[int, Any] = {}
        self._depth = 0
        self.foreign_names: set[str] = set()

    def realize(self, node: Any) -> Any:
        kind = type(node)
        if kind in _ATOMS:
            return node
        if id(node) in self._made:
            return self._made[id(node)]
        if kind not in _BUILDERS:
            return self._framework.constant(node)
        self._depth += 1
        if self._depth > limits.max_depth:
            raise OverLimit("nests too deeply", "max_depth")
        made = _BUILDERS[kind](self, node)
        self._depth -= 1
        # In a cycle, an inner visit has made it already.
        return self._made.setdefault(id(node), made)

    def _remember(self, node: Any, made: Any) -> Any:
        self._made[id(node)] = made
        return made

    def _list(self, node: list[Any]) -> Any:
        made = self._remember(node, [])
        made += map(self.realize, node)
        return made

    def _keys(self, keys: Iterable[Any]) -> list[Any]:
        """Charges for hashing, which recurses without a limit and can be made to collide."""
        listed = list(keys)
        self._budget.spend(len(listed))
        unusual = [key for key in listed if type(key) not in _PLAIN_KEYS]
        for key in unusual:
            level = [key]
            for _ in range(limits.max_depth):
                self._budget.spend(
                    sum(1 + part.bit_length() // 64 if type(part) is int else 1 for part in level)
                )
                self._budget.spend(
                    sum(len(part) for part in level if isinstance(part, (tuple, frozenset)))
                )
                level = [inner for part in level for inner in _hashed_parts(part)]
                if not level:
                    break
            else:
                raise OverLimit("has a key that nests too deeply", "max_depth")
        if len(unusual) > 8:
            self._budget.spend(
                sum(n * n for n in collections.Counter(map(hash, unusual)).values()) // 8
            )
        return listed

    def _fill(self, mapping: Any, items: list[Any]) -> Any:
        made = list(map(self.realize, items))
        for key, value in zip(self._keys(made[::2]), made[1::2], strict=True):
            mapping[key] = value
        return mapping

    def _set_attributes(self, target: Any, state: Any) -> None:
        attributes = attributes_in(self.realize(state))
        self._budget.spend(len(attributes))
        vars(target).update(attributes)

    def _global(self, node: Global) -> Any:
        if node.path in self._allowed:
            return self._allowed.resolve(node)
        if node.path in TYPES:
            return TYPES[node.path]
        if node.module == "torch" and node.name in CONSTANTS:
            return self._framework.constant(CONSTANTS[node.name])
        if node.path != "numpy.ndarray":
            self.foreign_names.add(node.path)
        return Opaque(node.module, node.name)

    def _tensor(self, node: StoredTensor) -> Any:
        subclass = None if node.subclass is None else self.realize(node.subclass)
        made = self._remember(node, self._framework.tensor(node, subclass))
        if node.state is not None and self._framework.keeps_attributes:
            self._set_attributes(made, node.state)
        return made

    def _composite(self, node: Composite) -> Any:
        parts = {name: self.realize(part) for name, part in node.parts.items()}
        return self._framework.record(node.kind(**parts), self._budget)

    def _call(self, node: Call) -> Any:
        path = node.callee.path if type(node.callee) is Global else ""
        if path in self._allowed:
            return build_allowed(node, self.realize, self._remember)
        try:
            return self._container(path, node) if path in CONTAINERS else self._value(path, node)
        except NotPlain:
            return self._opaque(node)

    def _arguments(self, node: Call) -> tuple[Any, ...]:
        args: tuple[Any, ...] = self.realize(node.args)
        self._budget.spend(len(args))
        return args

    def _sized_arguments(self, node: Call) -> tuple[Any, ...]:
        args = self._arguments(node)
        self._budget.spend(
            sum(
                len(arg)
                for arg in args
                if isinstance(arg, (str, bytes, bytearray, list, tuple, dict))
            )
        )
        return args

    def _value(self, path: str, node: Call) -> Any:
        if node.items or node.elements or node.kwargs:
            raise NotPlain
        if path in _NUMPY:
            from . import numpy_objects

            return numpy_objects.build(
                _NUMPY[path], self._arguments(node), self.realize(node.state), self._budget
            )
        if node.state is not None:
            raise NotPlain
        if path in VALUES:
            return VALUES[path](*self._sized_arguments(node))
        if path in _SETS:
            return _SETS[path](
                self._keys(itertools.chain(*expect(self._arguments(node), list, tuple)))
            )
        if path == "torch.Size":
            return self._framework.size(
                expect(tuple(*expect(self._sized_arguments(node), list, tuple)), int)
            )
        if path == "torch.device":
            return self._framework.device(
                _types.device(*expect(self._sized_arguments(node), str, int))
            )
        raise NotPlain

    def _container(self, path: str, node: Call) -> Any:
        args = self._sized_arguments(node)
        made = self._remember(node, CONTAINERS[path](*args))
        if args and path in ("collections.OrderedDict", "collections.Counter"):
            (content,) = expect(args, dict, list, tuple)
            pairs = (
                list(content.items())
                if type(content) is dict
                else expect(tuple(content), list, tuple)
            )
            self._keys(key for key, _ in pairs)
            for key, value in pairs:
                made[key] = value
        if node.items:
            self._fill(made, node.items)
        if node.elements:
            made.extend(self.realize(node.elements))
        if node.state is not None:
            self._set_attributes(made, node.state)
        return made

    def _opaque(self, node: Call) -> Opaque:
        made: Opaque = self._remember(node, Opaque("", ""))
        made._callee = self.realize(node.callee)
        if type(node.callee) is Global:
            made._path = node.callee.module, node.callee.name
        elif isinstance(made._callee, Opaque):
            made._path = made._callee._path
        elif not callable(made._callee):
            raise Damaged("its pickle calls something that is not a class or a function")
        made._is_new = node.is_new
        made.args = self._arguments(node)
        if node.kwargs is not None:
            (made.kwargs,) = expect((self.realize(node.kwargs),), dict)
        made.state = self.realize(node.state)
        made.elements = self.realize(node.elements)
        self._fill(made._items, node.items)
        return made


_BUILDERS: dict[type, Callable[[Realizer, Any], Any]] = {
    list: Realizer._list,
    tuple: lambda self, node: tuple(map(self.realize, node)),
    Pairs: lambda self, node: self._fill(self._remember(node, {}), node.items),
    Members: lambda self, node: node.kind(self._keys(map(self.realize, node.elements))),
    Global: Realizer._global,
    Call: Realizer._call,
    StoredTensor: Realizer._tensor,
    StorageView: lambda self, node: self._framework.storage(node),
    Composite: Realizer._composite,
    _types.Size: lambda self, node: self._framework.size(expect(node, int)),
}


def _hashed_parts(key: Any) -> Iterable[Any]:
    if isinstance(key, slice):
        return key.start, key.stop, key.step
    return key if isinstance(key, (tuple, frozenset)) else ()
