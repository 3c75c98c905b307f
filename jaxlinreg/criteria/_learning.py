"""Criteria for learning the most. None depends on the labels."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from .._runtime.inputs import as_inputs
from .._runtime.padding import padded, worth_padding
from .._runtime.pytree import Fixed, assign, pytree
from .._runtime.types import Table
from .._runtime.usercode import restored
from ..tables._cells import is_table
from ._core import Candidates, Criterion, Reader


@pytree
class Variance(Criterion):
    """The latent variance φᵀSφ."""

    scores_can_rise: ClassVar[bool] = False

    def score(self, rows: Candidates) -> Array:
        return rows.variance


@pytree
class DOptimal(Criterion):
    """The information that a label would give, ½ log(1 + β φᵀSφ). With equal noise it picks as Variance does."""

    scores_can_rise: ClassVar[bool] = False

    def score(self, rows: Candidates) -> Array:
        return jnp.log1p(rows.variance / rows.noise_variance) / 2

    def rank(self, rows: Candidates) -> Array:
        return rows.variance / rows.noise_variance if rows.cost is None else self.score(rows) / rows.cost


@pytree
class AOptimal(Criterion):
    """The drop in the trace of the weights' covariance, φᵀS²φ / (1/β + φᵀSφ)."""

    greedy_method: ClassVar[str] = "trace"


@pytree
class IOptimal(Criterion):
    """The drop in the mean latent variance over `targets`: the mean of (ψᵀSφ)² / (1/β + φᵀSφ) over their features ψ.

    For a `Separate`, each output's drop counts as a share of its mean predictive variance, and they are added.

    Args:
        targets: inputs, (t, d). By default the whole pool, including finite rows that a mask makes ineligible.
    """

    targets: Array | None
    greedy_method: ClassVar[str] = "trace"

    def __init__(self, targets: Table | None = None) -> None:
        assign(self, targets=_held(targets, "targets"))
        if targets is not None and len(restored(self.targets)) == 0:  # type: ignore[arg-type]
            raise ValueError("Expected at least one row of targets; got none.")

    def with_inputs_read(self, read: Reader) -> Self:
        return self.replace(targets=read(restored(self.targets), "targets"))


@pytree
class Coverage(Criterion):
    """LCMD (Holzmüller et al., JMLR 2023): the farthest row of the cluster with the largest sum of squared distances.

    Each eligible row belongs to its nearest centre in feature space. The centres are `labelled`, the pending inputs
    and the picks so far; the posterior plays no part. A row's score is its squared distance from its centre, or from
    the origin while there is no centre.

    Args:
        labelled: the inputs that already have labels, (t, d).
    """

    labelled: Array | None
    greedy_method: ClassVar[str] = "clusters"

    def __init__(self, labelled: Table | None = None) -> None:
        assign(self, labelled=_held(labelled, "labelled"))

    def with_inputs_read(self, read: Reader) -> Self:
        labelled = read(restored(self.labelled), "labelled")
        if labelled is not None and worth_padding(labelled):
            labelled = padded(labelled)  # copies of a centre get no rows
        return self.replace(labelled=labelled)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        return type(self)(x)


def _held(value: Table | None, name: str) -> Any:
    """Inputs as an array. A table stays as it is until a belief reads it by its own names."""
    if value is None:
        return None
    return Fixed(value) if is_table(value) else as_inputs(value, name, any_shape=True)
