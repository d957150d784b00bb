"""Parses any container, told by its content, into an Archive. No tensor data is read."""

from __future__ import annotations

import os
from typing import Any

from .. import _core
from .._core import CheckpointError
from .faults import Damaged, blaming, printable, shown
from .graph import Archive, Call, Extent, Pairs, StorageView, StoredBytes, StoredTensor
from .records import FolderRecords, unzipped_root
from .sources import FileLike, Input, as_path, open_path, open_stream


def parse(given: FileLike, verify: bool) -> Archive:
    path = as_path(given)
    if path is None:
        return _parse_input(open_stream(given), verify)
    if os.path.basename(path) == "data.pkl" and os.path.isdir(path.removesuffix(".pkl")):
        path = os.path.dirname(path) or "."
    if not os.path.isdir(path):
        return _parse_input(open_path(path), verify)
    root = unzipped_root(path)
    if root is None:
        return _parse_input(open_path(os.fsdecode(_core.find_weights(path))), verify)
    archive = Archive(printable(path))
    archive.format = "unzipped"
    with blaming(archive.name):
        FolderRecords(archive, root).read_into_archive()
    return archive


def _parse_input(file: Input, verify: bool, is_shard: bool = False) -> Archive:
    archive = Archive(file.name)
    archive.format = _core.recognise(file.source, file.start)
    archive.end = file.size
    with blaming(file.name):
        if archive.format == "zip":
            from .zip_reader import ZipRecords

            ZipRecords(archive, file, verify).read_into_archive()
        elif archive.format == "safetensors":
            _read_safetensors(archive, file)
        elif archive.format != "index":
            from .legacy import TarReader, read_stream

            if archive.format == "tar":
                archive.root = TarReader(archive, file).read()
            else:
                archive.format = "legacy"
                archive.root, archive.end = read_stream(archive, file)
        elif file.path is None or is_shard:
            raise CheckpointError(
                f"{file.name} is JSON, not weights; if it is a shard index, load it by its path"
            )
        else:
            _read_shards(archive, file.path, verify)
    return archive


def _read_safetensors(archive: Archive, file: Input) -> None:
    entries, archive.metadata = _core.read_safetensors_header(file.source, file.start)
    archive.root = Pairs([])
    for name, dtype, shape, strides, offset, size in entries:
        stored = StoredBytes(Extent(file, offset, size, f"tensor '{shown(name)}'"), dtype, "cpu")
        archive.storages.append(stored)
        archive.root.items += (
            name,
            StoredTensor(StorageView(stored, dtype, 0, size), dtype, 0, shape, strides),
        )
        archive.budget.earn(len(name) + 40)


def _entries_of(shard: Archive) -> dict[str, Any]:
    items = shard.root.items if type(shard.root) in (Pairs, Call) else None
    if items is None or any(type(name) is not str for name in items[::2]):
        raise Damaged(f"its shard {shard.name} is not a dict of named tensors")
    return dict(zip(items[::2], items[1::2], strict=True))


def _read_shards(archive: Archive, index: str, verify: bool) -> None:
    archive.format = "sharded"
    archive.root = Pairs([])
    weights = dict(_core.read_shard_index(index))
    shards: dict[str, dict[str, Any]] = {}
    for name, file in weights.items():
        key = os.path.normpath(file)
        if key not in shards:
            shard = _parse_input(
                open_path(os.path.join(os.path.dirname(index), file)), verify, True
            )
            archive.storages += shard.storages
            archive.metadata |= shard.metadata
            archive.budget.absorb(shard.budget)
            shards[key] = _entries_of(shard)
        if name not in shards[key]:
            _core.throw_shard_mismatch(index, file, name, True)
        archive.root.items += name, shards[key][name]
    for file, entries in shards.items():
        for name in entries.keys() - weights.keys():
            _core.throw_shard_mismatch(index, file, shown(name), False)
