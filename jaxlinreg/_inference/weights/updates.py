"""Bayesian updates of the weights, and the evidence, from a prior and some labelled rows."""

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._arrays.inputs import LabelledRows
from ..._linalg.algebra import add_row, back_substitute, crossprod, dot, factor_status, log_det, squared_norms, whiten
from ..._linalg.factor import factor_of
from ..._linalg.root import row_space
from ..._linalg.solve import Featurize, count_observations, load_chunk, solve, unusable
from ..._runtime.devices import Axes
from ..._runtime.status import Fault, Status
from ..model import Model
from .distribution import WeightDistribution
from .observations import as_observed


def _add_one_row(
    featurize: Featurize, prior: WeightDistribution, remainder: Array, data: LabelledRows
) -> tuple[Array, Array, Array, Status]:
    dtype = prior.mean.dtype
    factor, _ = prior.proper()
    phi, y, weight = load_chunk(featurize, data, None, dtype)
    mean = prior.penalty(data.n_outputs).mean
    whitened = whiten(factor, phi[0])
    strength = prior.beta * weight[0]
    remainder = remainder.astype(dtype).reshape(mean.shape)
    errors = y - dot(phi, mean) - dot(phi, remainder)
    gain = back_substitute(factor, whitened) * (strength / (1 + strength * squared_norms(whitened)))
    factor = add_row(factor, whitened, strength)
    step = gain[:, None] * errors + remainder
    status = Status.clean(dtype).flag_row(first_flagged(unusable(errors, weight)), Fault.DATA_ROW)
    status = status.flag(~jnp.isfinite(factor).all(), Fault.OVERFLOW)
    moved = lax.optimization_barrier(mean + step)
    return moved, lax.stop_gradient(step - (moved - mean)), factor, status.then(factor_status(factor))


def updated(
    model: Model, prior: WeightDistribution, remainder: Array | None, data: LabelledRows, axes: Axes
) -> tuple[tuple[Array, ...], Status]:
    """The posterior's mean, what rounding took from that, its factor, and whether it is sound."""
    featurize, data = as_observed(model, data, prior.mean.dtype)
    if remainder is not None and len(data.x) == 1 and not axes:
        mean, remainder, factor, status = _add_one_row(featurize, prior, remainder, data)
    else:
        solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
        mean = solution.mean
        factor = solution.factor * jnp.sqrt(prior.beta)
        status = solution.status
        remainder = jnp.zeros_like(mean)
    status = prior.status.then(status)
    return (*status.poison((data.like_y(mean), data.like_y(remainder), factor)), status.ok), status


def thinly_updated(
    model: Model, prior: WeightDistribution, used: Array, data: LabelledRows, capacity: int
) -> tuple[tuple[Array, ...], Status]:
    """In the space of the rows, which costs O(t²·m) for t labels where the factor would cost O(m³)."""
    dtype = prior.mean.dtype
    mean = prior.penalty(data.n_outputs).mean
    phi, y, weight = load_chunk(*as_observed(model, data, dtype), None, dtype)
    errors = y - dot(phi, mean)
    strength = jnp.sqrt(prior.beta) * jnp.sqrt(weight)[:, None]
    slots = used + jnp.arange(len(phi))
    old = phi[:0] if prior.rows is None else prior.rows
    rows = jnp.pad(old, ((0, capacity - len(old)), (0, 0))).at[slots].set(phi * strength, mode="drop")
    surprise = jnp.zeros((capacity, data.n_outputs), dtype).at[slots].set(errors * strength, mode="drop")
    scale = lax.rsqrt(prior.diagonal)
    downdates, inverse = row_space(rows * scale)
    mean += crossprod(downdates, crossprod(inverse, surprise)) * scale[:, None]
    status = prior.unless_flat(prior.diagonal).flag_row(first_flagged(unusable(errors, weight)), Fault.DATA_ROW)
    status = status.flag(~(jnp.isfinite(mean).all() & jnp.isfinite(squared_norms(rows)).all()), Fault.OVERFLOW)
    # Rows that nearly repeat others leave small pivots, and the digits lost are the ratio's.
    lost = jnp.sqrt(1 + squared_norms(rows * scale)) * jnp.diagonal(inverse)
    status = status.with_condition(lax.stop_gradient(lost).max())
    return (*status.poison((data.like_y(mean), prior.diagonal, rows)), status.ok), status


def evidence_and_count(
    model: Model, prior: WeightDistribution, data: LabelledRows, axes: Axes
) -> tuple[Array, Array, Status]:
    """The log evidence and the total weight of the rows."""
    prior_factor, status = prior.proper()
    featurize, data = as_observed(model, data, prior.mean.dtype)
    solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
    shrinkage = 2 * jnp.log(jnp.diagonal(solution.factor) * jnp.sqrt(prior.beta) / jnp.diagonal(prior_factor)).sum()
    count, log_scales = count_observations(data, prior.mean.dtype, axes)
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - shrinkage
    value = (data.n_outputs * per_output - prior.beta * (solution.residual + solution.penalty).sum()) / 2
    return value, count, status.then(solution.status)


def evidence_of_few_rows(model: Model, prior: WeightDistribution, data: LabelledRows) -> Array:
    """The log evidence from the rows' own n × n covariance. With fewer rows than features that is the cheaper one."""
    featurize, data = as_observed(model, data, prior.mean.dtype)
    phi, y, weight = load_chunk(featurize, data, None, prior.mean.dtype)
    scale = jnp.sqrt(prior.beta) * jnp.sqrt(weight)[:, None]
    rows = scale * (phi / jnp.sqrt(prior.diagonal) if prior.root is None else whiten(prior.root, phi))
    factor = factor_of(rows.T, jnp.eye(len(rows), dtype=rows.dtype))
    misfit = squared_norms(whiten(factor, (scale * (y - dot(phi, prior.mean)[:, None])).T)).sum()
    count, log_scales = count_observations(data, prior.mean.dtype, ())
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - log_det(factor)
    return (data.n_outputs * per_output - misfit) / 2
