"""Greedy picks from a pool on disk. Each method returns the picks, numbered in the whole pool."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.devices import Axes, run
from .._base.inputs import as_array
from .._base.pytree import replace
from .._base.status import NO_ROW, Status
from .._regression.beliefs import Posterior, featurizer
from .._selection.coverage import NEARER_ULPS
from .._selection.pool import Picks
from .._selection.ranking import Leader
from .._selection.variance import select_by_variance
from ..criteria import Variance
from ._scan import Scan, chunk_clusters, pool_of, scores_of, weighting_of
from ._shortlist import Shortlist, joined, leader

SHORTLIST_CHUNKS = 8


def _scored(
    scan: Scan, posterior: Posterior, picks: Picks, repeats: bool, criterion: Any, weighting: Any
) -> Iterator[tuple[np.ndarray, int, np.ndarray, np.ndarray]]:
    """One pass. Yields each chunk's rows, its first row's number, their scores now, and which can be picked."""
    used = np.asarray(picks.indices)[: 0 if repeats else None]
    for start, rows, scores in scores_of(scan, replace(posterior, factor=picks.factor), criterion, weighting):
        free = scan.mask[start : start + len(rows)].copy()
        free[used[(used >= start) & (used < start + len(rows))] - start] = False
        yield rows, start, scores, free


def _pick_from_shortlist(
    posterior: Posterior, picks: Picks, rival: Leader, x: Array, ids: Array, *, axes: Axes, repeats: bool
) -> tuple[Picks, Status]:
    pool = pool_of(posterior, x, ids != NO_ROW)
    rival = Leader(rival.score, (ids < rival.index).sum(dtype=jnp.int32))
    after, status = select_by_variance(pool, picks, Status.clean(pool.dtype), repeats, rival)
    new = (jnp.arange(len(picks.indices)) >= picks.count) & (after.indices >= 0)
    return replace(after, indices=jnp.where(new, ids[after.indices], picks.indices)), status


def by_shortlists(scan: Scan, posterior: Posterior, picks: Picks, repeats: bool) -> Picks:
    """Each pass keeps the rows of highest variance. Picks come from them until a row outside might be better."""
    best = Shortlist(SHORTLIST_CHUNKS * scan.chunk_size, len(scan.mask), scan.source.read(0, 1), picks.factor.dtype)
    while picks.unfinished:
        best.clear()
        for chunk in _scored(scan, posterior, picks, repeats, Variance(), None):
            best.offer(*chunk)
        shared = posterior, picks, Leader(jnp.asarray(best.rival[0]), jnp.int32(best.rival[1]))
        picks, status = run(_pick_from_shortlist, shared, (as_array(best.rows, "pool"), best.ids), repeats=repeats)
        status.report(quiet=True)
        scan.counter.update(picks=int(picks.count))
    return picks


def _observe(posterior: Posterior, picks: Picks, index: Array, score: Array, x: Array, *, axes: Axes) -> Picks:
    return picks.observe(featurizer(posterior.model.basis, picks.factor.dtype)(x)[0])[0].record(index, score)


def by_passes(scan: Scan, posterior: Posterior, picks: Picks, repeats: bool, criterion: Any) -> Picks:
    """Scores that can rise: one pass for each pick."""
    weighting = weighting_of(scan, posterior, criterion)
    while picks.unfinished:
        chunks = _scored(scan, posterior, picks, repeats, criterion, weighting)
        leaders = (leader(scores[free], start + np.flatnonzero(free)) for _, start, scores, free in chunks)
        score, index = functools.reduce(joined, leaders)
        picks = run(_observe, (posterior, picks, np.int32(index), score, scan.row(index)), ())
        scan.counter.update(picks=int(picks.count))
    return picks


def by_coverage(scan: Scan, posterior: Posterior, picks: Picks, repeats: bool, given: Array | None) -> Picks:
    """One pass for each pick, with every row's distance and cluster in memory."""
    n, dtype, free = len(scan.mask), posterior.factor.dtype, scan.mask.copy()
    distance, centre, newest, first_number = np.full(n, np.inf, dtype), np.zeros(n, np.int32), given, 0
    while picks.unfinished:
        for start, rows, clusters in scan.over(chunk_clusters, posterior, newest):
            part = slice(start, start + len(rows))
            # The origin stands in until there is a centre, and keeps no rows.
            moves = (first_number == 0) | (clusters.distance < (1 - NEARER_ULPS * np.finfo(dtype).eps) * distance[part])
            distance[part][moves], centre[part][moves] = clusters.distance[moves], first_number + clusters.centre[moves]
        sums = np.bincount(centre[free], distance[free]).astype(dtype)
        size, widest = leader(sums, np.arange(len(sums)))
        inside = np.flatnonzero(free & ((centre == widest) | (size == 0)))
        score, index = leader(distance[inside], inside)
        newest, first_number = scan.row(index), int(picks.count) + (0 if given is None else len(given))
        picks, free[index] = picks.record(jnp.int32(index), score), repeats
        scan.counter.update(picks=int(picks.count))
    return picks
