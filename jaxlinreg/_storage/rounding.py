"""Refuse to load what would be wrong once its 64-bit arrays are cut to 32 bits."""

from typing import Any

import numpy as np

from .._arrays.rounding import Rounding
from .._components.component import Component
from .._components.rounding import refuse_erased_inputs
from .._inference.precision import refuse_erased_labels
from .._runtime.errors import NumericalError

_REMEDY = 'It was saved in float64, so call jax.config.update("jax_enable_x64", True) before you load it'
# As when a factor is made, less than about one correct digit is refused.
_LEAST_PIVOT = 16 * float(np.finfo(np.float32).eps)


def check_process(model: Any, saved: dict[str, np.ndarray]) -> None:
    """`saved` holds its float64 arrays by field, as they are in the file."""
    if "x" in saved:
        refuse_erased_inputs(model.kernel, saved["x"], "the saved inputs", _REMEDY)
    if "residuals" in saved:
        refuse_erased_labels(saved["residuals"], 1 / np.asarray(model.beta), "the saved labels", _REMEDY)


def check_part(part: object, saved: dict[str, np.ndarray]) -> None:
    """For a basis, a Posterior or a LeastSquaresFit. `saved` holds its float64 arrays by field."""
    if isinstance(part, Component) and "centers" in saved:
        refuse_erased_inputs(part, saved["centers"], "the saved centres", _REMEDY)
    if "shift" in saved and "scale" in saved:
        shift, scale = np.broadcast_arrays(np.atleast_1d(saved["shift"]), saved["scale"])
        rounding = Rounding.of(shift + scale * np.array([[-1], [0], [1]]) / 3)
        if rounding.is_erased.any():
            column = int(rounding.is_erased.argmax())
            raise NumericalError(f"Column {column} of the saved basis's inputs {rounding.describe(column)}. {_REMEDY}.")
    # A pivot, over its column's length, is how much of that feature the earlier ones leave unexplained.
    for name, axis in (("factor", 0), ("root", 1)):
        if name in saved and saved[name].ndim == 2 and not isinstance(part, Component):
            is_lost = np.abs(saved[name].diagonal()) < _LEAST_PIVOT * np.linalg.norm(saved[name], axis=axis)
            if is_lost.any():
                raise NumericalError(
                    f"Feature column {is_lost.argmax()} of the saved weights is a linear combination of the others, "
                    f"to float32 precision. {_REMEDY}."
                )
