"""Multivariate Gaussians: density, fit, marginals, conditionals and linear-Gaussian systems."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays.chunks import sum_rows
from ._arrays.inputs import (
    LabelledRows,
    as_array,
    as_inputs,
    as_parameter,
    host_array,
    is_traced,
    one_or_each,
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
    """N(mean, covariance). Two scalars make a Gaussian with m = 1.

    Args:
        mean: (m,).
        covariance: (m, m).
    """

    mean: Array
    covariance: Array

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        mean = jnp.atleast_1d(as_parameter(mean, "mean", ndim=(0, 1)))
        covariance = jnp.atleast_2d(as_parameter(covariance, "covariance", ndim=(0, 2)))
        if covariance.shape != (len(mean), len(mean)):
            raise ValueError(f"Expected a covariance of shape {(len(mean),) * 2}, to match; got {covariance.shape}.")
        if not is_traced(valid := _is_symmetric(covariance)) and not valid:
            raise ValueError("Expected a symmetric covariance with no negative variance; this one is not.")
        dtype = working_dtype(mean, covariance)
        assign(self, mean=mean.astype(dtype), covariance=covariance.astype(dtype))


def _is_symmetric(covariance: Array) -> Array:
    spread = jnp.sqrt(lax.stop_gradient(jnp.diagonal(covariance)))
    return (jnp.abs(covariance - covariance.T) <= epsilon(covariance) ** (1 / 3) * spread * spread[:, None]).all()


def _checked_cholesky(covariance: Array) -> tuple[Array, Status]:
    root = cholesky(covariance)
    # A pivot at the level of rounding means that the matrix is singular, though the factorisation got through.
    sound = (jnp.square(jnp.diagonal(root)) > 4 * epsilon(root) * jnp.diagonal(covariance)).all()
    return root, Status.clean(root.dtype).flag(~(sound & _is_symmetric(covariance)), Fault.COVARIANCE)


def _root(covariance: Array) -> Array:
    root, status = _checked_cholesky(covariance)
    status.report()
    return status.poison(root)


def _parts(g: Gaussian, *others: Array) -> list[Array]:
    """The mean, the covariance and the other arrays, in one dtype."""
    if not isinstance(g, Gaussian):
        raise TypeError(f"Expected a gaussian.Gaussian; got {type(g).__name__}.")
    arrays = (g.mean, g.covariance, *others)
    return [array.astype(working_dtype(*arrays)) for array in arrays]


def _result(mean: Array, covariance: Array) -> Gaussian:
    return build_unchecked(Gaussian, mean=mean, covariance=(covariance + covariance.T) / 2)


def _positions(indices: ArrayLike, size: int) -> np.ndarray:
    if is_traced(indices):
        raise TypeError("indices set the result's shape, so they must be concrete. Under jit, pass a list or tuple.")
    given = np.atleast_1d(host_array(indices, "indices"))
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"Expected a list of integers for indices; got {indices!r}.")
    positions = given.astype(np.int32) % size
    if ((given < -size) | (given >= size)).any() or len(set(positions.tolist())) < len(positions):
        raise ValueError(f"Expected distinct indices below {size}; got {given.tolist()}.")
    return positions


def fit(samples: ArrayLike) -> Gaussian:
    """The maximum-likelihood Gaussian of samples (n, m) or (n,): their mean, and their covariance divided by n.

    Args:
        samples: (n, m) or (n,).
    """
    samples = as_inputs(samples, "samples")
    n, m = samples.shape
    dtype = working_dtype(samples)
    if n == 0:
        raise ValueError("Expected at least one sample; got none.")

    def moments(origin: Array) -> Any:
        def terms(rows: Array, fresh: Array | None) -> Any:
            offsets = rows.astype(dtype) - origin
            offsets = offsets if fresh is None else jnp.where(fresh[:, None], offsets, 0)
            return (offsets.sum(0) / n, crossprod(offsets, offsets) / n), ~jnp.isfinite(rows).all(1)

        return sum_rows(terms, samples, m, ())

    (mean, _), bad_row = moments(jnp.zeros(m, dtype))
    (drift, scatter), _ = moments(mean)
    status = Status.clean(dtype).flag_row(bad_row, Fault.INPUT_ROW).flag(~jnp.isfinite(scatter).all(), Fault.OVERFLOW)
    status.report(name="samples")
    return status.poison(_result(mean + drift, scatter - drift * drift[:, None]))


def log_pdf(g: Gaussian, x: ArrayLike) -> Array:
    """log N(x | mean, covariance) for x of shape (..., m). With m = 1, (n,) means n points.

    Args:
        g: a Gaussian over m variables.
        x: points, (..., m).
    """
    mean, covariance, x = _parts(g, as_array(x, "x"))
    if len(mean) == 1 and x.shape[-1:] != (1,):
        x = x[..., None]
    if x.shape[-1:] != mean.shape:
        raise ValueError(f"Expected x of shape (..., {len(mean)}); got {x.shape}.")
    if not is_traced(finite := jnp.isfinite(x).all()) and not finite:
        raise ValueError("Expected finite x; it has a NaN or an infinity.")
    return _log_densities(_root(covariance), (x - mean).reshape(-1, len(mean))).reshape(x.shape[:-1])


def _log_densities(root: Array, offsets: Array) -> Array:
    return -0.5 * (squared_norms(whiten(root, offsets)) + log_det(root) + len(root) * math.log(2 * math.pi))


def marginal(g: Gaussian, indices: ArrayLike) -> Gaussian:
    """The distribution of the variables at `indices`, in that order.

    Args:
        g: a Gaussian over m variables.
        indices: distinct positions, (k,).
    """
    mean, covariance = _parts(g)
    keep = _positions(indices, len(mean))
    return _result(mean[keep], covariance[np.ix_(keep, keep)])


def conditional(g: Gaussian, indices: ArrayLike, values: ArrayLike) -> Gaussian:
    """The other variables a, given x_b = values: N(μ_a + Σ_ab Σ_bb⁻¹ (x_b − μ_b), Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba).

    Args:
        g: a Gaussian over m variables.
        indices: the distinct positions b, (k,).
        values: theirs, (k,).
    """
    mean, covariance, values = _parts(g, jnp.atleast_1d(as_parameter(values, "values", ndim=(0, 1))))
    seen = _positions(indices, len(mean))
    if values.shape != seen.shape:
        raise ValueError(f"Expected {len(seen)} values, one per index; got {len(values)}.")
    rest = np.setdiff1d(np.arange(len(mean), dtype=np.int32), seen)
    root = _root(covariance[np.ix_(seen, seen)])
    gain = whiten(root, covariance[np.ix_(rest, seen)])
    shift = dot(gain, whiten(root, values - mean[seen]))
    return _result(mean[rest] + shift, covariance[np.ix_(rest, rest)] - dot(gain, gain.T))


def _system(prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike, *more: Array) -> list[Array]:
    a = as_parameter(a, "a", ndim=(2,))
    b = as_parameter(b, "b", ndim=(0, 1))
    noise = as_parameter(noise_covariance, "noise_covariance", ndim=(0, 1, 2))
    mean, covariance, a, b, noise, *rest = _parts(prior, a, b, noise, *more)
    if a.shape[1] != len(mean):
        raise ValueError(f"Expected a of shape (p, {len(mean)}), to match the prior; got {a.shape}.")
    if noise.ndim < 2:
        noise = jnp.diag(one_or_each(noise, len(a), "noise_covariance", "row of a", a.dtype))
    offset = Gaussian(one_or_each(b, len(a), "b", "row of a", a.dtype), noise)
    return [mean, covariance, a, offset.mean, offset.covariance, *rest]


def linear_marginal(prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike) -> Gaussian:
    """The distribution of y = a x + b + noise, for x ~ prior: N(aμ + b, Σ_y + aΣaᵀ).

    Args:
        prior: a Gaussian over x, (m,).
        a: (p, m).
        b: a scalar or (p,).
        noise_covariance: (p, p), its diagonal, (p,), or one variance.
    """
    mean, covariance, a, b, noise = _system(prior, a, b, noise_covariance)
    return _result(dot(a, mean) + b, noise + dot(dot(a, covariance), a.T))


def linear_posterior(
    prior: Gaussian, a: ArrayLike, b: ArrayLike, noise_covariance: ArrayLike, y: ArrayLike
) -> Gaussian:
    """The distribution of x given y = a x + b + noise. Its precision is Σ⁻¹ + aᵀΣ_y⁻¹a.

    Args:
        prior: a Gaussian over x, (m,).
        a: (p, m).
        b: a scalar or (p,).
        noise_covariance: (p, p), its diagonal, (p,), or one variance.
        y: what was observed, (p,).
    """
    y = jnp.atleast_1d(as_parameter(y, "y", ndim=(0, 1)))
    mean, covariance, a, b, noise, y = _system(prior, a, b, noise_covariance, y)
    if y.shape != b.shape:
        raise ValueError(f"Expected y of shape {b.shape}, one value per row of a; got {y.shape}.")
    # In coordinates where the prior and the noise are white, this is ridge regression with ridge 1.
    root, noise_root = _root(covariance), _root(noise)
    rows = whiten(noise_root, dot(root, a.T)).T
    residual = whiten(noise_root, y - b - dot(a, mean))
    ridge = Penalty(jnp.ones_like(mean), None, jnp.zeros_like(mean)[:, None])
    solution = solve(lambda chunk: chunk, LabelledRows(rows, residual, None), ridge, ())
    solution.status.report()
    spread = whiten(solution.factor, root.T)
    return solution.status.poison(_result(mean + dot(solution.mean[:, 0], root), dot(spread, spread.T)))
