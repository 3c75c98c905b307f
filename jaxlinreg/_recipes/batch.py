"""Greedy picks among a shortlist, from its exact posterior covariance. No number of picks can use that up.

Observing row j lowers the covariance Σ by uuᵀ, where u = Σⱼ / √(Σⱼⱼ + noise). Those of a block of picks are kept
apart, and then applied by one matrix product. To learn, a row scores Σₜ weightₜ Σᵢₜ² / (Σᵢᵢ + noise), which is the
fall in the weighted variance of all the rows (Cohn, Ghahramani and Jordan, 1996).
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._greedy.plan import PLANS
from .._greedy.ranking import Leader, ranked
from .._linalg.algebra import cross, dot, epsilon
from .._linalg.root import put
from .._runtime.devices import MODERATE_WORK, run
from .._runtime.pytree import pytree, replace
from .._runtime.target import for_target
from .acquisition import Acquisition, Moments, is_likely

BLOCK = 64


class RowLimits(NamedTuple):
    """What the caller said about each row. A pick lowers the `room` of its group, and closes every copy of its `run`.

    With `repeats` it closes none.
    """

    cost: Array
    group: Array
    room: Array
    budget: Array
    run: Array
    repeats: Array


@pytree
class Batch:
    """A shortlist, as the picks so far have left it.

    `covariances` and `noise` are those of the gain's outputs. With `weights` for each of those, the picks are to learn.
    Picks leave `log_chance` as it was at the start.
    """

    acquisition: Acquisition
    moments: Moments
    covariances: tuple[Array, ...]
    noise: Array
    weights: tuple[Array, ...] | None
    row_limits: RowLimits
    is_free: Array
    log_chance: Array


class _ExactBlock(NamedTuple):
    """The state of the loop. Each output has its `drops`, the rows u, and to learn its scores' numerators."""

    batch: Batch
    drops: tuple[Array, ...]
    numerators: tuple[Array, ...]
    positions: Array
    log_scores: Array
    n_picked: Array
    going: Array


def _log_scores(block: _ExactBlock, is_open: Array) -> tuple[Array, Array]:
    """Each row's gain, and its rank before its cost."""
    batch = block.batch
    acquisition = batch.acquisition.among(batch.moments, batch.log_chance, is_open)
    if batch.weights is None:
        log_gain = acquisition.gain.log_gain(batch.moments)
    else:
        totals = batch.moments.variance[:, acquisition.gain.outputs] + batch.noise
        falls = (jnp.stack(block.numerators, axis=1) / totals).sum(1)
        log_gain = jnp.log(jnp.maximum(falls, jnp.finfo(falls.dtype).tiny))
    return log_gain + batch.log_chance, acquisition.ranks(log_gain, batch.log_chance)


def _observed(block: _ExactBlock, position: Array, is_picked: Array) -> _ExactBlock:
    batch = block.batch
    variance = batch.moments.variance
    drops, numerators = [], []
    for number, output in enumerate(batch.acquisition.gain.outputs):
        covariance, earlier = batch.covariances[number], block.drops[number]
        drop = covariance[position] - dot(earlier[:, position], earlier)
        drop *= is_picked * jax.lax.rsqrt(variance[position, output] + batch.noise[number])
        # Rounding must not take more from a row than it has.
        most = jnp.sqrt(variance[:, output])
        drop = drop.clip(-most, most)
        variance = variance.at[:, output].set(
            jnp.maximum(most * most - drop * drop, epsilon(most) * batch.noise[number])
        )
        drops.append(put(earlier, drop, block.n_picked))
        if batch.weights is not None:
            weighted = batch.weights[number] * drop
            pull = dot(covariance, weighted) - dot(dot(earlier, weighted), earlier)
            numerators.append(block.numerators[number] + drop * (drop * dot(drop, weighted) - 2 * pull))
    batch = replace(batch, moments=batch.moments._replace(variance=variance))
    return block._replace(batch=batch, drops=tuple(drops), numerators=tuple(numerators))


def _taken(batch: Batch, position: Array, is_picked: Array) -> Batch:
    limits, gain = batch.row_limits, batch.acquisition.gain
    moved = gain.after_pick(jax.tree.map(lambda leaf: leaf[position], batch.moments))
    counts = is_picked & is_likely(batch.log_chance[position])
    gain = jax.tree.map(lambda new, old: jnp.where(counts, new, old), moved, gain)
    limits = limits._replace(
        room=limits.room - (is_picked & (limits.group == limits.group[position])),
        budget=limits.budget - is_picked * limits.cost[position],
    )
    is_free = batch.is_free & ~(is_picked & ~limits.repeats & (limits.run == limits.run[position]))
    return replace(batch, acquisition=replace(batch.acquisition, gain=gain), row_limits=limits, is_free=is_free)


def _pick_a_block(batch: Batch, wanted: Array) -> tuple[Batch, Array, Array, Array]:
    """The batch after up to a block of picks, their positions and log scores, and their number."""
    n, dtype = len(batch.is_free), batch.noise.dtype
    pairs = zip(batch.covariances, batch.weights or (), strict=False)
    first = tuple((covariance * covariance * weights).sum(1) for covariance, weights in pairs)

    def pick(_: Array, block: _ExactBlock) -> _ExactBlock:
        limits = block.batch.row_limits
        is_open = block.batch.is_free & (limits.room > 0) & (limits.cost <= limits.budget)
        log_scores, ranks = _log_scores(block, is_open)
        leader = Leader.of(ranked(ranks - jnp.log(limits.cost), is_open), jnp.arange(n, dtype=jnp.int32))
        position = leader.index.clip(0, n - 1)
        is_picked = block.going & leader.exists & (block.n_picked < wanted)
        # Numerators that have fallen far by subtraction are computed afresh by the next block.
        for now, before in zip(block.numerators, first, strict=True):
            is_picked &= now.max() >= epsilon(now) ** 0.5 * before.max()
        block = _observed(block._replace(batch=_taken(block.batch, position, is_picked)), position, is_picked)
        return block._replace(
            positions=put(block.positions, position, block.n_picked),
            log_scores=put(block.log_scores, log_scores[position], block.n_picked),
            n_picked=block.n_picked + is_picked,
            going=is_picked & (block.n_picked + 1 < wanted),
        )

    drops = (jnp.zeros((BLOCK, n), dtype),) * len(batch.covariances)
    block = _ExactBlock(
        batch, drops, first, jnp.zeros(BLOCK, jnp.int32), jnp.zeros(BLOCK, dtype), jnp.int32(0), jnp.bool(True)
    )
    block = for_target(lambda target: replace(PLANS[target], block=BLOCK).steps(pick, block, lambda own: own.going))
    lowered = tuple(old - cross(own, own) for old, own in zip(batch.covariances, block.drops, strict=True))
    return replace(block.batch, covariances=lowered), block.positions, block.log_scores, block.n_picked


def greedy_picks(batch: Batch, count: int) -> Iterator[tuple[int, float]]:
    """Each pick's position and score, until there are that many or no row is open."""
    while count > 0:
        batch, *found = run(_pick_a_block, (batch, np.int32(count)), (), work=MODERATE_WORK)
        positions, log_scores, made = jax.device_get(found)
        yield from zip(positions[:made].tolist(), np.exp(log_scores[:made].astype(float)).tolist(), strict=True)
        count = count - made if made else 0
