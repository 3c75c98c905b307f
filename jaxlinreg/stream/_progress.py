"""Counts of the work done, and a bar that shows them."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator


@dataclasses.dataclass(frozen=True)
class Progress:
    """`rows` of `total_rows` (None for an iterable) are done in pass number `passes`, and `picks` of `k` are made."""

    rows: int = 0
    total_rows: int | None = None
    passes: int = 0
    picks: int = 0
    k: int = 0


Listener = bool | None | Callable[[Progress], object]


class Counter:
    def __init__(self, listener: Callable[[Progress], object], progress: Progress) -> None:
        self.listener, self.progress = listener, progress

    def start_pass(self) -> None:
        self.progress = dataclasses.replace(self.progress, rows=0, passes=self.progress.passes + 1)

    def update(self, **counts: int) -> None:
        self.progress = dataclasses.replace(self.progress, **counts)
        self.listener(self.progress)


def _draw(progress: Progress) -> None:
    line = f"{progress.rows:,} rows"
    if progress.total_rows:
        filled = 30 * progress.rows // progress.total_rows
        line = f"[{'#' * filled:-<30}] {progress.rows / progress.total_rows:4.0%}"
    if progress.k:
        line += f" of pass {progress.passes}, {progress.picks:,}/{progress.k:,} picks"
    print(f"\r{line}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def counting(progress: Listener, total_rows: int | None, k: int = 0) -> Iterator[Counter]:
    if not (callable(progress) or progress is None or isinstance(progress, bool)):
        raise TypeError(f"Expected True, False or a callable for progress; got {progress!r}.")
    bar = progress is True and sys.stderr.isatty()
    listener = progress if callable(progress) else _draw if bar else lambda _: None
    try:
        yield Counter(listener, Progress(total_rows=total_rows, k=k))
    finally:
        if bar:
            print(file=sys.stderr)
