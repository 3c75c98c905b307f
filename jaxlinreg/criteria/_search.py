"""Criteria (acquisition functions) for Bayesian optimisation of one output: UCB, EI and Thompson sampling.

Below, μ is a row's predicted mean and v is its latent variance. The formulas are for maximising, and a criterion
minimises by negating μ. For UCB and EI, each pick of a batch is observed with its predicted label (the "kriging
believer"), so v falls and μ stays. A row's *chance* is its probability of satisfying some constraints, and an *open*
row is one that can still be picked.
"""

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
from ._core import Candidates, Criterion, GreedyMethod, Reader, log_per_cost
from ._limits import (
    Constraint,
    all_prepared,
    all_with_inputs_read,
    is_probably_feasible,
    log_chance_of_all,
    preferred_rows,
)

# Below this z, the direct formula in `_log_improvement` loses digits, so a continued fraction is used. Its number of
# terms depends on the dtype.
_TAIL_START = -3
_TAIL_TERMS_FLOAT32 = 12
_TAIL_TERMS_FLOAT64 = 40


class _SingleObjective(Criterion):
    """A criterion that maximises or minimises one output."""

    minimize: bool
    # A pick lowers v, and so cannot raise a score. With several outputs, `output` must name the one to optimise.
    scores_can_rise = False
    needs_one_output = True


def _sign(criterion: _SingleObjective) -> int:
    """Return the factor, 1 or −1, that turns a label into a value to maximise."""
    return -1 if criterion.minimize else 1


def _deviation(variance: Array) -> Array:
    """Return the standard deviation, kept above zero so that it can be divided by and differentiated."""
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))


@pytree
class UpperBound(_SingleObjective):
    """The upper confidence bound (UCB): mean + κ √(latent variance). To minimise, the mean is negated.

    Each pick is observed with its predicted label, so the mean stays and the variance falls. With costs, a positive
    bound is divided by the cost and a negative one multiplied by it, so the cheaper of two equal rows always wins.
    The order then depends on where the labels' zero is.

    Args:
        kappa: κ ≥ 0, a scalar. A larger κ explores more.
        minimize: whether lower labels are better.
        output: the position or name of the output to optimise, if the belief has several.
    """

    kappa: Array
    minimize: bool = static()
    output: int | str | None = static()

    def __init__(self, kappa: ArrayLike = 1.0, *, minimize: bool = False, output: int | str | None = None) -> None:
        assign(self, kappa=as_parameter(kappa, "kappa", ndim=(0,), must_be="zero or positive"))
        assign(self, minimize=bool(minimize), output=output)

    def score(self, rows: Candidates) -> Array:
        """Return each row's upper confidence bound, (n,)."""
        return _upper_bound(self, rows.mean, rows)

    def rank(self, rows: Candidates) -> Array:
        """Return values that sort the rows as their scores do, allowing for any costs, (n,). The highest is picked."""
        if rows.cost is not None:
            return super().rank(rows)
        # Without costs a shared offset does not change the order, and the mean less that offset has more digits.
        return _upper_bound(self, rows.centered_mean, rows)


def _upper_bound(criterion: "UpperBound | Guided", mean: Array, rows: Candidates) -> Array:
    """Return ±mean + κ √v for each row."""
    # A traced κ cannot be checked by the constructor. A negative κ would let scores rise, so it becomes NaN, which
    # selection reports as an error.
    kappa = jnp.where(criterion.kappa >= 0, criterion.kappa, jnp.nan)
    return _sign(criterion) * mean + kappa * _deviation(rows.variance)


@pytree
class Guided(_SingleObjective):
    """An upper confidence bound around a guess in place of the mean: guess(x) + κ √(latent variance).

    It is for the start of a search, when the guess predicts better than a model of the few labels does.

    Args:
        guess: a basis or a function of x, such as a cheap simulation. Its first feature is the guess.
        kappa: κ ≥ 0, a scalar, in units of the guess per unit of the label. A larger κ spreads the picks more.
        minimize: whether a lower guess is better.
        output: the position or name of the output to optimise, if the belief has several.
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
        """Compute the guess at each input, (n,), which becomes `rows.details`."""
        return features_of(self.guess, x, working_dtype(x))[:, 0]

    def score(self, rows: Candidates) -> Array:
        """Return each row's upper confidence bound around its guess, (n,)."""
        return _upper_bound(self, rows.details, rows)


def _log_improvement(z: Array) -> Array:
    """Return log(p(z) + zP(z)), where p and P are the standard normal's density and distribution function.

    For z = −t far below zero, the sum cancels and then underflows. There it equals p(t) / (1 + t/c), with
    c = 1/(t + 2/(t + 3/(t + …))) from Laplace's continued fraction for Mills' ratio.
    """
    # Each formula gets a harmless argument where the other is used, so that no NaN reaches the gradient.
    is_direct = z > _TAIL_START
    direct_z = jnp.where(is_direct, z, _TAIL_START)
    t = jnp.where(is_direct, -_TAIL_START, -z)
    n_terms = _TAIL_TERMS_FLOAT32 if z.dtype == jnp.float32 else _TAIL_TERMS_FLOAT64
    fraction = jnp.zeros_like(z)
    for term in range(n_terms, 0, -1):
        fraction = term / (t + fraction)
    log_sqrt_2pi = math.log(2 * math.pi) / 2
    direct = jnp.log(jnp.exp(-direct_z * direct_z / 2 - log_sqrt_2pi) + direct_z * ndtr(direct_z))
    tail = -t * t / 2 - log_sqrt_2pi - jnp.log1p(t / fraction)
    return jnp.where(is_direct, direct, tail)


@pytree
class ExpectedImprovement(_SingleObjective):
    """Expected improvement (EI): the expected amount by which the latent value exceeds `best`.

    For a mean μ and a latent variance v it is √v (p(z) + zP(z)), with z = (μ − best) / √v, and the standard normal's
    density p and distribution function P (Jones, Schonlau and Welch, 1998). Rows are ranked by its logarithm.

    Each pick is observed with its predicted label, and `best` moves to the pick's mean if that is better.

    Args:
        best: the value to beat (the incumbent), a scalar. With noisy labels, use the best predicted mean at the
            labelled rows.
        minimize: whether lower labels are better.
        output: the position or name of the output to optimise, if the belief has several.
        requiring: constraints, each a `Requirement` or a `OneOf`. The improvement is multiplied by the probability of
            satisfying them all, which picks do not change. `best` then moves only to a pick for which that probability
            is above ½.
        within_reach: whether `best` is relaxed to the best mean among the rows that are left, if that mean is worse. A
            large batch then goes on taking good rows once the very best are gone. On a large pool it costs `select` a
            pass for each pick.
        patience: with `within_reach`, the number of picks over which `best` closes half of its gap to that mean, a
            scalar. At 0 the gap closes at once. More patience spends more picks on trying to beat the original `best`.
    """

    best: Array
    requiring: tuple[Constraint, ...]
    patience: Array
    # The number of picks since `among` was last called.
    _recent_picks: Array
    minimize: bool = static()
    output: int | str | None = static()
    within_reach: bool = static()

    def __init__(
        self,
        best: ArrayLike,
        *,
        minimize: bool = False,
        output: int | str | None = None,
        requiring: Iterable[Constraint] = (),
        within_reach: bool = False,
        patience: ArrayLike = 0.0,
    ) -> None:
        assign(self, best=as_label(best, "best"), requiring=tuple(requiring))
        assign(self, patience=as_parameter(patience, "patience", ndim=(0,), must_be="zero or positive"))
        assign(self, _recent_picks=as_leaf(0.0))
        assign(self, minimize=bool(minimize), output=output, within_reach=bool(within_reach))

    @property
    def scores_can_rise(self) -> bool:  # type: ignore[override]
        """Say whether a score can rise between picks, which it can only if `best` may be relaxed."""
        return self.within_reach

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy in which any inputs that the constraints list are arrays."""
        return self.replace(requiring=all_with_inputs_read(self.requiring, read))

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy whose constraints are ready to predict at inputs like x."""
        return self.replace(requiring=all_prepared(self.requiring, belief, x))

    def describe(self, belief: Belief, x: Array) -> Array | None:
        """Compute `rows.details`: each input's log chance, (n,), or None if there are no constraints."""
        return log_chance_of_all(self.requiring, belief, x)

    def score(self, rows: Candidates) -> Array:
        """Return each row's expected improvement, times its chance if there are constraints, (n,)."""
        return jnp.exp(_log_expected_improvement(self, rows))

    def rank(self, rows: Candidates) -> Array:
        """Return the logarithm of each row's score per unit of cost, by which rows are compared, (n,)."""
        return log_per_cost(_log_expected_improvement(self, rows), rows.cost)

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """Relax `best` towards the open rows' best mean before a pick, if `within_reach` and that mean is worse.

        With constraints, only the open rows with at least half the greatest chance count.
        """
        if (log_chance := rows.details) is not None:
            is_open = preferred_rows(log_chance, is_open)
        sign = _sign(self)
        best_open_mean = (sign * rows.mean).max(where=is_open, initial=-jnp.inf)
        gap = sign * self.best - best_open_mean
        share_kept = jnp.where(self.patience > 0, jnp.exp2(-self._recent_picks / self.patience), 0)
        is_relaxed = self.within_reach & is_open.any() & (gap > 0) & (share_kept < 1)
        best = jnp.where(is_relaxed, sign * (best_open_mean + share_kept * gap), self.best)
        return self.replace(best=best, _recent_picks=jnp.zeros_like(self._recent_picks))

    def after_pick(self, row: Candidates) -> Self:
        """Move `best` to the pick's mean, if that is better and, with constraints, its chance is above ½."""
        is_better = _sign(self) * (row.mean - self.best) > 0
        if (log_chance := row.details) is not None:
            is_better &= is_probably_feasible(log_chance)
        return self.replace(best=jnp.where(is_better, row.mean, self.best), _recent_picks=self._recent_picks + 1)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Return a copy for a round of a backtest, whose value to beat is the best prediction at the labelled x.

        best(1) is the highest of those predictions, and best(-1) is the lowest.
        """
        return self.replace(best=as_label(best(_sign(self)), "best"))


def _log_expected_improvement(criterion: ExpectedImprovement, rows: Candidates) -> Array:
    """Return the logarithm of each row's expected improvement times its chance, if there are constraints."""
    deviation = _deviation(rows.variance)
    improvement = _sign(criterion) * (rows.mean - criterion.best)
    z = (improvement / deviation).clip(-1e17, 1e30)  # so that the result is finite in float32
    log_score = jnp.log(deviation) + _log_improvement(z)
    log_chance = rows.details
    return log_score if log_chance is None else log_score + log_chance


@pytree
class Thompson(_SingleObjective):
    """Thompson sampling: each pick is the best remaining row under a new draw from the belief.

    For k picks, the draws are those of `sample_functions(key, belief, k)` for a belief about that one output, and a
    pick's score is its draw's value. For a kernel of your own, that function's `centers` (the inputs at which the
    draws are exact) are a sample of the candidates.

    Args:
        key: a JAX random key. Use a new one for each batch.
        minimize: whether lower labels are better. Scores are then minus the values.
        output: the position or name of the output to optimise, if the belief has several.
    """

    key: Array
    minimize: bool = static()
    output: int | str | None = static()
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.DRAWS

    def __init__(self, key: Array, *, minimize: bool = False, output: int | str | None = None) -> None:
        assign(self, key=as_key(key))
        assign(self, minimize=bool(minimize), output=output)

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Return a copy with a new key for round `number` of a backtest."""
        return self.replace(key=jax.random.fold_in(self.key, number))
