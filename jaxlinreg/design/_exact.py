"""Exact designs from a list of candidates."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_array, as_count, as_inputs
from .._inference.beliefs import Belief
from .._inference.precision import in_its_precision
from .._linalg.algebra import epsilon
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.status import Status
from .._runtime.types import ArrayLike
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._approximate import efficiency_bound
from ._exchange import DesignState, interchanged, search, uniforms, varied_starts
from ._problem import REMEDY, as_seed, block_numbers, block_sizes, check_arguments, covariance_of, pose

# The search tries about this many exchanges: a second or two on a CPU, and less for a small problem.
_EFFORT = 2e8


@pytree
class ExactDesign:
    """`points` are the candidates at `indices`, sorted within each of the `blocks`. No n candidates beat the bound."""

    points: Array
    indices: Array
    value: Array
    efficiency_bound: Array
    ok: Array
    blocks: Array = None  # type: ignore[assignment]


@in_its_precision
def exact(
    basis: BasisLike | Belief,
    candidates: ArrayLike,
    n: int,
    *,
    criterion: Criterion = DOptimal(),
    existing: ArrayLike | None = None,
    replace: bool = True,
    key: Array | None = None,
    blocks: int | Sequence[int] | None = None,
) -> ExactDesign:
    """Choose n new runs from the candidates, by exchange from many starts.

    Args:
        basis: a basis, for a flat prior, or a belief, for a Bayesian design.
        candidates: inputs, (rows, d) or (rows,).
        n: the number of new runs.
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        existing: inputs already run, (runs, d).
        replace: whether a candidate may be run more than once.
        key: a JAX random key, for the starts. The same key, or none, gives the same design.
        blocks: a number of blocks of about equal size, or their sizes. Each has an unknown shift, and so have the
            existing runs. The bound then compares with designs that need no blocks.

    >>> jlr.design.exact(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0], 4).points.tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    points = as_array(candidates, "candidates")
    n = as_count(n, "n", 1)
    sizes = block_sizes(blocks, n)
    x = as_inputs(points, "candidates")
    shared = check_arguments(basis, criterion, existing, sizes, x)
    if n > len(x) and not replace:
        raise ValueError(f"Asked for {n} distinct runs from {len(x)} candidates. Lower n, or pass replace=True.")
    results, status = run_program(
        _exact, (*shared, points, as_seed(key)), (), sizes=sizes, repeats=bool(replace), work=MODERATE_WORK
    )
    status.report(name="candidates", remedy=REMEDY)
    return ExactDesign(*results, status.ok, jax.device_put(block_numbers(sizes)))


def _exact(*arguments: Any, sizes: tuple[int, ...], repeats: bool) -> tuple[tuple[Array, Array, Array, Array], Status]:
    belief, criterion, existing, points, seed = lax.stop_gradient(arguments)
    x = points.reshape(len(points), -1)
    n = sum(sizes)
    unblocked, status = pose(belief, criterion, existing, x, n, x)
    problem = unblocked.in_blocks(sizes)
    rows = problem.rows(problem.in_every_block(x))
    objective = problem.objective
    dtype = problem.root.dtype
    tolerance = 64 * epsilon(problem.root)
    numbers = jnp.arange(len(rows.x), dtype=jnp.int32)
    offsets = block_numbers(sizes) * np.int32(len(x))  # of each run's own copy of the candidates

    def sweep(luck: Array, indices: Array, kicked: Array) -> Array:
        def exchange_run(
            carry: tuple[DesignState, Array], run: tuple[Array, ...]
        ) -> tuple[tuple[DesignState, Array], Array]:
            (current, taken), (index, row, kick, chance) = carry, run
            both = current.between(rows, objective, row)
            leverage = current.leverage
            gains = objective.exchange(leverage, leverage.at(index), both, current.covariance).gain()
            barred = taken if len(sizes) == 1 else jnp.tile(taken, len(sizes)) | (numbers // len(x) != index // len(x))
            gains = jnp.where(barred, -jnp.inf, gains)
            new = jnp.where(kick, chance, gains.argmax().astype(jnp.int32))
            moves = gains[new] > jnp.where(kick, -jnp.inf, tolerance)
            new = jnp.where(moves, new, index)
            amount = moves.astype(dtype)
            current = current.added(rows, objective, rows.take(new[None])[0], amount).added(
                rows, objective, row, -amount
            )
            return (current, taken if repeats else taken.at[index % len(x)].set(False).at[new % len(x)].set(True)), new

        if len(sizes) > 1:
            indices = indices[interchanged(problem, rows.take(indices))] % len(x) + offsets
        z = rows.take(indices)
        taken = jnp.zeros(len(x), bool)
        start = DesignState.of(rows, objective, covariance_of(problem.information(z)))
        chances = (luck[:, 0] * len(x)).astype(jnp.int32).clip(max=len(x) - 1) + offsets
        return lax.scan(
            exchange_run,
            (start, taken if repeats else taken.at[indices % len(x)].set(True)),
            (indices, z, kicked, chances),
        )[1]

    def loss(indices: Array) -> Array:
        return problem.loss(problem.information(rows.take(indices)))

    affordable = _EFFORT / (n * (len(rows.x) + len(problem.root) ** 2) * (1 + len(problem.root) / 50))
    starts = int(np.clip(affordable / 40, 2, 64))
    designs = varied_starts(uniforms(seed, 0, (starts, len(rows.x)), dtype), problem, rows, repeats)
    designs, losses = search(seed, designs, sweep, loss, int(np.clip(affordable / starts, 2, 80)), tolerance, 1)
    best = jnp.sort(designs[losses.argmin()])
    status = status.then(problem.judge(problem.information(rows.take(best))))
    indices = best % len(x)
    bound = efficiency_bound(unblocked, unblocked.rows(x), indices, losses.min(), 30)
    chosen, value, bound = status.poison((points[indices].astype(dtype), problem.value(losses.min()), bound))
    return (chosen, jnp.where(status.ok, indices, -1), value, bound), status
