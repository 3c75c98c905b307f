"""Greedy selection on a Gaussian process from a small pool, by the pool's dense posterior covariance Σ.

Every row's variance is kept exact, so no bounds are needed, and the *shortlist* that picks are made from is the whole
pool. Observing row j turns Σ into Σ − uuᵀ, where u = Σⱼ / √(Σⱼⱼ + noise) is the pick's *downdate*. `pick_a_block` makes
a series of picks, a *block*, and only stores their downdates. One matrix product then applies them all to Σ. A pick
reads only its own row of Σ, so for at most `FEW_PICKS` picks by marginals, Σ is never formed.

There are two steps, which are compiled separately unless the whole selection is traced as one function. The first
computes Σ. The second makes the picks from Σ alone, so it serves any kernel and any number of labels without being
compiled again.

This module has the loop over blocks. It also has the shortlist for criteria that score each row from its *marginal*,
its own mean and variance, which `lazy_process` uses too. `dense_trace` has the shortlist for `IOptimal`.

`rows` holds the rows' attributes, such as their indices and costs. A row is *eligible* if the caller's mask allows it,
and *free* if, besides, no pick or full quota has used it up. A `Scorer` is the criterion as the picks so far have left
it. `pool.call_optimised` runs a function as a compiled step, and supplies the mesh `axes` that split the pool.
"""

from typing import Any, NamedTuple, Protocol, Self, cast

from jax import Array, lax

from ..._inference.process.function_space import FunctionSpace
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..beliefs.covariance import CovarianceDowndates, DenseCovariance, covariance_on_demand, dense_covariance
from ..beliefs.process import ProcessMoments
from ..job import PoolProblem, SelectionJob
from ..loop import LoopState, before_first_round, can_pick
from ..picks import PickLimits, Picks, RowAttributes, flag_bad_variances, rows_at
from ..plan import FEW_PICKS, BlockPlan
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, HeldPool
from .block import JointGaussian, pick_a_block
from .marginals import Marginals, Scorer, details_at, marginals_of, scorer_for


class DenseShortlist(JointGaussian[Any], Protocol):
    """A `JointGaussian` with a dense covariance, which lasts from one block of picks to the next."""

    def for_block(self, scorer: Scorer, rows: RowAttributes, picks: Picks, free: Array, block_size: int) -> Self:
        """Return the shortlist with whatever the next block needs worked out."""

    def after(self, downdates: Any) -> Self:
        """Return the shortlist with a block's downdates applied to its covariance."""

    def check_variances(self, status: Status) -> Status:
        """Flag a variance that shows the kernel to be indefinite, and record a condition number in the status."""


class DensePool(NamedTuple):
    """A whole pool as one shortlist, with the scorer for the first pick, and any fault found in computing Σ."""

    shortlist: DenseShortlist
    scorer: Scorer
    status: Status


@pytree
class MarginalShortlist:
    """A `DenseShortlist` for a criterion that scores each row from its own mean and variance.

    Attributes:
        first_marginals: the marginals that the rows came with. Their variances are ignored, and read from `covariance`
            instead.
        covariance: the rows' covariance at the start of the block.
    """

    first_marginals: Marginals
    covariance: DenseCovariance

    def for_block(self, scorer: Scorer, rows: RowAttributes, picks: Picks, free: Array, block_size: int) -> Self:
        """Return the shortlist as it is, since a block needs nothing more."""
        return self

    def no_downdates(self, block_size: int) -> CovarianceDowndates:
        """Return the downdates before the first pick of a block."""
        return self.covariance.no_downdates(block_size)

    def marginals(self, downdates: CovarianceDowndates) -> Marginals:
        """Return the rows' marginals, with the variances that these downdates leave."""
        return replace(self.first_marginals, variance=self.covariance.variances(downdates))

    def can_observe(self, downdates: CovarianceDowndates, position: Array) -> bool:
        """Allow any row, since every row of Σ can be read."""
        return True

    def observing(
        self, downdates: CovarianceDowndates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[CovarianceDowndates, Marginals]:
        """Add this row's downdate as number `slot` of the block, if it `is_picked`.

        Return the downdates, and the row's marginals from before.
        """
        new_downdates, _ = self.covariance.observing(downdates, position, slot, is_picked)
        return new_downdates, rows_at(self.marginals(downdates), position[None])

    def after(self, downdates: CovarianceDowndates) -> Self:
        """Return the shortlist with a block's downdates applied to Σ."""
        return replace(self, covariance=self.covariance.after(downdates))

    def check_variances(self, status: Status) -> Status:
        """Flag a variance that shows the kernel to be indefinite, and record a condition number in the status."""
        return self.covariance.check_variances(status)


def process_scorer(job: SelectionJob, moments: ProcessMoments, space: FeatureSpace) -> Scorer:
    """Return the scorer for the first pick, given the process's moments with the pending rows observed."""
    predictor = moments.predictor
    # The marginals' means leave out the prior's constant mean.
    return scorer_for(
        job, predictor.constant_mean, predictor.noise, lambda x: marginals_of((job, moments), Chunk(space, x))
    )


def makes_few_picks(job: SelectionJob) -> bool:
    """Say whether `select_by_marginals` would make the job's picks without forming Σ."""
    return job.capacity <= FEW_PICKS


def select_by_marginals(problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
    """Make the picks from a small pool, for a criterion that scores each row from its own mean and variance."""
    job, pool = problem.job, problem.pool
    held_pool = problem.first_rows(len(pool))  # These are all of this device's rows.
    dense = pool.call_optimised(_dense_marginals, job, held_pool, problem.rows, problem.eligible)
    if not makes_few_picks(job):
        return select_in_blocks(problem, plan, dense)
    arguments = dense, job.limits, problem.rows, problem.eligible, problem.status
    return pool.call_optimised(_pick_one_block, *arguments, plan=replace(plan, block_size=job.capacity))


def select_in_blocks(problem: PoolProblem, plan: BlockPlan, dense: DensePool) -> tuple[Picks, Status]:
    """Make all the job's picks from a pool whose dense covariance is at hand."""
    job = problem.job
    arguments = dense, job.limits, problem.rows, problem.eligible, problem.status
    return problem.pool.call_optimised(_pick_many_blocks, *arguments, plan=plan.for_dense_picks(job.capacity))


def _dense_marginals(
    job: SelectionJob, pool: HeldPool, rows: RowAttributes, eligible: Array, *, axes: Axes
) -> DensePool:
    """Gather every device's rows, and compute their means and their covariance given the pending rows.

    For a few picks only the variances are computed, and a row of Σ is left until a pick reads it.
    """
    x, rows, eligible = all_gather((pool.x, rows, eligible), axes)
    predictor = cast(FunctionSpace, job.view).predictor(x, pool.space.dtype)
    noise = rows.noise_variances(predictor.noise)
    if makes_few_picks(job):
        # `n_rows` is how many variances will be asked for, which affects only the speed.
        moments, status = ProcessMoments.given_pending(predictor, job.pending, x, n_rows=len(x))
        covariance, means = covariance_on_demand(moments, x, noise)
    else:
        moments, status = ProcessMoments.given_pending(predictor, job.pending, x)
        covariance, _ = dense_covariance(moments, x, noise)
        means, _ = moments.at(Chunk(pool.space, x))
    status = flag_bad_variances(status, rows, eligible, covariance.variance, axes=())
    status = status.then(moments.check_symmetry(x, eligible))
    # The details are whatever the criterion's `describe` computes from the inputs.
    marginals = Marginals(means, covariance.variance, details_at(job, x, pool.space.dtype))
    return DensePool(MarginalShortlist(marginals, covariance), process_scorer(job, moments, pool.space), status)


def _first_state(
    dense: DensePool, limits: PickLimits, rows: RowAttributes, eligible: Array, status: Status, axes: Axes
) -> tuple[RowAttributes, LoopState[Scorer]]:
    """Return the attributes of every device's rows, and the loop's state for them before the first pick."""
    rows, free = all_gather((rows, eligible), axes)
    picks, status, is_running = before_first_round(limits, rows, free, status, dense.status, axes=())
    return rows, LoopState(picks, free, dense.scorer, status, is_running)


def _pick_one_block(
    dense: DensePool,
    limits: PickLimits,
    rows: RowAttributes,
    eligible: Array,
    status: Status,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> tuple[Picks, Status]:
    """Make all the picks as one block, whose downdates need never be applied to Σ."""
    rows, state = _first_state(dense, limits, rows, eligible, status, axes)
    shortlist = cast(MarginalShortlist, dense.shortlist)
    # No row is outside the shortlist, so there is no outside bound. The pick that is made at the present count, the
    # block's first, is certain to be the greedy one, so it skips the tests that can end a block.
    block = pick_a_block(shortlist, rows, state, plan, best_bound_outside=None, n_picks_when_certain=state.picks.count)
    with_final_variances = replace(shortlist.covariance, variance=block.downdates.variance)
    return block.picks, with_final_variances.check_variances(state.status)


_DenseState = LoopState[tuple[DenseShortlist, Scorer]]


def _pick_many_blocks(
    dense: DensePool,
    limits: PickLimits,
    rows: RowAttributes,
    eligible: Array,
    status: Status,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> tuple[Picks, Status]:
    """Make the picks a block at a time, and apply each block's downdates to Σ. Every device makes the same picks."""
    rows, first = _first_state(dense, limits, rows, eligible, status, axes)
    status = first.status

    def one_block(state: _DenseState) -> _DenseState:
        shortlist, scorer = state.method_state
        shortlist = shortlist.for_block(scorer, rows, state.picks, state.free, plan.block_size)
        block = pick_a_block(
            shortlist,
            rows,
            state.with_method_state(scorer),
            plan,
            best_bound_outside=None,
            n_picks_when_certain=state.picks.count,
        )
        is_running = can_pick(block.picks, rows, block.free, status, axes=())
        return LoopState(block.picks, block.free, (shortlist.after(block.downdates), block.scorer), status, is_running)

    last = lax.while_loop(
        lambda state: state.is_running, one_block, first.with_method_state((dense.shortlist, dense.scorer))
    )
    shortlist, _ = last.method_state
    return last.picks, shortlist.check_variances(status)
