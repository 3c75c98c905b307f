"""The sizes and the kinds of loop that suit each processor. A plan changes the speed, but not the rule for picks.

A *shortlist* is a subset of the most promising candidates. Shortlists may be nested, and picks are made from the
*innermost*. A *block* is a series of picks from one shortlist, during which no other row is read. Some methods only
*propose* a block from a shortlist, and then test the proposals against the rest of the pool.

Throughout, n is the number of rows, m the number of features, and an *entry* is one feature of one row. The sizes
and thresholds in this file are empirical.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot
from .._runtime.processor import Processor

T = TypeVar("T")

#: For a belief with a kernel, a pool of up to this many rows is picked from by its dense covariance.
DENSE_ROWS = 4096
#: Up to this many picks from such a pool compute only the rows of that covariance that they read.
FEW_PICKS = 16
#: Buffers have this many rows to spare, so that a block can be written or read whole even near the end.
SPARE_ROWS = 128
#: A shortlist that proposes picks grows with the pool, but only up to this many entries.
PROPOSING_ENTRIES = 2**23
# Past this many entries, a CPU gains from reading a shortlist once for two products.
_CACHED_ENTRIES = 2**19


@dataclasses.dataclass(frozen=True)
class BlockPlan:
    """How the picks are split into blocks, and how long the shortlists are.

    Attributes:
        has_counted_loops: whether a block runs a fixed number of steps, of which the surplus ones do nothing.
            A GPU then need not wait for the CPU to say whether to go on. It is True only in an accelerator's plan.
        block_size: the most picks in a block.
        innermost_entries: about how many entries the innermost shortlist has.
        shortlist_entries: the most entries of a shortlist between the innermost and the pool. With 0 there is none.
        product_sizes: the values of k, in rising order, for which the product ΦU is compiled. It lowers the variances
            of rows with the features Φ by k picks at once, whose downdates are the columns of U, (m, k).
        proposing_share: the fraction of a large pool that `AOptimal` or `IOptimal` proposes picks from. With 0
            the shortlist has its least size (see `tentative_shortlist_size`).
        takes_whole_pool: whether the pool is so small that every shortlist holds all its rows.
    """

    has_counted_loops: bool
    block_size: int
    innermost_entries: int
    shortlist_entries: int
    product_sizes: tuple[int, ...]
    proposing_share: float
    takes_whole_pool: bool = False

    def innermost_size(self, m: int) -> int:
        """Return the length of the innermost shortlist, whose rows are scored again after every pick.

        That is `innermost_entries` / m, with m counted as at least 256, and with no fewer than 256 rows.
        """
        return min(max(self.innermost_entries // m, 256), self.innermost_entries // 256)

    def shortlist_size(self, n: int, m: int) -> int:
        """Return the length of a shortlist that is drawn from n rows.

        With `takes_whole_pool` it is n. Otherwise it is n/12, or n/8 for over 2¹⁸ rows, capped by `shortlist_entries`.
        If that is under three times the innermost size, the innermost size is used instead, or n if n is smaller.
        """
        if self.takes_whole_pool:
            return n
        divisor = 8 if n > 2**18 else 12
        size = min(n // divisor, self.shortlist_entries // m)
        if size >= 3 * self.innermost_size(m):
            return size
        return min(n, self.innermost_size(m))

    def tentative_shortlist_size(self, n: int, m: int) -> int:
        """Return the length of a shortlist that proposes picks, which a pass over all n rows must then test.

        With `takes_whole_pool` it is n. Otherwise it is `proposing_share` of the rows, capped by `PROPOSING_ENTRIES`,
        but at least the innermost size (four times that without counted loops), and never more than n.
        """
        if self.takes_whole_pool:
            return n
        least = self.innermost_size(m) * (1 if self.has_counted_loops else 4)
        by_share = min(int(self.proposing_share * n), PROPOSING_ENTRIES // m)
        return min(n, max(least, by_share))

    def for_proposals(self, n: int, m: int) -> "BlockPlan":
        """Return the plan for proposed blocks, which are twice as long if the proposing shortlist is long.

        A long shortlist is less likely to lack the true pick, so more of a block's proposals pass their test.
        """
        is_long = not self.takes_whole_pool and self.proposing_share * n > 16 * self.innermost_size(m)
        return dataclasses.replace(self, block_size=2 * self.block_size) if is_long else self

    def for_dense_picks(self, n_picks: int) -> "BlockPlan":
        """Return the plan for a dense covariance. Few picks get short blocks, since surplus steps can cost time."""
        if n_picks <= 256:
            return dataclasses.replace(self, block_size=64)
        return dataclasses.replace(self, block_size=256 if self.has_counted_loops else 128)

    def two_products(self, rows: Array, first: Array, second: Array) -> tuple[Array, Array]:
        """Return rows @ first and rows @ second, each (n,), for two vectors, (m,).

        They are sums that the compiler can fuse, or on a CPU one matrix product if `rows` is large.
        """
        if self.has_counted_loops or rows.size <= _CACHED_ENTRIES:
            return (rows * first).sum(1), (rows * second).sum(1)
        both = dot(rows, jnp.stack([first, second], axis=1))
        return both[:, 0], both[:, 1]

    def run_block(self, step: Callable[[Array, T], T], state: T, is_running: Callable[[T], Array]) -> T:
        """Apply step(number, state) up to `block_size` times.

        A counted loop goes on after `is_running` turns False, so `step` must then make no further pick.
        """
        if self.has_counted_loops:
            return lax.fori_loop(jnp.int32(0), jnp.int32(self.block_size), step, state)

        def is_unfinished(carry: tuple[Array, T]) -> Array:
            number, state = carry
            return (number < self.block_size) & is_running(state)

        def next_step(carry: tuple[Array, T]) -> tuple[Array, T]:
            number, state = carry
            return number + 1, step(number, state)

        _, last_state = lax.while_loop(is_unfinished, next_step, (jnp.int32(0), state))
        return last_state


PLANS = {
    Processor.CPU: BlockPlan(
        has_counted_loops=False,
        block_size=32,
        innermost_entries=2**17,
        shortlist_entries=2**25,
        product_sizes=(24, 48, 64, 96, 128),
        proposing_share=0.025,
    ),
    Processor.ACCELERATOR: BlockPlan(
        has_counted_loops=True,
        block_size=16,
        innermost_entries=2**23,
        shortlist_entries=0,
        product_sizes=(128,),
        proposing_share=0,
    ),
}
