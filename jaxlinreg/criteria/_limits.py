"""Limits on other responses, and the criteria that keep to them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from .._arrays.hashes import hashes_of
from .._arrays.inputs import as_label, is_traced, working_dtype
from .._arrays.padding import first_rows, padded, worth_padding
from .._inference.beliefs import Belief, component_of, one_output, view_of
from .._inference.precision import in_its_precision
from .._inference.prediction import predict
from .._inference.view import BeliefView, Prediction, Predictor
from .._runtime.devices import run_program
from .._runtime.pytree import assign, pytree, replace
from .._runtime.types import ArrayLike, Numbers, Table
from .._runtime.usercode import from_traceable
from ._core import (
    Candidates,
    Criterion,
    CriterionLike,
    Reader,
    Wrapper,
    after_pick,
    among,
    as_criterion,
    details_of,
    held_inputs,
    log_per_cost,
    per_cost,
    prepared_for,
    rank_of,
    score_of,
)

_LOG_HALF = -math.log(2)
# Each halving of a row's chance, below that of the likeliest, takes this much more from the logarithm of its weight.
_PENALTY_PER_HALVING = 14
# Rows that must wait their turn rank below this.
_LAST = -1e36


@pytree
class OtherBelief:
    """A belief about one output, asked about inputs that the belief which picks has read."""

    state: BeliefView
    predictor: Predictor | None = None

    @classmethod
    def of(cls, belief: Belief, output: int | str | None, asker: str) -> "OtherBelief":
        return cls(view_of(one_output(belief, output, asker)))

    def _as_its_own(self, belief: Belief, x: Array) -> Array:
        source = component_of(belief).input_schema
        own = self.state.model._component.input_schema
        return x if source is None or own is None else own.recode(x, source)

    def prepared_for(self, belief: Belief, x: Array) -> "OtherBelief":
        if self.predictor is not None:
            return self
        return replace(self, predictor=self.state.predictor(self._as_its_own(belief, x)))

    def at(self, belief: Belief, x: Array) -> Prediction:
        rows = self._as_its_own(belief, x)
        predictor = self.state.predictor(rows) if self.predictor is None else self.predictor
        return predictor.status.poison(predictor.prediction(*predictor.moments(rows)))


class Condition:
    """What a row should meet, with some chance of doing so. It goes in a criterion's `requiring`."""

    def _with_inputs_read(self, read: Reader) -> Self:
        return self

    def _prepared_for(self, belief: Belief, x: Array) -> Self:
        return self

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        """At inputs that the belief which picks has read."""
        raise NotImplementedError


@pytree
class OneOf(Condition):
    """That a row be one of these, for `Constrained`. All the others then come after them.

    Args:
        rows: inputs, (t, d).
    """

    rows: Array

    def __init__(self, rows: Table) -> None:
        assign(self, rows=held_inputs(rows, "rows"))

    def _with_inputs_read(self, read: Reader) -> Self:
        if (rows := read(from_traceable(self.rows), "rows")) is None:
            raise ValueError("Expected at least one row in OneOf; got none.")
        return replace(self, rows=rows)

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        # They may have come in another precision than the pool.
        own, listed = (hashes_of(rows.astype(jnp.float32)) for rows in (x, self.rows))
        return jnp.where((own[:, None] == listed).all(2).any(1), 0, -1e3).astype(working_dtype(x))


@pytree
class Requirement(Condition):
    """A limit on another response, on one side or on both, for a criterion's `requiring`.

    Args:
        belief: the belief about that response. It takes the same inputs, or reads its own by name.
        below: its label must be less than this, a scalar.
        above: its label must be more than this, a scalar.
        output: which one is meant, if the belief has several.
    """

    _other: OtherBelief
    below: Array | None
    above: Array | None

    def __init__(
        self,
        belief: Belief,
        *,
        below: ArrayLike | None = None,
        above: ArrayLike | None = None,
        output: int | str | None = None,
    ) -> None:
        high, low = (None if limit is None else as_label(limit, "the limit") for limit in (below, above))
        if high is None and low is None:
            raise ValueError("Expected one of below and above, or both; got neither.")
        if high is not None and low is not None and not is_traced((low, high)) and low >= high:
            raise ValueError(f"No label is both above {low} and below {high}. Expected one of them, or a range.")
        assign(self, _other=OtherBelief.of(belief, output, "Requirement"), below=high, above=low)

    def log_chance(self, x: Table) -> Array:
        """The logarithm of the chance that a label at each of the inputs, (n, d), meets the limit. Returns (n,)."""
        return _log_chance_at(self._other.state.belief, (self.above, self.below), x)

    def _prepared_for(self, belief: Belief, x: Array) -> Self:
        return replace(self, _other=self._other.prepared_for(belief, x))

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        return _log_chance(self.above, self.below, self._other.at(belief, x))


@in_its_precision
def _log_chance_at(belief: Belief, limits: tuple[Array | None, Array | None], x: Table) -> Array:
    label = predict(belief, x)
    rows = padded(label) if worth_padding(label.mean) else label
    return first_rows(run_program(_log_chance, (*limits, rows), (), work=0), len(label.mean))


def _log_chance(low: Array | None, high: Array | None, label: Prediction) -> Array:
    def standardised(limit: Array) -> Array:
        return (jnp.asarray(limit, label.mean.dtype) - label.mean) / jnp.sqrt(label.variance)

    if low is not None and high is not None:
        return _log_chance_between(standardised(low), standardised(high))
    return log_ndtr(-standardised(low) if high is None else standardised(high)).astype(label.mean.dtype)  # type: ignore[arg-type]


def _log_chance_between(low: Array, high: Array) -> Array:
    """That a standard normal lies between these."""
    # Mirrored into the lower tail, where small chances keep their digits.
    is_upper = low > -high
    near = log_ndtr(jnp.where(is_upper, -low, high))
    far = log_ndtr(jnp.where(is_upper, -high, low))
    return (near + jnp.log(jnp.maximum(-jnp.expm1(jnp.nan_to_num(far - near, nan=-1)), 1e-30))).astype(low.dtype)


def all_read(requiring: tuple[Condition, ...], read: Reader) -> tuple[Condition, ...]:
    return tuple(each._with_inputs_read(read) for each in requiring)


def all_prepared(requiring: tuple[Condition, ...], belief: Belief, x: Array) -> tuple[Condition, ...]:
    return tuple(each._prepared_for(belief, x) for each in requiring)


def log_chance_of_all(requiring: tuple[Condition, ...], belief: Belief, x: Array) -> Array | None:
    if not requiring:
        return None
    return jnp.stack([each._log_chance_for(belief, x) for each in requiring]).sum(0)


def _some(requiring: Iterable[Condition]) -> tuple[Condition, ...]:
    if not (listed := tuple(requiring)):
        raise ValueError("Expected at least one Requirement; got none.")
    return listed


@pytree
class Feasibility(Criterion):
    """The chance of meeting every requirement, which picks do not change. Rows are ranked by its logarithm.

    Args:
        requiring: one or more Requirements.
    """

    requiring: tuple[Condition, ...]

    scores_can_rise = False

    def __init__(self, requiring: Iterable[Condition]) -> None:
        assign(self, requiring=_some(requiring))

    def with_inputs_read(self, read: Reader) -> Self:
        return self.replace(requiring=all_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        return self.replace(requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> Array | None:
        return log_chance_of_all(self.requiring, belief, x)

    def score(self, rows: Candidates) -> Array:
        return jnp.exp(rows.details)

    def rank(self, rows: Candidates) -> Array:
        return log_per_cost(rows.details, rows.cost)


class _Details(NamedTuple):
    log_chance: Array
    inner: Any


@pytree
class Constrained(Wrapper):
    """Any criterion but `Coverage` and `Thompson`, weighted by the chance of meeting some requirements.

    A row with under half the chance of the likeliest that is left comes after all the others, however high its score.
    A pick that is unlikely to meet them moves no value that is to be beaten.

    Args:
        criterion: a Criterion, or a function (belief, x) -> (n,).
        requiring: one or more of `Requirement` and `OneOf`.
    """

    criterion: Criterion
    requiring: tuple[Condition, ...]
    # The log chance of the likeliest row that is left, or NaN until the rows are seen.
    _likeliest: Array

    scores_can_rise = True

    def __init__(self, criterion: CriterionLike, requiring: Iterable[Condition]) -> None:
        assign(self, criterion=as_criterion(criterion), requiring=_some(requiring), _likeliest=jax.device_put(math.nan))

    def with_inputs_read(self, read: Reader) -> Self:
        return super().with_inputs_read(read).replace(requiring=all_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        inner = prepared_for(self.criterion, belief, x)
        return self.replace(criterion=inner, requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> _Details:
        log_chance = jnp.maximum(log_chance_of_all(self.requiring, belief, x), -1e30)  # type: ignore[arg-type]
        return _Details(log_chance, details_of(self.criterion, belief, x))

    def _is_unlikely(self, rows: Candidates) -> Array:
        return rows.details.log_chance < _least_log_chance(self._likeliest)

    def score(self, rows: Candidates) -> Array:
        return per_cost(score_of(self.criterion, _inner(rows)), jnp.exp(-rows.details.log_chance.clip(-80)))

    def rank(self, rows: Candidates) -> Array:
        log_chance = rows.details.log_chance
        odds = jnp.exp((jnp.nan_to_num(self._likeliest) - log_chance).clip(-30, 30))
        weighted = replace(_inner(rows), cost=odds if rows.cost is None else odds * rows.cost)
        ranks = jnp.maximum(rank_of(self.criterion, weighted), _LAST)
        return jnp.where(self._is_unlikely(rows), _LAST * (2 + jnp.log1p(-log_chance)), ranks)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        own = self.replace(_likeliest=rows.details.log_chance.max(where=is_open, initial=-1e30))
        if not self.criterion.scores_can_rise:
            return own
        return own.replace(criterion=among(self.criterion, _inner(rows), is_open & ~own._is_unlikely(rows)))

    def after_pick(self, row: Candidates) -> Self:
        rows = jax.tree.map(lambda leaf: leaf[None], _inner(row))
        return self.replace(criterion=after_pick(self.criterion, rows, is_probable(row.details.log_chance)))


def _least_log_chance(likeliest: Array) -> Array:
    """Return the log chance below which a row comes last: that of half the chance of the likeliest row."""
    return likeliest + _LOG_HALF


def likely_rows(log_chance: Numbers, is_open: Numbers) -> Numbers:
    """Mark the open rows that `Constrained` takes first, which have at least half the chance of the likeliest."""
    return is_open & (log_chance >= _least_log_chance(log_chance.max(where=is_open, initial=-math.inf)))


def is_probable(log_chance: Numbers) -> Numbers:
    """Mark the rows that are more likely to meet the requirements than not. Only those set a value to beat."""
    return log_chance > _LOG_HALF


def chance_weights(log_chance: Array, likeliest: Array) -> Array:
    """Return weights for the scores of a greedy method that `Constrained` cannot wrap, given the greatest log chance.

    A weight is the row's chance over the greatest. It drops steeply at each halving, so unlikely rows come last.
    """
    log_ratio = jnp.nan_to_num(log_chance - likeliest).clip(max=0)
    return jnp.exp((log_ratio - _PENALTY_PER_HALVING * jnp.floor(log_ratio / _LOG_HALF)).clip(-45))


def _inner(rows: Candidates) -> Candidates:
    return replace(rows, details=rows.details.inner)
