"""What the command tells its user, on standard error."""

import sys
from collections.abc import Iterable

# Takes the place of a status line on a terminal.
CLEAR = "\r\x1b[K"


class UserError(Exception):
    """A mistake that the user can put right. It is shown without a traceback."""


def say(message: str) -> None:
    print(f"{CLEAR * sys.stderr.isatty()}{message}\n", end="", file=sys.stderr, flush=True)


def listed(items: Iterable[object], limit: int = 12) -> str:
    shown = [repr(item) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")
