"""Greedy selection for the A and I criteria, which lower trace(BS) for a fixed matrix B (Fedorov, 1972).

A row scores g / (noise + v), with v = φᵀSφ and g = φᵀSBSφ, summed over the outputs. That can rise after a pick, so old
scores bound nothing. Instead a shortlist proposes a block of picks, one matrix product tests them against the whole
pool, and those before the first miss are kept. They are exactly the greedy ones. When subtraction has cost v and g too
many digits, a new epoch computes them from the factor.
"""

import dataclasses
import functools
import itertools
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._linalg.root import DenseRoot
from ..._runtime.devices import Axes, max_over_devices, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis._factored import Factored
from ..job import Job, Method, Start, Task, after_one, start_from
from ..loop import LoopState, rounds
from ..picks import Picks, RowAttributes, at, checked_rows
from ..plan import SPARE, BlockPlan
from ..pools.feature_spaces import FeatureSpace
from ..pools.pool import Chunk, Pool, unmixed
from ..ranking import Leader, shortlist
from .copies import earlier_copies
from .trace_blocks import Misses, TraceOutput, TraceTerms, Trial, lowered, propose, terms_of, tested
from .trace_weighting import Weighting, Whitener, weighting_for


@pytree
class Epoch:
    """`first` are the terms as they came from the factor, and `is_fresh` says that nothing was picked since."""

    outputs: tuple[TraceOutput, ...]
    terms: TraceTerms
    first: TraceTerms
    is_fresh: Array


def _first_outputs(job: Job, starts: tuple[Start, ...], *, spare: int) -> tuple[tuple[TraceOutput, ...], Status]:
    edges = itertools.pairwise(itertools.accumulate((len(start.mean) for start in starts), initial=0))
    outputs = []
    for start, columns in zip(starts, edges, strict=True):
        observed = jnp.zeros((job.k + SPARE, len(start.mean)), start.noise.dtype)
        root = start.root.with_room(job.k, spare)
        outputs.append(TraceOutput(root, None, observed, start.noise, jnp.ones_like(start.noise), *columns))
    return tuple(outputs), functools.reduce(Status.then, (start.status for start in starts))


def _with_worth(output: TraceOutput, weighting: Weighting) -> TraceOutput:
    """One output among several counts by the share of its variance, noise included, that a pick takes away."""
    size = weighting.sizes(output.root, jnp.eye(output.stop - output.start, dtype=output.noise.dtype)).sum()
    return replace(output, worth=1 / (size + output.noise))


def _begin(task: Task, spare: int) -> tuple[tuple[TraceOutput, ...], Status]:
    pool, job = task.pool, task.job
    starts = tuple(pool.call(start_from, prior, job.pending) for prior in task.priors)
    outputs, status = pool.call(_first_outputs, job, starts, spare=spare)
    if len(outputs) > 1:
        weighed, _, _ = _weighed(task, (pool, None), outputs, status)
        outputs = tuple(pool.call(_with_worth, old, new.weighting) for old, new in zip(outputs, weighed, strict=True))
    return outputs, status


def _folded_whitener(output: TraceOutput, basis: Factored, *, m: int) -> Whitener:
    matrix = output.folded(basis, cast(DenseRoot, output.root).matrix, m)
    return Whitener(replace(output.root, matrix=matrix), output.start, output.stop)


def _weighed(
    task: Task, passes: tuple[Pool, Factored | None], outputs: tuple[TraceOutput, ...], status: Status
) -> tuple[tuple[TraceOutput, ...], tuple[Whitener, ...], Status]:
    """The outputs with their weightings, and what whitens the features of a pass."""
    pool, basis = passes
    weighed, whiteners = [], []
    for output in outputs:
        plain = Whitener(output.root, output.start, output.stop)
        whiteners.append(plain if basis is None else pool.call(_folded_whitener, output, basis, m=pool.space.m))
        weighting, status = weighting_for(task.job.criterion, pool, plain, status, whiteners[-1])
        weighed.append(replace(output, weighting=weighting))
    return tuple(weighed), tuple(whiteners), status


def _fresh_terms(shared: tuple[tuple[TraceOutput, ...], tuple[Whitener, ...]], chunk: Chunk) -> TraceTerms:
    outputs, whiteners = shared
    return terms_of(outputs, [whitener(chunk.phi) for whitener in whiteners])


def _checked(
    status: Status, rows: RowAttributes, eligible: Array, terms: TraceTerms, *, axes: Axes
) -> tuple[Status, Array]:
    """Also returns each output's largest g / v, which sizes its weighting's rounding."""
    ratios = jnp.where(eligible[:, None] & (terms.variance > 0), terms.gain / terms.variance, 0)
    status = checked_rows(status, rows, eligible, (terms.variance + terms.gain).sum(1), axes=axes)
    return status, max_over_devices(ratios.max(0), axes)


def _scored(outputs: tuple[TraceOutput, ...], terms: TraceTerms, rows: RowAttributes) -> Array:
    return terms.scores(TraceOutput.noises(outputs, rows))


def _scores(task: Task) -> tuple[Array, Status]:
    pool = task.pool
    outputs, whiteners, status = _weighed(task, (pool, None), *_begin(task, 0))
    terms = pool.map(_fresh_terms, (outputs, whiteners))
    status = pool.call(checked_rows, status, task.rows, task.eligible, pool.call(_sizes, terms))
    return pool.call(_scored, outputs, terms, task.rows), status


def _sizes(terms: TraceTerms) -> Array:
    return (terms.variance + terms.gain).sum(1)


def _draw(
    state: LoopState[Epoch], rows: RowAttributes, copies: Array | None, *, size: int
) -> tuple[Array, RowAttributes, Array, Array]:
    """A shortlist's positions, rows and free rows, and the free rows outside it."""
    noise = TraceOutput.noises(state.own.outputs, rows)
    ranks = state.own.terms.ranks(noise, rows.price, state.picks.affordable(rows, state.free))
    if copies is not None:  # a guess, which affects speed alone: later copies are needed later
        ranks = jnp.where(rows.ids == Leader.of(ranks, rows.ids).index, ranks, ranks / (1 + copies / 2))
    kept = shortlist(ranks, size)
    return kept, at(rows, kept), state.free[kept], state.free.at[kept].set(False)


@pytree
class _Outcome:
    """What became of a trial. Unless `is_partial`, the terms after all of it are the right ones, or are not needed."""

    picks: Picks
    outputs: tuple[TraceOutput, ...]
    accepted: Array
    is_partial: Array
    going: Array


def _commit(
    picks: Picks,
    outputs: tuple[TraceOutput, ...],
    is_fresh: Array,
    trial: Trial,
    misses: Misses | None,
    *,
    axes: Axes,
) -> _Outcome:
    """Keep the proposals before the first miss."""
    size = len(trial.leaders.score)
    made = trial.leaders.exists.sum(dtype=jnp.int32)
    accepted = made
    is_blurred = jnp.bool(False)
    if misses is not None:
        first_miss = min_over_devices(misses.first_miss.min().astype(jnp.int32), axes)
        is_blurred = (first_miss < size) & (
            min_over_devices(misses.first_blur.min().astype(jnp.int32), axes) == first_miss
        )
        # The first proposal leads the whole pool, unless rounding has blurred old terms.
        accepted = jnp.minimum(jnp.maximum(first_miss, is_fresh | ~is_blurred), made)
    outputs = tuple(
        output.after(step, accepted, picks.count) for output, step in zip(outputs, trial.steps, strict=True)
    )
    picks = picks.extended(trial.rows, trial.scores, accepted)
    going = ~is_blurred & ((accepted < made) | (made == size)) & (picks.wanted > 0)
    return _Outcome(picks, outputs, accepted, going & (accepted < made), going)


def _renewed(
    outputs: tuple[TraceOutput, ...], first: tuple[TraceOutput, ...], status: Status
) -> tuple[tuple[TraceOutput, ...], Status]:
    renewed = []
    for output, original in zip(outputs, first, strict=True):
        renewed.append(replace(output, root=output.root.renewed(original.root, output.observed)))
        status = status.then(renewed[-1].root.status(output.observed))
    return tuple(renewed), status


@dataclasses.dataclass(frozen=True)
class _Rounds:
    """The rounds of one epoch."""

    task: Task
    plan: BlockPlan
    passes: Pool
    basis: Factored | None
    peaks: Array
    copies: Array | None

    def __call__(self, state: LoopState[Epoch]) -> LoopState[Epoch]:
        pool, rows, epoch = self.task.pool, self.task.rows, state.own
        size = pool.proposing_size(self.plan)
        proposer = functools.partial(
            pool.pick, propose, state.picks, epoch.outputs, self.peaks, self.basis, plan=self.plan
        )
        if size == len(pool):  # nothing is outside the shortlist, so there is nothing to test
            trial = proposer(pool.take(as_leaf(np.arange(size), np.int32)), rows, state.free)
            outcome = pool.call(_commit, state.picks, epoch.outputs, epoch.is_fresh, trial, None)
            terms = epoch.terms
        else:
            kept, inner, free, outside = pool.call(_draw, state, rows, self.copies, size=size)
            trial = proposer(pool.take(kept), inner, free)
            row_size = len(trial.steps) * 2 * self.plan.block
            misses, final = self.passes.map(tested, trial, epoch.terms, epoch.first, rows, outside, row_size=row_size)
            outcome = pool.call(_commit, state.picks, epoch.outputs, epoch.is_fresh, trial, misses)
            partial = functools.partial(
                self.passes.map, lowered, (trial, outcome.accepted), epoch.terms, row_size=row_size
            )
            terms = pool.branch(outcome.is_partial, partial, lambda: final)
        epoch = Epoch(outcome.outputs, terms, epoch.first, as_leaf(False))
        return replace(state, picks=outcome.picks, own=epoch, going=outcome.going)


def _may_start(status: Status) -> Array:
    return status.ok


def _select(task: Task, plan: BlockPlan) -> LoopState[tuple[TraceOutput, ...]]:
    pool, rows = task.pool, task.rows
    plan = plan.for_proposals(len(pool), pool.space.m)
    first, status = _begin(task, plan.block)
    passes = unmixed(pool)
    # A basis's constant matrix folds into a block's directions whatever the root, but into a whitener only if dense.
    is_dense = all(isinstance(output.root, DenseRoot) for output in first)
    whitening = passes if is_dense else (pool, None)

    def one_epoch(state: LoopState[tuple[TraceOutput, ...]]) -> LoopState[tuple[TraceOutput, ...]]:
        outputs, status = pool.call(_renewed, state.own, first, state.status)
        outputs, whiteners, status = _weighed(task, whitening, outputs, status)
        terms = whitening[0].map(_fresh_terms, (outputs, whiteners))
        status, peaks = pool.call(_checked, status, rows, state.free, terms)
        copies = None if pool.proposing_size(plan) == len(pool) else earlier_copies(task, terms.gain)
        epoch = Epoch(outputs, terms, terms, as_leaf(True))
        inner = LoopState(state.picks, state.free, epoch, status, pool.call(_may_start, status))
        inner = rounds(pool, rows, inner, _Rounds(task, plan, *passes, peaks, copies))
        outputs = tuple(replace(output, weighting=None) for output in inner.own.outputs)
        return replace(state, picks=inner.picks, own=outputs, status=status)

    return rounds(pool, rows, task.begin(first, status), one_epoch)


@pytree
class _TraceAtPoints:
    outputs: tuple[TraceOutput, ...]
    space: FeatureSpace
    count: Array

    def _whitened(self, x: Array) -> list[Array]:
        phi = self.space.features(x)
        return [output.whiten(phi) for output in self.outputs]

    def ranks(self, x: Array) -> Array:
        return terms_of(self.outputs, self._whitened(x)).scores(
            TraceOutput.noises(self.outputs, RowAttributes.plain(len(x)))
        )

    def after(self, x: Array) -> tuple["_TraceAtPoints", Array]:
        outputs = []
        for output, z in zip(self.outputs, self._whitened(x), strict=True):
            root, update = after_one(output.root, z, output.noise, self.count)
            outputs.append(replace(output, root=root, weighting=output.weighting.after(update)))
        return _TraceAtPoints(tuple(outputs), self.space, self.count + 1), self.ranks(x)[0]


def _at_points(task: Task) -> tuple[_TraceAtPoints, Status]:
    outputs, _, status = _weighed(task, (task.pool, None), *_begin(task, 1))
    return _TraceAtPoints(outputs, task.pool.space, jnp.int32(0)), status


BY_TRACE = Method(_scores, _select, _at_points, serves_all_outputs=True)
