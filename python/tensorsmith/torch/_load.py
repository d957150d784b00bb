"""torch.load. PyTorch judges the arguments and the pickle, and we read the storages."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import types
import zipfile
from typing import Any

import torch
from torch import serialization
from torch.utils.serialization import config

from .. import _core
from .._io.faults import printable
from . import _plain
from ._arguments import INERT, unwrapped, wants_no_data
from ._counters import count
from ._load_legacy import load_legacy
from ._memory import open_file
from ._originals import rebound, torch_load
from ._storages import Storages, destination_for, unknown


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """torch.load, with its arguments and results. It reads in parallel, and checks checksums."""
    original = rebound(
        torch_load,
        _open_zipfile_reader=functools.partial(_Zip, map_location, mmap),
        _is_torchscript_zip=_Zip.is_torchscript,
        _load=_Zip.load,
        _legacy_load=load_legacy,
    )
    return original(
        f, map_location, pickle_module, weights_only=weights_only, mmap=mmap, **pickle_load_args
    )


class _Zip:
    """What torch.load gets for a reader. PyTorch's own is opened only if it is needed."""

    def __init__(self, map_location: Any, mmap: bool | None, file: Any) -> None:
        self._file, self._start = unwrapped(file), file.tell()
        self._where = destination_for(map_location)
        self._verifies = config.save.compute_crc32
        # A mapping is wanted for being lazy, which a copy to a GPU is not.
        stays_mapped = (config.load.mmap if mmap is None else mmap) and not (
            isinstance(map_location, (str, torch.device))
            and getattr(self._where(""), "type", "") == "cuda"
        )
        self._is_read = not (stays_mapped or wants_no_data(map_location))
        self._refusal: Exception | None = None
        self._catalog = self._open() if self._is_read else None

    def __enter__(self) -> _Zip:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._catalog is not None:
            self._catalog.close()

    @functools.cached_property
    def _reader(self) -> Any:
        self._file.seek(self._start)
        return serialization._open_zipfile_reader(self._file).file_like

    def is_torchscript(self) -> bool:
        is_known = self._catalog is not None and self._catalog.is_standard_zip
        return not is_known and bool(serialization._is_torchscript_zip(self._reader))

    def load(self, map_location: Any, module: Any, overall_storage: Any, **options: Any) -> Any:
        def unpickle(records: Any, mapping: Any = None) -> Any:
            try:
                return serialization._load(
                    records, map_location, module, overall_storage=mapping, **options
                )
            except pickle.UnpicklingError as refusal:
                if module is not torch._weights_only_unpickler:
                    raise
                raise pickle.UnpicklingError(f"{refusal}\n\n{self._remedy()}") from None

        if (catalog := self._catalog) is None:
            if self._is_read and self._verifies:
                self._verify()
            count("handed_over")
            return unpickle(self._reader, overall_storage)
        count("loads")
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
        return unpickle(_Records(self._reader, stored, storages))

    def _open(self) -> _core.Catalog | None:
        """None if only PyTorch can read the file."""
        self._file.seek(0, os.SEEK_END)
        size = self._file.tell()
        self._file.seek(self._start)
        try:
            catalog = open_file(self._file, self._verifies)
        except _core.CheckpointError as refusal:
            self._refusal = refusal
            return None
        # Of several zips in a row, PyTorch's reader finds the last and ours the first.
        if catalog.format == "zip" and self._start + catalog.end == size:
            return catalog
        catalog.close()
        return None

    def _verify(self) -> None:
        if record := _damaged_record(self._file):
            raise _core.CheckpointError(
                f"the checkpoint is damaged: record {printable(record)} does not match its "
                "checksum; download or copy the file again"
            ) from self._refusal

    def _remedy(self) -> str:
        self._file.seek(self._start)
        with contextlib.suppress(pickle.UnpicklingError):
            if names := sorted(serialization.get_unsafe_globals_in_checkpoint(self._file)):
                listed = ", ".join(map(printable, names))
                return f"All that the file needs is safe_globals([{listed}]). Or {INERT}"
        return INERT


def _damaged_record(file: Any) -> str | None:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            if not record.CRC:  # None was computed.
                continue
            with archive.open(record) as content:
                try:
                    while content.read(1 << 20):
                        pass
                except zipfile.BadZipFile:
                    return record.filename
    return None


def _swaps(archive: Any) -> bool:
    if archive.has_record("byteorder"):
        return bool(archive.get_record("byteorder") != b"little")
    return serialization.get_default_load_endianness() is serialization.LoadEndianness.BIG


class _Records:
    """PyTorch's reader of a zip, but for the storages."""

    def __init__(
        self, archive: Any, stored: dict[str, _core.StoredTensor], storages: Storages
    ) -> None:
        self._archive = archive
        self._numbers = {name: number for number, name in enumerate(stored)}
        self._storages = storages

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        if name not in self._numbers:  # a key that our messages would not spell as it is
            return self._archive.get_storage_from_record(name, size, kind)
        storage = self._storages.take(self._numbers[name])
        # PyTorch expects a tensor, and asks it only for its storage.
        typed = types.SimpleNamespace(_untyped_storage=storage)
        return types.SimpleNamespace(_typed_storage=lambda: typed, untyped_storage=lambda: storage)
