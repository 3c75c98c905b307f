"""A process of more labels than can be factored.

Its mean is the exact one. Some of the rows are factored, and what the others add to those is found by conjugate
gradients that never hold the kernel's matrix. So every step's error is on the scale of what the first rows leave
unknown, however small the noise is. Its variance is that given some of the rows, which is an upper bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import dot
from .._runtime.devices import run
from .._runtime.errors import ConvergenceWarning, warn
from .._runtime.inputs import Data
from .._runtime.progress import stage, tick
from .._runtime.pytree import pytree, replace
from ..kernels._core import Embedded
from .function_space import FunctionSpace
from .model import Model
from .posterior_kernel import PosteriorKernel, resized
from .process import Expansion, Process

_TILE = 512
_FACTORED_ROWS = 4096
_MOST_STEPS = 200
# It stops when this many steps have moved the mean by under about this share of its posterior deviation.
_JUDGED_STEPS = 5
_TOLERANCE = 0.08


@pytree
class _System:
    """I + sKs, where K is the `kernel` given its own rows, and s holds the strengths of the other `rows`.

    Its arrays over rows are cut into tiles. `own` is the variance that each row shares with no other.
    """

    kernel: PosteriorKernel
    rows: Embedded
    strengths: Array
    own: Array

    def _tile(self, number: Array) -> Embedded:
        return jax.tree.map(lambda leaf: leaf[number], self.rows)

    def explained(self, duals: Array) -> Array:
        """Duals at the kernel's own rows, for the part of this expansion that those already know."""

        def add(total: Array, tile: tuple[Embedded, Array]) -> tuple[Array, None]:
            return total + dot(tile[1].T, self.kernel.products(tile[0])), None

        zeros = jnp.zeros((duals.shape[2], len(self.kernel)), duals.dtype)
        return self.kernel.dual(lax.scan(add, zeros, (self.rows, duals))[0].T)

    def times(self, columns: Array) -> Array:
        """Each tile of the kernel serves its mirror image too."""
        scaled = columns * self.strengths[..., None]

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            first, second = pair
            tile = self.kernel.prior.between(self._tile(first), self._tile(second))
            total = total.at[first].add(dot(tile, scaled[second]))
            return total.at[second].add((first != second) * dot(scaled[first].T, tile).T), None

        explained = self.explained(scaled)
        known = lax.map(lambda rows: dot(self.kernel.products(rows), explained), self.rows)
        pairs = jnp.asarray(np.column_stack(np.triu_indices(len(columns))), jnp.int32)
        return columns + self.strengths[..., None] * lax.scan(add, self.own[..., None] * scaled - known, pairs)[0]


def _in_tiles(array: Array, is_zero: bool = True) -> Array:
    return resized(array, len(array) + -len(array) % _TILE, is_zero).reshape(-1, _TILE, *array.shape[1:])


def _system(state: FunctionSpace, data: Data) -> tuple[_System, Array]:
    """Also returns the right-hand side: the labels' errors, over the noise's deviation."""
    (x, residuals, strengths), predictor = state.observations(data)
    kernel, duals = predictor.kernel, predictor.dual.reshape(len(predictor.dual), -1)

    def of_tile(rows: Embedded) -> tuple[Array, Array]:
        own = kernel.prior.variances(rows) - jnp.diagonal(kernel.prior.between(rows, rows))
        return own, dot(kernel.products(rows), duals)

    rows = jax.tree.map(lambda leaf: _in_tiles(leaf, is_zero=False), kernel.prior.embed(x))
    own, means = lax.map(of_tile, rows)
    system = _System(kernel, rows, _in_tiles(strengths), own)
    errors = _in_tiles(residuals.reshape(len(x), -1)) - means
    return system, errors * system.strengths[..., None] * lax.rsqrt(kernel.scale)


class _Iterate(NamedTuple):
    """Of conjugate gradients. `gain` is the squared length of the last step, in the system's own norm.

    Such gains add up to the error's (Hestenes and Stiefel, 1952).
    """

    solution: Array
    residual: Array
    direction: Array
    gain: Array


def _step(system: _System, is_used: Array, old: _Iterate) -> _Iterate:
    product = is_used * system.times(old.direction)
    size, curvature = jnp.square(old.residual).sum((0, 1)), (old.direction * product).sum((0, 1))
    length = jnp.where(curvature > 0, size / curvature, 0)
    residual = old.residual - length * product
    direction = residual + jnp.where(size > 0, jnp.square(residual).sum((0, 1)) / size, 0) * old.direction
    return _Iterate(old.solution + length * old.direction, residual, direction, (length * size).mean())


def _duals(system: _System, solution: Array) -> tuple[Array, Array]:
    """What is taken from those of the factored rows, and those of the others."""
    duals = system.strengths[..., None] * solution * jnp.sqrt(system.kernel.scale)
    return system.explained(duals), duals.reshape(-1, duals.shape[2])


def _solution(system: _System, right: np.ndarray, is_used: np.ndarray, n_labels: int) -> Array:
    residual = right * is_used
    now = _Iterate(*jax.device_put((0 * residual, residual, residual, np.zeros((), residual.dtype))))
    gains = [np.inf]
    with stage("Solving"):
        while (move := (sum(gains[-_JUDGED_STEPS:]) / n_labels) ** 0.5) > _TOLERANCE and len(gains) <= _MOST_STEPS:
            now = run(_step, (system, is_used, now), ())
            gains.append(float(now.gain))
            tick()
    if not move <= _TOLERANCE:
        message = f"After {len(gains) - 1} steps, the mean still moves by about {move:.2g} of its deviation."
        warn(message, ConvergenceWarning)
    return now.solution


def solved_means(model: Model, data: Data, n_held_out: int) -> tuple[Expansion, Expansion]:
    """The mean less the prior's: given all the rows, and given all but the last few. They must be in random order."""
    n, t = len(data.x), data.n_outputs
    m = min(_FACTORED_ROWS, n - n_held_out)
    first, others = (
        jax.device_put(jax.tree.map(lambda rows, part=part: np.asarray(rows)[part], data))
        for part in (slice(m), slice(m, n))
    )
    process, status = FunctionSpace.of(model).conditioned(first)
    status.report(quiet=True)
    system, right = run(_system, (FunctionSpace.of(process), others), ())
    # The second problem costs next to nothing, since the time goes into the kernel.
    counts = np.repeat([n - m, n - m - n_held_out], t)
    is_used = (np.arange(right.shape[0] * _TILE)[:, None] < counts).reshape(*right.shape[:2], -1)
    solution = _solution(system, np.tile(np.asarray(right), 2), is_used, n)
    explained, later = map(np.asarray, run(_duals, (system, solution), ()))
    earlier = np.tile(np.asarray(process._dual).reshape(-1, t), 2) - explained
    duals = np.split(np.concatenate([earlier[:m], later[: n - m]]), 2, axis=1)
    whole, partial = (Expansion(data.x, data.like_y(dual)) for dual in duals)  # type: ignore[arg-type]
    return whole, partial


def with_mean(process: Process, mean: Expansion) -> Process:
    """A process of some of the rows, with the mean that they all give."""
    observed = process._observed
    dtype = process._dual.dtype
    zeros = jax.device_put(np.zeros(observed.residuals.shape, dtype))
    trend = Expansion(*jax.device_put((np.asarray(mean.x, observed.x.dtype), np.asarray(mean.dual, dtype))))
    return replace(process, _observed=observed._replace(residuals=zeros), _dual=zeros, _trend=trend)
