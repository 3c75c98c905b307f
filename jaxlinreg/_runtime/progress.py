"""Tell whoever is listening, such as the command, that long work is going on."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Listener = Callable[[str, int, int | None], object]
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("listener", default=None)
_stage: contextvars.ContextVar[tuple[str, int | None, list[int]] | None] = contextvars.ContextVar("stage", default=None)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Within this block, `fit` and `backtest` report their progress.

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
    token = _stage.set((name if _stage.get() is None else "", total, [0]))
    try:
        yield
    finally:
        _stage.reset(token)


def tick() -> None:
    if (listener := _listener.get()) is not None and (current := _stage.get()) is not None and current[0]:
        name, total, done = current
        done[0] += 1
        listener(name, done[0], total)
