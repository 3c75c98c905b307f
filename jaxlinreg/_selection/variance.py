"""Greedy selection by variance, with nested shortlists.

Observing a row never raises the variance anywhere, so an old score is an upper bound. While the best row of a
shortlist beats the best bound outside it, that row is the best of the whole pool. When it no longer does, the level
above is brought up to date with one matrix product for all the picks since, and a new shortlist is drawn.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._base.chunks import map_rows
from .._base.devices import Axes, first_row, gathered, largest
from .._base.linalg import dot, invert, squared_norms
from .._base.pytree import pytree
from .._base.status import NO_ROW, Status
from .pool import Picks, Pool, allowed_fall
from .ranking import Leader, shortlist

BLOCKS = (64, 32, 16)  # picks applied by one matrix product
INNERMOST = 512  # rows rescored after every pick
MAX_HELD = 2**25  # entries in the longest shortlist's features


@pytree
class Progress:
    """The picks, and for each a direction u: it lowered every row's variance by (φ·u)²."""

    picks: Picks
    directions: Array


def variances(pool: Pool, root: Array) -> Array:
    """‖φ root‖² for each row, where root is the factor's inverse."""
    # The root is triangular. A CPU gains by skipping its zeros, in blocks wide enough for a fast product.
    count = max(1, min(pool.m // 64, 4)) if jax.default_backend() == "cpu" and len(pool.x) > 4 * INNERMOST else 1
    edges = [pool.m * block // count for block in range(count + 1)]
    blocks = [root[:stop, start:stop] for start, stop in itertools.pairwise(edges)]
    return pool.map(lambda phi: reduce(jnp.add, (squared_norms(dot(phi[:, : len(part)], part)) for part in blocks)))


def _shortlist_sizes(n: int, m: int, sharded: bool) -> tuple[int, ...]:
    if n <= 4 * INNERMOST and not sharded:
        return (n,)
    sizes, size = [], min(n // 8, MAX_HELD // m)
    while size >= 4 * INNERMOST:
        sizes.append(size - size % 4096 if size > 4096 else size)
        size //= 12
    return (*sizes, min(n, INNERMOST))


def _lowered(phi: Array, scores: Array, progress: Progress, since: Array, until: Array) -> Array:
    """Apply the picks from `since` to `until`, the last so far. Directions past the last pick are zero."""

    def fits(width: int, state: tuple[Array, Array]) -> Array:
        return until - state[0] > width - BLOCKS[-1]

    def apply(width: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        directions = lax.dynamic_slice_in_dim(progress.directions, state[0], width)
        return state[0] + width, state[1] + squared_norms(dot(phi, directions.T))

    # Wide products are more efficient, and narrow ones waste less on the remainder.
    state = since, jnp.zeros_like(scores)
    for width in BLOCKS:
        state = lax.while_loop(partial(fits, width), partial(apply, width), state)
    return jnp.where(scores > -jnp.inf, scores - state[1], scores)


def _pick_one_by_one(
    phi: Array, scores: Array, ids: Array, rival: Leader, progress: Progress, axes: Axes, repeats: bool
) -> tuple[Array, Progress]:
    """Every device makes the same picks from all the devices' innermost shortlists."""
    size, began = len(scores), progress.picks.count
    phi, scores, ids = gathered((phi, scores, ids), axes)

    def leads(carry: Any) -> Array:
        _, leader, progress = carry
        return progress.picks.unfinished & ((progress.picks.count == began) | leader.beats(rival))

    def pick(carry: Any) -> Any:
        scores, leader, progress = carry
        chosen = ids == leader.index
        picks, variance, direction = progress.picks.observe(phi[chosen.argmax()])
        directions = lax.dynamic_update_index_in_dim(progress.directions, direction, picks.count, 0)
        free = scores > -jnp.inf if repeats else (scores > -jnp.inf) & ~chosen
        scores = jnp.where(free, scores - jnp.square((phi * direction).sum(1)), -jnp.inf)
        return scores, Leader.of(scores, ids), Progress(picks.record(leader.index, variance), directions)

    scores, _, progress = lax.while_loop(leads, pick, (scores, Leader.of(scores, ids), progress))
    return lax.dynamic_slice_in_dim(scores, first_row(size, axes), size), progress


def _pick_from_shortlist(
    take: Callable[[Array], Array],
    scores: Array,
    ids: Array,
    rival: Leader,
    progress: Progress,
    sizes: tuple[int, ...],
    axes: Axes,
    repeats: bool,
) -> tuple[Array, Progress]:
    """Pick the leader of these up-to-date scores, then go on while their shortlist beats all that is outside it.

    Returns the scores as they came, with −inf for the rows that were used up.
    """
    kept = shortlist(scores, sizes[0])
    rival = rival.joined(Leader.of(scores.at[kept].set(-jnp.inf), ids, axes))
    phi, ids = take(kept), ids[kept]

    def one_round(carry: Any) -> Any:
        inner, before, _ = carry
        inner, after = _pick_from_shortlist(lambda at: phi[at], inner, ids, rival, before, sizes[1:], axes, repeats)
        since = before.picks.count
        until = jnp.where(after.picks.unfinished, after.picks.count, since)
        inner = map_rows(lambda rows, old: _lowered(rows, old, after, since, until), phi, inner, width=phi.shape[1])
        return inner, after, after.picks.unfinished & Leader.of(inner, ids, axes).beats(rival)

    if len(sizes) == 1:
        inner, progress = _pick_one_by_one(phi, scores[kept], ids, rival, progress, axes, repeats)
    else:
        inner, progress, _ = lax.while_loop(lambda carry: carry[2], one_round, (scores[kept], progress, True))
    return scores.at[kept].set(jnp.where(inner > -jnp.inf, scores[kept], inner)), progress


def select_by_variance(
    pool: Pool, picks: Picks, status: Status, repeats: bool, rival: Leader | None = None
) -> tuple[Picks, Status]:
    """Add greedy picks until there are k. With a `rival` outside the pool, stop early once it might be the best."""
    sizes, fall, began = _shortlist_sizes(len(pool.x), pool.m, bool(pool.axes)), allowed_fall(pool.dtype), picks.count
    outside = Leader(jnp.array(-jnp.inf, pool.dtype), jnp.int32(-1)) if rival is None else rival

    def one_round(carry: Any) -> Any:
        scores, peak, since, progress, status, _ = carry
        count = progress.picks.count
        # The factor gives scores for the price of nearly m picks' drops, and loses no digits.
        stale = (count == began) | (count - since + BLOCKS[-1] > 7 * pool.m // 8)
        stale |= progress.picks.scores[count - 1] < 4 * peak / fall

        def lowered() -> Array:
            return pool.map(lambda phi, old: _lowered(phi, old, progress, since, count), scores)

        def rescored() -> tuple[Array, Array, Status]:
            fresh = variances(pool, invert(progress.picks.factor))
            usable = jnp.where(scores > -jnp.inf, fresh, -jnp.inf)
            return usable, largest(usable.max(), pool.axes), status.then(pool.check(fresh))

        if len(sizes) == 1:  # a small pool: spare the compiler the second way
            scores, peak, status = rescored()
        else:
            scores = lax.cond(stale, lambda: scores, lowered)
            stale |= largest(scores.max(), pool.axes) < 2 * peak / fall
            scores, peak, status = lax.cond(stale, rescored, lambda: (scores, peak, status))
        going = status.ok & ((count == began) | Leader.of(scores, pool.ids, pool.axes).beats(outside))
        floor = outside.joined(Leader(peak / fall, jnp.int32(NO_ROW)))
        scores, after = lax.cond(
            going,
            lambda: _pick_from_shortlist(pool.take, scores, pool.ids, floor, progress, sizes, pool.axes, repeats),
            lambda: (scores, progress),
        )
        return scores, peak, count, after, status, going & after.picks.unfinished

    progress = Progress(picks, jnp.zeros((len(picks.indices) + BLOCKS[0], pool.m), pool.dtype))
    scores = jnp.where(pool.eligible, 0, -jnp.inf).astype(pool.dtype)
    start = scores, jnp.zeros((), pool.dtype), began, progress, status, status.ok & picks.unfinished
    _, _, _, progress, status, _ = lax.while_loop(lambda carry: carry[-1], one_round, start)
    return progress.picks, status
