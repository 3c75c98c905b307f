"""Algebra on factors. A factor is always the upper-triangular R with RᵀR = precision."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.status import SINGULAR, Fault, Status
from .._runtime.target import Target, for_target

_FEW_COLUMNS = 16
_LARGE_PRODUCT = 2**12


def _at_full_precision(product: Callable[[lax.Precision], Array], has_vector: bool) -> Array:
    """GPUs and TPUs would otherwise round the operands to 10 or 7 bits.

    A CPU never rounds them. But from JAX 0.12 on, asking it not to makes a product with a vector twenty times slower.
    """
    if not has_vector:
        return product(lax.Precision.HIGHEST)
    return for_target(lambda target: product(lax.Precision.DEFAULT if target is Target.CPU else lax.Precision.HIGHEST))


def dot(a: Array, b: Array) -> Array:
    """Returns a @ b at full precision."""
    has_vector = min(a.ndim, b.ndim) == 1 or 1 in (a.shape[-2], b.shape[-1])
    return _at_full_precision(lambda precision: jnp.matmul(a, b, precision=precision), has_vector and _is_large(a, b))


def crossprod(a: Array, b: Array) -> Array:
    """Returns aᵀb, which is summed over rows, at full precision."""
    has_vector = len(a) in (a.size, b.size) and _is_large(a, b)
    return _at_full_precision(lambda level: lax.dot_general(a, b, (((0,), (0,)), ((), ())), level), has_vector)


def _is_large(a: Array, b: Array) -> bool:
    return max(a.size, b.size) >= _LARGE_PRODUCT


def contiguous_columns(rows: Array) -> list[Array]:
    """A product copies them, since in place their entries are too far apart for a CPU's vectors."""

    def transposed(target: Target) -> Array:
        is_copied = target is Target.CPU and rows.shape[1] > 1
        return dot(jnp.eye(rows.shape[1], dtype=rows.dtype), rows.T) if is_copied else rows.T

    return list(for_target(transposed))


@jax.custom_jvp
def inner_products(a: Array, b: Array) -> Array:
    """a bᵀ. With few columns it is written out, so that it fuses with what follows and needs no pass of its own."""
    if not 0 < a.shape[1] <= _FEW_COLUMNS:
        return dot(a, b.T)
    return functools.reduce(jnp.add, (a[:, j, None] * column for j, column in enumerate(contiguous_columns(b))))


inner_products.defjvps(lambda change, _, a, b: dot(change, b.T), lambda change, _, a, b: dot(a, change.T))


def squared_norms(rows: Array) -> Array:
    return jnp.square(rows).sum(-1)


def upper_blocks(rows: Array, upper: Array, combine: Callable[[list[Array]], Array]) -> Array:
    """combine(the blocks of columns of rows @ upper), for an upper-triangular matrix."""
    m = len(upper)

    def in_blocks(count: int) -> Array:
        edges = itertools.pairwise(m * block // count for block in range(count + 1))
        return combine([dot(rows[:, :stop], upper[:stop, start:stop]) for start, stop in edges])

    if m < 128 or len(rows) * m < 2**17:
        return in_blocks(1)
    # A CPU gains by skipping the zeros, in blocks wide enough for a fast product.
    return for_target(lambda target: in_blocks(min(max(m // 256, 2), 6) if target is Target.CPU else 1))


def times_upper(rows: Array, upper: Array) -> Array:
    return upper_blocks(rows, upper, lambda blocks: jnp.concatenate(blocks, axis=1))


def norms_times_upper(rows: Array, upper: Array) -> Array:
    """The squared norm of each row of rows @ upper."""
    return upper_blocks(rows, upper, lambda blocks: functools.reduce(jnp.add, map(squared_norms, blocks)))


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def cholesky(matrix: Array) -> Array:
    """The factor of a symmetric matrix; NaN where it has none."""
    return lax.linalg.cholesky(matrix).T


def cholesky_of_symmetric(matrix: Array) -> Array:
    """As `cholesky`, for a matrix that is exactly symmetric. It is its own transpose, which is how LAPACK stores it."""
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


def qr_factor(*blocks: Array) -> Array:
    """The factor of AᵀA for these blocks of A's rows, by Householder QR. Heavy rows should come first."""
    factor = jnp.linalg.qr(jnp.concatenate(blocks), mode="r")
    return jnp.where(jnp.diagonal(factor)[:, None] < 0, -factor, factor)


def whiten(factor: Array, rows: Array) -> Array:
    """rows R⁻¹. The squared norm of a whitened row φ is φᵀ(RᵀR)⁻¹φ."""
    # LAPACK and cuBLAS store matrices by columns, so these transposes save copies.
    return lax.linalg.triangular_solve(factor.T, jnp.atleast_2d(rows).T, left_side=True, lower=True).T.reshape(
        rows.shape
    )


def back_substitute(factor: Array, columns: Array) -> Array:
    """R⁻¹ columns."""
    return lax.linalg.triangular_solve(factor.T, columns, left_side=True, lower=True, transpose_a=True)


def solve_precision(factor: Array, columns: Array) -> Array:
    """(RᵀR)⁻¹ columns."""
    return back_substitute(factor, whiten(factor, columns.T).T)


def invert_factor(factor: Array) -> Array:
    """R⁻¹, a square root of the covariance."""
    return back_substitute(factor, jnp.eye(len(factor), dtype=factor.dtype))


def covariance_from(factor: Array) -> Array:
    """(RᵀR)⁻¹. A large one is found by halves, which skips the products with zeros."""
    half = len(factor) // 2
    if half < 256:
        root = invert_factor(factor)
        return dot(root, root.T)
    first = invert_factor(factor[:half, :half])
    last = back_substitute(factor, jnp.eye(len(factor), len(factor) - half, -half, dtype=factor.dtype))
    return dot(last, last.T).at[:half, :half].add(dot(first, first.T))


def log_det(factor: Array) -> Array:
    """log det RᵀR."""
    return 2 * jnp.log(jnp.diagonal(factor)).sum()


def add_row(factor: Array, whitened: Array, weight: Array) -> Array:
    """The factor of RᵀR + weight φφᵀ from z = φR⁻¹, in O(m²).

    That is Rᵀ(I + weight zzᵀ)R, and the middle term's factor is a diagonal plus the upper part of an outer product.
    Applying it takes cumulative sums, where Givens rotations would take m dependent steps on an accelerator.
    """
    after = jnp.sqrt(1 + weight * jnp.cumsum(jnp.square(whitened)))
    before = jnp.concatenate([jnp.ones_like(after[:1]), after[:-1]])
    parts = factor, whitened, before / after, weight * whitened / after / before

    def at_once(factor: Array, z: Array, keep: Array, mix: Array) -> Array:
        return keep[:, None] * factor + mix[:, None] * lax.cumsum(z[:, None] * factor, axis=0, reverse=True)

    def one_row(tail: Array, part: tuple[Array, ...]) -> tuple[Array, Array]:
        row, z, keep, mix = part
        tail += z * row
        return tail, keep * row + mix * tail

    def row_by_row(*parts: Array) -> Array:  # five times faster on a CPU
        return lax.scan(one_row, jnp.zeros_like(whitened), parts, reverse=True)[1]

    return for_target(lambda target: (row_by_row if target is Target.CPU else at_once)(*parts))


def _column_lengths(matrix: Array) -> Array:
    # Fused with what uses them, a CPU would compute them again for every tile of a large matrix.
    return lax.optimization_barrier(jnp.sqrt(jnp.square(matrix).sum(0)))


def condition_number(factor: Array) -> Array:
    """Estimate 1 / (least singular value) of the factor with unit columns, in O(m²). Column units do not count."""
    factor = lax.stop_gradient(factor)
    unit = factor / _column_lengths(factor)

    def inverse_iteration(_: Array, vector: Array) -> Array:
        return solve_precision(unit, vector / jnp.abs(vector).max())

    generic = jnp.cos(jnp.square(jnp.arange(len(factor), dtype=factor.dtype)))
    estimate = jnp.sqrt(jnp.abs(lax.fori_loop(0, 3, inverse_iteration, generic)).max())
    return jnp.where(jnp.isnan(estimate), jnp.inf, estimate)


def factor_status(factor: Array, condition: Array | None = None, converged: Array | bool = True) -> Status:
    """Judge a factor, and name the column that is closest to depending on those before it."""
    factor = lax.stop_gradient(factor)
    condition = condition_number(factor) if condition is None else condition
    pivots = jnp.nan_to_num(jnp.diagonal(factor) / _column_lengths(factor))
    singular = (condition * epsilon(factor) > SINGULAR) | ~jnp.asarray(converged)
    status = Status(jnp.int32(Fault.NONE), jnp.int32(0), condition)
    return status.flag(jnp.isinf(factor).any(), Fault.OVERFLOW).flag(singular, Fault.DEPENDENT, pivots.argmin())
