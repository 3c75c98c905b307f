"""The posterior mean of a Gaussian process with more labels than can be factored.

The first rows are *factored* as usual. What the *remaining* rows add to that mean is found by preconditioned conjugate
gradients, which never hold the kernel's matrix. They solve

    (I + W½KW½) · solution = (remaining labels − mean given the factored rows) / noise standard deviation,

where K is the kernel's matrix, not divided by α, at the remaining rows given the factored ones, and W½ holds their
`sqrt_precision`, √(β/α) for a row of the usual noise. So every step's error is on the scale of what the factored rows
leave unknown, however small the noise is.

Two such problems are solved side by side, as columns: one with all the remaining rows, and one that holds out the last
few. The errors at the held-out rows say how accurate the mean needs to be.

A *tile* is `BLOCK_ROWS` consecutive rows, unlike the preconditioner's *blocks*, which are of nearby rows. A *residual*
is the right-hand side less the matrix times a guess, except in `_build_system`, which has labels less the prior's mean.
"""

from typing import NamedTuple, TypeVar, cast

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
from .parts import Expansion
from .posterior_kernel import PosteriorKernel, resized
from .preconditioner import BLOCK_ROWS, BlockPreconditioner

T = TypeVar("T")

# These are the most rows that are factored, and the most steps of conjugate gradients. Both are empirical.
_FACTORED_ROWS = 4096
_MOST_STEPS = 200
# The steps stop when the root-mean-square residual is at most this share of a held-out label's typical error.
_TOLERANCE = 0.15
# This is a centred normal variable's standard deviation divided by the median of its absolute value.
_MEDIAN_TO_DEVIATION = 1.4826


def solve_posterior_means(model: Model, data: LabelledRows, n_held_out: int) -> tuple[Expansion, Expansion]:
    """Return the posterior mean less the prior's: given all the rows, and given all but the last `n_held_out`.

    The rows must be in random order, since the first are factored and the last are held out. `n_held_out` must be
    positive. This warns if the steps do not converge, and raises if the kernel proves indefinite.
    """
    n_rows, n_outputs = len(data.x), data.n_outputs
    n_factored = min(_FACTORED_ROWS, n_rows - n_held_out)
    n_remaining = n_rows - n_factored
    factored, remaining = _slice_rows(data, 0, n_factored), _slice_rows(data, n_factored, n_rows)
    process, status = FunctionSpace.of(model).conditioned(factored)
    status.report(warn_of_rounding=False)
    system, right_side = run_program(_build_system, (FunctionSpace.of(process), remaining), ())

    # The second problem costs next to nothing, since the time goes into the kernel.
    is_used = np.arange(len(right_side))[:, None] < np.repeat([n_remaining, n_remaining - n_held_out], n_outputs)
    solution, relative_error = _solve(system, np.tile(np.asarray(right_side), 2), is_used)
    status.flag(np.isnan(relative_error), Fault.INDEFINITE).report(warn_of_rounding=False)
    if relative_error > _TOLERANCE:
        message = f"After {_MOST_STEPS} steps, the mean may still be off by {relative_error:.2g} of a label's error."
        warn(message, ConvergenceWarning)

    correction, remaining_dual = map(np.asarray, run_program(_dual_weights, (system, solution), ()))
    factored_dual = np.tile(np.asarray(process._dual).reshape(-1, n_outputs), 2) - correction
    duals = np.concatenate([factored_dual[:n_factored], remaining_dual[:n_remaining]])
    given_all, given_most = (Expansion(data.x, data.like_y(cast(Array, dual))) for dual in np.split(duals, 2, axis=1))
    return given_all, given_most


def _slice_rows(data: LabelledRows, start: int, stop: int) -> LabelledRows:
    """Return some of the rows. They are sliced in NumPy, so nothing is compiled."""
    return jax.device_put(jax.tree.map(lambda rows: np.asarray(rows)[start:stop], data))


def _in_tiles(rows: T) -> T:
    """Reshape each array over rows to (tiles, BLOCK_ROWS, ...)."""
    return jax.tree.map(lambda array: array.reshape(len(array) // BLOCK_ROWS, BLOCK_ROWS, *array.shape[1:]), rows)


@pytree
class _RemainingSystem:
    """The matrix I + W½KW½ of the remaining rows, which are padded to whole tiles.

    Attributes:
        kernel: the covariance given the factored rows.
        rows: the remaining rows, embedded: preprocessed one by one, ready for the kernel to compare them.
        sqrt_precision: the diagonal of W½.
        unshared_variance: the part of each row's prior variance that is independent between rows (a nugget).
    """

    kernel: PosteriorKernel
    rows: Embedded
    sqrt_precision: Array
    unshared_variance: Array

    def explained_dual(self, dual: Array) -> Array:
        """Return the dual weights that the factored rows would get if their labels were g(factored rows).

        Here g = prior kernel(·, remaining rows) · dual. So the result gives the part of g that the factored rows
        explain. *Dual weights* are the coefficients of the kernel's values in a mean.
        """

        def add_tile(total: Array, tile: tuple[Embedded, Array]) -> tuple[Array, None]:
            tile_rows, tile_dual = tile
            return total + dot(tile_dual.T, self.kernel.prior_with_slots(tile_rows)), None

        n_factored_slots = len(self.kernel)
        zeros = jnp.zeros((dual.shape[1], n_factored_slots), dual.dtype)
        values, _ = lax.scan(add_tile, zeros, _in_tiles((self.rows, dual)))
        return self.kernel.dual_weights(values.T)

    def times(self, columns: Array) -> Array:
        """Return the matrix times these columns. K is the prior's matrix less what the factored rows explain."""
        scaled = columns * self.sqrt_precision[:, None]
        row_tiles, scaled_tiles = _in_tiles((self.rows, scaled))

        def add_prior_tile(total: Array, pair: Array) -> tuple[Array, None]:
            """Add the product with one tile of the prior's upper triangle, and with its mirror image."""
            i, j = pair
            rows_i, scaled_i = jax.tree.map(lambda tiles: tiles[i], (row_tiles, scaled_tiles))
            rows_j, scaled_j = jax.tree.map(lambda tiles: tiles[j], (row_tiles, scaled_tiles))
            tile = self.kernel.prior.between(rows_i, rows_j)
            total = total.at[i].add(dot(tile, scaled_j))
            is_off_diagonal = i != j
            return total.at[j].add(is_off_diagonal * dot(scaled_i.T, tile).T), None

        explained_dual = self.explained_dual(scaled)
        explained = lax.map(lambda rows: dot(self.kernel.prior_with_slots(rows), explained_dual), row_tiles)
        pairs = jnp.asarray(np.column_stack(np.triu_indices(len(explained))), jnp.int32)
        total, _ = lax.scan(add_prior_tile, _in_tiles(self.unshared_variance[:, None] * scaled) - explained, pairs)
        return columns + self.sqrt_precision[:, None] * total.reshape(columns.shape)


def _build_system(view: FunctionSpace, data: LabelledRows) -> tuple[_RemainingSystem, Array]:
    """Return the system for the remaining rows, given the view of the factored ones, and its right-hand side."""
    (x, residuals, sqrt_precision), predictor = view.observations(data)
    kernel = predictor.kernel
    dual = predictor.dual.reshape(len(predictor.dual), -1)

    def unshared_variance_and_mean(rows: Embedded) -> tuple[Array, Array]:
        unshared = kernel.prior.variances(rows) - jnp.diagonal(kernel.prior.between(rows, rows))
        return unshared, dot(kernel.prior_with_slots(rows), dual)

    size = len(x) + -len(x) % BLOCK_ROWS  # This rounds up to whole tiles.
    rows = resized(kernel.prior.embed(x), size)
    residuals, sqrt_precision = resized((residuals.reshape(len(x), -1), sqrt_precision), size, pad_with_zeros=True)
    unshared_variance, means = lax.map(unshared_variance_and_mean, _in_tiles(rows))
    errors = residuals - means.reshape(residuals.shape)
    right_side = errors * sqrt_precision[:, None] * lax.rsqrt(kernel.inverse_alpha)
    return _RemainingSystem(kernel, rows, sqrt_precision, unshared_variance.ravel()), right_side


class _SolutionGuess(NamedTuple):
    """A guess at the solution, and its residual, which is in units of the noise's standard deviation.

    At a row that is used, the residual bounds the mean's error. At a held-out row it is the label's error.
    """

    solution: Array
    residual: Array


class _ConjugateGradientState(NamedTuple):
    """The state of conjugate gradients with minimal residual smoothing (Zhou and Walker, 1994).

    Attributes:
        latest: the iterate of conjugate gradients, whose residual's norm need not fall at each step.
        smoothed: the blend of the iterates so far that has the least residual.
        direction: the last search direction.
        residual_product: the inner product of the residual before that step with its preconditioned self.
    """

    latest: _SolutionGuess
    smoothed: _SolutionGuess
    direction: Array
    residual_product: Array


def _ratio_or_zero(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / denominator)


def _conjugate_gradient_step(
    system: _RemainingSystem, preconditioner: BlockPreconditioner, is_used: Array, state: _ConjugateGradientState
) -> _ConjugateGradientState:
    """Take one step in every column. `is_used` marks the rows of each column's problem."""

    def inner(first: Array, second: Array) -> Array:
        return (is_used * first * second).sum(0)

    solution, residual = state.latest
    preconditioned = preconditioner.solve(residual, is_used)
    residual_product = inner(residual, preconditioned)
    direction = preconditioned + _ratio_or_zero(residual_product, state.residual_product) * state.direction
    matrix_times_direction = system.times(direction)
    step_length = _ratio_or_zero(residual_product, inner(direction, matrix_times_direction))
    latest = _SolutionGuess(solution + step_length * direction, residual - step_length * matrix_times_direction)

    change = latest.residual - state.smoothed.residual
    share = -_ratio_or_zero(inner(state.smoothed.residual, change), inner(change, change))
    smoothed = jax.tree.map(lambda before, after: before + share * (after - before), state.smoothed, latest)
    return _ConjugateGradientState(latest, smoothed, direction, residual_product)


def _relative_error(residual: np.ndarray, is_used: np.ndarray) -> float:
    """Return the root-mean-square residual at the used rows, divided by a typical held-out error.

    Both arrays are (rows, columns). `is_used` marks the rows of each column's problem.
    """
    # The first half of the columns belong to the problem with all the rows, and the second half hold some rows out.
    is_held_out_row = is_used[:, 0] & ~is_used[:, -1]
    is_holding_out = ~is_used[is_held_out_row.argmax()]
    held_out_errors = np.sqrt(np.square(residual[is_held_out_row][:, is_holding_out]).mean(1))
    # Errors are in units of the noise's standard deviation, so a typical one cannot truly be below 1.
    typical_error = max(_MEDIAN_TO_DEVIATION * np.median(held_out_errors), 1)
    return float(np.sqrt(np.square(residual[is_used]).mean()) / typical_error)


def _solve(system: _RemainingSystem, right_side: np.ndarray, is_used: np.ndarray) -> tuple[Array, float]:
    """Run the steps in a Python loop. Return the solution and its `_relative_error`, which is NaN after a breakdown."""
    zeros = as_leaf(np.zeros_like(right_side))
    start = _SolutionGuess(zeros, as_leaf(right_side))
    state = jax.device_put(
        _ConjugateGradientState(latest=start, smoothed=start, direction=zeros, residual_product=zeros[0])
    )
    with stage("Solving"):
        preconditioner = BlockPreconditioner.of(system.kernel, system.rows, system.sqrt_precision)
        for _ in range(_MOST_STEPS):
            state = run_program(_conjugate_gradient_step, (system, preconditioner, is_used, state), ())
            tick()  # This counts a step on the progress line.
            relative_error = _relative_error(np.asarray(state.smoothed.residual), is_used)
            if relative_error <= _TOLERANCE or np.isnan(relative_error):
                break
    return state.smoothed.solution, relative_error


def _dual_weights(system: _RemainingSystem, solution: Array) -> tuple[Array, Array]:
    """Return what to subtract from the factored rows' dual weights, and the dual weights of the remaining rows."""
    dual = system.sqrt_precision[:, None] * solution * jnp.sqrt(system.kernel.inverse_alpha)
    return system.explained_dual(dual), dual
