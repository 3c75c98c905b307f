"""The candidates, as the greedy methods see them.

A method is written once, against the `Pool` protocol, and then runs wherever the rows are. With a `HeldPool`, which is
defined here, the whole method is traced into one *program* (compiled function), on one device or across several. With
the pools of `host_driven.py` and `disk.py`, the method runs in Python, on the *host*, and each of its steps is a
program.

A *pass* visits every row of the pool, a chunk at a time, so that the features of a large pool need not be held at once.
There are n rows, of d inputs and m features, and an *entry* is one element of an array. A *shortlist* is a subset of
the best rows, whose size a `BlockPlan` sets.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.chunks import map_rows, sum_rows
from ..._components.component import nan_at_bad_rows
from ..._runtime.devices import Axes, all_gather, call_with_axes
from ..._runtime.pytree import pytree, replace, static
from ...basis._core import Identity, is_identity
from ...basis._factored import Factored, residual_stds_at, unmixed_features
from ..picks import rows_at
from ..plan import BlockPlan
from .feature_spaces import FeatureSpace

T = TypeVar("T")
#: A number of rows that is traced, so that it does not fix a program's shape. On the host it is a NumPy scalar.
RowCount: TypeAlias = Array | np.int32

# A pass whose features are at hand is not chunked, if what it computes has no more than this many entries.
_UNCHUNKED_ENTRIES = 2**27
# A pool's features are computed once and kept if they have no more than this many entries. Both limits are empirical.
_KEPT_ENTRIES = 2**25


class Chunk:
    """Some rows of a pool, inside a program. Their features are computed only if they are read.

    Attributes:
        space: what turns inputs into features.
        x: the inputs as they are stored, (n, d).
        cached_features: their features, (n, m), if the pool has cached them.
        residual_stds: the rows' residual standard deviations, (n,), if their features are to be *unmixed*, which skips
            a Nyström basis's costly matrix product. `UnmixedPool`, below, defines "residual" and "unmixed".
    """

    def __init__(
        self, space: FeatureSpace, x: Array, cached_features: Array | None = None, residual_stds: Array | None = None
    ) -> None:
        self.space = space
        self.x = x
        self.cached_features = cached_features
        self.residual_stds = residual_stds

    @functools.cached_property
    def phi(self) -> Array:
        """Return the features, (n, m). They are unmixed if there are `residual_stds`. A kernel's are its inputs."""
        if self.cached_features is not None:
            return self.cached_features
        if self.residual_stds is not None and self.space.factored is not None:
            return unmixed_features(self.space.factored, self.x, self.residual_stds)
        return self.space.features(self.x)


class Pool(Protocol):
    """The operations that every greedy method is written against.

    A method itself only connects these operations, and may run on the host. The functions that it passes to `map`,
    `sum` and the `call`s are compiled, and are the keys of their programs in the cache. So they must be defined at the
    top level of a module or a class, and their arguments must be pytrees.
    """

    @property
    def space(self) -> FeatureSpace:
        """Return what turns the rows into features."""

    @property
    def axes(self) -> Axes:
        """Return the mesh axes that split the rows among devices, if there are any."""

    @property
    def keeps_features(self) -> bool:
        """Say whether the rows' features are stored, so that a pass need not compute them."""

    def __len__(self) -> int:
        """Return the number of rows on this device."""

    def map(
        self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, unchunked: bool = False
    ) -> T:
        """Make one pass of fn(shared, chunk, *per_row), and join its results, which are arrays over rows.

        Every chunk gets `shared` whole. Each of `per_row` is a pytree of arrays over the pool's rows, and `fn` gets the
        chunk's part. `row_size` is how many numbers `fn` holds for each row, or 0 for m, and sets the chunks' length.
        If `unchunked`, `fn` gets all of a device's rows at once, although a pool on disk is still read in chunks.
        """

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """Make one pass that adds up fn(shared, chunk, is_counted, *per_row), over all the devices.

        Chunks may overlap or hold padding, so `fn` must leave out the rows that `is_counted` does not mark.
        """

    def take(self, positions: Array) -> "HeldPool":
        """Return a pool of the rows at these ascending positions.

        If there are as many positions as rows, a pool in memory ignores them and returns all its rows in order. In
        every other case the new pool has no `residual_stds`, so its features are the ordinary ones.
        """

    def with_residual_stds(self, residual_stds: Array) -> Self:
        """Return the pool whose passes see unmixed features, given each row's residual deviation. See `UnmixedPool`."""

    def shortlist_size(self, plan: BlockPlan) -> int:
        """Return the length of a shortlist to `take` from this pool."""

    def tentative_shortlist_size(self, plan: BlockPlan) -> int:
        """Return the length of a shortlist whose picks are tentative, until a pass tests them against every row."""

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """Return fn(*arguments, **options), for a step that makes no pass. `fn` also gets `axes`, if it takes them.

        The options are static. `call`, `call_optimised` and `call_fully_optimised` give the same result, and inside one
        program they are the same function. From the host each compiles `fn`, and they differ in how hard the compiler
        optimises it. `call` is for light steps: it compiles as fast as it can, unless an argument is large.
        """

    def call_optimised(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """Do as `call` does, with moderate optimisation, for longer work such as a series of picks from a shortlist."""

    def call_fully_optimised(self, fn: Callable[..., T], *arguments: object) -> T:
        """Do as `call` does, with full optimisation, for work on a large fraction of the pool's rows."""

    def loop(self, is_running: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Apply `step` to the state for as long as it `is_running`, like lax.while_loop."""

    def branch(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """Return the result of one of two functions, like lax.cond."""

    def report_progress(self, n_picks: Array) -> None:
        """Tell any listener how many picks have been made."""


@pytree
class HeldPool:
    """A `Pool` of one device's rows, inside a compiled program.

    Attributes:
        x: the inputs, (n, d).
        space: what turns them into features.
        axes: the mesh axes that split the whole pool among devices.
        n_real: the number of rows before the padding, which stays out of sums, or None if there is no padding.
        phi: the features, (n, m), if they are kept. Otherwise each pass computes them a chunk at a time.
        residual_stds: the rows' residual standard deviations, (n,), if passes see unmixed features. See `UnmixedPool`.
    """

    x: Array
    space: FeatureSpace
    axes: Axes = static(default=())
    n_real: RowCount | None = None
    phi: Array | None = None
    residual_stds: Array | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def keeps_features(self) -> bool:
        """Say whether `phi` holds the features."""
        return self.phi is not None

    @property
    def should_cache_features(self) -> bool:
        """Say whether the features are still to be computed, and are few enough to keep."""
        if self.keeps_features or is_identity(self.space.basis):
            return False
        return len(self) * self.space.m <= _KEPT_ENTRIES

    def with_cached_features(self) -> "HeldPool":
        """Return the pool with its features computed once, if they are worth keeping."""
        return replace(self, phi=self.map(_features, shared=None)) if self.should_cache_features else self

    def map(
        self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, unchunked: bool = False
    ) -> T:
        """Apply `fn` to each chunk, or to all the rows at once if that is asked for or is cheaper."""

        def on_chunk(stored: tuple[Any, ...], *chunk_per_row: object) -> T:
            return fn(shared, Chunk(self.space, *stored), *chunk_per_row)

        stored = self.x, self.phi, self.residual_stds
        # A *narrow* pass holds fewer than m numbers a row. Slicing out a chunk copies its features, which on a CPU
        # takes as long as such a pass, so stored features are not sliced for it.
        has_features = self.keeps_features or (is_identity(self.space.basis) and self.x.dtype == self.space.dtype)
        is_narrow = 0 < row_size < self.space.m and len(self) * row_size <= _UNCHUNKED_ENTRIES
        if unchunked or (has_features and is_narrow):
            return on_chunk(stored, *per_row)
        return map_rows(on_chunk, stored, *per_row, row_size=max(row_size, self.space.m))

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """Add up `fn` over the chunks of every device, without the padding."""

        def chunk_sums(rows: tuple[Any, ...], is_unseen: Array | None) -> tuple[T, None]:
            stored, is_real, *chunk_per_row = rows
            # The last chunk may overlap the one before it. `is_unseen` then marks the rows not yet summed.
            is_counted = is_real if is_unseen is None else is_real & is_unseen
            no_bad_rows = None  # `sum_rows` also takes a mask of rows to report as faults.
            return fn(shared, Chunk(self.space, *stored), is_counted, *chunk_per_row), no_bad_rows

        n_real = len(self) if self.n_real is None else self.n_real
        is_real = jnp.arange(len(self), dtype=jnp.int32) < n_real
        stored = self.x, self.phi, self.residual_stds
        sums, _ = sum_rows(chunk_sums, (stored, is_real, *per_row), row_size=self.space.m, axes=self.axes)
        return sums

    def take(self, positions: Array) -> "HeldPool":
        """Index the inputs and any kept features. As many positions as rows give all the rows, padding included."""
        if len(positions) == len(self):
            return replace(self, n_real=None)
        return HeldPool(self.x[positions], self.space, self.axes, phi=rows_at(self.phi, positions))

    def with_residual_stds(self, residual_stds: Array) -> Self:
        """Return the pool whose passes see unmixed features."""
        return replace(self, residual_stds=residual_stds)

    def gathered_features(self) -> Array:
        """Return the features of every device's rows, in the pool's order. Use it only on a small pool."""
        if is_identity(self.space.basis):  # The inputs may be of a narrower type, and so be cheaper to send.
            return self.space.features(all_gather(self.x, self.axes))
        phi = self.map(_features, shared=None) if self.phi is None else self.phi
        return all_gather(phi, self.axes)

    def on_every_device(self) -> "HeldPool":
        """Return a pool of all the devices' rows, the same on each device.

        It stores their features as its inputs, under an identity basis, so the original inputs are not sent.
        """
        phi = self.gathered_features()
        return HeldPool(phi, replace(self.space, basis=Identity()), phi=phi)

    def shortlist_size(self, plan: BlockPlan) -> int:
        """Return the plan's length for a shortlist of this device's rows."""
        return plan.shortlist_size(len(self), self.space.m)

    def tentative_shortlist_size(self, plan: BlockPlan) -> int:
        """Return the plan's length for a shortlist of this device's rows whose picks are tentative."""
        return plan.tentative_shortlist_size(len(self), self.space.m)

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        """Call `fn` directly, as part of the program that is being traced."""
        return call_with_axes(fn, self.axes, *arguments, **options)

    # Inside one program there is no optimisation level to choose.
    call_optimised = call_fully_optimised = call

    def loop(self, is_running: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Trace the loop as a lax.while_loop."""
        return lax.while_loop(is_running, step, state)

    def branch(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """Trace both branches in a lax.cond."""
        return lax.cond(condition, if_true, if_false)

    def report_progress(self, n_picks: Array) -> None:
        """Do nothing, since a compiled program cannot report."""


def _features(_shared: None, chunk: Chunk) -> Array:
    return chunk.phi


class UnmixedPool(NamedTuple):
    """A pool for repeated passes, which may skip the costly part of its features.

    A `Factored` basis has φ(x) = [any plain features, k(x) T, s(x) · random Fourier features], where k(x) holds the
    kernel's values at c centres, and T is a constant triangular matrix. The *residual standard deviation* s(x) is the
    square root of the prior variance that k(x) T leaves out. Both k(x) T and s(x) cost O(c²) a row.

    The *unmixed* features have k(x) in place of k(x) T, so they cost O(c) once s(x) is stored. T must then be *folded*
    into any matrix M that multiplies the features, as k(x) (T M).

    Attributes:
        pool: the pool to make passes over.
        basis: the basis whose T must be folded in, or None if the pool's features are the ordinary ones.
    """

    pool: Pool
    basis: Factored | None = None

    @classmethod
    def with_ordinary_features(cls, pool: Pool) -> "UnmixedPool":
        """Wrap a pool whose passes are to skip nothing."""
        return cls(pool)

    @classmethod
    def of(cls, pool: Pool) -> "UnmixedPool":
        """Find the residual standard deviations in one pass, for a `Factored` basis whose features are not kept."""
        basis = pool.space.factored
        if basis is None or pool.keeps_features:
            return cls(pool)
        return cls(pool.with_residual_stds(pool.map(_residual_stds, basis)), basis)


def _residual_stds(basis: Factored, chunk: Chunk) -> Array:
    """Return each row's residual standard deviation, or NaN for a row that is not a valid input."""
    return residual_stds_at(basis, chunk.x) + nan_at_bad_rows(basis, chunk.x, chunk.space.dtype)
