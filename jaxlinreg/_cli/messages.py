"""What the command tells its user, on standard error."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """A mistake that the user can put right. It is shown without a traceback."""


_screen = threading.RLock()
_showing = [False]


def show_status(line: str) -> None:
    """On a terminal, one line that the next takes the place of."""
    with _screen:
        if sys.stderr.isatty() and (line or _showing[0]):
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            _showing[0] = bool(line)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the status line away from what is printed here."""
    with _screen:
        show_status("")
        yield


def say(message: str) -> None:
    with undisturbed():
        print(message, file=sys.stderr, flush=True)


def listed(items: Iterable[object], limit: int = 12) -> str:
    shown = [repr(item) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")
