"""Greedy picks from a pool on disk. Each method returns the picks, numbered in the whole pool."""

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
from .._selection.ranking import TIE_ULPS, Leader
from .._selection.variance import select_by_variance
from ..criteria import Variance
from ._passes import aligned_empty
from ._scan import Scan, chunk_clusters, chunk_scores, pool_of, weighting_of

SHORTLIST_CHUNKS = 8


def _leader(scores: np.ndarray, ids: np.ndarray) -> tuple[Any, int]:
    """The best score, and the lowest index that ties with it."""
    best = scores.max(initial=-np.inf)
    slack = TIE_ULPS * np.finfo(scores.dtype).eps * abs(best) if np.isfinite(best) else 0
    return best, int(ids[scores >= best - slack].min(initial=NO_ROW))


class _Best:
    """The best rows offered so far, in no order, and the leader of all the others."""

    def __init__(self, size: int, like: np.ndarray, dtype: Any) -> None:
        self.rows = np.zeros((size, like.shape[1]), like.dtype)
        self.scores, self.ids = np.zeros(size, dtype), np.full(size, NO_ROW, np.int32)
        self.count, self.rival = 0, (np.dtype(dtype).type(-np.inf), NO_ROW)

    def offer(self, rows: np.ndarray, start: int, scores: np.ndarray, free: np.ndarray) -> None:
        size, new = len(self.ids), np.flatnonzero(free)
        scores = np.concatenate([self.scores[: self.count], scores[new]])
        ids = np.concatenate([self.ids[: self.count], start + new])
        stays = np.ones(len(ids), bool)
        if len(ids) > size:
            threshold = np.partition(scores, -size)[-size]
            stays, level = scores > threshold, np.flatnonzero(scores == threshold)
            stays[level[np.argsort(ids[level])[: size - stays.sum()]]] = True
            self.rival = _leader(np.append(scores[~stays], self.rival[0]), np.append(ids[~stays], self.rival[1]))
        coming = self.count + np.flatnonzero(stays[self.count :])
        slots = np.append(np.flatnonzero(~stays[: self.count]), np.arange(self.count, stays.sum()))
        self.rows[slots], self.scores[slots], self.ids[slots] = rows[ids[coming] - start], scores[coming], ids[coming]
        self.count = int(stays.sum())

    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and their numbers, sorted so that ties go to the lowest. Empty slots come last, as NO_ROW."""
        order = np.argsort(self.ids)
        rows = np.take(self.rows, order, axis=0, out=aligned_empty(self.rows.shape, self.rows.dtype), mode="clip")
        return rows, self.ids[order]


def _best_of_pass(
    scan: Scan, posterior: Posterior, criterion: Any, weighting: Any, used: np.ndarray, size: int
) -> _Best:
    best = _Best(size, scan.source.read(0, 1), posterior.factor.dtype)
    for start, rows, scores in scan.over(chunk_scores, posterior, criterion, weighting):
        free = scan.mask[start : start + len(rows)].copy()
        free[used[(used >= start) & (used < start + len(rows))] - start] = False
        best.offer(rows, start, scores, free)
    return best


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

    def one_round(picks: Picks) -> Picks:
        now, used = replace(posterior, factor=picks.factor), np.asarray(picks.indices)[: 0 if repeats else None]
        best = _best_of_pass(scan, now, Variance(), None, used, SHORTLIST_CHUNKS * scan.chunk_size)
        (rows, ids), rival = best.in_order(), Leader(jnp.asarray(best.rival[0]), jnp.int32(best.rival[1]))
        del best
        picks, status = run(_pick_from_shortlist, (now, picks, rival), (as_array(rows, "pool"), ids), repeats=repeats)
        status.report(quiet=True)
        return picks

    while picks.unfinished:
        picks = one_round(picks)
        scan.counter.update(picks=int(picks.count))
    return picks


def _observe(posterior: Posterior, picks: Picks, index: Array, score: Array, x: Array, *, axes: Axes) -> Picks:
    return picks.observe(featurizer(posterior.model.basis, picks.factor.dtype)(x)[0])[0].record(index, score)


def by_passes(scan: Scan, posterior: Posterior, picks: Picks, repeats: bool, criterion: Any) -> Picks:
    """Scores that can rise: one pass for each pick."""
    weighting = weighting_of(scan, posterior, criterion)
    while picks.unfinished:
        now, used = replace(posterior, factor=picks.factor), np.asarray(picks.indices)[: 0 if repeats else None]
        best = _best_of_pass(scan, now, criterion, weighting, used, 1)
        score, index = _leader(np.append(best.scores, best.rival[0]), np.append(best.ids, best.rival[1]))
        picks = run(_observe, (now, picks, np.int32(index), score, scan.row(index)), ())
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
        size, widest = _leader(sums, np.arange(len(sums)))
        inside = np.flatnonzero(free & ((centre == widest) | (size == 0)))
        score, index = _leader(distance[inside], inside)
        newest, first_number = scan.row(index), int(picks.count) + (0 if given is None else len(given))
        picks, free[index] = picks.record(jnp.int32(index), score), repeats
        scan.counter.update(picks=int(picks.count))
    return picks
