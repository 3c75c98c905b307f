"""Features that stand in for a Matérn or Gaussian kernel."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import cholesky, invert, times_upper
from .._runtime.inputs import as_count, as_inputs, as_parameter
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count
from ._radial import HasWidth, scaled_distances

SMOOTHNESS = (0.5, 1.5, 2.5, math.inf)


def matern(squares: Array, nu: float) -> Array:
    """The kernel at these squared distances."""
    if nu == math.inf:
        return jnp.exp(-squares / 2)
    # The square root has no derivative at zero, where the distance's own is zero.
    r = jnp.where(squares <= 0, 0, jnp.sqrt(2 * nu * jnp.where(squares <= 0, 1, squares)))
    return (1 + (nu > 1) * r + (nu > 2) / 3 * r * r) * jnp.exp(-r)


@pytree
class Nystrom(HasWidth):
    """φ(x) = k(x, centers) R⁻¹, where RᵀR = k(centers, centers) + δI, so that φ(x)·φ(c) = k(x, c) at every centre c.

    If the centres include the labelled rows, the posterior's mean is the Gaussian process's. Its variance lacks
    k(x, x) − ‖φ(x)‖², which is nearly all of it far from the centres; `Matern` puts that back. δ is m + 8
    times the machine epsilon, the size of the kernel matrix's own rounding, so centres may repeat.

    Args:
        centers: (m, d), or (m,) for scalar inputs.
        width: a scalar or one per input, (d,).
        nu: the Matérn smoothness: 0.5, 1.5, 2.5, or infinity for the Gaussian kernel.
    """

    centers: Array
    width: Array
    nu: float = static()

    def __init__(self, centers: ArrayLike, width: ArrayLike, *, nu: float = 2.5) -> None:
        if nu not in SMOOTHNESS:
            raise ValueError(f"Expected nu to be 0.5, 1.5, 2.5 or infinity; got {nu!r}.")
        rows = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        check_feature_count(as_count(len(rows), "the number of centers", 1), "This Nystrom basis")
        assign(self, centers=rows, width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"), nu=float(nu))

    def kernel(self, x: Array) -> Array:
        """k(x, centers), (n, m), for floating inputs (n, d)."""
        return matern(scaled_distances(x, self.centers, self.width, "Nystrom"), self.nu)

    def features(self, x: Array) -> Array:
        return Nystrom.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        matrix = self.kernel(self.centers.astype(dtype))
        return _Whitened(self, inverse_root(matrix, rounding_of(len(matrix), dtype)))

    @property
    def n_inputs(self) -> int:
        return self.centers.shape[1]


@pytree
class _Whitened(Basis):
    basis: Nystrom
    root: Array

    def features(self, x: Array) -> Array:
        return times_upper(self.basis.kernel(x), self.root)


def rounding_of(n_centers: int, dtype: np.dtype) -> float:
    """δ, the size of the rounding in a kernel matrix of this many centres."""
    return (n_centers + 8) * float(jnp.finfo(dtype).eps)


def inverse_root(matrix: Array, nugget: float) -> Array:
    """R⁻¹, where RᵀR is the centres' kernel matrix plus δI."""
    return invert(cholesky(jnp.where(jnp.eye(len(matrix), dtype=bool), 1 + nugget, matrix)))
