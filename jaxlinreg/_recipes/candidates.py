"""What `suggest` needs of the things that it picks among."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array

from .._regression.beliefs import Belief
from .._runtime.pytree import pytree
from .._runtime.sources import Source
from .._runtime.types import Table
from ..criteria import AOptimal, Candidates, Coverage, Criterion, DOptimal, IOptimal, Requirement, Variance
from ..criteria._core import details_of, rank_of
from ..tables import Schema
from .options import Options


class Chosen(NamedTuple):
    """The picks: their rows in a pool if there is one, as the caller would write them, and as the model reads them.

    Picks that no criterion made have a score of NaN.
    """

    indices: np.ndarray | None
    x: Any
    inputs: np.ndarray
    scores: np.ndarray


class Choices(Protocol):
    """A pool or a Space, with the request's k and limits."""

    @property
    def schema(self) -> Schema: ...

    @property
    def has_costs(self) -> bool: ...

    @property
    def is_open(self) -> bool:
        """Whether the runs are too many to list, so that a search may go anywhere."""

    def read(self, table: Table, name: str) -> np.ndarray:
        """Runs as the model's inputs."""

    def for_learning(self) -> Self:
        """The choices that picks to learn are made among."""

    def pool_for_fit(self) -> Source: ...

    def sized(self, options: Options, n_labels: int, is_search: bool) -> Options:
        """With the size of model that this many labels, and the picks, call for."""

    def contains(self, x: np.ndarray) -> np.ndarray:
        """Which runs could be chosen again, and so set the value to beat."""

    def spread(self, prior: Belief, criterion: Criterion, done: np.ndarray) -> Chosen: ...

    def to_learn(self, past: np.ndarray) -> Criterion: ...

    def learn(
        self, belief: Belief, criterion: Criterion, requiring: list[Requirement], pending: np.ndarray
    ) -> Chosen: ...

    def search(self, belief: Belief, criterion: Criterion, pending: np.ndarray) -> Chosen: ...

    def of_raw_inputs(self, belief: Belief) -> Belief:
        """The belief, reading runs as the caller writes them."""


@pytree
class Ranks(Criterion):
    """Scores that are another criterion's ranks, which do not underflow."""

    inner: Criterion

    @property
    def output(self) -> int | str | None:  # type: ignore[override]
        return self.inner.output

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        return self.replace(inner=self.inner.prepared_for(belief, x))

    def describe(self, belief: Belief, x: Array) -> Any:
        return details_of(self.inner, belief, x)

    def after_pick(self, row: Candidates) -> Self:
        return self.replace(inner=self.inner.after_pick(row))

    def score(self, rows: Candidates) -> Array:
        return rank_of(self.inner, rows)


def learning_criterion(name: str | None, past: np.ndarray, targets: np.ndarray | None = None) -> Criterion:
    makers: dict[str, Callable[[], Criterion]] = {
        "i-optimal": lambda: IOptimal(targets),
        "variance": Variance,
        "d-optimal": DOptimal,
        "a-optimal": AOptimal,
        "coverage": lambda: Coverage(past if len(past) else None),
    }
    if (name or "i-optimal") not in makers:
        raise ValueError(f"Expected one of {list(makers)} for learn_by; got {name!r}.")
    return makers[name or "i-optimal"]()


def centers_for_batch(n_runs: int) -> int | None:
    """Picks to learn crowd where the features are extreme, unless the model has about a centre for each run."""
    return None if n_runs <= 448 else 1024 if n_runs <= 1536 else 2048
