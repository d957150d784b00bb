"""Tells what a zip is, when the core has found that it is not one PyTorch checkpoint."""

from __future__ import annotations

from ..._core import CheckpointError, OtherArchiveError
from ..faults import printable


def explain(archive: OtherArchiveError) -> CheckpointError:
    if archive.members and archive.members[0].endswith(".npy"):
        return CheckpointError(
            f"{printable(archive.file)} is a NumPy .npz file; open it with numpy.load"
        )
    return CheckpointError(*archive.args)
