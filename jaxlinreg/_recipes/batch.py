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
from .._runtime.devices import MODERATE_WORK, Axes, run
from .._runtime.pytree import pytree, replace
from .._runtime.target import for_target
from .acquisition import Acquisition, Moments, is_likely

BLOCK = 64


class Terms(NamedTuple):
    """What the caller said about each row. A pick lowers the `room` of its group, and with `repeats` it stays free."""

    cost: Array
    group: Array
    room: Array
    budget: Array
    repeats: Array


@pytree
class Batch:
    """A shortlist, as the picks so far have left it.

    `covariances` and `noise` are those of the gain's outputs. With `weights` for each of those, the picks are to learn.
    """

    acquisition: Acquisition
    moments: Moments
    covariances: tuple[Array, ...]
    noise: Array
    weights: tuple[Array, ...] | None
    terms: Terms
    is_free: Array
    log_chance: Array | None = None


class _Block(NamedTuple):
    """The state of the loop. Each output has its `drops`, the rows u, and to learn its scores' numerators."""

    batch: Batch
    drops: tuple[Array, ...]
    numerators: tuple[Array, ...]
    positions: Array
    log_scores: Array
    count: Array
    going: Array


def _log_scores(block: _Block, is_open: Array) -> tuple[Array, Array]:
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


def _observed(block: _Block, position: Array, is_picked: Array) -> _Block:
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
        drops.append(put(earlier, drop, block.count))
        if batch.weights is not None:
            weighted = batch.weights[number] * drop
            pull = dot(covariance, weighted) - dot(dot(earlier, weighted), earlier)
            numerators.append(block.numerators[number] + drop * (drop * dot(drop, weighted) - 2 * pull))
    batch = replace(batch, moments=batch.moments._replace(variance=variance))
    return block._replace(batch=batch, drops=tuple(drops), numerators=tuple(numerators))


def _taken(batch: Batch, position: Array, is_picked: Array) -> Batch:
    terms, gain = batch.terms, batch.acquisition.gain
    moved = gain.after_pick(jax.tree.map(lambda leaf: leaf[position], batch.moments))
    counts = is_picked & is_likely(batch.log_chance[position])
    gain = jax.tree.map(lambda new, old: jnp.where(counts, new, old), moved, gain)
    terms = terms._replace(
        room=terms.room - (is_picked & (terms.group == terms.group[position])),
        budget=terms.budget - is_picked * terms.cost[position],
    )
    is_free = batch.is_free & ~(is_picked & ~terms.repeats & (jnp.arange(len(terms.cost)) == position))
    return replace(batch, acquisition=replace(batch.acquisition, gain=gain), terms=terms, is_free=is_free)


def _pick_a_block(batch: Batch, wanted: Array, *, axes: Axes) -> tuple[Batch, Array, Array, Array]:
    """The batch after up to a block of picks, their positions and log scores, and their number."""
    n, dtype = len(batch.is_free), batch.noise.dtype
    batch = replace(batch, log_chance=jnp.where(jnp.isnan(batch.log_chance), _log_chance(batch), batch.log_chance))
    pairs = zip(batch.covariances, batch.weights or (), strict=False)
    first = tuple((covariance * covariance * weights).sum(1) for covariance, weights in pairs)

    def pick(_: Array, block: _Block) -> _Block:
        terms = block.batch.terms
        is_open = block.batch.is_free & (terms.room > 0) & (terms.cost <= terms.budget)
        log_scores, ranks = _log_scores(block, is_open)
        leader = Leader.of(ranked(ranks - jnp.log(terms.cost), is_open), jnp.arange(n, dtype=jnp.int32))
        position = leader.index.clip(0, n - 1)
        is_picked = block.going & leader.exists & (block.count < wanted)
        # Numerators that have fallen far by subtraction are computed afresh by the next block.
        for now, before in zip(block.numerators, first, strict=True):
            is_picked &= now.max() >= epsilon(now) ** 0.5 * before.max()
        block = _observed(block._replace(batch=_taken(block.batch, position, is_picked)), position, is_picked)
        return block._replace(
            positions=put(block.positions, position, block.count),
            log_scores=put(block.log_scores, log_scores[position], block.count),
            count=block.count + is_picked,
            going=is_picked & (block.count + 1 < wanted),
        )

    drops = (jnp.zeros((BLOCK, n), dtype),) * len(batch.covariances)
    block = _Block(
        batch, drops, first, jnp.zeros(BLOCK, jnp.int32), jnp.zeros(BLOCK, dtype), jnp.int32(0), jnp.bool(True)
    )
    block = for_target(lambda target: replace(PLANS[target], block=BLOCK).steps(pick, block, lambda own: own.going))
    lowered = tuple(old - cross(own, own) for old, own in zip(batch.covariances, block.drops, strict=True))
    return replace(block.batch, covariances=lowered), block.positions, block.log_scores, block.count


def _log_chance(batch: Batch) -> Array:
    return batch.acquisition.limits.log_chance(batch.moments)


def greedy_picks(batch: Batch, count: int) -> Iterator[tuple[int, float]]:
    """Each pick's position and score, until there are that many or no row is open."""
    # Picks leave the chances as they were at the start, which the first block computes.
    batch = replace(batch, log_chance=np.full(len(batch.is_free), np.nan, batch.noise.dtype))
    while count > 0:
        batch, *found = run(_pick_a_block, (batch, np.int32(count)), (), work=MODERATE_WORK)
        positions, log_scores, made = jax.device_get(found)
        yield from zip(positions[:made].tolist(), np.exp(log_scores[:made].astype(float)).tolist(), strict=True)
        count = count - made if made else 0
