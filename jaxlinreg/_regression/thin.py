"""Conditioning in the space of the rows, which costs O(t²·m) for t labels where the factor would cost O(m³)."""

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import cross, dot, squared_norms
from .._linalg.root import WIDE, row_space
from .._linalg.solve import load_chunk, unusable
from .._runtime.chunks import first_flagged
from .._runtime.devices import is_sharded, run
from .._runtime.inputs import Data, is_traced, round_count
from .._runtime.status import Fault, Status
from ..basis._core import count_features
from .beliefs import Belief, Observed, Packed, Posterior, dtype_of, observed_by, packed, prior_for, thin_posterior
from .labelled import as_observed


def conditioned_thinly(belief: Belief, data: Data, n: int) -> tuple[Posterior, Status] | None:
    """The posterior after n rows, of which `data` may hold more as padding; or None if the factor is the cheaper."""
    state, observed = packed(belief), observed_by(belief)
    # A weight's square root has no derivative at zero.
    if not state.diagonal or is_traced(data.weight) or is_sharded(data):
        return None
    used, m = (
        0 if observed is None else observed.used,
        count_features(state.basis, data.x, dtype_of(state, data.x, data.y)),
    )
    if m < WIDE or used + n > m // 2:
        return None
    (mean, alpha, rows, ok), status = run(
        _condition, (state, used), (data,), capacity=round_count(used + n), work=4 * m * (used + n) ** 2
    )
    return thin_posterior(state.model, mean, Observed(alpha, rows, used + n), ok), status


def _condition(state: Packed, used: Array, data: Data, *, capacity: int) -> tuple[tuple[Array, ...], Status]:
    prior = prior_for(state, data)
    dtype, mean = prior.mean.dtype, prior.penalty(data.n_outputs).mean
    phi, y, weight = load_chunk(*as_observed(state.model, data, dtype), None, dtype)
    errors, strength = y - dot(phi, mean), jnp.sqrt(prior.beta) * jnp.sqrt(weight)[:, None]
    slots, old = used + jnp.arange(len(phi)), phi[:0] if prior.rows is None else prior.rows
    rows = jnp.pad(old, ((0, capacity - len(old)), (0, 0))).at[slots].set(phi * strength, mode="drop")
    surprise = jnp.zeros((capacity, data.n_outputs), dtype).at[slots].set(errors * strength, mode="drop")
    scale = lax.rsqrt(prior.diagonal)
    drops, inverse = row_space(rows * scale)
    mean += cross(drops, cross(inverse, surprise)) * scale[:, None]
    status = prior.unless_flat(prior.diagonal).flag_row(first_flagged(unusable(errors, weight)), Fault.DATA_ROW)
    status = status.flag(~(jnp.isfinite(mean).all() & jnp.isfinite(squared_norms(rows)).all()), Fault.OVERFLOW)
    # Rows that nearly repeat others leave small pivots, and the digits lost are the ratio's.
    lost = jnp.sqrt(1 + squared_norms(rows * scale)) * jnp.diagonal(inverse)
    status = status.with_condition(lax.stop_gradient(lost).max())
    return (*status.poison((data.like_y(mean), prior.diagonal, rows)), status.ok), status
