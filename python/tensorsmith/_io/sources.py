"""Paths and file objects as things to read from."""

from __future__ import annotations

import io
import os
import stat
import threading
from typing import IO, Any

from .. import _core
from .faults import printable

PathLike = str | os.PathLike[str] | os.PathLike[bytes] | bytes
FileLike = PathLike | IO[bytes]


class Input:
    """A file's bytes, of which the checkpoint begins at `start`."""

    def __init__(
        self, source: _core.Source, name: str, *, start: int = 0, path: str | None = None
    ) -> None:
        self.source = source
        self.name = name
        self.start = start
        self.path = path
        self.size = source.size


class Window(io.RawIOBase):
    """A part of an Input as a file object, for zipfile and tarfile."""

    def __init__(self, file: Input, end: int) -> None:
        self._file = file
        self._size = end - file.start
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._position
        size = left if size is None or size < 0 else min(size, left)
        if size <= 0:
            return b""
        self._position += size
        return self._file.source.read(self._file.start + self._position - size, size)


def as_path(given: object) -> str | None:
    # fsspec's open files have an __fspath__ that may not work.
    is_path = isinstance(given, (str, bytes, os.PathLike)) and not hasattr(given, "tell")
    return os.fsdecode(given) if is_path else None  # type: ignore[arg-type]


def open_path(path: str, keep_open: bool = True) -> Input:
    name = printable(path)
    if not stat.S_ISFIFO(mode := os.stat(path).st_mode) and not stat.S_ISCHR(mode):
        return Input(_core.Source.of_path(path, keep_open), name, path=path)
    with open(path, "rb") as pipe:
        return _spooled(pipe, name)


def of_bytes(content: bytes, name: str, start: int = 0) -> Input:
    return Input(_core.Source.of_buffer(memoryview(content), name), name, start=start)


def _spooled(stream: IO[bytes], name: str) -> Input:
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 1 << 20)
        copy.flush()
        return Input(_core.Source.of_descriptor(copy.fileno(), name), name)


def is_seekable(stream: Any) -> bool:
    return hasattr(stream, "seek") and (not hasattr(stream, "seekable") or bool(stream.seekable()))


def open_stream(stream: Any) -> Input:
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, "read"):
        raise TypeError(f"expected a path or a file opened with 'rb', not {type(stream).__name__}")
    name = printable(as_path(getattr(stream, "name", None)) or f"<{type(stream).__name__}>")
    if not is_seekable(stream):
        return _spooled(stream, name)
    start = stream.tell()
    if type(stream) is io.BytesIO:
        content = stream.getvalue()
        return of_bytes(content, name, min(start, len(content)))
    raw = stream.raw if type(stream) in (io.BufferedReader, io.BufferedRandom) else stream
    if type(raw) is io.FileIO and raw.readable() and stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
        stream.flush()
        source = _core.Source.of_descriptor(raw.fileno(), name)
    else:
        stream.seek(0, os.SEEK_END)
        source = _core.Source.of_callback(_reader_of(stream), name, stream.tell())
    return Input(source, name, start=min(start, source.size))


def _reader_of(stream: Any) -> Any:
    lock = threading.Lock()

    def read_into(offset: int, view: memoryview) -> int:
        with lock:
            stream.seek(offset)
            if hasattr(stream, "readinto"):
                try:
                    return int(stream.readinto(view) or 0)
                except (NotImplementedError, io.UnsupportedOperation):
                    pass
            content = stream.read(len(view))
        view[: len(content)] = content
        return len(content)

    return read_into
