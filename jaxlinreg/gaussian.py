"""Multivariate Gaussians: their density, fit, marginals and conditionals, and linear-Gaussian systems.

A covariance Σ is never inverted. Its Cholesky factor is the upper-triangular R with RᵀR = Σ, and to *whiten* a row is
to multiply it by R⁻¹.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays.chunks import sum_rows
from ._arrays.inputs import (
    LabelledRows,
    as_array,
    as_inputs,
    as_parameter,
    broadcast_to_length,
    host_array,
    is_traced,
    working_dtype,
)
from ._linalg.algebra import cholesky, crossprod, dot, epsilon, log_det, squared_norms, whiten
from ._linalg.solve import Penalty, solve
from ._runtime.pytree import assign, build_unchecked, pytree
from ._runtime.status import Fault, Status
from ._runtime.types import ArrayLike

__all__ = ["Gaussian", "conditional", "fit", "linear_marginal", "linear_posterior", "log_pdf", "marginal"]


@pytree
class Gaussian:
    """The normal distribution N(mean, covariance) of m variables. A scalar mean and variance give m = 1.

    Args:
        mean: (m,).
        covariance: (m, m). It must be symmetric, with no negative variance. Only the functions that factorise it check
            that it is positive definite.
    """

    mean: Array
    covariance: Array

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        mean = jnp.atleast_1d(as_parameter(mean, "mean", ndim=(0, 1)))
        covariance = jnp.atleast_2d(as_parameter(covariance, "covariance", ndim=(0, 2)))
        if covariance.shape != (len(mean), len(mean)):
            raise ValueError(f"Expected a covariance of shape {(len(mean),) * 2}, to match; got {covariance.shape}.")
        is_valid = _is_symmetric_with_no_negative_variance(covariance)
        if not is_traced(is_valid) and not is_valid:
            raise ValueError("Expected a symmetric covariance with no negative variance; this one is not.")
        dtype = working_dtype(mean, covariance)
        assign(self, mean=mean.astype(dtype), covariance=covariance.astype(dtype))


def _is_symmetric_with_no_negative_variance(covariance: Array) -> Array:
    """Say whether no variance is negative, and |Σᵢⱼ − Σⱼᵢ| ≤ ε^(1/3) √(Σᵢᵢ Σⱼⱼ) throughout, for machine epsilon ε."""
    # The tolerance is a loose allowance for rounding. A negative variance gives NaN here, which fails the comparison.
    std = jnp.sqrt(lax.stop_gradient(jnp.diagonal(covariance)))
    return (jnp.abs(covariance - covariance.T) <= epsilon(covariance) ** (1 / 3) * std * std[:, None]).all()


def _checked_cholesky(covariance: Array) -> tuple[Array, Status]:
    """Return the Cholesky factor, and a status that flags a covariance that is not symmetric and positive definite."""
    factor = cholesky(covariance)
    # A pivot at the level of rounding means that the matrix is singular, although the factorisation finished.
    is_definite = (jnp.square(jnp.diagonal(factor)) > 4 * epsilon(factor) * jnp.diagonal(covariance)).all()
    is_valid = is_definite & _is_symmetric_with_no_negative_variance(covariance)
    return factor, Status.clean(factor.dtype).flag(~is_valid, Fault.COVARIANCE)


def _cholesky_or_raise(covariance: Array) -> Array:
    """Return the Cholesky factor, or raise unless the covariance is symmetric and positive definite.

    Under jit nothing can be raised, so `report` does nothing and `poison` makes a bad covariance's factor NaN.
    """
    factor, status = _checked_cholesky(covariance)
    status.report()
    return status.poison(factor)


def _unpack_in_one_dtype(g: Gaussian, *others: Array) -> list[Array]:
    """Return the Gaussian's mean and covariance, and then the other arrays, all in the widest of their dtypes."""
    if not isinstance(g, Gaussian):
        raise TypeError(f"Expected a gaussian.Gaussian; got {type(g).__name__}.")
    arrays = (g.mean, g.covariance, *others)
    return [array.astype(working_dtype(*arrays)) for array in arrays]


def _symmetrised_gaussian(mean: Array, covariance: Array) -> Gaussian:
    """Build a computed Gaussian without the constructor's checks, and remove any asymmetry that rounding left."""
    return build_unchecked(Gaussian, mean=mean, covariance=(covariance + covariance.T) / 2)


def _read_indices(indices: ArrayLike, size: int) -> np.ndarray:
    """Return distinct indices as positions from 0 to below `size`. A negative index counts from the end."""
    if is_traced(indices):
        raise TypeError("indices set the result's shape, so they must be concrete. Under jit, pass a list or tuple.")
    signed = np.atleast_1d(host_array(indices, "indices"))
    if signed.ndim != 1 or (signed.size and signed.dtype.kind not in "iu"):
        raise TypeError(f"Expected a list of integers for indices; got {indices!r}.")
    positions = signed.astype(np.int32) % size
    if ((signed < -size) | (signed >= size)).any() or len(set(positions.tolist())) < len(positions):
        raise ValueError(f"Expected distinct indices below {size}; got {signed.tolist()}.")
    return positions


def fit(samples: ArrayLike) -> Gaussian:
    """Return the maximum-likelihood Gaussian of n samples. Its covariance is divided by n, and not by n − 1.

    Args:
        samples: (n, m) or (n,).
    """
    samples = as_inputs(samples, "samples")
    n, m = samples.shape
    dtype = working_dtype(samples)
    if n == 0:
        raise ValueError("Expected at least one sample; got none.")

    def moments_about(origin: Array) -> Any:
        """Return the first two moments about `origin`, as a pair, and the position of the first non-finite row."""

        def sums_of_chunk(rows: Array, is_new: Array | None) -> Any:
            """Return this chunk's share of the two moments, and True at each row that is not finite."""
            offsets = rows.astype(dtype) - origin
            if is_new is not None:  # The last chunk may overlap the previous one, whose rows must not count twice.
                offsets = jnp.where(is_new[:, None], offsets, 0)
            return (offsets.sum(0) / n, crossprod(offsets, offsets) / n), ~jnp.isfinite(rows).all(1)

        # The rows are not split among devices, so there are no device axes to sum over.
        return sum_rows(sums_of_chunk, samples, row_size=m, axes=())

    # This is the corrected two-pass algorithm, which keeps its digits when the samples lie far from zero.
    (mean, _), bad_row = moments_about(jnp.zeros(m, dtype))
    (correction, second_moment), _ = moments_about(mean)
    status = Status.clean(dtype).flag_row(bad_row, Fault.INPUT_ROW)
    status = status.flag(~jnp.isfinite(second_moment).all(), Fault.OVERFLOW)
    status.report(name="samples")
    return status.poison(_symmetrised_gaussian(mean + correction, second_moment - correction * correction[:, None]))


def log_pdf(g: Gaussian, x: ArrayLike) -> Array:
    """Return the log density, log N(x | mean, covariance), for x of shape (..., m). With m = 1, (n,) means n points.

    Args:
        g: a Gaussian over m variables.
        x: points, (..., m).
    """
    mean, covariance, x = _unpack_in_one_dtype(g, as_array(x, "x"))
    if len(mean) == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if x.shape[-1:] != mean.shape:
        raise ValueError(f"Expected x of shape (..., {len(mean)}); got {x.shape}.")
    is_finite = jnp.isfinite(x).all()
    if not is_traced(is_finite) and not is_finite:
        raise ValueError("Expected finite x; it has a NaN or an infinity.")
    factor = _cholesky_or_raise(covariance)
    squared_mahalanobis = squared_norms(whiten(factor, (x - mean).reshape(-1, len(mean))))
    log_densities = -0.5 * (squared_mahalanobis + log_det(factor) + len(mean) * math.log(2 * math.pi))
    return log_densities.reshape(x.shape[:-1])


def marginal(g: Gaussian, indices: ArrayLike) -> Gaussian:
    """Return the marginal distribution of the variables at `indices`, in that order.

    Args:
        g: a Gaussian over m variables.
        indices: distinct positions, (k,).
    """
    mean, covariance = _unpack_in_one_dtype(g)
    kept = _read_indices(indices, len(mean))
    return _symmetrised_gaussian(mean[kept], covariance[np.ix_(kept, kept)])


def conditional(g: Gaussian, indices: ArrayLike, values: ArrayLike) -> Gaussian:
    """Return the distribution of the other variables a, given that the variables b at `indices` have these values.

    It is N(μ_a + Σ_ab Σ_bb⁻¹ (x_b − μ_b), Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba), with a in increasing order. Σ_bb must be positive
    definite.

    Args:
        g: a Gaussian over m variables.
        indices: the distinct positions b, (k,).
        values: the observed values x_b, (k,).
    """
    mean, covariance, values = _unpack_in_one_dtype(g, jnp.atleast_1d(as_parameter(values, "values", ndim=(0, 1))))
    b = _read_indices(indices, len(mean))
    if values.shape != b.shape:
        raise ValueError(f"Expected {len(b)} values, one per index; got {len(values)}.")
    a = np.setdiff1d(np.arange(len(mean), dtype=np.int32), b)
    factor = _cholesky_or_raise(covariance[np.ix_(b, b)])
    whitened_ab = whiten(factor, covariance[np.ix_(a, b)])
    shift = dot(whitened_ab, whiten(factor, values - mean[b]))
    return _symmetrised_gaussian(mean[a] + shift, covariance[np.ix_(a, a)] - dot(whitened_ab, whitened_ab.T))


class _LinearGaussianSystem(NamedTuple):
    """The model y = a x + b + noise, with x ~ N(mean, covariance). y has p entries, and x has m.

    Attributes:
        mean: the prior mean of x, (m,).
        covariance: the prior covariance of x, (m, m).
        a: (p, m).
        b: (p,).
        noise_covariance: (p, p).
    """

    mean: Array
    covariance: Array
    a: Array
    b: Array
    noise_covariance: Array


def _read_system(
    prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike, *observed: Array
) -> _LinearGaussianSystem:
    """Check a system and broadcast it to its full shapes, in one dtype that is also wide enough for `observed`."""
    a = as_parameter(a, "a", ndim=(2,))
    b = as_parameter(b, "b", ndim=(0, 1))
    noise = as_parameter(noise_covariance, "noise_covariance", ndim=(0, 1, 2))
    mean, covariance, a, b, noise, *_ = _unpack_in_one_dtype(prior, a, b, noise, *observed)
    if a.shape[1] != len(mean):
        raise ValueError(f"Expected a of shape (p, {len(mean)}), to match the prior; got {a.shape}.")
    if noise.ndim < 2:
        noise = jnp.diag(broadcast_to_length(noise, len(a), "noise_covariance", unit="row of a", dtype=a.dtype))
    # b + noise is a Gaussian, whose constructor checks the noise's covariance.
    offset = Gaussian(broadcast_to_length(b, len(a), "b", unit="row of a", dtype=a.dtype), noise)
    return _LinearGaussianSystem(mean, covariance, a, offset.mean, offset.covariance)


def linear_marginal(prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike) -> Gaussian:
    """Return the distribution of y = a x + b + noise, for x ~ N(μ, Σ) and noise ~ N(0, Σ_y): N(aμ + b, Σ_y + aΣaᵀ).

    Args:
        prior: a Gaussian over x, (m,).
        a: (p, m).
        b: a scalar or (p,).
        noise_covariance: (p, p), its diagonal, (p,), or one variance.
    """
    mean, covariance, a, b, noise_covariance = _read_system(prior, a, b, noise_covariance)
    return _symmetrised_gaussian(dot(a, mean) + b, noise_covariance + dot(dot(a, covariance), a.T))


def linear_posterior(
    prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike, y: ArrayLike
) -> Gaussian:
    """Return the posterior of x given y = a x + b + noise, for x ~ N(μ, Σ) and noise ~ N(0, Σ_y).

    Its covariance is S = (Σ⁻¹ + aᵀΣ_y⁻¹a)⁻¹, and its mean is μ + SaᵀΣ_y⁻¹(y − b − aμ). Both Σ and Σ_y must be positive
    definite.

    Args:
        prior: a Gaussian over x, (m,).
        a: (p, m).
        b: a scalar or (p,).
        noise_covariance: (p, p), its diagonal, (p,), or one variance.
        y: what was observed, (p,).
    """
    y = jnp.atleast_1d(as_parameter(y, "y", ndim=(0, 1)))
    mean, covariance, a, b, noise_covariance = _read_system(prior, a, b, noise_covariance, y)
    y = y.astype(mean.dtype)
    if y.shape != b.shape:
        raise ValueError(f"Expected y of shape {b.shape}, one value per row of a; got {y.shape}.")

    # Write x = μ + Rᵀz, with z standard normal, and whiten the noise too. Finding z is ridge regression with ridge 1.
    prior_factor, noise_factor = _cholesky_or_raise(covariance), _cholesky_or_raise(noise_covariance)
    design = whiten(noise_factor, dot(prior_factor, a.T)).T
    residual = whiten(noise_factor, y - b - dot(a, mean))
    # The penalty is the prior of z, with precision 1 and mean 0. The rows of `design` are the features, so the feature
    # map that `solve` gets is the identity. No device axes split those rows.
    penalty = Penalty(ridge=jnp.ones_like(mean), root=None, mean=jnp.zeros_like(mean)[:, None])
    solution = solve(lambda chunk: chunk, LabelledRows(x=design, y=residual, weight=None), penalty, axes=())
    solution.status.report()

    # The posterior of z is then mapped back to x. `solution.factor` is the Cholesky factor of z's posterior precision.
    covariance_root = whiten(solution.factor, prior_factor.T)
    z_mean = solution.mean[:, 0]  # The solver has a column for each output, and here there is one.
    posterior_mean = mean + dot(z_mean, prior_factor)
    return solution.status.poison(_symmetrised_gaussian(posterior_mean, dot(covariance_root, covariance_root.T)))
