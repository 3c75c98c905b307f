"""Tell whoever is listening that long work is going on, and show it on a terminal."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

Listener = Callable[[str, int, int | None], object]
# Work that ends sooner than this shows nothing.
_QUIET_SECONDS = 1.0
# With its size given, it also shows on a terminal that reports none.
_bar = functools.partial(tqdm, ncols=0, nrows=2, miniters=0)


@dataclasses.dataclass
class _Stage:
    name: str
    total: int | None
    is_inner: bool
    done: int = 0


_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
_stage: contextvars.ContextVar[_Stage | None] = contextvars.ContextVar("stage", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Within this block, `suggest`, `fit`, `select` and `backtest` report their progress.

    Args:
        listener: it is called as listener(stage, steps done, steps in all or None).
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def stage(name: str, total: int | None = None) -> Iterator[None]:
    """Count the ticks inside. A stage within another is silent."""
    token = _stage.set(_Stage(name, total, is_inner=_stage.get() is not None))
    try:
        yield
    finally:
        _stage.reset(token)


def tick(done: int | None = None) -> None:
    """Report one more step, or this many in all."""
    listener = _listener.get()
    current = _stage.get()
    if listener is not None and current is not None and not current.is_inner:
        current.done = current.done + 1 if done is None else done
        listener(current.name, current.done, current.total)


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Within this block, long work keeps a line of status up to date, as `suggest` always does.

    Nothing is shown if someone is `listening`, or if standard error is no terminal.
    """
    if _listener.get() is not None or not _is_watched():
        yield
        return
    bar = _bar(desc="Reading", bar_format="{desc} ({elapsed})", delay=_QUIET_SECONDS, leave=False)
    finished = threading.Event()

    def note(name: str, done: int, total: int | None) -> None:
        bar.set_description_str(f"{name}: {done:,} of {total:,}" if total else name, refresh=False)

    def draw() -> None:
        while not finished.wait(0.25):
            bar.update(0)

    # A thread draws it, so that its clock runs during a long pass.
    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    with bar, listening(note):
        try:
            yield
        finally:
            finished.set()
            painter.join()


@dataclasses.dataclass(frozen=True)
class Progress:
    """`rows` of `total_rows` (None for an iterable) are done in pass number `passes`, and `picks` of `k` are made."""

    rows: int = 0
    total_rows: int | None = None
    passes: int = 0
    picks: int = 0
    k: int = 0


StreamListener = bool | None | Callable[[Progress], object]


@dataclasses.dataclass
class Counter:
    """The passes over a stream."""

    listener: Callable[[Progress], object] = lambda _: None
    progress: Progress = Progress()

    def start_pass(self) -> None:
        self.progress = dataclasses.replace(self.progress, rows=0, passes=self.progress.passes + 1)

    def update(self, **counts: int) -> None:
        self.progress = dataclasses.replace(self.progress, **counts)
        self.listener(self.progress)


def _draw(bar: tqdm, progress: Progress) -> None:
    if progress.k:
        bar.set_description_str(f"Pass {progress.passes}, {progress.picks:,}/{progress.k:,} picks", refresh=False)
    bar.update(progress.rows - bar.n)


@contextlib.contextmanager
def counting(progress: StreamListener, total_rows: int | None, k: int = 0) -> Iterator[Counter]:
    if not (callable(progress) or progress is None or isinstance(progress, bool)):
        raise TypeError(f"Expected True, False or a callable for progress; got {progress!r}.")
    start = Progress(total_rows=total_rows, k=k)
    if progress is True and _is_watched():
        with _bar(total=total_rows, unit=" rows", ncols=80) as bar:
            yield Counter(functools.partial(_draw, bar), start)
    else:
        yield Counter(progress, start) if callable(progress) else Counter(progress=start)
