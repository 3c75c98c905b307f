"""Exact designs from a list of candidates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base.devices import Axes, run
from .._base.inputs import as_array, as_count, as_inputs
from .._base.linalg import epsilon
from .._base.pytree import pytree
from .._base.status import Status
from ..criteria import DOptimal
from ._approximate import efficiency_bound
from ._exchange import Exchange, Leverage, added, search, trace_of, varied_starts
from ._problem import REMEDY, as_key, check_arguments, covariance_of, pose

# The search tries about this many exchanges: a second or two on a CPU, and less for a small problem.
_EFFORT = 2e8


@pytree
class ExactDesign:
    """`points` are the candidates at `indices`, which are sorted. No n candidates beat `efficiency_bound`."""

    points: Array
    indices: Array
    value: Array
    efficiency_bound: Array
    ok: Array


def exact(
    basis: Any,
    candidates: Any,
    n: int,
    *,
    criterion: Any = DOptimal(),
    existing: Any = None,
    replace: bool = True,
    key: Array | None = None,
) -> ExactDesign:
    """Choose n new runs from the candidates, by exchange from many starts.

    `basis` may be a belief, for a Bayesian design. `existing` are inputs already run. With `replace` a candidate may
    be run more than once. The same `key`, or none, gives the same design.

    >>> jlr.design.exact(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0], 4).points.tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    points, n = as_array(candidates, "candidates"), as_count(n, "n", 1)
    x = as_inputs(points, "candidates")
    shared = check_arguments(basis, criterion, existing, n, x)
    if n > len(x) and not replace:
        raise ValueError(f"Asked for {n} distinct runs from {len(x)} candidates. Lower n, or pass replace=True.")
    (chosen, indices, value, bound), status = run(
        _exact, (*shared, points, as_key(key)), (), n=n, repeats=bool(replace)
    )
    status.report(name="candidates", remedy=REMEDY)
    return ExactDesign(chosen, indices, value, bound, status.ok)


def _exact(*arguments: Any, axes: Axes, n: int, repeats: bool) -> tuple[tuple[Array, ...], Status]:
    belief, criterion, existing, points, key = lax.stop_gradient(arguments)
    x = points.reshape(len(points), -1)
    problem, status = pose(belief, criterion, existing, x, n, x)
    rows, weighting, (start_key, search_key) = problem.rows(x), problem.weighting, jax.random.split(key)
    tolerance, numbers = 64 * epsilon(problem.root), jnp.arange(len(x), dtype=jnp.int32)

    def sweep(key: Array, indices: Array, kicked: Array) -> Array:
        def exchange_run(carry: Any, run: tuple[Array, ...]) -> Any:
            (state, taken), (index, row, kick, chance) = carry, run
            covariance, leverage = state
            both = Leverage.between(rows, row, covariance, weighting)
            gains = Exchange.of(leverage, leverage.at(index), both, trace_of(problem, covariance)).gain()
            gains = gains if repeats else jnp.where(taken, -jnp.inf, gains)
            new = jnp.where(kick, chance, gains.argmax().astype(jnp.int32))
            moves = gains[new] > jnp.where(kick, -jnp.inf, tolerance)
            new, amount = jnp.where(moves, new, index), moves.astype(gains.dtype)
            state = added(rows, weighting, state, rows.take(new[None])[0], amount)
            state = added(rows, weighting, state, row, -amount)
            return (state, taken if repeats else (taken & (numbers != index)) | (numbers == new)), new

        z = rows.take(indices)
        covariance = covariance_of(problem.information(z))
        state = covariance, rows.map(lambda z: Leverage.of(z, covariance, weighting))
        taken = None if repeats else jnp.zeros(len(x), bool).at[indices].set(True)
        chances = jax.random.randint(key, (n,), 0, len(x), jnp.int32)
        return lax.scan(exchange_run, (state, taken), (indices, z, kicked, chances))[1]

    def loss(indices: Array) -> Array:
        return problem.loss(problem.information(rows.take(indices)))

    affordable = _EFFORT / (n * (len(x) + len(problem.root) ** 2) * (1 + len(problem.root) / 50))
    starts = int(np.clip(affordable / 40, 2, 64))
    designs = varied_starts(start_key, problem, rows, starts, repeats)
    designs, losses = search(search_key, designs, sweep, loss, int(np.clip(affordable / starts, 2, 80)), tolerance)
    indices = jnp.sort(designs[losses.argmin()])
    status = status.then(problem.judge(problem.information(rows.take(indices))))
    results = points[indices].astype(losses.dtype), problem.value(losses.min())
    chosen, value, bound = status.poison((*results, efficiency_bound(problem, rows, losses.min(), 30)))
    return (chosen, jnp.where(status.ok, indices, -1), value, bound), status
