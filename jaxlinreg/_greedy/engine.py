"""What `score` and `select` do with any pool, before and after the criterion's method."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import epsilon
from .._linalg.root import only_first
from .._regression.beliefs import dtype_of, unpacked, weights_for
from .._runtime.chunks import first_bad_row
from .._runtime.devices import Axes, largest, total
from .._runtime.pytree import pytree, replace
from .._runtime.status import Fault, Status
from .._runtime.target import for_target
from .._runtime.usercode import watched
from ..basis import Concat
from ..basis._core import prepared
from ..criteria import Criterion
from .bounds import BY_BOUNDS
from .coverage import BY_CLUSTERS
from .draws import BY_DRAWS
from .job import Job, Method, Prior, Task, no_picks
from .picks import Picks, Rows
from .plan import PLANS, BlockPlan
from .pool import FeatureSpace, HeldPool
from .rescoring import BY_RESCORING
from .trace import BY_TRACE

METHODS = {"bounds": BY_BOUNDS, "trace": BY_TRACE, "clusters": BY_CLUSTERS, "draws": BY_DRAWS, "function": BY_RESCORING}
# Selection keeps a few m-vectors per pick.
MAX_PICK_ENTRIES = 2**30


def method_of(criterion: Criterion) -> Method:
    if criterion.greedy_method not in METHODS:
        raise ValueError(f"Expected a greedy_method among {list(METHODS)[:-1]}; got {criterion.greedy_method!r}.")
    return METHODS[criterion.greedy_method]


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
    count: Array = None  # type: ignore[assignment]


def prepare(job: Job, x: Array) -> tuple[Job, tuple[Prior, ...], FeatureSpace]:
    """For a pool with rows like these: the job, its beliefs, and all their features side by side."""
    dtype = dtype_of(job.belief, x)
    like = job.belief.basis.cast_inputs(x[:1], dtype)
    job = replace(job, criterion=watched(type(job.criterion).prepared_for, job.criterion, unpacked(job.belief), like))
    priors = []
    for belief in job.beliefs:
        weights = weights_for(belief, x, dtype)
        priors.append(Prior(weights, FeatureSpace(prepared(belief.basis, dtype), len(weights.mean), dtype)))
    if len(priors) == 1:
        return job, tuple(priors), priors[0].space
    joint = prepared(Concat(*(prior.space.basis for prior in priors)), dtype)
    return job, tuple(priors), FeatureSpace(joint, sum(prior.space.m for prior in priors), dtype)


def _sound_rows(
    status: Status, rows: Rows, eligible: Array, *, axes: Axes, needed: int
) -> tuple[Status, dict[str, Array]]:
    """Any fault in what was said about the rows, and the costs and noise scales in the working precision."""
    sound = {}
    for name, fault in (("cost", Fault.COST_ROW), ("noise_scale", Fault.NOISE_ROW)):
        if (values := getattr(rows, name)) is not None:
            values = values.astype(status.condition.dtype)
            is_sound = jnp.isfinite(values) & (values > 0)
            status = status.flag_row(rows.first(eligible & ~is_sound, axes), fault)
            sound[name] = jnp.where(is_sound, values, 1)
    count = total(eligible.sum(dtype=jnp.int32), axes)
    return status.flag(count < needed, Fault.TOO_FEW_ROWS, count), sound


def _checked(task: Task, needed: int) -> Task:
    first, *others = task.priors
    status, sound = task.pool.call(_sound_rows, first.weights.status, task.rows, task.eligible, needed=needed)
    first = replace(first, weights=replace(first.weights, status=status))
    return dataclasses.replace(task, priors=(first, *others), rows=replace(task.rows, **sound))


def scores_of(task: Task) -> tuple[Array, Status]:
    return task.pool.call(_finished_scores, *method_of(task.job.criterion).scores(_checked(task, 0)))


def _finished_scores(scores: Array, status: Status, *, axes: Axes) -> tuple[Array, Status]:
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
    needed = 0 if job.budget is not None else min(job.k, 1) if job.repeats else job.k
    task = _checked(task, needed)

    def picked(plan: BlockPlan) -> tuple[Picks, Status]:
        state = method_of(job.criterion).select(task, dataclasses.replace(plan, whole=whole))
        return state.picks, state.status

    if job.k == 0:
        return pool.call(_finished, job, no_picks(job, pool.space.dtype), task.prior.weights.status)
    picks, status = for_target(lambda target: picked(PLANS[target]))
    position, is_here, has_vanished = pool.call(_first_pick, picks, task.rows)
    status = pool.branch(
        has_vanished, lambda: pool.call(_underflow, status, pool.take(position), is_here), lambda: status
    )
    return pool.call(_finished, job, picks, status)


def _first_pick(picks: Picks, rows: Rows) -> tuple[Array, Array, Array]:
    """Its position, whether it is on this device, and whether all the scores are too small to compare."""
    position = rows.position_of(picks.indices[0])[None]
    limits = jnp.finfo(picks.scores.dtype)
    has_vanished = jnp.abs(only_first(picks.scores, picks.count)).max() < limits.tiny / limits.eps
    return position, rows.ids[position][0] == picks.indices[0], has_vanished & (picks.count > 0)


def _underflow(status: Status, first: HeldPool, is_here: Array, *, axes: Axes) -> Status:
    size = largest(jnp.where(is_here, jnp.abs(first.space.features(first.x)).max(), 0), axes)
    return status.flag((size > 0) & (size < epsilon(size) ** 0.5), Fault.UNDERFLOW)


def _finished(job: Job, picks: Picks, status: Status) -> tuple[Selection, Status]:
    is_made = jnp.arange(job.k, dtype=jnp.int32) < picks.count
    indices = jnp.where(is_made, picks.indices[: job.k], -1)
    scores = jnp.where(is_made, picks.scores[: job.k], 0)
    if job.k:
        status = status.flag(jnp.isnan(scores).any(), Fault.CRITERION_ROW, indices[jnp.isnan(scores).argmax()])
    if job.per_group is not None and job.budget is None:
        status = status.flag(picks.count < job.k, Fault.QUOTA, picks.count)
    count = jnp.where(status.ok, picks.count, 0)
    return Selection(jnp.where(status.ok, indices, -1), status.poison(scores), status.ok, count), status
