"""A `Pool` that is read a chunk at a time, from a memmap, an HDF5 dataset, a sparse matrix or the like.

A *pass* reads every row. A *shortlist* is a subset of the best rows, which is loaded into memory to pick from.
A *program* is a compiled function. `Pool`, in `pool.py`, documents the methods in full.
The sizes in this file are empirical.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from ..._arrays.inputs import as_array
from ..._arrays.passes import aligned_zeros, load_rows, prefetched
from ..._arrays.sources import Source
from ..._runtime.devices import run_program
from ..._runtime.progress import StreamCounter
from ..plan import PROPOSING_ENTRIES, BlockPlan
from .feature_spaces import FeatureSpace
from .host_driven import HostControl, map_over, sum_over
from .pool import HeldPool

T = TypeVar("T")
#: A shortlist has this many chunks' worth of rows at most.
SHORTLIST_CHUNKS = 8
# Up to this many rows are read one by one. For more, a source that supports only slices is scanned in chunks.
_FEW_ROWS = 128


@dataclasses.dataclass(frozen=True)
class DiskPool(HostControl):
    """A pool that stays where it is stored. Selection holds only a shortlist, and a few numbers for each row.

    `HostControl` supplies the operations that read no rows: calls of programs, loops and branches.

    Attributes:
        source: the rows.
        space: what turns them into features.
        chunk_size: how many rows are read at a time.
        counter: where the passes, the rows read and the picks are reported.
        residual_stds: √(k(x, x) − the part of it that a Nyström basis's centres explain) for each row, (n,), or None.
            With them, passes see *unmixed* features, k(x, centres), which skip the costly product that makes Nyström
            features of them. These deviations would otherwise need that product too.
    """

    source: Source
    space: FeatureSpace
    chunk_size: int
    counter: StreamCounter
    residual_stds: Array | None = None
    # Every pass computes the features afresh.
    keeps_features = False

    def __len__(self) -> int:
        return self.source.shape[0]

    def _results_by_chunk(
        self, program: Callable[..., T], shared: object, per_row: object, **options: Any
    ) -> Iterator[tuple[slice, T]]:
        """Compile `program` and run it on each chunk. Yield the chunk's slice of the pool, and the result in NumPy.

        The call is program(chunk as a `HeldPool`, shared, the chunk's rows of the arrays in `per_row`, **options).
        """
        per_row_on_host = jax.tree.map(np.asarray, (self.residual_stds, per_row))

        def launch(chunk: tuple[slice, np.ndarray]) -> T:
            part, inputs = chunk
            residual_stds, chunk_per_row = jax.tree.map(lambda leaf: leaf[part], per_row_on_host)
            held = HeldPool(as_array(inputs, "pool"), self.space, residual_stds=residual_stds)
            return run_program(program, (held, shared, chunk_per_row), (), **options)

        self.counter.start_pass()
        parts = (slice(start, start + self.chunk_size) for start in range(0, len(self), self.chunk_size))
        chunks = ((part, load_rows(self.source, part.start, part.stop)) for part in parts)
        # The next chunk is read and launched before each result is waited for, so reading overlaps computing.
        for (part, inputs), result in prefetched(chunks, launch):
            yield part, jax.tree.map(np.asarray, result)
            self.counter.update(rows=part.start + len(inputs))

    def map(
        self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, unchunked: bool = False
    ) -> T:
        """Apply fn(shared, chunk, *per_row) to every chunk, join the results on the host, and move them to the device.

        A chunk that has been read is split again unless `unchunked`, by `row_size`: how many numbers `fn` holds for
        each row, or 0 for the number of features.
        """
        buffers: Any = None
        results = self._results_by_chunk(map_over, shared, per_row, fn=fn, row_size=row_size, unchunked=unchunked)
        for part, result in results:
            if part.start == 0:  # JAX on a CPU can use an aligned buffer without a copy.
                buffers = jax.tree.map(lambda leaf: aligned_zeros((len(self), *leaf.shape[1:]), leaf.dtype), result)
            for buffer, leaf in zip(jax.tree.leaves(buffers), jax.tree.leaves(result), strict=True):
                buffer[part] = leaf
        return jax.device_put(buffers)

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """Add up fn(shared, chunk, mask of the rows to count, *per_row) over every chunk, on the host in float64."""
        sums: Any = None
        for _, terms in self._results_by_chunk(sum_over, shared, per_row, fn=fn):
            terms_in_float64 = jax.tree.map(np.float64, terms)
            sums = terms_in_float64 if sums is None else jax.tree.map(np.add, sums, terms_in_float64)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, self.space.dtype), sums))

    def take(self, positions: Array) -> HeldPool:
        """Load the rows at these positions into memory."""
        wanted = np.asarray(positions)
        # A source that supports only slices reads the wanted rows in each window of `stride` rows by one slice.
        stride = self.chunk_size if len(wanted) > _FEW_ROWS else 1
        is_scan = stride > 1 and not self.source.is_indexable
        if is_scan:
            self.counter.start_pass()
        first_row = self.source.read(0, 1)  # It gives the shape and the type.
        rows = aligned_zeros((len(wanted), *first_row.shape[1:]), first_row.dtype)
        # The rows come a piece at a time, so that the shortlist is never held twice.
        piece_size = max(self.chunk_size // 8, _FEW_ROWS)
        for start in range(0, len(wanted), piece_size):
            rows[start : start + piece_size] = self.source.take(wanted[start : start + piece_size], stride)
        return HeldPool(as_array(rows, "pool"), self.space)

    def with_residual_stds(self, residual_stds: Array) -> Self:
        """Return the pool whose passes see unmixed features."""
        return dataclasses.replace(self, residual_stds=residual_stds)

    def shortlist_size(self, plan: BlockPlan) -> int:
        """Return `SHORTLIST_CHUNKS` chunks' worth of rows, whatever the plan."""
        return min(SHORTLIST_CHUNKS * self.chunk_size, len(self))

    def tentative_shortlist_size(self, plan: BlockPlan) -> int:
        """Return the number of rows in a shortlist whose picks are only proposals, which a pass must then confirm.

        It is generous, since each wrong proposal costs a pass. It holds about `PROPOSING_ENTRIES` values, at m features
        to a row.
        """
        return min(self.shortlist_size(plan), max(PROPOSING_ENTRIES // self.space.m, 1024))

    def report_progress(self, n_picks: Array) -> None:
        """Report the number of picks to the counter, as well as to any progress bar."""
        super().report_progress(n_picks)
        self.counter.update(picks=int(n_picks))
