"""What `score` and `select` do with any pool, before and after the criterion's method."""

import jax.numpy as jnp
from jax import Array

from .._regression.beliefs import Weights
from .._runtime.chunks import first_bad_row
from .._runtime.devices import Axes, largest, total
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import for_target
from .job import Job, Picks
from .plan import PLANS
from .pool import Facts, HeldPool, Pool

# Selection keeps a few m-vectors per pick.
MAX_PICK_ENTRIES = 2**30


@pytree
class Selection:
    """The rows to label next.

    Attributes:
        indices: rows of the pool in the order picked, (k,).
        scores: each pick's score when it was picked, (k,).
        ok: False after a fault under jit or vmap. The indices are then −1 and the scores NaN.
        count: the number of picks, which only a budget makes less than k. Outside jit the arrays have that length.
            Inside, the indices end in −1 and the scores in 0.
    """

    indices: Array
    scores: Array
    ok: Array
    count: Array = None  # type: ignore[assignment]


def _sound_facts(weights: Weights, facts: Facts, *, axes: Axes, needed: int) -> tuple[Weights, Facts]:
    """The facts in the working precision, with any fault in them added to the weights' status."""
    status, dtype = weights.status, weights.mean.dtype
    for name, fault in (("cost", Fault.COST_ROW), ("noise_scale", Fault.NOISE_ROW)):
        if (values := getattr(facts, name)) is not None:
            values = values.astype(dtype)
            sound = jnp.isfinite(values) & (values > 0)
            status = status.flag_row(first_bad_row(facts.eligible & ~sound, axes), fault)
            facts = replace(facts, **{name: jnp.where(sound, values, 1)})
    eligible = total(facts.eligible.sum(dtype=jnp.int32), axes)
    return replace(weights, status=status.flag(eligible < needed, Fault.TOO_FEW_ROWS, eligible)), facts


def scores_of(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Array, Status]:
    weights, facts = pool.call(_sound_facts, weights, facts, needed=0)
    return pool.call(_finished_scores, *job.criterion._method.scores(job, weights, pool, facts))


def _finished_scores(scores: Array, status: Status, *, axes: Axes) -> tuple[Array, Status]:
    status = status.flag_row(first_bad_row(jnp.isnan(scores), axes), Fault.CRITERION_ROW)
    return status.poison(scores), status


def selection_of(job: Job, weights: Weights, pool: Pool, facts: Facts) -> tuple[Selection, Status]:
    if job.k * pool.space.m > MAX_PICK_ENTRIES:
        raise ValueError(
            f"k × features is {job.k:,} × {pool.space.m:,}; the limit is {MAX_PICK_ENTRIES:,}. "
            "Select in several batches."
        )
    needed = 0 if job.budget is not None else min(job.k, 1) if job.repeats else job.k
    weights, facts = pool.call(_sound_facts, weights, facts, needed=needed)
    if job.k == 0:
        picks, status = Picks.none(job, pool.space.dtype), weights.status
    else:
        picks, status = for_target(
            lambda target: job.criterion._method.select(job, weights, pool, facts, PLANS[target])
        )
    position = jnp.clip(picks.indices[:1] - facts.ids[0], 0, len(pool) - 1)
    mine = facts.ids[position][0] == picks.indices[0]
    return pool.call(_finished, job, picks, status, pool.take(position), mine)


def _finished(
    job: Job, picks: Picks, status: Status, first: HeldPool, mine: Array, *, axes: Axes
) -> tuple[Selection, Status]:
    indices, scores, limits = picks.indices[: job.k], picks.scores[: job.k], jnp.finfo(picks.scores.dtype)
    if job.k:
        status = status.flag(jnp.isnan(scores).any(), Fault.CRITERION_ROW, indices[jnp.isnan(scores).argmax()])
        size = largest(jnp.where(mine, jnp.abs(first.space.features(first.x)).max(), 0), axes)
        vanished = jnp.abs(scores).max() < limits.tiny / limits.eps
        status = status.flag(vanished & (size > 0) & (size < limits.eps**0.5), Fault.UNDERFLOW)
    count = jnp.where(status.ok, picks.count, 0)
    return Selection(jnp.where(status.ok, indices, -1), status.poison(scores), status.ok, count), status
