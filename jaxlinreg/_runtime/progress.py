"""Report the progress of long work to a listener, or show it on a terminal.

There are two kinds of report. Most functions open a named `stage` and `tick` off its steps, which are reported to the
listener that `listening` has set. The functions of `stream` take a `progress` argument instead, and report the rows
read, the passes over the data and the picks (the chosen rows) through a `StreamCounter`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

#: A listener is called with the stage's name, the number of steps done, and the total number or None if it is unknown.
Listener = Callable[[str, int, int | None], object]
# Work that ends sooner than this shows nothing.
_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.25
# tqdm hides the bar on a terminal that reports no size, so the size is given explicitly. `ncols=0` leaves out the
# meter, and `miniters=0` lets an update of no steps redraw the line.
_make_bar = functools.partial(tqdm, ncols=0, nrows=2, miniters=0)


@dataclasses.dataclass
class _Stage:
    """A named part of some long work, with its count of steps. One that lies inside another reports nothing."""

    name: str
    total: int | None
    is_inner: bool
    done: int = 0


_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
_stage: contextvars.ContextVar[_Stage | None] = contextvars.ContextVar("stage", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report the progress of long work, such as `suggest`, `fit`, `select` or `backtest`, to a listener in this block.

    Args:
        listener: it is called as listener(stage, steps done, total steps or None).
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def stage(name: str, total: int | None = None) -> Iterator[None]:
    """Count the ticks in this block as steps of a named stage, out of `total`. A stage within another is silent."""
    token = _stage.set(_Stage(name, total, is_inner=_stage.get() is not None))
    try:
        yield
    finally:
        _stage.reset(token)


def tick(done: int | None = None) -> None:
    """Report one more step of the current stage, or report that it has finished `done` steps so far."""
    listener = _listener.get()
    current = _stage.get()
    if listener is not None and current is not None and not current.is_inner:
        current.done = current.done + 1 if done is None else done
        listener(current.name, current.done, current.total)


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Keep a line of status up to date during long work within this block, as `suggest` always does.

    The line goes to standard error. Nothing is shown inside a `listening` block, or if standard error is not a
    terminal.
    """
    if _listener.get() is not None or not _has_terminal():
        yield
        return
    # "Reading" shows until the first stage reports.
    bar = _make_bar(desc="Reading", bar_format="{desc} ({elapsed})", delay=_QUIET_SECONDS, leave=False)
    finished = threading.Event()

    def describe_stage(name: str, done: int, total: int | None) -> None:
        bar.set_description_str(f"{name}: {done:,} of {total:,}" if total else name, refresh=False)

    def keep_drawing() -> None:
        while not finished.wait(_REDRAW_SECONDS):
            bar.update(0)

    # A thread draws the bar, so that its clock runs during a long pass.
    painter = threading.Thread(target=keep_drawing, daemon=True)
    painter.start()
    with bar, listening(describe_stage):
        try:
            yield
        finally:
            finished.set()
            painter.join()


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a function of `stream` has come.

    Attributes:
        rows: the number of rows that have been processed in this pass over the data.
        total_rows: the number of rows in one pass, or None for an iterable.
        passes: the number of this pass, counted from 1.
        picks: the number of rows that have been chosen so far.
        k: the number of rows to choose, or 0 if the function chooses no rows.
    """

    rows: int = 0
    total_rows: int | None = None
    passes: int = 0
    picks: int = 0
    k: int = 0


#: What a user may pass as `progress`: True for a bar, a function to call, or False or None for neither.
StreamListener = bool | None | Callable[[Progress], object]


@dataclasses.dataclass
class StreamCounter:
    """A running count of the rows, passes and picks of a stream, which tells its listener of each update."""

    listener: Callable[[Progress], object] = lambda _: None
    progress: Progress = Progress()

    def start_pass(self) -> None:
        """Count one more pass, and begin its rows at zero."""
        self.progress = dataclasses.replace(self.progress, rows=0, passes=self.progress.passes + 1)

    def update(self, **counts: int) -> None:
        """Set these fields of the progress, and tell the listener."""
        self.progress = dataclasses.replace(self.progress, **counts)
        self.listener(self.progress)


def _update_bar(bar: tqdm, progress: Progress) -> None:
    """Move the bar to the rows done in this pass, and show the passes and picks if rows are being chosen."""
    if progress.k:
        bar.set_description_str(f"Pass {progress.passes}, {progress.picks:,}/{progress.k:,} picks", refresh=False)
    bar.update(progress.rows - bar.n)


@contextlib.contextmanager
def stream_counter(progress: StreamListener, total_rows: int | None, k: int = 0) -> Iterator[StreamCounter]:
    """Yield a counter that reports as the user's `progress` argument asks. `total_rows` and `k` are as in `Progress`.

    True draws a bar only if standard error is a terminal.
    """
    if not (callable(progress) or progress is None or isinstance(progress, bool)):
        raise TypeError(f"Expected True, False or a callable for progress; got {progress!r}.")
    start = Progress(total_rows=total_rows, k=k)
    if progress is True and _has_terminal():
        with _make_bar(total=total_rows, unit=" rows", ncols=80) as bar:
            yield StreamCounter(functools.partial(_update_bar, bar), start)
    elif callable(progress):
        yield StreamCounter(progress, start)
    else:
        yield StreamCounter(progress=start)
