"""The innermost loop of the lazy and dense methods, which makes a *block* of picks from one shortlist.

The *lazy* methods score again only the rows whose upper bounds might win. The *dense* ones hold a whole covariance.

A *shortlist* is a subset of s promising candidates, and the loop has the joint Gaussian of their latent values. A row's
*marginal* is its mean and variance. Rows are compared by the criterion's `rank`, which is not a matrix's rank but a
real number that increases with the score per unit cost.

At each step the loop takes the best row, observes it (with its predicted label, so that no mean changes), and so
lowers the variances of the rest. It stops when the block is full, or when the best row no longer beats the best upper
bound outside the shortlist, since a row out there might then be the greedy pick. It also stops if the best row's
variance has sunk below its *floor*, where rounding makes it unreliable, if `can_observe` refuses that row, or if no
more picks are wanted or possible.

Observing a row turns the covariance Σ into Σ − uuᵀ, and u is that pick's *downdate*. A block's downdates are kept apart
from Σ, so that the caller can apply them all by one matrix product.
"""

from typing import Generic, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from ..._linalg.root import write_rows
from ..._runtime.pytree import pytree
from ..loop import LoopState
from ..picks import Picks, RowAttributes, rows_at
from ..plan import BlockPlan
from ..ranking import BestRow
from .marginals import Marginals, Scorer

Downdates = TypeVar("Downdates")


class ShortlistRows(NamedTuple):
    """What is known of a shortlist's rows: their attributes, which of them may still be picked, and their marginals."""

    rows: RowAttributes
    free: Array
    marginals: Marginals


class JointGaussian(Protocol[Downdates]):
    """A shortlist's Gaussian at the start of a block. It never changes: the block's picks go into its `Downdates`.

    Each implementation chooses that type. It holds the vectors u so far, and whatever else they change, such as the
    variances. A `position` is a row's place in the shortlist.
    """

    def no_downdates(self, block_size: int) -> Downdates:
        """Return the downdates before the first pick, with room for a block of them."""

    def marginals(self, downdates: Downdates) -> Marginals:
        """Return the marginals of all the shortlist's rows, after these downdates."""

    def can_observe(self, downdates: Downdates, position: Array) -> Array | bool:
        """Say whether the row at this position can be picked in this block, or must wait for the next."""

    def observing(
        self, downdates: Downdates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[Downdates, Marginals]:
        """Observe the row at this position, if it `is_picked`, as pick number `slot` of the block.

        Return the new downdates, and that one row's marginals from before it was observed, to full precision.
        """


@pytree
class BlockState(Generic[Downdates]):
    """The state of the loop over a block's picks.

    Attributes:
        downdates: what the block's picks have taken from the covariance.
        free: which rows of the shortlist may still be picked, (s,).
        picks: all the picks so far, with those before the block.
        scorer: the criterion, updated by those picks.
        positions: where each of the block's picks is in the shortlist, (block size,). Later entries mean nothing.
        is_running: whether the last step made a pick.
    """

    downdates: Downdates
    free: Array
    picks: Picks
    scorer: Scorer
    positions: Array
    is_running: Array


def pick_a_block(
    joint: JointGaussian[Downdates],
    rows: RowAttributes,
    state: LoopState[Scorer],
    plan: BlockPlan,
    best_bound_outside: BestRow | None,
    n_picks_when_certain: Array,
) -> BlockState[Downdates]:
    """Pick greedily from a shortlist, for as long as the picks are sure to be the greedy ones of the whole pool.

    Args:
        joint: the shortlist's Gaussian.
        rows: the attributes of its rows.
        state: the picks so far, the shortlist's free rows, and the scorer.
        plan: how long the block is, and how its loop runs.
        best_bound_outside: the best upper bound on a rank outside the shortlist, or None if the shortlist is the whole
            pool.
        n_picks_when_certain: a value of `picks.count` at which the shortlist's best row is known to be the greedy pick.
            That pick skips the tests of the floor, of `can_observe` and of the outside bound, so that every shortlist
            yields a pick.
    """
    n_before_block = state.picks.count

    def pick(_: Array, block: BlockState[Downdates]) -> BlockState[Downdates]:
        # On a GPU, this step is one CUDA graph. Indexing by the loop's counter, the first argument, would split it.
        slot = block.picks.count - n_before_block
        marginals = joint.marginals(block.downdates)
        scorer = block.scorer
        # `among` lets the criterion adapt to the rows that are left, which needs the whole pool. Open rows are the free
        # (not yet picked or excluded) ones that the budget can pay for. Every device has them all, so `axes` is empty.
        if best_bound_outside is None:
            scorer = scorer.among(marginals, rows, block.picks.open_rows(rows, block.free), axes=())
        best, is_above_floor = scorer.best_row(marginals, rows, block.picks, block.free, axes=())
        position = rows.position_of(best.index)

        is_greedy = is_above_floor & joint.can_observe(block.downdates, position)
        if best_bound_outside is not None:
            is_greedy &= best.beats(best_bound_outside)
        is_certain = block.picks.count == n_picks_when_certain
        is_picked = block.is_running & best.exists & (is_greedy | is_certain) & block.picks.wants_more

        downdates, row_marginals = joint.observing(block.downdates, position, slot, is_picked)
        row = rows_at(rows, position[None])
        picks, free = block.picks.with_one_more(row, scorer.scores(row_marginals, row), is_picked, rows, block.free)
        scorer = scorer.after(row_marginals, row, is_picked)
        return BlockState(downdates, free, picks, scorer, write_rows(block.positions, position, slot), is_picked)

    first = BlockState(
        downdates=joint.no_downdates(plan.block_size),
        free=state.free,
        picks=state.picks,
        scorer=state.method_state,
        positions=jnp.zeros(plan.block_size, jnp.int32),
        is_running=jnp.bool(True),
    )
    return plan.run_block(pick, first, lambda block: block.is_running)
