from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any, NoReturn

MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Opaque:
    """An inert stand-in for a class or function that a file names, or for an object made by one.

    Nothing was imported or called. Its attributes and items can be read, and it saves back as
    what it stands for. Where the object has an attribute that this class has too, such as `name`,
    read it from `attributes`.
    """

    __slots__ = (
        "__weakref__",
        "_callee",
        "_is_new",
        "_items",
        "_path",
        "args",
        "elements",
        "kwargs",
        "state",
    )

    def __init__(self, module: str, name: str) -> None:
        self._path = module, name
        self._callee: Any = None  # None for the class or function itself
        self._is_new = False  # made by __new__, not by a call
        self._items: dict[Any, Any] = {}
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.state: Any = None
        self.elements: list[Any] = []

    @property
    def name(self) -> str:
        """The class or function, with its module."""
        return ".".join(self._path)

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's attributes, if its `state` is in pickle's usual form."""
        return attributes_in(self.state)

    def state_dict(self) -> dict[str, Any]:
        """Every tensor within, by dotted name. For a whole module, these are its usual names."""
        from ._io.names import tensors_by_name

        return tensors_by_name(self, only_state=True)

    def keys(self) -> KeysView[Any]:
        """The keys, if the object is a mapping."""
        return self._items.keys()

    def values(self) -> ValuesView[Any]:
        """The values, if the object is a mapping."""
        return self._items.values()

    def items(self) -> ItemsView[Any, Any]:
        """The keys and values, if the object is a mapping."""
        return self._items.items()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and name not in self.__slots__:
            attributes = self.attributes
            for table in (attributes, *map(attributes.get, MODULE_TABLES), self._items):
                if isinstance(table, dict) and name in table:
                    return table[name]
        raise AttributeError(f"this Opaque has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        return (self.elements or self._items)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.elements or self._items)

    def __len__(self) -> int:
        return len(self.elements or self._items)

    def __bool__(self) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is inert; to get the real thing, load with allow=[{self.name!r}]"
        )

    def __repr__(self) -> str:
        return f"<Opaque {'reference to ' if self._callee is None else ''}{self.name!r}>"


def attributes_in(state: Any) -> dict[Any, Any]:
    """Reads a dict, or a pair of a dict and slots."""
    if isinstance(state, dict):
        return state
    parts = state if isinstance(state, tuple) and len(state) == 2 else ()
    if not all(part is None or isinstance(part, dict) for part in parts):
        return {}
    return {name: value for part in parts if part for name, value in part.items()}
