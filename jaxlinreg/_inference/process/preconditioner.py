"""A preconditioner for a process's labels, which solves each block of nearby rows exactly.

The rows are cut into blocks twice, in different directions, so that most neighbours share a block in one of the two
(additive Schwarz).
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
_LANDMARKS = 128


@pytree
class Neighbourhoods:
    """For each block, the rising `positions` of its rows, and the inverse of their factor, in float32 to save room."""

    positions: Array
    roots: Array

    @classmethod
    def of(cls, kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array) -> "Neighbourhoods":
        """For I + sKs. The rows must fill a whole number of blocks."""
        places = np.asarray(run_program(_places, (kernel, rows), ()))
        everything = np.arange(len(places))
        positions = np.array([block for axis in (0, 1) for block in _halved(places, everything, axis)], np.int32)
        return cls(jax.device_put(positions), run_program(_roots, (kernel, rows, sqrt_precision, positions), ()))

    def solve(self, columns: Array, is_used: Array) -> Array:
        """Each column may leave out some last rows, since the factor of the others is then a corner of the whole."""

        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            positions = block[0]
            root = block[1].astype(columns.dtype)
            whitened = is_used[positions] * crossprod(root, columns[positions])
            return total.at[positions].add(dot(root, whitened)), None

        return lax.scan(add, jnp.zeros_like(columns), (self.positions, self.roots))[0]


def _places(kernel: PosteriorKernel, rows: Embedded) -> Array:
    """Coordinates in which rows lie about as the kernel sees them: its values at some landmarks, less their mean."""
    landmarks = kernel.first(_LANDMARKS)

    def at(chunk: Embedded) -> Array:
        products = landmarks.products(chunk)
        return products - products.mean(1, keepdims=True)

    return map_rows(at, rows, row_size=_LANDMARKS)


def _halved(places: np.ndarray, positions: np.ndarray, axis: int) -> list[np.ndarray]:
    """Blocks of these rows, by cutting them across that principal axis again and again."""
    if len(positions) <= BLOCK_ROWS:
        return [np.sort(positions)]
    centred = places[positions] - places[positions].mean(0)
    direction = np.linalg.eigh(centred.T @ centred)[1][:, -1 - axis]
    in_order = positions[np.argsort(centred @ direction)]
    halves = np.split(in_order, [len(positions) // BLOCK_ROWS // 2 * BLOCK_ROWS])
    return [block for half in halves for block in _halved(places, half, axis)]


def _roots(kernel: PosteriorKernel, rows: Embedded, sqrt_precision: Array, positions: Array) -> Array:
    def of_block(own: Array) -> Array:
        block = jax.tree.map(lambda leaf: leaf[own], (rows, sqrt_precision))
        return invert_factor(kernel.factor_of(*block)).astype(jnp.float32)

    return lax.map(of_block, positions)
