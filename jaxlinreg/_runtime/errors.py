"""The library's errors and warnings, and how a warning is issued or collected.

This module does not import JAX, so that importing the package stays quick.
"""

import contextlib
import contextvars
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Many messages end with one of these remedies.
USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) at start-up and pass float64 data'
REMOVE_OFFSET = f"Subtract the offset or rescale before you pass it, or {USE_FLOAT64}"


class NumericalError(ArithmeticError):
    """The problem has no answer that the working precision can carry."""


class PrecisionWarning(UserWarning):
    """The working precision leaves few correct digits in this result."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it met its tolerance."""


class AssumptionWarning(UserWarning):
    """The data did not settle something, and the result rests on an assumption about it."""


class ColumnWarning(AssumptionWarning):
    """The labelled rows say nothing about a column, or about some of its levels."""


class _RowWarning(AssumptionWarning):
    """A warning about some rows, whose positions are in `rows`."""

    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(map(int, rows))


class OutlierWarning(_RowWarning):
    """Some picks lie so far from the other candidates that they may be corrupt. `rows` holds their positions."""


class LabelWarning(_RowWarning):
    """Some labels are left out of the fit. `rows` holds their positions.

    Each is a missing-value code such as −999, or a slip such as a moved decimal point, or has a code in its inputs.
    """


class RowError(ValueError):
    """Some rows of a table cannot be read. `rows` holds their positions, and `problem` what is wrong with the first."""

    def __init__(self, message: str, rows: Iterable[int] = (), problem: str = "") -> None:
        super().__init__(message)
        self.rows = list(map(int, rows))
        self.problem = problem


class _WarningCollector(NamedTuple):
    """An open `collecting` block: the kind of warning that it takes, and those that it has taken."""

    category: type[Warning]
    collected: list[Warning]


# The innermost block comes first.
_collectors: contextvars.ContextVar[tuple[_WarningCollector, ...]] = contextvars.ContextVar("collectors", default=())


@contextlib.contextmanager
def collecting(category: type[Warning]) -> Iterator[list[Warning]]:
    """Collect jaxlinreg's warnings of one kind in a list within this block, and do not issue them.

    Unlike `warnings.catch_warnings`, it affects no other thread.

    Args:
        category: the kind, such as AssumptionWarning.
    """
    collected: list[Warning] = []
    token = _collectors.set((_WarningCollector(category, collected), *_collectors.get()))
    try:
        yield collected
    finally:
        _collectors.reset(token)


def warn(message: str, category: type[Warning], **details: object) -> None:
    """Issue a warning, unless a `collecting` block takes it. The details go to the category's constructor.

    It points at the first line outside this package, so that each of the user's calls is reported.
    """
    for collector in _collectors.get():
        if issubclass(category, collector.category):
            collector.collected.append(category(message, **details))
            return
    frame = inspect.currentframe()
    stacklevel = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(category(message, **details), stacklevel=stacklevel)
