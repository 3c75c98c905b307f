"""A pool that is read in chunks, with the same operations as one on the device."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from ..._arrays.inputs import as_array
from ..._arrays.passes import aligned_zeros, load, prefetched
from ..._arrays.sources import Source
from ..._runtime.devices import run_program
from ..._runtime.progress import Counter
from ..plan import BlockPlan
from .feature_spaces import FeatureSpace
from .host_driven import OnHost, mapped, summed
from .pool import HeldPool

T = TypeVar("T")
SHORTLIST_CHUNKS = 8
# Up to this many rows are read one by one. For more, a source that only has slices must be read through.
_FEW_ROWS = 128


@dataclasses.dataclass(frozen=True)
class DiskPool(OnHost):
    """It holds a few numbers for each row, and eight chunks' worth of rows at most."""

    source: Source
    space: FeatureSpace
    chunk_size: int
    counter: Counter
    heights: Array | None = None
    keeps_features = False

    def __len__(self) -> int:
        return self.source.shape[0]

    def _pass(
        self, kernel: Callable[..., T], shared: object, per_row: object, **options: Any
    ) -> Iterator[tuple[slice, T]]:
        on_host = jax.tree.map(np.asarray, (self.heights, per_row))

        def launch(chunk: tuple[slice, np.ndarray]) -> T:
            part, block = chunk
            heights, own = jax.tree.map(lambda leaf: leaf[part], on_host)
            held = HeldPool(as_array(block, "pool"), self.space, heights=heights)
            return run_program(kernel, (held, shared, own), (), **options)

        self.counter.start_pass()
        parts = (slice(start, start + self.chunk_size) for start in range(0, len(self), self.chunk_size))
        chunks = ((part, load(self.source, part.start, part.stop)) for part in parts)
        for (part, block), result in prefetched(chunks, launch):
            yield part, jax.tree.map(np.asarray, result)
            self.counter.update(rows=part.start + len(block))

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, whole: bool = False) -> T:
        results: Any = None
        for part, result in self._pass(mapped, shared, per_row, fn=fn, row_size=row_size, whole=whole):
            if part.start == 0:
                results = jax.tree.map(lambda leaf: aligned_zeros((len(self), *leaf.shape[1:]), leaf.dtype), result)
            for buffer, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(result), strict=True):
                buffer[part] = leaf
        return jax.device_put(results)

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        sums: Any = None
        for _, terms in self._pass(summed, shared, per_row, fn=fn):
            wide = jax.tree.map(np.float64, terms)
            sums = wide if sums is None else jax.tree.map(np.add, sums, wide)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, self.space.dtype), sums))

    def take(self, positions: Array) -> HeldPool:
        wanted = np.asarray(positions)
        stride = self.chunk_size if len(wanted) > _FEW_ROWS else 1
        if stride > 1 and not self.source.is_indexable:
            self.counter.start_pass()
        like = self.source.read(0, 1)
        rows = aligned_zeros((len(wanted), *like.shape[1:]), like.dtype)
        # A piece at a time, so that the shortlist is never held twice.
        size = max(self.chunk_size // 8, _FEW_ROWS)
        for start in range(0, len(wanted), size):
            rows[start : start + size] = self.source.take(wanted[start : start + size], stride)
        return HeldPool(as_array(rows, "pool"), self.space)

    def with_heights(self, heights: Array) -> Self:
        return dataclasses.replace(self, heights=heights)

    def shortlist_size(self, plan: BlockPlan) -> int:
        return min(SHORTLIST_CHUNKS * self.chunk_size, len(self))

    def proposing_size(self, plan: BlockPlan) -> int:
        """Longer than on the device, since a wrong proposal costs a read of the pool."""
        return min(self.shortlist_size(plan), max(2**23 // self.space.m, 1024))

    def announce(self, picks: Array) -> None:
        super().announce(picks)
        self.counter.update(picks=int(picks))
