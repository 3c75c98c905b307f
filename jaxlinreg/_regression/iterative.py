"""A process of more labels than can be factored.

Its mean is the exact one, found by conjugate gradients that never hold the kernel's matrix. They are preconditioned
by Nyström's approximation at some of the rows. Its variance is that given some of the rows, which is an upper bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._linalg.algebra import back_substitute, cholesky, dot, solve_precision, squared_norms, whiten
from .._linalg.factor import gram
from .._runtime.devices import run
from .._runtime.errors import ConvergenceWarning, warn
from .._runtime.inputs import Data
from .._runtime.progress import stage, tick
from .._runtime.pytree import pytree, replace
from ..basis._nystrom import rounding_of
from ..kernels._core import Embedded, Prepared
from .function_space import FunctionSpace
from .model import Model
from .posterior_kernel import resized
from .process import Expansion, Process

_TILE = 512
_CENTERS = 2048
_MOST_STEPS = 200
# It stops when this many steps have moved the mean by under about this share of its posterior deviation.
_JUDGED_STEPS = 5
_TOLERANCE = 0.08


@pytree
class _System:
    """I + sKs, where s holds the rows' strengths. Its arrays over rows are cut into tiles.

    Nyström's approximation of it is diag(`diagonal`) + s V Vᵀ s, where V is the kernel at the `centers` times `root`⁻¹.
    `inner` holds the factor of I + Vᵀ s diag⁻¹ s V for each of two problems: with all the rows, and without a few.
    """

    kernel: Prepared
    rows: Embedded
    strengths: Array
    own: Array
    centers: Embedded
    root: Array
    diagonal: Array
    inner: tuple[Array, Array]

    def _tile(self, number: Array) -> Embedded:
        return jax.tree.map(lambda leaf: leaf[number], self.rows)

    def times(self, columns: Array) -> Array:
        """Each tile of the kernel serves its mirror image too."""
        scaled = columns * self.strengths[..., None]

        def add(total: Array, pair: Array) -> tuple[Array, None]:
            first, second = pair
            tile = self.kernel.between(self._tile(first), self._tile(second))
            total = total.at[first].add(dot(tile, scaled[second]))
            return total.at[second].add((first != second) * dot(scaled[first].T, tile).T), None

        pairs = jnp.asarray(np.column_stack(np.triu_indices(len(columns))), jnp.int32)
        return columns + self.strengths[..., None] * lax.scan(add, self.own[..., None] * scaled, pairs)[0]

    def preconditioned(self, columns: Array) -> Array:
        """By Woodbury's identity."""
        scale = (self.strengths / self.diagonal)[..., None]

        def add(total: Array, tile: tuple[Embedded, Array]) -> tuple[Array, None]:
            return total + dot(tile[1].T, self.kernel.between(tile[0], self.centers)), None

        sums = lax.scan(
            add, jnp.zeros((columns.shape[2], len(self.root)), columns.dtype), (self.rows, scale * columns)
        )[0]
        halves = jnp.split(whiten(self.root, sums).T, 2, axis=1)
        weights = back_substitute(self.root, jnp.concatenate(list(map(solve_precision, self.inner, halves)), axis=1))
        explained = lax.map(lambda rows: dot(self.kernel.between(rows, self.centers), weights), self.rows)
        return columns / self.diagonal[..., None] - scale * explained


def _in_tiles(array: Array, is_zero: bool = True) -> Array:
    return resized(array, len(array) + -len(array) % _TILE, is_zero).reshape(-1, _TILE, *array.shape[1:])


def _system(model: Model, data: Data, *, n_held_out: int) -> tuple[_System, Array]:
    """Also returns the right-hand side, over the noise's deviation."""
    (x, residuals, strengths), predictor = FunctionSpace.of(model).observations(data)
    kernel = predictor.kernel.prior
    embedded = kernel.embed(x)
    centers = jax.tree.map(lambda leaf: leaf[:_CENTERS], embedded)
    matrix = kernel.between(centers, centers)
    nugget = 16 * rounding_of(len(matrix), matrix.dtype) * jnp.diagonal(matrix).max()
    root = cholesky(matrix + nugget * jnp.eye(len(matrix), dtype=matrix.dtype))

    def add(inner: Array, tile: tuple[Embedded, Array]) -> tuple[Array, tuple[Array, Array]]:
        rows, own_strengths = tile
        variances = kernel.variances(rows)
        whitened = whiten(root, kernel.between(rows, centers))
        diagonal = 1 + jnp.square(own_strengths) * jnp.maximum(variances - squared_norms(whitened), 0)
        scaled = whitened * (own_strengths * lax.rsqrt(diagonal))[:, None]
        return inner + gram(scaled, scaled), (diagonal, variances - jnp.diagonal(kernel.between(rows, rows)))

    rows = jax.tree.map(lambda leaf: _in_tiles(leaf, is_zero=False), embedded)
    inner, per_row = lax.scan(add, jnp.eye(len(root), dtype=root.dtype), (rows, _in_tiles(strengths)))
    diagonal, own = per_row
    held_out = add(jnp.zeros_like(inner), jax.tree.map(lambda leaf: leaf[-n_held_out:], (embedded, strengths)))[0]
    factors = cholesky(inner), cholesky(inner - held_out)
    right = residuals.reshape(len(x), -1) * (strengths * lax.rsqrt(predictor.kernel.scale))[:, None]
    return _System(kernel, rows, _in_tiles(strengths), own, centers, root, diagonal, factors), _in_tiles(right)


class _Iterate(NamedTuple):
    """Of conjugate gradients. `size` is each column's residual times its preconditioned self.

    `gain` is the squared length of the last step, in the system's own norm (Hestenes and Stiefel, 1952).
    """

    solution: Array
    residual: Array
    direction: Array
    size: Array
    gain: Array


def _step(system: _System, is_used: Array, old: _Iterate) -> _Iterate:
    product = is_used * system.times(old.direction)
    curvature = (old.direction * product).sum((0, 1))
    length = jnp.where(curvature > 0, old.size / curvature, 0)
    residual = old.residual - length * product
    preconditioned = is_used * system.preconditioned(residual)
    size = (residual * preconditioned).sum((0, 1))
    direction = preconditioned + jnp.where(old.size > 0, size / old.size, 0) * old.direction
    return _Iterate(old.solution + length * old.direction, residual, direction, size, (length * old.size).mean())


def solved_means(model: Model, data: Data, n_held_out: int) -> tuple[Expansion, Expansion]:
    """The mean less the prior's: given all the rows, and given all but the last few. They must be in random order."""
    n, t = len(data.x), data.n_outputs
    system, right = run(_system, (model, data), (), n_held_out=n_held_out)
    # The second problem costs next to nothing, since the time goes into the kernel.
    counts = np.repeat([n, n - n_held_out], t)
    is_used = (np.arange(right.shape[0] * _TILE)[:, None] < counts).reshape(*right.shape[:2], -1)
    residual = np.tile(right, 2) * is_used
    sizes = np.zeros(2 * t, residual.dtype)
    now = _Iterate(*jax.device_put((0 * residual, residual, 0 * residual, sizes, sizes[0])))
    now = run(_step, (system, is_used, now), ())  # which only finds the first direction
    gains = [np.inf]
    with stage("Solving"):
        while (move := (sum(gains[-_JUDGED_STEPS:]) / n) ** 0.5) > _TOLERANCE and len(gains) <= _MOST_STEPS:
            now = run(_step, (system, is_used, now), ())
            gains.append(float(now.gain))
            tick()
    if not move <= _TOLERANCE:
        message = f"After {len(gains) - 1} steps, the mean still moves by about {move:.2g} of its deviation."
        warn(message, ConvergenceWarning)
    strengths = np.asarray(system.strengths)[..., None] / float(model.alpha) ** 0.5
    duals = np.split((strengths * np.asarray(now.solution)).reshape(-1, 2 * t)[:n], 2, axis=1)
    whole, partial = (Expansion(data.x, data.like_y(dual)) for dual in duals)  # type: ignore[arg-type]
    return whole, partial


def with_mean(process: Process, mean: Expansion) -> Process:
    """A process of some of the rows, with the mean that they all give."""
    observed = process._observed
    dtype = process._dual.dtype
    zeros = jax.device_put(np.zeros(observed.residuals.shape, dtype))
    trend = Expansion(*jax.device_put((np.asarray(mean.x, observed.x.dtype), np.asarray(mean.dual, dtype))))
    return replace(process, _observed=observed._replace(residuals=zeros), _dual=zeros, _trend=trend)
