"""Criteria that look for the best rows, and not for the best model."""

import math
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from .._arrays.inputs import as_key, as_label, as_parameter, working_dtype
from .._inference.beliefs import Belief
from .._runtime.pytree import assign, pytree, static
from .._runtime.types import ArrayLike, Table, as_leaf
from ..basis import Basis
from ..basis._core import features_of
from ..basis._function import BasisLike, as_basis
from ._core import Candidates, Criterion, GreedyMethod, log_per_cost
from ._limits import Requirement, all_prepared, is_probable, likely_rows, log_chance_of_all


class Search(Criterion):
    """A criterion that wants one output high, or else low."""

    minimize: bool
    scores_can_rise = False
    needs_one_output = True


def _sign(criterion: Search) -> int:
    return -1 if criterion.minimize else 1


def _deviation(variance: Array) -> Array:
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))


@pytree
class UpperBound(Search):
    """mean + κ √(latent variance), or −mean + κ √(latent variance) to minimise.

    Each pick is observed with its predicted label, so the mean stays and the variance falls. With costs, a positive
    bound is divided by the cost and a negative one multiplied by it, so the cheaper of two equal rows always wins.
    That depends on where the labels' zero is.

    Args:
        kappa: κ ≥ 0, a scalar. More explores more.
        minimize: whether lower labels are better.
        output: which one is meant, if the belief has several.
    """

    kappa: Array
    minimize: bool = static()
    output: int | str | None = static()

    def __init__(self, kappa: ArrayLike = 1.0, *, minimize: bool = False, output: int | str | None = None) -> None:
        assign(self, kappa=as_parameter(kappa, "kappa", ndim=(0,), must_be="zero or positive"))
        assign(self, minimize=bool(minimize), output=output)

    def score(self, rows: Candidates) -> Array:
        return _upper_bound(self, rows.mean, rows)

    def rank(self, rows: Candidates) -> Array:
        return _upper_bound(self, rows.centered_mean, rows) if rows.cost is None else super().rank(rows)


def _upper_bound(criterion: "UpperBound | Guided", mean: Array, rows: Candidates) -> Array:
    # A traced κ below zero would let scores rise, so it becomes a fault.
    kappa = jnp.where(criterion.kappa >= 0, criterion.kappa, jnp.nan)
    return _sign(criterion) * mean + kappa * _deviation(rows.variance)


@pytree
class Guided(Search):
    """guess(x) + κ √(latent variance), for when a guess knows more than the labels do yet. The mean plays no part.

    Args:
        guess: a basis or a function of x, such as a cheap simulation. Its first feature is the guess.
        kappa: κ ≥ 0, a scalar, in the guess's units for each of the labels'. More spreads the picks more.
        minimize: whether a lower guess is better.
        output: which one is meant, if the belief has several.
    """

    guess: Basis
    kappa: Array
    minimize: bool = static()
    output: int | str | None = static()

    def __init__(
        self, guess: BasisLike, kappa: ArrayLike = 1.0, *, minimize: bool = False, output: int | str | None = None
    ) -> None:
        assign(self, guess=as_basis(guess), kappa=as_parameter(kappa, "kappa", ndim=(0,), must_be="zero or positive"))
        assign(self, minimize=bool(minimize), output=output)

    def describe(self, belief: Belief, x: Array) -> Array:
        return features_of(self.guess, x, working_dtype(x))[:, 0]

    def score(self, rows: Candidates) -> Array:
        return _upper_bound(self, rows.details, rows)


def _log_improvement(z: Array) -> Array:
    """log(φ(z) + zΦ(z)), which cancels and then underflows if it is computed as it is written."""
    near = jnp.where(z > -3, z, -3)
    far = jnp.where(z > -3, 3, -z)
    tail = jnp.zeros_like(z)
    for term in range(12 if z.dtype == jnp.float32 else 40, 0, -1):  # Laplace's continued fraction for Mills' ratio
        tail = term / (far + tail)
    constant = math.log(2 * math.pi) / 2
    direct = jnp.log(jnp.exp(-near * near / 2 - constant) + near * ndtr(near))
    return jnp.where(z > -3, direct, -far * far / 2 - constant - jnp.log1p(far / tail))


@pytree
class ExpectedImprovement(Search):
    """The expected amount by which the latent value passes `best`. Rows are ranked by its logarithm.

    Each pick is observed with its predicted label, and `best` moves to the pick's mean if that is better.

    Args:
        best: the value to beat, a scalar. With noisy labels, use the best predicted mean at the labelled rows.
        minimize: whether lower labels are better.
        output: which one is meant, if the belief has several.
        requiring: Requirements. The improvement is weighted by the chance of meeting them all, which picks do not
            change, and `best` then moves only to a pick that is more likely to meet them than not.
        within_reach: whether `best` falls to the best mean among the rows that are left. A large batch then goes on
            taking good rows once the very best are gone. On a large pool it costs `select` a pass for each pick.
        patience: over how many picks it falls half of the way, a scalar. Until then the picks try for a record.
    """

    best: Array
    requiring: tuple[Requirement, ...]
    patience: Array
    # The picks since `best` last fell.
    _waited: Array
    minimize: bool = static()
    output: int | str | None = static()
    within_reach: bool = static()

    def __init__(
        self,
        best: ArrayLike,
        *,
        minimize: bool = False,
        output: int | str | None = None,
        requiring: Iterable[Requirement] = (),
        within_reach: bool = False,
        patience: ArrayLike = 0.0,
    ) -> None:
        assign(self, best=as_label(best, "best"), requiring=tuple(requiring))
        assign(self, patience=as_parameter(patience, "patience", ndim=(0,), must_be="zero or positive"))
        assign(self, _waited=as_leaf(0.0))
        assign(self, minimize=bool(minimize), output=output, within_reach=bool(within_reach))

    @property
    def scores_can_rise(self) -> bool:  # type: ignore[override]
        return self.within_reach

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        return self.replace(requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> Array | None:
        return log_chance_of_all(self.requiring, belief, x)

    def score(self, rows: Candidates) -> Array:
        return jnp.exp(_log_score(self, rows))

    def rank(self, rows: Candidates) -> Array:
        return log_per_cost(_log_score(self, rows), rows.cost)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        if rows.details is not None:
            is_open = likely_rows(rows.details, is_open)
        reach = (_sign(self) * rows.mean).max(where=is_open, initial=-jnp.inf)
        excess = _sign(self) * self.best - reach
        kept = jnp.where(self.patience > 0, jnp.exp2(-self._waited / self.patience), 0)
        is_beyond = self.within_reach & is_open.any() & (excess > 0) & (kept < 1)
        best = jnp.where(is_beyond, _sign(self) * (reach + kept * excess), self.best)
        return self.replace(best=best, _waited=jnp.zeros_like(self._waited))

    def after_pick(self, row: Candidates) -> Self:
        is_better = _sign(self) * (row.mean - self.best) > 0
        if row.details is not None:
            is_better &= is_probable(row.details)
        return self.replace(best=jnp.where(is_better, row.mean, self.best), _waited=self._waited + 1)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        return self.replace(best=as_label(best(_sign(self)), "best"))


def _log_score(criterion: ExpectedImprovement, rows: Candidates) -> Array:
    deviation = _deviation(rows.variance)
    lead = _sign(criterion) * (rows.mean - criterion.best)
    log_score = jnp.log(deviation) + _log_improvement((lead / deviation).clip(-1e17, 1e30))
    return log_score if rows.details is None else log_score + rows.details


@pytree
class Thompson(Search):
    """Draw k weight vectors, as `sample` does, and let each take its best free row. A score is that draw's value.

    Args:
        key: a JAX random key. Use a new one for each batch.
        minimize: whether lower labels are better. Scores are then minus the values.
        output: which one is meant, if the belief has several.
    """

    key: Array
    minimize: bool = static()
    output: int | str | None = static()
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.DRAWS

    def __init__(self, key: Array, *, minimize: bool = False, output: int | str | None = None) -> None:
        assign(self, key=as_key(key))
        assign(self, minimize=bool(minimize), output=output)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        return self.replace(key=jax.random.fold_in(self.key, number))
