"""What the command tells its user, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# Takes the place of a status line on a terminal.
CLEAR = "\r\x1b[K"


class UserError(Exception):
    """A mistake that the user can put right. It is shown without a traceback."""


def say(message: str) -> None:
    print(f"{CLEAR * sys.stderr.isatty()}{message}\n", end="", file=sys.stderr, flush=True)


def listed(items: Iterable[object], limit: int = 12) -> str:
    shown = [repr(item) for item in items]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")


def one_value_each(flags: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Collect the (subject, value) pairs that repeated flags give, and refuse two values for one subject."""
    values: dict[str, T] = {}
    for subject, value in pairs:
        if values.setdefault(subject, value) != value:
            raise UserError(
                f"{subject!r} has two different values from {flags}: {values[subject]!r} and {value!r}. Give it one."
            )
    return values
