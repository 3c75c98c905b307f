"""Approximate designs, and the equivalence theorem's bound on the efficiency of any design.

An approximate design gives each candidate a share of the runs, its *weight*, which need not be a whole number of runs.
Its *support* is the candidates whose share is not zero. The best shares solve a convex problem, here by exchanging
weight between pairs of rows. A candidate's *row* z is its features times a fixed whitening matrix. A design of n runs
has the information matrix H = F + n Σ weight · zzᵀ, where F comes from the prior and any existing runs, and the
*covariance* H⁻¹. A row's *sensitivity* zᵀGz says how fast weight on it improves the objective. G is H⁻¹ for the D
objective log det H, and H⁻¹BH⁻¹ for the A or I objective trace(BH⁻¹), with B fixed. Then every design has

    efficiency ≥ trace(GH) / (trace(GF) + n max zᵀGz),

where the maximum is over the candidates. By the equivalence theorem the bound is 1 at the optimum (Fedorov, 1972).

Here `weights` are always such shares, which sum to 1, and never the model's coefficients. `counts` are n times the
weights, and a *bound* is the right-hand side above. A design's *loss* is −log of its efficiency, up to a constant.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.inputs import as_array, as_count, as_inputs, as_parameter, is_traced
from .._inference.beliefs import Belief
from .._inference.precision import in_belief_precision
from .._linalg.algebra import epsilon
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.errors import USE_FLOAT64, ConvergenceWarning, warn
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from .._selection.ranking import shortlist
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._arguments import REMEDY, DesignArguments, check_arguments
from ._exchange import ExchangeState, greedy_start
from ._problem import Problem, WhitenedRows, build_problem, covariance_of

# A round of `_optimal_weights` scores all the candidates once. These limits and factors are empirical.
_MAX_ROUNDS = 2000
# The search stops after this many rounds in a row that do not raise the bound.
_MAX_STALLED_ROUNDS = 40
# This caps the working set of `_optimal_weights`, unless four rows for each feature are more.
_MAX_WORKING_ROWS = 8192
# A round's exchanges stop once the working set's shortfall, 1 − efficiency bound, has fallen by this factor.
_SHORTFALL_REDUCTION = 8
# `efficiency_bound` compares an exact design with an approximate one, whose search accepts this shortfall.
_COMPARISON_TOLERANCE = 1e-4


@pytree
class ApproximateDesign:
    """A design that gives each candidate a share of the runs.

    Attributes:
        points: the candidates.
        weights: each one's share, (rows,). They sum to 1.
        value: the design's D-, A- or I-criterion, as `jaxlinreg.design` defines them.
        efficiency_bound: a lower bound on its efficiency against any other weights on these candidates.
        ok: False if the search failed under jit or vmap, where it cannot raise. The results are then NaN.
    """

    points: Array
    weights: Array
    value: Array
    efficiency_bound: Array
    ok: Array


@in_belief_precision
def approximate(
    basis: BasisLike | Belief,
    candidates: ArrayLike,
    *,
    criterion: Criterion = DOptimal(),
    tol: float = 1e-4,
    n: int = 1,
) -> ApproximateDesign:
    """Find each candidate's share of the runs, aiming for a design whose efficiency is certified to be 1 − tol or more.

    If the search stalls or runs out of rounds first, it returns its best design, with a ConvergenceWarning outside jit.

    Args:
        basis: a basis, for a flat prior, or a belief (a prior or a posterior), for a Bayesian design.
        candidates: inputs, (rows, d) or (rows,).
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        tol: the shortfall in efficiency that is accepted.
        n: the number of runs to be shared out, which sets how much they count against the prior.

    >>> best = jlr.design.approximate(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0])
    >>> [round(float(weight), 2) for weight in best.weights]
    [0.5, 0.0, 0.5]
    """
    points = as_array(candidates, "candidates")
    x = as_inputs(points, "candidates")
    tolerance = as_parameter(tol, "tol", ndim=(0,), must_be="positive")
    arguments = check_arguments(basis, criterion, existing=None, sizes=(), x=x)
    # `work` sets how hard the compiler optimises. The search is reckoned as 100 passes over the candidates.
    (weights, value, bound), status = run_program(
        _find_approximate_design,
        (arguments, x, tolerance),
        (),
        n=as_count(n, "n", 1),
        work=max(MODERATE_WORK, arguments.view.work(x, passes=100)),
    )
    status.report(name="candidates", remedy=REMEDY)
    falls_short = 1 - bound > tolerance
    design = ApproximateDesign(points, weights, value, bound, status.ok)
    if not is_traced(falls_short) and falls_short:
        warn(
            f"The design's efficiency is certified only to 1 − {1 - float(design.efficiency_bound):.1e}, short of "
            f"tol={float(tolerance):g}. Raise tol, or {USE_FLOAT64}.",
            ConvergenceWarning,
        )
    return design


def _find_approximate_design(
    arguments: DesignArguments, x: Array, tolerance: Array, *, n: int
) -> tuple[tuple[Array, Array, Array], Status]:
    """Return the weights, the value and the efficiency bound. `approximate` compiles this function."""
    arguments, x, tolerance = lax.stop_gradient((arguments, x, tolerance))
    problem, status = build_problem(arguments, x, n, default_targets=x)
    best = _optimal_weights(problem, problem.candidate_rows(x), tolerance, _MAX_ROUNDS)
    status = status.flag(~jnp.isfinite(best.loss), Fault.SINGULAR_DESIGN)
    return status.poison((best.weights, problem.value(best.loss), best.bound)), status


def efficiency_bound(problem: Problem, rows: WhitenedRows, positions: Array, loss: Array, max_rounds: int) -> Array:
    """Return a lower bound on the efficiency of an exact design with this loss, against every design on `rows`.

    An *exact* design has whole runs, and the theorem's bound is loose there. So this finds nearly optimal weights,
    starting from the design's `positions` among the rows, and multiplies the weights' bound by the exact design's
    efficiency relative to those weights.
    """
    best = _optimal_weights(problem, rows, _COMPARISON_TOLERANCE, max_rounds, start=positions)
    return jnp.minimum(best.bound * jnp.exp(best.loss - loss), 1)


def _equivalence_bound(problem: Problem, design: ExchangeState) -> Array:
    """Return trace(GH) / (trace(GF) + n max zᵀGz).

    `design` holds the covariance H⁻¹, and the `forms` of the rows that the maximum is over: each one's leverage zᵀH⁻¹z
    and its sensitivity zᵀGz.
    """
    objective = problem.objective
    fixed_sensitivity = (objective.sensitivity_matrix(design.covariance) * problem.fixed_information).sum()
    greatest_total = fixed_sensitivity + problem.n * design.forms.sensitivity.max()
    return objective.total_sensitivity(design.covariance) / greatest_total


class _CertifiedWeights(NamedTuple):
    """Every candidate's share of the runs, with that design's loss and the lower bound on its efficiency."""

    weights: Array
    loss: Array
    bound: Array


class _WorkingSetState(NamedTuple):
    """The state of `_optimal_weights` between rounds.

    Attributes:
        positions: the working set's positions among the candidates.
        counts: how many runs each row of the working set has. They sum to n, and need not be whole.
        best: the weights with the highest bound so far.
        n_stalled_rounds: the rounds since `best` changed.
        n_rounds: all the rounds so far.
    """

    positions: Array
    counts: Array
    best: _CertifiedWeights
    n_stalled_rounds: Array
    n_rounds: Array


def _optimal_weights(
    problem: Problem, rows: WhitenedRows, tolerance: Array | float, max_rounds: int, start: Array | None = None
) -> _CertifiedWeights:
    """Improve weights on the rows until their bound is within `tolerance` of 1, or the rounds stall or run out.

    Each round scores all the rows, which gives the bound. It then exchanges weight inside a small *working set*, which
    holds the support and the most sensitive rows. `start` has the positions of a first design's runs. If it is None, or
    is longer than the working set, a greedy start is used instead.
    """
    p = problem.n_columns
    dtype = problem.dtype
    # With p features, an optimal design needs at most p(p + 1)/2 points. The rest of the working set is for new rows.
    size = min(len(rows), max(4 * p, min(p * (p + 1) // 2 + 4 * p + 128, _MAX_WORKING_ROWS)))
    rounding_margin = 4 * epsilon(problem.whitening)  # taken off the bound, so that rounding does not overstate it

    def one_round(old: _WorkingSetState) -> _WorkingSetState:
        information = problem.information(rows.take(old.positions), old.counts)
        design = ExchangeState.of(rows, problem.objective, covariance_of(information))
        bound = jnp.minimum(_equivalence_bound(problem, design), 1) - rounding_margin
        weights = jnp.zeros(len(rows), dtype).at[old.positions].add(old.counts / problem.n)
        is_better = bound > old.best.bound
        latest = _CertifiedWeights(weights, problem.loss(information), bound)
        best = jax.tree.map(functools.partial(jnp.where, is_better), latest, old.best)

        positions = _next_working_set(weights, old.counts, design.forms.sensitivity, problem.n)
        z = rows.take(positions)
        counts = weights[positions] * (problem.n / weights[positions].sum())
        # Once the bound is within the tolerance, a goal of 0 ends the exchanges after one step.
        goal = jnp.where(1 - bound > tolerance, 1 - (1 - bound) / _SHORTFALL_REDUCTION, 0)
        counts = _exchange_weights(problem, z, counts, goal, max_steps=10 * p + 100)
        counts = counts * (problem.n / counts.sum())
        n_stalled_rounds = jnp.where(is_better, 0, old.n_stalled_rounds + 1)
        return _WorkingSetState(positions, counts, best, n_stalled_rounds, old.n_rounds + 1)

    def goes_on(state: _WorkingSetState) -> Array:
        falls_short = 1 - state.best.bound > tolerance
        return falls_short & (state.n_stalled_rounds < _MAX_STALLED_ROUNDS) & (state.n_rounds < max_rounds)

    if start is None or len(start) > size:
        # Each pick has the greatest leverage given the earlier ones. Equal `preferences` favour no row.
        start = greedy_start(
            problem, rows, preferences=jnp.ones(len(rows), dtype), count=min(2 * p, size), repeats=True
        )
    # The start's runs share the weight equally, and copies of them with no weight fill the working set.
    positions = jnp.resize(start, (size,)).astype(jnp.int32)
    counts = jnp.where(jnp.arange(size) < len(start), problem.n / len(start), 0).astype(dtype)
    uncertified = _CertifiedWeights(jnp.zeros(len(rows), dtype), jnp.array(jnp.inf, dtype), jnp.zeros((), dtype))
    first = _WorkingSetState(positions, counts, uncertified, jnp.int32(0), jnp.int32(0))
    return lax.while_loop(goes_on, one_round, first).best


def _next_working_set(weights: Array, counts: Array, sensitivities: Array, n: int) -> Array:
    """Return as many ascending positions as there are `counts`: the support, filled up with the most sensitive rows.

    `weights` and `sensitivities` have an entry for each candidate, and `counts` for each row of the last working set.
    """
    size = len(counts)
    # The sixteenth of the rows with the least weight must compete on sensitivity, so that new rows can enter even if
    # the support has filled the working set.
    least_count = jnp.sort(counts)[size // 16] if size < len(weights) else 0
    is_kept = weights > least_count / n
    relative_sensitivities = jnp.nan_to_num(jnp.maximum(sensitivities, 0) / sensitivities.max())
    # Relative sensitivities are at most 1, and `shortlist` takes the `size` highest scores, so 2 keeps a row.
    return shortlist(jnp.where(is_kept, 2, relative_sensitivities), size)


class _WeightExchangeState(NamedTuple):
    """The state of `_exchange_weights`: the working set's counts, and the steps so far.

    `design` has the covariance that those counts give, and each row's leverage zᵀH⁻¹z and sensitivity under it.
    """

    counts: Array
    design: ExchangeState
    n_steps: Array
    is_unfinished: Array


def _exchange_weights(problem: Problem, z: Array, counts: Array, goal: Array, max_steps: int) -> Array:
    """Improve the counts of the rows z, until their bound among those rows reaches `goal` or no exchange gains.

    Each step moves weight to the most sensitive row, from the row and by the amount that gain most.
    """
    rows = WhitenedRows(z)
    objective = problem.objective

    def step(old: _WeightExchangeState) -> _WeightExchangeState:
        covariance, forms = old.design
        receiver = forms.sensitivity.argmax()
        cross = old.design.cross_forms(rows, objective, z[receiver])  # zᵀH⁻¹r and zᵀGr, for the receiver's row r
        # For each row as the donor, `exchange.gain(a)` is the objective's relative gain from moving a runs, and
        # `best_weight` is the a at which that gain peaks.
        exchange = objective.exchange(forms.at(receiver), forms, cross, covariance)
        amounts = jnp.clip(jnp.nan_to_num(exchange.best_weight()), 0, old.counts)
        # An amount that would make the design nearly singular has a gain of −inf, and is halved.
        amounts = jnp.where(exchange.gain(amounts) > -jnp.inf, amounts, amounts / 2)
        gains = exchange.gain(amounts)
        donor = gains.argmax()
        amount = jnp.where(gains[donor] > 0, amounts[donor], 0)
        design = old.design.add(rows, objective, z[receiver], amount).add(rows, objective, z[donor], -amount)
        is_unfinished = (amount > 0) & (_equivalence_bound(problem, design) < goal)
        counts = old.counts.at[receiver].add(amount).at[donor].add(-amount)
        return _WeightExchangeState(counts, design, old.n_steps + 1, is_unfinished)

    design = ExchangeState.of(rows, objective, covariance_of(problem.information(z, counts)))
    first = _WeightExchangeState(counts, design, jnp.int32(0), jnp.bool(True))
    return lax.while_loop(lambda state: state.is_unfinished & (state.n_steps < max_steps), step, first).counts
