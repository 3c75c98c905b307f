"""The public `score` and `select`, and the three ways in which they run the engine.

1. As one *program* (compiled function): under jit, for a sharded pool, and for a small pool. `score` does so for any
   dense array.
2. From the *host* (Python), with a program for each step: for a large pool on one device.
3. From the host, reading the pool a chunk at a time: for a sparse matrix, and for the sources of `jaxlinreg.stream`.

A *job* is the checked request without the pool, and a *problem* is a job that is bound to a pool. The pool has n rows
of d inputs. A row is *eligible* if the caller's mask allows it. `work` is a rough count of arithmetic operations, which
sets how hard the compiler optimises, so `work=0` compiles fastest. `axes` names the mesh axes that split the rows.

`is_staging()` is True under jit, grad or vmap. The `name` in `status.report` is the argument that an error blames for a
bad input row outside the pool. A job's `representation` does what differs between a basis and a kernel.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_array, is_sparse
from .._arrays.padding import first_rows, padded, real_row_mask, worth_padding
from .._arrays.passes import load_rows, rows_per_chunk
from .._arrays.sources import Source
from .._components.component import read_inputs
from .._components.reading import read_source
from .._inference.beliefs import Belief, component_of
from .._inference.model import with_columns_resolved
from .._inference.precision import in_belief_precision
from .._runtime.devices import PASS_WEIGHT, Axes, is_sharded, row_numbers, run_program
from .._runtime.no_derivative import without_derivative
from .._runtime.processor import is_staging, processor_of, tracing_for
from .._runtime.progress import StreamCounter, stage, tick
from .._runtime.pytree import replace
from .._runtime.status import Status
from .._runtime.types import ArrayLike, Table
from ..criteria import Variance
from ..criteria._core import CriterionLike
from .engine import Selection, prepare, scores_of, selection_of
from .job import PoolProblem, SelectionJob
from .picks import RowAttributes
from .pools.disk import SHORTLIST_CHUNKS, DiskPool
from .pools.feature_spaces import FeatureSpace
from .pools.host_driven import HostDrivenPool
from .pools.pool import HeldPool, Pool, RowCount
from .request import (
    SCORES_HAVE_NO_DERIVATIVE,
    PerRowArguments,
    as_job,
    deliver,
    warn_if_batch_outgrows_model,
    with_pick_limits,
)

T = TypeVar("T")


@in_belief_precision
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
        belief: a prior or a posterior: a Model, a Posterior or a Process.
        pool: the candidate set, as inputs, (n, d) or (n,).
        criterion: the acquisition function: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,), where β is the noise precision.
    """
    belief = with_columns_resolved(belief, pool)  # A prior's kernel may refer to the pool's columns by name.
    x = _read_pool(belief, pool)
    job = as_job(belief, x, criterion, pending)
    per_row = PerRowArguments.of(pool, x.shape[0], noise_scale=noise_scale)
    if isinstance(x, Source):
        return score_source(job, x, per_row, chunk_size=None, counter=StreamCounter())
    return _score_array(job, x, per_row)


@in_belief_precision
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

    Scores that differ only by rounding tie, and a tie goes to the lowest index.

    Args:
        belief: a prior or a posterior: a Model, a Posterior or a Process.
        pool: the candidate set, as inputs, (n, d) or (n,). A sparse matrix is read in chunks.
        k: the number of picks, which is only a maximum if there is a budget. It is static under jit.
        criterion: the acquisition function: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d). They count as earlier picks.
        mask: True where a row is eligible, which means that it may be picked, (n,).
        replace: whether a row may be picked again. It is static under jit.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,), where β is the noise precision.
        cost: what each row costs, (n,). Rows are then compared by score per unit cost.
        budget: the most to spend, a scalar. Each pick is the best that still fits.
        groups: each row's group, (n,). Under jit they are 32-bit integers.
        per_group: the most picks from any one group. Pending rows do not count.

    >>> model = jlr.Model(jlr.basis.Identity(), alpha=1.0, beta=100.0)
    >>> jlr.select(model, [[3.0, 0.0], [3.0, 0.0], [0.0, 1.0]], 2).indices.tolist()
    [0, 2]
    """
    belief = with_columns_resolved(belief, pool)  # A prior's kernel may refer to the pool's columns by name.
    x = _read_pool(belief, pool)
    n = x.shape[0]
    per_row = PerRowArguments.of(pool, n, mask, cost, noise_scale, groups)
    job = as_job(belief, x, criterion, pending, per_row.mask, k)
    job = with_pick_limits(job, n, k, per_row, replace, budget, per_group)
    warn_if_batch_outgrows_model(job, n)
    if isinstance(x, Source):
        return select_source(job, x, per_row, chunk_size=None, counter=StreamCounter())
    selection = _select_from_array(job, x, per_row)
    if not is_staging():
        return selection
    # The values are unchanged, but differentiating the scores in reverse mode raises an error with this message.
    scores = without_derivative(selection.scores, (job, x, per_row), SCORES_HAVE_NO_DERIVATIVE)
    return dataclasses.replace(selection, scores=scores)


def _read_pool(belief: Belief, pool: Table) -> Array | Source:
    """Validate the pool and convert it to the belief's inputs: an array, or a `Source` of chunks if it is sparse."""
    component = component_of(belief)
    return read_source(component, pool, "pool") if is_sparse(pool) else read_inputs(component, pool, "pool")


class _PaddedPool(NamedTuple):
    """A pool's inputs and per-row arrays. `n_real` counts the rows before the padding, or is None if there is none."""

    x: Array
    per_row: PerRowArguments
    n_real: RowCount | None


def _pad_pool(job: SelectionJob, x: Array, per_row: PerRowArguments) -> _PaddedPool:
    """Pad a small pool with ineligible rows, if the method allows it, so that pools of nearby sizes share a program."""
    if not (job.method.can_pad_pool and worth_padding(x, job, per_row)):
        return _PaddedPool(x, per_row, n_real=None)
    mask = real_row_mask(len(x)) if per_row.mask is None else padded(per_row.mask, filler=False)
    return _PaddedPool(padded(x), replace(padded(per_row), mask=mask), n_real=np.int32(len(x)))


def _score_array(job: SelectionJob, x: Array, per_row: PerRowArguments) -> Array:
    """Score a pool that is in memory, in one program."""
    padded_x, padded_per_row, n_real = _pad_pool(job, x, per_row)
    job = job.method.simplify_job(job, padded_x)  # The result is the same, and may cost less.
    # Scoring is one pass, which compiles quickly, so optimising it pays off sooner. The work is scaled up to match.
    work = PASS_WEIGHT * job.view.work(x)
    scores, status = run_program(_score_program, (job, n_real), (padded_x, padded_per_row), per_row=True, work=work)
    status.report(name="pending")
    return first_rows(scores, len(x))  # This drops the padding.


def _select_from_array(job: SelectionJob, x: Array, per_row: PerRowArguments) -> Selection:
    """Pick from a pool that is in memory, in one program or from the host."""
    work = job.representation.work(job, x)
    padded_x, padded_per_row, n_real = _pad_pool(job, x, per_row)
    job = job.method.simplify_job(job, padded_x)  # The result is the same, and may cost less.

    def make_pool(space: FeatureSpace) -> Pool:
        """Return the rows as a pool whose passes the host starts. `space` turns rows into features."""
        return HostDrivenPool(HeldPool(padded_x, space, n_real=n_real), work).with_cached_features()

    if is_staging() or is_sharded((job, padded_x, per_row)) or job.representation.is_small(job, padded_x):
        if n_real is not None:  # The pool is padded, so pad the belief too. A few more labels then need no new program.
            job = job.representation.with_room_for_labels(job)
        selection, status = run_program(_select_program, (job, n_real), (padded_x, padded_per_row), work=work)
    else:
        selection, status = _run_on_host(selection_of, job, padded_x, len(padded_x), padded_per_row, make_pool, n_real)
    # Outside jit and vmap, this raises for any fault, cuts the arrays to the picks made, and lets the criterion warn.
    return deliver(job, per_row, selection, status)


def score_source(
    job: SelectionJob, source: Source, per_row: PerRowArguments, chunk_size: int | None, counter: StreamCounter
) -> Array:
    """Score a pool that is read in chunks, and report the progress to the counter."""
    scores, status = _run_on_source(scores_of, job, source, per_row, chunk_size, counter)
    status.report(name="pending")
    return scores


def select_source(
    job: SelectionJob, source: Source, per_row: PerRowArguments, chunk_size: int | None, counter: StreamCounter
) -> Selection:
    """Pick from a pool that is read in chunks, and report the progress to the counter.

    `chunk_size` is the rows in a chunk, or None for the default. A pool of at most `SHORTLIST_CHUNKS` chunks is loaded
    whole.
    """
    n = source.shape[0]
    first_row = source.read(0, 1)
    if n > SHORTLIST_CHUNKS * rows_per_chunk(chunk_size, first_row):
        selection, status = _run_on_source(selection_of, job, source, per_row, chunk_size, counter)
        return deliver(job, per_row, selection, status)
    selection = _select_from_array(job, as_array(load_rows(source, 0, n), "pool"), per_row)
    counter.update(rows=n, passes=1, picks=int(selection.count))
    return selection


def _run_on_source(
    solve: Callable[[PoolProblem], T],
    job: SelectionJob,
    source: Source,
    per_row: PerRowArguments,
    chunk_size: int | None,
    counter: StreamCounter,
) -> T:
    """Run `solve`, which is `scores_of` or `selection_of`, from the host on a `DiskPool`."""
    first_row = load_rows(source, 0, 1)
    make_pool = functools.partial(DiskPool, source, chunk_size=rows_per_chunk(chunk_size, first_row), counter=counter)
    return _run_on_host(solve, job, as_array(first_row, "pool"), source.shape[0], per_row, make_pool)


def _run_on_host(
    solve: Callable[[PoolProblem], T],
    job: SelectionJob,
    example_rows: Array,
    n: int,
    per_row: PerRowArguments,
    make_pool: Callable[[FeatureSpace], Pool],
    n_real: RowCount | None = None,
) -> T:
    """Run `solve`, which is `scores_of` or `selection_of`, from the host on the pool of n rows that `make_pool` makes.

    `example_rows` have the shape and type of the pool's rows. `n_real` counts the rows before any padding. `prepare`
    does the work on the criterion and the belief that needs only the example rows, and finds the feature map.
    """
    # Programs are traced for the kind of processor that holds these arrays. `stage` reports the progress.
    with tracing_for(processor_of((job, example_rows))), stage("Picking", total=job.n_wanted):
        tick(done=0)  # This starts any progress bar.
        prepared = run_program(prepare, (job, example_rows), (), work=0)
        # NumPy makes these arrays, since jax.numpy would compile a program for each.
        eligible = jax.device_put(np.ones(n, bool)) if per_row.mask is None else per_row.mask
        ids = jax.device_put(np.arange(n, dtype=np.int32))
        attributes = RowAttributes(ids, per_row.cost, per_row.noise_scale, per_row.group)
        return solve(prepared.on_pool(job, make_pool(prepared.space), attributes, eligible, n_real))


def _held_problem(
    job: SelectionJob, n_real: Array | None, x: Array, per_row: PerRowArguments, axes: Axes
) -> PoolProblem:
    """Bind the job to this device's rows, inside a program."""
    prepared = prepare(job, x)
    attributes = RowAttributes(row_numbers(len(x), axes), per_row.cost, per_row.noise_scale, per_row.group)
    eligible = jnp.ones(len(x), bool) if per_row.mask is None else per_row.mask
    return prepared.on_pool(job, HeldPool(x, prepared.space, axes, n_real), attributes, eligible, n_real)


def _score_program(
    job: SelectionJob, n_real: Array | None, x: Array, per_row: PerRowArguments, *, axes: Axes
) -> tuple[Array, Status]:
    """Do all of `score` as one program, for this device's rows."""
    return scores_of(_held_problem(job, n_real, x, per_row, axes))


def _select_program(
    job: SelectionJob, n_real: Array | None, x: Array, per_row: PerRowArguments, *, axes: Axes
) -> tuple[Selection, Status]:
    """Do all of `select` as one program, for this device's rows."""
    # Picks have no derivative. Stopping the gradient here lets select sit inside a function that is differentiated.
    problem = _held_problem(*lax.stop_gradient((job, n_real, x, per_row)), axes)
    problem = dataclasses.replace(problem, pool=cast(HeldPool, problem.pool).with_cached_features())
    # A small pool on one device is picked from directly, with no shortlist.
    return selection_of(problem, takes_whole_pool=not axes and job.representation.is_small(job, x))
