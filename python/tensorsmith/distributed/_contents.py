"""An open checkpoint by the flat names that PyTorch's planners use."""

from __future__ import annotations

import io
import itertools
from collections.abc import Container, Hashable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from .. import _core
from .._io.faults import printable, shown
from .._io.frameworks.torch import Torch
from .._io.objects.allowed import Allowed
from .._io.objects.realizer import Realizer
from .._io.read.catalog import open_catalog
from .._io.read.encodings import as_asked
from .._io.read.gaps import Gaps
from .._io.read.reader import TensorReader
from .._io.read.targets import Target, targets_in
from .._io.sources import FileLike
from .._tensor import Tensor
from ._forms import Descriptions, described, described_as_either, quantized_among
from ._tied_heads import HEAD, tie_of_head


class Contents:
    def __init__(self, path: FileLike, verify: bool, lossy_cast: bool, whole: bool) -> None:
        """Without `whole`, what the ranks disagree on is listed as a value, and fails if read."""
        self._catalog = open_catalog(path, verify, lossy_cast, as_asked(False, None), whole=whole)
        self._gaps = Gaps(self._catalog)
        self.name = printable(self._catalog.name)
        self._reader = TensorReader(self._catalog, "cpu")
        # What is not a dict, such as a pickled module, has only its tensors to offer.
        items = self._catalog.flat_items() or [
            (name, [name], entry) for name, entry in self._catalog.entries().items()
        ]
        self._nodes = {name: node for name, _, node in items}
        self._paths = {
            name: tuple(
                key if type(key) is int and depth else str(key) for depth, key in enumerate(keys)
            )
            for name, keys, _ in items
        }
        if len(self._nodes) < len(items):
            raise _core.CheckpointError(
                f"{self.name} has keys that join to the same dotted name, which "
                "torch.distributed.checkpoint cannot tell apart; use tensorsmith.load"
            )
        self._quantized = dict(quantized_among(self._catalog, self._nodes))
        self._tie = tie = tie_of_head({*self._nodes, *self._quantized}, path)
        if tie is not None and tie.embedding in self._nodes:
            self._nodes[HEAD], self._paths[HEAD] = self._nodes[tie.embedding], (HEAD,)
        if tie is not None and tie.embedding in self._quantized:
            self._quantized[HEAD] = self._quantized[tie.embedding]

    def close(self) -> None:
        self._catalog.close()

    def metadata(self) -> Any:
        listed = {name: self._described(name, node) for name, node in self._nodes.items()}
        self._descriptions = Descriptions(listed, self._quantized) if self._quantized else listed
        about = dcp.metadata.StorageMeta(checkpoint_id=self.name)
        return dcp.Metadata(self._descriptions, planner_data=dict(self._paths), storage_meta=about)

    def _described(self, name: str, node: Any) -> Any:
        if type(node) is not _core.StoredTensor:
            return dcp.BytesStorageMetadata()
        if name in self._quantized:
            return described_as_either(node, self._quantized[name].weight)
        return described(node)

    def is_bytes(self, name: str) -> bool:
        return type(self._nodes[name]) is bytes

    def pickled(self, name: str, allowed: Allowed, replaced: object) -> io.BytesIO:
        """A planner unpickles without limits, so it gets a new pickle of what we built."""
        self._gaps.require(name)
        tensors = _ReadOnDemand(self._reader)
        realizer = Realizer(self._catalog, Torch(self._catalog), allowed, tensors)
        value = realizer.run(self._nodes[name])
        foreign = sorted(map(shown, realizer.foreign_names))
        if any(it.endswith((".DTensor", ".ShardedTensor")) for it in foreign):
            raise _core.CheckpointError(
                f"{self.name} has only one rank's part of '{shown(name)}'; give the Reader the "
                "folder that holds the files of every rank"
            )
        if foreign:
            raise _core.CheckpointError(
                f"{self.name} has '{shown(name)}', which needs code to be run; "
                f"if you trust it, give the Reader allow={foreign}"
            )
        # The planner would swap the dict's entry, and leave the model's own tensor as it was.
        # PyTorch's reader has it do so for a distributed checkpoint's plain values.
        is_usual = self._catalog.format == "distributed" and not isinstance(value, torch.Tensor)
        if isinstance(replaced, torch.Tensor) and not is_usual:
            raise _core.CheckpointError(
                f"{self.name} has '{shown(name)}' as something other than a dense tensor, such as "
                "a pickled array or a sparse or quantized tensor, which cannot fill one in place; "
                "use tensorsmith.load"
            )
        pickled = io.BytesIO()
        torch.save(value, pickled)
        pickled.seek(0)
        return pickled

    def fill(self, items: list[Any], tensors: list[Any], held: Container[str]) -> None:
        """Reads each item into its tensor. Those that are tied are checked before any is read.

        held: the names of all that the model has.
        """
        tied: dict[Hashable, list[tuple[Any, Any]]] = {}
        for item, tensor in zip(items, tensors, strict=True):
            if list(tensor.shape) != list(item.lengths):
                raise ValueError(
                    f"the planner gave a tensor of {list(tensor.shape)} for {list(item.lengths)} "
                    f"of {item.storage_index.fqn!r}"
                )
            if item.storage_index.fqn in self._quantized:
                self._choose_form(item, tensor, held)
            has_address = tensor.numel() and not _is_wrapper(tensor)
            identity = self._target(item, tensor).identity if has_address else id(tensor)
            tied.setdefault(identity, []).append((item, tensor))
        for group in tied.values():
            self._check_tied([item for item, _ in group], group[0][1].dtype)
        self._write([group[0] for group in tied.values()])

    def _choose_form(self, item: Any, tensor: Any, held: Container[str]) -> None:
        """A weight is decoded, unless the model has the same codes and operands."""
        name = item.storage_index.fqn
        weight, operands = self._quantized[name]
        key, codes = next(iter(weight.parts.items()))
        planned = list(self._descriptions[name].chunks[0].sizes)
        dtype = described(codes).properties.dtype
        is_alike = key == weight.name and (planned, tensor.dtype) == (codes.shape, dtype)
        if is_alike and all(operand in held for operand in operands):
            self._nodes[name] = codes
        elif weight.decoded is None:
            raise _core.CheckpointError(weight.fault)
        elif planned == weight.decoded.shape:
            self._nodes[name] = weight.decoded
        else:
            raise _core.CheckpointError(
                f"{self.name} has '{shown(name)}' quantized, so it fills a weight of shape "
                f"{weight.decoded.shape}, or codes of {codes.dtype._name} with all their operands; "
                "the model has neither"
            )

    def _check_tied(self, items: list[Any], dtype: Any) -> None:
        """These fill the same memory, so the checkpoint must have one value for them."""
        names = [item.storage_index.fqn for item in items]
        tie = self._tie
        if tie is not None and not tie.is_certain and HEAD in names and tie.embedding not in names:
            raise _core.CheckpointError(
                f"{self.name} has no '{HEAD}', and neither its config.json nor the model ties that "
                f"to '{shown(tie.embedding)}'; if they are one, tie them in the model, or put "
                '"tie_word_embeddings": true in config.json'
            )
        for pair in itertools.pairwise(items):
            first, second = (item.storage_index.fqn for item in pair)
            is_same_region = pair[0].storage_offsets == pair[1].storage_offsets
            if is_same_region and self._nodes[first].has_same_elements(self._nodes[second]):
                continue
            copies = [torch.empty(item.lengths, dtype=dtype, device="cpu") for item in pair]
            self._write(list(zip(pair, copies, strict=True)))
            if not torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies)):
                raise _core.CheckpointError(
                    f"{self.name} has different values for '{shown(first)}' and '{shown(second)}', "
                    "which are one tensor in the model; untie them, or leave one of the names out "
                    "of the state dict to load the other"
                )

    def _write(self, pairs: list[tuple[Any, Any]]) -> None:
        """What we cannot write to in place is read afterwards, one tensor at a time."""
        direct, indirect = [], []
        for item, tensor in pairs:
            view = None if _is_wrapper(tensor) else self._target(item, tensor).open_for_writing()
            if view is None:
                indirect.append((item, tensor))
            else:
                direct.append(self._request(item, view))
        self._reader.read(direct, None, is_streamed=True)
        for item, tensor in indirect:
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._write([(item, values)])
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(values)

    def _target(self, item: Any, tensor: Any) -> Target:
        name = item.storage_index.fqn
        target = targets_in({name: tensor})[name]
        if target.obstacle is not None:
            raise _core.Error(f"cannot load {self.name}: {name!r} {target.obstacle}")
        return target

    def _request(self, item: Any, view: Tensor) -> _core.Request:
        name = item.storage_index.fqn
        entry = self._nodes[name]
        region = tuple(
            slice(start, start + length)
            for start, length in zip(item.storage_offsets, item.lengths, strict=True)
        )
        return _core.Request(name, entry, region=region, into=view)


class _ReadOnDemand(dict[int, Tensor]):
    """The tensors within a value, such as a tuple, by identity."""

    def __init__(self, source: TensorReader) -> None:
        self._source = source

    def __missing__(self, identity: int) -> Tensor:
        self.update(self._source.read_all(None, {identity}))
        return self[identity]


def _is_wrapper(tensor: Any) -> bool:
    """Such as a weight that is trained in float8, whose own copy_ must fill it."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not tensor.is_meta
