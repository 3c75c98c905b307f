"""Tell the command's user about progress and mistakes. Messages go to standard error, and leave the output clean."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# On a terminal, this erases the line of progress that a message takes the place of.
CLEAR_LINE = "\r\x1b[K"


class UserError(Exception):
    """A mistake that the user can put right. It is shown without a traceback."""


def say(message: str) -> None:
    """Write a line to standard error."""
    clear = CLEAR_LINE if sys.stderr.isatty() else ""
    print(f"{clear}{message}\n", end="", file=sys.stderr, flush=True)


def quote_list(items: Iterable[object], max_shown: int = 12) -> str:
    """Join the reprs of the first `max_shown` items for a message, and say how many more there are."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - max_shown:,} more" if len(shown) > max_shown else ""
    return ", ".join(shown[:max_shown]) + rest


def one_value_each(flags: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Make a dict of (subject, value) pairs from repeated flags, and raise if a subject has two different values.

    A subject is what a flag is about, such as a column or a file. `flags` names the flags in the message.
    """
    values: dict[str, T] = {}
    for subject, value in pairs:
        if values.setdefault(subject, value) != value:
            raise UserError(
                f"{subject!r} has two different values from {flags}: {values[subject]!r} and {value!r}. Give it one."
            )
    return values
