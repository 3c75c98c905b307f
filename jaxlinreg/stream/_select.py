"""score and select on a pool that is read in chunks."""

from typing import Any

import numpy as np
from jax import Array

from .._base.devices import Axes, run
from .._base.inputs import as_array
from .._base.sources import Source
from .._base.status import TOO_FEW_ROWS, Status
from .._regression.beliefs import Belief, Posterior
from .._selection import api
from ..criteria import Coverage, DOptimal, Variance
from ._greedy import SHORTLIST_CHUNKS, by_coverage, by_passes, by_shortlists
from ._passes import load, rows_per_chunk
from ._progress import counting
from ._scan import Scan, chunk_clusters, scores_of, weighting_of


def score(
    belief: Belief,
    pool: Any,
    *,
    criterion: Any = Variance(),
    pending: Any = None,
    chunk_size: int | None = None,
    progress: Any = False,
) -> np.ndarray:
    """`jaxlinreg.score` in one pass, or two for IOptimal over the pool itself. The scores are a NumPy array."""
    source = Source(pool, "pool")
    belief, criterion, pending = api.check_arguments(belief, source.shape, criterion, pending)
    posterior, n = _posterior(belief, criterion, pending, source), source.shape[0]
    scores = np.empty(n, posterior.factor.dtype)
    with counting(progress, n) as counter:
        scan = Scan(source, np.broadcast_to(True, n), rows_per_chunk(chunk_size, source.read(0, 1)), counter)
        if isinstance(criterion, Coverage):
            chunks = scan.over(chunk_clusters, posterior, api.first_centres(criterion, pending, scores.dtype))
        else:
            chunks = scores_of(scan, posterior, criterion, weighting_of(scan, posterior, criterion))
        for start, rows, result in chunks:
            part = result.distance if isinstance(criterion, Coverage) else result
            scores[start : start + len(rows)] = api.in_units_of(criterion, part, posterior.model.beta)
    return scores


def select(
    belief: Belief,
    pool: Any,
    k: int,
    *,
    criterion: Any = Variance(),
    pending: Any = None,
    mask: Any = None,
    replace: bool = False,
    chunk_size: int | None = None,
    progress: Any = False,
) -> api.Selection:
    """`jaxlinreg.select`, holding eight chunks' worth of rows at most.

    Variance and DOptimal read the pool a few times. Every other criterion reads it once for each pick, unless the
    whole pool fits in eight chunks.
    """
    source, repeats = Source(pool, "pool"), bool(replace)
    belief, criterion, pending = api.check_arguments(belief, source.shape, criterion, pending)
    n = source.shape[0]
    eligible = np.broadcast_to(True, n) if mask is None else np.asarray(api.as_mask(mask, n))
    k, size = api.check_k(k, n, eligible, repeats), rows_per_chunk(chunk_size, source.read(0, 1))
    if (count := np.count_nonzero(eligible)) < (min(k, 1) if repeats else k):
        raise ValueError(TOO_FEW_ROWS.format(k=k, detail=count))
    with counting(progress, n, k) as counter:
        if n <= SHORTLIST_CHUNKS * size:
            options = {"criterion": criterion, "pending": pending, "mask": mask, "replace": repeats}
            selection = api.select(belief, load(source, 0, n), k, **options)
            counter.update(rows=n, passes=1, picks=k)
            return selection
        scan, posterior = Scan(source, eligible, size, counter), _posterior(belief, criterion, pending, source)
        picks = api.no_picks(k, posterior)
        if isinstance(criterion, Variance | DOptimal):
            picks = by_shortlists(scan, posterior, picks, repeats)
        elif isinstance(criterion, Coverage):
            picks = by_coverage(
                scan, posterior, picks, repeats, api.first_centres(criterion, pending, picks.factor.dtype)
            )
        else:
            picks = by_passes(scan, posterior, picks, repeats, criterion)
    selection, status = run(_finish, (criterion, picks), ())
    status.report()
    return selection


def _posterior(belief: Belief, criterion: Any, pending: Array | None, source: Source) -> Posterior:
    posterior, status = run(_prepare, (belief, criterion, pending), (as_array(load(source, 0, 1), "pool"),))
    status.report(name="pending")
    return posterior


def _prepare(
    belief: Belief, criterion: Any, pending: Array | None, x: Array, *, axes: Axes
) -> tuple[Posterior, Status]:
    posterior, _, status = api.prepare(belief, criterion, pending, x, None, axes)
    return posterior, status


def _finish(criterion: Any, picks: Any, *, axes: Axes) -> tuple[api.Selection, Status]:
    return api.finish(criterion, picks, Status.clean(picks.factor.dtype))
