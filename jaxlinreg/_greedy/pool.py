"""The candidates, as the greedy methods see them: on one device, sharded, or on disk."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._runtime.chunks import first_bad_row, map_rows, sum_rows
from .._runtime.devices import Axes, gathered
from .._runtime.pytree import pytree, replace, static
from .._runtime.status import Fault, Status
from ..basis._core import Basis, Identity, features
from .plan import Plan

T = TypeVar("T")
_UNCHUNKED_ENTRIES, _SMALL_ENTRIES = 2**27, 5 * 2**20


class Chunk(NamedTuple):
    """Some rows' inputs, as they are stored, and their features."""

    x: Array
    phi: Array


@pytree
class Facts:
    """What the caller said about each row, and its number in the whole pool."""

    ids: Array
    eligible: Array
    cost: Array | None
    noise_scale: Array | None

    def check(self, values: Array, axes: Axes) -> Status:
        """Name the first eligible row whose value, computed from its features, is not finite."""
        bad_row = first_bad_row(self.eligible & ~jnp.isfinite(values), axes)
        return Status.clean(values.dtype).flag_row(bad_row, Fault.POOL_ROW)


def at(rows: T, positions: Array | tuple[slice, None]) -> T:
    return jax.tree.map(lambda leaf: leaf[positions], rows)


@pytree
class Space:
    """The m features that rows are turned into."""

    basis: Basis
    m: int = static()
    dtype: np.dtype = static()

    def features(self, x: Array) -> Array:
        return features(self.basis, x, self.dtype)


class Pool(Protocol):
    """The operations that every greedy method is written against.

    A method's own code is glue, which a pool on disk runs on the host. The functions that it passes in are compiled,
    so they must be defined at the top of a module, and their arguments must be pytrees.
    """

    @property
    def space(self) -> Space: ...

    @property
    def axes(self) -> Axes: ...

    def __len__(self) -> int: ...

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, width: int = 0, whole: bool = False) -> T:
        """One pass of fn(shared, chunk, *per_row), which returns arrays over rows.

        `width` is how many numbers it holds for each row, if not m. With `whole`, chunks are as long as they can be.
        """

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """One pass that adds up fn(shared, chunk, fresh, *per_row), in which only the `fresh` rows may count."""

    def take(self, positions: Array) -> "HeldPool":
        """Hold these rows, whose positions rise."""

    def shortlist_size(self, plan: Plan) -> int:
        """The most rows that are worth taking at once."""

    def proposing_size(self, plan: Plan) -> int:
        """How many rows to propose picks from, when a pass must then test them."""

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """A step that reads no rows: fn(*arguments, axes=..., **options)."""

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T: ...

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T: ...

    def announce(self, picks: Array) -> None:
        """Say how many picks are made."""


@pytree
class HeldPool:
    """One device's rows, inside a compiled program. Their features are computed a chunk at a time.

    Rows after the first `real` are padding, and stay out of sums. A small pool keeps its features, `phi`, and is its
    own shortlist, which makes a far smaller program.
    """

    x: Array
    space: Space
    axes: Axes = static(default=())
    real: Array | None = None
    phi: Array | None = None

    def kept_if_small(self) -> "HeldPool":
        small = len(self.x) * max(self.space.m, 1024) <= _SMALL_ENTRIES and not self.axes
        return replace(self, phi=self.space.features(self.x)) if small else self

    def __len__(self) -> int:
        return len(self.x)

    def _chunk(self, x: Array) -> Chunk:
        return Chunk(x, self.space.features(x))

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, width: int = 0, whole: bool = False) -> T:
        def mapped(x: Array, *rest: object) -> T:
            return fn(shared, self._chunk(x), *rest)

        if self.phi is not None:
            return fn(shared, Chunk(self.x, self.phi), *per_row)
        # Slicing a chunk copies it, which on a CPU takes as long as a narrow product.
        stored = self.space.basis._is_identity and self.x.dtype == self.space.dtype
        if whole or (stored and 0 < width < self.space.m and len(self.x) * width <= _UNCHUNKED_ENTRIES):
            return mapped(self.x, *per_row)
        return map_rows(mapped, self.x, *per_row, width=max(width, self.space.m))

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        def terms(rows: tuple[Any, ...], fresh: Array | None) -> tuple[T, None]:
            x, real, *rest = rows
            return fn(shared, self._chunk(x), real if fresh is None else real & fresh, *rest), None

        real = jnp.arange(len(self.x), dtype=jnp.int32) < (len(self.x) if self.real is None else self.real)
        if self.phi is not None:
            return fn(shared, Chunk(self.x, self.phi), real, *per_row)
        return sum_rows(terms, (self.x, real, *per_row), self.space.m, self.axes)[0]

    def take(self, positions: Array) -> "HeldPool":
        if self.phi is not None:
            phi = self.phi if len(positions) == len(self) else self.phi[positions]
            return HeldPool(phi, replace(self.space, basis=Identity()), phi=phi)
        if self.space.basis._is_cheap:  # the inputs may be narrower than their features
            return HeldPool(self.x[positions], self.space, self.axes)
        phi = map_rows(lambda chunk: self.space.features(self.x[chunk]), positions, width=self.space.m)
        return HeldPool(phi, replace(self.space, basis=Identity()), self.axes)

    def whole(self) -> Array:
        """The features of every device's rows. For shortlists only."""
        return self.space.features(gathered(self.x, self.axes))

    def shortlist_size(self, plan: Plan) -> int:
        return len(self) if self.phi is not None else plan.shortlist_size(len(self), self.space.m)

    def proposing_size(self, plan: Plan) -> int:
        return len(self) if self.phi is not None else min(len(self), plan.proposing(self.space.m))

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        return fn(*arguments, axes=self.axes, **options)

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        return lax.while_loop(going, step, state)

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return lax.cond(choice, if_true, if_false)

    def announce(self, picks: Array) -> None:
        pass
