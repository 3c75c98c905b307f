"""Limits on other responses, and the criterion that looks for rows which meet them."""

import math
from collections.abc import Iterable
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from .._regression.beliefs import Belief, Packed, one_output, packed, unpacked
from .._regression.prediction import Prediction, Predictor, predict
from .._runtime.inputs import as_parameter
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike, Table
from ._core import Candidates, Criterion


@pytree
class OtherBelief:
    """A belief about one output, asked about inputs that the belief which picks has read."""

    state: Packed
    predictor: Predictor | None = None

    def _as_its_own(self, belief: Belief, x: Array) -> Array:
        source = packed(belief).basis.input_schema
        own = self.state.basis.input_schema
        return x if source is None or own is None else own.recode(x, source)

    def prepared_for(self, belief: Belief, x: Array) -> "OtherBelief":
        return replace(self, predictor=Predictor.of(self.state, self._as_its_own(belief, x)))

    def at(self, belief: Belief, x: Array) -> Prediction:
        predictor = self.predictor or Predictor.of(self.state, self._as_its_own(belief, x))
        return predictor(self._as_its_own(belief, x))


@pytree
class Requirement:
    """A limit on another response, for a criterion's `requiring`.

    Args:
        belief: the belief about that response. It takes the same inputs, or reads its own by name.
        below: its label must be less than this, a scalar.
        above: its label must be more than this, a scalar.
        output: which one is meant, if the belief has several.
    """

    _other: OtherBelief
    limit: Array
    is_upper: bool = static()
    # The limit on the other side, which only `between` sets.
    _far_limit: Array | None = None

    def __init__(
        self,
        belief: Belief,
        *,
        below: ArrayLike | None = None,
        above: ArrayLike | None = None,
        output: int | str | None = None,
    ) -> None:
        if (below is None) == (above is None):
            raise ValueError("Expected one of below and above. For a range, make two requirements.")
        limit = as_parameter(above if below is None else below, "the limit", ndim=(0,))
        other = OtherBelief(packed(one_output(belief, output, "Requirement")))
        assign(self, _other=other, limit=limit, is_upper=above is None)

    def log_chance(self, x: Table) -> Array:
        """The logarithm of the chance that a label at each of the inputs, (n, d), meets the limit. Returns (n,)."""
        return _log_chance(self, predict(unpacked(self._other.state), x))


def between(belief: Belief, low: float, high: float) -> Requirement:
    """That a label lies in an interval, which may be open on one side."""
    if math.isinf(low):
        return Requirement(belief, below=high)
    far_limit = None if math.isinf(high) else as_parameter(high, "the limit", ndim=(0,))
    return replace(Requirement(belief, above=low), _far_limit=far_limit)


def log_chance_between(low: Array, high: Array) -> Array:
    """That a standard normal lies between these. One of them may be infinite."""
    # Mirrored into the lower tail, where small chances keep their digits.
    is_upper = low > -high
    near = log_ndtr(jnp.where(is_upper, -low, high))
    far = log_ndtr(jnp.where(is_upper, -high, low))
    return near + jnp.log(jnp.maximum(-jnp.expm1(jnp.nan_to_num(far - near, nan=-1)), 1e-30))


def _log_chance(requirement: Requirement, label: Prediction) -> Array:
    deviation = jnp.sqrt(label.variance)
    near = (requirement.limit - label.mean) / deviation
    if requirement._far_limit is None:
        return log_ndtr(near if requirement.is_upper else -near).astype(label.mean.dtype)
    return log_chance_between(near, (requirement._far_limit - label.mean) / deviation).astype(label.mean.dtype)


def all_prepared(requiring: tuple[Requirement, ...], belief: Belief, x: Array) -> tuple[Requirement, ...]:
    return tuple(replace(each, _other=each._other.prepared_for(belief, x)) for each in requiring)


def log_chance_of_all(requiring: tuple[Requirement, ...], belief: Belief, x: Array) -> Array | None:
    if not requiring:
        return None
    return jnp.stack([_log_chance(each, each._other.at(belief, x)) for each in requiring]).sum(0)


def per_cost(log_score: Array, rows: Candidates) -> Array:
    return log_score if rows.cost is None else log_score - jnp.log(rows.cost)


@pytree
class Feasibility(Criterion):
    """The chance of meeting every requirement, which picks do not change. Rows are ranked by its logarithm.

    Args:
        requiring: one or more Requirements.
    """

    requiring: tuple[Requirement, ...]
    scores_can_rise: ClassVar[bool] = False

    def __init__(self, requiring: Iterable[Requirement]) -> None:
        assign(self, requiring=tuple(requiring))
        if not self.requiring:
            raise ValueError("Expected at least one Requirement; got none.")

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        return self.replace(requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> Array | None:
        return log_chance_of_all(self.requiring, belief, x)

    def score(self, rows: Candidates) -> Array:
        return jnp.exp(rows.details)

    def rank(self, rows: Candidates) -> Array:
        return per_cost(rows.details, rows)
