"""torch.load of the format before zip."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import types
from typing import Any

import torch
from torch import serialization

from .. import _core
from . import _plain
from ._arguments import INERT, unwrapped, wants_no_data
from ._counters import count
from ._memory import open_file
from ._originals import rebound
from ._storages import Storages, destination_for

# It has no checksums, so only speed is to be gained. Below this, only a plain file gains any.
_SMALLEST = 4 << 20
_MAGIC = pickle.dumps(serialization.MAGIC_NUMBER, 2)
_ON_DISK = io.BufferedReader, io.BufferedRandom, io.FileIO


def load_legacy(file: Any, map_location: Any, module: Any, **options: Any) -> Any:
    try:
        with contextlib.suppress(_NoGain):
            return _load(unwrapped(file), map_location, module, options)
        count("handed_over")
        return serialization._legacy_load(file, map_location, module, **options)
    except pickle.UnpicklingError as refusal:
        if module is not torch._weights_only_unpickler or "GLOBAL" not in str(refusal):
            raise
        raise pickle.UnpicklingError(f"{refusal}\n\nOr {INERT}") from None


class _NoGain(Exception):
    """PyTorch does as well. The file is where it was."""


def _load(file: Any, map_location: Any, module: Any, options: dict[str, Any]) -> Any:
    if type(file) not in _ON_DISK or module not in (pickle, torch._weights_only_unpickler):
        raise _NoGain
    start = file.tell()
    head = file.read(len(_MAGIC))
    file.seek(start)
    is_large = os.fstat(file.fileno()).st_size - start >= _SMALLEST
    if not (is_large or head == _MAGIC) or wants_no_data(map_location):
        raise _NoGain
    with contextlib.closing(_open(file)) as catalog:
        is_plain = _plain.is_plain(catalog, module, options)
        if not (is_large or is_plain):
            raise _NoGain
        storages = _storages_of(catalog, map_location)
        count("loads")
        made = _plain.build(catalog, storages, options["encoding"]) if is_plain else _plain.UNUSUAL
        if made is _plain.UNUSUAL:
            made = _unpickler_taking(storages)(file, map_location, module, **options)
        file.seek(start + catalog.end)
        return made


def _open(file: Any) -> _core.Catalog:
    try:
        return open_file(file, verify=False)
    except _core.CheckpointError:
        raise _NoGain from None


def _storages_of(catalog: _core.Catalog, map_location: Any) -> Storages:
    # A storage that is pickled in place is listed too.
    if catalog.format != "legacy" or "torch.storage._load_from_bytes" in catalog.global_names():
        raise _NoGain
    stored = [handle for _, handle in catalog.raw_storages()]
    storages = Storages(catalog, stored, destination_for(map_location))
    if not storages.are_placed:
        raise _NoGain
    return storages


def _unpickler_taking(storages: Storages) -> Any:
    """Told to skip the data, PyTorch asks where each storage goes, and gets one that is full."""
    numbers = iter(range(len(storages.devices)))
    return rebound(
        serialization._legacy_load,
        _serialization_tls=types.SimpleNamespace(skip_data=True),
        _get_restore_location=lambda _: lambda empty, tag: storages.take(next(numbers)),
    )
