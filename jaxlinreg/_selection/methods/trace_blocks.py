"""One block of picks for a trace criterion: propose it from a shortlist, and test it against the rest of the pool.

A *trace criterion*, such as A- or I-optimality, lowers trace(BS), for a fixed matrix B and the weights' covariance S.

A row scores g / (noise + v), summed over the *outputs*, the quantities that the belief predicts. For each output, the
row's m features φ are *whitened* to z = Wᵀφ, where the *root* W satisfies WWᵀ = the weights' covariance. The *variance*
is v = zᵀPz and the *numerator* is g = zᵀPMPz. Here M is the criterion's *weighting*, the matrix
WᵀBW, times the output's `multiplier`. P is the weights' covariance in the whitened coordinates, which is the
identity at the start of the block. Together v and g are the row's *terms*.

A pick turns P into P − uuᵀ, where u is its *downdate*. That lowers every row's v by (z·u)², and its g by (z·u)(z·q),
where q = 2PMu − (uᵀMu)u is the pick's *numerator downdate*. So one matrix product with a block's u and q gives every
row's score at every step of the block.

Those subtractions lose digits. A row is *in doubt* when its rounding errors could decide whether it beats a proposal.

A block has b steps, and a *pass* visits all n rows of the pool. A row is *free* if the mask, the earlier picks and the
quotas allow it, and *open* if it also fits the budget. Its *rank* is no ordinal, but its score per unit cost, or −inf
if it is not open. `rows` holds rows' attributes, such as their indices and costs. An `output` is a `TraceOutput`, one
output's state.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._linalg.algebra import dot, squared_norms
from ..._linalg.root import Root, RootUpdate, write_rows, zero_after
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ...basis._factored import Factored, fold_matrix_into
from ..picks import Picks, RowAttributes, rows_at
from ..plan import BlockPlan
from ..pools.feature_spaces import allowed_fall
from ..pools.pool import Chunk, HeldPool
from ..ranking import BestRow, as_ranks

# A term's rounding error is taken to be at most this many machine epsilons × its value before any subtraction.
# The number is empirical.
_ERROR_ULPS = 16


@pytree
class TraceTerms:
    """The variance v and the numerator g of some rows, each (n, outputs). A last axis may run over a block's steps."""

    variance: Array
    numerator: Array

    @classmethod
    def fall_by(cls, along_downdate: Array, along_numerator_downdate: Array) -> "TraceTerms":
        """Return how far a pick lowers the terms, from the rows' products z·u and z·q."""
        return cls(jnp.square(along_downdate), along_downdate * along_numerator_downdate)

    def minus(self, fall: "TraceTerms") -> "TraceTerms":
        return TraceTerms(self.variance - fall.variance, self.numerator - fall.numerator)

    def scores(self, noise: Array) -> Array:
        """Return g / (noise + v), summed over the outputs. A term that rounding has made negative counts as 0."""
        return (jnp.maximum(self.numerator, 0) / (noise + jnp.maximum(self.variance, 0))).sum(1)

    def ranks(self, noise: Array, cost: Array | None, is_open: Array) -> Array:
        """Return the scores, divided by the costs if there are any, with −inf for the rows that are not open."""
        scores = self.scores(noise)
        return as_ranks(scores if cost is None else scores / cost, is_open)


@pytree
class ProposedUpdate:
    """What a block of b proposals would do to one output. Unused proposals have downdates of zero.

    Attributes:
        root_update: the update to the output's root, in whitened coordinates.
        downdates: the vectors Wu, which multiply features φ as u multiplies z, (b, m).
        vectors_for_pass: the b vectors Wu and then the b vectors Wq, (2b, m). A `Factored` basis has Nyström
            features, which are kernel values times a constant matrix. If the pass skips that matrix, as an
            `UnmixedPool` does, it is multiplied into these vectors instead.
        observed: each proposal's features / its noise's standard deviation, (b, m).
        start: the first of the output's columns among the pool's features.
        stop: the column after its last.
    """

    root_update: RootUpdate
    downdates: Array
    vectors_for_pass: Array
    observed: Array
    start: int = static()
    stop: int = static()


@pytree
class TraceOutput:
    """One output's belief and weighting, given the picks so far.

    Attributes:
        root: a root of the weights' covariance.
        weighting: the criterion's `Weighting` for that root, or None while the root is about to be made afresh.
        observed: each pick's features / its noise's standard deviation, from which the root is recomputed, (slots, m).
            The slots beyond the picks so far are zero.
        noise: the model's noise variance.
        multiplier: what the output's numerators are multiplied by, to be comparable with those of the other outputs. It
            is 1 for a lone output.
        start: the first of the output's columns among the pool's features.
        stop: the column after its last.
    """

    root: Root
    weighting: Any
    observed: Array
    noise: Array
    multiplier: Array
    start: int = static()
    stop: int = static()

    def whiten(self, phi: Array) -> Array:
        """Return this output's part of the pool's features, whitened."""
        return self.root.whiten(phi[:, self.start : self.stop])

    def for_unmixed_features(self, basis: Factored | None, matrix: Array, n_pool_features: int) -> Array:
        """Return C such that (this output's unmixed features) · C = (its ordinary features) · `matrix`.

        The *unmixed* features skip the basis's constant matrix. The pool's features are those of all the outputs side
        by side, and only the last basis of such a concatenation keeps its matrix apart. So C is just `matrix` for every
        output but the last, or if there is no basis.
        """
        if basis is None or self.stop < n_pool_features:
            return matrix
        return fold_matrix_into(basis, matrix)

    def after(self, proposed: ProposedUpdate, n_accepted: Array, n_earlier: Array) -> "TraceOutput":
        """Observe the first `n_accepted` proposals of a block, which come after `n_earlier` picks."""
        update = proposed.root_update.truncated(n_accepted)
        return replace(
            self,
            root=self.root.updated(update, zero_after(proposed.downdates, n_accepted), n_earlier),
            weighting=self.weighting.after(update),
            observed=write_rows(self.observed, zero_after(proposed.observed, n_accepted), n_earlier),
        )


def noise_by_output(outputs: Sequence[TraceOutput], rows: RowAttributes) -> Array:
    """Return the noise variance of each row's label for each output, (n, outputs)."""
    return jnp.stack([rows.noise_variances(output.noise) for output in outputs], axis=1)


def terms_of(outputs: Sequence[TraceOutput], whitened: Sequence[Array]) -> TraceTerms:
    """Compute the terms of some rows afresh, from their whitened features for each output."""
    variances = [squared_norms(z) for z in whitened]
    numerators = [
        output.multiplier * output.weighting.quadratic_forms(output.root, z)
        for output, z in zip(outputs, whitened, strict=True)
    ]
    return TraceTerms(jnp.stack(variances, axis=1), jnp.stack(numerators, axis=1))


def _rows_in_doubt(
    fresh: TraceTerms, current: TraceTerms, noise: Array, cost: Array | None, ranks: Array, best_rank: Array
) -> Array:
    """Mark the open rows whose terms have fallen so far from the fresh ones that rounding could make them the best.

    `fresh` has the rows' terms from before any subtraction. `ranks` are from the `current` terms, and `best_rank` is
    the proposal's.
    """
    score_to_beat = jnp.broadcast_to(best_rank if cost is None else best_rank * cost, ranks.shape)
    # Errors in g and v of the size of their fresh values would move a score near the best by this much.
    sensitivity = (fresh.numerator + score_to_beat[:, None] * fresh.variance) / (
        noise + jnp.maximum(current.variance, 0)
    )
    sensitivity = sensitivity.sum(1)
    # `allowed_fall` is the factor by which subtraction may shrink a number before too few of its digits are left.
    has_lost_digits = sensitivity > allowed_fall(sensitivity.dtype) * score_to_beat
    could_win = current.scores(noise) + _ERROR_ULPS * jnp.finfo(sensitivity.dtype).eps * sensitivity > score_to_beat
    return (ranks > -jnp.inf) & has_lost_digits & could_win


@pytree
class ProposedBlock:
    """A block of b proposals: the picks that would be made if the shortlist were the whole pool.

    Attributes:
        best_rows: each proposal's rank and index, (b,). The rank is −inf for those that are unused.
        rows: the proposals' attributes, (b,).
        scores: their scores, (b,).
        budget_left: what could be spent before each, (b,).
        picks: all the picks, if every proposal were accepted.
        n_earlier: how many of those came before the block, and are certain.
        noise: the model's noise variance for each output, before any row's own noise scale, (outputs,).
        updates: what the proposals would do to each output.
        has_counted_loops: whether no loop's count, and no branch, may depend on the data, as suits a GPU.
    """

    best_rows: BestRow
    rows: RowAttributes
    scores: Array
    budget_left: Array
    picks: Picks
    n_earlier: Array
    noise: Array
    updates: tuple[ProposedUpdate, ...]
    has_counted_loops: bool = static()

    def falls(self, phi: Array) -> TraceTerms:
        """Return how far each proposal lowers the terms of the rows with these features, (n, outputs, b)."""
        products = [dot(phi[:, update.start : update.stop], update.vectors_for_pass.T) for update in self.updates]
        along_u, along_q = jnp.split(jnp.stack(products, axis=1), 2, axis=2)
        return TraceTerms.fall_by(along_u, along_q)


class _OutputDowndates(NamedTuple):
    """One output's vectors u, as an update to its root, and its vectors q, (b, m), for a block's proposals so far."""

    root_update: RootUpdate
    numerator_downdates: Array


@pytree
class _ProposingState:
    """The state of the loop over a block's proposals.

    Attributes:
        terms: the terms of the shortlist's rows, after the proposals so far.
        free: which of its rows may still be proposed.
        picks: the earlier picks, and the proposals so far.
        ranks: each proposal's rank, or −inf, (b,).
        budget_left: what could be spent before each, (b,).
        positions: where each is in the shortlist, (b,).
        downdates: what they have done to each output.
        is_running: whether the last step made a proposal.
    """

    terms: TraceTerms
    free: Array
    picks: Picks
    ranks: Array
    budget_left: Array
    positions: Array
    downdates: tuple[_OutputDowndates, ...]
    is_running: Array


def propose_block(
    picks: Picks,
    outputs: tuple[TraceOutput, ...],
    largest_ratios: Array,
    basis: Factored | None,
    shortlist: HeldPool,
    rows: RowAttributes,
    free: Array,
    *,
    axes: Axes,
    plan: BlockPlan,
) -> ProposedBlock:
    """Pick greedily inside a shortlist, whose terms are computed afresh, until the block is full or a pick is in doubt.

    It also stops if no more picks are wanted or possible. `rows` and `free` are the shortlist's.

    `largest_ratios` has each output's largest g / v over the pool's free rows when its weighting was computed, which
    sets the size of that weighting's rounding errors. `basis` is that of the `UnmixedPool` on which the block will be
    tested, or None if the test will use the ordinary features.
    """
    phi = shortlist.gathered_features()
    rows, free = all_gather((rows, free), axes)
    whitened = [output.whiten(phi) for output in outputs]
    noise = noise_by_output(outputs, rows)
    fresh = terms_of(outputs, whitened)

    def propose_one(_: Array, state: _ProposingState) -> _ProposingState:
        # This is the proposal's place in the block. Indexing by the loop's counter would split a GPU's CUDA graph.
        slot = state.picks.count - picks.count
        ranks = state.terms.ranks(noise, rows.effective_cost, state.picks.open_rows(rows, state.free))
        best = BestRow.of(ranks, rows.ids)
        position = rows.position_of(best.index)
        row_terms = rows_at(state.terms, position[None])
        is_accurate = ~_rows_in_doubt(fresh, state.terms, noise, rows.effective_cost, ranks, best.rank).any()
        # The weighting's errors cause an error in g in proportion to (largest ratio × v), so g must not be far below
        # that.
        is_accurate &= (
            row_terms.numerator.sum() * allowed_fall(phi.dtype) >= (largest_ratios * row_terms.variance).sum()
        )
        # The first proposal is always made, since its terms are fresh.
        is_picked = state.is_running & best.exists & state.picks.wants_more & (is_accurate | (slot == 0))
        downdates, fall = _observe_proposal(outputs, whitened, noise, state.downdates, position, slot, is_picked, plan)
        row, score = rows_at(rows, position[None]), row_terms.scores(noise[position])
        new_picks, free = state.picks.with_one_more(row, score, is_picked, rows, state.free)
        return _ProposingState(
            terms=state.terms.minus(fall),
            free=free,
            picks=new_picks,
            ranks=write_rows(state.ranks, jnp.where(is_picked, best.rank, -jnp.inf), slot),
            budget_left=write_rows(state.budget_left, state.picks.budget_left, slot),
            positions=write_rows(state.positions, position, slot),
            downdates=downdates,
            is_running=is_picked,
        )

    no_updates = [RootUpdate.empty(plan.block_size, z) for z in whitened]
    first = _ProposingState(
        terms=fresh,
        free=free,
        picks=picks,
        ranks=jnp.full(plan.block_size, -jnp.inf, phi.dtype),
        budget_left=jnp.zeros(plan.block_size, phi.dtype),
        positions=jnp.zeros(plan.block_size, jnp.int32),
        downdates=tuple(_OutputDowndates(empty, numerator_downdates=empty.downdates) for empty in no_updates),
        is_running=jnp.bool(True),
    )
    last = plan.run_block(propose_one, first, lambda state: state.is_running)

    proposed_rows = rows_at(rows, last.positions)
    # The picks' buffers have spare room for a whole block, so this slice of the scores stays within them.
    return ProposedBlock(
        best_rows=BestRow(last.ranks, proposed_rows.ids),
        rows=proposed_rows,
        scores=lax.dynamic_slice_in_dim(last.picks.scores, picks.count, plan.block_size),
        budget_left=last.budget_left,
        picks=last.picks,
        n_earlier=picks.count,
        noise=jnp.stack([output.noise for output in outputs]),
        updates=_proposed_updates(outputs, last, phi, noise, basis),
        has_counted_loops=plan.has_counted_loops,
    )


def _observe_proposal(
    outputs: tuple[TraceOutput, ...],
    whitened: list[Array],
    noise: Array,
    earlier: tuple[_OutputDowndates, ...],
    position: Array,
    slot: Array,
    is_picked: Array,
    plan: BlockPlan,
) -> tuple[tuple[_OutputDowndates, ...], TraceTerms]:
    """Observe the shortlist's row at this position, if it `is_picked`, as proposal number `slot`.

    Return each output's downdates including this proposal's, and the fall in the shortlist's terms.
    """
    downdates, along_u, along_q = [], [], []
    for number, (output, z, so_far) in enumerate(zip(outputs, whitened, earlier, strict=True)):
        root_update, u, _ = so_far.root_update.with_observation(z[position], noise[position, number], slot, is_picked)
        q = _numerator_downdate(output, so_far.root_update.downdates, u)
        z_u, z_q = plan.two_products(z, u, q)
        downdates.append(_OutputDowndates(root_update, write_rows(so_far.numerator_downdates, q, slot)))
        along_u.append(z_u)
        along_q.append(z_q)
    return tuple(downdates), TraceTerms.fall_by(jnp.stack(along_u, axis=1), jnp.stack(along_q, axis=1))


def _numerator_downdate(output: TraceOutput, earlier: Array, u: Array) -> Array:
    """Return q = 2PMu − (uᵀMu)u, where P = I − EᵀE, and the rows of E = `earlier` are the earlier downdates."""
    weighted = output.multiplier * output.weighting.times(output.root, u)
    return 2 * (weighted - dot(dot(earlier, weighted), earlier)) - dot(u, weighted) * u


def _proposed_updates(
    outputs: tuple[TraceOutput, ...], last: _ProposingState, phi: Array, noise: Array, basis: Factored | None
) -> tuple[ProposedUpdate, ...]:
    """Turn each output's whitened downdates into vectors that multiply features. `phi` is the shortlist's."""
    updates = []
    for number, (output, downdates) in enumerate(zip(outputs, last.downdates, strict=True)):
        root_update, start, stop = downdates.root_update, output.start, output.stop
        vectors = output.root.unwhiten(jnp.concatenate([root_update.downdates, downdates.numerator_downdates]))
        observed = phi[last.positions, start:stop] * lax.rsqrt(noise[last.positions, number])[:, None]
        for_pass = output.for_unmixed_features(basis, vectors.T, phi.shape[1]).T
        unwhitened_u = vectors[: len(last.positions)]
        updates.append(ProposedUpdate(root_update, unwhitened_u, for_pass, observed, start, stop))
    return tuple(updates)


@pytree
class Misses:
    """The first steps of a block at which each row of the pool contradicts it.

    Both fields are (n,), and are b for a row with no such step. They are uint8, so b must be less than 256.

    Attributes:
        first_miss: the number of the first proposal that the row beats, or might beat.
        first_doubt: the number of the first proposal at which the row is in doubt.
    """

    first_miss: Array
    first_doubt: Array


def find_misses(
    block: ProposedBlock, chunk: Chunk, terms: TraceTerms, fresh: TraceTerms, rows: RowAttributes, free_outside: Array
) -> tuple[Misses, TraceTerms]:
    """Test a block against a chunk of rows. Return their misses, and their terms after all of the proposals.

    `terms` are the rows' terms before the block, and `fresh` are those from before any subtraction. Only the rows that
    `free_outside` marks, which are free and not on the shortlist, are tested.
    """
    falls = block.falls(chunk.phi)
    best_rows = block.best_rows
    block_size = len(best_rows.rank)
    final = terms.minus(TraceTerms(falls.variance.sum(2), falls.numerator.sum(2)))
    # The second factor is each row's own noise scale, its noise variance if the model's were 1.
    noise = block.noise * rows.noise_variances(jnp.ones((), block.noise.dtype))[:, None]

    def test_every_step() -> Misses:
        return _misses_by_step(block, falls, terms, fresh, noise, rows, free_outside)

    if block.has_counted_loops:
        return test_every_step(), final
    # Most chunks have no row that comes near even the weakest proposal, by a bound on its rank over the whole block.
    # To be safe, the bound allows for twice the rounding error that `_rows_in_doubt` does.
    slack = 2 * _ERROR_ULPS * jnp.finfo(noise.dtype).eps
    max_numerator = terms.numerator - jnp.minimum(falls.numerator, 0).sum(2) + slack * fresh.numerator
    min_variance = final.variance - slack * fresh.variance
    budget_before_block = block.budget_left[0]
    is_open = replace(block.picks, budget_left=budget_before_block).open_rows(rows, free_outside)
    bounds = TraceTerms(min_variance, max_numerator).ranks(noise, rows.effective_cost, is_open)
    is_any_near = (bounds >= jnp.where(best_rows.exists, best_rows.rank, jnp.inf).min()).any()
    nowhere = jnp.full(len(bounds), block_size, jnp.uint8)
    return lax.cond(is_any_near, test_every_step, lambda: Misses(nowhere, nowhere)), final


def _misses_by_step(
    block: ProposedBlock,
    falls: TraceTerms,
    terms: TraceTerms,
    fresh: TraceTerms,
    noise: Array,
    rows: RowAttributes,
    free_outside: Array,
) -> Misses:
    """Compare each row with each proposal, by the terms that it has after the proposals before that one."""
    best_rows = block.best_rows
    steps = jnp.arange(len(best_rows.rank), dtype=jnp.int32)

    def first_step(flags: Array) -> Array:
        return jnp.where(best_rows.exists & flags, steps, len(steps)).min(1).astype(jnp.uint8)

    # A row's group has room in its quota up to and including the pick with this number.
    last_pick_with_room = block.picks.last_pick_with_room(rows)[:, None]
    # From here on, every array over rows has a last axis for the steps.
    fresh, terms, noise, rows, free_outside = rows_at((fresh, terms, noise, rows, free_outside), (..., None))
    # A product with this strictly triangular matrix sums the falls over the earlier steps.
    is_earlier = (steps[:, None] < steps).astype(noise.dtype)
    current = terms.minus(TraceTerms(dot(falls.variance, is_earlier), dot(falls.numerator, is_earlier)))
    is_free = free_outside & (block.n_earlier + steps <= last_pick_with_room)
    is_open = replace(block.picks, budget_left=block.budget_left).open_rows(rows, is_free)
    ranks = current.ranks(noise, rows.effective_cost, is_open)
    is_in_doubt = _rows_in_doubt(fresh, current, noise, rows.effective_cost, ranks, best_rows.rank)
    return Misses(first_step(is_in_doubt | BestRow(ranks, rows.ids).beats(best_rows)), first_step(is_in_doubt))


def terms_after_accepted(shared: tuple[ProposedBlock, Array], chunk: Chunk, terms: TraceTerms) -> TraceTerms:
    """Return a chunk's terms after the accepted proposals. `shared` has the block, and how many were accepted."""
    block, n_accepted = shared
    falls = block.falls(chunk.phi)
    is_accepted = jnp.arange(len(block.scores), dtype=jnp.int32) < n_accepted
    return terms.minus(TraceTerms((falls.variance * is_accepted).sum(2), (falls.numerator * is_accepted).sum(2)))
