"""Refuse to load what would be wrong once its 64-bit arrays are cut to 32 bits, as they are while float64 is off.

The public checks take `saved`, which maps the names of one object's fields to their float64 arrays as they are in the
file. It is empty if nothing was cut. To *erase* a column is to keep fewer than three digits of its variation.
"""

from typing import Any

import numpy as np

from .._arrays.rounding import Rounding
from .._components.component import Component
from .._components.rounding import refuse_erased_inputs
from .._inference.precision import refuse_erased_labels
from .._runtime.errors import NumericalError

_REMEDY = 'It was saved in float64, so call jax.config.update("jax_enable_x64", True) before you load it'
# A smaller relative pivot (see `_check_relative_pivots`) would leave less than about one correct digit. The 16 matches
# the relative error of 1/16 at which the solver refuses a new factor (`MAX_RELATIVE_ERROR` in `_runtime/status.py`).
_MIN_RELATIVE_PIVOT = 16 * float(np.finfo(np.float32).eps)


def check_process(model: Any, saved: dict[str, np.ndarray]) -> None:
    """Raise if float32 would erase variation that a Process of this model needs, in its inputs or its labels.

    A Process keeps its labels as "residuals", which are the labels less the prior's mean. So the residuals are what is
    checked, though the error calls them labels. Their rounding is compared with the noise, whose variance is 1 / beta.
    """
    if "x" in saved:
        refuse_erased_inputs(model.kernel, saved["x"], "the saved inputs", _REMEDY)
    if "residuals" in saved:
        noise_variance = 1 / np.asarray(model.beta)
        refuse_erased_labels(saved["residuals"], noise_variance, "the saved labels", _REMEDY)


def check_part(part: object, saved: dict[str, np.ndarray]) -> None:
    """Raise if float32 would ruin the centres, the rescaling or the triangular matrix that one loaded object holds.

    `part` is any of the library's objects in the file, such as a posterior, its model or that model's basis. Each is
    checked as it is built, for its own fields only. A `Component` is a basis or a kernel.
    """
    if isinstance(part, Component) and "centers" in saved:
        refuse_erased_inputs(part, saved["centers"], "the saved centres", _REMEDY)
    if "shift" in saved and "scale" in saved:
        _check_rescaling(saved["shift"], saved["scale"])
    if not isinstance(part, Component):
        # A Posterior's "factor" is a square root of its precision, with a column for each feature. A LeastSquaresFit's
        # "root" is a square root of a covariance, with a row for each feature.
        for name, axis in (("factor", 0), ("root", 1)):
            if name in saved and saved[name].ndim == 2:
                _check_relative_pivots(saved[name], axis)


def _check_rescaling(shift: np.ndarray, scale: np.ndarray) -> None:
    """Raise if float32 would erase the inputs that a basis expects, which vary by about `scale` around `shift`."""
    shift, scale = np.broadcast_arrays(np.atleast_1d(shift), scale)
    # The file lacks the inputs, so three rows stand for them: the shift, and a third of the scale to each side. Whole
    # steps from a round shift could be exact in float32, and so hide the rounding. Thirds seldom are.
    typical_inputs = shift + scale * np.array([[-1], [0], [1]]) / 3
    rounding = Rounding.of(typical_inputs)
    if rounding.is_erased.any():
        column = int(rounding.is_erased.argmax())
        raise NumericalError(f"Column {column} of the saved basis's inputs {rounding.describe(column)}. {_REMEDY}.")


def _check_relative_pivots(triangle: np.ndarray, axis: int) -> None:
    """Raise if a triangular matrix is singular to float32 precision.

    A *relative pivot* is a diagonal entry divided by the norm of its feature's column (`axis` 0) or row (`axis` 1). It
    measures how far that feature is from a linear combination of the others.
    """
    is_lost = np.abs(triangle.diagonal()) < _MIN_RELATIVE_PIVOT * np.linalg.norm(triangle, axis=axis)
    if is_lost.any():
        raise NumericalError(
            f"Feature column {is_lost.argmax()} of the saved weights is a linear combination of the others, "
            f"to float32 precision. {_REMEDY}."
        )
