"""A user's criterion sees the means of all of a Separate's outputs, as it does those of a Posterior."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from .._inference.beliefs import Belief, Separate, view_of
from .._runtime.pytree import pytree, replace
from .._runtime.usercode import call_user_code, is_library_code
from ._core import Candidates, Criterion, Wrapper, among, details_of, innermost, prepared_for, rank_of, score_of
from ._limits import OtherBelief


def is_users_score(criterion: Criterion) -> bool:
    kind = type(innermost(criterion))
    return not (is_library_code(kind.score) and is_library_code(kind.rank))


@pytree
class WithEveryMean(Wrapper):
    """The criterion, with the means that `outputs` predict in place of the lead output's."""

    criterion: Criterion
    outputs: tuple[OtherBelief, ...]

    @classmethod
    def of(cls, criterion: Criterion, belief: Separate) -> "WithEveryMean":
        return cls(criterion, tuple(OtherBelief(view_of(output)) for output in belief.outputs))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        outputs = tuple(output.prepared_for(belief, x) for output in self.outputs)
        return self.replace(criterion=prepared_for(self.criterion, belief, x), outputs=outputs)

    def describe(self, belief: Belief, x: Array) -> tuple[Array, Any]:
        means = jnp.stack([output.at(belief, x).mean for output in self.outputs], axis=1)
        return means, details_of(self.criterion, belief, x)

    def score(self, rows: Candidates) -> Array:
        return score_of(self.criterion, _unwrapped(rows))

    def rank(self, rows: Candidates) -> Array:
        return rank_of(self.criterion, _unwrapped(rows))

    def among(self, rows: Candidates, is_open: Array) -> Self:
        return self.replace(criterion=among(self.criterion, _unwrapped(rows), is_open))

    def after_pick(self, row: Candidates) -> Self:
        return self.replace(criterion=call_user_code(type(self.criterion).after_pick, self.criterion, _unwrapped(row)))


def _unwrapped(rows: Candidates) -> Candidates:
    means, details = rows.details
    return replace(rows, mean=means, centered_mean=means, details=details)
