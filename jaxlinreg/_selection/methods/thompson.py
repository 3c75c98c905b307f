"""Thompson sampling (Thompson, 1933): draw k functions, and let each in turn take its best free row.

The draws are those of `sample_functions`, given any pending rows. A row's *value* under a draw is its m features times
the draw's weights, negated if the criterion minimises. A row is *free* if the mask, the earlier picks and the quotas
allow it. Picks do not change the draws, but an earlier pick can take the row that a later draw wants, or fill the quota
of that row's group. Holding every row's value under every draw would take too much memory. So each round guesses and
then checks:

1. A shortlist of promising rows *proposes* a row for every draw that is not yet settled, as if there were no other
   rows.
2. One pass tests the proposals against the rest of the pool. A *miss* is a draw for which some row beats the proposal.
3. The proposals before the first miss are *settled*. They are exactly the picks that the whole pool would give.

Each row has a *priority* for the next shortlist, which is how near it came to beating some proposal. So a few passes
usually settle every draw.

Consecutive draws form *sets* of `set_size`, and the draws of a set share their features.

A draw's *constant*, such as an intercept's part, could round the differences between rows away. So it
is left out until the end. A `rank` here is just a value or a priority. `rows` holds rows' attributes, such as their
indices and groups. The array work goes through the `Pool`, on every device that holds rows: `pool.map` makes a pass in
chunks, whose length suits `row_size` numbers for each row, and the `pool.call`s run a compiled step.
"""

import abc
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._inference.model import Model
from ..._inference.predictor import Draws
from ..._inference.process.function_space import FunctionSpace
from ..._inference.process.pathwise import is_drawn_by_paths
from ..._inference.weights.weight_space import draw_weights
from ..._linalg.algebra import dot
from ..._runtime.devices import Axes, all_gather, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...criteria import Criterion
from ..beliefs.process import ProcessMoments
from ..beliefs.weights import ConstantFeatures, WeightsGivenPending, starting_weights_and_constants
from ..job import Lookahead, Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows, rows_at
from ..plan import SPARE_ROWS, BlockPlan
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, ProposingShortlist, as_ranks

# These three numbers are empirical, and affect only the speed.
# A shortlist has at least this many rows for each draw, if the pool has as many.
_ROWS_PER_DRAW = 8
# A row's first priority is the mean of its values under this many draws, plus this many of their standard deviations.
_PRIORITY_DRAWS = 64
_PRIORITY_DEVIATIONS = 3

_PicksAndFree = tuple[Picks, Array]


@pytree
class _DrawLookahead(Lookahead):
    """What scores rows one pick at a time, for `score` and `propose`. The next pick takes the draw with this number."""

    draws: Draws
    number: Array

    def values(self, chunk: Chunk) -> Array:
        """Return each row's value under the next draw, without its constant."""
        set_number = self.number // self.draws.set_size
        return dot(self.draws.features(chunk.phi, set_number), self.draws.weights[self.number])

    def scores(self, chunk: Chunk) -> Array:
        """Return each row's value under the next draw."""
        return self.draws.constants[self.number] + self.values(chunk)

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Return every row's value under the next draw, and flag the first eligible one that is not finite."""
        scores = problem.pool.map(_DrawLookahead.scores, self, row_size=self.draws.row_size)
        return scores, problem.pool.call(flag_bad_rows, status, problem.rows, problem.eligible, scores)

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Rank a chunk's rows by their values without the constant, which is the same for them all."""
        return self.values(chunk)

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple["_DrawLookahead", Array]:
        """Move on to the following draw, and return the picked row's value under this one."""
        return _DrawLookahead(self.draws, self.number + 1), self.scores(chunk)[0]


class _ThompsonMethod(Method):
    """Thompson sampling. A subclass says how the functions are drawn."""

    reason_to_refuse_costs = "each pick follows its own draw, so there is no score to divide by a cost"
    can_pad_picks = False  # The draws depend on how many of them there are.

    @abc.abstractmethod
    def draws(self, problem: PoolProblem, count: int) -> tuple[Draws, Status]:
        """Draw functions of the pool's `phi`, negated if the criterion minimises, so that higher is better."""

    def lookahead(self, problem: PoolProblem) -> tuple[_DrawLookahead, Status]:
        """Draw a function for each pick, or just one for `score`, and start at the first."""
        draws, status = self.draws(problem, max(problem.job.capacity, 1))
        return _DrawLookahead(draws, as_leaf(0, np.int32)), status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Draw a function for each pick, and then propose, test and settle picks in rounds."""
        job, pool, rows = problem.job, problem.pool, problem.rows
        draws, status = self.draws(problem, job.capacity)
        _, m = draws.weights.shape
        priorities = pool.map(_first_priorities, draws, row_size=m)
        status = pool.call(flag_bad_rows, status, rows, problem.eligible, priorities)
        # With 0 as its fraction of the pool, a shortlist has the plan's least size, which does not grow with the pool.
        least_size = pool.tentative_shortlist_size(replace(plan, proposing_share=0))
        size = min(max(least_size, _ROWS_PER_DRAW * job.capacity), len(pool))

        def pick(state: LoopState[Array]) -> LoopState[Array]:
            shortlist = pool.call(_choose_shortlist, state, rows, size=size)
            arguments = pool.take(shortlist.positions), shortlist.rows, shortlist.free, draws, state.picks
            proposed = pool.call_optimised(_propose_for_all_draws, *arguments, plan=plan)
            if size == len(pool):
                return replace(state, picks=pool.call(_settle_all, proposed))
            proposals = _DrawProposals(draws, proposed, state.picks.count)
            misses = pool.map(_find_misses, proposals, rows, shortlist.free_outside, row_size=draws.row_size)
            picks, priorities = pool.call(_settle_before_first_miss, proposed, rows, misses)
            return replace(state, picks=picks, method_state=priorities)

        # The method's state is each row's priority.
        state = run_rounds(pool, rows, problem.first_loop_state(priorities, status), pick)
        return pool.call(_add_constants, state.picks, draws.constants), state.status


class ThompsonWeightsMethod(_ThompsonMethod):
    """Thompson sampling by draws of a basis's weights."""

    def draws(self, problem: PoolProblem, count: int) -> tuple[Draws, Status]:
        """Draw weights from their Gaussian, given the pending rows."""
        weights, constants = starting_weights_and_constants(problem)
        return problem.pool.call(_draws_of_weights, problem.job, weights, constants, count=count), weights.status


class ThompsonProcessMethod(_ThompsonMethod):
    """Thompson sampling by pathwise draws from a Gaussian process. A pool's `phi` is then its inputs."""

    def needs_weights(self, criterion: Criterion, model: Model, n_rows: int) -> bool:
        """Ask for a belief over weights if the kernel has no pathwise draws, as a user's own kernel has none."""
        return not is_drawn_by_paths(model)

    def draws(self, problem: PoolProblem, count: int) -> tuple[Draws, Status]:
        """Draw functions from the process, given the pending rows."""
        return problem.pool.call_optimised(_draws_of_process, problem.job, problem.first_rows(1), count=count)


def _draws_of_weights(
    job: SelectionJob, weights: WeightsGivenPending, constants: ConstantFeatures, *, count: int
) -> Draws:
    """Draw the weights. Features that are the same in every row, such as an intercept, go into the constants."""
    drawn = draw_weights(job.criterion.key, count, weights.mean, weights.root)
    varying_features = jax.tree_util.Partial(_less_constants, constants.values)
    return _oriented(job, Draws(varying_features, drawn, constants=dot(drawn, constants.values), set_size=count))


def _less_constants(constants: Array, phi: Array, set_number: Array) -> Array:
    """Return the features less their constant values. All the draws are one set, so its number is not read."""
    return phi - constants


def _draws_of_process(job: SelectionJob, example: HeldPool, *, count: int, axes: Axes) -> tuple[Draws, Status]:
    """Draw functions from the process, given the pending rows. The `example` has rows like the pool's."""
    view, x = cast(FunctionSpace, job.view), all_gather(example.x, axes)
    predictor = view.predictor(x, example.space.dtype)
    moments, status = ProcessMoments.given_pending(predictor, job.pending, x)
    pending = x[:0] if job.pending is None else job.pending.x
    return _oriented(job, view.draws_given(job.criterion.key, count, predictor, moments.kernel, pending)), status


def _oriented(job: SelectionJob, draws: Draws) -> Draws:
    """Negate the draws if the criterion minimises."""
    return replace(draws, weights=-draws.weights, constants=-draws.constants) if job.criterion.minimize else draws


def _first_priorities(draws: Draws, chunk: Chunk) -> Array:
    """Guess which rows some draw will want, by an upper confidence bound."""
    first_set = jnp.int32(0)
    values = dot(draws.features(chunk.phi, first_set), draws.weights[: min(_PRIORITY_DRAWS, draws.set_size)].T)
    return values.mean(1) + _PRIORITY_DEVIATIONS * values.std(1)


def _choose_shortlist(state: LoopState[Array], rows: RowAttributes, *, size: int) -> ProposingShortlist:
    """Choose the free rows of the highest priority, which is what `state.method_state` holds."""
    return ProposingShortlist.of(as_ranks(state.method_state, state.free), rows, state.free, size)


def _propose_for_all_draws(
    shortlist: HeldPool,
    rows: RowAttributes,
    free: Array,
    draws: Draws,
    picks: Picks,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> Picks:
    """Return the settled `picks`, followed by a proposal from the shortlist for each remaining draw.

    `rows` and `free` are the shortlist's. A draw that finds no free row gets a score of −inf.
    """
    phi = shortlist.gathered_features()
    rows, free = all_gather((rows, free), axes)
    # The spare rows let the last block be sliced whole.
    weights = jnp.pad(draws.weights, ((0, SPARE_ROWS), (0, 0)))

    def one_set(carry: _PicksAndFree) -> _PicksAndFree:
        """Propose for the rest of the set of draws that the next draw is in, which share their features."""
        picks, _ = carry
        set_number = picks.count // draws.set_size
        features = draws.features(phi, set_number)

        def is_unfinished(carry: _PicksAndFree) -> Array:
            picks, _ = carry
            return picks.wants_more & (picks.count < (set_number + 1) * draws.set_size)

        def one_block(carry: _PicksAndFree) -> _PicksAndFree:
            picks, _ = carry
            values = dot(lax.dynamic_slice_in_dim(weights, picks.count, plan.block_size), features.T)

            def one_draw(slot: Array, carry: _PicksAndFree) -> _PicksAndFree:
                picks, free = carry
                best = BestRow.of(as_ranks(values[slot], free), rows.ids)
                row = rows_at(rows, rows.position_of(best.index)[None])
                return picks.with_one_more(row, best.rank, is_unfinished(carry), rows, free)

            return plan.run_block(one_draw, carry, is_unfinished)

        return lax.while_loop(is_unfinished, one_block, carry)

    def wants_more(carry: _PicksAndFree) -> Array:
        picks, _ = carry
        return picks.wants_more

    proposed, _ = lax.while_loop(wants_more, one_set, (picks, free))
    return proposed


class _DrawProposals(NamedTuple):
    """What a pass tests the pool against.

    Attributes:
        draws: the k draws.
        picks: a row for each draw. The first `n_settled` are final picks, and the rest are proposals.
        n_settled: how many draws are settled.
    """

    draws: Draws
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
    draws, proposed, n_settled = proposals
    n_draws = len(draws)
    draw_numbers = jnp.arange(n_draws, dtype=jnp.int32)
    values = draws.values_less_constants(chunk.phi)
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
    """Keep every proposal that found a row. That is right if the shortlist was the whole pool."""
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


def _add_constants(picks: Picks, constants: Array) -> Picks:
    """Add its draw's constant to each pick's score. The buffer of scores has `SPARE_ROWS` more entries than draws."""
    return replace(picks, scores=picks.scores + jnp.pad(constants, (0, SPARE_ROWS)))
