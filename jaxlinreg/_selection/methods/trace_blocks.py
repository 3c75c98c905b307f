"""A block of picks for a trace criterion: proposed from a shortlist, and tested against the pool.

In whitened coordinates, observing a row lowers another row z's variance v by (z·drop)², and its gain g by
(z·drop)(z·pull). So one product with a block's drops and pulls gives every row's score at every step of the block.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._linalg.algebra import dot, squared_norms
from ..._linalg.root import Root, RootUpdate, write_rows, zero_after
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ...basis._factored import Factored, folded
from ..picks import Picks, RowAttributes, at
from ..plan import BlockPlan
from ..pools.feature_spaces import allowed_fall
from ..pools.pool import Chunk, HeldPool
from ..ranking import Leader, ranked


@pytree
class TraceTerms:
    """v and g, with an axis over rows and then one over outputs."""

    variance: Array
    gain: Array

    def scores(self, noise: Array) -> Array:
        return (jnp.maximum(self.gain, 0) / (noise + jnp.maximum(self.variance, 0))).sum(1)

    def ranks(self, noise: Array, cost: Array | None, is_open: Array) -> Array:
        return ranked(self.scores(noise) if cost is None else self.scores(noise) / cost, is_open)

    def lowered(self, downdates: "TraceTerms") -> "TraceTerms":
        return TraceTerms(self.variance - downdates.variance, self.gain - downdates.gain)


@pytree
class Step:
    """What a block of proposals does to one output.

    `directions` are its drops on features. `columns` are its drops and then its pulls, on the features of a pass.
    """

    update: RootUpdate
    directions: Array
    columns: Array
    observed: Array
    start: int = static()
    stop: int = static()


@pytree
class TraceOutput:
    """One output's belief, on its columns of the features. `observed` holds the picks over their noise's deviation.

    Its gains are multiplied by `worth`. Between epochs it has no `weighting`.
    """

    root: Root
    weighting: Any
    observed: Array
    noise: Array
    worth: Array
    start: int = static()
    stop: int = static()

    @staticmethod
    def noises(outputs: Sequence["TraceOutput"], rows: RowAttributes) -> Array:
        return jnp.stack([rows.noise(output.noise) for output in outputs], axis=1)

    def whiten(self, phi: Array) -> Array:
        return self.root.whiten(phi[:, self.start : self.stop])

    def folded(self, basis: Factored | None, columns: Array, m: int) -> Array:
        """Only the last output's features end as the pool's do, with those that the basis mixes."""
        return columns if basis is None or self.stop < m else folded(basis, columns)

    def after(self, step: Step, accepted: Array, count: Array) -> "TraceOutput":
        update = step.update.first(accepted)
        return replace(
            self,
            root=self.root.after(update, zero_after(step.directions, accepted), count),
            weighting=self.weighting.after(update),
            observed=write_rows(self.observed, zero_after(step.observed, accepted), count),
        )


def terms_of(outputs: Sequence[TraceOutput], whitened: Sequence[Array]) -> TraceTerms:
    pairs = list(zip(outputs, whitened, strict=True))
    variances = [squared_norms(z) for _, z in pairs]
    gains = [output.worth * output.weighting.sizes(output.root, z) for output, z in pairs]
    return TraceTerms(jnp.stack(variances, axis=1), jnp.stack(gains, axis=1))


@pytree
class Trial:
    """A block of proposals. `leaders` are −inf for the unused, and `left` is the budget before each.

    `picks` are those that there would be if all were kept, of which the first `began` are certain.
    """

    leaders: Leader
    rows: RowAttributes
    scores: Array
    left: Array
    picks: Picks
    began: Array
    noises: Array
    steps: tuple[Step, ...]
    counted: bool = static()

    def downdates(self, phi: Array) -> TraceTerms:
        """With a last axis over the proposals."""
        products = jnp.stack([dot(phi[:, step.start : step.stop], step.columns.T) for step in self.steps], axis=1)
        along, across = jnp.split(products, 2, axis=2)
        return TraceTerms(jnp.square(along), along * across)


@pytree
class _ProposalBlock:
    """The state of the loop over proposals. `chosen` are positions in the shortlist."""

    terms: TraceTerms
    free: Array
    picks: Picks
    ranks: Array
    left: Array
    chosen: Array
    updates: tuple[RootUpdate, ...]
    pulls: tuple[Array, ...]
    going: Array


def _blurred(first: TraceTerms, now: TraceTerms, noise: Array, cost: Array | None, ranks: Array, best: Array) -> Array:
    """Whether rounding in a row's terms, which have fallen from `first`, could decide if it beats the best."""
    best_score = jnp.broadcast_to(best if cost is None else best * cost, ranks.shape)
    doubt = ((first.gain + best_score[:, None] * first.variance) / (noise + jnp.maximum(now.variance, 0))).sum(1)
    could_win = now.scores(noise) + 16 * jnp.finfo(doubt.dtype).eps * doubt > best_score
    return (ranks > -jnp.inf) & (doubt > allowed_fall(doubt.dtype) * best_score) & could_win


def _pull(output: TraceOutput, earlier: RootUpdate, drop: Array) -> Array:
    weighted = output.worth * output.weighting.times(output.root, drop)
    return 2 * (weighted - dot(dot(earlier.downdates, weighted), earlier.downdates)) - dot(drop, weighted) * drop


def propose(
    picks: Picks,
    outputs: tuple[TraceOutput, ...],
    peaks: Array,
    basis: Factored | None,
    pool: HeldPool,
    rows: RowAttributes,
    free: Array,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> Trial:
    """Pick greedily inside a shortlist, whose terms are computed afresh, until rounding would blur them."""
    phi = pool.whole()
    rows, free = all_gather((rows, free), axes)
    whitened = [output.whiten(phi) for output in outputs]
    noise = TraceOutput.noises(outputs, rows)
    first = terms_of(outputs, whitened)

    def one_more(_: Array, block: _ProposalBlock) -> _ProposalBlock:
        slot = block.picks.count - picks.count  # the loop's own counter would split a GPU's graph
        ranks = block.terms.ranks(noise, rows.price, block.picks.affordable(rows, block.free))
        leader = Leader.of(ranks, rows.ids)
        position = rows.position_of(leader.index)
        own = at(block.terms, position[None])
        is_sharp = ~_blurred(first, block.terms, noise, rows.price, ranks, leader.score).any()
        is_sharp &= own.gain.sum() * allowed_fall(phi.dtype) >= (peaks * own.variance).sum()
        is_picked = block.going & leader.exists & (block.picks.wanted > 0) & (is_sharp | (slot == 0))
        updates = []
        pulls = []
        alongs = []
        acrosses = []
        for number, (output, z) in enumerate(zip(outputs, whitened, strict=True)):
            update, drop, _ = block.updates[number].observing(z[position], noise[position, number], slot, is_picked)
            pull = _pull(output, block.updates[number], drop)
            along, across = plan.two_products(z, drop, pull)
            updates.append(update)
            pulls.append(write_rows(block.pulls[number], pull, slot))
            alongs.append(along)
            acrosses.append(across)
        along, across = jnp.stack(alongs, axis=1), jnp.stack(acrosses, axis=1)
        score = own.scores(noise[position])
        tentative, free = block.picks.taking(at(rows, position[None]), score, is_picked, rows, block.free)
        return _ProposalBlock(
            block.terms.lowered(TraceTerms(jnp.square(along), along * across)),
            free,
            tentative,
            write_rows(block.ranks, jnp.where(is_picked, leader.score, -jnp.inf), slot),
            write_rows(block.left, block.picks.left, slot),
            write_rows(block.chosen, position, slot),
            tuple(updates),
            tuple(pulls),
            is_picked,
        )

    updates = tuple(RootUpdate.empty(plan.block, z) for z in whitened)
    zeros = jnp.zeros(plan.block, phi.dtype)
    unused = (
        zeros - jnp.inf,
        zeros,
        jnp.zeros(plan.block, jnp.int32),
        updates,
        tuple(each.downdates for each in updates),
    )
    block = plan.steps(one_more, _ProposalBlock(first, free, picks, *unused, jnp.bool(True)), lambda block: block.going)

    steps = []
    for number, output in enumerate(outputs):
        columns = output.root.unwhiten(jnp.concatenate([block.updates[number].downdates, block.pulls[number]]))
        observed = phi[block.chosen, output.start : output.stop] * lax.rsqrt(noise[block.chosen, number])[:, None]
        for_passes = output.folded(basis, columns.T, phi.shape[1]).T
        steps.append(
            Step(block.updates[number], columns[: plan.block], for_passes, observed, output.start, output.stop)
        )
    chosen = at(rows, block.chosen)
    scores = lax.dynamic_slice_in_dim(block.picks.scores, picks.count, plan.block)
    noises = jnp.stack([output.noise for output in outputs])
    leaders = Leader(block.ranks, chosen.ids)
    return Trial(leaders, chosen, scores, block.left, block.picks, picks.count, noises, tuple(steps), plan.counted)


@pytree
class Misses:
    """For each row, the first proposal that it beats or might beat, and the first where rounding leaves that open.

    Both are the block's length where there is none.
    """

    first_miss: Array
    first_blur: Array


def tested(
    trial: Trial, chunk: Chunk, terms: TraceTerms, first: TraceTerms, rows: RowAttributes, outside: Array
) -> tuple[Misses, TraceTerms]:
    """Also returns the terms after all the proposals."""
    downdates = trial.downdates(chunk.phi)
    leaders = trial.leaders
    steps = jnp.arange(len(leaders.score), dtype=jnp.int32)
    final = terms.lowered(TraceTerms(downdates.variance.sum(2), downdates.gain.sum(2)))
    noise = trial.noises * rows.noise(jnp.ones((), trial.noises.dtype))[:, None]

    def first_step(flags: Array) -> Array:
        return jnp.where(leaders.exists & flags, steps, len(steps)).min(1).astype(jnp.uint8)

    def step_by_step() -> Misses:
        earlier = (steps[:, None] < steps).astype(noise.dtype)
        then, old, own_noise, row, free, last_chance = at(
            (first, terms, noise, rows, outside, trial.picks.last_chance(rows)), (..., None)
        )
        now = old.lowered(TraceTerms(dot(downdates.variance, earlier), dot(downdates.gain, earlier)))
        is_open = replace(trial.picks, left=trial.left).affordable(row, free & (trial.began + steps <= last_chance))
        ranks = now.ranks(own_noise, row.price, is_open)
        is_blurred = _blurred(then, now, own_noise, row.price, ranks, leaders.score)
        return Misses(first_step(is_blurred | Leader(ranks, row.ids).beats(leaders)), first_step(is_blurred))

    if trial.counted:
        return step_by_step(), final
    # Most chunks have no row that comes near even the weakest proposal.
    slack = 32 * jnp.finfo(noise.dtype).eps
    best_gain = terms.gain - jnp.minimum(downdates.gain, 0).sum(2) + slack * first.gain
    is_open = replace(trial.picks, left=trial.left[0]).affordable(rows, outside)
    highest = TraceTerms(final.variance - slack * first.variance, best_gain).ranks(noise, rows.price, is_open)
    is_near = (highest >= jnp.where(leaders.exists, leaders.score, jnp.inf).min()).any()
    none = jnp.full(len(highest), len(steps), jnp.uint8)
    return lax.cond(is_near, step_by_step, lambda: Misses(none, none)), final


def lowered(shared: tuple[Trial, Array], chunk: Chunk, terms: TraceTerms) -> TraceTerms:
    """The terms after the proposals that were accepted."""
    trial, accepted = shared
    downdates = trial.downdates(chunk.phi)
    is_used = jnp.arange(len(trial.scores), dtype=jnp.int32) < accepted
    return terms.lowered(TraceTerms((downdates.variance * is_used).sum(2), (downdates.gain * is_used).sum(2)))
