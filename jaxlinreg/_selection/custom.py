"""Greedy selection with a user's criterion, which has to score the whole pool for every pick."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base.chunks import first_bad_row
from .._base.devices import fetch
from .._base.linalg import squared_norms
from .._base.pytree import replace
from .._base.status import NO_ROW, Fault, Status
from .._regression.beliefs import Posterior
from .pool import Picks, Pool
from .ranking import Leader


def usable_inputs(pool: Pool) -> tuple[Array, Status]:
    """The pool, with an eligible row in place of each bad one that is masked out, lest it fail the criterion."""
    sizes = pool.map(squared_norms)
    x = pool.x.astype(pool.dtype)
    return jnp.where(jnp.isfinite(sizes)[:, None], x, x[jnp.isfinite(sizes).argmax()]), pool.check(sizes)


def custom_scores(
    criterion: Callable[..., Any], posterior: Posterior, x: Array, pool: Pool, free: Array
) -> tuple[Array, Status]:
    scores = jnp.asarray(criterion(posterior, x))
    if scores.shape != (len(x),):
        raise ValueError(f"Expected the criterion to return one score per row, shape ({len(x)},); got {scores.shape}.")
    bad_row = first_bad_row(free & jnp.isnan(scores), pool.axes)
    return scores.astype(pool.dtype), Status.clean(pool.dtype).flag_row(bad_row, Fault.CRITERION_ROW)


def select_by_custom(
    pool: Pool,
    picks: Picks,
    status: Status,
    repeats: bool,
    criterion: Callable[..., Any],
    posterior: Posterior,
    x: Array,
) -> tuple[Picks, Status]:
    """Each pick is observed with its predicted label, so the posterior's mean stays and its covariance shrinks."""

    def pick(carry: Any) -> Any:
        free, picks, status = carry
        scores, sound = custom_scores(criterion, replace(posterior, factor=picks.factor), x, pool, free)
        # A free row may score −inf, so rule the others out by their index too.
        leader = Leader.of(jnp.where(free, scores, -jnp.inf), jnp.where(free, pool.ids, NO_ROW), pool.axes)
        picks = picks.observe(pool.features(fetch(x, leader.index, pool.axes)[None])[0])[0]
        free = free if repeats else free & (pool.ids != leader.index)
        return free, picks.record(leader.index, leader.score), status.then(sound)

    return lax.while_loop(lambda carry: carry[1].unfinished & carry[2].ok, pick, (pool.eligible, picks, status))[1:]
