"""score and select on a pool that is read in chunks."""

import jax
import numpy as np
from jax import Array

from .._greedy import api
from .._greedy.engine import Selection, scores_of, selection_of
from .._greedy.job import Job
from .._greedy.pool import Facts
from .._regression.beliefs import Belief, Weights, packed
from .._runtime.devices import run
from .._runtime.inputs import as_array
from .._runtime.sources import Source
from .._runtime.target import target_of, tracing_for
from .._runtime.types import ArrayLike, Sliceable
from ..criteria import Variance
from ..criteria._core import CriterionLike
from ._passes import load, rows_per_chunk
from ._pool import SHORTLIST_CHUNKS, DiskPool
from ._progress import Counter, Listener, counting


def score(
    belief: Belief,
    pool: Sliceable | ArrayLike,
    *,
    criterion: CriterionLike = Variance(),
    pending: ArrayLike | None = None,
    chunk_size: int | None = None,
    progress: Listener = False,
    noise_scale: ArrayLike | None = None,
) -> np.ndarray:
    """`jaxlinreg.score` in one pass, or two for IOptimal over the pool itself. Returns a NumPy array, (n,).

    Args:
        belief: a Model or a Posterior.
        pool: a source of the candidates' inputs, (n, d) or (n,).
        criterion: a `criteria.Criterion`, or a function (posterior, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        chunk_size: the rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
    """
    source = packed(belief).basis._source(pool, "pool")
    job, n = api.as_job(belief, source.shape, criterion, pending), source.shape[0]
    with counting(progress, n) as counter, tracing_for(target_of(job)):
        per_row = None, None, api.as_per_row(noise_scale, n, "noise_scale")
        scores, status = scores_of(
            *_on_disk(job, source, rows_per_chunk(chunk_size, source.read(0, 1)), counter, *per_row)
        )
    status.report(name="pending")
    return np.array(scores)


def select(
    belief: Belief,
    pool: Sliceable | ArrayLike,
    k: int,
    *,
    criterion: CriterionLike = Variance(),
    pending: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    replace: bool = False,
    chunk_size: int | None = None,
    progress: Listener = False,
    noise_scale: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
) -> Selection:
    """`jaxlinreg.select`, holding eight chunks' worth of rows at most, and a few numbers for each row of the pool.

    Args:
        belief: a Model or a Posterior.
        pool: a source of the candidates' inputs, (n, d) or (n,).
        k: the number of picks, or with a budget the most.
        criterion: a `criteria.Criterion`, or a function (posterior, x) -> (n,), which costs a pass for each pick.
        pending: inputs whose labels have not come yet, (p, d).
        mask: True where a row is eligible, (n,).
        replace: whether a row may be picked again.
        chunk_size: the rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
        cost: what each row costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar.
    """
    source = packed(belief).basis._source(pool, "pool")
    job, n = api.as_job(belief, source.shape, criterion, pending), source.shape[0]
    job, *per_row = api.with_request(job, n, k, mask, replace, noise_scale, cost, budget)
    size = rows_per_chunk(chunk_size, source.read(0, 1))
    with counting(progress, n, job.k) as counter, tracing_for(target_of(job)):
        if n > SHORTLIST_CHUNKS * size:
            return api.delivered(job, per_row[1], *selection_of(*_on_disk(job, source, size, counter, *per_row)))
        selection = api.select_held(job, as_array(load(source, 0, n), "pool"), *per_row)
        counter.update(rows=n, passes=1, picks=int(selection.count))
        return selection


def _on_disk(
    job: Job,
    source: Source,
    chunk_size: int,
    counter: Counter,
    mask: Array | None,
    cost: Array | None,
    noise_scale: Array | None,
) -> tuple[Job, Weights, DiskPool, Facts]:
    weights, space = run(api.weights_and_space, (job, as_array(load(source, 0, 1), "pool")), ())
    n = source.shape[0]
    ids, eligible = jax.device_put((np.arange(n, dtype=np.int32), np.ones(n, bool) if mask is None else mask))
    return job, weights, DiskPool(source, space, chunk_size, counter), Facts(ids, eligible, cost, noise_scale)
