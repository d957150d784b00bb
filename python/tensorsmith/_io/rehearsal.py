"""Loads a zip before it is written, so that the loader alone says what is too much for it."""

from __future__ import annotations

import contextlib

from .. import _core
from .._limits import limits
from .archives.zip_writer import PlannedZip
from .frameworks.base import Framework
from .objects.allowed import Allowed
from .objects.realizer import Realizer


class _Silent(Framework):
    """Visits all that a load does, and has nothing to warn of."""

    keeps_attributes = True


def require_loadable(archive: PlannedZip) -> None:
    reading = _core.Reading(
        device_for=lambda location: "meta",
        place=None,
        dtype=None,
        mmap=False,
        progress=None,
        warn_unverified=None,
        note_failure=None,
    )
    try:
        source = archive.without_data("the file")
        with contextlib.closing(_core.Catalog.of_source(source, False, limits)) as catalog:
            Realizer(catalog, _Silent(), Allowed(()), catalog.read_all(reading)).run_all()
    except _core.CheckpointError as fault:
        why = str(fault).removesuffix("; download or copy the file again")
        raise ValueError(
            f"the object is not saved, as a load would say that {why}. "
            "Simplify that part, or leave it out"
        ) from None
