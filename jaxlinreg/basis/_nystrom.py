"""The Matérn family of kernels, and the Nyström features that approximate one (Williams and Seeger, 2001).

With r the distance between two rows in widths (length scales), the kernels are these (Rasmussen and Williams,
section 4.2.1):

    ν = 1/2    exp(−r)
    ν = 3/2    (1 + √3 r) exp(−√3 r)
    ν = 5/2    (1 + √5 r + 5r²/3) exp(−√5 r)
    ν = ∞      exp(−r²/2), which is the Gaussian or squared exponential kernel

The *centres* are the inducing points. The *nugget* δ is a small number that is added to the diagonal of their kernel
matrix, so that rounding errors do not make it indefinite. With RᵀR that sum, R⁻¹ is the *whitening matrix*: it turns
the kernel's values at the centres into features whose weights are independent under the prior.
"""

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
from ._radial import HasWidth, scaled_squared_distances


def as_smoothness(nu: float) -> float:
    """Return ν as a float, or raise if it is not one of the four that `matern` knows."""
    if nu not in (0.5, 1.5, 2.5, math.inf):
        raise ValueError(f"Expected nu to be 0.5, 1.5, 2.5 or infinity; got {nu!r}.")
    return float(nu)


def _accurate_exp(x: Array) -> Array:
    """Return exp(x). A TPU's default errs by about 100 ulps, which would act as noise in a kernel matrix."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST)


def safe_sqrt(squares: Array) -> Array:
    """Return the square root, with a value and a derivative of zero wherever the argument is not positive."""
    is_zero = squares <= 0
    # The argument is replaced too, since an infinite derivative in the unused branch would still give NaN.
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, squares)))


def matern(squared_distances: Array, nu: float) -> Array:
    """Return the Matérn kernel of smoothness ν, at squared distances r² that are measured in widths."""
    if nu == math.inf:
        return _accurate_exp(-squared_distances / 2)
    if nu == 0.5:
        return _accurate_exp(-safe_sqrt(squared_distances))
    return _differentiable_matern(squared_distances, nu)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable_matern(squared_distances: Array, nu: float) -> Array:
    """Return the kernel for ν = 3/2 or 5/2, as a polynomial in s = √(2ν) r times exp(−s)."""
    s = jnp.sqrt(2 * nu * jnp.maximum(squared_distances, 0))
    polynomial = 1 + s + s * s * (1 / 3) if nu == 2.5 else 1 + s
    return polynomial * _accurate_exp(-s)


@_differentiable_matern.defjvp
def _differentiable_matern_jvp(nu: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate in r² directly. That slope is finite at zero, where the chain rule through r would give NaN."""
    (squared_distances,), (tangent,) = primals, tangents
    s = safe_sqrt(2 * nu * squared_distances)
    decay = _accurate_exp(-s)
    slope = -5 / 6 * (1 + s) * decay if nu == 2.5 else -3 / 2 * decay
    return _differentiable_matern(squared_distances, nu), slope * tangent


@pytree
class Nystrom(HasWidth):
    """Nyström features of a Matérn or Gaussian kernel k, at m centres (inducing points).

    φ(x) = k(x, centers) R⁻¹, where RᵀR = k(centers, centers) + δI, so that φ(x)·φ(c) ≈ k(x, c) at every centre c. The
    nugget δ is (m + 8) × machine epsilon, the size of the kernel matrix's rounding error. It lets centres repeat.

    If the centres include the labelled rows, the posterior mean is the Gaussian process's, up to the nugget. The
    posterior variance is too small by k(x, x) − ‖φ(x)‖², which far from the centres is nearly the whole prior variance.
    `Matern` adds features that restore the missing variance.

    Args:
        centers: the inducing points, (m, d), or (m,) for scalar inputs.
        width: the length scale: a scalar or one per input, (d,).
        nu: the Matérn smoothness: 0.5, 1.5, 2.5, or infinity for the Gaussian (squared exponential) kernel.
    """

    centers: Array
    width: Array
    nu: float = static()

    def __init__(self, centers: ArrayLike, width: ArrayLike, *, nu: float = 2.5) -> None:
        centers = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        check_feature_count(as_count(len(centers), "the number of centers", minimum=1), "This Nystrom basis")
        assign(
            self,
            centers=centers,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            nu=as_smoothness(nu),
        )

    def kernel(self, x: Array) -> Array:
        """Return k(x, centers), (n, m), for floating inputs (n, d)."""
        return matern(scaled_squared_distances(x, self.centers, self.width, class_name="Nystrom"), self.nu)

    def features(self, x: Array) -> Array:
        """Return k(x, centers) R⁻¹, (n, m). Each call factors the centres' kernel matrix again."""
        # The class is named because a subclass's `prepare` may return a basis that calls this method again.
        return Nystrom.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Return a basis with the same features, in which R⁻¹ has been computed once."""
        kernel_matrix = self.kernel(self.centers.astype(dtype))
        return _PreparedNystrom(self, whitening_matrix(kernel_matrix, default_nugget(len(kernel_matrix), dtype)))

    @property
    def n_inputs(self) -> int:
        """Return the number of inputs, which the centres fix."""
        return self.centers.shape[1]


@pytree
class _PreparedNystrom(Basis):
    """A `Nystrom` basis whose whitening matrix R⁻¹ has been computed.

    The field that holds R⁻¹ is called `root` because R⁻¹R⁻ᵀ is the inverse of the centres' kernel matrix plus δI.
    """

    basis: Nystrom
    root: Array

    def features(self, x: Array) -> Array:
        """Return k(x, centers) R⁻¹, (n, m)."""
        return times_upper(self.basis.kernel(x), self.root)


def default_nugget(n_centers: int, dtype: np.dtype) -> float:
    """Return a nugget δ that is as large as the rounding error in the kernel matrix of this many centres."""
    return (n_centers + 8) * float(jnp.finfo(dtype).eps)


def whitening_matrix(kernel_matrix: Array, nugget: float) -> Array:
    """Return the upper-triangular R⁻¹, where RᵀR = kernel_matrix + δI, for a kernel with k(x, x) = 1."""
    is_diagonal = jnp.eye(len(kernel_matrix), dtype=bool)
    return invert_factor(cholesky(jnp.where(is_diagonal, 1 + nugget, kernel_matrix)))
