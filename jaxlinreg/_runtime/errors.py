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
    """The problem cannot be solved in the floating-point type in use, as when it is singular or overflows."""


class PrecisionWarning(UserWarning):
    """The floating-point type in use leaves few correct digits in this result."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it met its tolerance."""


class AssumptionWarning(UserWarning):
    """The data left a question open, so the result depends on an assumption, which the message states."""


class ColumnWarning(AssumptionWarning):
    """The labelled rows carry no information about a column, or about some levels of a categorical column."""


class _RowWarning(AssumptionWarning):
    """A warning about some rows, whose positions are in `rows`."""

    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(map(int, rows))


class OutlierWarning(_RowWarning):
    """Some chosen rows lie so far from the other candidates that they may be corrupt. `rows` holds their positions."""


class LabelWarning(_RowWarning):
    """Some labelled rows are left out of the fit. `rows` holds their positions.

    Either the row's label looks like a missing code such as −999, or like a mistake such as a moved decimal
    point, or one of the row's inputs looks like a missing code.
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
    """Issue a warning, unless a `collecting` block takes it. `details` are keywords for the category's constructor.

    The warning is attributed to the innermost calling line outside this package. By default Python shows a given
    warning once for each line, so a warning that was attributed to our own line would be hidden on the user's other
    calls.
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
