"""Factor a Gram matrix AᵀA by repeated Cholesky, without squaring A's condition number, and differentiate the factor.

The factor is the upper-triangular R with RᵀR = AᵀA. One Cholesky of AᵀA needs only a pass over A's rows, but loses
twice the digits that QR would. Even so, its R makes Q = AR⁻¹ far better conditioned than A. So another pass factors QᵀQ
as CᵀC, and R becomes CR, until a pass is well conditioned. This is shifted CholeskyQR (Fukaya, Kannan, Nakatsukasa,
Yamamoto and Yanagisawa, SIAM Journal on Scientific Computing 42, 2020).

JAX cannot differentiate that loop in reverse mode, so R is computed as a constant, and its derivatives are attached
afterwards, in two steps. `gram_carrier` returns a *carrier*: a matrix whose value is zero, but whose derivatives are
those of AᵀA. Carriers of chunks of rows can be summed. `attach_derivatives` then takes R and the carrier, and returns R
with the exact derivatives, of every order, of the Cholesky factor of AᵀA.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.processor import Processor, for_processor
from .._runtime.status import MAX_RELATIVE_ERROR, Fault, Status
from .algebra import (
    back_substitute,
    cholesky,
    condition_number,
    crossprod,
    dot,
    epsilon,
    factor_status,
    qr_factor,
    whiten,
)

# These settings are empirical. `repeated_cholesky` gives up after this many passes.
_MAX_PASSES = 8
# A Cholesky that breaks down is tried again with a shift of the diagonal, which grows by this factor each time.
_SHIFT_GROWTH = 8
_MAX_TRIES = 5
# A Gram matrix is made in blocks only if it comes from this many columns and rows.
_MIN_COLUMNS_TO_SPLIT = 128
_MIN_ROWS_TO_SPLIT = 1024


def gram(weighted: Array, rows: Array) -> Array:
    """Return weightedᵀ rows, which must be symmetric, as when `weighted` is the same rows times their weights.

    In a large result, the block below the diagonal is copied from above it.
    """
    if rows.shape[1] < _MIN_COLUMNS_TO_SPLIT or len(rows) < _MIN_ROWS_TO_SPLIT:
        return crossprod(weighted, rows)
    half = rows.shape[1] // 2
    # The barrier makes the transpose a separate copy, which lets the CPU use its fastest product. XLA fuses the
    # caller's multiplication by the weights into that copy.
    columns = for_processor(
        lambda processor: lax.optimization_barrier(weighted.T) if processor is Processor.CPU else weighted.T
    )
    top = dot(columns[:half], rows)
    bottom_right = dot(columns[half:], rows[:, half:])
    return jnp.concatenate([top, jnp.concatenate([top[:, half:].T, bottom_right], axis=1)])


def _scaled_cholesky(matrix: Array) -> tuple[Array, Array]:
    """Return the factor of a Gram matrix, found with its diagonal scaled to 1, and whether that needed no shift.

    If Cholesky breaks down, a small multiple of the identity (the *shift*) is added to the scaled matrix. The factor is
    then inexact, and serves only to precondition another pass. It holds NaN if every shift fails.
    """
    scale = jnp.sqrt(jnp.diagonal(matrix))
    divisor = jnp.where(scale > 0, scale, 1)
    scaled = matrix / divisor / divisor[:, None]
    eps = epsilon(matrix)

    def should_try(state: tuple[Array, Array]) -> Array:
        factor, n_tries = state
        return jnp.isnan(factor).any() & (n_tries < _MAX_TRIES)

    def try_cholesky(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, n_tries = state
        shift = jnp.where(n_tries == 0, 0, len(scaled) * eps * _SHIFT_GROWTH**n_tries)
        return cholesky(scaled + shift * jnp.eye(len(scaled), dtype=scaled.dtype)), n_tries + 1

    start = jnp.full_like(scaled, jnp.nan), jnp.zeros((), scaled.dtype)
    factor, n_tries = lax.while_loop(should_try, try_cholesky, start)
    return factor * scale, n_tries == 1


class _CholeskyPasses(NamedTuple):
    """The state of `repeated_cholesky` after some passes.

    Attributes:
        factor: R so far, (m, m).
        right_side: R⁻ᵀAᵀb, (m, t), for the right-hand sides b.
        condition: the condition number of R.
        is_accurate: whether the latest pass was well conditioned, so that R can be trusted.
        has_overflowed: whether AᵀA was not finite.
        n_passes: the number of passes so far.
    """

    factor: Array
    right_side: Array
    condition: Array
    is_accurate: Array
    has_overflowed: Array
    n_passes: Array


def repeated_cholesky(
    moments: Callable[[Array | None], tuple[Array, Array]], m: int, t: int, dtype: Any
) -> tuple[Array, Array, Array, Status]:
    """Solve the normal equations AᵀA w = Aᵀb, where A has m columns and b has t.

    moments(R) makes one pass over the rows and returns QᵀQ and Qᵀb, for Q = AR⁻¹, or for Q = A when R is None.

    Return the factor of AᵀA, the solution w (m, t), whether it took more than one pass, and a status.
    """
    eps = float(jnp.finfo(dtype).eps)

    def needs_another_pass(state: _CholeskyPasses) -> Array:
        is_unsettled = ~state.is_accurate & ~state.has_overflowed
        return is_unsettled & (state.condition * eps <= MAX_RELATIVE_ERROR) & (state.n_passes < _MAX_PASSES)

    def another_pass(state: _CholeskyPasses) -> _CholeskyPasses:
        matrix, right_side = lax.cond(state.n_passes == 0, lambda: moments(None), lambda: moments(state.factor))
        correction, is_unshifted = _scaled_cholesky(matrix)
        factor = dot(correction, state.factor)
        # The two condition numbers are found one after the other, since batched triangular solves are forty times
        # slower on a CPU.
        pass_condition, condition = lax.map(condition_number, jnp.stack([correction, factor]))
        # One Cholesky has a relative error of about condition² × eps. Accept it if that leaves more than half the
        # digits, with a safety factor of 8.
        is_accurate = is_unshifted & (8 * pass_condition**2 < eps**-0.5)
        has_overflowed = (state.n_passes == 0) & ~jnp.isfinite(matrix).all()
        right_side = whiten(correction, right_side.T).T
        return _CholeskyPasses(factor, right_side, condition, is_accurate, has_overflowed, state.n_passes + 1)

    false = jnp.bool(False)
    start = _CholeskyPasses(
        factor=jnp.eye(m, dtype=dtype),
        right_side=jnp.zeros((m, t), dtype),
        condition=jnp.ones((), dtype),
        is_accurate=false,
        has_overflowed=false,
        n_passes=jnp.int32(0),
    )
    final = lax.while_loop(needs_another_pass, another_pass, start)
    status = Status.clean(dtype).flag(final.has_overflowed, Fault.OVERFLOW)
    status = status.then(factor_status(final.factor, final.condition, final.is_accurate))
    return final.factor, back_substitute(final.factor, final.right_side), final.n_passes > 1, status


@jax.custom_jvp
def gram_carrier(rows: Array, weight: Array) -> Array:
    """Return an m × m matrix of zeros that has the derivatives of the Gram matrix rowsᵀ diag(weight) rows."""
    return jnp.zeros((rows.shape[1], rows.shape[1]), rows.dtype)


def _gram_carrier_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Apply d(AᵀWA) = H + Hᵀ with H = Aᵀ(W dA + dW A / 2), and skip a term whose tangent is known to be zero."""
    (rows, weight), (d_rows, d_weight) = primals, tangents
    terms = []
    if not isinstance(d_rows, jax.custom_derivatives.SymbolicZero):
        terms.append(d_rows * weight[:, None])
    if not isinstance(d_weight, jax.custom_derivatives.SymbolicZero):
        terms.append(rows * (d_weight / 2)[:, None])
    half = crossprod(rows, sum(terms[1:], terms[0]))
    return gram_carrier(rows, weight), half + half.T


gram_carrier.defjvp(_gram_carrier_jvp, symbolic_zeros=True)


@jax.custom_jvp
def attach_derivatives(factor: Array, preconditioner: Array, carrier: Array) -> Array:
    """Return the factor R unchanged, but with the derivatives of the factor of RᵀR + Pᵀ carrier P.

    `carrier` is `gram_carrier` of the rows AP⁻¹, or a sum of such, where P is the `preconditioner`. Pass P = I if the
    rows were not whitened. Only the derivatives of `carrier` are used, so R and P must be constants.
    """
    return factor


@attach_derivatives.defjvp
def _attach_derivatives_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Apply dR = UR, where U is the upper triangle of R⁻ᵀ d(RᵀR) R⁻¹ with its diagonal halved."""
    _, preconditioner, _ = primals
    _, _, d_carrier = tangents
    factor = attach_derivatives(*primals)
    whitened = whiten(factor, preconditioner)
    d_whitened_gram = crossprod(whitened, dot(d_carrier, whitened))
    upper = jnp.triu(d_whitened_gram) - jnp.diag(jnp.diagonal(d_whitened_gram)) / 2
    return factor, dot(upper, factor)


def with_factor_derivatives(factor: Array, *blocks: Array) -> Array:
    """Return a factor of AᵀA that was found by any means, with derivatives with respect to these blocks of A's rows."""
    factor = lax.stop_gradient(factor)
    rows = whiten(factor, jnp.concatenate(blocks))
    return attach_derivatives(factor, factor, gram_carrier(rows, jnp.ones(len(rows), rows.dtype)))


def differentiable_qr_factor(*blocks: Array) -> Array:
    """Return the factor of AᵀA from these blocks of A's rows, by QR, with derivatives at full precision."""
    return with_factor_derivatives(qr_factor(*lax.stop_gradient(blocks)), *blocks)


@jax.custom_jvp
def orthonormalise(columns: Array) -> Array:
    """Return Q in columns = QR, where R has a positive diagonal. The columns must be independent."""
    q, factor = jnp.linalg.qr(columns)
    return q * jnp.sign(jnp.diagonal(factor))


@orthonormalise.defjvp
def _orthonormalise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Differentiate Q = columns R⁻¹. JAX's own rule for QR would use TF32 or bfloat16 products on an accelerator."""
    _, d_q = jax.jvp(lambda columns: whiten(differentiable_qr_factor(columns), columns), primals, tangents)
    return orthonormalise(*primals), d_q
