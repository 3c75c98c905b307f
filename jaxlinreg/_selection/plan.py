"""How selection is laid out for each kind of processor. A plan changes the speed, and never the picks."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot
from .._runtime.target import Target

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class BlockPlan:
    """`block` picks are made from the innermost shortlist before anything larger is touched.

    Where loops are `counted`, the picks of a block run without the host, and those not wanted do nothing.
    """

    counted: bool
    block: int
    innermost_entries: int
    held_entries: int
    widths: tuple[int, ...]  # picks applied by one matrix product, from the narrowest
    proposing_share: float  # of a large pool, which a trace criterion proposes picks from
    whole: bool = False  # whether the pool is its own shortlist

    def innermost(self, m: int) -> int:
        """Rows that are rescored after every pick. Their features stay in the cache."""
        return min(max(self.innermost_entries // m, 256), self.innermost_entries // 256)

    def proposing_size(self, n: int, m: int) -> int:
        least = self.innermost(m) * (1 if self.counted else 4)
        return n if self.whole else min(n, max(least, min(int(self.proposing_share * n), 2**23 // m)))

    def for_proposals(self, n: int, m: int) -> "BlockPlan":
        """A long shortlist stays right for longer, so its blocks are longer too."""
        is_long = not self.whole and self.proposing_share * n > 16 * self.innermost(m)
        return dataclasses.replace(self, block=2 * self.block) if is_long else self

    def for_dense_picks(self, k: int) -> "BlockPlan":
        """A counted block makes all its steps, so it is long only where there are many picks."""
        return dataclasses.replace(self, block=(256 if self.counted else 128) if k > 256 else 64)

    def shortlist_size(self, n: int, m: int) -> int:
        """Each shortlist is a share of the rows above it, until that is nearly the innermost's size."""
        if self.whole:
            return n
        size = min(n // (8 if n > 2**18 else 12), self.held_entries // m)
        return size if size >= 3 * self.innermost(m) else min(n, self.innermost(m))

    def two_products(self, rows: Array, first: Array, second: Array) -> tuple[Array, Array]:
        """rows @ first and rows @ second. A GPU fuses the sums into its graph, and a CPU reads the rows once."""
        if self.counted or rows.size <= 2**19:
            return (rows * first).sum(1), (rows * second).sum(1)
        both = dot(rows, jnp.stack([first, second], axis=1))
        return both[:, 0], both[:, 1]

    def steps(self, step: Callable[[Array, T], T], state: T, going: Callable[[T], Array]) -> T:
        """Up to a block of step(number, state). Once `going` is False, a step must change nothing."""
        if self.counted:
            return lax.fori_loop(jnp.int32(0), jnp.int32(self.block), step, state)

        def unfinished(carry: tuple[Array, T]) -> Array:
            number, state = carry
            return (number < self.block) & going(state)

        return lax.while_loop(unfinished, lambda carry: (carry[0] + 1, step(*carry)), (jnp.int32(0), state))[1]


PLANS = {
    Target.CPU: BlockPlan(
        counted=False,
        block=32,
        innermost_entries=2**17,
        held_entries=2**25,
        widths=(24, 48, 64, 96, 128),
        proposing_share=0.025,
    ),
    Target.ACCELERATOR: BlockPlan(
        counted=True, block=16, innermost_entries=2**23, held_entries=0, widths=(128,), proposing_share=0
    ),
}
# Up to this many picks on a process need only their own rows of the covariance.
FEW_PICKS = 16
# Buffers that are written or read a block at a time have this many rows to spare.
SPARE = 128
