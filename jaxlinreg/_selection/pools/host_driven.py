"""A pool whose loops and branches run on the host.

Each step is a small program of its own, so a step that is never taken is never compiled, and progress can be shown.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Self, TypeVar

import jax
import numpy as np
from jax import Array

from ..._runtime.devices import MODERATE_WORK, PASS_WEIGHT, Axes, run_program
from ..._runtime.progress import tick
from ..plan import BlockPlan
from .feature_spaces import FeatureSpace
from .pool import HeldPool

T = TypeVar("T")
# A step on arrays smaller than this takes less time than optimising it would.
_LARGE = 2**19


class OnHost:
    """The glue of a pool on a device or on disk."""

    axes: Axes = ()

    def call(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        largest = max(map(np.size, jax.tree.leaves(arguments)))
        return run_program(fn, arguments, (), work=MODERATE_WORK if largest > _LARGE else 0, **options)  # type: ignore[arg-type]

    def pick(self, fn: Callable[..., T], *arguments: object, **options: Hashable) -> T:
        return run_program(fn, arguments, (), work=MODERATE_WORK, **options)  # type: ignore[arg-type]

    def sweep(self, fn: Callable[..., T], *arguments: object) -> T:
        return run_program(fn, arguments, ())

    def loop(self, going: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        while going(state):
            state = step(state)
        return state

    def branch(self, choice: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if choice else if_false()

    def announce(self, picks: Array) -> None:
        tick(int(picks))


@dataclasses.dataclass(frozen=True)
class DrivenPool(OnHost):
    """Rows on one device. `work` counts the operations of the whole job, which says how hard to optimise a pass."""

    held: HeldPool
    work: float

    @property
    def space(self) -> FeatureSpace:
        return self.held.space

    @property
    def keeps_features(self) -> bool:
        return self.held.keeps_features

    def __len__(self) -> int:
        return len(self.held)

    def kept(self) -> "DrivenPool":
        if not self.held.is_worth_keeping:
            return self
        return DrivenPool(dataclasses.replace(self.held, phi=self.pick(_kept, self.held)), self.work)

    def map(self, fn: Callable[..., T], shared: object, *per_row: object, row_size: int = 0, whole: bool = False) -> T:
        return run_program(
            mapped,
            (self.held, shared, per_row),
            (),
            work=PASS_WEIGHT * self.work,
            fn=fn,
            row_size=row_size,
            whole=whole,
        )

    def sum(self, fn: Callable[..., T], shared: object, *per_row: object) -> T:
        return run_program(summed, (self.held, shared, per_row), (), work=PASS_WEIGHT * self.work, fn=fn)

    def take(self, positions: Array) -> HeldPool:
        if len(positions) == len(self):
            return self.held.take(positions)
        x, phi = run_program(_taken, (self.held, positions), (), work=0)
        return HeldPool(x, self.space, phi=phi)

    def with_heights(self, heights: Array) -> Self:
        return dataclasses.replace(self, held=self.held.with_heights(heights))

    def shortlist_size(self, plan: BlockPlan) -> int:
        return self.held.shortlist_size(plan)

    def proposing_size(self, plan: BlockPlan) -> int:
        return self.held.proposing_size(plan)


def _kept(held: HeldPool) -> Array | None:
    return held.kept().phi


def _taken(held: HeldPool, positions: Array) -> tuple[Array, Array | None]:
    taken = held.take(positions)
    return taken.x, taken.phi


def mapped(
    held: HeldPool,
    shared: object,
    per_row: tuple[object, ...],
    *,
    fn: Callable[..., T],
    row_size: int,
    whole: bool,
) -> T:
    return held.map(fn, shared, *per_row, row_size=row_size, whole=whole)


def summed(held: HeldPool, shared: object, per_row: tuple[object, ...], *, fn: Callable[..., T]) -> T:
    return held.sum(fn, shared, *per_row)
