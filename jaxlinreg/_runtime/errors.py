"""The library's error and warnings. This module does not import JAX."""

import inspect
import os
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) at start-up and pass float64 data'


class NumericalError(ArithmeticError):
    """The problem has no answer that the working precision can carry."""


class PrecisionWarning(UserWarning):
    """The working precision leaves few correct digits in this result."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped before it met its tolerance."""


class AssumptionWarning(UserWarning):
    """The data did not settle something, and the result rests on an assumption about it."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside this package, so that each of the user's calls is reported."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
