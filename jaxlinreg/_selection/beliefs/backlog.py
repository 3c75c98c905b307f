"""Lower the variances of many rows by many picks at once, for a Gaussian over m weights.

A pick turns the weights' covariance S into S − uuᵀ, where u is its *downdate*. That lowers the variance of a row with
the features φ by (φ · u)². So one matrix product of the rows' features with the picks' downdates applies many picks.
A compiled program has fixed shapes, so the number of picks in a product is one of the plan's few `product_sizes`.
The downdates past the last pick are zero, so a product that is too large does no harm. Picks are numbered from 0.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..._linalg.algebra import dot, squared_norms
from ..._runtime.pytree import pytree, replace, static
from ..plan import BlockPlan
from ..pools.pool import Chunk, Pool


@pytree
class Backlog:
    """The picks that have not yet been subtracted from some variances.

    Attributes:
        downdates: the downdates of all the picks, followed by at least the largest product's size in rows of zeros.
        start: the number of the first pick to apply.
        stop: the number of picks so far.
        plan: the processor's ascending `product_sizes`, and its `has_counted_loops`, which says that a loop over chunks
            must hold no loop whose count depends on the data.
    """

    downdates: Array
    start: Array
    stop: Array
    plan: BlockPlan = static()


def apply_backlog(pool: Pool, variance: Array, backlog: Backlog) -> Array:
    """Subtract the backlog's picks from `variance`, the variances of the pool's rows, (n,), and return the result."""
    largest = backlog.plan.product_sizes[-1]
    if not backlog.plan.has_counted_loops:
        return pool.map(_apply_all, backlog, variance, row_size=largest)

    # On a GPU, the loop whose count depends on the data must be outside the loop over chunks.
    def one_pass(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, variance = carry
        return start + largest, pool.map(_apply_one_product, replace(backlog, start=start), variance)

    _, variance = pool.loop(functools.partial(_has_picks_left, backlog), one_pass, (backlog.start, variance))
    return variance


def _has_picks_left(backlog: Backlog, carry: tuple[Array, Array]) -> Array:
    """Say whether a loop goes on. It carries the number of the next pick to apply, and the variances so far."""
    start, _ = carry
    return start < backlog.stop


def _fall_in_variance(downdates: Array, n_picks: int, phi: Array, start: Array) -> Array:
    """Return Σ (φ · u)² for each row, over the downdates u of `n_picks` picks from number `start` on."""
    return squared_norms(dot(phi, lax.dynamic_slice_in_dim(downdates, start, n_picks).T))


def _apply_one_product(backlog: Backlog, chunk: Chunk, variance: Array) -> Array:
    """Subtract from a chunk's variances as many of the backlog's first picks as the largest product holds."""
    return variance - _fall_in_variance(backlog.downdates, backlog.plan.product_sizes[-1], chunk.phi, backlog.start)


def _apply_all(backlog: Backlog, chunk: Chunk, variance: Array) -> Array:
    """Subtract the whole backlog from a chunk's variances, while its features are in the CPU's cache."""
    sizes = backlog.plan.product_sizes
    products = [functools.partial(_fall_in_variance, backlog.downdates, size) for size in sizes]
    phi = chunk.phi

    def one_product(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, variance = carry
        # Choose the smallest product that holds the picks still to apply, or else the largest.
        choice = (backlog.stop - start > jnp.array(sizes[:-1], jnp.int32)).sum(dtype=jnp.int32)
        return start + sizes[-1], variance - lax.switch(choice, products, phi, start)

    _, variance = lax.while_loop(functools.partial(_has_picks_left, backlog), one_product, (backlog.start, variance))
    return variance
