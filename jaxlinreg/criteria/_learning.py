"""Criteria for learning the most. None depends on the labels."""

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
from ._core import Candidates, Criterion, GreedyMethod, Reader, held_inputs


@pytree
class Variance(Criterion):
    """The latent variance."""

    scores_can_rise = False

    def score(self, rows: Candidates) -> Array:
        return rows.variance


@pytree
class DOptimal(Criterion):
    """A label's information, ½ log(1 + variance / noise). With equal noise it picks as Variance does."""

    scores_can_rise = False

    def score(self, rows: Candidates) -> Array:
        return jnp.log1p(rows.variance / rows.noise_variance) / 2

    def rank(self, rows: Candidates) -> Array:
        return rows.variance / rows.noise_variance if rows.cost is None else self.score(rows) / rows.cost


@pytree
class AOptimal(Criterion):
    """The drop in the trace of the weights' covariance, φᵀS²φ / (1/β + φᵀSφ). It uses a Process's `to_weights()`."""

    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.TRACE


@pytree
class IOptimal(Criterion):
    """The drop in the mean latent variance over `targets`: the mean of covariance² / (variance + noise) over them.

    For a `Separate`, each output's drop counts as a share of its mean predictive variance, and they are added.
    On a Process it is exact for a pool and targets of up to 4,096 rows each. For more it uses `to_weights()`.

    Args:
        targets: inputs, (t, d). By default the whole pool, including finite rows that a mask makes ineligible.
        weights: how much each of the given targets counts, (t,).
    """

    targets: Array | None
    weights: Array | None

    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.TRACE

    def __init__(self, targets: Table | None = None, *, weights: ArrayLike | None = None) -> None:
        assign(self, targets=held_inputs(targets, "targets"), weights=None)
        if targets is not None and len(from_traceable(self.targets)) == 0:  # type: ignore[arg-type]
            raise ValueError("Expected at least one row of targets; got none.")
        if weights is not None:
            if targets is None:
                raise ValueError("weights are for the rows of targets. Pass those too, such as the pool itself.")
            given = aligned_by_index(weights, "weights", targets, "targets")
            assign(self, weights=as_parameter(given, "weights", ndim=(1,), must_be="zero or positive"))

    def with_inputs_read(self, read: Reader) -> Self:
        targets = read(from_traceable(self.targets), "targets")
        weights = self.weights
        if targets is None or weights is None:
            return self.replace(targets=targets)
        if len(weights) != len(targets) or not (is_traced(weights) or np.any(np.asarray(weights))):
            raise ValueError(f"Expected a weight for each of the {len(targets):,} targets, and not all of them zero.")
        if worth_padding(targets, weights):
            targets = padded(targets)
            weights = padded(weights, 0)
        return self.replace(targets=targets, weights=weights)


@pytree
class Coverage(Criterion):
    """LCMD (Holzmüller et al., JMLR 2023): the farthest row of the cluster with the largest sum of squared distances.

    Each eligible row belongs to its nearest centre in feature space, which for a kernel is its own. The centres are
    `labelled`, the pending inputs and the picks so far; the labels play no part. A row's score is its squared distance
    from its centre, or from the origin while there is no centre.

    Args:
        labelled: the inputs that already have labels, (t, d).
    """

    labelled: Array | None
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.CLUSTERS

    def __init__(self, labelled: Table | None = None) -> None:
        assign(self, labelled=held_inputs(labelled, "labelled"))

    def with_inputs_read(self, read: Reader) -> Self:
        labelled = read(from_traceable(self.labelled), "labelled")
        if labelled is not None and worth_padding(labelled):
            labelled = padded(labelled)  # copies of a centre get no rows
        return self.replace(labelled=labelled)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        return type(self)(x)
