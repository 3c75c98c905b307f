"""A Matern basis that stands in for a tuned process, with centres chosen by pivoted Cholesky."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.devices import MODERATE_WORK, Axes, run
from ..basis import Matern
from ..basis._matern import squared_distances
from ..basis._nystrom import matern, rounding_of
from .precise import in_float64, padded_rows

_WAVES = 32
# A labelled row comes before any other until the variance left there is this share of the other's.
_PRECEDENCE = 1e-6


def _kernel_and_squares(z: Array, width: Array, *, axes: Axes, categorical: tuple[int, ...]) -> tuple[Array, Array]:
    squares = squared_distances(z, z, width, categorical)
    return matern(squares, 2.5), squares.astype(jnp.float32)


def _least_explained_first(kernel: np.ndarray, n_first: int) -> np.ndarray:
    """Each row in turn has the most variance left, given those before it. Scaling puts the first `n_first` ahead."""
    from scipy.linalg.lapack import dpstrf

    scale = np.where(np.arange(len(kernel)) < n_first, _PRECEDENCE**-0.5, 1)
    return dpstrf((kernel * scale * scale[:, None]).T, tol=1e-12, overwrite_a=True)[1] - 1


def least_explained(
    labelled: np.ndarray, others: np.ndarray, width: np.ndarray, categorical: tuple[int, ...], size: int
) -> tuple[np.ndarray, float]:
    """`size` centres, which start with the labelled rows if those fit, and the distance between them in widths."""
    z = np.concatenate([labelled, others])
    with in_float64():
        found = run(_kernel_and_squares, (padded_rows(z), width), (), work=MODERATE_WORK, categorical=categorical)
    kernel, squares = (np.asarray(matrix)[: len(z), : len(z)] for matrix in found)
    chosen = _least_explained_first(kernel, len(labelled) if len(labelled) <= 7 * size // 8 else 0)[:size]
    from_last = squares[np.ix_(chosen[-64:], chosen)]
    spacing = np.sqrt(np.median(np.where(from_last > 0, from_last, np.inf).min(1)))
    return z[np.resize(chosen, size)], float(np.clip(spacing, 1e-3, 2))


def matern_at(
    centers: np.ndarray,
    width: np.ndarray,
    categorical: tuple[int, ...],
    spacing: float,
    dtype: np.dtype,
    rng: np.random.Generator,
) -> Matern:
    """What the centres leave out varies over about the distance between them, and so do the waves."""
    frequencies = rng.normal(size=(centers.shape[1], _WAVES)) / (np.pi * spacing)
    return Matern(centers, width, frequencies, categorical=categorical, nugget=rounding_of(len(centers), dtype))
