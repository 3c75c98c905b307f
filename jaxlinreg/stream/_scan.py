"""Score a pool on disk, a chunk at a time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from .._base.devices import Axes, run
from .._base.inputs import as_array
from .._base.linalg import cross, dot, invert
from .._base.sources import Source
from .._base.status import Status
from .._regression.beliefs import Posterior
from .._selection.coverage import Clusters, first_clusters
from .._selection.custom import custom_scores, usable_inputs
from .._selection.pool import Pool
from .._selection.trace import terms_from_factor, weighting_for, whitened_moments
from .._selection.variance import variances
from ..criteria import AOptimal, DOptimal, IOptimal, Variance
from ._passes import load, one_ahead
from ._progress import Counter


@dataclasses.dataclass(frozen=True)
class Scan:
    """A pool, which of its rows are eligible, and how to read it."""

    source: Source
    mask: np.ndarray
    chunk_size: int
    counter: Counter

    def over(self, kernel: Callable[..., Any], *shared: Any) -> Iterator[tuple[int, np.ndarray, Any]]:
        """One pass of kernel(*shared, rows, eligible) -> (result, status). Yields (first row, rows, result)."""

        def launch(chunk: tuple[int, np.ndarray]) -> Any:
            start, rows = chunk
            return run(kernel, shared, (as_array(rows, "pool"), self.mask[start : start + len(rows)]))

        self.counter.start_pass()
        starts = range(0, len(self.mask), self.chunk_size)
        chunks = ((start, load(self.source, start, start + self.chunk_size)) for start in starts)
        for (start, rows), (result, status) in one_ahead(chunks, launch):
            status.report(first_row=start, quiet=True)
            yield start, rows, jax.tree.map(np.asarray, result)
            self.counter.update(rows=start + len(rows))

    def row(self, index: int) -> Array:
        return as_array(load(self.source, index, index + 1), "pool")


def pool_of(posterior: Posterior, x: Array, eligible: Array) -> Pool:
    return Pool(x, eligible, posterior.model.basis, len(posterior.mean), posterior.factor.dtype, ())


def weighting_of(scan: Scan, posterior: Posterior, criterion: Any) -> tuple[Array, Array] | None:
    """For a trace criterion, today's factor R and R⁻ᵀBR⁻¹. The pool as its own targets costs a pass."""
    if not isinstance(criterion, AOptimal | IOptimal):
        return None
    if isinstance(criterion, IOptimal) and criterion.targets is None:
        moments, count = 0.0, 0.0
        for _, _, (more, rows) in scan.over(_moments, posterior):
            moments, count = moments + more.astype(float), count + float(rows)
        return posterior.factor, jax.device_put(np.asarray(moments / max(count, 1), posterior.factor.dtype))
    weighting, status = run(_weighting, (posterior, criterion), (scan.row(0), scan.mask[:1]))
    status.report()
    return posterior.factor, weighting


def _moments(posterior: Posterior, x: Array, eligible: Array, *, axes: Axes) -> tuple[tuple[Array, ...], Status]:
    pool = pool_of(posterior, x, eligible)
    return whitened_moments(pool.features, x, invert(posterior.factor), ())[:2], Status.clean(pool.dtype)


def _weighting(posterior: Posterior, criterion: Any, x: Array, eligible: Array, *, axes: Axes) -> tuple[Array, Status]:
    return weighting_for(pool_of(posterior, x, eligible), invert(posterior.factor), criterion)


def scores_of(
    scan: Scan, posterior: Posterior, criterion: Any, weighting: Any
) -> Iterator[tuple[int, np.ndarray, Any]]:
    """One pass of scores, as `Scan.over` yields them."""
    return scan.over(_chunk_scores, posterior, criterion, *run(_matrices, (posterior.factor, weighting), ()))


def _matrices(factor: Array, weighting: Any, *, axes: Axes) -> tuple[Array, Array | None]:
    """These are made once a pass. After a solve, LAPACK's idle threads spin and slow the products that follow."""
    root = invert(factor)
    if weighting is None:
        return root, None
    since = dot(weighting[0], root)
    return root, cross(since, dot(weighting[1], since))


def _chunk_scores(
    posterior: Posterior, criterion: Any, root: Array, weighting: Array | None, x: Array, eligible: Array, *, axes: Axes
) -> tuple[Array, Status]:
    pool = pool_of(posterior, x, eligible)
    if isinstance(criterion, Variance | DOptimal):
        scores = variances(pool, root)
        return scores, pool.check(scores)
    if weighting is not None:
        terms = terms_from_factor(pool, root, weighting)
        return terms.scores(posterior.model.beta), pool.check(terms.variance + terms.gain)
    x, status = usable_inputs(pool)
    scores, sound = custom_scores(criterion, posterior, x, pool, eligible)
    return scores, status.then(sound)


def chunk_clusters(
    posterior: Posterior, centres: Array | None, x: Array, eligible: Array, *, axes: Axes
) -> tuple[Clusters, Status]:
    clusters, _, status = first_clusters(pool_of(posterior, x, eligible), centres)
    return clusters, status
