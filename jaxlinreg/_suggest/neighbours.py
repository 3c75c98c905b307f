"""This module finds nearest neighbours by a kernel's distance, and uses them to estimate a model's local error.

The squared distance between two rows is k(a, a) + k(b, b) − 2 k(a, b), so it respects the tuned length scales. The
model must have a kernel k. *References* are the rows that distances are measured to. All rows are encoded as numbers.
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
    """Return each row's squared distance from the nearest of the references, (n,).

    The references are padded to at least `n_padded` rows, which saves compilations and does not change the result.
    """
    return _search_neighbours(model, x, references, count=0, n_padded=n_padded)


def nearest_rows(model: Model, x: np.ndarray, references: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` rows of x that are closest to their nearest reference, closest first.

    If there are more than NEAR_ROWS references, only an evenly spaced subset is used, so the result is approximate.
    """
    stride = -(-len(references) // NEAR_ROWS)
    squares = squared_distances_to_nearest(model, Source(x, "x"), references[::stride], n_padded=NEAR_ROWS)
    return np.argsort(squares, kind="stable")[:count]


def _search_neighbours(model: Model, x: Source, references: np.ndarray, count: int, n_padded: int) -> np.ndarray:
    """Find the nearest references to each of the n rows of x. What is returned depends on `count`.

    With `count` > 0, return the positions of each row's `count` nearest references, nearest first, (n, count). With
    `count` = 0, return each row's squared distance from its nearest reference, (n,).

    The references are padded to at least `n_padded` rows, so that any number up to that shares one compilation.
    """
    model_dtype = model.beta.dtype
    repeated = np.resize(references, (max(len(references), n_padded), references.shape[1]))
    padded = padded_rows(repeated.astype(model_dtype))
    is_real = np.arange(len(padded)) < len(references)
    shared = model.kernel, padded, is_real
    with precision_for(model):
        found, _ = run_over_pool(_neighbours_program, shared, x, np.ones(x.shape[0], bool), count=count)
        return on_host(found)


def _neighbours_program(
    shared: tuple[Kernel, Array, Array], x: Array, mask: Array, *, count: int
) -> tuple[Array, None]:
    """Do the work of `_search_neighbours` for one block of rows, in the form that `run_over_pool` asks for.

    That form has a `mask`, which is not needed here, and returns a summary of the block, which is None here.
    """
    kernel, references, is_real = shared
    prepared = PreparedKernel.of(kernel, references.dtype)
    # To embed rows is to do in advance the kernel's work on each, such as scaling it.
    embedded = prepared.embed(references)
    reference_variances = jnp.where(is_real, prepared.variances(embedded), jnp.inf)

    def at_chunk(chunk: Array) -> Array:
        rows = prepared.embed(chunk.reshape(len(chunk), -1))
        squares = prepared.variances(rows)[:, None] + reference_variances - 2 * prepared.between(rows, embedded)
        if count == 0:
            return squares.min(1)
        _, positions = lax.top_k(-squares.astype(jnp.float32), count)
        return positions

    return map_rows(at_chunk, x, row_size=len(references)), None


def local_error_ratios(fitted: FittedOutput, x: np.ndarray) -> np.ndarray:
    """Return, at each row, the expected squared error there divided by the model's typical squared error.

    A stationary model's variance does not depend on the labels, so it cannot say where the function is hard to learn.
    The standardised leave-one-out errors of the nearest labelled rows can. The ratio is shrunk towards 1 according to
    how poorly the neighbours' errors predict a labelled row's own. It is 1 for classes, or with too few such errors.
    """
    left_out = fitted.left_out
    if left_out is None or fitted.labels.ndim > 1 or len(left_out.rows) <= 2 * ERROR_NEIGHBOURS:
        return np.ones(len(x))
    standardised_errors = np.abs(left_out.errors) / np.sqrt(left_out.variances)
    labelled = fitted.x[left_out.rows]
    # One pass finds the neighbours of the labelled rows and of x. Padding saves compiling it again in later rounds.
    n_padded = min(fitted.row_limits.min_padded_rows, fitted.row_limits.max_calibration_rows)
    padded = np.resize(labelled, (max(len(labelled), n_padded), x.shape[1]))
    queries = Source(np.concatenate([padded, x]), "x")
    neighbours_errors = standardised_errors[
        _search_neighbours(fitted.model, queries, labelled, ERROR_NEIGHBOURS + 1, n_padded)
    ]
    # A labelled row's first neighbour is itself.
    around_labels = neighbours_errors[: len(labelled), 1:].mean(1)
    around_x = neighbours_errors[-len(x) :, :-1].mean(1)
    if not np.ptp(around_labels) > 0:
        return np.ones(len(x))
    # This is the slope of the regression of a label's error on its neighbours'.
    slope = np.clip(np.cov(around_labels, standardised_errors)[0, 1] / around_labels.var(ddof=1), 0, 1)
    return (1 + slope * (around_x / around_labels.mean() - 1)) ** 2
