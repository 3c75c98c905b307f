"""Loops over tiles of rows, and a triangular solve by them, on buffers of which only the first rows are used.

The loops stop at the last tile in use. So one small program serves every number of rows, at the cost of those rows.
Their counts are not static, so they have no reverse-mode derivative.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .algebra import crossprod, whiten

T = TypeVar("T")

TILE = 512


def tile_of(rows: T, number: Array) -> T:
    """Returns one tile of each array that runs over rows."""
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, number * TILE, TILE), rows)


def over_tiles(n_used: Array, step: Callable[[Array, T], T], state: T) -> T:
    """Applies step(number, state) for each tile that holds one of the first `n_used` rows."""
    return lax.fori_loop(jnp.int32(0), -(-n_used // TILE), step, state)


def _block(matrix: Array, row: Array, column: Array) -> Array:
    return lax.dynamic_slice(matrix, (row * TILE, column * TILE), (TILE, TILE))


def tiled_whitening(factor: Array, rows_at: Callable[[Array], Array], n_used: Array) -> Array:
    """Returns R⁻ᵀB, (size, m), where rows_at(number) gives a tile of B's rows. It is zero past the tiles in use."""

    def add_tile(number: Array, solved: Array) -> Array:
        def subtract(above: Array, rest: Array) -> Array:
            return rest - crossprod(_block(factor, above, number), tile_of(solved, above))

        rest = lax.fori_loop(jnp.int32(0), number, subtract, rows_at(number))
        return lax.dynamic_update_slice_in_dim(
            solved, whiten(_block(factor, number, number), rest.T).T, number * TILE, 0
        )

    m = jax.eval_shape(rows_at, jnp.int32(0)).shape[1]
    return over_tiles(n_used, add_tile, jnp.zeros((len(factor), m), factor.dtype))
