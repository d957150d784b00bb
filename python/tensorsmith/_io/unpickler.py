"""Reads pickles of every protocol into graph nodes. It imports nothing and calls nothing named."""

from __future__ import annotations

import codecs
import struct
from collections.abc import Callable
from typing import Any

from .. import _core
from .faults import Damaged
from .graph import Archive, Call, Global, Members, Pairs, StoredTensor
from .rebuild import REBUILDERS, apply_tensor_state
from .sources import Input

_STOP = 0x2E
_LONGEST_NAME = 1000
_LONGEST_NUMBER = 4300

PersistentLoad = Callable[[Any], Any]


class CutShort(Damaged):
    def __init__(self) -> None:
        super().__init__("its pickle is cut short")


def _text_or_bytes(content: bytes) -> str | bytes:
    """Python 2 used one type for both."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content


def _text(content: bytes) -> str:
    return content.decode("utf-8", "surrogatepass")


def _signed(content: bytes) -> int:
    return int.from_bytes(content, "little", signed=True)


def _decimal(line: bytes) -> int:
    if len(line) > _LONGEST_NUMBER:
        raise Damaged("its pickle holds a number that is too long")
    return {b"00": False, b"01": True}.get(line, int(line.removesuffix(b"L")))


def _quoted(line: bytes) -> str | bytes:
    # Python warns about an unknown escape, and real pickles have none.
    if any(part[:1] not in b"'\"tnrx" for part in line.replace(b"\\\\", b"").split(b"\\")[1:]):
        raise Damaged("its pickle holds a bad escape")
    return _text_or_bytes(codecs.escape_decode(line[1:-1])[0])


# Opcodes followed by a length of so many bytes, and then the content.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x55: (1, _text_or_bytes),
    0x54: (4, _text_or_bytes),
    0x8D: (8, _text),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _signed),
    0x8B: (4, _signed),
}
# Opcodes followed by a line.
_LINES: dict[int, Callable[[bytes], Any]] = {
    0x49: _decimal,
    0x4C: _decimal,
    0x46: float,
    0x53: _quoted,
    0x56: lambda line: line.decode("raw-unicode-escape"),
}
_TYPED_REBUILDERS = {
    f"torch.{module}._rebuild_from_type{suffix}"
    for module in ("_tensor", "tensor")
    for suffix in ("", "_v2")
}


class Unpickler:
    def __init__(self, data: bytes, archive: Archive, persistent_load: PersistentLoad) -> None:
        self._data = data
        self._archive = archive
        self._persistent_load = persistent_load
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._protocol = 0
        self.position = 0

    def load(self) -> Any:
        """The opcodes that every tensor uses run in the bindings, for speed."""
        data, stack, marks, memo = self._data, self._stack, self._marks, self._memo
        self._archive.budget.earn(len(data))
        try:
            while True:
                self.position = _core.run_common_opcodes(
                    data, self.position, stack, marks, memo, self._reduce, self._persistent_load
                )
                opcode = self._unsigned(1)
                if opcode == _STOP:
                    return stack.pop()
                self._step(opcode)
        except (IndexError, UnicodeDecodeError) as fault:
            raise Damaged(f"its pickle is malformed after byte {self.position}") from fault

    def _step(self, opcode: int) -> None:
        stack = self._stack
        match chr(opcode):
            case _ if opcode in _COUNTED:
                width, decode = _COUNTED[opcode]
                stack.append(decode(self._take(self._unsigned(width))))
            case "G":  # BINFLOAT
                stack.append(struct.unpack(">d", self._take(8))[0])
            case "g":  # GET
                stack.append(self._memo[self._memo_line()])
            case "p":  # PUT
                self._memo[self._memo_line()] = stack[-1]
            case "]" | "l":  # EMPTY_LIST, LIST
                stack.append(self._pop_to_mark() if opcode == 0x6C else [])
            case "}" | "d":  # EMPTY_DICT, DICT
                stack.append(Pairs(self._paired(self._pop_to_mark()) if opcode == 0x64 else []))
            case "\x8f":  # EMPTY_SET
                stack.append(Members(set, []))
            case "\x91":  # FROZENSET
                stack.append(Members(frozenset, self._pop_to_mark()))
            case "a" | "e" | "\x90":  # APPEND, APPENDS, ADDITEMS
                added = self._pop(1) if opcode == 0x61 else self._pop_to_mark()
                (stack[-1] if type(stack[-1]) is list else stack[-1].elements).extend(added)
            case "s" | "u":  # SETITEM, SETITEMS
                added = self._pop(2) if opcode == 0x73 else self._pop_to_mark()
                stack[-1].items.extend(self._paired(added))
            case "b":  # BUILD
                self._build(stack.pop(), stack[-1])
            case "c":  # GLOBAL
                stack.append(self._global_lines())
            case "\x93":  # STACK_GLOBAL
                stack.append(self._global(*self._pop(2)))
            case "\x81":  # NEWOBJ
                kind, args = self._pop(2)
                stack.append(self._reduce(kind, args, is_new=True))
            case "\x92":  # NEWOBJ_EX
                kind, args, kwargs = self._pop(3)
                stack.append(Call(kind, self._arguments(args), True, kwargs))
            case "i":  # INST
                stack.append(self._instance(self._global_lines(), *self._pop_to_mark()))
            case "o":  # OBJ
                stack.append(self._instance(*self._pop_to_mark()))
            case "P":  # PERSID
                stack.append(self._persistent_load(self._line().decode()))
            case "0":  # POP
                (self._marks if self._marks and self._marks[-1] == len(stack) else stack).pop()
            case "1":  # POP_MARK
                self._pop_to_mark()
            case "2":  # DUP
                stack.append(stack[-1])
            case "\x80":  # PROTO
                self._protocol = self._unsigned(1)
            case "\x95":  # FRAME
                self._take(8)
            case _ if opcode in _LINES:
                stack.append(_LINES[opcode](self._line()))
            case "\x82" | "\x83" | "\x84" | "\x97" | "\x98":
                raise Damaged("its pickle needs extension codes or buffers from outside the file")
            case _:
                raise Damaged(
                    f"its pickle has the unknown opcode {opcode} at byte {self.position - 1}"
                )

    def _take(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self._data):
            raise CutShort
        return self._data[self.position - size : self.position]

    def _unsigned(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self.position)
        if end < 0:
            raise CutShort
        return self._take(end + 1 - self.position)[:-1]

    def _memo_line(self) -> int:
        return _decimal(self._line()) % 2**32

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    @staticmethod
    def _paired(items: list[Any]) -> list[Any]:
        if len(items) % 2:
            raise Damaged("its pickle has a key with no value")
        return items

    @staticmethod
    def _arguments(args: Any) -> tuple[Any, ...]:
        if type(args) is not tuple:
            raise Damaged("its pickle makes a call whose arguments are not a tuple")
        return args

    def _global_lines(self) -> Global:
        return self._global(self._line().decode(), self._line().decode())

    def _global(self, module: Any, name: Any) -> Global:
        if (
            type(module) is not str
            or type(name) is not str
            or len(module) + len(name) > _LONGEST_NAME
        ):
            raise Damaged("its pickle names a class with something that is not a name")
        if self._protocol < 3 and not module.startswith("torch"):
            from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING

            module, name = NAME_MAPPING.get(
                (module, name), (IMPORT_MAPPING.get(module, module), name)
            )
        return Global(module, name)

    def _instance(self, kind: Any, *args: Any) -> Any:
        return self._reduce(kind, args, is_new=not args)

    def _reduce(self, callee: Any, args: Any, is_new: bool = False) -> Any:
        if type(args) is not tuple:
            self._arguments(args)
        if type(callee) is Global:
            if rebuild := REBUILDERS.get(callee.path):
                return rebuild(self._archive, *args)
            if callee.path in _TYPED_REBUILDERS:
                return self._with_type(callee, *args)
        return Call(callee, args, is_new)

    def _with_type(self, callee: Global, function: Any, kind: Any, args: Any, state: Any) -> Any:
        """A tensor with attributes, or of a subclass. One with no data of its own stays a Call."""
        is_known = type(function) is Global and function.path in REBUILDERS
        tensor = self._reduce(function, args) if is_known else None
        if is_known and function.name == "_rebuild_njt":  # Its state is only caches.
            return tensor
        if type(tensor) is not StoredTensor:
            return Call(callee, (function, kind, args, state))
        tensor = tensor.copy()
        tensor.state = state
        if kind.path == "torch.nn.parameter.Parameter":
            tensor.is_parameter = True
        elif kind.path != "torch.Tensor":
            tensor.subclass = kind
        return tensor

    @staticmethod
    def _build(state: Any, target: Any) -> None:
        if type(target) is Call:
            target.state = state
        elif type(target) is StoredTensor:
            apply_tensor_state(target, state)
        else:
            raise Damaged("its pickle sets the state of something that has none")


def refuse_persistent_ids(identifier: Any) -> Any:
    raise Damaged("it refers to storages where there can be none")


def read_pickle(
    file: Input,
    offset: int,
    archive: Archive,
    start_attempt: Callable[[], PersistentLoad] = lambda: refuse_persistent_ids,
    guess: int = 512,
) -> tuple[Any, int]:
    """Reads a pickle of unknown length, trying again with more bytes. Returns its root and end."""
    known = len(archive.storages)
    while True:
        size = min(guess, file.size - offset)
        unpickler = Unpickler(file.source.read(offset, size), archive, start_attempt())
        try:
            return unpickler.load(), offset + unpickler.position
        except CutShort:
            if offset + size == file.size:
                raise
        del archive.storages[known:]
        guess *= 8
