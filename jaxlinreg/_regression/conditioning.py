"""Bayesian updates and the evidence."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.chunks import first_flagged
from .._base.devices import Axes, run
from .._base.factor import factor_of
from .._base.inputs import Data, as_data
from .._base.linalg import add_row, back_substitute, dot, factor_status, log_det, squared_norms, whiten
from .._base.solve import Solution, load_chunk, solve, unusable
from .._base.status import Fault, Status
from .beliefs import Belief, Model, Packed, Posterior, Weights, featurizer, packed, prior_for
from .thin import conditioned_thinly


def condition(belief: Belief, x: Any, y: Any, *, sample_weight: Any = None) -> Posterior:
    """Update a Model or a Posterior with labelled rows: S⁻¹ = S₀⁻¹ + βΦᵀΦ, mean = S (S₀⁻¹m₀ + βΦᵀy).

    x is (n, d) or (n,), and y is (n,) or (n, t). `sample_weight` counts repeats of a row, and 0 removes it.
    One row added to a Posterior costs O(m²); it may be given as x of shape (d,) with a scalar y.

    >>> posterior = jlr.condition(jlr.Model(jlr.basis.Identity()), [1.0], [2.0])
    >>> round(float(posterior.mean[0]), 3), round(float(posterior.covariance[0, 0]), 3)
    (1.0, 0.5)
    """
    posterior, status = update(belief, as_data(packed(belief).basis._read, x, y, sample_weight))
    status.report()
    return posterior


def log_evidence(belief: Belief, x: Any, y: Any, *, sample_weight: Any = None) -> Array:
    """log p(y | x) = log N(y | Φm₀, I/β + ΦS₀Φᵀ), summed over outputs, without forming the n × n matrix.

    For a Posterior this is the evidence of the new rows given the old. It is differentiable to any order in the
    hyperparameters, the basis and the data. A flat prior has no evidence.
    """
    state = packed(belief)
    value, status = run(evidence_kernel, (state,), (as_data(state.basis._read, x, y, sample_weight),))
    status.report()
    return value


def update(belief: Belief, data: Data) -> tuple[Posterior, Status]:
    """`condition` on checked data, with the status left to the caller."""
    if (thin := conditioned_thinly(belief, data, len(data.x))) is not None:
        return thin
    state = packed(belief)
    (mean, factor, ok), status = run(condition_kernel, (state,), (data,))
    return Posterior(state.model, mean, factor, ok), status


def _solve(belief: Model | Packed, prior: Weights, data: Data, axes: Axes) -> Solution:
    return solve(featurizer(packed(belief).basis, prior.mean.dtype), data, prior.penalty(data.n_outputs), axes)


def _add_one_row(belief: Packed, prior: Weights, data: Data) -> tuple[Array, Array, Status]:
    dtype, (factor, _) = prior.mean.dtype, prior.proper()
    phi, y, weight = load_chunk(featurizer(belief.model.basis, dtype), data, None, dtype)
    mean, whitened, strength = prior.penalty(data.n_outputs).mean, whiten(factor, phi[0]), prior.beta * weight[0]
    errors = y - dot(phi, mean)
    gain = back_substitute(factor, whitened) * (strength / (1 + strength * squared_norms(whitened)))
    factor = add_row(factor, whitened, strength)
    status = Status.clean(dtype).flag_row(first_flagged(unusable(errors, weight)), Fault.DATA_ROW)
    status = status.flag(~jnp.isfinite(factor).all(), Fault.OVERFLOW)
    return mean + gain[:, None] * errors, factor, status.then(factor_status(factor))


def condition_kernel(belief: Packed, data: Data, *, axes: Axes) -> tuple[tuple[Array, Array, Array], Status]:
    prior = prior_for(belief, data)
    if belief.mean is not None and len(data.x) == 1 and not axes:
        mean, factor, status = _add_one_row(belief, prior, data)
    else:
        solution = _solve(belief, prior, data, axes)
        mean, factor, status = solution.mean, solution.factor * jnp.sqrt(prior.beta), solution.status
    status = prior.status.then(status)
    return (*status.poison((data.like_y(mean), factor)), status.ok), status


def evidence_kernel(belief: Model | Packed, data: Data, *, axes: Axes) -> tuple[Array, Status]:
    value, _, status = evidence_and_count(belief, data, axes)
    return status.poison(value), status


def evidence_and_count(belief: Model | Packed, data: Data, axes: Axes) -> tuple[Array, Array, Status]:
    """The log evidence and the total weight of the rows."""
    prior = prior_for(belief, data)
    prior_factor, status = prior.proper()
    solution = _solve(belief, prior, data, axes)
    shrinkage = 2 * jnp.log(jnp.diagonal(solution.factor) * jnp.sqrt(prior.beta) / jnp.diagonal(prior_factor)).sum()
    per_output = solution.count * jnp.log(prior.beta / (2 * jnp.pi)) - shrinkage
    value = (data.n_outputs * per_output - prior.beta * (solution.residual + solution.penalty).sum()) / 2
    return value, solution.count, status.then(solution.status)


def evidence_of_few_rows(model: Model, data: Data) -> Array:
    """The log evidence from the rows' own n × n covariance. With fewer rows than features that is the cheaper one."""
    prior = prior_for(model, data)
    phi, y, weight = load_chunk(featurizer(model.basis, prior.mean.dtype), data, None, prior.mean.dtype)
    scale = jnp.sqrt(prior.beta) * jnp.sqrt(weight)[:, None]
    rows = scale * (phi / jnp.sqrt(prior.diagonal) if prior.root is None else whiten(prior.root, phi))
    factor = factor_of(rows.T, jnp.eye(len(rows), dtype=rows.dtype))
    misfit = squared_norms(whiten(factor, (scale * (y - dot(phi, prior.mean)[:, None])).T)).sum()
    per_output = weight.sum() * jnp.log(prior.beta / (2 * jnp.pi)) - log_det(factor)
    return (data.n_outputs * per_output - misfit) / 2
