"""Criteria (acquisition functions) for active learning. None depends on the labels' values.

Below, v is a row's latent variance and σ² is its noise variance. For a linear model v = φᵀSφ, where φ is the row's
features and S is the covariance of the model's weights. `AOptimal`, `IOptimal` and `Coverage` have no `score`:
their scores are computed by the method in `_selection` that their `greedy_method` names.

A criterion may be given a table of inputs before the belief's columns are known. `as_stored_inputs` wraps it so that
JAX leaves it alone, and `from_traceable` unwraps it. Selection later passes `with_inputs_read` a `Reader`, a function
read(inputs, name) that converts inputs to the array that the belief takes.
"""

from collections.abc import Callable
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_parameter, is_traced
from .._arrays.padding import padded, worth_padding
from .._runtime.pytree import assign, pytree
from .._runtime.types import ArrayLike, Table
from .._runtime.usercode import from_traceable
from ._core import Candidates, Criterion, GreedyMethod, Reader, as_stored_inputs


@pytree
class Variance(Criterion):
    """Uncertainty sampling: a row scores its latent variance v, which leaves out the noise."""

    scores_can_rise = False  # a pick only lowers v, so selection need not score every row again

    def score(self, rows: Candidates) -> Array:
        """Return each row's latent variance, (n,)."""
        return rows.variance


@pytree
class DOptimal(Criterion):
    """The information gain of a label (greedy D-optimality): ½ log(1 + latent variance / noise variance).

    With equal noise it picks as `Variance` does.
    """

    scores_can_rise = False  # a pick only lowers v, so selection need not score every row again

    def score(self, rows: Candidates) -> Array:
        """Return each row's information gain in nats, (n,)."""
        return jnp.log1p(rows.variance / rows.noise_variance) / 2

    def rank(self, rows: Candidates) -> Array:
        """Return values that sort the rows as their scores per unit of cost do, (n,). The highest is picked."""
        if rows.cost is None:  # the ratio sorts rows as the score does, and needs no logarithm
            return rows.variance / rows.noise_variance
        return self.score(rows) / rows.cost


@pytree
class AOptimal(Criterion):
    """Greedy A-optimality: the fall in the trace of the weights' covariance S, which is φᵀS²φ / (φᵀSφ + 1/β).

    Here φ is a row's features, and 1/β is the noise variance. A Process is first converted to a linear model by
    `to_weights()`.
    """

    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.TRACE


@pytree
class IOptimal(Criterion):
    """Integrated variance reduction (greedy I-optimality): the fall in the mean latent variance over `targets`.

    A row x scores the mean over the target inputs u of cov(x, u)² / (latent variance at x + noise variance), as in
    Cohn, Ghahramani and Jordan (1996).

    For a `Separate`, which has a belief for each output, each output's fall is divided by that output's mean predictive
    variance, and the results are added. On a Process the score is exact for a pool and targets of up to 4,096 rows
    each. With more rows, the Process is first converted to a linear model by `to_weights()`.

    Args:
        targets: the t inputs at which predictions matter, (t, d). By default they are all the finite rows of the pool
            (the candidate set), even those that the `mask` of `select` bars from being picked.
        weights: how much each of the given targets counts, (t,).
    """

    targets: Array | None
    weights: Array | None

    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.TRACE

    def __init__(self, targets: Table | None = None, *, weights: ArrayLike | None = None) -> None:
        assign(self, targets=as_stored_inputs(targets, "targets"), weights=None)
        if targets is not None and len(from_traceable(self.targets)) == 0:  # type: ignore[arg-type]
            raise ValueError("Expected at least one row of targets; got none.")
        if weights is not None:
            if targets is None:
                raise ValueError("weights are for the rows of targets. Pass those too, such as the pool itself.")
            aligned = aligned_by_index(weights, "weights", targets, "targets")
            assign(self, weights=as_parameter(aligned, "weights", ndim=(1,), must_be="zero or positive"))

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose targets are an array, and check that any weights match them."""
        targets = read(from_traceable(self.targets), "targets")
        weights = self.weights
        if targets is None or weights is None:
            return self.replace(targets=targets)
        if len(weights) != len(targets) or not (is_traced(weights) or np.any(np.asarray(weights))):
            raise ValueError(f"Expected a weight for each of the {len(targets):,} targets, and not all of them zero.")
        if worth_padding(targets, weights):  # so that nearby numbers of targets share one compilation
            targets = padded(targets)
            weights = padded(weights, filler=0)
        return self.replace(targets=targets, weights=weights)


@pytree
class Coverage(Criterion):
    """Largest cluster maximum distance (LCMD; Holzmüller and others, 2023), which spreads the picks over the pool.

    Each `labelled` input, pending input (whose label is awaited) and pick so far is the *cluster centre* of the
    candidates that are nearest to it, in the feature space of the basis or the kernel. The labels play no part.
    A row's score is its squared distance from its cluster centre, or from the origin while there is none. Each pick is
    the farthest row of the cluster with the greatest sum of scores.

    Args:
        labelled: the inputs that already have labels, (rows, d).
    """

    labelled: Array | None
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.CLUSTERS

    def __init__(self, labelled: Table | None = None) -> None:
        assign(self, labelled=as_stored_inputs(labelled, "labelled"))

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose labelled inputs are an array."""
        labelled = read(from_traceable(self.labelled), "labelled")
        if labelled is not None and worth_padding(labelled):
            labelled = padded(labelled)  # the padding copies a labelled row, and a copy's cluster stays empty
        return self.replace(labelled=labelled)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Return the criterion for a round of a backtest, with the inputs x labelled so far as its `labelled`.

        It needs neither the round's `number` nor `best`, which gives the best prediction so far.
        """
        return type(self)(x)
