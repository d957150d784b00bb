"""torch.load. PyTorch judges the arguments and the pickle, and we read the storages."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator
from mmap import MAP_SHARED
from typing import Any

import torch
from torch import serialization
from torch.utils.serialization import config

from .. import _core
from .. import _pytorch_internals as internals
from .._io.faults import printable
from .._io.sources import is_seekable
from . import _originals, _plain, _redirection, _verification
from ._arguments import INERT, is_meta, unwrapped, wants_no_data
from ._counters import count
from ._load_legacy import load_legacy
from ._memory import open_file
from ._safetensors_file import verify_file
from ._storages import Storages, destination_for, unknown

_ZIP_MAGIC = b"PK\x03\x04"


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """`torch.load`, with its arguments and results. It reads in parallel, and checks checksums.

    Unlike `tensorsmith.load`, it takes only what PyTorch takes, and is as safe as PyTorch is.

    Args:
        f: A path or a binary file object.
        map_location: Where the tensors go: a device, a dict of devices, or a function.
        pickle_module: The module that unpickles the file, if not Python's own.
        weights_only: Whether only tensors, plain values and PyTorch's `safe_globals` may be built.
            **With False, the file's code is run.**
        mmap: Maps the file instead of reading it. Its checksums are checked first.
        **pickle_load_args: Passed to the unpickler, such as `encoding`.

    Returns:
        The saved object, with PyTorch's own tensors.

    Raises:
        CheckpointError: A checksum does not match. It is a `RuntimeError`, as PyTorch's errors
            for a damaged file are.
        pickle.UnpicklingError: The file needs a class that `weights_only` does not allow.

    Example:
        >>> import tensorsmith.torch as tt
        >>> tt.load("model.pt", "cpu")["model"]["0.weight"].shape
        torch.Size([3, 4])
    """
    if _goes_to_safetensors(f):
        verify_file(f)
    map_location = _redirected(f, map_location)
    loader = internals.load_with(
        _originals.torch_load,
        open_zip=functools.partial(_Zip, map_location, mmap),
        is_torchscript=_Zip.is_torchscript,
        load_zip=_Zip.load,
        load_legacy=load_legacy,
    )
    return (loader or verify_and_hand_over)(
        f, map_location, pickle_module, weights_only=weights_only, mmap=mmap, **pickle_load_args
    )


def verify_and_hand_over(f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    """Leaves all of a load to PyTorch, once a zip's checksums have been checked."""
    map_location = _redirected(f, map_location)
    if _verification.is_on_for_zips():
        with _zip_at(f) as file:
            if file is not None:
                skips_data = is_meta(map_location) or _shares_mapping(options.get("mmap"))
                _verification.verify_zip(file, with_data=not skips_data)
    count("handed_over")
    return _originals.torch_load(f, map_location, *args, **options)


def _is_mapped(mmap: bool | None) -> bool:
    return bool(config.load.mmap if mmap is None else mmap)


def _shares_mapping(mmap: bool | None) -> bool:
    """Such a program changes the file through its tensors, and so outdates the checksums."""
    return _is_mapped(mmap) and serialization.get_default_mmap_options() == MAP_SHARED


def _redirected(f: Any, map_location: Any) -> Any:
    if not _redirection.is_on():
        return map_location
    if map_location is None:
        with _zip_at(f) as file:
            if file is None and _is_named_safetensors(f):
                return None  # load_file takes no dict, and such a file has no tags.
            if file is not None and _is_torchscript(file):
                return _device_for_torchscript(file)
    return _redirection.for_torch_load(map_location)


def _is_torchscript(file: Any) -> bool:
    start = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):  # PyTorch is the judge of it.
        return False
    finally:
        file.seek(start)


def _device_for_torchscript(file: Any) -> Any:
    """torch.jit.load takes one device for all of a module, or None."""
    with (
        contextlib.suppress(_core.CheckpointError),
        contextlib.closing(open_file(file, verify=False)) as catalog,
    ):
        for _, storage in catalog.raw_storages():
            if (place := _redirection.redirected(storage.location)) != storage.location:
                return place
    return None


def _is_named_safetensors(f: Any) -> bool:
    return isinstance(f, (str, os.PathLike)) and os.fsdecode(f).endswith(".safetensors")


def _goes_to_safetensors(f: Any) -> bool:
    """Newer releases of PyTorch pass such a name to load_file, which is ours only under patch()."""
    if not _is_named_safetensors(f):
        return False
    theirs = _originals.safetensors()
    return theirs is not None and sys.modules["safetensors.torch"].load_file is theirs.load_file


@contextlib.contextmanager
def _zip_at(f: Any) -> Iterator[Any]:
    """The open file, whose position is put back afterwards, or None if it is no zip."""
    is_file = isinstance(f, (str, os.PathLike)) and os.path.isfile(f)
    with open(f, "rb") if is_file else contextlib.nullcontext(unwrapped(f)) as file:
        if not is_seekable(file):
            yield None
            return
        start = file.tell()
        head = file.read(len(_ZIP_MAGIC))
        file.seek(start)
        yield file if head == _ZIP_MAGIC else None
        file.seek(start)


class _Zip:
    """What torch.load gets for a reader. PyTorch's own is opened only if it is needed."""

    def __init__(self, map_location: Any, mmap: bool | None, file: Any) -> None:
        self._file, self._start = unwrapped(file), file.tell()
        self._where = destination_for(map_location)
        self._is_unverified = _verification.is_on_for_zips()
        # A mapping is wanted for being lazy, which a copy to a GPU is not.
        stays_mapped = _is_mapped(mmap) and not (
            isinstance(map_location, (str, torch.device))
            and getattr(self._where(""), "type", "") in ("cuda", "mps")
        )
        needs_data = not wants_no_data(map_location)
        self._checks_data = needs_data and not (stays_mapped and _shares_mapping(mmap))
        self._catalog: _core.Catalog | None = None
        if needs_data and not stays_mapped:
            self._catalog = _verification.open_zip(self._file, self._is_unverified)

    def __enter__(self) -> _Zip:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._catalog is not None:
            self._catalog.close()

    @functools.cached_property
    def _reader(self) -> internals.ZipReader:
        self._file.seek(self._start)
        return internals.ZipReader(self._file)

    def is_torchscript(self) -> bool:
        is_known = self._catalog is not None and self._catalog.is_standard_zip
        if is_known or not self._reader.is_torchscript():
            return False
        self._verify()  # torch.jit.load is about to read it.
        return True

    def load(self, map_location: Any, module: Any, **options: Any) -> Any:
        def unpickle(take: Callable[[str], Any] | None) -> Any:
            try:
                return self._reader.load(take, map_location, module, **options)
            except pickle.UnpicklingError as refusal:
                if not internals.is_safe_unpickler(module):
                    raise
                raise pickle.UnpicklingError(f"{refusal}\n\n{self._remedy()}") from None

        if (catalog := self._catalog) is None:
            self._verify()
            count("handed_over")
            return unpickle(None)
        count("loads")
        options.pop("overall_storage", None)  # That is the mapping, which we do without.
        stored = {
            label.removeprefix("record "): handle
            for label, handle in catalog.raw_storages()
            if label.startswith("record data/")
        }
        # PyTorch swaps bytes on the host.
        is_swapped = not catalog.is_standard_zip and _swaps(self._reader)
        storages = Storages(catalog, [*stored.values()], unknown if is_swapped else self._where)
        if storages.are_placed and _plain.is_plain(catalog, module, options):
            made = _plain.build(catalog, storages, options["encoding"])
            if made is not _plain.UNUSUAL:
                return made
        numbers = {name: number for number, name in enumerate(stored)}

        def take(name: str) -> Any:
            if name in numbers:
                return storages.take(numbers[name])
            self._verify()  # Our labels do not spell this key as it is, so PyTorch reads it.
            return None

        return unpickle(take)

    def _verify(self) -> None:
        """All of the file, before PyTorch reads or maps any of its data."""
        if self._is_unverified:
            self._file.seek(self._start)
            _verification.verify_zip(self._file, with_data=self._checks_data)
            self._is_unverified = False

    def _remedy(self) -> str:
        self._file.seek(self._start)
        with contextlib.suppress(pickle.UnpicklingError):
            if names := sorted(serialization.get_unsafe_globals_in_checkpoint(self._file)):
                listed = ", ".join(map(printable, names))
                return f"All that the file needs is safe_globals([{listed}]). Or {INERT}"
        return INERT


def _swaps(reader: internals.ZipReader) -> bool:
    if (order := reader.record("byteorder")) is not None:
        return order != b"little"
    return serialization.get_default_load_endianness() is serialization.LoadEndianness.BIG
