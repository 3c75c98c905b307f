"""Look up a criterion's greedy method, and do what `score` and `select` need before and after calling it.

Before the method, the engine prepares the criterion and the belief, and checks the rows' costs and noise scales. After
it, the engine checks the scores and packs the result. None of this depends on where the pool is, or on the method.

A *job* is the caller's checked request, without the pool. A *problem* is a job that is prepared and bound to a pool. A
*plan* holds the block and shortlist sizes for one kind of processor, which `Processor` names. A job's *views* are its
beliefs, one for each output, behind an interface that is the same for a basis and for a kernel.

`rows` is a `RowAttributes`: the rows' indices, costs, noise scales and groups, without their inputs. A row's *noise
scale* multiplies the model's noise variance. A row is *eligible* if the caller's mask allows it. *Requirements* are the
constraints of a `Constrained` criterion, and a row's *chance* is its probability of satisfying them all, or of being
*feasible*. `pool.call(f, ...)` runs f as a program, and supplies any `axes`, the mesh axes that split the rows.
"""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_flagged_over_devices
from .._inference.precision import result_dtype
from .._linalg.algebra import epsilon
from .._linalg.root import zero_after
from .._runtime.devices import Axes, max_over_devices, sum_over_devices
from .._runtime.processor import Processor, for_processor
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from ..criteria import Criterion
from ..criteria._core import GreedyMethod, details_of, per_cost, prepared_for
from ..criteria._limits import chance_weights
from .beliefs.representations import OVER_KERNEL, OVER_WEIGHTS
from .job import Method, PoolProblem, Representation, SelectionJob, WeightsGivenLabels
from .methods.coverage import CoverageMethod
from .methods.dense_trace import DenseTraceMethod
from .methods.lazy_process import LazyProcessMethod
from .methods.lazy_weights import LazyWeightsMethod
from .methods.rescoring import RescoringProcessMethod, RescoringWeightsMethod
from .methods.thompson import ThompsonProcessMethod, ThompsonWeightsMethod
from .methods.trace import TraceMethod
from .picks import PickLimits, Picks, RowAttributes
from .plan import PLANS
from .pools.feature_spaces import FeatureSpace
from .pools.pool import Chunk, HeldPool, Pool, RowCount

# A criterion names its family of methods by its `greedy_method`. Each family has a method for each form of belief.
METHODS: dict[GreedyMethod, dict[Representation, Method]] = {
    GreedyMethod.BOUNDS: {OVER_WEIGHTS: LazyWeightsMethod(), OVER_KERNEL: LazyProcessMethod()},
    GreedyMethod.TRACE: {OVER_WEIGHTS: TraceMethod(), OVER_KERNEL: DenseTraceMethod()},
    GreedyMethod.CLUSTERS: {OVER_WEIGHTS: CoverageMethod(), OVER_KERNEL: CoverageMethod()},
    GreedyMethod.DRAWS: {OVER_WEIGHTS: ThompsonWeightsMethod(), OVER_KERNEL: ThompsonProcessMethod()},
    GreedyMethod.FUNCTION: {OVER_WEIGHTS: RescoringWeightsMethod(), OVER_KERNEL: RescoringProcessMethod()},
}

# Selection keeps a few vectors of m features for each pick, so the picks times the features have this maximum.
MAX_PICK_ENTRIES = 2**30
# `score` clips a log probability of feasibility at this, so that 1 / probability is finite in float32.
_LEAST_LOG_CHANCE = -80
# This finite stand-in for −inf is the best log probability on a device that has no eligible row.
_NO_LOG_CHANCE = -1e30


def method_for(criterion: Criterion, representation: Representation = OVER_WEIGHTS) -> Method:
    """Return the greedy method that the criterion names, for beliefs that are held in this way."""
    if criterion.greedy_method not in METHODS:
        # The method for plain functions is not one that a Criterion may ask for.
        choices = [name.value for name in METHODS if name is not GreedyMethod.FUNCTION]
        raise ValueError(f"Expected a greedy_method among {choices}; got {criterion.greedy_method!r}.")
    return METHODS[criterion.greedy_method][representation]


@pytree
class Selection:
    """The rows to label next.

    Attributes:
        indices: rows of the pool (the candidate set) in the order picked, (k,).
        scores: each pick's score when it was picked, (k,).
        ok: False after a fault under jit or vmap. The indices are then −1 and the scores NaN.
        count: the number of picks. It is k, unless a budget stops the picks early or a fault makes it 0. Outside jit
            the arrays have that length. Under jit they have length k, and the unused indices are −1 and scores 0.
    """

    indices: Array
    scores: Array
    ok: Array
    count: Array


class PreparedJob(NamedTuple):
    """The parts of a job that are worked out once, before any pass over the pool.

    Attributes:
        criterion: the criterion, prepared for this belief.
        feasibility: the job's requirements, prepared likewise, or None.
        weight_beliefs: each output's Gaussian over its weights, or an empty tuple for a belief with a kernel.
        space: the map from the pool's inputs to features.
        status: any fault in the belief.
    """

    criterion: Criterion
    feasibility: Criterion | None
    weight_beliefs: tuple[WeightsGivenLabels, ...]
    space: FeatureSpace
    status: Status

    def on_pool(
        self, job: SelectionJob, pool: Pool, rows: RowAttributes, eligible: Array, n_real: RowCount | None = None
    ) -> PoolProblem:
        """Bind the job that this was prepared from to a pool. The pool must have been made with `self.space`.

        `n_real` is the number of rows before the pool's padding, or None if it has none.
        """
        job = replace(job, criterion=self.criterion, feasibility=self.feasibility)
        return PoolProblem(job, self.weight_beliefs, pool, rows, eligible, self.status, n_real)


def prepare(job: SelectionJob, x: Array) -> PreparedJob:
    """Prepare the criterion and the beliefs for a pool whose rows have the shape and the type of those of x."""
    dtype = _working_dtype(job, x)
    first_row = job.cast_inputs(x[:1], dtype)
    criterion = prepared_for(job.criterion, job.view.belief, first_row)
    feasibility = None if job.feasibility is None else prepared_for(job.feasibility, job.view.belief, first_row)
    weight_beliefs, space, status = job.representation.prepare(job, x, dtype)
    return PreparedJob(criterion, feasibility, weight_beliefs, space, status)


def _working_dtype(job: SelectionJob, x: Array) -> np.dtype:
    """Return float64 if any belief in the job or in its criterion needs it, and otherwise the data's float type."""
    # `result_dtype` returns None unless some belief needs float64. Which dtype it returns does not matter here.
    if result_dtype(*job.views, job.criterion, job.feasibility):
        return np.dtype(float)
    return job.view.dtype(x)


def scores_of(problem: PoolProblem) -> tuple[Array, Status]:
    """Return each row's score as the first pick, (n,), and the first fault."""
    problem = _with_checked_rows(problem, n_needed=0)
    job, pool = problem.job, problem.pool
    scores, status = job.method.scores(problem)
    log_chances = None if job.feasibility is None else pool.map(_log_chances, job)
    return pool.call(_finish_scores, scores, log_chances, problem.status, status)


def selection_of(problem: PoolProblem, takes_whole_pool: bool = False) -> tuple[Selection, Status]:
    """Return the greedy picks, and the first fault.

    With `takes_whole_pool`, the method picks from all the rows directly and draws no shortlist of the best ones. That
    leaves a far smaller program to compile, and suits a small pool.
    """
    job, pool = problem.job, problem.pool
    if job.capacity * pool.space.m > MAX_PICK_ENTRIES:
        raise ValueError(
            f"k × features is {job.capacity:,} × {pool.space.m:,}; the limit is {MAX_PICK_ENTRIES:,}. "
            "Select in several batches."
        )
    problem = _with_checked_rows(problem, _count_rows_needed(job))
    if not job.makes_picks:
        return pool.call(_finish_selection, job.limits, Picks.empty(job.limits, pool.space.dtype), problem.status)

    def select_on(processor: Processor) -> tuple[Picks, Status]:
        return job.method.select(problem, dataclasses.replace(PLANS[processor], takes_whole_pool=takes_whole_pool))

    picks, status = for_processor(select_on)
    status = _check_underflow(problem, picks, status)
    return pool.call(_finish_selection, job.limits, picks, status)


def _count_rows_needed(job: SelectionJob) -> int:
    """Return how many rows must be eligible: none with a budget, at most one with repeats, and else one a pick."""
    if job.budget is not None:
        return 0
    if job.repeats:
        return min(job.capacity, 1)
    return job.n_wanted


def _with_checked_rows(problem: PoolProblem, n_needed: int) -> PoolProblem:
    """Return the problem with its costs and noise scales checked, and a fault if under `n_needed` rows are eligible.

    If the job has requirements, each row also gets a `chance_weight`, which multiplies its score.
    """
    pool, job = problem.pool, problem.job
    status, attributes = pool.call(_check_attributes, problem.status, problem.rows, problem.eligible, n_needed)
    if job.feasibility is not None:
        attributes["chance_weight"] = pool.call(_chance_weights, pool.map(_log_chances, job), problem.eligible)
    return dataclasses.replace(problem, status=status, rows=replace(problem.rows, **attributes))


def _check_attributes(
    status: Status, rows: RowAttributes, eligible: Array, n_needed: Array, *, axes: Axes
) -> tuple[Status, dict[str, Array]]:
    """Flag a cost or a noise scale that is not finite and positive, and then too few eligible rows.

    Return the status, and a dict of whichever of `cost` and `noise_scale` were given, with 1 in place of each bad
    value.
    """
    working_dtype = status.condition.dtype
    attributes = {}
    for name, fault in (("cost", Fault.COST_ROW), ("noise_scale", Fault.NOISE_ROW)):
        values = getattr(rows, name)
        if values is not None:
            values = values.astype(working_dtype)
            is_valid = jnp.isfinite(values) & (values > 0)
            status = status.flag_row(rows.first_index(eligible & ~is_valid, axes), fault)
            attributes[name] = jnp.where(is_valid, values, 1)
    n_eligible = sum_over_devices(eligible.sum(dtype=jnp.int32), axes)
    return status.flag(n_eligible < n_needed, Fault.TOO_FEW_ROWS, n_eligible), attributes


def _log_chances(job: SelectionJob, chunk: Chunk) -> Array:
    """Return each row's log probability of satisfying all the job's requirements."""
    x = job.cast_inputs(chunk.x, chunk.space.dtype)
    # `details_of` calls the criterion's `describe`, which for a `Feasibility` gives these log probabilities.
    return details_of(cast(Criterion, job.feasibility), job.view.belief, x)


def _chance_weights(log_chances: Array, eligible: Array, *, axes: Axes) -> Array:
    """Return a multiplier for each row's score, from its chance divided by the best eligible row's chance."""
    max_log_chance = max_over_devices(log_chances.max(where=eligible, initial=_NO_LOG_CHANCE), axes)
    return chance_weights(log_chances, max_log_chance)


def _finish_scores(
    scores: Array, log_chances: Array | None, inputs_status: Status, method_status: Status, *, axes: Axes
) -> tuple[Array, Status]:
    """Scale the scores by any probabilities of feasibility, and flag the first NaN. After a fault all are NaN."""
    if log_chances is not None:
        # With a cost of 1 / probability, a positive score is multiplied by the probability and a negative score is
        # divided by it. So an improbable row loses in either case.
        scores = per_cost(scores, jnp.exp(-log_chances.clip(_LEAST_LOG_CHANCE)))
    status = inputs_status.then(method_status)
    status = status.flag_row(first_flagged_over_devices(jnp.isnan(scores), axes), Fault.CRITERION_ROW)
    return status.poison(scores), status


def _check_underflow(problem: PoolProblem, picks: Picks, status: Status) -> Status:
    """Flag an underflow if every pick's score is too small to compare, and the first pick's features are tiny."""
    pool = problem.pool
    position, is_here, have_vanished = pool.call(_inspect_picks, picks, problem.rows)

    def check_first_pick() -> Status:
        return pool.call(_flag_tiny_features, status, pool.take(position), is_here)

    return pool.branch(have_vanished, check_first_pick, lambda: status)


def _inspect_picks(picks: Picks, rows: RowAttributes) -> tuple[Array, Array, Array]:
    """Return the first pick's position, (1,), whether it is on this device, and whether all picks have tiny scores."""
    first_index = picks.indices[0]
    position = rows.position_of(first_index)[None]
    float_info = jnp.finfo(picks.scores.dtype)
    # Below this size, the last digits of a score are lost to underflow.
    least_accurate_score = float_info.tiny / float_info.eps
    are_tiny = jnp.abs(zero_after(picks.scores, picks.count)).max() < least_accurate_score
    is_here = rows.ids[position][0] == first_index
    return position, is_here, are_tiny & (picks.count > 0)


def _flag_tiny_features(status: Status, first_pick: HeldPool, is_here: Array, *, axes: Axes) -> Status:
    """Flag an underflow if the first pick's features are all below √eps. If all are zero, they rightly score zero."""
    largest = max_over_devices(jnp.where(is_here, first_pick.space.largest_feature(first_pick.x), 0), axes)
    return status.flag((largest > 0) & (largest < epsilon(largest) ** 0.5), Fault.UNDERFLOW)


def _finish_selection(limits: PickLimits, picks: Picks, status: Status) -> tuple[Selection, Status]:
    """Pack the picks as a `Selection`. Flag a NaN score or, if there is no budget, a quota that left too few picks."""
    is_made = jnp.arange(limits.capacity, dtype=jnp.int32) < picks.count
    indices = jnp.where(is_made, picks.indices[: limits.capacity], -1)
    scores = jnp.where(is_made, picks.scores[: limits.capacity], 0)
    if limits.capacity > 0:
        status = status.flag(jnp.isnan(scores).any(), Fault.CRITERION_ROW, indices[jnp.isnan(scores).argmax()])
    if limits.per_group is not None and limits.budget is None:
        status = status.flag(picks.count < limits.n_wanted, Fault.QUOTA, picks.count)
    count = jnp.where(status.ok, picks.count, 0)
    return Selection(jnp.where(status.ok, indices, -1), status.poison(scores), status.ok, count), status
