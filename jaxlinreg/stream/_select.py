"""score and select on a pool that is read in chunks."""

import numpy as np

from .._components.reading import source_of
from .._inference.beliefs import Belief, component_of
from .._inference.precision import in_its_precision
from .._runtime.progress import StreamListener, counting
from .._runtime.types import ArrayLike, Table
from .._selection.engine import Selection
from .._selection.request import PerRow, as_job, warn_if_batch_outgrows_model, with_limits
from .._selection.select import score_source, select_source
from ..criteria import Variance
from ..criteria._core import CriterionLike


@in_its_precision
def score(
    belief: Belief,
    pool: Table,
    *,
    criterion: CriterionLike = Variance(),
    pending: Table | None = None,
    chunk_size: int | None = None,
    progress: StreamListener = False,
    noise_scale: ArrayLike | None = None,
) -> np.ndarray:
    """`jaxlinreg.score` in one pass, or two for IOptimal over the pool itself. Returns a NumPy array, (n,).

    Args:
        belief: a Model, a Posterior or a Process.
        pool: a source of the candidates' inputs, (n, d) or (n,).
        criterion: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        chunk_size: the rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
    """
    source = source_of(component_of(belief), pool, "pool")
    n = source.shape[0]
    job = as_job(belief, source, criterion, pending)
    with counting(progress, n) as counter:
        return np.array(score_source(job, source, PerRow.of(pool, n, noise_scale=noise_scale), chunk_size, counter))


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
    chunk_size: int | None = None,
    progress: StreamListener = False,
    noise_scale: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
) -> Selection:
    """`jaxlinreg.select`, holding eight chunks' worth of rows at most, and a few numbers for each row of the pool.

    Args:
        belief: a Model, a Posterior or a Process.
        pool: a source of the candidates' inputs, (n, d) or (n,).
        k: the number of picks, or with a budget the most.
        criterion: a `criteria.Criterion`, or a function (belief, x) -> (n,), which costs a pass for each pick.
        pending: inputs whose labels have not come yet, (p, d).
        mask: True where a row is eligible, (n,).
        replace: whether a row may be picked again.
        chunk_size: the rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
        cost: what each row costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar.
        groups: each row's group, (n,).
        per_group: the most picks from any one group.
    """
    source = source_of(component_of(belief), pool, "pool")
    n = source.shape[0]
    per_row = PerRow.of(pool, n, mask, cost, noise_scale, groups)
    job = as_job(belief, source, criterion, pending, per_row.mask, k)
    job = with_limits(job, n, k, per_row, replace, budget, per_group)
    warn_if_batch_outgrows_model(job, n)
    with counting(progress, n, job.most) as counter:
        return select_source(job, source, per_row, chunk_size, counter)
