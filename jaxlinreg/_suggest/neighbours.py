"""The labelled rows that are nearest to others, by a kernel's own distance, and what their errors say."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import map_rows
from .._arrays.sources import Source
from .._fit.constants import ERROR_NEIGHBOURS, NEAR_ROWS
from .._fit.fitted_output import FittedOutput
from .._inference.model import Model
from .._inference.precision import precision_for
from .._preprocessing.passes import over_rows, padded_rows
from .._runtime.devices import on_host
from ..kernels import Kernel
from ..kernels._core import PreparedKernel


def _nearest(shared: tuple[Kernel, Array, Array], x: Array, mask: Array, *, count: int) -> tuple[Array, None]:
    kernel, others, is_real = shared
    ready = PreparedKernel.of(kernel, others.dtype)
    centers = ready.embed(others)
    sizes = jnp.where(is_real, ready.variances(centers), jnp.inf)

    def at(chunk: Array) -> Array:
        rows = ready.embed(chunk.reshape(len(chunk), -1))
        squares = ready.variances(rows)[:, None] + sizes - 2 * ready.between(rows, centers)
        return lax.top_k(-squares.astype(jnp.float32), count)[1] if count else squares.min(1)

    return map_rows(at, x, row_size=len(others)), None


def nearest(model: Model, x: Source, others: np.ndarray, count: int = 0, n_others: int = 0) -> np.ndarray:
    """For each row, the positions of that many of the others, or else its squared distance from the nearest."""
    rows = padded_rows(np.resize(others, (max(len(others), n_others), others.shape[1])).astype(model.beta.dtype))
    shared = model.kernel, rows, np.arange(len(rows)) < len(others)
    with precision_for(model):
        return on_host(over_rows(_nearest, shared, x, np.ones(x.shape[0], bool), count=count)[0])


def nearest_rows(model: Model, x: np.ndarray, near: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of the rows of x that are nearest to some others, from the nearest."""
    reference = near[:: -(-len(near) // NEAR_ROWS)]
    squares = nearest(model, Source(x, "x"), reference, n_others=NEAR_ROWS)
    return np.argsort(squares, kind="stable")[:count]


def hardness(output: FittedOutput, x: np.ndarray) -> np.ndarray:
    """At each encoded row, the squared error to expect, over the one that the model expects.

    A stationary model's variance never sees the labels, so it cannot say where the function is hard to learn. This
    comes from the leave-one-out errors of the nearest labels, as far as those foretell each label's own error.
    """
    left_out = output.left_out
    if left_out is None or output.labels.ndim > 1 or len(left_out.rows) <= 2 * ERROR_NEIGHBOURS:
        return np.ones(len(x))
    sizes = np.abs(left_out.errors) / np.sqrt(left_out.variances)
    labelled = output.x[left_out.rows]
    most = min(output.capacity.room, output.capacity.n_left_out)
    rows = Source(np.concatenate([np.resize(labelled, (max(len(labelled), most), x.shape[1])), x]), "x")
    neighbours = sizes[nearest(output.model, rows, labelled, ERROR_NEIGHBOURS + 1, most)]
    around = neighbours[: len(labelled), 1:].mean(1)
    if not np.ptp(around) > 0:
        return np.ones(len(x))
    trust = np.clip(np.cov(around, sizes)[0, 1] / around.var(ddof=1), 0, 1)
    return (1 + trust * (neighbours[-len(x) :, :-1].mean(1) / around.mean() - 1)) ** 2
