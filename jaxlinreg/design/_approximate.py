"""Optimal weights on candidates, and the equivalence theorem's bound on any design's efficiency."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base.devices import Axes, run
from .._base.errors import USE_FLOAT64, ConvergenceWarning, warn
from .._base.inputs import as_array, as_count, as_inputs, as_parameter, is_traced
from .._base.linalg import dot, epsilon
from .._base.pytree import pytree
from .._base.status import Fault, Status
from .._selection.ranking import shortlist
from ..criteria import DOptimal
from ._exchange import Exchange, Leverage, added, greedy_start, trace_of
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


def approximate(
    basis: Any, candidates: Any, *, criterion: Any = DOptimal(), tol: float = 1e-4, n: int = 1
) -> ApproximateDesign:
    """Find the share of runs for each candidate, and go on until its efficiency is certified to be 1 − tol or more.

    `basis` may be a belief. Then `n`, the number of runs to be shared out, sets their weight against the prior's.

    >>> best = jlr.design.approximate(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0])
    >>> [round(float(weight), 2) for weight in best.weights]
    [0.5, 0.0, 0.5]
    """
    points = as_array(candidates, "candidates")
    x, tolerance = as_inputs(points, "candidates"), as_parameter(tol, "tol", ndim=(0,), must_be="positive")
    belief, criterion, _ = check_arguments(basis, criterion, None, None, x)
    (weights, value, bound), status = run(_approximate, (belief, criterion, x, tolerance), (), n=as_count(n, "n", 1))
    status.report(name="candidates", remedy=REMEDY)
    design = ApproximateDesign(points, weights, value, bound, status.ok)
    if not is_traced(short := 1 - design.efficiency_bound > tolerance) and short:
        warn(
            f"The design's efficiency is certified only to 1 − {1 - float(design.efficiency_bound):.1e}, short of "
            f"tol={float(tolerance):g}. Raise tol, or {USE_FLOAT64}.",
            ConvergenceWarning,
        )
    return design


def _approximate(*arguments: Any, axes: Axes, n: int) -> tuple[tuple[Array, Array, Array], Status]:
    belief, criterion, x, tolerance = lax.stop_gradient(arguments)
    problem, status = pose(belief, criterion, None, x, n, x)
    weights, loss, bound = optimal_weights(problem, problem.rows(x), tolerance, _MAX_ROUNDS)
    status = status.flag(~jnp.isfinite(loss), Fault.SINGULAR_DESIGN)
    return status.poison((weights, problem.value(loss), bound)), status


def efficiency_bound(problem: Problem, rows: Rows, loss: Array, rounds: int) -> Array:
    """Bound an exact design's efficiency against every design on `rows`, through weights that are nearly optimal."""
    _, relaxed_loss, bound = optimal_weights(problem, rows, 1e-4, rounds)
    return jnp.minimum(bound * jnp.exp(relaxed_loss - loss), 1)


def _certificate(problem: Problem, covariance: Array, slopes: Array) -> Array:
    """No design has more efficiency than tr(G fixed) + n max zᵀGz over tr(GH) times this one's, for G = S or SBS."""
    if problem.weighting is None:
        return len(covariance) / ((covariance * problem.fixed).sum() + problem.n * slopes.max())
    pulled = dot(problem.weighting, covariance)
    return jnp.trace(pulled) / ((dot(covariance, pulled) * problem.fixed).sum() + problem.n * slopes.max())


def _exchange_weights(problem: Problem, z: Array, counts: Array, covariance: Array, goal: Array, steps: int) -> Array:
    """Move weight to the row that the criterion wants most, from the row and by the amount that gain most."""
    rows, weighting = Rows(z), problem.weighting

    def step(carry: Any) -> Any:
        counts, state, taken, _ = carry
        covariance, leverage = state
        to = leverage.slope.argmax()
        both = Leverage.between(rows, z[to], covariance, weighting)
        exchange = Exchange.of(leverage.at(to), leverage, both, trace_of(problem, covariance))
        amounts = jnp.clip(jnp.nan_to_num(exchange.best_amount()), 0, counts)
        amounts = jnp.where(exchange.gain(amounts) > -jnp.inf, amounts, amounts / 2)
        gains = exchange.gain(amounts)
        source = gains.argmax()
        amount = jnp.where(gains[source] > 0, amounts[source], 0)
        state = added(rows, weighting, added(rows, weighting, state, z[to], amount), z[source], -amount)
        going = (amount > 0) & (_certificate(problem, state[0], state[1].slope) < goal)
        return counts.at[to].add(amount).at[source].add(-amount), state, taken + 1, going

    start = counts, (covariance, Leverage.of(z, covariance, weighting)), jnp.int32(0), jnp.bool(True)
    return lax.while_loop(lambda carry: carry[3] & (carry[2] < steps), step, start)[0]


def optimal_weights(problem: Problem, rows: Rows, tolerance: Any, rounds: int) -> tuple[Array, Array, Array]:
    """Return weights, their loss and their efficiency bound: the best certified in at most this many rounds.

    Each round exchanges weight inside a working set, the support and the most wanted rows, and then scores all rows.
    """
    count, p, dtype = len(rows.x), len(problem.root), problem.root.dtype
    # An optimal design needs at most p(p + 1)/2 points.
    size = min(count, max(4 * p, min(p * (p + 1) // 2 + 4 * p + 128, _MAX_WORKING_ROWS)))
    margin = 4 * epsilon(problem.root)

    def one_round(carry: Any) -> Any:
        kept, counts, best, stalls, done = carry
        z = rows.take(kept)
        information = problem.information(z, counts)
        covariance = covariance_of(information)
        slopes = rows.map(lambda z: Leverage.of(z, covariance, problem.weighting).slope)
        bound = jnp.minimum(_certificate(problem, covariance, slopes), 1) - margin
        weights, better = jnp.zeros(count, dtype).at[kept].add(counts / problem.n), bound > best[2]
        best = lax.cond(better, lambda: (weights, problem.loss(information), bound), lambda: best)
        if size < count:
            # Keep room for newcomers even if the support has spread over the whole working set.
            support = weights > jnp.sort(counts)[size // 16] / problem.n
            kept = shortlist(jnp.where(support, 2, jnp.nan_to_num(jnp.maximum(slopes, 0) / slopes.max())), size)
            z = rows.take(kept)
        counts = weights[kept] * (problem.n / weights[kept].sum())
        goal = jnp.where(1 - bound > tolerance, 1 - (1 - bound) / 8, 0)
        counts = _exchange_weights(
            problem, z, counts, covariance_of(problem.information(z, counts)), goal, 10 * p + 100
        )
        return kept, counts * (problem.n / counts.sum()), best, jnp.where(better, 0, stalls + 1), done + 1

    def unfinished(carry: Any) -> Array:
        return (1 - carry[2][2] > tolerance) & (carry[3] < _STALLED_ROUNDS) & (carry[4] < rounds)

    first = greedy_start(problem, rows, jnp.ones(count, dtype), 2 * p, True)
    counts = jnp.zeros(count, dtype).at[first].add(problem.n / (2 * p))
    kept, nothing = shortlist(counts, size), (counts, jnp.array(jnp.inf, dtype), jnp.zeros((), dtype))
    return lax.while_loop(unfinished, one_round, (kept, counts[kept], nothing, jnp.int32(0), jnp.int32(0)))[2]
