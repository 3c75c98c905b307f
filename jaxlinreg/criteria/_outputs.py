"""A user's criterion sees the means of all of a Separate's outputs, as it does those of a Posterior."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from .._regression.beliefs import Belief, Separate, packed
from .._runtime.pytree import pytree, replace
from .._runtime.usercode import is_ours, watched
from ._core import Candidates, Criterion, details_of, rank_of, score_of
from ._limits import OtherBelief


def is_users_score(criterion: Criterion) -> bool:
    return not (is_ours(type(criterion).score) and is_ours(type(criterion).rank))


@pytree
class WithEveryMean(Criterion):
    """`inner`, with the means that `outputs` predict in place of the lead output's."""

    inner: Criterion
    outputs: tuple[OtherBelief, ...]

    @staticmethod
    def of(criterion: Criterion, belief: Separate) -> Criterion:
        kind = WithEveryMean if criterion.scores_can_rise else _NeverRising
        return kind(criterion, tuple(OtherBelief(packed(output)) for output in belief.outputs))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        inner = watched(type(self.inner).prepared_for, self.inner, belief, x)
        return self.replace(inner=inner, outputs=tuple(output.prepared_for(belief, x) for output in self.outputs))

    def describe(self, belief: Belief, x: Array) -> tuple[Array, Any]:
        means = jnp.stack([output.at(belief, x).mean for output in self.outputs], axis=1)
        return means, details_of(self.inner, belief, x)

    def score(self, rows: Candidates) -> Array:
        return score_of(self.inner, _unwrapped(rows))

    def rank(self, rows: Candidates) -> Array:
        return rank_of(self.inner, _unwrapped(rows))

    def after_pick(self, row: Candidates) -> Self:
        return self.replace(inner=watched(type(self.inner).after_pick, self.inner, _unwrapped(row)))

    def review_picks(self, scores: Array, has_costs: bool) -> None:
        self.inner.review_picks(scores, has_costs)


@pytree
class _NeverRising(WithEveryMean):
    scores_can_rise: ClassVar[bool] = False


def _unwrapped(rows: Candidates) -> Candidates:
    means, details = rows.details
    return replace(rows, mean=means, centered_mean=means, details=details)
