"""The candidates, as the greedy methods see them: on one device, sharded, or on disk."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, Self, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import map_rows, sum_rows
from ..._components.component import nan_at_bad_rows
from ..._runtime.devices import Axes, all_gather, bind_axes
from ..._runtime.pytree import pytree, replace, static
from ...basis._core import Identity, is_identity
from ...basis._factored import Factored, heights_at, unmixed_features
from ..picks import at
from ..plan import BlockPlan
from .feature_spaces import FeatureSpace

T = TypeVar("T")
_UNCHUNKED_ENTRIES = 2**27
_KEPT_ENTRIES = 2**25


class Chunk:
    """Some rows' inputs, as they are stored, and their features, which are computed when they are first read."""

    def __init__(self, space: FeatureSpace, x: Array, kept: Array | None = None, heights: Array | None = None) -> None:
        self.space = space
        self.x = x
        self.kept = kept
        self.heights = heights

    @functools.cached_property
    def phi(self) -> Array:
        if self.kept is not None:
            return self.kept
        if self.heights is not None and self.space.factored is not None:
            return unmixed_features(self.space.factored, self.x, self.heights)
        return self.space.features(self.x)


class Pool(Protocol):
    """The operations that every greedy method is written against.

    A method's own code is glue, which may run on the host. The functions that it passes in are compiled, so they must
    be defined at the top of a module, and their arguments must be pytrees.
    """

    @property
    def space(self) -> FeatureSpace: ...

    @property
    def axes(self) -> Axes: ...

    @property
    def keeps_features(self) -> bool: ...

    def __len__(self) -> int: ...

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, whole: bool = False) -> T:
        """One pass of fn(shared, chunk, *per_row), which returns arrays over rows.

        `row_size` is how many numbers it holds for each row, if not m. With `whole`, chunks are as long as they can be.
        """

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """One pass that adds up fn(shared, chunk, fresh, *per_row), in which only the `fresh` rows may count."""

    def take(self, positions: Array) -> "HeldPool":
        """Hold these rows, whose positions rise."""

    def with_heights(self, heights: Array) -> Self:
        """The pool whose features are a Factored's before its root."""

    def shortlist_size(self, plan: BlockPlan) -> int:
        """The most rows that are worth taking at once."""

    def proposing_size(self, plan: BlockPlan) -> int:
        """How many rows to propose picks from, when a pass must then test them."""

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """A step that reads no rows: fn(*arguments, **options), with `axes` if it takes them."""

    def pick(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """`call`, for a step that works long on a shortlist."""

    def sweep(self, fn: Callable[..., T], *arguments: object) -> T:
        """`call`, for a step that works on a good share of the pool's rows."""

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T: ...

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T: ...

    def announce(self, picks: Array) -> None:
        """Say how many picks are made."""


@pytree
class HeldPool:
    """One device's rows, inside a compiled program. Their features are computed a chunk at a time, or kept in `phi`.

    Rows after the first `real` are padding, and stay out of sums.
    """

    x: Array
    space: FeatureSpace
    axes: Axes = static(default=())
    real: Array | None = None
    phi: Array | None = None
    heights: Array | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def keeps_features(self) -> bool:
        return self.phi is not None

    @property
    def is_worth_keeping(self) -> bool:
        return not (self.keeps_features or is_identity(self.space.basis)) and len(self) * self.space.m <= _KEPT_ENTRIES

    def kept(self) -> "HeldPool":
        """With the features computed once, if they fit."""
        return replace(self, phi=self.map(_features, None)) if self.is_worth_keeping else self

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, whole: bool = False) -> T:
        def mapped(stored: tuple[Any, ...], *rest: object) -> T:
            return fn(shared, Chunk(self.space, *stored), *rest)

        stored = self.x, self.phi, self.heights
        # Slicing a chunk copies it, which on a CPU takes as long as a narrow product.
        is_ready = self.keeps_features or (is_identity(self.space.basis) and self.x.dtype == self.space.dtype)
        if whole or (is_ready and 0 < row_size < self.space.m and len(self) * row_size <= _UNCHUNKED_ENTRIES):
            return mapped(stored, *per_row)
        return map_rows(mapped, stored, *per_row, row_size=max(row_size, self.space.m))

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        def terms(rows: tuple[Any, ...], fresh: Array | None) -> tuple[T, None]:
            stored, real, *rest = rows
            return fn(shared, Chunk(self.space, *stored), real if fresh is None else real & fresh, *rest), None

        real = jnp.arange(len(self), dtype=jnp.int32) < (len(self) if self.real is None else self.real)
        return sum_rows(terms, ((self.x, self.phi, self.heights), real, *per_row), self.space.m, self.axes)[0]

    def take(self, positions: Array) -> "HeldPool":
        if len(positions) == len(self):
            return replace(self, real=None)
        return HeldPool(self.x[positions], self.space, self.axes, phi=at(self.phi, positions))

    def with_heights(self, heights: Array) -> Self:
        return replace(self, heights=heights)

    def whole(self) -> Array:
        """The features of every device's rows. For shortlists only."""
        if is_identity(self.space.basis):  # the inputs may be narrower than their features
            return self.space.features(all_gather(self.x, self.axes))
        return all_gather(self.map(_features, None) if self.phi is None else self.phi, self.axes)

    def on_every_device(self) -> "HeldPool":
        """All the devices' rows, from which each makes the same picks."""
        phi = self.whole()
        return HeldPool(phi, replace(self.space, basis=Identity()), phi=phi)

    def shortlist_size(self, plan: BlockPlan) -> int:
        return plan.shortlist_size(len(self), self.space.m)

    def proposing_size(self, plan: BlockPlan) -> int:
        return plan.proposing_size(len(self), self.space.m)

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        return bind_axes(fn, self.axes, *arguments, **options)

    pick = sweep = call

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return lax.while_loop(going, step, state)

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return lax.cond(choice, if_true, if_false)

    def announce(self, picks: Array) -> None:
        pass


def _features(_: None, chunk: Chunk) -> Array:
    return chunk.phi


def unmixed(pool: Pool) -> tuple[Pool, Factored | None]:
    """A pool for repeated passes, and the basis whose root `folded` must put into what multiplies its features."""
    if pool.space.factored is None or pool.keeps_features:
        return pool, None
    return pool.with_heights(pool.map(_heights, pool.space.factored)), pool.space.factored


def _heights(basis: Factored, chunk: Chunk) -> Array:
    return heights_at(basis, chunk.x) + nan_at_bad_rows(basis, chunk.x, chunk.space.dtype)
