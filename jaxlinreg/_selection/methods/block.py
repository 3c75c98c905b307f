"""The loop over single picks. It picks from the joint Gaussian of a shortlist, for as long as that beats a rival."""

from typing import Generic, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from ..._linalg.root import write_rows
from ..._runtime.pytree import pytree
from ..loop import LoopState
from ..picks import Picks, RowAttributes, at
from ..plan import BlockPlan
from ..ranking import Leader
from .marginals import Marginals, Scorer

Downdates = TypeVar("Downdates")


class Joint(Protocol[Downdates]):
    """A shortlist's Gaussian at the start of a block. What the block's picks take from it is kept apart."""

    def no_downdates(self, size: int) -> Downdates: ...

    def marginals(self, downdates: Downdates) -> Marginals: ...

    def can_observe(self, downdates: Downdates, position: Array) -> Array | bool: ...

    def observing(
        self, downdates: Downdates, position: Array, slot: Array, is_picked: Array
    ) -> tuple[Downdates, Marginals]:
        """Also returns where that one row stood before, to full precision."""


@pytree
class Block(Generic[Downdates]):
    """`chosen` are positions in the shortlist."""

    downdates: Downdates
    free: Array
    picks: Picks
    scorer: Scorer
    chosen: Array
    going: Array


def pick_a_block(
    joint: Joint[Downdates],
    rows: RowAttributes,
    state: LoopState[Scorer],
    plan: BlockPlan,
    rival: Leader | None,
    certain: Array,
) -> Block[Downdates]:
    """The rival is the best bound outside the shortlist, or None if that is the whole pool.

    The pick whose number is `certain` is known to be the shortlist's best row.
    """
    began = state.picks.count

    def pick(_: Array, block: Block[Downdates]) -> Block[Downdates]:
        slot = block.picks.count - began  # writing at the loop's own counter would split a GPU's graph
        now = joint.marginals(block.downdates)
        scorer = block.scorer
        if rival is None:
            scorer = scorer.among(now, rows, block.picks.affordable(rows, block.free), ())
        leader, is_trusted = scorer.leader(now, rows, block.picks, block.free, ())
        position = rows.position_of(leader.index)
        is_ahead = is_trusted & joint.can_observe(block.downdates, position) & (rival is None or leader.beats(rival))
        is_picked = block.going & leader.exists & (is_ahead | (block.picks.count == certain)) & (block.picks.wanted > 0)
        downdates, exact = joint.observing(block.downdates, position, slot, is_picked)
        row = at(rows, position[None])
        picks, free = block.picks.taking(row, scorer.scores(exact, row), is_picked, rows, block.free)
        return Block(
            downdates,
            free,
            picks,
            scorer.after(exact, row, is_picked),
            write_rows(block.chosen, position, slot),
            is_picked,
        )

    unused = jnp.zeros(plan.block, jnp.int32)
    first = Block(joint.no_downdates(plan.block), state.free, state.picks, state.own, unused, jnp.bool(True))
    return plan.steps(pick, first, lambda block: block.going)
