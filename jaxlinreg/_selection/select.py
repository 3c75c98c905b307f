"""score and select, and the three ways to run the engine: as one program, from the host, and from disk."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_array, is_sparse
from .._arrays.padding import first_rows, padded, real_row_mask, worth_padding
from .._arrays.passes import load, rows_per_chunk
from .._arrays.sources import Source
from .._components.component import read_inputs
from .._components.reading import source_of
from .._inference.beliefs import Belief, component_of
from .._inference.precision import in_its_precision
from .._inference.weights.weight_space import WeightSpace
from .._linalg.root import MANY_FEATURES
from .._runtime.devices import PASS_WEIGHT, Axes, is_sharded, row_numbers, run_program
from .._runtime.no_derivative import without_derivative
from .._runtime.progress import Counter, stage, tick
from .._runtime.pytree import replace
from .._runtime.status import Status
from .._runtime.target import Target, is_staging, target_of, tracing_for
from .._runtime.types import ArrayLike, Table
from ..basis._core import count_features
from ..criteria import Variance
from ..criteria._core import CriterionLike
from .engine import Selection, method_of, prepare, scores_of, selection_of
from .job import Job, Task
from .methods.dense_process import DENSE_ROWS, makes_few_picks
from .picks import RowAttributes
from .pools.disk import SHORTLIST_CHUNKS, DiskPool
from .pools.feature_spaces import FeatureSpace
from .pools.host_driven import DrivenPool
from .pools.pool import HeldPool, Pool
from .request import UNDERIVED_SCORES, PerRow, as_job, delivered, warn_if_batch_outgrows_model, with_limits

T = TypeVar("T")
# Up to this many rows times features, a pool is its own shortlist.
_SMALL_ENTRIES = 5 * 2**20


@in_its_precision
def score(
    belief: Belief,
    pool: Table,
    *,
    criterion: CriterionLike = Variance(),
    pending: Table | None = None,
    noise_scale: ArrayLike | None = None,
) -> Array:
    """Score each row of the pool as the next to label. Returns (n,).

    Args:
        belief: a Model, a Posterior or a Process.
        pool: the candidates' inputs, (n, d) or (n,).
        criterion: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
    """
    x = _read(belief, pool)
    job = as_job(belief, x, criterion, pending)
    per_row = PerRow.of(pool, x.shape[0], noise_scale=noise_scale)
    if isinstance(x, Source):
        return score_source(job, x, per_row, None, Counter())
    real, rows = _padded(job, x, per_row)
    job = _sharing_targets(job, rows[0])
    scores, status = run_program(_score, (job, real), rows, per_row=True, work=PASS_WEIGHT * job.belief.work(x))
    status.report(name="pending")
    return first_rows(scores, len(x))


@in_its_precision
def select(
    belief: Belief,
    pool: Table,
    k: int,
    *,
    criterion: CriterionLike = Variance(),
    pending: Table | None = None,
    mask: ArrayLike | None = None,
    replace: bool = False,
    noise_scale: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
) -> Selection:
    """Pick k rows of the pool greedily: each has the best score given the belief, `pending` and the picks before it.

    Scores that are equal to rounding go to the lowest index.

    Args:
        belief: a Model, a Posterior or a Process.
        pool: the candidates' inputs, (n, d) or (n,). A sparse matrix is read in chunks.
        k: the number of picks, or with a budget the most. It is static under jit.
        criterion: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d). They count as earlier picks.
        mask: True where a row is eligible, (n,).
        replace: whether a row may be picked again. It is static under jit.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
        cost: what each row costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar. Each pick is the best that still fits.
        groups: each row's group, (n,). Under jit they are 32-bit integers.
        per_group: the most picks from any one group. Pending rows do not count.

    >>> model = jlr.Model(jlr.basis.Identity(), alpha=1.0, beta=100.0)
    >>> jlr.select(model, [[3.0, 0.0], [3.0, 0.0], [0.0, 1.0]], 2).indices.tolist()
    [0, 2]
    """
    x = _read(belief, pool)
    n = x.shape[0]
    per_row = PerRow.of(pool, n, mask, cost, noise_scale, groups)
    job = as_job(belief, x, criterion, pending, per_row.mask, k)
    job = with_limits(job, n, k, per_row, replace, budget, per_group)
    warn_if_batch_outgrows_model(job, n)
    if isinstance(x, Source):
        return select_source(job, x, per_row, None, Counter())
    selection = select_held(job, x, per_row)
    if not is_staging():
        return selection
    return dataclasses.replace(
        selection, scores=without_derivative(selection.scores, (job, x, per_row), UNDERIVED_SCORES)
    )


def _read(belief: Belief, pool: Table) -> Array | Source:
    component = component_of(belief)
    return source_of(component, pool, "pool") if is_sparse(pool) else read_inputs(component, pool, "pool")


def _padded(job: Job, x: Array, per_row: PerRow) -> tuple[np.int32 | None, tuple[Array, PerRow]]:
    """The number of real rows if some are padding, and the arrays over rows."""
    if not (method_of(job).pads_pool and worth_padding(x, job, per_row)):
        return None, (x, per_row)
    mask = real_row_mask(len(x)) if per_row.mask is None else padded(per_row.mask, False)
    return np.int32(len(x)), (padded(x), replace(padded(per_row), mask=mask))


def _sharing_targets(job: Job, x: Array) -> Job:
    """Weighted targets that are the pool's own rows need no covariance of their own."""
    if (
        not job.belief.model.has_kernel
        or getattr(job.criterion, "weights", None) is None
        or is_staging()
        or is_sharded(x)
    ):
        return job
    is_pool = job.criterion.greedy_method == "trace" and np.array_equal(job.criterion.targets, x, equal_nan=True)
    return replace(job, criterion=job.criterion.replace(targets=None)) if is_pool else job


def _is_small(job: Job, x: Array) -> bool:
    """Whether all the work is best made one small program.

    For a process on a CPU, many picks are a program apart, which need not be compiled again as the labels grow.
    """
    if job.belief.model.has_kernel:
        return len(x) <= DENSE_ROWS and (makes_few_picks(job) or target_of((job, x)) is Target.ACCELERATOR)
    m = sum(count_features(belief.model.basis, x, belief.dtype(x)) for belief in job.beliefs)
    return len(x) * max(m, 1024) <= _SMALL_ENTRIES


def _with_room_for_labels(belief: WeightSpace) -> WeightSpace:
    """Rows of zeros change nothing, and let a small campaign keep one program while its labels grow."""
    if belief.rows is None or len(belief.rows[1]) >= MANY_FEATURES // 2:
        return belief
    alpha, rows = belief.rows
    return replace(belief, rows=(alpha, padded(rows, 0, at_least=MANY_FEATURES // 2)))


def select_held(job: Job, x: Array, per_row: PerRow) -> Selection:
    work = job.belief.work(x, picks=job.most)
    if job.belief.model.has_kernel and len(x) <= DENSE_ROWS:
        work *= PASS_WEIGHT
    real, (x, padded_rows) = _padded(job, x, per_row)
    job = _sharing_targets(job, x)
    if is_staging() or is_sharded((job, x, per_row)) or _is_small(job, x):
        if real is not None and not job.belief.model.has_kernel:
            job = replace(job, beliefs=tuple(map(_with_room_for_labels, job.beliefs)))  # type: ignore[arg-type]
        return delivered(job, per_row, *run_program(_select, (job, real), (x, padded_rows), work=work))

    def pool_in(space: FeatureSpace) -> Pool:
        return DrivenPool(HeldPool(x, space, real=real), work).kept()  # type: ignore[arg-type]

    return delivered(job, per_row, *_from_the_host(selection_of, job, x, len(x), padded_rows, pool_in, real))


def select_source(job: Job, source: Source, per_row: PerRow, chunk_size: int | None, counter: Counter) -> Selection:
    n = source.shape[0]
    if n > SHORTLIST_CHUNKS * rows_per_chunk(chunk_size, source.read(0, 1)):
        return delivered(job, per_row, *_from_disk(selection_of, job, source, per_row, chunk_size, counter))
    selection = select_held(job, as_array(load(source, 0, n), "pool"), per_row)
    counter.update(rows=n, passes=1, picks=int(selection.count))
    return selection


def score_source(job: Job, source: Source, per_row: PerRow, chunk_size: int | None, counter: Counter) -> Array:
    scores, status = _from_disk(scores_of, job, source, per_row, chunk_size, counter)
    status.report(name="pending")
    return scores


def _from_disk(
    fn: Callable[[Task], T], job: Job, source: Source, per_row: PerRow, chunk_size: int | None, counter: Counter
) -> T:
    first = load(source, 0, 1)
    pool_in = functools.partial(DiskPool, source, chunk_size=rows_per_chunk(chunk_size, first), counter=counter)
    return _from_the_host(fn, job, as_array(first, "pool"), source.shape[0], per_row, pool_in)


def _from_the_host(
    fn: Callable[[Task], T],
    job: Job,
    like: Array,
    n: int,
    per_row: PerRow,
    pool_in: Callable[[FeatureSpace], Pool],
    real: np.int32 | None = None,
) -> T:
    with tracing_for(target_of((job, like))), stage("Picking", job.most):
        tick(0)
        ready = run_program(prepare, (job, like), (), work=0)
        eligible = jax.device_put(np.ones(n, bool)) if per_row.mask is None else per_row.mask
        rows = RowAttributes(
            jax.device_put(np.arange(n, dtype=np.int32)), per_row.cost, per_row.noise_scale, per_row.group
        )
        return fn(ready.task(job, pool_in(ready.space), rows, eligible, real))  # type: ignore[arg-type]


def _held_task(job: Job, real: Array | None, x: Array, per_row: PerRow, axes: Axes) -> Task:
    ready = prepare(job, x)
    rows = RowAttributes(row_numbers(len(x), axes), per_row.cost, per_row.noise_scale, per_row.group)
    eligible = jnp.ones(len(x), bool) if per_row.mask is None else per_row.mask
    return ready.task(job, HeldPool(x, ready.space, axes, real), rows, eligible, real)


def _score(job: Job, real: Array | None, x: Array, per_row: PerRow, *, axes: Axes) -> tuple[Array, Status]:
    return scores_of(_held_task(job, real, x, per_row, axes))


def _select(job: Job, real: Array | None, x: Array, per_row: PerRow, *, axes: Axes) -> tuple[Selection, Status]:
    # Picks have no derivative. Stopping it here lets select sit inside a function that is differentiated.
    task = _held_task(*lax.stop_gradient((job, real, x, per_row)), axes)
    task = dataclasses.replace(task, pool=task.pool.kept())  # type: ignore[attr-defined]
    return selection_of(task, whole=not axes and _is_small(job, x))
