"""What `score` and `select` do with any pool, before and after the criterion's method."""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_bad_row
from .._inference.precision import result_dtype
from .._inference.weights.weight_space import WeightSpace
from .._linalg.algebra import epsilon
from .._linalg.root import zero_after
from .._runtime.devices import Axes, max_over_devices, sum_over_devices
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import for_target
from ..basis import Concat, Identity
from ..basis._core import prepare_basis
from ..criteria import Criterion
from ..criteria._core import details_of, per_cost, prepared_for
from ..criteria._limits import chance_weights
from ..kernels._core import PreparedKernel
from .job import Job, Method, Prior, Task, no_picks
from .methods.coverage import BY_CLUSTERS
from .methods.dense_process import BY_TARGETS
from .methods.lazy_process import BY_LAZY_BOUNDS
from .methods.lazy_weights import BY_BOUNDS
from .methods.rescoring import BY_RESCORING
from .methods.thompson import BY_DRAWS
from .methods.trace import BY_TRACE
from .picks import Picks, RowAttributes
from .plan import PLANS, BlockPlan
from .pools.feature_spaces import FeatureSpace, KernelSpace
from .pools.pool import Chunk, HeldPool, Pool

METHODS = {"bounds": BY_BOUNDS, "trace": BY_TRACE, "clusters": BY_CLUSTERS, "draws": BY_DRAWS, "function": BY_RESCORING}
_FOR_KERNELS = METHODS | {"bounds": BY_LAZY_BOUNDS, "trace": BY_TARGETS}

# Selection keeps a few m-vectors per pick.
MAX_PICK_ENTRIES = 2**30


def method_for(criterion: Criterion, has_kernel: bool = False) -> Method:
    if criterion.greedy_method not in METHODS:
        raise ValueError(f"Expected a greedy_method among {list(METHODS)[:-1]}; got {criterion.greedy_method!r}.")
    return (_FOR_KERNELS if has_kernel else METHODS)[criterion.greedy_method]


def method_of(job: Job) -> Method:
    return method_for(job.criterion, job.belief.model.has_kernel)


@pytree
class Selection:
    """The rows to label next.

    Attributes:
        indices: rows of the pool in the order picked, (k,).
        scores: each pick's score when it was picked, (k,).
        ok: False after a fault under jit or vmap. The indices are then −1 and the scores NaN.
        count: the number of picks, which only a budget makes less than k. Outside jit the arrays have that length.
            Inside, the indices end in −1 and the scores in 0.
    """

    indices: Array
    scores: Array
    ok: Array
    count: Array


class Preparation(NamedTuple):
    """What is worked out before any row of the pool is read."""

    criterion: Criterion
    chance: Criterion | None
    priors: tuple[Prior, ...]
    space: FeatureSpace
    status: Status

    def task(self, job: Job, pool: Pool, rows: RowAttributes, eligible: Array, n_real: Array | None = None) -> Task:
        job = replace(job, criterion=self.criterion, chance=self.chance)
        return Task(job, self.priors, pool, rows, eligible, self.status, n_real)


def dtype_of(job: Job, x: Array) -> np.dtype:
    return np.dtype(float) if result_dtype(*job.beliefs, job.criterion, job.chance) else job.belief.dtype(x)


def prepare(job: Job, x: Array) -> Preparation:
    """For a pool with rows like these. The features of several beliefs go side by side."""
    dtype = dtype_of(job, x)
    like = job.cast_inputs(x[:1], dtype)
    criterion = prepared_for(job.criterion, job.belief.belief, like)
    chance = None if job.chance is None else prepared_for(job.chance, job.belief.belief, like)
    if job.belief.model.has_kernel:
        predictor = job.belief.predictor(x)
        kernel = PreparedKernel.of(job.belief.model.kernel, dtype)
        status = Status.clean(dtype).flag(~predictor.status.ok, predictor.status.fault)
        inputs = KernelSpace(Identity(), predictor.row_size, dtype, kernel, x.shape[1:])
        return Preparation(criterion, chance, (), inputs, status)
    priors = []
    for belief in cast(tuple[WeightSpace, ...], job.beliefs):
        weights = belief.weights(x, dtype)
        priors.append(Prior(weights, FeatureSpace(prepare_basis(belief.basis, dtype), len(weights.mean), dtype)))
    space = priors[0].space
    if len(priors) > 1:
        joint = prepare_basis(Concat(*(prior.space.basis for prior in priors)), dtype)
        space = FeatureSpace(joint, sum(prior.space.m for prior in priors), dtype)
    return Preparation(criterion, chance, tuple(priors), space, priors[0].weights.status)


def _sound_rows(
    status: Status, rows: RowAttributes, eligible: Array, needed: Array, *, axes: Axes
) -> tuple[Status, dict[str, Array]]:
    """Any fault in what was said about the rows, and the costs and noise scales in the working precision."""
    sound = {}
    for name, fault in (("cost", Fault.COST_ROW), ("noise_scale", Fault.NOISE_ROW)):
        if (values := getattr(rows, name)) is not None:
            values = values.astype(status.condition.dtype)
            is_sound = jnp.isfinite(values) & (values > 0)
            status = status.flag_row(rows.first(eligible & ~is_sound, axes), fault)
            sound[name] = jnp.where(is_sound, values, 1)
    count = sum_over_devices(eligible.sum(dtype=jnp.int32), axes)
    return status.flag(count < needed, Fault.TOO_FEW_ROWS, count), sound


def _log_chances(job: Job, chunk: Chunk) -> Array:
    return details_of(cast(Criterion, job.chance), job.belief.belief, job.cast_inputs(chunk.x, chunk.space.dtype))


def _weights(log_chances: Array, eligible: Array, *, axes: Axes) -> Array:
    return chance_weights(log_chances, max_over_devices(log_chances.max(where=eligible, initial=-1e30), axes))


def _checked(task: Task, needed: Array | int) -> Task:
    pool, job = task.pool, task.job
    status, sound = pool.call(_sound_rows, task.status, task.rows, task.eligible, needed)
    if job.chance is not None:
        sound["weight"] = pool.call(_weights, pool.map(_log_chances, job), task.eligible)
    return dataclasses.replace(task, status=status, rows=replace(task.rows, **sound))


def scores_of(task: Task) -> tuple[Array, Status]:
    task = _checked(task, 0)
    scores, status = method_of(task.job).scores(task)
    log_chances = None if task.job.chance is None else task.pool.map(_log_chances, task.job)
    return task.pool.call(_finished_scores, scores, log_chances, task.status, status)


def _finished_scores(
    scores: Array, log_chances: Array | None, first: Status, later: Status, *, axes: Axes
) -> tuple[Array, Status]:
    scores = scores if log_chances is None else per_cost(scores, jnp.exp(-log_chances.clip(-80)))
    status = first.then(later)
    status = status.flag_row(first_bad_row(jnp.isnan(scores), axes), Fault.CRITERION_ROW)
    return status.poison(scores), status


def selection_of(task: Task, whole: bool = False) -> tuple[Selection, Status]:
    """With `whole`, the pool is its own shortlist, which makes a far smaller program."""
    job, pool = task.job, task.pool
    if job.k * pool.space.m > MAX_PICK_ENTRIES:
        raise ValueError(
            f"k × features is {job.k:,} × {pool.space.m:,}; the limit is {MAX_PICK_ENTRIES:,}. "
            "Select in several batches."
        )
    needed = 0 if job.budget is not None else min(job.k, 1) if job.repeats else job.most
    task = _checked(task, needed)

    def picked(plan: BlockPlan) -> tuple[Picks, Status]:
        state = method_of(job).select(task, dataclasses.replace(plan, whole=whole))
        return state.picks, state.status

    if job.k == 0:
        return pool.call(_finished, task.limits, no_picks(job, pool.space.dtype), task.status)
    picks, status = for_target(lambda target: picked(PLANS[target]))
    position, is_here, has_vanished = pool.call(_first_pick, picks, task.rows)
    status = pool.branch(
        has_vanished, lambda: pool.call(_underflow, status, pool.take(position), is_here), lambda: status
    )
    return pool.call(_finished, task.limits, picks, status)


def _first_pick(picks: Picks, rows: RowAttributes) -> tuple[Array, Array, Array]:
    """Its position, whether it is on this device, and whether all the scores are too small to compare."""
    position = rows.position_of(picks.indices[0])[None]
    limits = jnp.finfo(picks.scores.dtype)
    has_vanished = jnp.abs(zero_after(picks.scores, picks.count)).max() < limits.tiny / limits.eps
    return position, rows.ids[position][0] == picks.indices[0], has_vanished & (picks.count > 0)


def _underflow(status: Status, first: HeldPool, is_here: Array, *, axes: Axes) -> Status:
    size = max_over_devices(jnp.where(is_here, first.space.largest_feature(first.x), 0), axes)
    return status.flag((size > 0) & (size < epsilon(size) ** 0.5), Fault.UNDERFLOW)


def _finished(job: Job, picks: Picks, status: Status) -> tuple[Selection, Status]:
    is_made = jnp.arange(job.k, dtype=jnp.int32) < picks.count
    indices = jnp.where(is_made, picks.indices[: job.k], -1)
    scores = jnp.where(is_made, picks.scores[: job.k], 0)
    if job.k:
        status = status.flag(jnp.isnan(scores).any(), Fault.CRITERION_ROW, indices[jnp.isnan(scores).argmax()])
    if job.per_group is not None and job.budget is None:
        status = status.flag(picks.count < job.most, Fault.QUOTA, picks.count)
    count = jnp.where(status.ok, picks.count, 0)
    return Selection(jnp.where(status.ok, indices, -1), status.poison(scores), status.ok, count), status
