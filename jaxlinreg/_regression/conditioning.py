"""Bayesian updates and the evidence."""

from collections.abc import Callable
from typing import TypeVar, overload

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import add_row, back_substitute, dot, factor_status, log_det, squared_norms, whiten
from .._linalg.factor import factor_of
from .._linalg.solve import Featurize, load_chunk, solve, tally, unusable
from .._runtime.chunks import first_flagged
from .._runtime.devices import Axes, run
from .._runtime.frames import matched
from .._runtime.inputs import Data, as_array, is_traced
from .._runtime.padding import padded_data
from .._runtime.pytree import build, replace
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike, Table
from ..basis._reading import read_data
from .beliefs import Belief, Model, Packed, Posterior, Separate, Weights, as_modelled, packed, prior_for, work_of
from .labelled import as_observed
from .thin import conditioned_thinly

T = TypeVar("T")


@overload
def condition(
    belief: Model | Posterior,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Posterior: ...
@overload
def condition(
    belief: Separate,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Separate: ...
def condition(
    belief: Belief,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Posterior | Separate:
    """Update a belief with labelled rows: S⁻¹ = S₀⁻¹ + βΦᵀΦ, mean = S (S₀⁻¹m₀ + βΦᵀy).

    One row added to a Posterior costs O(m²); it may be given as x of shape (d,) with a scalar y.

    Args:
        belief: a Model or a Posterior.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        sample_weight: how many times each row counts, (n,). 0 removes it.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).

    >>> posterior = jlr.condition(jlr.Model(jlr.basis.Identity()), [1.0], [2.0])
    >>> round(float(posterior.mean[0]), 3), round(float(posterior.covariance[0, 0]), 3)
    (1.0, 0.5)
    """
    if isinstance(belief, Separate):
        outputs = _for_each_output(condition, belief, x, y, sample_weight, noise_scale)
        return replace(belief, outputs=tuple(outputs))
    data = read_data(packed(belief).basis, x, as_modelled(belief, x, y), sample_weight, noise_scale)
    posterior, status = update(belief, data)
    status.report()
    return posterior


def log_evidence(
    belief: Belief,
    x: Table,
    y: Table,
    *,
    sample_weight: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Array:
    """log p(y | x) = log N(y | Φm₀, I/β + ΦS₀Φᵀ), summed over outputs, without forming the n × n matrix.

    It is differentiable to any order in the hyperparameters, the basis and the data. A flat prior has no evidence.

    Args:
        belief: a Model, or a Posterior for the evidence of the new rows given the old.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        sample_weight: how many times each row counts, (n,). 0 removes it.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,).
    """
    if isinstance(belief, Separate):
        return jnp.stack(_for_each_output(log_evidence, belief, x, y, sample_weight, noise_scale)).sum()
    state = packed(belief)
    data = padded_data(read_data(state.basis, x, as_modelled(belief, x, y), sample_weight, noise_scale), state)
    value, status = run(evidence_kernel, (state,), (data,), work=work_of(state, data.x, 2))
    status.report()
    return value


def _for_each_output(
    fn: Callable[..., T], belief: Separate, x: Table, y: Table, weight: ArrayLike | None, scale: ArrayLike | None
) -> list[T]:
    """A NaN marks a label that is missing, where that row has another."""
    weight = matched(weight, "sample_weight", x)
    pairs = list(belief.with_labels(x, y))
    is_missing = jnp.stack([jnp.isnan(labels) for _, labels in pairs])
    is_missing &= ~is_missing.all(0)
    results = []
    for (part, labels), skipped in zip(pairs, is_missing, strict=True):
        own = weight
        if is_traced(skipped) or skipped.any():
            own = jnp.where(skipped, 0, 1 if weight is None else as_array(weight, "sample_weight"))
        results.append(fn(part, x, labels, sample_weight=own, noise_scale=scale))
    return results


def update(belief: Model | Posterior, data: Data) -> tuple[Posterior, Status]:
    """`condition` on checked data, with the status left to the caller."""
    state, n = packed(belief), len(data.x)
    data = data if n == 1 else padded_data(data, state)
    if (thin := conditioned_thinly(belief, data, n)) is not None:
        return thin
    (mean, remainder, factor, ok), status = run(
        _condition, (state, getattr(belief, "_remainder", None)), (data,), work=work_of(state, data.x, 2)
    )
    return build(Posterior, model=state.model, mean=mean, factor=factor, ok=ok, _remainder=remainder), status


def _add_one_row(
    featurize: Featurize, prior: Weights, remainder: Array, data: Data
) -> tuple[Array, Array, Array, Status]:
    dtype, (factor, _) = prior.mean.dtype, prior.proper()
    phi, y, weight = load_chunk(featurize, data, None, dtype)
    mean, whitened, strength = prior.penalty(data.n_outputs).mean, whiten(factor, phi[0]), prior.beta * weight[0]
    remainder = remainder.astype(dtype).reshape(mean.shape)
    errors = y - dot(phi, mean) - dot(phi, remainder)
    gain = back_substitute(factor, whitened) * (strength / (1 + strength * squared_norms(whitened)))
    factor, step = add_row(factor, whitened, strength), gain[:, None] * errors + remainder
    status = Status.clean(dtype).flag_row(first_flagged(unusable(errors, weight)), Fault.DATA_ROW)
    status = status.flag(~jnp.isfinite(factor).all(), Fault.OVERFLOW)
    moved = lax.optimization_barrier(mean + step)
    return moved, lax.stop_gradient(step - (moved - mean)), factor, status.then(factor_status(factor))


def _condition(belief: Packed, remainder: Array | None, data: Data, *, axes: Axes) -> tuple[tuple[Array, ...], Status]:
    prior = prior_for(belief, data)
    featurize, data = as_observed(belief.model, data, prior.mean.dtype)
    if remainder is not None and len(data.x) == 1 and not axes:
        mean, remainder, factor, status = _add_one_row(featurize, prior, remainder, data)
    else:
        solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
        mean, factor, status = solution.mean, solution.factor * jnp.sqrt(prior.beta), solution.status
        remainder = jnp.zeros_like(mean)
    status = prior.status.then(status)
    return (*status.poison((data.like_y(mean), data.like_y(remainder), factor)), status.ok), status


def evidence_kernel(belief: Model | Packed, data: Data, *, axes: Axes) -> tuple[Array, Status]:
    value, _, status = evidence_and_count(belief, data, axes)
    return status.poison(value), status


def evidence_and_count(belief: Model | Packed, data: Data, axes: Axes) -> tuple[Array, Array, Status]:
    """The log evidence and the total weight of the rows."""
    prior = prior_for(belief, data)
    prior_factor, status = prior.proper()
    featurize, data = as_observed(packed(belief).model, data, prior.mean.dtype)
    solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
    shrinkage = 2 * jnp.log(jnp.diagonal(solution.factor) * jnp.sqrt(prior.beta) / jnp.diagonal(prior_factor)).sum()
    count, log_scales = tally(data, prior.mean.dtype, axes)
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - shrinkage
    value = (data.n_outputs * per_output - prior.beta * (solution.residual + solution.penalty).sum()) / 2
    return value, count, status.then(solution.status)


def evidence_of_few_rows(model: Model, data: Data) -> Array:
    """The log evidence from the rows' own n × n covariance. With fewer rows than features that is the cheaper one."""
    prior = prior_for(model, data)
    featurize, data = as_observed(model, data, prior.mean.dtype)
    phi, y, weight = load_chunk(featurize, data, None, prior.mean.dtype)
    scale = jnp.sqrt(prior.beta) * jnp.sqrt(weight)[:, None]
    rows = scale * (phi / jnp.sqrt(prior.diagonal) if prior.root is None else whiten(prior.root, phi))
    factor = factor_of(rows.T, jnp.eye(len(rows), dtype=rows.dtype))
    misfit = squared_norms(whiten(factor, (scale * (y - dot(phi, prior.mean)[:, None])).T)).sum()
    count, log_scales = tally(data, prior.mean.dtype, ())
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - log_det(factor)
    return (data.n_outputs * per_output - misfit) / 2
