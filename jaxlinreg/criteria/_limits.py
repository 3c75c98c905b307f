"""Constraints for Bayesian optimisation, and the criteria (acquisition functions) that allow for them.

A `Constraint` is either a `Requirement`, which puts a lower or an upper *bound* on another output, or a `OneOf`. A
row's *chance* is its probability of feasibility: the probability that it satisfies the constraints. They are treated as
independent, so their log chances add. `Feasibility` scores the chance alone, and `Constrained` weights another
criterion by it. The arguments named `requiring` hold constraints.

This file also defines two thresholds on the chance, which other modules use:

- A relative one. An *open* row is one that can still be picked. It is *preferred* if its chance is at least half the
  greatest among the open rows. Otherwise it is *deferred*, and is picked only after the preferred rows.
  `chance_weights` approximates this for a selection method that can only weight its scores.
- An absolute one. Only a row whose chance is above ½ may set the incumbent, which is the value to beat.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from .._arrays.hashes import hashes_of
from .._arrays.inputs import as_label, is_traced, working_dtype
from .._arrays.padding import first_rows, padded, worth_padding
from .._inference.beliefs import Belief, SingleBelief, component_of, one_output, view_of
from .._inference.precision import in_belief_precision
from .._inference.prediction import predict_unclipped
from .._inference.predictor import Prediction, Predictor
from .._inference.view import BeliefView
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
    as_stored_inputs,
    details_of,
    log_per_cost,
    per_cost,
    prepared_for,
    rank_of,
    score_of,
)

_LOG_HALF = -math.log(2)
# `chance_weights` subtracts this from a row's log weight for each whole halving of its chance below the greatest.
_PENALTY_PER_HALVING = 14
# A rank is a value that rows are compared by, not an ordinal, and the highest wins. `Constrained` gives preferred rows
# this rank or above. Deferred rows get 2 to about 71 times this value, which is lower, and still finite in float32.
_MIN_PREFERRED_RANK = -1e36
# Log chances are kept above this floor, so that their differences are never NaN.
_MIN_LOG_CHANCE = -1e30
# This is the log chance of a row that `OneOf` does not list. It is finite, so other constraints still order such rows.
_LOG_CHANCE_UNLISTED = -1e3


@pytree
class ConsultedBelief:
    """A belief (a prior or a posterior) about one output, which a criterion uses besides the one passed to `select`.

    The methods' `belief` is the one passed to `select`, the *selecting* belief. Their inputs x are encoded by its
    schema: they have its column order, and its codes for the levels of categorical columns.

    Attributes:
        view: the consulted belief, behind the interface that weight space and function space share.
        predictor: what the consulted belief precomputes in order to predict, or None until `prepared_for` is called. A
            caller may supply a cheaper one.
    """

    view: BeliefView
    predictor: Predictor | None = None

    @classmethod
    def of(cls, belief: Belief, output: int | str | None, asker: str) -> "ConsultedBelief":
        """Take one output of a belief. `asker` names the caller in the error if `output` is needed but is None."""
        return cls(view_of(one_output(belief, output, asker)))

    def _recode(self, belief: Belief, x: Array) -> Array:
        """Convert inputs from the selecting belief's columns and codes to those of the consulted belief."""
        selecting_schema = component_of(belief).input_schema
        consulted_schema = self.view.model._component.input_schema
        if selecting_schema is None or consulted_schema is None:
            return x
        return consulted_schema.recode(x, selecting_schema)

    def prepared_for(self, belief: Belief, x: Array) -> "ConsultedBelief":
        """Return a copy that holds a predictor for inputs like x, so that each chunk of rows need not make one."""
        if self.predictor is not None:
            return self
        return replace(self, predictor=self.view.predictor(self._recode(belief, x)))

    def at(self, belief: Belief, x: Array) -> Prediction:
        """Return the consulted belief's prediction at x. It is NaN if making the predictor failed numerically."""
        rows = self._recode(belief, x)
        predictor = self.view.predictor(rows) if self.predictor is None else self.predictor
        return predictor.status.poison(predictor.prediction(*predictor.moments(rows)))


class Constraint:
    """A constraint that each row satisfies with some probability. It goes in a criterion's `requiring`.

    The underscored methods are hidden from users. The functions of this module call them.
    """

    def _with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose stored inputs are converted to arrays, as in `Criterion.with_inputs_read`."""
        return self

    def _prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy that caches whatever `_log_chance_for` would compute again for every chunk of inputs."""
        return self

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        """Return the log chance, (n,), of satisfying the constraint at inputs x, encoded by `belief`'s schema."""
        raise NotImplementedError


@pytree
class OneOf(Constraint):
    """The constraint that a row equal one of the listed rows, in float32. `Constrained` picks such rows first.

    Args:
        rows: the listed inputs, (rows, d).
    """

    rows: Array

    def __init__(self, rows: Table) -> None:
        assign(self, rows=as_stored_inputs(rows, "rows"))

    def _with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose listed rows, which may have been stored as a table, are an array."""
        rows = read(from_traceable(self.rows), "rows")
        if rows is None:
            raise ValueError("Expected at least one row in OneOf; got none.")
        return replace(self, rows=rows)

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        """Return 0 for each input that is listed, and `_LOG_CHANCE_UNLISTED` for the others, (n,)."""
        # Rows are compared in float32, because the list may have come in a different dtype from the pool.
        hashes = hashes_of(x.astype(jnp.float32))
        listed_hashes = hashes_of(self.rows.astype(jnp.float32))
        is_listed = (hashes[:, None] == listed_hashes).all(2).any(1)
        return jnp.where(is_listed, 0, _LOG_CHANCE_UNLISTED).astype(working_dtype(x))


@pytree
class Requirement(Constraint):
    """An outcome constraint: a lower bound, an upper bound or both on another output, for a criterion's `requiring`.

    A row's chance of satisfying it is the probability that a new label lies within the bounds, so it includes the
    noise. Error messages call a bound "the limit".

    Args:
        belief: the belief about that output. It takes the same inputs as the belief passed to `select`. If both were
            fitted to tables, columns are matched by name.
        below: the output's label must be less than this, a scalar.
        above: the output's label must be more than this, a scalar.
        output: the position or name of that output, if the belief has several.
    """

    # The belief about the bounded output.
    _response: ConsultedBelief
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
        high = None if below is None else as_label(below, "the limit")
        low = None if above is None else as_label(above, "the limit")
        if high is None and low is None:
            raise ValueError("Expected one of below and above, or both; got neither.")
        if high is not None and low is not None and not is_traced((low, high)) and low >= high:
            raise ValueError(f"No label is both above {low} and below {high}. Expected one of them, or a range.")
        assign(self, _response=ConsultedBelief.of(belief, output, asker="Requirement"), below=high, above=low)

    def log_chance(self, x: Table) -> Array:
        """Return the log probability, (n,), that a new label at each of the inputs, (n, d), is within the bounds."""
        return _predict_log_chance(self._response.view.belief, (self.above, self.below), x)

    def _prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy whose belief is ready to predict at inputs like x."""
        return replace(self, _response=self._response.prepared_for(belief, x))

    def _log_chance_for(self, belief: Belief, x: Array) -> Array:
        """Return the log chance, (n,), that a new label at each input is within the bounds."""
        return _log_chance_within(self.above, self.below, self._response.at(belief, x))


@in_belief_precision
def _predict_log_chance(belief: SingleBelief, bounds: tuple[Array | None, Array | None], x: Table) -> Array:
    """Predict at a caller's inputs, and return the log chance that each label lies within the (low, high) bounds."""
    prediction = predict_unclipped(belief, x)  # the Gaussian's own mean, even outside the labels' known range
    n = len(prediction.mean)
    if worth_padding(prediction.mean):  # so that nearby numbers of rows share one compilation
        prediction = padded(prediction)
    # This runs `_log_chance_within` under jit. `work=0` asks for the quickest compilation.
    return first_rows(run_program(_log_chance_within, (*bounds, prediction), (), work=0), n)


def _log_chance_within(low: Array | None, high: Array | None, prediction: Prediction) -> Array:
    """Return the log chance that each predicted label lies between the bounds, of which one may be None."""
    dtype = prediction.mean.dtype

    def z_score(bound: Array | None) -> Array:
        return (jnp.asarray(bound, dtype) - prediction.mean) / jnp.sqrt(prediction.variance)

    if high is None:
        return log_ndtr(-z_score(low)).astype(dtype)
    if low is None:
        return log_ndtr(z_score(high)).astype(dtype)
    return _log_normal_mass(z_score(low), z_score(high))


def _log_normal_mass(low: Array, high: Array) -> Array:
    """Return log(P(high) − P(low)), where P is the standard normal's distribution function."""
    # An interval that lies mostly above zero is mirrored into the lower tail, where small chances keep their digits.
    is_mirrored = low > -high
    log_upper = log_ndtr(jnp.where(is_mirrored, -low, high))
    log_lower = log_ndtr(jnp.where(is_mirrored, -high, low))
    # The difference is NaN where both logarithms are −inf. Any negative number then serves, since the result is −inf.
    share_between = -jnp.expm1(jnp.nan_to_num(log_lower - log_upper, nan=-1))
    # The floor keeps the logarithm finite where the share rounds to zero.
    return (log_upper + jnp.log(jnp.maximum(share_between, 1e-30))).astype(low.dtype)


def all_with_inputs_read(requiring: tuple[Constraint, ...], read: Reader) -> tuple[Constraint, ...]:
    """Return the constraints with their stored inputs converted to arrays by `read`."""
    return tuple(constraint._with_inputs_read(read) for constraint in requiring)


def all_prepared(requiring: tuple[Constraint, ...], belief: Belief, x: Array) -> tuple[Constraint, ...]:
    """Return the constraints, each with its predictor cached for inputs like x if it needs one."""
    return tuple(constraint._prepared_for(belief, x) for constraint in requiring)


def log_chance_of_all(requiring: tuple[Constraint, ...], belief: Belief, x: Array) -> Array | None:
    """Return the log chance, (n,), that each input satisfies every constraint, or None if there are no constraints."""
    if not requiring:
        return None
    return jnp.stack([constraint._log_chance_for(belief, x) for constraint in requiring]).sum(0)


def _as_constraints(requiring: Iterable[Constraint]) -> tuple[Constraint, ...]:
    """Return the constraints as a tuple, or raise if there are none."""
    constraints = tuple(requiring)
    if not constraints:
        raise ValueError("Expected at least one Requirement; got none.")
    return constraints


@pytree
class Feasibility(Criterion):
    """The probability of feasibility: the product of a row's chances of satisfying each constraint.

    Picks do not change it. Rows are ranked by its logarithm.

    Args:
        requiring: one or more constraints, each a `Requirement` or a `OneOf`.
    """

    requiring: tuple[Constraint, ...]

    scores_can_rise = False  # picks do not change a chance

    def __init__(self, requiring: Iterable[Constraint]) -> None:
        assign(self, requiring=_as_constraints(requiring))

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy in which any inputs that the constraints list are arrays."""
        return self.replace(requiring=all_with_inputs_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy whose constraints are ready to predict at inputs like x."""
        return self.replace(requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> Array | None:
        """Compute each input's log chance of satisfying the constraints, (n,), which becomes `rows.details`."""
        return log_chance_of_all(self.requiring, belief, x)

    def score(self, rows: Candidates) -> Array:
        """Return each row's chance, (n,)."""
        return jnp.exp(rows.details)

    def rank(self, rows: Candidates) -> Array:
        """Return the logarithm of each row's chance per unit of cost, by which rows are compared, (n,)."""
        return log_per_cost(rows.details, rows.cost)


class _ConstrainedDetails(NamedTuple):
    """The rows' log chances of satisfying the constraints, (n,), and what the inner `describe` returned."""

    log_chance: Array
    inner: Any


def _inner_rows(rows: Candidates) -> Candidates:
    """Return the rows of a `Constrained` as its inner criterion sees them."""
    return replace(rows, details=rows.details.inner)


@pytree
class Constrained(Wrapper):
    """Any criterion but `Coverage` and `Thompson`, weighted by the chance of satisfying some constraints.

    A positive score is multiplied by that chance (the probability of feasibility), and a negative one is divided by it.
    A row is deferred, however high its score, while another row that can be picked has more than twice its chance. A
    pick whose chance is ½ or less does not update the inner criterion, so it does not move the value to beat.

    Args:
        criterion: a Criterion, or a function (belief, x) -> (n,).
        requiring: one or more constraints, each a `Requirement` or a `OneOf`.
    """

    criterion: Criterion
    requiring: tuple[Constraint, ...]
    # The greatest log chance among the open rows, or NaN until `among` has seen the rows.
    _max_log_chance: Array

    scores_can_rise = True  # a deferred row becomes preferred once the likelier rows are taken

    def __init__(self, criterion: CriterionLike, requiring: Iterable[Constraint]) -> None:
        assign(self, criterion=as_criterion(criterion), requiring=_as_constraints(requiring))
        assign(self, _max_log_chance=jax.device_put(math.nan))

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy in which the inner criterion's and the constraints' stored inputs are arrays."""
        return super().with_inputs_read(read).replace(requiring=all_with_inputs_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy whose inner criterion and constraints are ready to describe inputs like x."""
        inner = prepared_for(self.criterion, belief, x)
        return self.replace(criterion=inner, requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> _ConstrainedDetails:
        """Compute the inputs' log chances and the inner criterion's details, which become `rows.details`."""
        log_chance = cast(Array, log_chance_of_all(self.requiring, belief, x))
        return _ConstrainedDetails(jnp.maximum(log_chance, _MIN_LOG_CHANCE), details_of(self.criterion, belief, x))

    def _is_deferred(self, rows: Candidates) -> Array:
        """Mark the rows with under half the greatest chance. No row is marked until `among` has been called."""
        return rows.details.log_chance < _min_preferred_log_chance(self._max_log_chance)

    def score(self, rows: Candidates) -> Array:
        """Return the inner criterion's scores, weighted by the rows' chances, (n,)."""
        inverse_chance = jnp.exp(-rows.details.log_chance.clip(-80))  # the clip keeps it finite in float32
        # `per_cost` then multiplies a positive score by the chance, and divides a negative score by it.
        return per_cost(score_of(self.criterion, _inner_rows(rows)), inverse_chance)

    def rank(self, rows: Candidates) -> Array:
        """Rank the preferred rows by their weighted scores, and below them the deferred rows by chance alone."""
        log_chance = rows.details.log_chance
        # The inner rank may be on any scale, such as a logarithm, so it cannot be multiplied by the chance. But every
        # rank allows for costs, so the weighting is passed in as a cost of (greatest chance) / chance. The clip keeps
        # that cost finite and above zero.
        cost = jnp.exp((jnp.nan_to_num(self._max_log_chance) - log_chance).clip(-30, 30))
        if rows.cost is not None:
            cost = cost * rows.cost
        inner_ranks = rank_of(self.criterion, replace(_inner_rows(rows), cost=cost))
        preferred_ranks = jnp.maximum(inner_ranks, _MIN_PREFERRED_RANK)
        deferred_ranks = _MIN_PREFERRED_RANK * (2 + jnp.log1p(-log_chance))
        return jnp.where(self._is_deferred(rows), deferred_ranks, preferred_ranks)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """Record the greatest chance among the rows still open before each pick, and pass on only the preferred."""
        updated = self.replace(_max_log_chance=rows.details.log_chance.max(where=is_open, initial=_MIN_LOG_CHANCE))
        # `Criterion.among` promises that the hook is called only if `scores_can_rise`.
        if not self.criterion.scores_can_rise:
            return updated
        is_preferred = is_open & ~updated._is_deferred(rows)
        return updated.replace(criterion=among(self.criterion, _inner_rows(rows), is_preferred))

    def after_pick(self, row: Candidates) -> Self:
        """Update the inner criterion for the pick, if the pick's chance is above ½."""
        one_row = jax.tree.map(lambda leaf: leaf[None], _inner_rows(row))  # the function `after_pick` takes a row axis
        return self.replace(criterion=after_pick(self.criterion, one_row, is_probably_feasible(row.details.log_chance)))


def _min_preferred_log_chance(max_log_chance: Array) -> Array:
    """Return the log chance below which a row is deferred, which is log(greatest chance / 2)."""
    return max_log_chance + _LOG_HALF


def preferred_rows(log_chance: Numbers, is_open: Numbers) -> Numbers:
    """Mark the preferred rows: the open rows whose chance is at least half the greatest among the open rows."""
    return is_open & (log_chance >= _min_preferred_log_chance(log_chance.max(where=is_open, initial=-math.inf)))


def is_probably_feasible(log_chance: Numbers) -> Numbers:
    """Mark the rows whose chance of satisfying the constraints is above ½. Only such rows set a value to beat."""
    return log_chance > _LOG_HALF


def chance_weights(log_chance: Array, max_log_chance: Array) -> Array:
    """Return weights for the scores of a greedy method that does not call `Constrained.rank`.

    A weight is the row's chance divided by the greatest chance, times e⁻¹⁴ for each whole halving in that ratio. So a
    deferred row beats a preferred row only if its score is over a million times as large.
    """
    log_ratio = jnp.nan_to_num(log_chance - max_log_chance).clip(max=0)
    n_halvings = jnp.floor(log_ratio / _LOG_HALF)
    return jnp.exp((log_ratio - _PENALTY_PER_HALVING * n_halvings).clip(-45))  # the clip keeps every weight above zero
