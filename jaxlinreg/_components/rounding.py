"""Find the input columns whose rounding to float32 a basis or a kernel would notice.

That a column is rounded coarsely does no harm in itself: a model may ignore it, or be far too smooth to tell its values
apart. So the features are computed at some rows, and again with that column moved to the next float32.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from .._arrays.inputs import default_float, is_traced
from .._arrays.rounding import Rounding
from .._runtime.devices import run_program
from .._runtime.errors import REMOVE_OFFSET, NumericalError

if TYPE_CHECKING:
    from .component import Component

#: How many rows the features are compared at.
PROBED_ROWS = 64
# How much a feature may change with an erased column, and with one that float32 keeps the variation of.
_SLIGHT_CHANGE = 0.005
_GROSS_CHANGE = 0.1


def columns_needing_float64(component: "Component", x: np.ndarray) -> Iterator[int]:
    """The positions of the columns of x, (n, d) or (n,), whose rounding would change the features."""
    if x.ndim not in (1, 2) or x.size == 0:
        return
    rounding = Rounding.of(x, PROBED_ROWS)
    # A single timestamp has no variation to erase, but float32 cannot even hold its whole number.
    is_suspect = rounding.is_erased | (rounding.error > 1)
    for column in np.flatnonzero(is_suspect & np.isfinite(rounding.error)).tolist():
        if is_traced(component):  # its parameters are unknown, so it may notice
            is_noticed = rounding.is_erased[column]
        else:
            tolerance = _SLIGHT_CHANGE if rounding.is_erased[column] else _GROSS_CHANGE
            with jax.core.eval_context():
                is_noticed = _change_in_features(component, rounding.rows, column, x.dtype) > tolerance
        if is_noticed:
            yield column


def _change_in_features(component: "Component", rows: np.ndarray, column: int, dtype: np.dtype) -> float:
    """The greatest change in any feature, relative to its size, when this column moves to the next float32."""
    if dtype.kind in "iu":
        tokens = np.zeros(rows.shape, np.int32)
        if component.cast_inputs(tokens, np.dtype("float32")) is tokens:  # type: ignore[arg-type,comparison-overlap]
            return 0.0
    with np.errstate(over="ignore"):
        rounded = np.resize(rows, (PROBED_ROWS, rows.shape[1])).astype(np.float32)
    step = np.nextafter(rounded[:, column], np.float32(0)) - rounded[:, column]
    moved, anchors = rounded.copy(), rounded.copy()
    moved[:, column] += step
    # A kernel is flat where two rows meet, so half of the rows that it is compared with lie a few steps away.
    anchors[::2, column] += 4 * step[::2]
    features = np.asarray(
        run_program(_probed, (component, np.concatenate([rounded, moved]), anchors), (), work=0), float
    )
    before, after = np.split(np.where(np.isfinite(features), features, 0), 2)
    sizes = np.abs(before).max(0)
    # A feature that happens to be near zero at these rows is measured against the others, or against 1.
    sizes = np.maximum(sizes, min(sizes.max() or 1, 1))
    return float((np.abs(after - before) / sizes).max())


def _probed(component: "Component", x: Array, anchors: Array) -> Array:
    return component._probe(x, anchors, default_float())


def is_rounded_in_float32(dtype: np.dtype) -> bool:
    """Whether numbers of this type are about to be rounded, since float64 is off."""
    least_bytes = 8 if dtype.kind == "f" else 4
    return default_float() == np.float32 and dtype.kind in "fiu" and dtype.itemsize >= least_bytes


def refuse_erased_inputs(component: "Component", x: np.ndarray, name: str, remedy: str = REMOVE_OFFSET) -> None:
    """Raise if float32, which is all there is while float64 is off, would lose what the model needs of x."""
    if not is_rounded_in_float32(x.dtype):
        return
    if (column := next(columns_needing_float64(component, x), None)) is not None:
        raise NumericalError(
            f"Column {column_name(component, column)} of {name} {Rounding.of(x, PROBED_ROWS).describe(column)}, and "
            f"this model needs those digits. {remedy}."
        )


def column_name(component: "Component", column: int) -> str:
    """As a message gives it: its name in quotes, or else its position."""
    schema = component.input_schema
    return repr(schema.names[column]) if schema is not None and schema.names else str(column)
