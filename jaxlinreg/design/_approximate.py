"""Optimal weights on candidates, and the equivalence theorem's bound on any design's efficiency."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.inputs import as_array, as_count, as_inputs, as_parameter, is_traced
from .._inference.beliefs import Belief
from .._inference.precision import in_its_precision
from .._linalg.algebra import epsilon
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.errors import USE_FLOAT64, ConvergenceWarning, warn
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .._runtime.types import ArrayLike
from .._selection.ranking import shortlist
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._exchange import DesignState, greedy_start
from ._problem import REMEDY, Problem, Rows, check_arguments, covariance_of, pose

_MAX_ROUNDS = 2000
_STALLED_ROUNDS = 40
_MAX_WORKING_ROWS = 8192


@pytree
class ApproximateDesign:
    """`weights` sum to 1, one for each of `points`, the candidates. No other weights beat `efficiency_bound`."""

    points: Array
    weights: Array
    value: Array
    efficiency_bound: Array
    ok: Array


@in_its_precision
def approximate(
    basis: BasisLike | Belief,
    candidates: ArrayLike,
    *,
    criterion: Criterion = DOptimal(),
    tol: float = 1e-4,
    n: int = 1,
) -> ApproximateDesign:
    """Find the share of runs for each candidate, and go on until its efficiency is certified to be 1 − tol or more.

    Args:
        basis: a basis, for a flat prior, or a belief, for a Bayesian design.
        candidates: inputs, (rows, d) or (rows,).
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        tol: the shortfall in efficiency that is accepted.
        n: the number of runs to be shared out, which sets their weight against a prior's.

    >>> best = jlr.design.approximate(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0])
    >>> [round(float(weight), 2) for weight in best.weights]
    [0.5, 0.0, 0.5]
    """
    points = as_array(candidates, "candidates")
    x = as_inputs(points, "candidates")
    tolerance = as_parameter(tol, "tol", ndim=(0,), must_be="positive")
    belief, criterion, _ = check_arguments(basis, criterion, None, (), x)
    (weights, value, bound), status = run_program(
        _approximate,
        (belief, criterion, x, tolerance),
        (),
        n=as_count(n, "n", 1),
        work=max(MODERATE_WORK, belief.work(x, 100)),
    )
    status.report(name="candidates", remedy=REMEDY)
    design = ApproximateDesign(points, weights, value, bound, status.ok)
    if not is_traced(short := 1 - design.efficiency_bound > tolerance) and short:
        warn(
            f"The design's efficiency is certified only to 1 − {1 - float(design.efficiency_bound):.1e}, short of "
            f"tol={float(tolerance):g}. Raise tol, or {USE_FLOAT64}.",
            ConvergenceWarning,
        )
    return design


def _approximate(*arguments: Any, n: int) -> tuple[tuple[Array, Array, Array], Status]:
    belief, criterion, x, tolerance = lax.stop_gradient(arguments)
    problem, status = pose(belief, criterion, None, x, n, x)
    weights, loss, bound = optimal_weights(problem, problem.rows(x), tolerance, _MAX_ROUNDS)
    status = status.flag(~jnp.isfinite(loss), Fault.SINGULAR_DESIGN)
    return status.poison((weights, problem.value(loss), bound)), status


def efficiency_bound(problem: Problem, rows: Rows, first: Array, loss: Array, rounds: int) -> Array:
    """Bound an exact design's efficiency against every design on `rows`, through weights that are nearly optimal."""
    _, relaxed_loss, bound = optimal_weights(problem, rows, 1e-4, rounds, first)
    return jnp.minimum(bound * jnp.exp(relaxed_loss - loss), 1)


def _certificate(problem: Problem, covariance: Array, slopes: Array) -> Array:
    """No design has more efficiency than tr(G fixed) + n max zᵀGz over tr(GH) times this one's."""
    objective = problem.objective
    return objective.level(covariance) / (
        (objective.gradient(covariance) * problem.fixed).sum() + problem.n * slopes.max()
    )


class _Shifting(NamedTuple):
    counts: Array
    current: DesignState
    steps: Array
    going: Array


def _exchange_weights(problem: Problem, z: Array, counts: Array, covariance: Array, goal: Array, steps: int) -> Array:
    """Move weight to the row that the criterion wants most, from the row and by the amount that gain most."""
    rows = Rows(z)
    objective = problem.objective

    def step(state: _Shifting) -> _Shifting:
        covariance, leverage = state.current
        to = leverage.slope.argmax()
        exchange = objective.exchange(
            leverage.at(to), leverage, state.current.between(rows, objective, z[to]), covariance
        )
        amounts = jnp.clip(jnp.nan_to_num(exchange.best_amount()), 0, state.counts)
        amounts = jnp.where(exchange.gain(amounts) > -jnp.inf, amounts, amounts / 2)
        gains = exchange.gain(amounts)
        source = gains.argmax()
        amount = jnp.where(gains[source] > 0, amounts[source], 0)
        current = state.current.added(rows, objective, z[to], amount).added(rows, objective, z[source], -amount)
        going = (amount > 0) & (_certificate(problem, current.covariance, current.leverage.slope) < goal)
        return _Shifting(state.counts.at[to].add(amount).at[source].add(-amount), current, state.steps + 1, going)

    start = _Shifting(counts, DesignState.of(rows, objective, covariance), jnp.int32(0), jnp.bool(True))
    return lax.while_loop(lambda state: state.going & (state.steps < steps), step, start).counts


class Certified(NamedTuple):
    weights: Array
    loss: Array
    bound: Array


class _Round(NamedTuple):
    """The working set's positions and counts, the best weights so far, and the rounds since them and in all."""

    kept: Array
    counts: Array
    best: Certified
    stalls: Array
    done: Array


def optimal_weights(
    problem: Problem, rows: Rows, tolerance: Array | float, rounds: int, first: Array | None = None
) -> Certified:
    """The best weights certified in at most this many rounds, from a design at the positions `first`, if there is one.

    Each round exchanges weight inside a working set, the support and the most wanted rows, and then scores all rows.
    """
    count = len(rows.x)
    p = len(problem.root)
    dtype = problem.root.dtype
    # An optimal design needs at most p(p + 1)/2 points.
    size = min(count, max(4 * p, min(p * (p + 1) // 2 + 4 * p + 128, _MAX_WORKING_ROWS)))
    margin = 4 * epsilon(problem.root)

    def one_round(state: _Round) -> _Round:
        kept, counts = state.kept, state.counts
        information = problem.information(rows.take(kept), counts)
        current = DesignState.of(rows, problem.objective, covariance_of(information))
        covariance = current.covariance
        slopes = current.leverage.slope
        bound = jnp.minimum(_certificate(problem, covariance, slopes), 1) - margin
        weights = jnp.zeros(count, dtype).at[kept].add(counts / problem.n)
        better = bound > state.best.bound
        best = jax.tree.map(
            functools.partial(jnp.where, better), Certified(weights, problem.loss(information), bound), state.best
        )
        # Keep room for newcomers even if the support has spread over the whole working set.
        support = weights > (jnp.sort(counts)[size // 16] if size < count else 0) / problem.n
        kept = shortlist(jnp.where(support, 2, jnp.nan_to_num(jnp.maximum(slopes, 0) / slopes.max())), size)
        z = rows.take(kept)
        counts = weights[kept] * (problem.n / weights[kept].sum())
        goal = jnp.where(1 - bound > tolerance, 1 - (1 - bound) / 8, 0)
        counts = _exchange_weights(
            problem, z, counts, covariance_of(problem.information(z, counts)), goal, 10 * p + 100
        )
        return _Round(
            kept, counts * (problem.n / counts.sum()), best, jnp.where(better, 0, state.stalls + 1), state.done + 1
        )

    def unfinished(state: _Round) -> Array:
        return (1 - state.best.bound > tolerance) & (state.stalls < _STALLED_ROUNDS) & (state.done < rounds)

    if first is None or len(first) > size:
        first = greedy_start(problem, rows, jnp.ones(count, dtype), min(2 * p, size), True)
    counts = jnp.where(jnp.arange(size) < len(first), problem.n / len(first), 0).astype(dtype)
    nothing = Certified(jnp.zeros(count, dtype), jnp.array(jnp.inf, dtype), jnp.zeros((), dtype))
    start = _Round(jnp.resize(first, (size,)).astype(jnp.int32), counts, nothing, jnp.int32(0), jnp.int32(0))
    return lax.while_loop(unfinished, one_round, start).best
