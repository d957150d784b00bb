"""Any checkpoint as storage for torch.distributed.checkpoint to load from."""

from __future__ import annotations

import contextlib
import io
import os
import uuid
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

from .. import _core
from .._io.faults import shown
from .._io.objects.allowed import Allowed
from .._io.sources import FileLike, StorageOptions, located
from ._contents import Contents
from ._metadata import SavedMetadata, metadata_file, names_metadata, needs_whole_folder
from ._versions import version_of

_ZIP_SIGNATURE = b"PK\3\4"


class Reader(dcp.StorageReader):  # type: ignore[misc]
    """A `storage_reader` for `torch.distributed.checkpoint.load`, which takes any checkpoint.

    Each rank reads its own regions straight into its tensors, cast to their dtypes. So a Hugging
    Face folder fills a sharded model with no conversion. None of the checkpoint's code is run.
    PyTorch raises a failure on any rank as a `CheckpointException`, which holds the cause.

    Args:
        path: A distributed checkpoint, or any other that `tensorsmith.load` takes.
        verify: Checks checksums. One covers a whole chunk, so a rank reads all of each chunk that
            it touches.
        lossy_cast: Accepts a cast that loses values, which is otherwise a `LossyCastError`.
        allow: Classes that may be built for the values around the tensors. Any other is an error.
        storage_options: For a URL, the settings of its store, such as an endpoint or credentials.

    Example:
        >>> import torch
        >>> import torch.distributed.checkpoint as dcp
        >>> from tensorsmith.distributed import Reader
        >>> layers = torch.nn.Sequential(torch.nn.Linear(4, 3))
        >>> state = {"model": layers.state_dict(), "epoch": 0}
        >>> dcp.load(state, storage_reader=Reader("model.pt"))
        >>> state["epoch"]
        3
    """

    def __init__(
        self,
        path: FileLike,
        *,
        verify: bool = True,
        lossy_cast: bool = False,
        allow: Iterable[Any] = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self._path = located(path, storage_options)
        self._storage_options = storage_options
        self._verify = verify
        self._lossy_cast = lossy_cast
        self._allowed = Allowed(allow)
        self._contents: Contents | None = None
        self._failure: Exception | None = None
        self.load_id = str(uuid.uuid4())

    def reset(self, checkpoint_id: Any = None) -> None:
        self._contents = self._failure = None
        self.load_id = str(uuid.uuid4())
        if checkpoint_id:
            self._path = located(checkpoint_id, self._storage_options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return isinstance(checkpoint_id, (str, os.PathLike))

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        # After a failure, dcp.load asks again with a rank, and would then raise an AssertionError
        # in the place of ours. So ours waits for the next step.
        if self._failure is not None and "rank" in kwargs:
            return dcp.Metadata({}, planner_data={})
        self._failure = None
        try:
            self._rank = kwargs.get("rank", dist.get_rank() if dist.is_initialized() else 0)
            self._metadata_file = metadata_file(self._path, self._rank)
            return self._open(self._metadata_file or self._path)
        except Exception as failure:
            self._failure = failure
            raise

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        # Only now is the rank within the load's own group known.
        rank = kwargs.get("rank", self._rank)
        if self._metadata_file is None or names_metadata(self._path):
            return
        if rank != self._rank:
            self._metadata_file = metadata_file(self._path, rank) or self._metadata_file
        # The core joins the ranks of a folder, and refuses if they differ or one is unfinished.
        is_joined = needs_whole_folder(self._metadata_file, rank, _world_size())
        path = self._path if is_joined else self._metadata_file
        if path != self._opened_path:
            vars(metadata).update(vars(self._open(path)))

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        contents, self._contents = self._contents, None
        if contents is None:
            raise RuntimeError("the Reader has not read its metadata; pass it to dcp.load")
        with contextlib.closing(contents):
            # Every rank has opened it by now, so if none sees a change, all have one version.
            if self._version() != self._opened_version:
                raise _core.CheckpointError(
                    f"{contents.name} was saved again while the ranks opened it; load it again"
                )
            self._read(contents, plan.items, planner)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(self, contents: Contents, items: list[Any], planner: Any) -> None:
        regions = [item for item in items if item.type != LoadItemType.BYTE_IO]
        others = [item for item in items if item.type == LoadItemType.BYTE_IO]
        values = self._values(contents, others, planner)
        # A rank's plan leaves out the tensors that it has no part of.
        held = {*getattr(planner, "state_dict", ()), *(it.storage_index.fqn for it in items)}
        # A planner that commits tensors may hand out a temporary one each time.
        is_direct = type(planner).commit_tensor is dcp.DefaultLoadPlanner.commit_tensor
        for batch in [regions] if is_direct else [[item] for item in regions]:
            tensors = [planner.resolve_tensor(item).detach() for item in batch]
            contents.fill(batch, tensors, held)
            for item, tensor in zip(batch, tensors, strict=True):
                planner.commit_tensor(item, tensor)
        for item, value in zip(others, values, strict=True):
            planner.load_bytes(item, value)

    def _values(self, contents: Contents, items: list[Any], planner: Any) -> list[io.BytesIO]:
        """What `load_bytes` gets for each item. Only a custom one gets the stored bytes."""
        held = getattr(planner, "state_dict", {})
        values = [
            contents.pickled(item.storage_index.fqn, self._allowed, held.get(item.dest_index.fqn))
            for item in items
        ]
        if self._saved is None:
            return values
        if getattr(planner.load_bytes, "__func__", None) is not dcp.DefaultLoadPlanner.load_bytes:
            stored = self._saved.stored_bytes(items)
            return [io.BytesIO(stored[item.storage_index.fqn]) for item in items]
        # The core gives an item that it cannot parse as its bytes, which are not the saved value.
        doubtful = [item for item in items if contents.is_bytes(item.storage_index.fqn)]
        for name, content in self._saved.stored_bytes(doubtful).items():
            if not content.startswith(_ZIP_SIGNATURE):
                raise _core.CheckpointError(
                    f"{contents.name} has '{shown(name)}' in a form that torch.save does not "
                    "write; unless it is damaged, load it with the planner that matches the one "
                    "that saved it"
                )
        return values

    def _open(self, path: FileLike) -> Any:
        self._opened_path = path
        self._opened_version = self._version()
        self._saved = None if self._metadata_file is None else SavedMetadata(self._metadata_file)
        self._contents = Contents(path, self._verify, self._lossy_cast, whole=self._saved is None)
        metadata = self._contents.metadata()
        if self._saved is not None:
            self._saved.restore(metadata)
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def _version(self) -> object:
        return version_of(self._opened_path) if _world_size() > 1 else None


def _world_size() -> int:
    return int(dist.get_world_size()) if dist.is_initialized() else 1
