"""This module says what `suggest` needs of a domain, which is the pool or the Space that it picks among.

The *picks* are the k chosen candidates. *Encoded* rows are an array of numbers with d columns. *Targets* are the inputs
at which the picks should lower the variance.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._fit.constants import MOST_TARGETS
from ..._inference.model import Model
from ..._preprocessing.inputs import PoolSummary
from ..._preprocessing.sampling import stable_sample
from ..._runtime.types import Table
from ...tables import Schema
from ..acquisition import Acquisition, Targets


class Picked(NamedTuple):
    """The picks, in the order in which they were made.

    Attributes:
        indices: their positions in the pool, or None for a Space.
        x: the picks as the caller would write them.
        inputs: the picks in the form that the acquisition's models take, (k, d).
        scores: each one's score, or NaN where no criterion made it.
        targets: the targets that `suggest` chose for the first picks from a pool, or None if it chose none. Later
            picks of a large batch may have had others.
    """

    indices: np.ndarray | None
    x: Any
    inputs: np.ndarray
    scores: np.ndarray
    targets: Targets | None = None


class Domain(Protocol):
    """A pool or a Space, with the number of picks that is wanted and any budget or quotas for them."""

    @property
    def schema(self) -> Schema:
        """Return the schema of the encoded rows."""

    @property
    def n_candidates(self) -> float:
        """Return how many candidates can be picked, which is infinite if they are too many to list."""

    def read(self, table: Table, name: str) -> np.ndarray:
        """Check a table of inputs, and return its encoded rows. Errors call the table `name`."""

    def read_targets(self, table: Table) -> np.ndarray:
        """Check the caller's targets, and return the encoded rows of as many as are used."""

    def adapted_model(self, model: Model, schema: Schema) -> Model:
        """Return the caller's model, changed to take encoded rows. Raise if it does not suit the candidates.

        The argument `schema` has the columns' names, which the model may refer to. `self.schema` has none for a Space.
        """

    def summary(self) -> PoolSummary:
        """Return a sample of the encoded candidates and their extent, which set the model's scales."""

    def contains_past_runs(self, x: np.ndarray) -> np.ndarray:
        """Mark the past runs, encoded in x, that could be chosen again. Only those can be the best run so far."""

    def pick(self, acquisition: Acquisition, pending: np.ndarray) -> Picked:
        """Screen the candidates and select from them. Call it once, since it uses up candidates and random numbers."""

    def past_run(self, row: int) -> Any:
        """Return the inputs of the past run at position `row` of the caller's x, as the caller would write them."""

    def with_callers_inputs(self, acquisition: Acquisition) -> Acquisition:
        """Return the acquisition with models that take runs as the caller writes them."""


def sample_of_targets(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return up to MOST_TARGETS of the caller's targets, in random order."""
    return rows[stable_sample(np.ones(len(rows), bool), MOST_TARGETS, seed)]
