"""A preconditioner for the conjugate gradients of `iterative.py`, which solves each block of nearby rows exactly.

The system's matrix is B = I + W½KW½, where K is a posterior kernel's matrix and W½ holds the rows' `sqrt_precision`.
The rows are cut into blocks twice, in different directions, so that most neighbours share a block in one of the two.
The preconditioner is the sum of the inverses of those blocks of B (additive Schwarz).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.chunks import map_rows
from ..._linalg.algebra import crossprod, dot, invert_factor
from ..._runtime.devices import run_program
from ..._runtime.pytree import pytree
from ...kernels._core import Embedded
from .posterior_kernel import PosteriorKernel

BLOCK_ROWS = 1024
# Rows are placed by their kernel values at this many of the observed rows.
_LANDMARKS = 128


@pytree
class BlockPreconditioner:
    """The blocks of nearby rows, each with the inverse of its part of B.

    Attributes:
        positions: the rows in each block, in rising order, (blocks, BLOCK_ROWS).
        inverse_factors: R⁻¹ for each block's Cholesky factor R, in float32 to save memory.
    """

    positions: Array
    inverse_factors: Array

    @classmethod
    def of(cls, kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array) -> "BlockPreconditioner":
        """Return the preconditioner for these rows, which must fill a whole number of blocks."""
        coordinates = np.asarray(run_program(_landmark_coordinates, (kernel, rows), ()))
        all_rows = np.arange(len(coordinates))
        blocks = [block for axis in (0, 1) for block in _split_into_blocks(coordinates, all_rows, axis)]
        positions = np.array(blocks, np.int32)
        inverse_factors = run_program(_inverse_factors, (kernel, rows, sqrt_precision, positions), ())
        return cls(jax.device_put(positions), inverse_factors)

    def solve(self, columns: Array, is_used: Array) -> Array:
        """Return about B⁻¹ · columns, where each column's system has only the rows that `is_used` marks for it.

        A column may leave out only some last rows, since the factor of the others is then a corner of the whole.
        """

        def add_block(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            positions, inverse_factor = block
            inverse_factor = inverse_factor.astype(columns.dtype)
            whitened = is_used[positions] * crossprod(inverse_factor, columns[positions])
            return total.at[positions].add(dot(inverse_factor, whitened)), None

        return lax.scan(add_block, jnp.zeros_like(columns), (self.positions, self.inverse_factors))[0]


def _landmark_coordinates(kernel: PosteriorKernel, rows: Embedded) -> Array:
    """Return coordinates in which rows lie about as the kernel sees them: its values at landmarks, less their mean."""
    landmarks = kernel.given_first(_LANDMARKS)

    def coordinates_of(chunk: Embedded) -> Array:
        products = landmarks.products(chunk)
        return products - products.mean(1, keepdims=True)

    return map_rows(coordinates_of, rows, row_size=_LANDMARKS)


def _split_into_blocks(coordinates: np.ndarray, positions: np.ndarray, axis: int) -> list[np.ndarray]:
    """Split these rows into blocks, by halving them again and again across their principal axis number `axis`."""
    if len(positions) <= BLOCK_ROWS:
        return [np.sort(positions)]
    centred = coordinates[positions] - coordinates[positions].mean(0)
    direction = np.linalg.eigh(centred.T @ centred)[1][:, -1 - axis]
    in_order = positions[np.argsort(centred @ direction)]
    n_blocks = len(positions) // BLOCK_ROWS
    halves = np.split(in_order, [n_blocks // 2 * BLOCK_ROWS])
    return [block for half in halves for block in _split_into_blocks(coordinates, half, axis)]


def _inverse_factors(kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array, positions: Array) -> Array:
    """Factor each block of B, and return the factors' inverses."""

    def invert_block(block_positions: Array) -> Array:
        block = jax.tree.map(lambda leaf: leaf[block_positions], (rows, sqrt_precision))
        return invert_factor(kernel.factor_for(*block)).astype(jnp.float32)

    return lax.map(invert_block, positions)
