"""What `suggest` needs of the things that it picks among: a pool, or a Space."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._preprocessing.inputs import PoolSummary
from ...tables import Schema
from ..acquisition import Acquisition, Targets


class Picked(NamedTuple):
    """The picks: their rows in a pool if there is one, as the caller would write them, and as the model reads them.

    Picks that no criterion made have a score of NaN. `targets` are those that the first picks learnt about.
    """

    indices: np.ndarray | None
    x: Any
    inputs: np.ndarray
    scores: np.ndarray
    targets: Targets | None = None


class Domain(Protocol):
    """A pool or a Space, with the request's k and limits."""

    @property
    def schema(self) -> Schema: ...

    @property
    def count(self) -> float:
        """How many can be picked, which is infinite if they are too many to list."""

    def summary(self) -> PoolSummary: ...

    def contains(self, x: np.ndarray) -> np.ndarray:
        """Which of the past runs could be chosen again, and so set the value to beat."""

    def pick(self, choice: Acquisition, pending: np.ndarray) -> Picked: ...

    def past_run(self, row: int) -> Any:
        """As the caller would write it."""

    def for_the_caller(self, choice: Acquisition) -> tuple[Acquisition, "Domain"]:
        """With beliefs that read runs as the caller writes them, and the domain whose rows those take."""
