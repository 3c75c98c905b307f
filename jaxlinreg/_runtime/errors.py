"""The library's error and warnings. This module does not import JAX."""

import contextlib
import contextvars
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(map(int, rows))


class OutlierWarning(_RowWarning):
    """Some picks lie so far from the other candidates that they may be corrupt. `rows` holds their positions."""


class LabelWarning(_RowWarning):
    """Some labels are left out, as codes or slips, or since their inputs hold codes. `rows` holds their positions."""


class RowError(ValueError):
    """Some rows of a table cannot be read. `rows` holds their positions, and `problem` what is wrong with the first."""

    def __init__(self, message: str, rows: Iterable[int] = (), problem: str = "") -> None:
        super().__init__(message)
        self.rows = list(map(int, rows))
        self.problem = problem


_collectors: contextvars.ContextVar[tuple[tuple[type[Warning], list[Warning]], ...]] = contextvars.ContextVar(
    "collectors", default=()
)


@contextlib.contextmanager
def collecting(category: type[Warning]) -> Iterator[list[Warning]]:
    """Within this block, jaxlinreg's warnings of one kind go into a list and are not issued.

    Unlike `warnings.catch_warnings`, it affects no other thread.

    Args:
        category: the kind, such as AssumptionWarning.
    """
    collected: list[Warning] = []
    token = _collectors.set(((category, collected), *_collectors.get()))
    try:
        yield collected
    finally:
        _collectors.reset(token)


def warn(message: str, category: type[Warning], **details: object) -> None:
    """Warn at the first line outside this package, so that each of the user's calls is reported."""
    for wanted, collected in _collectors.get():
        if issubclass(category, wanted):
            collected.append(category(message, **details))
            return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    warnings.warn(category(message, **details), stacklevel=level)
