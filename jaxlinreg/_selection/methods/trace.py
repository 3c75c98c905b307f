"""Greedy selection over weights for `AOptimal` and `IOptimal`, which lower trace(BS) for a fixed B (Fedorov, 1972).

S is the weights' covariance. B is the identity for `AOptimal`, and the weighted mean of φφᵀ over the target inputs for
`IOptimal`. A *root* is a matrix W with S = WWᵀ, which *whitens* φ to Wᵀφ, and a *weighting* is WᵀBW. A row with the
features φ scores the fall in trace(BS) that its label would bring:

    g / (noise + v),  with the *variance* v = φᵀSφ and the *numerator* g = φᵀSBSφ.

Together v and g are the row's *terms*. Rows are compared by *rank*, which is no ordinal but the score per unit cost.

A belief may predict several quantities, or *outputs*, each with its own weights. A row's score is then the sum of its
scores for the outputs. To make those comparable, each output's g includes a *multiplier*, 1 / (trace(BS) + noise) from
before the first pick. Below, an `output` is the `TraceOutput` that holds one output's *state*: its root, its
weighting, its multiplier and its record of the picks.

A row's score can rise after a pick, so old scores bound nothing. Instead, each round guesses and then checks, by the
steps in `trace_blocks`:

1. A shortlist of the best rows *proposes* a block (a short series) of picks, as if there were no other rows.
2. One pass finds every other row's score at every step of the block. A *miss* is a step at which some row beats the
   proposal, or might.
3. The proposals before the first miss are accepted. They are exactly the greedy picks.

The pool's terms are kept up to date by subtraction, which loses digits. When rounding could decide a pick, a new
*epoch* begins, which factors the weights' precision matrix again and computes all the terms afresh.

A row is *free* if the caller's mask, the earlier picks and the quotas allow it, and *open* if it also fits the budget.
`rows` holds rows' indices, costs, noise scales and groups. `pool.map` makes a *pass* over every row, and `pool.call`
runs any other step.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._linalg.root import DenseRoot
from ..._runtime.devices import Axes, max_over_devices, min_over_devices
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Status
from ..._runtime.types import as_leaf
from ...basis._factored import Factored
from ...criteria import Criterion, IOptimal
from ..beliefs.weights import WeightsGivenPending, observe_one_row, observe_pending
from ..job import Lookahead, Method, PoolProblem, SelectionJob
from ..loop import LoopState, run_rounds
from ..picks import Picks, RowAttributes, flag_bad_rows
from ..plan import SPARE_ROWS, BlockPlan
from ..pools.copies import count_earlier_copies
from ..pools.pool import Chunk, UnmixedPool
from ..ranking import BestRow, ProposingShortlist
from .trace_blocks import (
    Misses,
    ProposedBlock,
    TraceOutput,
    TraceTerms,
    find_misses,
    noise_by_output,
    propose_block,
    terms_after_accepted,
    terms_of,
)
from .trace_weighting import OutputWhitener, Weighting, has_targets, weighting_for

_Outputs = tuple[TraceOutput, ...]


@pytree
class _TraceLookahead(Lookahead):
    """The `Lookahead` of a trace criterion.

    It has two modes. One that *only scores* has `whiteners`, which are quick but need roots that have had no update.
    One that *also picks*, by `after_picking`, has `n_picks` instead.

    Attributes:
        outputs: each output's state.
        whiteners: a function for each output that whitens the pool's features, or None if the lookahead also picks.
        n_picks: how many picks the roots have observed, or None if the lookahead only scores.
    """

    outputs: _Outputs
    whiteners: tuple[OutputWhitener, ...] | None
    n_picks: Array | None = None

    def terms(self, chunk: Chunk) -> TraceTerms:
        """Compute the terms of a chunk of rows afresh."""
        if self.whiteners is None:
            return terms_of(self.outputs, [output.whiten(chunk.phi) for output in self.outputs])
        return terms_of(self.outputs, [whitener(chunk.phi) for whitener in self.whiteners])

    def score_pool(self, problem: PoolProblem, status: Status) -> tuple[Array, Status]:
        """Score every row in one pass, and flag the first eligible one whose terms are not finite."""
        pool, rows = problem.pool, problem.rows
        terms = pool.map(_TraceLookahead.terms, self)
        status = pool.call(_flag_bad_terms, status, rows, problem.eligible, terms)
        return pool.call(_scores_from_terms, self.outputs, terms, rows), status

    def ranks(self, job: SelectionJob, chunk: Chunk) -> Array:
        """Return the chunk's scores, which serve as its ranks since these rows have no costs."""
        return _scores_from_terms(self.outputs, self.terms(chunk), RowAttributes.plain(len(chunk.x)))

    def after_picking(self, job: SelectionJob, chunk: Chunk) -> tuple["_TraceLookahead", Array]:
        """Update each output's root and weighting by the chunk's one row. Also return the score that it had."""
        n_picks = cast(Array, self.n_picks)
        outputs = []
        for output in self.outputs:
            root, update = observe_one_row(output.root, output.whiten(chunk.phi), output.noise, n_picks)
            outputs.append(replace(output, root=root, weighting=output.weighting.after(update)))
        score = self.ranks(job, chunk)[0]
        return _TraceLookahead(tuple(outputs), whiteners=None, n_picks=n_picks + 1), score


def _scores_from_terms(outputs: _Outputs, terms: TraceTerms, rows: RowAttributes) -> Array:
    """Return each row's score, given the noise of its label for each output."""
    return terms.scores(noise_by_output(outputs, rows))


def _flag_bad_terms(status: Status, rows: RowAttributes, eligible: Array, terms: TraceTerms, *, axes: Axes) -> Status:
    """Flag the first eligible row that has a term which is not finite."""
    return flag_bad_rows(status, rows, eligible, (terms.variance + terms.numerator).sum(1), axes=axes)


class TraceMethod(Method):
    """Greedy selection by a trace criterion, for beliefs over weights."""

    # Every output of a `Separate` adds to the score, not only its `lead`.
    serves_all_outputs = True

    def targets(self, criterion: Criterion) -> Array | None:
        """Return `IOptimal`'s targets, or None if they are the pool or the criterion is `AOptimal`."""
        return cast(IOptimal, criterion).targets if has_targets(criterion) else None

    def lookahead(self, problem: PoolProblem) -> tuple[_TraceLookahead, Status]:
        """Return a lookahead given the pending rows. If the job makes picks, it can observe them one at a time."""
        makes_picks = problem.job.makes_picks
        outputs, status = _first_outputs(problem, block_size=1 if makes_picks else 0)
        lookahead, status = _fresh_lookahead(problem, UnmixedPool.with_ordinary_features(problem.pool), outputs, status)
        if makes_picks:
            lookahead = _TraceLookahead(lookahead.outputs, whiteners=None, n_picks=jnp.int32(0))
        return lookahead, status

    def select(self, problem: PoolProblem, plan: BlockPlan) -> tuple[Picks, Status]:
        """Run epochs, each of which is a series of rounds, until no more picks are wanted or possible."""
        pool, rows = problem.pool, problem.rows
        plan = plan.for_proposals(len(pool), pool.space.m)
        first_outputs, status = _first_outputs(problem, plan.block_size)
        unmixed_pool = UnmixedPool.of(pool)
        # A `Factored` basis has Nyström features, which are kernel values times a constant matrix. *Unmixed* features
        # skip that matrix, which must then be folded (multiplied) into whatever multiplies them. Testing a block always
        # allows that. Whitening allows it only if the roots are dense.
        are_dense = all(isinstance(output.root, DenseRoot) for output in first_outputs)
        pool_to_whiten = unmixed_pool if are_dense else UnmixedPool.with_ordinary_features(pool)

        def one_epoch(state: LoopState[_Outputs]) -> LoopState[_Outputs]:
            outputs, status = pool.call(_with_fresh_roots, state.method_state, first_outputs, state.status)
            lookahead, status = _fresh_lookahead(problem, pool_to_whiten, outputs, status)
            terms = pool_to_whiten.pool.map(_TraceLookahead.terms, lookahead)
            status, largest_ratios = pool.call(_inspect_fresh_terms, status, rows, state.free, terms)
            n_copies = None
            if pool.tentative_shortlist_size(plan) < len(pool):
                n_copies = count_earlier_copies(pool, rows, problem.eligible, terms.numerator)

            epoch = _TraceEpoch(lookahead.outputs, terms, fresh_terms=terms, is_fresh=as_leaf(True))
            inner = LoopState(state.picks, state.free, epoch, status, is_running=pool.call(_has_no_fault, status))
            inner = run_rounds(pool, rows, inner, _EpochRound(problem, plan, unmixed_pool, largest_ratios, n_copies))
            outputs = tuple(replace(output, weighting=None) for output in inner.method_state.outputs)
            return replace(state, picks=inner.picks, method_state=outputs, status=status)

        # `run_rounds` refreshes `free` before each round, and stops when the picks are made or no row is open.
        state = run_rounds(pool, rows, problem.first_loop_state(first_outputs, status), one_epoch)
        return state.picks, state.status


def _first_outputs(problem: PoolProblem, block_size: int) -> tuple[_Outputs, Status]:
    """Return each output's state given the pending rows, with its multiplier but no weighting yet.

    The roots have room for blocks of `block_size` picks, which is 0 if there will be none. A lone output keeps the
    multiplier 1.
    """
    pool, job = problem.pool, problem.job
    weights = tuple(pool.call(observe_pending, given_labels, job.pending) for given_labels in problem.weight_beliefs)
    outputs, status = pool.call(_outputs_side_by_side, weights, capacity=job.capacity, block_size=block_size)
    if len(outputs) == 1:
        return outputs, status
    lookahead, _ = _fresh_lookahead(problem, UnmixedPool.with_ordinary_features(pool), outputs, status)
    pairs = zip(outputs, lookahead.outputs, strict=True)
    return tuple(pool.call(_with_multiplier, output, weighted.weighting) for output, weighted in pairs), status


def _outputs_side_by_side(
    weights: tuple[WeightsGivenPending, ...], *, capacity: int, block_size: int
) -> tuple[_Outputs, Status]:
    """Make each output's state, with its columns of the pool's features and room for the picks. Merge the statuses."""
    outputs = []
    edges = itertools.accumulate((len(gaussian.mean) for gaussian in weights), initial=0)
    for gaussian, (start, stop) in zip(weights, itertools.pairwise(edges), strict=True):
        # `observed` will hold each pick's features over its noise's deviation. The spare rows let a block of picks be
        # written whole, even near the end.
        observed = jnp.zeros((capacity + SPARE_ROWS, stop - start), gaussian.noise.dtype)
        root = gaussian.root.with_room(capacity, block_size)
        output = TraceOutput(
            root,
            weighting=None,
            observed=observed,
            noise=gaussian.noise,
            multiplier=jnp.ones_like(gaussian.noise),
            start=start,
            stop=stop,
        )
        outputs.append(output)
    return tuple(outputs), functools.reduce(Status.then, (gaussian.status for gaussian in weights))


def _with_multiplier(output: TraceOutput, weighting: Weighting) -> TraceOutput:
    """Set the output's multiplier to 1 / (trace(BS) + noise), so that the scores of several outputs are comparable."""
    identity = jnp.eye(output.stop - output.start, dtype=output.noise.dtype)
    trace = weighting.quadratic_forms(output.root, identity).sum()
    return replace(output, multiplier=1 / (trace + output.noise))


def _fresh_lookahead(
    problem: PoolProblem, unmixed_pool: UnmixedPool, outputs: _Outputs, status: Status
) -> tuple[_TraceLookahead, Status]:
    """Compute the outputs' weightings, and return a lookahead that only scores, from the features of `unmixed_pool`.

    Those features are the ordinary ones if its `basis` is None. The roots must be fresh: they must have had no update
    since they were computed from a factor.
    """
    pool = unmixed_pool.pool
    weighted_outputs, pool_whiteners = [], []
    for output in outputs:
        whitener = pool_whitener = OutputWhitener(output.root, output.start, output.stop)
        if unmixed_pool.basis is not None:
            pool_whitener = pool.call(_whitener_of_unmixed, output, unmixed_pool.basis, m=pool.space.m)
        weighting, status = weighting_for(problem.job.criterion, pool, whitener, status, pool_whitener)
        weighted_outputs.append(replace(output, weighting=weighting))
        pool_whiteners.append(pool_whitener)
    return _TraceLookahead(tuple(weighted_outputs), tuple(pool_whiteners)), status


def _whitener_of_unmixed(output: TraceOutput, basis: Factored, *, m: int) -> OutputWhitener:
    """Fold the basis's matrix into the output's dense root, to whiten the pool's m unmixed features."""
    matrix = output.for_unmixed_features(basis, cast(DenseRoot, output.root).matrix, m)
    return OutputWhitener(replace(output.root, matrix=matrix), output.start, output.stop)


def _with_fresh_roots(outputs: _Outputs, first_outputs: _Outputs, status: Status) -> tuple[_Outputs, Status]:
    """Recompute each root from the first root and the picks since, which removes its updates' rounding errors."""
    fresh_outputs = []
    for output, first in zip(outputs, first_outputs, strict=True):
        root = output.root.recomputed(first.root, output.observed)
        fresh_outputs.append(replace(output, root=root))
        status = status.then(root.status(output.observed))
    return tuple(fresh_outputs), status


def _inspect_fresh_terms(
    status: Status, rows: RowAttributes, free: Array, terms: TraceTerms, *, axes: Axes
) -> tuple[Status, Array]:
    """Flag a free row whose terms are not finite. Return the status, and each output's largest g / v of a free row."""
    ratios = jnp.where(free[:, None] & (terms.variance > 0), terms.numerator / terms.variance, 0)
    return _flag_bad_terms(status, rows, free, terms, axes=axes), max_over_devices(ratios.max(0), axes)


def _has_no_fault(status: Status) -> Array:
    """Return `status.ok`. Compiling this avoids an eager JAX operation when Python drives the loop."""
    return status.ok


@pytree
class _TraceEpoch:
    """The method's state within an epoch.

    Attributes:
        outputs: each output's state, given the picks so far.
        terms: the terms of the pool's rows, given those picks.
        fresh_terms: their terms at the start of the epoch, which set the size of the rounding errors.
        is_fresh: whether nothing has been picked since that start.
    """

    outputs: _Outputs
    terms: TraceTerms
    fresh_terms: TraceTerms
    is_fresh: Array


class _AcceptedProposals(NamedTuple):
    """What became of a proposed block.

    Attributes:
        picks: all the picks, with the accepted proposals.
        outputs: each output's state, given those picks.
        n_accepted: how many proposals were accepted.
        needs_new_terms: whether the epoch goes on although some proposals were rejected. The terms that were computed
            for the whole block are then wrong.
        is_running: whether the epoch goes on.
    """

    picks: Picks
    outputs: _Outputs
    n_accepted: Array
    needs_new_terms: Array
    is_running: Array


@dataclasses.dataclass(frozen=True)
class _EpochRound:
    """One round of an epoch, which proposes a block, tests it, and accepts the proposals before the first miss.

    Attributes:
        problem: the request and its pool.
        plan: the sizes of the block and the shortlist.
        passes: the pool to make passes over. Its features skip a `Factored` basis's constant matrix, if `passes.basis`
            is not None. See `UnmixedPool`.
        largest_ratios: each output's largest g / v over the free rows at the start of the epoch, (outputs,). It
            measures the size of the weighting, and so of its rounding errors. A proposal whose own g / v is far smaller
            cannot be trusted.
        n_copies: how many exact copies of each row come before it, or None if that was not worth counting.
    """

    problem: PoolProblem
    plan: BlockPlan
    passes: UnmixedPool
    largest_ratios: Array
    n_copies: Array | None

    def __call__(self, state: LoopState[_TraceEpoch]) -> LoopState[_TraceEpoch]:
        pool, rows, epoch = self.problem.pool, self.problem.rows, state.method_state
        size = pool.tentative_shortlist_size(self.plan)
        if size == len(pool):
            # Nothing is outside the shortlist, so there is nothing to test, and the pool's terms are never read.
            block = self._propose(state, as_leaf(np.arange(size), np.int32), rows, state.free)
            untested = None
            accepted = pool.call(_accept_proposals, state.picks, epoch.outputs, epoch.is_fresh, block, untested)
            terms = epoch.terms
        else:
            shortlist = pool.call(_draw_shortlist, state, rows, self.n_copies, size=size)
            block = self._propose(state, shortlist.positions, shortlist.rows, shortlist.free)
            accepted, terms = self._test(state, block, shortlist.free_outside)
        epoch = _TraceEpoch(accepted.outputs, terms, epoch.fresh_terms, is_fresh=as_leaf(False))
        return replace(state, picks=accepted.picks, method_state=epoch, is_running=accepted.is_running)

    def _propose(
        self, state: LoopState[_TraceEpoch], positions: Array, rows: RowAttributes, free: Array
    ) -> ProposedBlock:
        """Propose a block from the shortlist at these positions of the pool. `rows` and `free` are the shortlist's."""
        pool = self.problem.pool
        arguments = state.picks, state.method_state.outputs, self.largest_ratios, self.passes.basis
        return pool.call_optimised(propose_block, *arguments, pool.take(positions), rows, free, plan=self.plan)

    def _test(
        self, state: LoopState[_TraceEpoch], block: ProposedBlock, free_outside: Array
    ) -> tuple[_AcceptedProposals, TraceTerms]:
        """Test the block against the rows outside its shortlist. Return what is accepted, and the terms after that."""
        pool, epoch = self.problem.pool, state.method_state
        # For each proposal and each output, the pass holds two products for a row, from which its v and g fall.
        row_size = 2 * self.plan.block_size * len(block.updates)
        misses, terms_after_all = self.passes.pool.map(
            find_misses, block, epoch.terms, epoch.fresh_terms, self.problem.rows, free_outside, row_size=row_size
        )
        accepted = pool.call(_accept_proposals, state.picks, epoch.outputs, epoch.is_fresh, block, misses)

        def terms_after_some() -> TraceTerms:
            return self.passes.pool.map(
                terms_after_accepted, (block, accepted.n_accepted), epoch.terms, row_size=row_size
            )

        return accepted, pool.branch(accepted.needs_new_terms, terms_after_some, lambda: terms_after_all)


def _draw_shortlist(
    state: LoopState[_TraceEpoch], rows: RowAttributes, n_copies: Array | None, *, size: int
) -> ProposingShortlist:
    """Draw the rows that are likely to be picked soon. The best row is included. The others affect only the speed."""
    epoch = state.method_state
    noise = noise_by_output(epoch.outputs, rows)
    ranks = epoch.terms.ranks(noise, rows.effective_cost, state.picks.open_rows(rows, state.free))
    if n_copies is not None:
        # A copy is picked only after the copies before it, so demote it. The divisor is only a rule of thumb, by which
        # two earlier copies halve a rank. The best row keeps its rank.
        ranks = jnp.where(rows.ids == BestRow.of(ranks, rows.ids).index, ranks, ranks / (1 + n_copies / 2))
    return ProposingShortlist.of(ranks, rows, state.free, size)


def _accept_proposals(
    picks: Picks, outputs: _Outputs, is_fresh: Array, block: ProposedBlock, misses: Misses | None, *, axes: Axes
) -> _AcceptedProposals:
    """Accept the proposals before the first miss on any device, or all of them if there was nothing to test.

    The first proposal is accepted even if it is a miss, unless that miss is in doubt and the terms are no longer fresh.
    A miss is *in doubt* if rounding errors could have decided it.

    The epoch ends if the first miss is in doubt, or if every proposal was accepted but they did not fill a block, or if
    no more picks are wanted.
    """
    block_size = len(block.scores)
    # `block.best_rows` has each proposal's rank and index, and `block.rows` its attributes.
    n_proposed = block.best_rows.exists.sum(dtype=jnp.int32)
    n_accepted = n_proposed
    is_in_doubt = jnp.bool(False)
    if misses is not None:
        first_miss = min_over_devices(misses.first_miss.min().astype(jnp.int32), axes)
        first_doubt = min_over_devices(misses.first_doubt.min().astype(jnp.int32), axes)
        is_in_doubt = (first_miss < block_size) & (first_doubt == first_miss)
        # The first proposal is the best of the whole pool, unless subtraction has left the pool's terms in doubt.
        is_first_certain = is_fresh | ~is_in_doubt
        n_accepted = jnp.minimum(jnp.maximum(first_miss, is_first_certain), n_proposed)  # True counts as 1.
    pairs = zip(outputs, block.updates, strict=True)
    outputs = tuple(output.after(update, n_accepted, picks.count) for output, update in pairs)
    picks = picks.extended(block.rows, block.scores, n_accepted)
    has_rejected = n_accepted < n_proposed
    is_running = ~is_in_doubt & (has_rejected | (n_proposed == block_size)) & picks.wants_more
    return _AcceptedProposals(
        picks, outputs, n_accepted, needs_new_terms=is_running & has_rejected, is_running=is_running
    )
