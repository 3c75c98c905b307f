"""Lazy greedy selection (Minoux, 1978) over weights, for a criterion that scores each row from its mean and variance.

A pick never raises a variance, and leaves the means alone. Rows are compared by *rank*, which is no ordinal but a real
number that increases with the score per unit cost. Where a score rises with the variance, a row's old rank is an upper
*bound* on its rank now. While the best row of a shortlist beats the best bound outside it, that row is the best of the
whole pool, and the rows outside need not be touched.

The shortlists are nested. The pool gives a shortlist, which may give a shorter one, and so on down to the *innermost*,
from which `pick_a_block` picks. When a shortlist's best row no longer beats the bound, the variances of the rows that
it was drawn from are updated for all the picks since, and a new shortlist is drawn from them.

A pick with the features φ turns the weights' covariance S into S − uuᵀ, where u = Sφ / √(φᵀSφ + noise) is its
*downdate*. The variance of a row φ′ falls by (φ′ · u)², so one matrix product applies many picks. That subtraction
loses digits, so each variance has a *floor*, below which it is not trusted. If the best row sinks below its floor, or
if there are very many picks to apply, the pool's variances are computed afresh from a *root* of S, a matrix W with
S = WWᵀ.

Where a criterion's scores can rise, old ranks bound nothing, and the whole pool is brought up to date after each pick.

Many identical rows would tie, and crowd all others out of a shortlist. But a tie goes to the earliest row, so the third
copy, say, can be picked only after two have been observed. Its variance is therefore capped at its *ceiling*, which is
what those two observations would leave.

A `Factored` basis has the features φ = Aψ, for a constant matrix A that is costly to apply to every row. A pass over
the pool may use the *unmixed* features ψ instead. A is then *folded* into whatever multiplies them: φ · u = ψ · Aᵀu, so
u is replaced by Aᵀu, and likewise the mean and the root. See `UnmixedPool`, and `fold_matrix_into`, which
does the folding.

There are m features, and a shortlist has s rows. `rows` holds rows' attributes, such as their indices and costs, and
`free` marks those that the mask, the earlier picks and the quotas allow. `pool.call` and `pool.call_optimised` both run
a function as a compiled step, and the second optimises it harder.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._linalg.algebra import squared_norms
from ..._linalg.root import DenseRoot, Root, RootUpdate, write_rows, zero_after
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis._factored import Factored, fold_matrix_into
from ...criteria._core import looks_at_all_rows
from ..beliefs.backlog import Backlog, apply_backlog
from ..beliefs.weights import WeightMoments, folded_root, starting_weights_and_constants
from ..job import Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows, rows_at
from ..plan import SPARE_ROWS, BlockPlan
from ..pools.copies import count_earlier_copies
from ..pools.feature_spaces import FeatureSpace, allowed_fall
from ..pools.pool import Chunk, HeldPool, Pool, UnmixedPool
from ..ranking import BestRow, shortlist_and_best_outside
from .block import ShortlistRows, pick_a_block
from .marginals import MarginalLookahead, Marginals, Scorer, marginals_of, scorer_among, scorer_for

# Up to this many picks are always applied to the pool by subtraction, however cheap fresh variances would be.
# The number is empirical.
_ALWAYS_SUBTRACTED = 16
# A copy's ceiling is raised by this factor, so that rounding cannot put it below the true variance.
_CEILING_MARGIN = 1.001


@pytree
class _PickEffects:
    """What the picks so far have done to the criterion and to the belief.

    Attributes:
        scorer: the criterion, updated by the picks.
        root: a root of the weights' covariance, given all the picks.
        downdates: each pick's downdate u, with zeros for those still to come, (capacity + SPARE_ROWS, m).
        observed: each pick's features / its noise's standard deviation, of the same shape. The root can be recomputed
            from them.
        plan: the sizes of the blocks and the shortlists.
    """

    scorer: Scorer
    root: Root
    downdates: Array
    observed: Array
    plan: BlockPlan = static()


@pytree
class _WeightBounds:
    """The method's state, for the pool or for one shortlist. The bounds on the rows' ranks are computed from it.

    Attributes:
        marginals: the rows' means and variances. The variances are given only the first `n_applied` picks, and so are
            upper bounds.
        effects: what all the picks have done.
        n_applied: how many picks the variances are conditioned on.
    """

    marginals: Marginals
    effects: _PickEffects
    n_applied: Array

    def with_variance(self, variance: Array, n_applied: Array) -> "_WeightBounds":
        """Return this state with these variances, which are conditioned on this many picks."""
        return replace(self, marginals=replace(self.marginals, variance=variance), n_applied=n_applied)


_State = LoopState[_WeightBounds]


def _for_shortlist(state: _State, shortlist: ShortlistRows) -> _State:
    """Return the state with its `free` mask and its marginals replaced by the shortlist's."""
    return replace(state, free=shortlist.free, method_state=replace(state.method_state, marginals=shortlist.marginals))


def _with_picks(state: _State, picks: Picks, effects: _PickEffects) -> _State:
    """Return the state with these picks and their effects. Its variances are not yet updated for the new picks."""
    return replace(state, picks=picks, method_state=replace(state.method_state, effects=effects))


def _best_row(state: _State, rows: RowAttributes, axes: Axes) -> tuple[BestRow, Array]:
    """Return the row with the best bound of those that can be picked, and whether its variance is above its floor."""
    method_state = state.method_state
    return method_state.effects.scorer.best_row(method_state.marginals, rows, state.picks, state.free, axes)


class LazyWeightsMethod(Method):
    """Lazy greedy selection for a belief over weights."""

    def lookahead(self, problem: PoolProblem) -> tuple[MarginalLookahead[WeightMoments], Status]:
        """Return the weights and the criterion given the pending rows, with room to observe the job's picks."""
        lookahead, status = _first_lookahead(problem)
        if problem.job.makes_picks:
            lookahead = replace(lookahead, moments=lookahead.moments.with_room(problem.job.capacity))
        return lookahead, status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Score the pool once, and then pick in rounds, each of which draws a shortlist and updates the pool."""
        job, pool, rows = problem.job, problem.pool, problem.rows
        lookahead, status = _first_lookahead(problem)
        is_one_shortlist = pool.shortlist_size(plan) == len(pool)
        # Only a dense root has a matrix that the basis's matrix can be folded into.
        is_dense = isinstance(lookahead.moments.root, DenseRoot)
        unmixed_pool = UnmixedPool.of(pool) if is_dense else UnmixedPool.with_ordinary_features(pool)
        moments, effects = pool.call(_before_picks, lookahead, unmixed_pool.basis, capacity=job.capacity, plan=plan)

        marginals = unmixed_pool.pool.map(marginals_of, (job, moments))
        n_copies = None
        if not (is_one_shortlist or job.criterion.scores_can_rise):
            n_copies = count_earlier_copies(pool, rows, problem.eligible, marginals.variance)
        floor, ceiling = pool.call(_floor_and_ceiling, marginals.variance, n_copies, rows, lookahead.scorer.noise)
        status = pool.call(flag_bad_rows, status, rows, problem.eligible, marginals.variance)
        marginals = replace(marginals, floor=floor, ceiling=ceiling)
        method_state = _WeightBounds(marginals, effects, n_applied=as_leaf(0, np.int32))

        # A row whose score can rise might overtake at any pick, so then every shortlist must end after one.
        best_bound_outside = None
        if job.criterion.scores_can_rise and not is_one_shortlist:
            best_bound_outside = BestRow.unbeatable(pool.space.dtype)
        pick = functools.partial(_pick_from_new_shortlist, pool, rows, best_bound_outside)
        update = _PoolUpdate(pool, rows, unmixed_pool, effects.root, is_one_shortlist)
        state = update.show_pool_to_criterion(problem.first_loop_state(method_state, status))
        state = run_rounds(pool, rows, state, pick, update)
        return state.picks, pool.call(_check_last_root, state.method_state.effects, state.status)


def _first_lookahead(problem: PoolProblem) -> tuple[MarginalLookahead[WeightMoments], Status]:
    """Return the weights' moments and the scorer, given the pending rows."""
    weights, constants = starting_weights_and_constants(problem)
    moments = WeightMoments(weights.mean, weights.root, constants)
    scorer = problem.pool.call(_first_scorer, problem.job, moments, weights.noise, problem.pool.space)
    return MarginalLookahead(moments, scorer), weights.status


def _first_scorer(job: SelectionJob, moments: WeightMoments, noise: Array, space: FeatureSpace) -> Scorer:
    """Return the scorer for the first pick. The pending rows' features are computed a chunk at a time."""
    # The constant mean is the part of the mean that all rows share, such as an intercept. `Marginals` leave it out.
    return scorer_for(
        job, moments.constants.constant_mean, noise, lambda x: HeldPool(x, space).map(marginals_of, (job, moments))
    )


def _before_picks(
    lookahead: MarginalLookahead[WeightMoments], basis: Factored | None, *, capacity: int, plan: BlockPlan
) -> tuple[WeightMoments, _PickEffects]:
    """Return the moments for the first pass over the pool, and the effects of no picks.

    If there is a basis, its matrix is folded into the moments, so that the pass can use unmixed features.
    """
    moments, scorer = lookahead.moments, lookahead.scorer
    zeros = jnp.zeros((capacity + SPARE_ROWS, len(moments.mean)), scorer.noise.dtype)
    root = moments.root.with_room(capacity, spare=plan.block_size)
    effects = _PickEffects(scorer, root, downdates=zeros, observed=zeros, plan=plan)
    return moments.for_unmixed_features(basis), effects


def _floor_and_ceiling(
    variance: Array, n_copies: Array | None, rows: RowAttributes, noise: Array
) -> tuple[Array, Array | None]:
    """Return the floors of fresh variances, and their ceilings if each row's earlier copies were counted.

    Observing c copies of a row takes its variance from v to 1 / (1/v + c/noise), and other picks only lower it more.
    """
    # `allowed_fall` is the factor of shrinkage that loses a third of the digits.
    floor = variance / allowed_fall(variance.dtype)
    if n_copies is None:
        return floor, None
    after_copies = _CEILING_MARGIN / (1 / variance + n_copies / rows.noise_variances(noise))
    return floor, jnp.where(n_copies > 0, after_copies, jnp.inf)


def _check_last_root(effects: _PickEffects, status: Status) -> Status:
    """Add to the status any fault in the final root, and its condition number."""
    return status.then(effects.root.status(effects.observed))


def _pick_from_new_shortlist(
    pool: Pool, rows: RowAttributes, best_bound_outside: BestRow | None, state: _State
) -> _State:
    """Draw a shortlist from these rows, whose variances are up to date, and make at least one pick from it.

    The rows are the pool or an outer shortlist, and `best_bound_outside` bounds the ranks of all the other rows, or is
    None if there are no others. If these rows are few enough, they are all on the shortlist.
    """
    size = pool.shortlist_size(state.method_state.effects.plan)
    if size == len(pool):
        positions = as_leaf(np.arange(size), np.int32)
        shortlist_state = state
    else:
        positions, shortlist, best_bound_outside = pool.call(
            _draw_shortlist, state, rows, best_bound_outside, size=size
        )
        rows = shortlist.rows
        shortlist_state = _for_shortlist(state, shortlist)
    picks, effects = pool.call_optimised(
        _pick_while_sure, pool.take(positions), rows, best_bound_outside, shortlist_state
    )
    return _with_picks(state, picks, effects)


def _draw_shortlist(
    state: _State, rows: RowAttributes, best_bound_outside: BestRow | None, *, axes: Axes, size: int
) -> tuple[Array, ShortlistRows, BestRow]:
    """Return a shortlist's positions, what is known of its rows, and the best bound on all that is outside it."""
    method_state = state.method_state
    ranks = method_state.effects.scorer.open_ranks(method_state.marginals, rows, state.picks, state.free)
    positions, best_left_out = shortlist_and_best_outside(ranks, rows.ids, size, axes)
    if best_bound_outside is not None:
        best_left_out = best_bound_outside.best_with(best_left_out)
    return positions, rows_at(ShortlistRows(rows, state.free, method_state.marginals), positions), best_left_out


def _pick_while_sure(
    shortlist: HeldPool, rows: RowAttributes, best_bound_outside: BestRow | None, state: _State, *, axes: Axes
) -> tuple[Picks, _PickEffects]:
    """Pick a shortlist's best row, and go on while the next best is above its floor and beats any outside bound.

    A long shortlist does so through shorter ones, so this and `_pick_from_new_shortlist` call each other. The depth is
    fixed by the sizes, when the program is traced.
    """
    plan = state.method_state.effects.plan
    shortlist = shortlist.with_cached_features()

    if shortlist.shortlist_size(plan) == len(shortlist):
        # This is the innermost shortlist. Every device takes all of it, and makes the same picks.
        shortlist = shortlist.on_every_device()
        gathered = all_gather(ShortlistRows(rows, state.free, state.method_state.marginals), axes)
        pick = functools.partial(
            _pick_from_innermost, shortlist.x, gathered.rows, best_bound_outside, state.picks.count
        )
        state = run_rounds(shortlist, gathered.rows, _for_shortlist(state, gathered), pick)
        return state.picks, state.method_state.effects

    def update(state: _State) -> _State:
        method_state, n_picks = state.method_state, state.picks.count
        # The backlog is the picks still to be subtracted from the variances. Once the loop is to stop, the variances
        # are not read again, so the backlog is left empty.
        start = jnp.where(state.is_running, method_state.n_applied, n_picks)
        backlog = Backlog(method_state.effects.downdates, start=start, stop=n_picks, plan=plan)
        variance = apply_backlog(shortlist, method_state.marginals.variance, backlog)
        state = state.with_method_state(method_state.with_variance(variance, n_picks))
        best, is_above_floor = _best_row(state, rows, axes)
        is_ahead = best.exists if best_bound_outside is None else best.beats(best_bound_outside)
        return replace(state, is_running=state.is_running & is_above_floor & is_ahead)

    pick = functools.partial(_pick_from_new_shortlist, shortlist, rows, best_bound_outside)
    state = run_rounds(shortlist, rows, state, pick, update)
    return state.picks, state.method_state.effects


# What a block's picks have done so far: the update to the root, in whitened coordinates, and the shortlist's variances,
# (s,). This pair is what `JointGaussian` and `BlockState` call the block's `downdates`.
_UpdateAndVariances = tuple[RootUpdate, Array]


@pytree
class _WhitenedShortlist:
    """The innermost shortlist's `JointGaussian`. In whitened coordinates a pick takes a few small products.

    Attributes:
        bounds: the `Marginals` that the rows came with, whose variances are only upper bounds. Those variances are
            ignored, and computed afresh from z.
        z: the rows' *whitened* features φW, for the root W at the start of the block, (s, m). The rows' covariance is
            zzᵀ.
        noise: the noise variance of each row's label, (s,).
    """

    bounds: Marginals
    z: Array
    noise: Array

    def no_downdates(self, block_size: int) -> _UpdateAndVariances:
        """Return an empty update to the root, and the rows' exact variances."""
        return RootUpdate.empty(block_size, self.z), squared_norms(self.z)

    def marginals(self, so_far: _UpdateAndVariances) -> Marginals:
        """Return the rows' marginals, with the variances that the block's picks have left."""
        _, variance = so_far
        return replace(self.bounds, variance=variance)

    def can_observe(self, so_far: _UpdateAndVariances, position: Array) -> bool:
        """Allow any row, since every row's whitened features are at hand."""
        return True

    def observing(
        self, so_far: _UpdateAndVariances, position: Array, slot: Array, is_picked: Array
    ) -> tuple[_UpdateAndVariances, Marginals]:
        """Observe this row, if it `is_picked`. Return the block's new state, and the row's marginals from before."""
        update, variance = so_far
        update, downdate, row_variance = update.with_observation(
            self.z[position], self.noise[position], slot, is_picked
        )
        mean, details = rows_at((self.bounds.mean, self.bounds.details), position[None])
        variance -= jnp.square((self.z * downdate).sum(1))
        return (update, variance), Marginals(mean, row_variance[None], details)


def _pick_from_innermost(
    phi: Array, rows: RowAttributes, best_bound_outside: BestRow | None, n_picks_when_certain: Array, state: _State
) -> _State:
    """Make one block of picks from the rows with the features phi, (s, m), and record their effects.

    `n_picks_when_certain` is the number of picks when the shortlist was drawn. Its best row was then known to be the
    greedy pick, so that one pick is made without a test.
    """
    effects = state.method_state.effects
    n_before_block = state.picks.count
    noise = rows.noise_variances(effects.scorer.noise)
    joint = _WhitenedShortlist(state.method_state.marginals, effects.root.whiten(phi), noise)
    block = pick_a_block(
        joint, rows, state.with_method_state(effects.scorer), effects.plan, best_bound_outside, n_picks_when_certain
    )

    update, _ = block.downdates
    downdates = effects.root.unwhiten(update.downdates)
    observed = phi[block.positions] * lax.rsqrt(noise[block.positions])[:, None]
    effects = replace(
        effects,
        scorer=block.scorer,
        root=effects.root.updated(update, downdates, n_before_block),
        downdates=write_rows(effects.downdates, downdates, n_before_block),
        observed=write_rows(effects.observed, zero_after(observed, block.picks.count - n_before_block), n_before_block),
    )
    return replace(_with_picks(state, block.picks, effects), is_running=block.is_running)


@dataclasses.dataclass(frozen=True)
class _PoolUpdate:
    """The step after each round of the outermost loop, which brings the whole pool's variances up to date.

    Attributes:
        pool: the candidates.
        rows: their attributes.
        unmixed: the pool to make passes over. `unmixed.pool` has the same rows, with unmixed features if those are
            cheaper. `unmixed.basis` is then the basis whose matrix must be folded in, and is otherwise None.
        first_root: the root before any pick, from which the current root is recomputed.
        is_one_shortlist: whether the pool is so small that its shortlist holds every row.
    """

    pool: Pool
    rows: RowAttributes
    unmixed: UnmixedPool
    first_root: Root
    is_one_shortlist: bool

    def __call__(self, state: _State) -> _State:
        """Subtract the new picks if they are few. Recompute if they are many, or if the best row is below its floor."""
        pool = self.pool
        state = self.show_pool_to_criterion(state)
        if self.is_one_shortlist:
            # Such a pool stops with picks still to make only when its best row falls below its floor.
            should_recompute = state.is_running
        else:
            state = pool.branch(pool.call(_should_subtract, state), lambda: self._subtract(state), lambda: state)
            should_recompute = pool.call(_should_recompute, state, self.rows)
        return pool.branch(should_recompute, lambda: self._recompute(state), lambda: state)

    def show_pool_to_criterion(self, state: _State) -> _State:
        """Update the scorer for the next pick, if its criterion asks to see the whole pool first."""
        method_state = state.method_state
        if not looks_at_all_rows(method_state.effects.scorer.criterion):
            return state
        scorer = self.pool.call(
            scorer_among, method_state.effects.scorer, method_state.marginals, self.rows, state.picks, state.free
        )
        return _with_picks(state, state.picks, replace(method_state.effects, scorer=scorer))

    def _subtract(self, state: _State) -> _State:
        """Lower the pool's variances by the downdates of the picks that have not yet been applied to them."""
        method_state = state.method_state
        downdates = method_state.effects.downdates
        if self.unmixed.basis is not None:
            downdates = self.pool.call(_folded_downdates, self.unmixed.basis, downdates)
        backlog = Backlog(downdates, method_state.n_applied, state.picks.count, method_state.effects.plan)
        variance = apply_backlog(self.unmixed.pool, method_state.marginals.variance, backlog)
        return state.with_method_state(method_state.with_variance(variance, state.picks.count))

    def _recompute(self, state: _State) -> _State:
        """Make the root afresh, and compute the pool's variances and their floors from it."""
        method_state = state.method_state
        root, root_for_passes = self.pool.call(_fresh_roots, method_state.effects, self.first_root, self.unmixed.basis)
        variance, floor = self.unmixed.pool.map(_variances_and_floors, root_for_passes)
        marginals = replace(method_state.marginals, variance=variance, floor=floor)
        return state.with_method_state(
            _WeightBounds(marginals, replace(method_state.effects, root=root), state.picks.count)
        )


def _should_subtract(state: _State) -> Array:
    """Say whether the loop goes on, and the new picks are few enough to subtract.

    Recomputing the variances is more accurate, and costs as much as subtracting the root's `rescoring_cost` picks.
    """
    method_state = state.method_state
    most_subtracted = max(method_state.effects.root.rescoring_cost, _ALWAYS_SUBTRACTED)
    return state.is_running & (state.picks.count - method_state.n_applied <= most_subtracted)


def _should_recompute(state: _State, rows: RowAttributes, *, axes: Axes) -> Array:
    """Say whether the loop goes on, and either some picks are not yet applied or the best row is below its floor."""
    _, is_above_floor = _best_row(state, rows, axes)
    return state.is_running & ((state.method_state.n_applied < state.picks.count) | ~is_above_floor)


def _folded_downdates(basis: Factored, downdates: Array) -> Array:
    """Return the downdates as they apply to the basis's unmixed features."""
    return fold_matrix_into(basis, downdates.T).T


def _fresh_roots(effects: _PickEffects, first_root: Root, basis: Factored | None) -> tuple[Root, Root]:
    """Return the root without the rounding of its updates, and a copy with any basis's matrix folded in."""
    root = effects.root.recomputed(first_root, effects.observed)
    return root, folded_root(basis, root)


def _variances_and_floors(root: Root, chunk: Chunk) -> tuple[Array, Array]:
    """Return a chunk's variances, computed afresh from the root, and their floors."""
    variance = root.variances(chunk.phi)
    return variance, variance / allowed_fall(variance.dtype)
