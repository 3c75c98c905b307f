"""Validate and convert the data that users pass with a basis or a kernel: labelled rows, other inputs, rows on disk.

The `component` of each function is that basis or kernel, whose schema, if it has one, turns a table into numbers. A
`name` is the name of the user's argument, for error messages. Inputs have n rows and d columns.
"""

import jax
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import LabelledRows, as_array, broadcast_to_length, host_array, is_traced
from .._arrays.sources import Source
from .._runtime.types import ArrayLike, Table, shape_of
from ..tables._cells import has_column_names
from .component import Component, read_inputs
from .rounding import PROBED_ROWS, is_rounded_in_float32, refuse_erased_inputs


def read_optional_inputs(component: Component, table: Table | None, name: str, shape: tuple[int, ...]) -> Array | None:
    """Convert inputs that must have the same columns as an array of this `shape`, such as the candidates.

    The number of rows may differ: only `shape[1:]` is compared. Return None for None or an empty table.
    """
    if table is None:
        return None
    inputs = read_inputs(component, table, name)
    if len(inputs) == 0:
        return None
    if inputs.shape[1:] != shape[1:]:
        columns = " × ".join(map(str, shape[1:]))
        raise ValueError(f"Expected {name} with {columns} columns, like the candidates; got shape {inputs.shape}.")
    return inputs


def read_source(component: Component, rows: Table, name: str) -> Source:
    """Return a `Source` that reads inputs a block at a time, so that they can stay on disk.

    Like `read_inputs`, it raises if a sample of the rows shows that float32 would lose digits that the component needs.
    A JAX array is not checked, since it has been rounded already. Nor are rows with the wrong number of columns.
    """
    if component.input_schema is None:
        source = Source(rows, name, any_shape=component.takes_any_shape)
    else:
        source = component.input_schema.source(rows, name)
    dtype = getattr(source.rows, "dtype", None)
    may_be_rounded = not isinstance(dtype, np.dtype) or is_rounded_in_float32(dtype)
    if may_be_rounded and not isinstance(source.rows, jax.Array) and component.n_inputs in (None, source.shape[1]):
        refuse_erased_inputs(component, source.sample_rows(PROBED_ROWS), name)
    return source


def read_labelled_rows(
    component: Component,
    x: Table,
    y: Table,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
    noise: ArrayLike | None = None,
) -> LabelledRows:
    """Validate and convert labelled rows. Each optional argument is a scalar or has one value for each row.

    y is (n,), or (n, t) for t outputs. A scalar y means that x is a single row, which is how `lax.scan` hands it over.

    `sample_weight` is how many times a row counts. `noise_scale` multiplies the model's noise variance at a row.
    `noise` is the standard deviation of any further noise that the row's label is known to have.
    """
    labels = as_array(aligned_by_index(y, "y", x), "y")
    if labels.ndim == 0:
        labels = labels[None]
        x = _as_table_of_one_row(component, x)
    inputs = read_inputs(component, x, "x")
    n = len(inputs)
    if labels.ndim > 2 or len(labels) != n or labels.shape[1:] == (0,):
        raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {labels.shape}.")

    def read_per_row(value: ArrayLike | None, name: str) -> Array | None:
        if value is None:
            return None
        array = as_array(aligned_by_index(value, name, x), name)
        return array if array.shape == (n,) else broadcast_to_length(array, n, name, "row", array.dtype)

    return LabelledRows(
        inputs,
        labels,
        read_per_row(sample_weight, "sample_weight"),
        read_per_row(noise_scale, "noise_scale"),
        read_per_row(noise, "noise"),
    )


def _as_table_of_one_row(component: Component, x: Table) -> Table:
    """Reshape a scalar or a vector to (1, d). Named columns, and arrays of more axes, are returned as they are."""
    # Only pandas objects have `iloc`. A Series is one row, whose index names the columns.
    is_read_by_name = hasattr(x, "iloc") and component.input_schema is not None and bool(component.input_schema.names)
    if has_column_names(x) or is_read_by_name or len(shape_of(x)) >= 2:
        return x
    if isinstance(x, jax.Array) or is_traced(x):
        return as_array(x, "x").reshape(1, -1)
    # The row stays on the host, where `read_inputs` can still see the digits that float32 would lose.
    return host_array(x, "x").reshape(1, -1)
