"""A block preconditioner for the conjugate gradients of `iterative.py`. It inverts each block of nearby rows directly.

The system's matrix is B = I + W½KW½, where K is the kernel's matrix conditioned on the rows that `kernel` has already
observed, and W½ is the diagonal matrix of `sqrt_precision`, √(noise precision / prior precision). The rows are
partitioned into blocks twice, along different directions, so that most neighbours share a block in one partition. The
preconditioner is the sum of the inverses of those blocks of B (additive Schwarz), to float32's accuracy.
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

# The size of a block and the number of landmarks are empirical.
BLOCK_ROWS = 1024
# A row's coordinates are its prior kernel values at this many *landmarks*, which are the kernel's first observed rows.
_LANDMARKS = 128


@pytree
class BlockPreconditioner:
    """The blocks of nearby rows, each with the inverse of its part of B.

    Attributes:
        positions: the indices of each block's rows, in ascending order, (blocks, BLOCK_ROWS). The blocks of both
            partitions are stacked, so each row appears twice.
        inverse_factors: R⁻¹ for the upper Cholesky factor R of each block of B, in float32 to save memory.
    """

    positions: Array
    inverse_factors: Array

    @classmethod
    def of(cls, kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array) -> "BlockPreconditioner":
        """Return the preconditioner for these rows, which must fill whole blocks.

        The rows are *embedded*: `kernel.prior` has already done the part of its work that needs only one row at a time.
        """
        coordinates = np.asarray(run_program(_landmark_coordinates, (kernel, rows), ()))
        all_rows = np.arange(len(coordinates))
        blocks = [block for pc_index in (0, 1) for block in _split_into_blocks(coordinates, all_rows, pc_index)]
        positions = np.array(blocks, np.int32)
        inverse_factors = run_program(_inverse_factors, (kernel, rows, sqrt_precision, positions), ())
        return cls(jax.device_put(positions), inverse_factors)

    def solve(self, columns: Array, is_used: Array) -> Array:
        """Apply the preconditioner to each column, restricted to the rows that the same column of `is_used` marks.

        Both arrays are (rows, columns). Each column of `is_used` must be a prefix mask: True, and then False. The used
        rows then come first in every block, so their Cholesky factor is the leading corner of the block's factor.
        """

        def add_block(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            positions, inverse_factor = block
            inverse_factor = inverse_factor.astype(columns.dtype)
            whitened = is_used[positions] * crossprod(inverse_factor, columns[positions])
            return total.at[positions].add(dot(inverse_factor, whitened)), None

        total, _ = lax.scan(add_block, jnp.zeros_like(columns), (self.positions, self.inverse_factors))
        return total


def _landmark_coordinates(kernel: PosteriorKernel, rows: Embedded) -> Array:
    """Return each row's kernel values at the landmarks, less their mean. Similar rows get nearby coordinates."""
    landmarks = kernel.given_first(_LANDMARKS)

    def coordinates_of(chunk: Embedded) -> Array:
        products = landmarks.prior_with_slots(chunk)
        return products - products.mean(1, keepdims=True)

    return map_rows(coordinates_of, rows, row_size=_LANDMARKS)


def _split_into_blocks(coordinates: np.ndarray, positions: np.ndarray, pc_index: int) -> list[np.ndarray]:
    """Split the rows at `positions` into blocks, by recursively bisecting them along a principal component.

    `pc_index` is 0 for the first principal component of the rows being split, and 1 for the second.
    """
    if len(positions) <= BLOCK_ROWS:
        return [np.sort(positions)]
    centred = coordinates[positions] - coordinates[positions].mean(0)
    _, eigenvectors = np.linalg.eigh(centred.T @ centred)  # The greatest eigenvalue's comes last.
    direction = eigenvectors[:, -1 - pc_index]
    in_order = positions[np.argsort(centred @ direction)]
    n_blocks = len(positions) // BLOCK_ROWS
    halves = np.split(in_order, [n_blocks // 2 * BLOCK_ROWS])
    return [block for half in halves for block in _split_into_blocks(coordinates, half, pc_index)]


def _inverse_factors(kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array, positions: Array) -> Array:
    """Factor each block of B, and return the factors' inverses."""

    def invert_block(block_positions: Array) -> Array:
        block = jax.tree.map(lambda leaf: leaf[block_positions], (rows, sqrt_precision))
        return invert_factor(kernel.factor_for(*block)).astype(jnp.float32)

    return lax.map(invert_block, positions)
