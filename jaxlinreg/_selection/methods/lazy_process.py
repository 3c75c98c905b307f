"""Lazy greedy selection (Minoux, 1978) on a Gaussian process, for a criterion that scores each row from its marginal.

Observing a row never raises a variance. So where a score rises with the variance, a row's score given only *some* of
the observed rows is an upper bound. The observed rows fill the posterior kernel's *slots*: the labelled rows first,
then the pending ones, then the picks. A variance given the first j slots costs O(j²), so a loose bound is very cheap.
That is why this method is separate from `lazy_weights`, where a variance costs the same however many labels there are.

Rows are compared by *rank*, which is no ordinal but a real number that increases with the score per unit cost. A row's
*bound* is its rank by the variance at hand, and is *exact* if that variance is conditioned on all the used slots. A
*lookahead* holds the process and the criterion, given the picks so far. Each of the n rows starts with its exact mean,
and its variance given the first few labels. Then each round has two stages:

1. *Tighten* the bounds. The rows with the best bounds are made exact, and those set a *cut*: the 512th best exact rank,
   for a shortlist of 1024 rows. Every row whose bound is above the cut is conditioned on twice as many slots,
   repeatedly, until it falls below the cut or is exact.
2. Pick from a shortlist of the best rows, by their dense covariance, while they beat the best bound outside it.

Where a criterion's scores can rise, old scores bound nothing, and each pick is applied to every row in a pass. A small
pool needs no bounds, and goes to `dense_process`.

Below, `kernel` is the posterior kernel. Its `sqrt_precision` is 1 / √(α · noise variance) in each slot that holds an
observed row, and otherwise 0. `rows` holds rows' attributes, such as their indices and costs, and `free` marks those
that the mask, the picks and the quotas allow. `pool.call`, `call_optimised` and `call_fully_optimised` all run a
function as a compiled step and supply its `axes`. They differ only in how hard the compiler optimises it.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from ..._inference.process.function_space import FunctionSpace
from ..._inference.process.posterior_kernel import PosteriorKernel, clamped_variance
from ..._inference.process.process import check_row_count
from ..._linalg.algebra import dot
from ..._linalg.leading import count_used, leading_step
from ..._linalg.root import write_rows
from ..._runtime.devices import Axes, all_gather, first_row_number, max_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..beliefs.covariance import dense_covariance
from ..beliefs.process import ProcessMoments
from ..job import Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_variances, rows_at
from ..plan import DENSE_ROWS, SPARE_ROWS, BlockPlan
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, as_ranks, at_least, shortlist, shortlist_and_best_outside
from .block import ShortlistRows, pick_a_block
from .dense_process import MarginalShortlist, makes_few_picks, process_scorer, select_by_marginals
from .marginals import MarginalLookahead, Marginals, Scorer, marginals_of, scorer_among

# These sizes are empirical.
# Each device's shortlist has this many rows.
_SHORTLIST_ROWS = 1024
# Every row's first bound is its variance given this many slots.
_FIRST_SLOTS = 128
# A user's kernel is checked for symmetry on this many of the pool's first rows.
_CHECKED_ROWS = 64
# Each search for bounds to tighten reads every row's rank, so it queues up to this share of the pool.
_QUEUED_SHARE = 1 / 16
# The queued rows are tightened this many at a time.
_TIGHTENED_AT_ONCE = 1024

_ProcessLookahead = MarginalLookahead[ProcessMoments]


class LazyProcessMethod(Method):
    """Lazy greedy selection for a belief with a kernel."""

    def makes_few_picks(self, job: SelectionJob) -> bool:
        """Say whether `dense_process` would pick from a small pool without forming its covariance."""
        return makes_few_picks(job)

    def lookahead(self, problem: PoolProblem) -> tuple[_ProcessLookahead, Status]:
        """Return the process and the criterion given the pending rows, with a slot for each of the job's picks."""
        job = problem.job
        # A job that makes picks comes from `propose`, which asks for a few variances at a time. Any other comes from
        # `score`, which asks for the whole pool's.
        return _begin(problem, room=job.capacity, n_rows=0 if job.makes_picks else len(problem.pool))

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Pick by the dense covariance of a small pool, by passes if scores can rise, and otherwise by bounds."""
        job, pool = problem.job, problem.pool
        if len(pool) * lax.axis_size(pool.axes) <= DENSE_ROWS:
            return select_by_marginals(problem, plan)
        # The process must be able to hold the labelled rows and the picks.
        check_row_count(cast(FunctionSpace, job.view).n_rows + job.capacity)
        block_size = min(SPARE_ROWS, job.capacity)
        # A *block* is the picks from one shortlist. It writes `block_size` slots, even if it makes fewer picks.
        lookahead, status = _begin(problem, room=job.capacity + block_size, n_rows=len(pool))
        if job.criterion.scores_can_rise:
            return _select_by_passes(problem, replace(plan, block_size=1), lookahead, status)
        return _select_by_bounds(problem, replace(plan, block_size=block_size), lookahead, status)


def _begin(problem: PoolProblem, room: int, n_rows: int) -> tuple[_ProcessLookahead, Status]:
    """Return the lookahead before the first pick, with `room` unused slots.

    `n_rows` is how many variances will be asked for. For very many, the Cholesky factor is inverted to save time.
    """
    first_rows = problem.first_rows(_CHECKED_ROWS)
    return problem.pool.call_optimised(_first_lookahead, problem.job, first_rows, room=room, n_rows=n_rows)


def _first_lookahead(
    job: SelectionJob, first_rows: HeldPool, *, room: int, n_rows: int
) -> tuple[_ProcessLookahead, Status]:
    """Observe the pending rows, and check the kernel's symmetry on the pool's first rows."""
    x, space = first_rows.x, first_rows.space
    predictor = cast(FunctionSpace, job.view).predictor(x, space.dtype)
    moments, status = ProcessMoments.given_pending(predictor, job.pending, x, room, n_rows)
    status = status.then(moments.check_symmetry(x, jnp.ones(len(x), bool)))
    return MarginalLookahead(moments, process_scorer(job, moments, space)), status


@pytree
class _ProcessBounds:
    """The method's state, where scores cannot rise.

    Attributes:
        marginals: the means and variances of the pool's rows. The variances are upper bounds.
        n_slots: for each row, a number of leading slots that its variance is known to be conditioned on, (n,).
        lookahead: the process and the criterion, given all the picks.
    """

    marginals: Marginals
    n_slots: Array
    lookahead: _ProcessLookahead


@pytree
class _TighteningQueue:
    """The rows whose bounds are to be tightened next, and the ranks that choose them.

    Attributes:
        ranks: an upper bound on each row's rank, (n,), or −inf for a row that cannot be picked.
        best_exact_ranks: the best ranks that were made exact in this round, from the highest. The last is the cut.
        positions: where the queued rows are in the pool. Only the first `count` of them mean anything.
        count: how many rows are queued on this device.
        n_slots: how many slots their variances are to be conditioned on.
        has_rows: whether any device has queued a row.
    """

    ranks: Array
    best_exact_ranks: Array
    positions: Array
    count: Array
    n_slots: Array
    has_rows: Array


class _TighterBounds(NamedTuple):
    """The new variance and rank of each row in a queue."""

    variance: Array
    ranks: Array


def _select_by_bounds(
    problem: PoolProblem, plan: BlockPlan, lookahead: _ProcessLookahead, status: Status
) -> tuple[Picks, Status]:
    """Pick in rounds, each of which tightens the bounds that matter and then makes one block of picks."""
    pool, rows = problem.pool, problem.rows
    queue_size = _TIGHTENED_AT_ONCE * max(int(_QUEUED_SHARE * len(pool)) // _TIGHTENED_AT_ONCE, 1)

    def has_queued_rows(carry: tuple[_ProcessBounds, _TighteningQueue]) -> Array:
        _, queue = carry
        return queue.has_rows

    def tighten(carry: tuple[_ProcessBounds, _TighteningQueue]) -> tuple[_ProcessBounds, _TighteningQueue]:
        method_state, queue = carry
        lookahead, marginals = method_state.lookahead, method_state.marginals
        tighter = pool.call_fully_optimised(
            _tighten_queued, lookahead, pool.take(queue.positions), marginals, rows, queue
        )
        sqrt_precision = lookahead.moments.kernel.sqrt_precision
        variance, n_slots, queue = pool.call(
            _record_and_queue_next, marginals.variance, method_state.n_slots, queue, tighter, sqrt_precision
        )
        return _ProcessBounds(replace(marginals, variance=variance), n_slots, lookahead), queue

    def pick(state: LoopState[_ProcessBounds]) -> LoopState[_ProcessBounds]:
        queue = pool.call(_queue_best_rows, state.method_state, rows, state.picks, state.free, size=queue_size)
        method_state, queue = pool.loop(has_queued_rows, tighten, (state.method_state, queue))
        lookahead, marginals = method_state.lookahead, method_state.marginals
        positions, shortlist_rows, best_bound_outside = pool.call(
            _draw_shortlist, queue.ranks, marginals, rows, state.free, size=_SHORTLIST_ROWS
        )
        arguments = lookahead, pool.take(positions), shortlist_rows, best_bound_outside, state.picks, state.status
        block = pool.call_optimised(_pick_from_shortlist, *arguments, plan=plan)
        variance, n_slots = pool.call(
            _record_exact,
            marginals.variance,
            method_state.n_slots,
            positions,
            block.variance,
            block.kernel.sqrt_precision,
        )
        method_state = _ProcessBounds(replace(marginals, variance=variance), n_slots, block.applied_to(lookahead))
        return replace(state, picks=block.picks, method_state=method_state, status=block.status)

    marginals = pool.map(_first_bounds, (problem.job, lookahead.moments))
    status = pool.call(flag_bad_variances, status, rows, problem.eligible, marginals.variance)
    method_state = _ProcessBounds(marginals, pool.call(_first_slot_counts, problem.eligible), lookahead)
    state = run_rounds(pool, rows, problem.first_loop_state(method_state, status), pick)
    return state.picks, state.status


def _first_bounds(shared: tuple[SelectionJob, ProcessMoments], chunk: Chunk) -> Marginals:
    """Return a chunk's exact means, with its variances given the first slots only."""
    job, moments = shared
    return marginals_of((job, replace(moments, kernel=moments.kernel.given_first(_FIRST_SLOTS))), chunk)


def _first_slot_counts(eligible: Array) -> Array:
    """Return `_FIRST_SLOTS` for each row. `eligible` gives only the number of rows."""
    return jnp.full(len(eligible), _FIRST_SLOTS, jnp.int32)


def _queue_best_rows(
    method_state: _ProcessBounds, rows: RowAttributes, picks: Picks, free: Array, *, size: int
) -> _TighteningQueue:
    """Queue the rows with the best bounds to be made exact, which will set the cut."""
    ranks = method_state.lookahead.scorer.open_ranks(method_state.marginals, rows, picks, free)
    best = shortlist(ranks, _SHORTLIST_ROWS)
    return _TighteningQueue(
        ranks=ranks,
        best_exact_ranks=jnp.full(_SHORTLIST_ROWS // 2, -jnp.inf, ranks.dtype),
        positions=jnp.pad(best, (0, size - len(best)), mode="edge"),
        count=jnp.int32(len(best)),
        n_slots=count_used(method_state.lookahead.moments.kernel.sqrt_precision),
        has_rows=jnp.bool(True),
    )


def _tighten_queued(
    lookahead: _ProcessLookahead, queued: HeldPool, marginals: Marginals, rows: RowAttributes, queue: _TighteningQueue
) -> _TighterBounds:
    """Compute the queued rows' variances given the queue's number of slots. `marginals` and `rows` are the pool's."""
    # `queued` is in the queue's order, unless the queue is as long as this device's pool, which `take` returns as is.
    is_in_pool_order = len(queued) == len(rows.ids)

    def one_batch(number: Array, tighter: _TighterBounds) -> _TighterBounds:
        start = number * _TIGHTENED_AT_ONCE
        positions = lax.dynamic_slice_in_dim(queue.positions, start, _TIGHTENED_AT_ONCE)
        x = queued.x[positions] if is_in_pool_order else lax.dynamic_slice_in_dim(queued.x, start, _TIGHTENED_AT_ONCE)
        old_marginals, batch_rows = rows_at((marginals, rows), positions)
        variance = jnp.minimum(
            lookahead.moments.kernel.variance_bounds(x, queue.n_slots).clip(0), old_marginals.variance
        )
        ranks = lookahead.scorer.ranks(replace(old_marginals, variance=variance), batch_rows)
        return _TighterBounds(write_rows(tighter.variance, variance, start), write_rows(tighter.ranks, ranks, start))

    zeros = jnp.zeros(len(queued), marginals.variance.dtype)
    n_batches = -(-queue.count // _TIGHTENED_AT_ONCE)
    return lax.fori_loop(jnp.int32(0), n_batches, one_batch, _TighterBounds(zeros, zeros))


def _record_and_queue_next(
    variance: Array,
    n_slots: Array,
    queue: _TighteningQueue,
    tighter: _TighterBounds,
    sqrt_precision: Array,
    *,
    axes: Axes,
) -> tuple[Array, Array, _TighteningQueue]:
    """Write the tighter bounds into the pool's variances and slot counts. Return those, and the next queue.

    A row's bound is too loose if it is not exact, and is above the cut or ties with the best exact rank. The next
    queue's number of slots is about twice the fewest that such a row has, or all of them, and it takes those rows that
    have fewer. `sqrt_precision` is the posterior kernel's, and says how many of its slots are used.
    """
    queue_size, n_rows = len(queue.positions), len(n_slots)
    n_used = count_used(sqrt_precision)
    is_queued = (jnp.arange(queue_size) < queue.count) & (queue.ranks[queue.positions] > -jnp.inf)
    positions = jnp.where(is_queued, queue.positions, n_rows)  # Writes to the position `n_rows` are dropped.
    tighter_ranks = as_ranks(tighter.ranks, is_queued)
    variance = variance.at[positions].set(tighter.variance, mode="drop")
    n_slots = n_slots.at[positions].set(queue.n_slots, mode="drop")
    ranks = queue.ranks.at[positions].set(tighter_ranks, mode="drop")
    newly_exact = jnp.where(queue.n_slots >= n_used, tighter_ranks, -jnp.inf)
    best_exact_ranks, _ = lax.top_k(jnp.append(queue.best_exact_ranks, newly_exact), len(queue.best_exact_ranks))

    best_exact_rank, cut = best_exact_ranks[0], best_exact_ranks[-1]
    is_above_cut = ranks > cut
    ties_with_best = at_least(ranks, best_exact_rank) & (ranks > -jnp.inf)
    is_too_loose = (n_slots < n_used) & (is_above_cut | ties_with_best)
    # Double the fewest slots, and round up to a multiple of `step`. `variance_bounds` has a branch for each multiple.
    step = leading_step(len(sqrt_precision))
    doubled = -(-2 * n_slots.min(where=is_too_loose, initial=n_used) // step) * step
    # Past two thirds of the slots, all of them would cost little more.
    next_slots = jnp.where(3 * doubled > 2 * n_used, n_used, doubled)
    is_next = is_too_loose & (n_slots < next_slots)
    count = jnp.minimum(is_next.sum(dtype=jnp.int32), queue_size)
    next_positions = jnp.flatnonzero(is_next, size=queue_size, fill_value=n_rows - 1).astype(jnp.int32)
    has_rows = max_over_devices(count, axes) > 0
    return variance, n_slots, _TighteningQueue(ranks, best_exact_ranks, next_positions, count, next_slots, has_rows)


def _draw_shortlist(
    ranks: Array, marginals: Marginals, rows: RowAttributes, free: Array, *, axes: Axes, size: int
) -> tuple[Array, ShortlistRows, BestRow]:
    """Return a shortlist's positions, what is known of its rows, and the best bound outside it."""
    positions, best_bound_outside = shortlist_and_best_outside(ranks, rows.ids, size, axes)
    return positions, rows_at(ShortlistRows(rows, free, marginals), positions), best_bound_outside


class _PickedBlock(NamedTuple):
    """What a block of picks has changed. It omits the rest of the lookahead, which a compiled step would copy.

    Attributes:
        picks: all the picks so far.
        kernel: the process's covariance, given those picks.
        scorer: the criterion, updated by those picks.
        variance: the exact variances of this device's part of the shortlist, given those picks.
        status: the first fault.
    """

    picks: Picks
    kernel: PosteriorKernel
    scorer: Scorer
    variance: Array
    status: Status

    def applied_to(self, lookahead: _ProcessLookahead) -> _ProcessLookahead:
        """Return the lookahead after this block, given the one before it."""
        return MarginalLookahead(replace(lookahead.moments, kernel=self.kernel), self.scorer)


def _pick_from_shortlist(
    lookahead: _ProcessLookahead,
    shortlist_pool: HeldPool,
    shortlist_rows: ShortlistRows,
    best_bound_outside: BestRow,
    picks: Picks,
    status: Status,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> _PickedBlock:
    """Make one block of picks from every device's shortlist, by its dense covariance, and observe them.

    `shortlist_pool` has the inputs of this device's part of the shortlist.
    """
    x, (rows, free, marginals) = all_gather((shortlist_pool.x, shortlist_rows), axes)
    moments = lookahead.moments
    covariance, _ = dense_covariance(moments, x, rows.noise_variances(moments.predictor.noise))
    state = LoopState(picks, free, method_state=lookahead.scorer, status=status, is_running=jnp.bool(True))
    # The best bounds are exact, so the pick that is made at the present count is certain to be the greedy one.
    block = pick_a_block(
        MarginalShortlist(marginals, covariance),
        rows,
        state,
        plan,
        best_bound_outside,
        n_picks_when_certain=picks.count,
    )

    is_made = jnp.arange(plan.block_size) < block.picks.count - picks.count
    # The block's unused places get a precision of zero, which leaves their slots unused.
    sqrt_precision = jnp.where(is_made, moments.kernel.sqrt_precision_for(covariance.noise[block.positions]), 0)
    embedded_picks = moments.predictor.embed_sound_rows(x[block.positions])  # A valid row replaces any invalid one.
    moments, factor_status = moments.extended(embedded_picks, sqrt_precision)
    status = replace(covariance, variance=block.downdates.variance).check_variances(status)
    status = status.flag(~factor_status.ok, factor_status.fault, factor_status.detail)
    variances = covariance.variances(block.downdates)
    variances_here = lax.dynamic_slice_in_dim(
        variances, first_row_number(len(shortlist_pool), axes), len(shortlist_pool)
    )
    return _PickedBlock(block.picks, moments.kernel, block.scorer, variances_here, status)


def _record_exact(
    variance: Array, n_slots: Array, positions: Array, exact_variance: Array, sqrt_precision: Array
) -> tuple[Array, Array]:
    """Write the exact variances at these positions, and set those rows' slot counts to the number of used slots."""
    return variance.at[positions].set(exact_variance), n_slots.at[positions].set(count_used(sqrt_precision))


_PassState = LoopState[tuple[_ProcessLookahead, Marginals]]


def _select_by_passes(
    problem: PoolProblem, plan: BlockPlan, lookahead: _ProcessLookahead, status: Status
) -> tuple[Picks, Status]:
    """Pick one row in each round, and update every row's variance for that pick, so that all stay exact."""
    pool, rows = problem.pool, problem.rows

    def pick(state: _PassState) -> _PassState:
        lookahead, marginals = state.method_state
        scorer, ranks = pool.call(_rank_whole_pool, lookahead.scorer, marginals, rows, state.picks, state.free)
        lookahead = replace(lookahead, scorer=scorer)
        position, best_row, best_bound_outside = pool.call(_draw_shortlist, ranks, marginals, rows, state.free, size=1)
        arguments = lookahead, pool.take(position), best_row, best_bound_outside, state.picks, state.status
        block = pool.call_optimised(_pick_from_shortlist, *arguments, plan=plan)
        direction = pool.call(_direction_of_last_pick, block.kernel)
        variance = pool.map(_subtract_last_pick, (block.kernel, direction), marginals.variance)
        method_state = block.applied_to(lookahead), replace(marginals, variance=variance)
        return replace(state, picks=block.picks, method_state=method_state, status=block.status)

    marginals = pool.map(marginals_of, (problem.job, lookahead.moments))
    status = pool.call(flag_bad_variances, status, rows, problem.eligible, marginals.variance)
    state = run_rounds(pool, rows, problem.first_loop_state((lookahead, marginals), status), pick)
    return state.picks, state.status


def _rank_whole_pool(
    scorer: Scorer, marginals: Marginals, rows: RowAttributes, picks: Picks, free: Array, *, axes: Axes
) -> tuple[Scorer, Array]:
    """Let the criterion's `among` adapt it to the rows that are left. Return that scorer, and the rows' ranks by it."""
    scorer = scorer_among(scorer, marginals, rows, picks, free, axes=axes)
    return scorer, scorer.open_ranks(marginals, rows, picks, free)


def _direction_of_last_pick(kernel: PosteriorKernel) -> Array:
    """Return the vector a over slots such that the last pick lowers a row's variance by (a · p)².

    Here p is `kernel.prior_with_slots` of the row: its kernel value with the row in each slot.
    """
    return kernel.downdate_direction(count_used(kernel.sqrt_precision) - 1)


def _subtract_last_pick(shared: tuple[PosteriorKernel, Array], chunk: Chunk, variance: Array) -> Array:
    """Return a chunk's variances after the last pick, from those before it. That costs O(slots) a row."""
    kernel, direction = shared
    rows = kernel.prior.embed(chunk.x)
    lowered = variance - jnp.square(dot(kernel.prior_with_slots(rows), direction))
    prior_variance = kernel.inverse_alpha * kernel.prior.variances(rows)
    # `clamped_variance` lifts a variance to ε · prior_variance, but leaves one that is too negative to be rounding.
    return jnp.maximum(clamped_variance(lowered, prior_variance), 0)
