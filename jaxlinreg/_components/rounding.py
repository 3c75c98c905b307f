"""Find the input columns whose rounding to float32 a basis or a kernel would notice.

A column is *erased* if rounding to float32 moves its values by more than 0.001 of their spread, as with timestamps that
are seconds apart. Erasure does no harm in itself: a model may ignore the column, or be too smooth to tell its values
apart. So the basis or kernel, the *component*, is *probed*. Its features are computed at a sample of the rows, and
again with that column moved to the next float32 towards zero. For a kernel, its covariances with some nearby rows, the
*anchors*, take the place of features.
"""

from collections.abc import Iterator
from typing import Protocol

import jax
import numpy as np
from jax import Array

from .._arrays.inputs import default_float, is_traced
from .._arrays.rounding import Rounding
from .._runtime.devices import run_program
from .._runtime.errors import REMOVE_OFFSET, NumericalError
from ..tables import Schema

#: The features are compared at this many rows.
PROBED_ROWS = 64
# These are the largest relative changes in a feature that count as harmless, when a column moves by one float32 step.
# Both are empirical.
_TOLERANCE_IF_ERASED = 0.005
_TOLERANCE_IF_NOT_ERASED = 0.1


class Probeable(Protocol):
    """The part of a `Component` that the checks here use."""

    @property
    def input_schema(self) -> Schema | None:
        """Return the schema by which it reads tables, if it has one."""

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Return x in the type in which it takes inputs when it computes in `dtype`. That may be x itself."""

    def _probe(self, x: Array, anchors: Array, dtype: np.dtype) -> Array:
        """Return a basis's features at x, or a kernel's covariances between x and the anchors."""


def columns_needing_float64(component: Probeable, x: np.ndarray) -> Iterator[int]:
    """Yield the positions of the columns of x, (n, d) or (n,), that float32 holds too coarsely for this component.

    A column is probed only if it is erased, or if rounding would move a sampled value by more than 1. It is yielded if
    the probe changes some feature by more than the tolerance. If the component is traced, as under jit, every erased
    column is yielded instead. Inputs of more than two axes, such as images, yield nothing.
    """
    if x.ndim not in (1, 2) or x.size == 0:
        return
    # This has a sample of the rows, and for each column the most that float32 moves a sampled value (its `error`).
    rounding = Rounding.of(x, PROBED_ROWS)
    # A lone timestamp has no spread, so it is never erased. Yet float32 rounds a value near 1.7e9 by up to 64.
    is_suspect = rounding.is_erased | (rounding.error > 1)
    for column in np.flatnonzero(is_suspect & np.isfinite(rounding.error)).tolist():
        if is_traced(component):
            # Under jit the component's parameters have no values, so it cannot be probed.
            is_noticed = rounding.is_erased[column]
        else:
            tolerance = _TOLERANCE_IF_ERASED if rounding.is_erased[column] else _TOLERANCE_IF_NOT_ERASED
            with jax.core.eval_context():  # The probe must give numbers, even inside a caller's jit.
                is_noticed = _change_in_features(component, rounding.rows, column, x.dtype) > tolerance
        if is_noticed:
            yield column


def _change_in_features(component: Probeable, rows: np.ndarray, column: int, stored_dtype: np.dtype) -> float:
    """Return the greatest change in any feature, relative to its size, when this column moves to the next float32.

    The change is 0 for integer inputs that the component takes as they are.
    """
    if stored_dtype.kind in "iu" and _keeps_integers(component, rows.shape):
        return 0.0
    with np.errstate(over="ignore"):
        # The rows are repeated up to a fixed number, so that inputs of any length share one compiled program.
        rounded = np.resize(rows, (PROBED_ROWS, rows.shape[1])).astype(np.float32)
    step = np.nextafter(rounded[:, column], np.float32(0)) - rounded[:, column]
    moved = rounded.copy()
    moved[:, column] += step
    # A smooth kernel has zero slope at zero distance, so half of the anchors are moved four steps away.
    anchors = rounded.copy()
    anchors[::2, column] += 4 * step[::2]

    # This runs the probe under jit. `work=0` says that it computes little, so the quickest compilation is best.
    probed = run_program(_probe_program, (component, np.concatenate([rounded, moved]), anchors), (), work=0)
    features = np.asarray(probed, float)
    before, after = np.split(np.where(np.isfinite(features), features, 0), 2)
    sizes = np.abs(before).max(0)
    # A feature may be near zero at all these rows, so its size has a floor: the largest feature's size, capped at 1.
    least_size = sizes.max() if 0 < sizes.max() < 1 else 1
    return float((np.abs(after - before) / np.maximum(sizes, least_size)).max())


def _keeps_integers(component: Probeable, shape: tuple[int, ...]) -> bool:
    """Say whether the component takes integer inputs of this shape as they are, so that they are never rounded."""
    dummy = np.zeros(shape, np.int32)
    return component.cast_inputs(dummy, np.dtype("float32")) is dummy  # type: ignore[arg-type,comparison-overlap]


def _probe_program(component: Probeable, x: Array, anchors: Array) -> Array:
    """Call the component's probe. Compiled code is cached by function identity, so this cannot be a closure."""
    return component._probe(x, anchors, default_float())


def is_rounded_in_float32(dtype: np.dtype) -> bool:
    """Say whether float64 is off, and numbers of this type can have more digits than float32 holds."""
    # Float32 has a 24-bit significand, so it rounds float64 and integers of 32 bits or more.
    least_bytes = 8 if dtype.kind == "f" else 4
    return default_float() == np.float32 and dtype.kind in "fiu" and dtype.itemsize >= least_bytes


def refuse_erased_inputs(component: Probeable, x: np.ndarray, name: str, remedy: str = REMOVE_OFFSET) -> None:
    """Raise if float64 is off, and float32 would lose digits of x that the model needs.

    The message calls the inputs `name`, and ends with the `remedy`.
    """
    if not is_rounded_in_float32(x.dtype):
        return
    column = next(columns_needing_float64(component, x), None)
    if column is not None:
        raise NumericalError(
            f"Column {column_name(component, column)} of {name} {Rounding.of(x, PROBED_ROWS).describe(column)}, and "
            f"this model needs those digits. {remedy}."
        )


def column_name(component: Probeable, column: int) -> str:
    """Return what a message calls an input column: its name in quotes if it has one, or else its position."""
    schema = component.input_schema
    if schema is not None and schema.names:
        return repr(schema.names[column])
    return str(column)
