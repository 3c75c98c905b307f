"""Matrix products at full precision, and algebra on Cholesky factors.

The *factor* of a positive definite m × m matrix, such as an inverse covariance or a Gram matrix, is always the
upper-triangular R for which RᵀR is that matrix. To *whiten* a row φ is to compute φR⁻¹.

By default GPUs round the operands of `@` to TF32, and TPUs to bfloat16. *Full precision* means without that rounding,
so the library uses `dot` and `crossprod` in place of `@`.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.processor import Processor, for_processor
from .._runtime.status import MAX_RELATIVE_ERROR, Fault, Status

# These settings are empirical. Up to this many columns, `inner_products` writes its sum out.
_FEW_COLUMNS = 16
# A product is large if one of its operands has this many entries.
_LARGE_OPERAND = 2**12
# A product with a triangular matrix is split into blocks only if it has this many columns and entries.
_MIN_COLUMNS_TO_SPLIT = 128
_MIN_ENTRIES_TO_SPLIT = 2**17
# A large triangular matrix is split into blocks of about this many columns, which is enough for a fast product.
_BLOCK_COLUMNS = 256
_MAX_BLOCKS = 6
# `condition_number` takes this many steps.
_INVERSE_ITERATIONS = 3


def _at_full_precision(product: Callable[[lax.Precision], Array], is_large_with_vector: bool) -> Array:
    """Return product(precision), with a precision that rounds neither operand on the processor.

    A CPU never rounds the operands. But from JAX 0.12 on, `Precision.HIGHEST` makes its product of a large matrix with
    a vector twenty times slower, so that case takes the default.
    """
    if not is_large_with_vector:
        return product(lax.Precision.HIGHEST)
    return for_processor(
        lambda processor: product(lax.Precision.DEFAULT if processor is Processor.CPU else lax.Precision.HIGHEST)
    )


def dot(a: Array, b: Array) -> Array:
    """Return a @ b at full precision."""
    has_vector = min(a.ndim, b.ndim) == 1 or 1 in (a.shape[-2], b.shape[-1])
    return _at_full_precision(lambda precision: jnp.matmul(a, b, precision=precision), has_vector and _is_large(a, b))


def crossprod(a: Array, b: Array) -> Array:
    """Return aᵀb, which is a sum over the rows, at full precision."""
    has_vector = len(a) in (a.size, b.size)  # An operand with one entry for each row is a single column.
    over_rows = (((0,), (0,)), ((), ()))  # Contract the first axis of each, with no batch axes.
    return _at_full_precision(
        lambda precision: lax.dot_general(a, b, over_rows, precision), has_vector and _is_large(a, b)
    )


def _is_large(a: Array, b: Array) -> bool:
    return max(a.size, b.size) >= _LARGE_OPERAND


def contiguous_columns(rows: Array) -> list[Array]:
    """Return the columns of a matrix, each of them contiguous in memory on a CPU.

    In a row-major matrix, a column's entries are too far apart for vector instructions. A product with the identity
    forces a copy.
    """

    def transposed(processor: Processor) -> Array:
        if processor is Processor.CPU and rows.shape[1] > 1:
            return dot(jnp.eye(rows.shape[1], dtype=rows.dtype), rows.T)
        return rows.T

    return list(for_processor(transposed))


@jax.custom_jvp
def inner_products(a: Array, b: Array) -> Array:
    """Return a bᵀ, the inner product of each row of a with each row of b.

    With few columns the sum is written out, so that it fuses with what follows and needs no pass of its own.
    """
    if not 0 < a.shape[1] <= _FEW_COLUMNS:
        return dot(a, b.T)
    return functools.reduce(jnp.add, (a[:, j, None] * column for j, column in enumerate(contiguous_columns(b))))


# The derivatives in a and in b are plain products. Each rule takes its tangent, the result, a and b.
inner_products.defjvps(lambda d_a, _, a, b: dot(d_a, b.T), lambda d_b, _, a, b: dot(a, d_b.T))


def squared_norms(rows: Array) -> Array:
    """Return the sum of squares along the last axis."""
    return jnp.square(rows).sum(-1)


def _times_upper_in_blocks(rows: Array, upper: Array, combine: Callable[[list[Array]], Array]) -> Array:
    """Return combine(blocks), where the blocks, side by side, are rows @ upper for an upper-triangular matrix.

    A CPU gains by skipping the zeros below each block of columns. An accelerator takes one block.
    """
    m = len(upper)

    def in_blocks(n_blocks: int) -> Array:
        edges = itertools.pairwise(m * block // n_blocks for block in range(n_blocks + 1))
        return combine([dot(rows[:, :stop], upper[:stop, start:stop]) for start, stop in edges])

    if m < _MIN_COLUMNS_TO_SPLIT or len(rows) * m < _MIN_ENTRIES_TO_SPLIT:
        return in_blocks(1)
    n_blocks_on_cpu = min(max(m // _BLOCK_COLUMNS, 2), _MAX_BLOCKS)
    return for_processor(lambda processor: in_blocks(n_blocks_on_cpu if processor is Processor.CPU else 1))


def times_upper(rows: Array, upper: Array) -> Array:
    """Return rows @ upper, for an upper-triangular matrix."""
    return _times_upper_in_blocks(rows, upper, lambda blocks: jnp.concatenate(blocks, axis=1))


def squared_norms_times_upper(rows: Array, upper: Array) -> Array:
    """Return the squared norm of each row of rows @ upper, for an upper-triangular matrix."""
    return _times_upper_in_blocks(rows, upper, lambda blocks: functools.reduce(jnp.add, map(squared_norms, blocks)))


def epsilon(array: Array) -> float:
    """Return the machine epsilon of an array's floating type."""
    return float(jnp.finfo(array.dtype).eps)


def cholesky(matrix: Array) -> Array:
    """Return the upper-triangular factor of a symmetric matrix. It holds NaN if the matrix is not positive definite."""
    return lax.linalg.cholesky(matrix).T


def cholesky_of_symmetric(matrix: Array) -> Array:
    """Return the factor of a matrix that is exactly symmetric, with fewer copies than `cholesky` makes.

    Such a matrix is its own transpose, which is how LAPACK stores it, and it need not be made symmetric first.
    """
    return lax.linalg.cholesky(matrix.T, symmetrize_input=False).T


def qr_factor(*blocks: Array) -> Array:
    """Return the factor of AᵀA, from these blocks of A's rows, by Householder QR.

    For accuracy, the caller should pass the blocks with the largest values first.
    """
    factor = jnp.linalg.qr(jnp.concatenate(blocks), mode="r")
    return jnp.where(jnp.diagonal(factor)[:, None] < 0, -factor, factor)


def whiten(factor: Array, rows: Array) -> Array:
    """Return rows R⁻¹, for one row or a matrix of them. The squared norm of a whitened row φ is φᵀ(RᵀR)⁻¹φ."""
    # LAPACK and cuBLAS store matrices by columns, so these transposes save copies.
    columns = lax.linalg.triangular_solve(factor.T, jnp.atleast_2d(rows).T, left_side=True, lower=True)
    return columns.T.reshape(rows.shape)


def back_substitute(factor: Array, columns: Array) -> Array:
    """Return R⁻¹ @ columns."""
    return lax.linalg.triangular_solve(factor.T, columns, left_side=True, lower=True, transpose_a=True)


def solve_precision(factor: Array, columns: Array) -> Array:
    """Return (RᵀR)⁻¹ @ columns. The *precision* in the name is the matrix RᵀR, as an inverse covariance."""
    return back_substitute(factor, whiten(factor, columns.T).T)


def invert_factor(factor: Array) -> Array:
    """Return R⁻¹. If RᵀR is an inverse covariance, this is an upper-triangular square root of the covariance."""
    return back_substitute(factor, jnp.eye(len(factor), dtype=factor.dtype))


def covariance_from(factor: Array) -> Array:
    """Return (RᵀR)⁻¹ = R⁻¹R⁻ᵀ. A large R⁻¹ is computed in blocks, to skip its lower-left block of zeros."""
    m = len(factor)
    half = m // 2
    if half < _BLOCK_COLUMNS:
        root = invert_factor(factor)
        return dot(root, root.T)
    top_left = invert_factor(factor[:half, :half])
    right = back_substitute(factor, jnp.eye(m, m - half, k=-half, dtype=factor.dtype))
    return dot(right, right.T).at[:half, :half].add(dot(top_left, top_left.T))


def log_det(factor: Array) -> Array:
    """Return log det RᵀR."""
    return 2 * jnp.log(jnp.diagonal(factor)).sum()


def add_row(factor: Array, whitened: Array, weight: Array) -> Array:
    """Return the factor of RᵀR + weight φφᵀ in O(m²), given the whitened row z = φR⁻¹.

    That matrix is Rᵀ(I + weight zzᵀ)R, and the middle term's factor is a diagonal plus the upper part of an outer
    product. With cᵢ = √(1 + weight Σⱼ≤ᵢ zⱼ²) and c₀ = 1, row i of the result is

        (cᵢ₋₁ / cᵢ) Rᵢ + weight zᵢ / (cᵢ cᵢ₋₁) Σⱼ≥ᵢ zⱼRⱼ.

    This takes cumulative sums, where Givens rotations would take m dependent steps on an accelerator.
    """
    c = jnp.sqrt(1 + weight * jnp.cumsum(jnp.square(whitened)))
    c_before = jnp.concatenate([jnp.ones_like(c[:1]), c[:-1]])
    row_scales = c_before / c
    tail_scales = weight * whitened / c / c_before

    def next_row_up(tail_sum: Array, terms: tuple[Array, ...]) -> tuple[Array, Array]:
        row, z, row_scale, tail_scale = terms
        tail_sum += z * row
        return tail_sum, row_scale * row + tail_scale * tail_sum

    def updated_factor(processor: Processor) -> Array:
        if processor is Processor.CPU:  # A loop over the rows is five times faster there.
            terms = factor, whitened, row_scales, tail_scales
            _, new_rows = lax.scan(next_row_up, jnp.zeros_like(whitened), terms, reverse=True)
            return new_rows
        tail_sums = lax.cumsum(whitened[:, None] * factor, axis=0, reverse=True)
        return row_scales[:, None] * factor + tail_scales[:, None] * tail_sums

    return for_processor(updated_factor)


def _column_lengths(matrix: Array) -> Array:
    # If these were fused with what uses them, a CPU would compute them again for every tile of a large matrix.
    return lax.optimization_barrier(jnp.sqrt(jnp.square(matrix).sum(0)))


def condition_number(factor: Array) -> Array:
    """Estimate a factor's condition number in O(m²), by inverse iteration. It is infinite for a factor that holds NaN.

    The columns are first scaled to length 1, so that their units do not count. The estimate is then 1 / (the least
    singular value), so it omits the greatest singular value, which is between 1 and √m.
    """
    factor = lax.stop_gradient(factor)
    scaled = factor / _column_lengths(factor)

    def inverse_iteration(_: Array, vector: Array) -> Array:
        # The result's largest magnitude tends to the top eigenvalue of (RᵀR)⁻¹, which is 1 / (least singular value)².
        return solve_precision(scaled, vector / jnp.abs(vector).max())

    # This start has no pattern, so it is unlikely to be orthogonal to the vector sought, and it needs no random key.
    start = jnp.cos(jnp.square(jnp.arange(len(factor), dtype=factor.dtype)))
    estimate = jnp.sqrt(jnp.abs(lax.fori_loop(0, _INVERSE_ITERATIONS, inverse_iteration, start)).max())
    return jnp.where(jnp.isnan(estimate), jnp.inf, estimate)


def factor_status(factor: Array, condition: Array | None = None, converged: Array | bool = True) -> Status:
    """Return a status with a fault if a factor has overflowed, or is singular to the working precision.

    If it is singular, the fault names the column that is closest to a linear combination of the columns before it.
    `condition` is the factor's condition number, if that is known already. `converged` is False if the factor came
    from an iteration (`repeated_cholesky`) that never became accurate, and the factor then counts as singular.
    """
    factor = lax.stop_gradient(factor)
    if condition is None:
        condition = condition_number(factor)
    # Each of these is the sine of the angle between a column and the span of the columns before it.
    relative_pivots = jnp.nan_to_num(jnp.diagonal(factor) / _column_lengths(factor))
    is_singular = (condition * epsilon(factor) > MAX_RELATIVE_ERROR) | ~jnp.asarray(converged)
    status = Status(fault=jnp.int32(Fault.NONE), detail=jnp.int32(0), condition=condition)
    status = status.flag(jnp.isinf(factor).any(), Fault.OVERFLOW)
    return status.flag(is_singular, Fault.DEPENDENT, relative_pivots.argmin())
