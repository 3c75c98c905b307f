"""Ridge regression for many values of the penalty, or *ridges*, at once.

With the singular value decomposition Φ = U diag(s) Vᵀ of the features, a ridge λ gives the weights
V diag(s / (s² + λ)) Uᵀy. So one decomposition serves all r ridges. There are n rows, m features and t outputs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import sum_rows
from ..._arrays.inputs import LabelledRows, as_parameter, working_dtype
from ..._components.reading import read_labelled_rows
from ..._linalg.algebra import dot, epsilon, squared_norms, whiten
from ..._linalg.compress import compress, svd_with_labels
from ..._linalg.solve import load_chunk
from ..._runtime.devices import Axes, run_program
from ..._runtime.pytree import pytree
from ..._runtime.status import MAX_RELATIVE_ERROR, Fault, Status
from ..._runtime.types import ArrayLike
from ...basis._core import Basis, count_features
from ...basis._function import BasisLike, as_basis
from ..precision import refuse_erased_labels
from .distribution import featurizer
from .least_squares import solve_ridge


@pytree
class RidgePath:
    """The result of `ridge_path`, for r ridges. With t outputs, the weights and the errors get a last axis of t.

    Attributes:
        ridges: the values that were tried, (r,).
        weights: the fitted weights, (r, m).
        rms_error: the root-mean-square error on the labelled rows, (r,).
        loo_error: the root-mean-square leave-one-out error, (r,). It is infinite where some row is fitted exactly
            whatever its label.
        ok: False, with NaN in the weights and the errors, after a fault under jit or vmap.
    """

    ridges: Array
    weights: Array
    rms_error: Array
    loo_error: Array
    ok: Array


def ridge_path(basis: BasisLike, x: ArrayLike, y: ArrayLike, ridges: ArrayLike) -> RidgePath:
    """Fit every ridge in `ridges` from one factorisation, with the exact leave-one-out error from one more pass.

    Row i's leave-one-out residual is its residual / (1 − hᵢ), for the leverage hᵢ = φᵢᵀ(ΦᵀΦ + ridge·I)⁻¹φᵢ.

    Args:
        basis: a `basis.Basis`, or a function of x.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        ridges: the values to try, (r,).
    """
    ridges = jnp.atleast_1d(as_parameter(ridges, "ridges", ndim=(0, 1), must_be="zero or positive"))
    if len(ridges) == 0:
        raise ValueError("Expected at least one value in ridges; got none.")
    basis = as_basis(basis)
    path, status = run_program(_ridge_path, (basis, ridges), (read_labelled_rows(basis, x, y, sample_weight=None),))
    status.report(remedy="leave the smallest values out of ridges=")
    # Raise if float32 rounds away the labels' variation. No noise is estimated here that could excuse the rounding.
    refuse_erased_labels(y, noise_variance=0.0)
    return path


class _RidgeFits(NamedTuple):
    """The weights, (r, m, t), and the root-mean-square training and leave-one-out errors, (r, t)."""

    weights: Array
    rms_error: Array
    loo_error: Array


def _ridge_path(basis: Basis, ridges: Array, data: LabelledRows, *, axes: Axes) -> tuple[RidgePath, Status]:
    """Return the result of `ridge_path` and a status. `axes` names the mesh axes that split the rows, if any."""
    dtype = working_dtype(data.x, data.y)
    ridges = ridges.astype(dtype)
    fits, fit_status = _fit_by_svd(axes, basis, ridges, data)
    status = Status.clean(dtype).flag(~(jnp.isfinite(ridges) & (ridges >= 0)).all(), Fault.SETTINGS).then(fit_status)
    # `like_y` drops the axis of outputs if y has none.
    weights, rms_error, loo_error = status.poison([data.like_y(field) for field in fits])
    return RidgePath(ridges, weights, rms_error, loo_error, status.ok), status


def _with_errors(
    basis: Basis, data: LabelledRows, weights: Array, leverages_of: Callable[[Array], Array], axes: Axes
) -> _RidgeFits:
    """Return the weights with their errors, from one pass over the rows.

    `weights` is (r, m, t). leverages_of(Φ) gives hᵢ = φᵢᵀ(ΦᵀΦ + λI)⁻¹φᵢ for each ridge and each row of a chunk, (r, n).
    """
    dtype = weights.dtype

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        """Return the sums over a chunk's `fresh` (not yet counted) rows, and None, which flags no rows as bad."""
        # A row's weight is 1, or 0 if it must not be counted. `squares` is (r, n, t).
        phi, y, row_weight = load_chunk(featurizer(basis, dtype), chunk, fresh, dtype)
        squares = row_weight[:, None] * jnp.square(y - dot(phi, weights))
        one_less_leverage = (1 - leverages_of(phi))[..., None]
        # A leverage of 1, to rounding, means that the row is fitted exactly whatever its label.
        is_interpolated = one_less_leverage <= 64 * epsilon(phi)  # The 64 is an empirical margin.
        loo_squares = squares / jnp.square(jnp.where(is_interpolated, 1, one_less_leverage))
        return (squares.sum(1), loo_squares.sum(1), is_interpolated.sum(1, dtype), row_weight.sum()), None

    # A row of a chunk takes m numbers for its features, and r × t for its errors.
    n_ridges, n_features, n_outputs = weights.shape
    row_size = max(n_features, n_ridges * n_outputs)
    (squares, loo_squares, n_interpolated, count), _ = sum_rows(terms, data, row_size, axes)
    rms_error = jnp.sqrt(squares / count)
    return _RidgeFits(weights, rms_error, jnp.where(n_interpolated > 0, jnp.inf, jnp.sqrt(loo_squares / count)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fit_by_svd(axes: Axes, basis: Basis, ridges: Array, data: LabelledRows) -> tuple[_RidgeFits, Status]:
    """Fit every ridge from one decomposition of the rows, after compressing them to at most m equivalent rows.

    The compressed `rows` R and their labels z (`targets`) have RᵀR = ΦᵀΦ and Rᵀz = Φᵀy, so they give the same weights.
    """
    m = count_features(basis, data.x, ridges.dtype)
    compressed = compress(featurizer(basis, ridges.dtype), data, m, ridges.dtype, axes)
    padding = ((0, m - len(compressed.rows)), (0, 0))
    rows = jnp.pad(compressed.rows, padding)
    # For R = U diag(s) Vᵀ, these are s, Uᵀz and V.
    singular_values, projected_labels, vectors = svd_with_labels(rows, jnp.pad(compressed.labels, padding))
    inverse_eigenvalues = 1 / (jnp.square(singular_values) + ridges[:, None])  # 1 / (s² + λ), (r, m)
    weights = dot(vectors, (singular_values * inverse_eigenvalues)[..., None] * projected_labels)

    def leverages_of(phi: Array) -> Array:
        return dot(inverse_eigenvalues, jnp.square(dot(phi, vectors)).T)

    fits = _with_errors(basis, data, weights, leverages_of, axes)

    # With A = ΦᵀΦ + smallest ridge · I, feature j has the variance inflation (A⁻¹)ⱼⱼ · Aⱼⱼ. It does not depend on the
    # columns' units, and the square root of the largest stands for the condition number.
    variances = dot(jnp.square(vectors), inverse_eigenvalues[ridges.argmin()])
    inflation = variances * (squared_norms(rows.T) + ridges.min())
    inflation = jnp.where(jnp.isnan(inflation), jnp.inf, inflation)
    condition = jnp.sqrt(inflation.max())
    # An error names the last column whose inflation is within a factor of m² of the largest.
    dependent_column = m - 1 - (inflation >= inflation.max() / m**2)[::-1].argmax()
    status = Status(compressed.status.fault, compressed.status.detail, condition)
    return fits, status.flag(condition * epsilon(rows) > MAX_RELATIVE_ERROR, Fault.DEPENDENT, dependent_column)


@_fit_by_svd.defjvp
def _fit_by_svd_jvp(axes: Axes, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """Differentiate one fit for each ridge, since singular vectors have no derivative where singular values repeat."""

    def fit_each_ridge(basis: Basis, ridges: Array, data: LabelledRows) -> _RidgeFits:
        def fit_one(ridge: Array) -> _RidgeFits:
            # The solution's `mean` is the weights, and its `factor` R has RᵀR = ΦᵀΦ + λI. `whiten` gives ΦR⁻¹.
            solution, _, _ = solve_ridge(basis, ridge, data, axes)

            def leverages_of(phi: Array) -> Array:
                return squared_norms(whiten(solution.factor, phi))[None]

            fits = _with_errors(basis, data, solution.mean[None], leverages_of, axes)
            return _RidgeFits(solution.mean, fits.rms_error[0], fits.loo_error[0])

        return lax.map(jax.checkpoint(fit_one, prevent_cse=False), ridges)

    fits, status = _fit_by_svd(axes, *primals)
    # The derivative of a constant function gives zeros of the types that JAX expects, also for the status's integers.
    _, status_tangent = jax.jvp(lambda _: status, (0.0,), (0.0,))
    _, fits_tangent = jax.jvp(fit_each_ridge, primals, tangents)
    return (fits, status), (fits_tangent, status_tangent)
