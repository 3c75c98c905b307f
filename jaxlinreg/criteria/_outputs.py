"""A wrapper that shows a user's criterion the means of all the outputs of a `Separate`.

A Posterior with t outputs gives a criterion means of shape (n, t). A Separate has one belief for each output, and
selection predicts only one of them, the *lead* output, so the other means must be supplied here.

`prepared_for`, `details_of`, `score_of`, `rank_of` and `among` each call one hook of the criterion that they are given.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from .._inference.beliefs import Belief, Separate, view_of
from .._runtime.pytree import pytree, replace
from .._runtime.usercode import call_user_code, is_library_code
from ._core import Candidates, Criterion, Wrapper, among, details_of, innermost, prepared_for, rank_of, score_of
from ._limits import ConsultedBelief


def has_user_score(criterion: Criterion) -> bool:
    """Say whether a user wrote the `score` or the `rank` of the criterion inside any wrappers."""
    cls = type(innermost(criterion))
    return not (is_library_code(cls.score) and is_library_code(cls.rank))


@pytree
class WithEveryMean(Wrapper):
    """A criterion that sees the means of all the `outputs`, (n, t), in place of the lead output's, (n,).

    Each of the `outputs` is one output's belief, held as a `ConsultedBelief` so that it can predict at the pool's rows.
    """

    criterion: Criterion
    outputs: tuple[ConsultedBelief, ...]

    @classmethod
    def of(cls, criterion: Criterion, belief: Separate) -> "WithEveryMean":
        """Wrap the criterion so that it sees every output of this belief."""
        return cls(criterion, tuple(ConsultedBelief(view_of(output)) for output in belief.outputs))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy in which every output, and the inner criterion, is ready to predict at inputs like x.

        Here and in `describe`, `belief` is the one that selection predicts with, and x is encoded as its inputs are.
        """
        outputs = tuple(output.prepared_for(belief, x) for output in self.outputs)
        return self.replace(criterion=prepared_for(self.criterion, belief, x), outputs=outputs)

    def describe(self, belief: Belief, x: Array) -> tuple[Array, Any]:
        """Compute every output's mean, (n, t), and the inner criterion's details, which become `rows.details`."""
        means = jnp.stack([output.at(belief, x).mean for output in self.outputs], axis=1)
        return means, details_of(self.criterion, belief, x)

    def score(self, rows: Candidates) -> Array:
        """Return the inner criterion's scores, given every mean."""
        return score_of(self.criterion, _with_every_mean(rows))

    def rank(self, rows: Candidates) -> Array:
        """Return the values by which the inner criterion compares rows, given every mean."""
        return rank_of(self.criterion, _with_every_mean(rows))

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """Return a copy for the next pick, given all the rows. `is_open`, (n,), marks those that can be picked."""
        return self.replace(criterion=among(self.criterion, _with_every_mean(rows), is_open))

    def after_pick(self, row: Candidates) -> Self:
        """Return a copy whose inner criterion has been told of the picked row, with its every mean."""
        inner = call_user_code(type(self.criterion).after_pick, self.criterion, _with_every_mean(row))
        return self.replace(criterion=inner)


def _with_every_mean(rows: Candidates) -> Candidates:
    """Return the rows as the inner criterion sees them, by unpacking what `WithEveryMean.describe` returned."""
    means, details = rows.details
    # `centered_mean` is the mean less any constant that all rows share, which here is 0.
    return replace(rows, mean=means, centered_mean=means, details=details)
