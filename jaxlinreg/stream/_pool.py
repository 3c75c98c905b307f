"""A pool on disk, with the same operations as one on the device. Its loops and branches run on the host."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from .._greedy.plan import Plan
from .._greedy.pool import HeldPool, Space
from .._runtime.devices import Axes, run
from .._runtime.inputs import as_array
from .._runtime.sources import Source
from ._passes import aligned_zeros, load, one_ahead
from ._progress import Counter

T = TypeVar("T")
SHORTLIST_CHUNKS = 8


@dataclasses.dataclass(frozen=True)
class DiskPool:
    """It holds a few numbers for each row, and eight chunks' worth of rows at most."""

    source: Source
    space: Space
    chunk_size: int
    counter: Counter
    axes: Axes = ()

    def __len__(self) -> int:
        return self.source.shape[0]

    def _pass(
        self, kernel: Callable[..., T], shared: object, per_row: object, **options: Any
    ) -> Iterator[tuple[slice, T]]:
        on_host = jax.tree.map(np.asarray, per_row)

        def launch(chunk: tuple[slice, np.ndarray]) -> T:
            part, rows = chunk
            arguments = self.space, shared, as_array(rows, "pool"), jax.tree.map(lambda leaf: leaf[part], on_host)
            return run(kernel, arguments, (), **options)

        self.counter.start_pass()
        parts = (slice(start, start + self.chunk_size) for start in range(0, len(self), self.chunk_size))
        for (part, rows), result in one_ahead(
            ((part, load(self.source, part.start, part.stop)) for part in parts), launch
        ):
            yield part, jax.tree.map(np.asarray, result)
            self.counter.update(rows=part.start + len(rows))

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, width: int = 0, whole: bool = False) -> T:
        results: Any = None
        for part, result in self._pass(_mapped, shared, per_row, fn=fn, width=width, whole=whole):
            if part.start == 0:
                results = jax.tree.map(lambda leaf: aligned_zeros((len(self), *leaf.shape[1:]), leaf.dtype), result)
            for buffer, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(result), strict=True):
                buffer[part] = leaf
        return jax.device_put(results)

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        sums: Any = None
        for _, terms in self._pass(_summed, shared, per_row, fn=fn):
            wide = jax.tree.map(np.float64, terms)
            sums = wide if sums is None else jax.tree.map(np.add, sums, wide)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, self.space.dtype), sums))

    def take(self, positions: Array) -> HeldPool:
        wanted, like = np.asarray(positions), self.source.read(0, 1)
        rows = aligned_zeros((len(wanted), *like.shape[1:]), like.dtype)
        # A few rows are read one by one. For more, a source that only has slices must be read through.
        step = self.chunk_size if len(wanted) > 128 or self.source.is_array else 1
        if step > 1 and not self.source.is_array:
            self.counter.start_pass()
        edges = [0, *(np.flatnonzero(np.diff(wanted // step)) + 1), len(wanted)]
        for first, last in zip(edges, edges[1:], strict=False):
            some = wanted[first:last]
            rows[first:last] = self.source.read(int(some[0]), int(some[-1]) + 1)[some - some[0]]
        return HeldPool(as_array(rows, "pool"), self.space)

    def shortlist_size(self, plan: Plan) -> int:
        return min(SHORTLIST_CHUNKS * self.chunk_size, len(self))

    def proposing_size(self, plan: Plan) -> int:
        """Longer than on the device, since a wrong proposal costs a read of the pool."""
        return min(self.shortlist_size(plan), max(2**23 // self.space.m, 1024))

    def call(self, fn: Callable[..., T], *arguments: object, **options: Any) -> T:
        return run(fn, arguments, (), **options)

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        while going(state):
            state = step(state)
        return state

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if choice else if_false()

    def announce(self, picks: Array) -> None:
        self.counter.update(picks=int(picks))


def _mapped(
    space: Space,
    shared: object,
    x: Array,
    per_row: tuple[object, ...],
    *,
    axes: Axes,
    fn: Callable[..., T],
    width: int,
    whole: bool,
) -> T:
    return HeldPool(x, space).map(fn, shared, *per_row, width=width, whole=whole)


def _summed(
    space: Space, shared: object, x: Array, per_row: tuple[object, ...], *, axes: Axes, fn: Callable[..., T]
) -> T:
    return HeldPool(x, space).sum(fn, shared, *per_row)
