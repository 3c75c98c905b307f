"""Loop over tiles of rows, and solve a triangular system tile by tile, in buffers whose last rows are unused.

A *tile* is `TILE` consecutive rows, and a buffer holds a whole number of them. The loops stop at the last tile in use.
So one compilation serves every number of rows in use, and the run time depends on that number, not on the buffer's
size. The loops' counts are not static, so they have no reverse-mode derivative.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .algebra import crossprod, whiten

T = TypeVar("T")

# This size is empirical.
TILE = 512


def tile_of(rows: T, number: Array) -> T:
    """Return the tile with this number, counted from 0, of each array that runs over rows."""
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, number * TILE, TILE), rows)


def over_tiles(n_used: Array, step: Callable[[Array, T], T], state: T) -> T:
    """Apply state = step(number, state) for each tile that holds one of the first `n_used` rows, and return it."""
    n_tiles = -(-n_used // TILE)  # This rounds up.
    return lax.fori_loop(jnp.int32(0), n_tiles, step, state)


def _block(matrix: Array, row_tile: Array, column_tile: Array) -> Array:
    """Return the square block of a matrix where a tile of its rows meets a tile of its columns."""
    return lax.dynamic_slice(matrix, (row_tile * TILE, column_tile * TILE), (TILE, TILE))


def tiled_forward_substitution(factor: Array, rows_at: Callable[[Array], Array], n_used: Array) -> Array:
    """Return X = R⁻ᵀB for an upper-triangular R, by forward substitution in tiles: Xᵢ = Rᵢᵢ⁻ᵀ(Bᵢ − Σⱼ<ᵢ RⱼᵢᵀXⱼ).

    rows_at(i) gives the tile Bᵢ, so B is never held whole. X has as many rows as R, and is zero past the tiles in use.
    In the unused rows of the last tile, R must be the identity and B zero.
    """

    def solve_tile(number: Array, solved: Array) -> Array:
        def subtract_tile(earlier: Array, remainder: Array) -> Array:
            return remainder - crossprod(_block(factor, earlier, number), tile_of(solved, earlier))

        remainder = lax.fori_loop(jnp.int32(0), number, subtract_tile, rows_at(number))
        tile = whiten(_block(factor, number, number), remainder.T).T
        return lax.dynamic_update_slice_in_dim(solved, tile, number * TILE, axis=0)

    n_columns = jax.eval_shape(rows_at, jnp.int32(0)).shape[1]
    return over_tiles(n_used, solve_tile, jnp.zeros((len(factor), n_columns), factor.dtype))
