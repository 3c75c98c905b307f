"""Read what users pass beside a basis or a kernel: labelled rows, optional inputs, and rows on disk."""

import jax
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import LabelledRows, as_array, host_array, is_traced, one_or_each
from .._arrays.sources import Source
from .._runtime.types import ArrayLike, Table, shape_of
from ..tables._cells import has_names
from .component import Component, read_inputs
from .rounding import PROBED_ROWS, is_rounded_in_float32, refuse_erased_inputs


def read_like(component: Component, value: Table | None, name: str, shape: tuple[int, ...]) -> Array | None:
    """Optional inputs that must have the pool's columns, or None if there are none."""
    if value is None:
        return None
    array = read_inputs(component, value, name)
    if len(array) == 0:
        return None
    if array.shape[1:] != shape[1:]:
        columns = " × ".join(map(str, shape[1:]))
        raise ValueError(f"Expected {name} with {columns} columns, like the candidates; got shape {array.shape}.")
    return array


def source_of(component: Component, rows: Table, name: str) -> Source:
    """Like `read_inputs`, for rows that may be on disk."""
    if component.input_schema is None:
        source = Source(rows, name, any_shape=component.takes_any_shape)
    else:
        source = component.input_schema.source(rows, name)
    dtype = getattr(source.rows, "dtype", None)
    may_be_rounded = not isinstance(dtype, np.dtype) or is_rounded_in_float32(dtype)
    if may_be_rounded and not isinstance(source.rows, jax.Array) and component.n_inputs in (None, source.shape[1]):
        refuse_erased_inputs(component, source.glimpse(PROBED_ROWS), name)
    return source


def read_data(
    component: Component,
    x: Table,
    y: Table,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
    noise: ArrayLike | None = None,
) -> LabelledRows:
    """Check labelled rows. A scalar y marks x as a single row, as lax.scan hands it over."""
    labels = as_array(aligned_by_index(y, "y", x), "y")
    if labels.ndim == 0:
        labels = labels[None]
        x = _one_row(component, x)
    inputs = read_inputs(component, x, "x")
    n = len(inputs)
    if labels.ndim > 2 or len(labels) != n or labels.shape[1:] == (0,):
        raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {labels.shape}.")

    def per_row(value: ArrayLike | None, name: str) -> Array | None:
        if value is None:
            return None
        array = as_array(aligned_by_index(value, name, x), name)
        return array if array.shape == (n,) else one_or_each(array, n, name, "row", array.dtype)

    return LabelledRows(
        inputs,
        labels,
        per_row(sample_weight, "sample_weight"),
        per_row(noise_scale, "noise_scale"),
        per_row(noise, "noise"),
    )


def _one_row(component: Component, x: Table) -> Table:
    is_read_by_name = hasattr(x, "iloc") and component.input_schema is not None and component.input_schema.names
    if has_names(x) or is_read_by_name or len(shape_of(x)) >= 2:
        return x
    is_on_device = isinstance(x, jax.Array) or is_traced(x)
    return (as_array if is_on_device else host_array)(x, "x").reshape(1, -1)
