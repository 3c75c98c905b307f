"""A `Pool` whose loops and branches run on the host, which means in Python.

A *pass* visits every row of the pool. Each pass or other step is a *program* (compiled function) of its own, so a step
that is never taken is never compiled, and progress can be shown.

`run_program` compiles and runs a function. Its `work` is a rough count of operations, which sets how hard the compiler
optimises: least for 0, moderately for `MODERATE_WORK`, and fully by default. That is the only difference between
`call`, `call_optimised` and `call_fully_optimised`. The third argument of `run_program`, `()`, says that no argument is
split among devices. `Pool`, in `pool.py`, documents the methods in full.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from ..._runtime.devices import MODERATE_WORK, PASS_WEIGHT, Axes, run_program
from ..._runtime.progress import tick
from ..plan import BlockPlan
from .feature_spaces import FeatureSpace
from .pool import HeldPool

T = TypeVar("T")
# A step whose arrays have no more entries than this takes less time to run than the compiler would take to optimise it.
_SMALL_STEP_ENTRIES = 2**19


class HostControl:
    """The operations of `Pool` that make no pass, as the host runs them for rows on one device or on disk."""

    # No mesh axes split these rows among devices.
    axes: Axes = ()

    def call(self, fn: Callable[..., T], *arguments: object, **options: Any) -> T:
        """Run `fn` as a program that compiles fastest, or with moderate optimisation if an argument is large.

        `options` are static keyword arguments of `fn`.
        """
        is_small = max(map(np.size, jax.tree.leaves(arguments))) <= _SMALL_STEP_ENTRIES
        return run_program(fn, arguments, (), work=0 if is_small else MODERATE_WORK, **options)

    def call_optimised(self, fn: Callable[..., T], *arguments: object, **options: Any) -> T:
        """Run `fn` as a moderately optimised program."""
        return run_program(fn, arguments, (), work=MODERATE_WORK, **options)

    def call_fully_optimised(self, fn: Callable[..., T], *arguments: object) -> T:
        """Run `fn` as a fully optimised program."""
        return run_program(fn, arguments, ())

    def loop(self, is_running: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        """Apply `step` in a Python loop, for as long as the state `is_running`."""
        while is_running(state):
            state = step(state)
        return state

    def branch(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """Call only the function that the condition chooses."""
        return if_true() if condition else if_false()

    def report_progress(self, n_picks: Array) -> None:
        """Tell any progress bar how many picks have been made."""
        tick(int(n_picks))


@dataclasses.dataclass(frozen=True)
class HostDrivenPool(HostControl):
    """A `Pool` of rows on one device, over which each pass is a program that the host starts.

    Attributes:
        held: the rows.
        work: a rough count of the operations of the whole selection, which sets the compiler's optimisation level for a
            pass.
    """

    held: HeldPool
    work: float

    @property
    def space(self) -> FeatureSpace:
        """Return what turns the rows into features."""
        return self.held.space

    @property
    def keeps_features(self) -> bool:
        """Say whether the rows' features are stored."""
        return self.held.keeps_features

    def __len__(self) -> int:
        return len(self.held)

    def with_cached_features(self) -> "HostDrivenPool":
        """Return the pool with its features computed once, if they are worth keeping."""
        if not self.held.should_cache_features:
            return self
        phi = self.call_optimised(_cached_features, self.held)
        return HostDrivenPool(dataclasses.replace(self.held, phi=phi), self.work)

    def map(
        self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, unchunked: bool = False
    ) -> T:
        """Run fn(shared, chunk, *per_row) on each chunk in one program, and join the results.

        Each of `per_row` is sliced with the rows. `row_size` is how many numbers `fn` holds for a row, which sets the
        chunks' length. With `unchunked`, `fn` gets all the rows at once.
        """
        arguments = self.held, shared, per_row
        # A pass compiles quickly, so optimising it pays off sooner. `PASS_WEIGHT` scales its work up to say so.
        work = PASS_WEIGHT * self.work
        return run_program(map_over, arguments, (), work=work, fn=fn, row_size=row_size, unchunked=unchunked)

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        """Add up fn(shared, chunk, is_counted, *per_row) over the chunks, in one program."""
        return run_program(sum_over, (self.held, shared, per_row), (), work=PASS_WEIGHT * self.work, fn=fn)

    def take(self, positions: Array) -> HeldPool:
        """Copy out the rows at these positions. If those are all the rows, no program is needed."""
        if len(positions) == len(self):
            return self.held.take(positions)
        x, phi = run_program(_inputs_and_features_at, (self.held, positions), (), work=0)
        return HeldPool(x, self.space, phi=phi)

    def with_residual_stds(self, residual_stds: Array) -> Self:
        """Return the pool whose passes skip a Nyström basis's product with the inverse of its centres' factor.

        `residual_stds` is each row's standard deviation that the centres leave unexplained, which needs that product.
        """
        return dataclasses.replace(self, held=self.held.with_residual_stds(residual_stds))

    def shortlist_size(self, plan: BlockPlan) -> int:
        """Return the plan's length for a shortlist of the best rows."""
        return self.held.shortlist_size(plan)

    def tentative_shortlist_size(self, plan: BlockPlan) -> int:
        """Return the plan's length for a shortlist whose picks a pass then tests against the whole pool."""
        return self.held.tentative_shortlist_size(plan)


def _cached_features(held: HeldPool) -> Array | None:
    """Return the features alone, since a program copies all that it returns."""
    return held.with_cached_features().phi


def _inputs_and_features_at(held: HeldPool, positions: Array) -> tuple[Array, Array | None]:
    """Return the inputs at these positions, and their features if the pool keeps them."""
    taken = held.take(positions)
    return taken.x, taken.phi


def map_over(
    held: HeldPool,
    shared: object,
    per_row: tuple[object, ...],
    *,
    fn: Callable[..., T],
    row_size: int,
    unchunked: bool,
) -> T:
    """Call `held.map`, in the form that `run_program` compiles."""
    return held.map(fn, shared, *per_row, row_size=row_size, unchunked=unchunked)


def sum_over(held: HeldPool, shared: object, per_row: tuple[object, ...], *, fn: Callable[..., T]) -> T:
    """Call `held.sum`, in the form that `run_program` compiles."""
    return held.sum(fn, shared, *per_row)
