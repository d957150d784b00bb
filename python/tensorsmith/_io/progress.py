from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

Report = Callable[[int, int], object]
Progress = Report | bool | None


@contextlib.contextmanager
def reporting(progress: Progress, activity: str) -> Iterator[Report | None]:
    """A function of bytes done and bytes in all. True gives a bar, on a terminal, for long work."""
    if progress and progress is not True and not callable(progress):
        raise TypeError(f"progress is True or a function of (done, total), not {progress!r}")
    if progress is not True:
        yield progress or None
        return
    from tqdm import tqdm

    with tqdm(
        desc=activity, unit="B", unit_scale=True, delay=0.5, leave=False, disable=None
    ) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
