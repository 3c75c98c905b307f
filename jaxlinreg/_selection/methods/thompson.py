"""Thompson sampling (Thompson, 1933): make k draws of the weights, and let each in turn take its best free row.

A row's *value* under a draw w is φ·w, for its m features φ, or −φ·w if the criterion minimises. A row is *free* if the
mask, the earlier picks and the quotas allow it. Picks do not change the draws, but an earlier pick can take the row
that a later draw wants, or fill the quota of that row's group. Holding every row's value under every draw would take
too much memory. So each round guesses and then checks:

1. A shortlist of promising rows *proposes* a row for every draw that is not yet settled, as if there were no other
   rows.
2. One pass tests the proposals against the rest of the pool. A *miss* is a draw for which some row beats the proposal.
3. The proposals before the first miss are *settled*. They are exactly the picks that the whole pool would give.

Each row has a *priority* for the next shortlist, which is how near it came to beating some proposal. So a few passes
usually settle every draw.

A *constant* feature, such as an intercept, is the same in every row, and `constants.values` has its value, with zero
for the other features. Its part of a row's value would round the differences between rows away, so it is left out until
the end. A `rank` here is just a value or a priority. `rows` holds rows' attributes, such as their indices and groups.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._linalg.algebra import dot
from ..._runtime.devices import Axes, all_gather, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ...criteria import Criterion
from ..beliefs.weights import ConstantFeatures, WeightsGivenPending, starting_weights, starting_weights_and_constants
from ..job import Lookahead, Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows, rows_at
from ..plan import SPARE_ROWS, BlockPlan
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, ProposingShortlist, as_ranks

# A shortlist has at least this many rows for each draw, if the pool has as many.
_ROWS_PER_DRAW = 8
# A row's first priority is its mean plus this many standard deviations.
_PRIORITY_DEVIATIONS = 3


@pytree
class _DrawLookahead(Lookahead):
    """The `Lookahead` of Thompson sampling. The first of its draws, (count, m), is the one for the next pick."""

    draws: Array

    def values(self, chunk: Chunk) -> Array:
        """Return each row's value under the next draw."""
        return dot(chunk.phi, self.draws[0])

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        values = problem.pool.map(_DrawLookahead.values, self)
        return values, problem.pool.call(flag_bad_rows, status, problem.rows, problem.eligible, values)

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        return self.values(chunk)

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple["_DrawLookahead", Array]:
        return _DrawLookahead(jnp.roll(self.draws, -1, 0)), self.values(chunk)[0]


class ThompsonMethod(Method):
    """Thompson sampling, which needs a belief over weights."""

    reason_to_refuse_costs = "each pick follows its own draw, so there is no score to divide by a cost"
    can_pad_picks = False  # The draws depend on how many of them there are.

    def needs_weights(self, criterion: Criterion, n_rows: int) -> bool:
        return True

    def lookahead(self, problem: PoolProblem) -> tuple[_DrawLookahead, Status]:
        weights = starting_weights(problem)
        draws = problem.pool.call(_draw_weights, problem.job, weights, count=max(problem.job.capacity, 1))
        return _DrawLookahead(draws), weights.status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        job, pool, rows = problem.job, problem.pool, problem.rows
        weights, constants = starting_weights_and_constants(problem)
        draws = pool.call(_draw_weights, job, weights, count=job.capacity)
        priorities = pool.map(_first_priorities, (job, weights, constants))
        status = pool.call(flag_bad_rows, weights.status, rows, problem.eligible, priorities)
        # With a share of 0, the plan gives its least size for a shortlist, which does not grow with the pool.
        least_size = pool.proposing_size(replace(plan, proposing_share=0))
        size = min(max(least_size, _ROWS_PER_DRAW * job.capacity), len(pool))

        def pick(state: LoopState[Array]) -> LoopState[Array]:
            shortlist = pool.call(_choose_shortlist, state, rows, size=size)
            arguments = pool.take(shortlist.positions), shortlist.rows, shortlist.free, draws, constants, state.picks
            proposed = pool.call_optimised(_propose_for_all_draws, *arguments, plan=plan)
            if size == len(pool):
                return replace(state, picks=pool.call(_settle_all, proposed))
            proposals = _DrawProposals(draws, constants, proposed, state.picks.count)
            row_size = max(job.capacity, pool.space.m)
            misses = pool.map(_find_misses, proposals, rows, shortlist.free_outside, row_size=row_size)
            picks, priorities = pool.call(_settle_before_first_miss, proposed, rows, misses)
            return replace(state, picks=picks, method_state=priorities)

        # The method's state is each row's priority.
        state = run_rounds(pool, rows, problem.first_loop_state(priorities, status), pick)
        return pool.call(_add_constant_parts, state.picks, draws, constants), state.status


def _sign(job: SelectionJob) -> int:
    """Return what a value is multiplied by, so that higher is better."""
    return -1 if job.criterion.minimize else 1


def _draw_weights(job: SelectionJob, weights: WeightsGivenPending, *, count: int) -> Array:
    """Return draws of the weights, (count, m), negated if the criterion minimises, so that higher is better."""
    normals = jax.random.normal(job.criterion.key, (len(weights.mean), count), weights.mean.dtype)
    return _sign(job) * (weights.mean + weights.root.unwhiten(normals.T))


def _first_priorities(shared: tuple[SelectionJob, WeightsGivenPending, ConstantFeatures], chunk: Chunk) -> Array:
    """Guess which rows some draw will want, by an upper confidence bound."""
    job, weights, constants = shared
    mean = dot(chunk.phi - constants.values, weights.mean)
    return _sign(job) * mean + _PRIORITY_DEVIATIONS * jnp.sqrt(weights.root.variances(chunk.phi))


def _choose_shortlist(state: LoopState[Array], rows: RowAttributes, *, size: int) -> ProposingShortlist:
    """Choose the free rows of the highest priority, which is what `state.method_state` holds."""
    return ProposingShortlist.of(as_ranks(state.method_state, state.free), rows, state.free, size)


def _propose_for_all_draws(
    shortlist: HeldPool,
    rows: RowAttributes,
    free: Array,
    draws: Array,
    constants: ConstantFeatures,
    picks: Picks,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> Picks:
    """Return the settled `picks`, followed by a proposal from the shortlist for each remaining draw.

    `rows` and `free` are the shortlist's. A draw that finds no free row gets a score of −inf.
    """
    phi = shortlist.gathered_features() - constants.values
    rows, free = all_gather((rows, free), axes)
    draws = jnp.pad(draws, ((0, SPARE_ROWS), (0, 0)))

    def is_unfinished(carry: tuple[Picks, Array]) -> Array:
        picks, _ = carry
        return picks.wants_more

    def one_block(carry: tuple[Picks, Array]) -> tuple[Picks, Array]:
        picks, _ = carry
        values = dot(lax.dynamic_slice_in_dim(draws, picks.count, plan.block_size), phi.T)

        def one_draw(slot: Array, carry: tuple[Picks, Array]) -> tuple[Picks, Array]:
            picks, free = carry
            best = BestRow.of(as_ranks(values[slot], free), rows.ids)
            row = rows_at(rows, rows.position_of(best.index)[None])
            return picks.with_one_more(row, best.rank, picks.wants_more, rows, free)

        return plan.run_block(one_draw, carry, is_unfinished)

    return lax.while_loop(is_unfinished, one_block, (picks, free))[0]


class _DrawProposals(NamedTuple):
    """What a pass tests the pool against.

    Attributes:
        draws: the draws of the weights, (k, m).
        constants: the constant features.
        picks: a row for each draw. The first `n_settled` are final picks, and the rest are proposals.
        n_settled: how many draws are settled.
    """

    draws: Array
    constants: ConstantFeatures
    picks: Picks
    n_settled: Array


class _DrawMisses(NamedTuple):
    """How each row of the pool fares against the proposals. Each field is (n,).

    Attributes:
        first_miss: the number of the first unsettled draw whose proposal the row beats, or k if there is none.
        value: the row's value under that draw.
        margin: the most by which its value exceeds an unsettled proposal's. It is negative if the row is below them
            all.
    """

    first_miss: Array
    value: Array
    margin: Array


def _find_misses(proposals: _DrawProposals, chunk: Chunk, rows: RowAttributes, free_outside: Array) -> _DrawMisses:
    """Test the proposals against a chunk of rows. Only free rows outside the shortlist can cause a miss."""
    draws, constants, proposed, n_settled = proposals
    n_draws = len(draws)
    draw_numbers = jnp.arange(n_draws, dtype=jnp.int32)
    values = dot(chunk.phi - constants.values, draws.T)
    best_rows = BestRow(proposed.scores[:n_draws], proposed.indices[:n_draws])
    is_unsettled = draw_numbers >= n_settled
    # A row can contest a draw only while its group's quota has room.
    can_contest = free_outside[:, None] & is_unsettled & (draw_numbers <= proposed.last_pick_with_room(rows)[:, None])
    first_miss = jnp.where(
        can_contest & BestRow(values, rows.ids[:, None]).beats(best_rows), draw_numbers, n_draws
    ).min(1)
    margin = jnp.where(is_unsettled & best_rows.exists, values - best_rows.rank, -jnp.inf).max(1)
    return _DrawMisses(first_miss, jnp.take_along_axis(values, first_miss[:, None], 1, mode="clip")[:, 0], margin)


def _settle_first(proposed: Picks, count: Array | int) -> Picks:
    """Keep the picks of the first `count` draws, except for any draw that found no free row."""
    n_with_rows = (proposed.scores[: proposed.capacity] > -jnp.inf).sum(dtype=jnp.int32)
    return replace(proposed, count=jnp.minimum(n_with_rows, count))


def _settle_all(proposed: Picks) -> Picks:
    return _settle_first(proposed, proposed.capacity)


def _settle_before_first_miss(
    proposed: Picks, rows: RowAttributes, misses: _DrawMisses, *, axes: Axes
) -> tuple[Picks, Array]:
    """Return the picks before the first miss on any device, and each row's priority for the next shortlist."""
    first_miss = min_over_devices(misses.first_miss.min(), axes)
    # The row that the first missed draw wants must be on the next shortlist, so that every round gains a pick. The
    # proposed rows should be too. So both get priorities above every margin, and the wanted row gets the highest. The
    # factors 2 and 4 serve only to keep that order, and the 1 keeps it if every margin is 0.
    wanted = BestRow.of(jnp.where(misses.first_miss == first_miss, misses.value, -jnp.inf), rows.ids, axes)
    is_proposed = ~proposed.unpicked(rows, jnp.ones(len(rows.ids), bool))
    largest_margin = jnp.abs(jnp.where(jnp.isfinite(misses.margin), misses.margin, 0)).max()
    priorities = jnp.where(is_proposed, 2 * largest_margin, misses.margin)
    priorities = jnp.where(rows.ids == wanted.index, 4 * largest_margin + 1, priorities)
    return _settle_first(proposed, first_miss), priorities


def _add_constant_parts(picks: Picks, draws: Array, constants: ConstantFeatures) -> Picks:
    """Add to each pick's score the part that the constant features give under its draw."""
    return replace(picks, scores=picks.scores + jnp.pad(dot(draws, constants.values), (0, SPARE_ROWS)))
