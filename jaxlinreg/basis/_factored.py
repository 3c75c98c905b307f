"""Nyström features, held as two factors so that selection can skip their costliest product.

Take a kernel k and c centres (inducing points) whose kernel matrix is RᵀR. The *kernel columns* of a row x are
k(x, centres). To *whiten* them is to multiply them by R⁻¹, which `Factored` calls its `root`. That gives the row's
*Nyström features* (Williams and Seeger, 2001). Their squared norm falls short of k(x, x) by the *residual variance*,
which is about zero at a centre and grows away from the centres. A few random Fourier features, which `Factored` calls
its `waves`, are scaled at each row to supply that variance.

Whitening costs O(c²) a row. But a pass over a pool of candidates only needs features @ matrix, so R⁻¹ can be
multiplied into that matrix once, and the pass can use the unwhitened features. See "Constant matrices are multiplied
first" in docs/methods.md. In shapes, n is the number of rows and m the total number of features.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import working_dtype
from .._linalg.algebra import dot, squared_norms, squared_norms_times_upper, times_upper
from .._runtime.pytree import pytree, replace, static
from ._core import Basis, features_of


class FeatureBlocks(NamedTuple):
    """The values of the three bases of a `Factored` at n rows, before any whitening or scaling.

    Attributes:
        plain: the ordinary features, (n, p). Without a `plain` basis, p is 0.
        kernel_columns: k(x, centres), (n, c).
        fourier: the random Fourier features, (n, n_waves), with unit norm in each row.
    """

    plain: Array
    kernel_columns: Array
    fourier: Array


@pytree
class Factored(Basis):
    """Nyström features, with the kernel's columns and the triangular matrix that whitens them kept apart.

    φ(x) = [plain(x), kernel(x) · root, s(x) · waves(x)], where s(x)² = 1 + extra(x) − slack − ‖kernel(x) · root‖² is
    the residual variance: the prior variance that the Nyström features, kernel(x) · root, leave out.

    If a basis's `prepare` returns a `Factored`, selection computes φ(x) · M for a matrix M by multiplying `root` into M
    first. This saves a product with `root` for each row.

    Args:
        plain: a basis of any features that come first, or None.
        kernel: a basis that gives k(x, centres), at c centres (inducing points), for a kernel with
            k(x, x) = 1 + extra(x).
        root: the inverse of the Cholesky factor of the centres' kernel matrix. It is upper triangular, (c, c), with
            ‖kernel(x) · root‖² ≤ k(x, x).
        waves: a basis whose features have unit norm at each row, such as normalised random Fourier features.
        n_waves: how many features `waves` has.
        slack: a small scalar that is subtracted from the residual variance. The nugget, or jitter, on the diagonal of
            the centres' kernel matrix leaves some residual variance even at a centre, and this cancels most of it.
        learns_waves: whether labels update the weights of `waves`. If not, the residual variance counts as noise at
            each labelled row, as in the FITC approximation.
        extra: a basis of one feature, which is added to the residual variance, or None for zero.
    """

    plain: Basis | None
    kernel: Basis
    root: Array
    waves: Basis
    n_waves: int = static()
    slack: Array
    learns_waves: bool = static(default=True)
    extra: Basis | None = None

    def cast_inputs(self, x: Array, dtype: np.dtype) -> Array:
        """Convert the inputs as `plain` does, or without it as `kernel` does."""
        first_basis = self.kernel if self.plain is None else self.plain
        return first_basis.cast_inputs(x, dtype)

    def features(self, x: Array) -> Array:
        """Return the plain features, the Nyström features and the scaled waves side by side, (n, m)."""
        plain, kernel_columns, fourier = feature_blocks(self, x)
        nystrom = times_upper(kernel_columns, self.root)
        residual_stds = _residual_stds(self, x, squared_norms(nystrom))
        return jnp.concatenate([plain, nystrom, residual_stds[:, None] * fourier], axis=1)


def feature_blocks(basis: Factored, x: Array) -> FeatureBlocks:
    """Evaluate the three bases of a `Factored` at the rows x, in the dtype of its `root`."""
    dtype = working_dtype(basis.root)
    plain = jnp.zeros((len(x), 0), dtype) if basis.plain is None else features_of(basis.plain, x, dtype)
    return FeatureBlocks(plain, features_of(basis.kernel, x, dtype), features_of(basis.waves, x, dtype))


def _residual_stds(basis: Factored, x: Array, explained_variance: Array) -> Array:
    """Return the square root of each row's residual variance, (n,), given its Nyström features' squared norm."""
    extra = 0 if basis.extra is None else features_of(basis.extra, x, explained_variance.dtype)[:, 0]
    residual_variance = 1 + extra - basis.slack - explained_variance
    # Below this floor the variance is only rounding error, and its square root would have a huge derivative.
    return jnp.sqrt(jnp.maximum(residual_variance, jnp.finfo(explained_variance.dtype).eps))


def residual_stds_at(basis: Factored, x: Array) -> Array:
    """Return the square root of each row's residual variance, (n,). It costs O(c²) a row, so callers cache it."""
    return _residual_stds(basis, x, squared_norms_times_upper(feature_blocks(basis, x).kernel_columns, basis.root))


def unmixed_features(basis: Factored, x: Array, residual_stds: Array) -> Array:
    """Return the features with the kernel columns left unwhitened, (n, m), which cost only O(c) a row.

    They are "unmixed" because `root` has not combined the columns. `residual_stds` is what `residual_stds_at` gave for
    these rows.
    """
    plain, kernel_columns, fourier = feature_blocks(basis, x)
    return jnp.concatenate([plain, kernel_columns, residual_stds[:, None] * fourier], axis=1)


def fold_matrix_into(basis: Factored, matrix: Array) -> Array:
    """Multiply `root` into the rows of a matrix, (m, k), that correspond to the Nyström features.

    The unwhitened features times the result equal the true features times `matrix`.
    """
    stop = len(matrix) - basis.n_waves
    nystrom_rows = slice(stop - len(basis.root), stop)
    return matrix.at[nystrom_rows].set(dot(basis.root, matrix[nystrom_rows]))


def wrap_keeping_factored(basis: Basis, wrap: Callable[[Basis], Basis]) -> Basis:
    """Return a basis with the features of wrap(basis), where `wrap` only transforms a basis's inputs.

    Selection recognises a `Factored` only as the outermost basis. So a `Factored` is not wrapped itself: each basis
    inside it is.
    """
    if not isinstance(basis, Factored):
        return wrap(basis)
    plain = None if basis.plain is None else wrap(basis.plain)
    extra = None if basis.extra is None else wrap(basis.extra)
    return replace(basis, plain=plain, kernel=wrap(basis.kernel), waves=wrap(basis.waves), extra=extra)
