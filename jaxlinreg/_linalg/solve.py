"""Penalised least squares in row chunks: the one solver behind fits, posteriors and the evidence."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.chunks import sum_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes, sum_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import Fault, Status
from .algebra import crossprod, dot, solve_precision, squared_norms, whiten
from .factor import follow_change, gram, gram_change, repeated_cholesky

Featurize = Callable[[Array], Array]


@pytree
class Penalty:
    """(w − mean)ᵀ (diag(ridge) + rootᵀroot) (w − mean), for each column of mean (m, t). It sets the dtype."""

    ridge: Array
    root: Array | None
    mean: Array

    def times(self, columns: Array) -> Array:
        product = self.ridge[:, None] * columns
        return product if self.root is None else product + crossprod(self.root, dot(self.root, columns))

    def size(self, columns: Array) -> Array:
        """The quadratic form of each column."""
        size = (self.ridge[:, None] * jnp.square(columns)).sum(0)
        return size if self.root is None else size + squared_norms(dot(self.root, columns).T)


@pytree
class Solution:
    """The factor of ΦᵀWΦ + penalty; the minimiser (m, t); its weighted squared residuals and penalty (t,); ΣW."""

    factor: Array
    mean: Array
    residual: Array
    penalty: Array
    count: Array
    status: Status


def load_chunk(
    featurize: Featurize, chunk: LabelledRows, fresh: Array | None, dtype: Any
) -> tuple[Array, Array, Array]:
    """A chunk's features, targets (n, t) and weights. Rows of weight zero are harmless whatever they hold."""
    y = chunk.y.astype(dtype).reshape(len(chunk.y), chunk.n_outputs)
    if chunk.weight is None:
        weight = jnp.ones(len(y), dtype)
        phi = featurize(chunk.x)
    else:
        weight = chunk.weight.astype(dtype)

        def tamed(values: Array) -> Array:
            used = (weight != 0).reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(used | jnp.isfinite(values.astype(dtype)), values, jnp.zeros((), values.dtype))

        phi = tamed(featurize(tamed(chunk.x)))
        y = tamed(y)
    if chunk.scale is not None:
        scale = jnp.where(weight == 0, 1, chunk.scale.astype(dtype))
        weight = jnp.where((scale > 0) & (scale < jnp.inf), weight / scale, jnp.nan)
    return phi, y, weight if fresh is None else jnp.where(fresh, weight, 0)


def count_observations(data: LabelledRows, dtype: np.dtype, axes: Axes) -> tuple[Array, Array]:
    """The number of observations, and the sum of the logarithms of their noise scales."""
    weight = jnp.ones(len(data.y), dtype) if data.weight is None else data.weight.astype(dtype)
    logs = 0 if data.scale is None else jnp.log(jnp.where(weight == 0, 1, data.scale.astype(dtype)))
    return sum_over_devices((weight.sum(), (weight * logs).sum()), axes)


def unusable(values: Array, weight: Array) -> Array:
    return ~(jnp.isfinite(values).all(1) & jnp.isfinite(weight) & (weight >= 0))


def _factorise(
    featurize: Featurize, data: LabelledRows, penalty: Penalty, axes: Axes
) -> tuple[Array, Array, Array, Status]:
    (m, t), dtype = penalty.mean.shape, penalty.mean.dtype
    penalty = lax.stop_gradient(penalty)

    def moments(factor: Array | None) -> tuple[Array, Array]:
        def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
            phi, y, weight = lax.stop_gradient(load_chunk(featurize, chunk, fresh, dtype))
            rows = phi if factor is None else whiten(factor, phi)
            return (gram(rows * weight[:, None], rows), crossprod(y * weight[:, None], rows).T), None

        (matrix, right), _ = sum_rows(terms, data, m, axes)
        ridge = jnp.sqrt(penalty.ridge)
        if factor is None:
            matrix, right = matrix + jnp.diag(penalty.ridge), right + penalty.times(penalty.mean)
            return (matrix if penalty.root is None else matrix + crossprod(penalty.root, penalty.root)), right
        root = jnp.diag(ridge) if penalty.root is None else jnp.concatenate([jnp.diag(ridge), penalty.root])
        rows = whiten(factor, root)
        return matrix + crossprod(rows, rows), right + crossprod(rows, dot(root, penalty.mean))

    return repeated_cholesky(moments, m, t, dtype)


def solve(featurize: Featurize, data: LabelledRows, penalty: Penalty, axes: Axes) -> Solution:
    """Minimise Σᵢ weightᵢ (yᵢ − φᵢ·w)² + penalty(w).

    After the factor, one more pass takes the residuals. It refines the solution, finds bad rows, and carries all
    the derivatives, so a gradient costs one further pass however many the factor took.
    """
    m = len(penalty.mean)
    dtype = penalty.mean.dtype
    fixed, guess, repeated, status = lax.stop_gradient(_factorise(featurize, data, penalty, axes))
    guess = jnp.where(status.ok & jnp.isfinite(guess), guess, 0)
    identity = jnp.eye(m, dtype=dtype)

    def change_of(rows: Array, weight: Array) -> Array:
        # Where the factor needed whitened rows to be accurate, so do its derivatives.
        return gram_change(lax.cond(repeated, lambda: whiten(fixed, rows), lambda: rows), weight)

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        phi, y, weight = load_chunk(featurize, chunk, fresh, dtype)
        errors = y - dot(phi, guess)
        weighted = errors * weight[:, None]
        sums = change_of(phi, weight), crossprod(weighted, phi).T, (weighted * errors).sum(0), weight.sum()
        return sums, unusable(errors, weight)

    (change, pull, residual, count), bad_row = sum_rows(terms, data, m, axes)
    change += change_of(identity, penalty.ridge)
    if penalty.root is not None:
        change += change_of(penalty.root, jnp.ones(len(penalty.root), dtype))
    factor = follow_change(fixed, jnp.where(repeated, fixed, identity), change)
    step = solve_precision(factor, pull - penalty.times(guess - penalty.mean))
    residual += squared_norms(dot(factor, step).T) - penalty.size(step) - 2 * (step * pull).sum(0)
    mean = guess + step
    status = Status.clean(dtype).flag_row(bad_row, Fault.DATA_ROW).then(status)
    status = status.flag(~(jnp.isfinite(mean).all() & jnp.isfinite(residual).all()), Fault.OVERFLOW)
    # Rounding can leave an exact fit just below zero. Lift the value and keep its derivatives.
    residual -= lax.stop_gradient(jnp.minimum(residual, 0))
    return Solution(factor, mean, residual, penalty.size(mean - penalty.mean), count, status)
