"""A process of more labels than can be factored.

Its mean is the exact one. Some of the rows are factored, and what the others add to those is found by conjugate
gradients that never hold the kernel's matrix. So every step's error is on the scale of what the first rows leave
unknown, however small the noise is. Its variance is that given some of the rows, which is an upper bound.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.inputs import LabelledRows
from ..._linalg.algebra import dot
from ..._runtime.devices import run_program
from ..._runtime.errors import ConvergenceWarning, warn
from ..._runtime.progress import stage, tick
from ..._runtime.pytree import pytree
from ..._runtime.status import Fault
from ..._runtime.types import as_leaf
from ...kernels._core import Embedded
from ..model import Model
from .function_space import FunctionSpace
from .posterior_kernel import PosteriorKernel, resized
from .preconditioner import BLOCK_ROWS, Neighbourhoods
from .process import Expansion

T = TypeVar("T")

_FACTORED_ROWS = 4096
_MOST_STEPS = 200
# It stops when the means at the labelled rows are exact to this share of a held-out label's typical error.
_TOLERANCE = 0.15
# A normal's deviation, over the median of its size.
_MEDIAN_TO_DEVIATION = 1.4826


def _in_tiles(rows: T) -> T:
    return jax.tree.map(lambda array: array.reshape(len(array) // BLOCK_ROWS, BLOCK_ROWS, *array.shape[1:]), rows)


@pytree
class _System:
    """I + sKs, where K is the `kernel` given its own rows, and s holds the strengths of the other `rows`.

    `own` is the variance that each row shares with no other.
    """

    kernel: PosteriorKernel
    rows: Embedded
    sqrt_precision: Array
    own: Array

    def explained(self, duals: Array) -> Array:
        """Duals at the kernel's own rows, for the part of this expansion that those already know."""

        def add(total: Array, tile: tuple[Embedded, Array]) -> tuple[Array, None]:
            return total + dot(tile[1].T, self.kernel.products(tile[0])), None

        zeros = jnp.zeros((duals.shape[1], len(self.kernel)), duals.dtype)
        return self.kernel.dual(lax.scan(add, zeros, _in_tiles((self.rows, duals)))[0].T)

    def times(self, columns: Array) -> Array:
        """Each tile of the kernel serves its mirror image too."""
        scaled = columns * self.sqrt_precision[:, None]
        tiles = _in_tiles((self.rows, scaled))

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            first, second = pair
            rows, values = jax.tree.map(lambda array: array[first], tiles)
            others, their_values = jax.tree.map(lambda array: array[second], tiles)
            tile = self.kernel.prior.between(rows, others)
            total = total.at[first].add(dot(tile, their_values))
            return total.at[second].add((first != second) * dot(values.T, tile).T), None

        explained = self.explained(scaled)
        known = lax.map(lambda rows: dot(self.kernel.products(rows), explained), tiles[0])
        pairs = jnp.asarray(np.column_stack(np.triu_indices(len(known))), jnp.int32)
        total = lax.scan(add, _in_tiles(self.own[:, None] * scaled) - known, pairs)[0]
        return columns + self.sqrt_precision[:, None] * total.reshape(columns.shape)


def _system(state: FunctionSpace, data: LabelledRows) -> tuple[_System, Array]:
    """Also returns the right-hand side: the labels' errors, over the noise's deviation."""
    (x, residuals, sqrt_precision), predictor = state.observations(data)
    kernel = predictor.kernel
    duals = predictor.dual.reshape(len(predictor.dual), -1)

    def of_tile(rows: Embedded) -> tuple[Array, Array]:
        own = kernel.prior.variances(rows) - jnp.diagonal(kernel.prior.between(rows, rows))
        return own, dot(kernel.products(rows), duals)

    size = len(x) + -len(x) % BLOCK_ROWS
    rows = resized(kernel.prior.embed(x), size)
    residuals, sqrt_precision = resized((residuals.reshape(len(x), -1), sqrt_precision), size, is_zero=True)
    own, means = lax.map(of_tile, _in_tiles(rows))
    errors = residuals - means.reshape(residuals.shape)
    return _System(kernel, rows, sqrt_precision, own.ravel()), errors * sqrt_precision[:, None] * lax.rsqrt(
        kernel.scale
    )


class _Guess(NamedTuple):
    """At a row that is used, the residual bounds the mean's error. At any other it is the label's own error."""

    solution: Array
    residual: Array


class _Iterate(NamedTuple):
    """Of conjugate gradients, whose residuals jump about. `best` is the blend of them so far that has the least.

    That is minimal residual smoothing (Zhou and Walker, 1994).
    """

    last: _Guess
    best: _Guess
    direction: Array
    size: Array


def _ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / denominator)


def _step(system: _System, blocks: Neighbourhoods, is_used: Array, old: _Iterate) -> _Iterate:
    def inner(first: Array, second: Array) -> Array:
        return (is_used * first * second).sum(0)

    pull = blocks.solve(old.last.residual, is_used)
    size = inner(old.last.residual, pull)
    direction = pull + _ratio(size, old.size) * old.direction
    product = system.times(direction)
    length = _ratio(size, inner(direction, product))
    last = _Guess(old.last.solution + length * direction, old.last.residual - length * product)
    change = last.residual - old.best.residual
    share = -_ratio(inner(old.best.residual, change), inner(change, change))
    best = jax.tree.map(lambda before, after: before + share * (after - before), old.best, last)
    return _Iterate(last, best, direction, size)


def _duals(system: _System, solution: Array) -> tuple[Array, Array]:
    """What is taken from those of the factored rows, and those of the others."""
    duals = system.sqrt_precision[:, None] * solution * jnp.sqrt(system.kernel.scale)
    return system.explained(duals), duals


def _shortfall(residual: np.ndarray, is_used: np.ndarray) -> float:
    """The residuals' size, over that of the errors at the rows that the last columns hold out."""
    is_held_out = is_used[:, 0] & ~is_used[:, -1]
    errors = np.sqrt(np.square(residual[is_held_out][:, ~is_used[is_held_out.argmax()]]).mean(1))
    # The unit is the noise's deviation, and no label is expected nearer than that.
    return float(np.sqrt(np.square(residual[is_used]).mean()) / max(_MEDIAN_TO_DEVIATION * np.median(errors), 1))


def _solution(system: _System, right: np.ndarray, is_used: np.ndarray) -> tuple[Array, float]:
    """Also returns its `_shortfall`."""
    zeros = as_leaf(np.zeros_like(right))
    start = _Guess(zeros, as_leaf(right))
    now = jax.device_put(_Iterate(start, start, zeros, zeros[0]))
    with stage("Solving"):
        blocks = Neighbourhoods.of(system.kernel, system.rows, system.sqrt_precision)
        for _ in range(_MOST_STEPS):
            now = run_program(_step, (system, blocks, is_used, now), ())
            tick()
            if not (shortfall := _shortfall(np.asarray(now.best.residual), is_used)) > _TOLERANCE:
                break
    return now.best.solution, shortfall


def solved_means(model: Model, data: LabelledRows, n_held_out: int) -> tuple[Expansion, Expansion]:
    """The mean less the prior's: given all the rows, and given all but the last few. They must be in random order."""
    n = len(data.x)
    t = data.n_outputs
    m = min(_FACTORED_ROWS, n - n_held_out)
    first, others = (
        jax.device_put(jax.tree.map(lambda rows, part=part: np.asarray(rows)[part], data))
        for part in (slice(m), slice(m, n))
    )
    process, status = FunctionSpace.of(model).conditioned(first)
    status.report(quiet=True)
    system, right = run_program(_system, (FunctionSpace.of(process), others), ())
    # The second problem costs next to nothing, since the time goes into the kernel.
    is_used = np.arange(len(right))[:, None] < np.repeat([n - m, n - m - n_held_out], t)
    solution, shortfall = _solution(system, np.tile(np.asarray(right), 2), is_used)
    status.flag(np.isnan(shortfall), Fault.INDEFINITE).report(quiet=True)
    if shortfall > _TOLERANCE:
        message = f"After {_MOST_STEPS} steps, the mean may still be off by {shortfall:.2g} of a label's error."
        warn(message, ConvergenceWarning)
    explained, later = map(np.asarray, run_program(_duals, (system, solution), ()))
    earlier = np.tile(np.asarray(process._dual).reshape(-1, t), 2) - explained
    duals = np.split(np.concatenate([earlier[:m], later[: n - m]]), 2, axis=1)
    whole, partial = (Expansion(data.x, data.like_y(dual)) for dual in duals)  # type: ignore[arg-type]
    return whole, partial
