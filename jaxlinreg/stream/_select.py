"""`score` and `select` for a pool (candidate set) that is read in chunks.

These functions validate their arguments and gather them into a *job*, which `_selection` carries out as it does for a
pool in memory. A *source* is an array, perhaps on disk, that is read by slices of rows. The pool has n rows of d
inputs, and β is the model's noise precision (inverse variance). `with_columns_resolved` looks up in the pool any
columns that a kernel names, and `in_belief_precision` turns float64 on if the belief needs it.
"""

import numpy as np

from .._components.reading import read_source
from .._inference.beliefs import Belief, component_of
from .._inference.model import with_columns_resolved
from .._inference.precision import in_belief_precision
from .._runtime.progress import StreamListener, stream_counter
from .._runtime.types import ArrayLike, Table
from .._selection.engine import Selection
from .._selection.request import PerRowArguments, as_job, warn_if_batch_outgrows_model, with_pick_limits
from .._selection.select import score_source, select_source
from ..criteria import Variance
from ..criteria._core import CriterionLike


@in_belief_precision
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
    """Score each row of a pool, as `jaxlinreg.score` does, and return a NumPy array, (n,).

    It takes one pass over the pool, or two for IOptimal over the pool itself.

    Args:
        belief: a Model (the prior), a Posterior, a Process, or a Separate, which holds a belief for each output.
        pool: the candidate set, as a source of inputs, (n, d) or (n,).
        criterion: the acquisition function: a `criteria.Criterion`, or a function (belief, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        chunk_size: the number of rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: a factor on each row's noise variance, (n,). Row i's noise variance is noise_scale[i] / β.
    """
    belief = with_columns_resolved(belief, pool)
    source = read_source(component_of(belief), pool, "pool")
    n = source.shape[0]
    job = as_job(belief, source, criterion, pending)
    with stream_counter(progress, n) as counter:
        per_row = PerRowArguments.of(pool, n, noise_scale=noise_scale)
        return np.array(score_source(job, source, per_row, chunk_size, counter))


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
    chunk_size: int | None = None,
    progress: StreamListener = False,
    noise_scale: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    per_group: int | None = None,
) -> Selection:
    """Pick a batch of rows greedily, as `jaxlinreg.select` does, from a pool that is read in chunks.

    It holds eight chunks' worth of rows at most, and a few numbers for each row of the pool. It may warn if k exceeds
    the number of features of a basis that approximates a kernel.

    Args:
        belief: a Model (the prior), a Posterior, a Process, or a Separate, which holds a belief for each output.
        pool: the candidate set, as a source of inputs, (n, d) or (n,).
        k: the number of picks, or the maximum number if there is a budget.
        criterion: the acquisition function: a `criteria.Criterion`, or a function (belief, x) -> (n,), which costs a
            pass for each pick.
        pending: inputs whose labels have not come yet, (p, d).
        mask: True where a row may be picked, (n,).
        replace: whether a row may be picked again.
        chunk_size: the number of rows read at a time.
        progress: True for a bar on a terminal, or a callable that receives a Progress.
        noise_scale: a factor on each row's noise variance, (n,). Row i's noise variance is noise_scale[i] / β.
        cost: what each row costs, (n,). Rows are then ranked by score / cost.
        budget: the maximum total cost of the picks, a scalar.
        groups: each row's group, (n,).
        per_group: the maximum number of picks from any one group.
    """
    belief = with_columns_resolved(belief, pool)
    source = read_source(component_of(belief), pool, "pool")
    n = source.shape[0]
    per_row = PerRowArguments.of(pool, n, mask, cost, noise_scale, groups)
    job = as_job(belief, source, criterion, pending, per_row.mask, k)
    job = with_pick_limits(job, n, k, per_row, repeats=replace, budget=budget, per_group=per_group)
    warn_if_batch_outgrows_model(job, n)
    with stream_counter(progress, n, job.n_wanted) as counter:
        return select_source(job, source, per_row, chunk_size, counter)
