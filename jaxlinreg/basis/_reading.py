"""Read what users pass beside a basis: labelled rows, optional inputs, and rows on disk."""

from jax import Array

from .._runtime.frames import matched
from .._runtime.inputs import Data, as_array, one_or_each
from .._runtime.sources import Source
from .._runtime.types import ArrayLike, Table, shape_of
from ..tables._cells import has_names
from ._core import Basis, read_inputs


def read_like(basis: Basis, value: Table | None, name: str, shape: tuple[int, ...]) -> Array | None:
    """Optional inputs that must have the pool's columns, or None if there are none."""
    if value is None:
        return None
    array = read_inputs(basis, value, name)
    if len(array) == 0:
        return None
    if array.shape[1:] != shape[1:]:
        columns = " × ".join(map(str, shape[1:]))
        raise ValueError(f"Expected {name} with {columns} columns, like the candidates; got shape {array.shape}.")
    return array


def source_of(basis: Basis, rows: Table, name: str) -> Source:
    """Like `read_inputs`, for rows that may be on disk."""
    if basis.input_schema is None:
        return Source(rows, name, any_shape=basis.takes_any_shape)
    return basis.input_schema.source(rows, name)


def read_data(
    basis: Basis, x: Table, y: Table, sample_weight: ArrayLike | None = None, noise_scale: ArrayLike | None = None
) -> Data:
    """Check labelled rows. A scalar y marks x as a single row, as lax.scan hands it over."""
    labels = as_array(matched(y, "y", x), "y")
    if labels.ndim == 0:
        labels = labels[None]
        x = _one_row(basis, x)
    inputs = read_inputs(basis, x, "x")
    n = len(inputs)
    if labels.ndim > 2 or len(labels) != n or labels.shape[1:] == (0,):
        raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {labels.shape}.")

    def per_row(value: ArrayLike | None, name: str) -> Array | None:
        if value is None:
            return None
        array = as_array(matched(value, name, x), name)
        return array if array.shape == (n,) else one_or_each(array, n, name, "row", array.dtype)

    return Data(inputs, labels, per_row(sample_weight, "sample_weight"), per_row(noise_scale, "noise_scale"))


def _one_row(basis: Basis, x: Table) -> Table:
    is_read_by_name = hasattr(x, "iloc") and basis.input_schema is not None and basis.input_schema.names
    if has_names(x) or is_read_by_name or len(shape_of(x)) >= 2:
        return x
    return as_array(x, "x").reshape(1, -1)
