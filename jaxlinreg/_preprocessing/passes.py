"""Run a compiled function over the rows of a pool, or fetch some of the rows, wherever the pool is stored.

The *pool* is the candidate set, of n rows and d columns, and a *program* is a function that `run_program` compiles. The
rows are already numbers: a `Schema` has replaced each level of a categorical column with a code.

A pool in a JAX array stays on its devices, and the program is called once. Any other pool, in the host's memory or on
disk, is fed to the program a block of rows at a time, by `_arrays.passes.prefetched`. Within a call, the program itself
bounds its memory with the loops of `_arrays.chunks`.

The pools of `_selection.pools` cannot be used here. They are built on a model's features, whereas `suggest` scans a
pool before it has any model.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_array, padded_size
from .._arrays.padding import padded_rows
from .._arrays.passes import prefetched
from .._arrays.sources import Source
from .._runtime.devices import Axes, first_row_number, run_program, sum_over_devices
from .._runtime.processor import Processor, processor_of
from .._runtime.types import Numbers

Values = TypeVar("Values")
Summary = TypeVar("Summary")
# This is a rough count of the operations for one row, as when a kernel compares it with a few thousand labelled rows.
# `run_program` uses the total, its `work`, to decide how much time XLA should spend on optimising the program.
_WORK_PER_ROW = 2.5e6
# `_rows_per_block` says why blocks are small. The number is empirical.
_MAX_BLOCK_ROWS = 2**15


def run_over_pool(
    program: Callable[..., tuple[Values, Summary]],
    shared: object,
    source: Source,
    mask: np.ndarray,
    *per_row: np.ndarray,
    **options: Hashable,
) -> tuple[Values, list[Summary]]:
    """Run a program over a whole pool, and return its values for every row and its summary of each block.

    A pool in a JAX array is one block, whose results stay on its devices. Other pools' results are NumPy arrays.

    Args:
        program: is called as program(shared, x, mask, *per_row, **options) on a block x, and also gets `axes`, the
            mesh axes that split x among devices, if it has that parameter. It returns a pytree whose leaves run over
            the block's rows, and a summary. The function is a cache key, so define it at the top of a module.
        shared: a pytree that every block needs.
        source: the pool, (n, d).
        mask: the rows to process, (n,). The program also gets False for any padding. Where the mask is False, the
            program may be given another row in place of the real one, so the values returned there are meaningless.
        per_row: further arrays with an entry for each row. If `sub_pool` padded the pool, these arrays may have the
            unpadded length, and are extended here.
        options: the program's static keywords.
    """

    def launch(x: Array, *others: np.ndarray) -> tuple[Values, Summary]:
        return run_program(program, (shared,), (x, *others), per_row=True, work=_WORK_PER_ROW * len(x), **options)

    n_rows = len(mask)
    if isinstance(source.rows, jax.Array):
        values, summary = launch(source.rows, mask, *(np.resize(array, n_rows) for array in per_row))
        return values, [summary]

    block_rows = _rows_per_block(source)
    # The last block is padded like the others, so that they all share one program. A small pool is padded less.
    padded_length = block_rows if n_rows > block_rows // 2 else 0

    def launch_block(start: int) -> tuple[Values, Summary]:
        block = slice(start, start + block_rows)
        rows = _read_block(source, block, mask[block])
        return launch(
            as_array(padded_rows(rows, at_least=padded_length), source.name),
            padded_rows(mask[block], filler=False, at_least=padded_length),
            *(padded_rows(array[block], at_least=padded_length) for array in per_row),
        )

    results = [jax.device_get(result) for _, result in prefetched(range(0, n_rows, block_rows), launch_block)]
    block_values, summaries = zip(*results, strict=True)
    # Only the last block has padding, so one cut removes it all.
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:n_rows], *block_values), list(summaries)


def _rows_per_block(source: Source) -> int:
    """Return how many rows of a pool on the host or on disk go into one call of a program.

    Unlike `_arrays.passes.rows_per_chunk`, this is a power of two, which `padded_size` leaves as it is. So a full block
    is never copied for padding. It is also small, because `suggest` scores a large pool and then scores a subset of it
    again. Small blocks have the same shape both times, so the program is compiled once.
    """
    power_of_two = 2 ** (source.block_rows.bit_length() - 1)
    least_padded_size = padded_size(1)
    return max(min(power_of_two, _MAX_BLOCK_ROWS), least_padded_size)


def _read_block(source: Source, block: slice, mask: np.ndarray) -> np.ndarray:
    """Read a block of rows. In float64, replace the rows outside `mask` with copies of one inside it, if any is."""
    rows = source.read(block.start, block.stop)
    if rows.dtype == np.float64 and not mask.all():
        # `as_array` warns if rounding to float32 loses a column's variation. Excluded rows must not affect that test.
        return np.where(mask[:, None], rows, rows[mask.argmax()])
    return rows


def is_on_an_accelerator(values: Numbers) -> bool:
    """Say whether values are on an accelerator, and so are best sorted there. On a CPU, NumPy sorts far faster."""
    return isinstance(values, jax.Array) and processor_of(values) is Processor.ACCELERATOR


def sub_pool(source: Source, positions: np.ndarray) -> tuple[Source, np.ndarray]:
    """Return the rows at these positions as a smaller pool, and a mask of its rows that are not padding.

    The rows of a JAX array stay on its devices, and are padded. Any other pool's come to the host's memory unpadded.
    """
    if not isinstance(source.rows, jax.Array):
        return Source(source.take(positions), source.name), np.ones(len(positions), bool)
    padded_positions = padded_rows(positions.astype(np.int32))
    # `work=0` asks for the quickest compilation, since a gather gains little from being optimised.
    rows = run_program(_gather_rows, (padded_positions,), (source.rows,), work=0)
    return Source(rows, source.name), np.arange(len(padded_positions)) < len(positions)


def rows_at(source: Source, positions: np.ndarray) -> np.ndarray:
    """Return the rows at a few positions as a NumPy array, (positions, d)."""
    smaller_pool, _ = sub_pool(source, positions)
    return np.asarray(smaller_pool.rows)[: len(positions)].reshape(len(positions), source.shape[1])


def _gather_rows(positions: Array, x: Array, *, axes: Axes) -> Array:
    """Return x[positions] from an array that may be split over devices.

    Each device takes the rows that it holds, and zeros for the rest, so the sum over devices has every row.
    """
    local_positions = positions - first_row_number(len(x), axes)
    # A negative position would count from the end, so it is moved out of range, where it gives zeros.
    local_positions = jnp.where(local_positions < 0, len(x), local_positions)
    rows = jnp.take(x, local_positions, axis=0, mode="fill", fill_value=0)
    return sum_over_devices(rows, axes).astype(x.dtype)
