"""This module finds nearest neighbours by a kernel's distance, and says what their errors foretell.

The squared distance between two rows is k(a, a) + k(b, b) − 2 k(a, b), so it respects the tuned widths.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import map_rows
from .._arrays.padding import padded_rows
from .._arrays.sources import Source
from .._fit.constants import ERROR_NEIGHBOURS, NEAR_ROWS
from .._fit.fitted_output import FittedOutput
from .._inference.model import Model
from .._inference.precision import precision_for
from .._preprocessing.passes import run_over_pool
from .._runtime.devices import on_host
from ..kernels import Kernel
from ..kernels._core import PreparedKernel


def squared_distances_to_nearest(model: Model, x: Source, references: np.ndarray, n_padded: int = 0) -> np.ndarray:
    """Return each row's squared distance from the nearest of the references, (n,)."""
    return _search_neighbours(model, x, references, 0, n_padded)


def nearest_rows(model: Model, x: np.ndarray, references: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` rows of x that are nearest to any of the references, from the nearest."""
    stride = -(-len(references) // NEAR_ROWS)
    squares = squared_distances_to_nearest(model, Source(x, "x"), references[::stride], NEAR_ROWS)
    return np.argsort(squares, kind="stable")[:count]


def _search_neighbours(model: Model, x: Source, references: np.ndarray, count: int, n_padded: int) -> np.ndarray:
    """Return the positions of each row's `count` nearest references, or for a count of 0 its least squared distance.

    The references are padded to at least `n_padded` rows, so that one program serves any number up to that.
    """
    repeated = np.resize(references, (max(len(references), n_padded), references.shape[1]))
    padded = padded_rows(repeated.astype(model.beta.dtype))
    shared = model.kernel, padded, np.arange(len(padded)) < len(references)
    with precision_for(model):
        return on_host(run_over_pool(_neighbours_program, shared, x, np.ones(x.shape[0], bool), count=count)[0])


def _neighbours_program(
    shared: tuple[Kernel, Array, Array], x: Array, mask: Array, *, count: int
) -> tuple[Array, None]:
    """Do the work of `_search_neighbours` for one block of rows, in the form that `run_over_pool` asks for."""
    kernel, references, is_real = shared
    prepared = PreparedKernel.of(kernel, references.dtype)
    embedded = prepared.embed(references)
    reference_variances = jnp.where(is_real, prepared.variances(embedded), jnp.inf)

    def at_chunk(chunk: Array) -> Array:
        rows = prepared.embed(chunk.reshape(len(chunk), -1))
        squares = prepared.variances(rows)[:, None] + reference_variances - 2 * prepared.between(rows, embedded)
        return lax.top_k(-squares.astype(jnp.float32), count)[1] if count else squares.min(1)

    return map_rows(at_chunk, x, row_size=len(references)), None


def local_error_ratios(fitted: FittedOutput, x: np.ndarray) -> np.ndarray:
    """Return, at each encoded row, the squared error to expect over the one that is usual for this model.

    A stationary model's variance never sees the labels, so it cannot say where the function is hard to learn. The
    leave-one-out errors of the nearest labels can, as far as such neighbours foretell each label's own error.
    """
    left_out = fitted.left_out
    if left_out is None or fitted.labels.ndim > 1 or len(left_out.rows) <= 2 * ERROR_NEIGHBOURS:
        return np.ones(len(x))
    error_sizes = np.abs(left_out.errors) / np.sqrt(left_out.variances)
    labelled = fitted.x[left_out.rows]
    # One pass finds the neighbours of the labelled rows and of x. Padding lets its program serve later rounds.
    n_padded = min(fitted.capacity.n_reserved, fitted.capacity.n_left_out)
    padded = np.resize(labelled, (max(len(labelled), n_padded), x.shape[1]))
    queries = Source(np.concatenate([padded, x]), "x")
    neighbours_errors = error_sizes[_search_neighbours(fitted.model, queries, labelled, ERROR_NEIGHBOURS + 1, n_padded)]
    # A labelled row's first neighbour is itself.
    around_labels = neighbours_errors[: len(labelled), 1:].mean(1)
    around_x = neighbours_errors[-len(x) :, :-1].mean(1)
    if not np.ptp(around_labels) > 0:
        return np.ones(len(x))
    # This is the slope of the regression of a label's error on its neighbours'.
    slope = np.clip(np.cov(around_labels, error_sizes)[0, 1] / around_labels.var(ddof=1), 0, 1)
    return (1 + slope * (around_x / around_labels.mean() - 1)) ** 2
