"""Features that stand in for a Matérn or Gaussian kernel."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_inputs, as_parameter
from .._linalg.algebra import cholesky, invert_factor, times_upper
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count
from ._radial import HasWidth, scaled_distances


def as_smoothness(nu: float) -> float:
    if nu not in (0.5, 1.5, 2.5, math.inf):
        raise ValueError(f"Expected nu to be 0.5, 1.5, 2.5 or infinity; got {nu!r}.")
    return float(nu)


def exp(x: Array) -> Array:
    """A TPU's default is off by a hundred units of rounding, which a kernel's matrix would take for noise."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def _root(squares: Array) -> Array:
    """The square root has no derivative at zero, where a squared distance's own is zero."""
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


def matern(squares: Array, nu: float) -> Array:
    """The kernel at these squared distances."""
    if nu == math.inf:
        return exp(-squares / 2)
    return exp(-_root(squares)) if nu == 0.5 else _smooth_matern(squares, nu)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _smooth_matern(squares: Array, nu: float) -> Array:
    r = jnp.sqrt(2 * nu * jnp.maximum(squares, 0))
    return (1 + r + r * r * (1 / 3) if nu > 2 else 1 + r) * exp(-r)


@_smooth_matern.defjvp
def _smooth_matern_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The slope in the squared distance is finite at zero, and gives the curvature at a centre.
    r = _root(2 * nu * primals[0])
    decay = exp(-r)
    slope = -5 / 6 * (1 + r) * decay if nu > 2 else -3 / 2 * decay
    return _smooth_matern(primals[0], nu), slope * tangents[0]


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
        rows = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        check_feature_count(as_count(len(rows), "the number of centers", 1), "This Nystrom basis")
        assign(
            self,
            centers=rows,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            nu=as_smoothness(nu),
        )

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
    return invert_factor(cholesky(jnp.where(jnp.eye(len(matrix), dtype=bool), 1 + nugget, matrix)))
