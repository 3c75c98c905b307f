"""Repeated Cholesky: the factor of a Gram matrix without squaring the condition number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._runtime.status import SINGULAR, Fault, Status
from .._runtime.target import Target, for_target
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

MAX_PASSES = 8


def gram(weighted: Array, rows: Array) -> Array:
    """weightedᵀ rows, which must be symmetric. A large one skips the block below the diagonal."""
    half = rows.shape[1] // 2
    if half < 64 or len(rows) < 1024:
        return crossprod(weighted, rows)
    # A transpose of its own lets the CPU use its fastest product, and applies the weights in the same copy.
    columns = for_target(lambda target: lax.optimization_barrier(weighted.T) if target is Target.CPU else weighted.T)
    top = dot(columns[:half], rows)
    corner = dot(columns[half:], rows[:, half:])
    return jnp.concatenate([top, jnp.concatenate([top[:, half:].T, corner], axis=1)])


def scaled_cholesky(matrix: Array) -> tuple[Array, Array]:
    """Factor a Gram matrix with its columns scaled, and say whether it needed no shift.

    If it breaks down, a shifted factor comes back. That is only ever used to precondition another pass.
    """
    scale = jnp.sqrt(jnp.diagonal(matrix))
    divisor = jnp.where(scale > 0, scale, 1)
    unit = matrix / divisor / divisor[:, None]
    eps = epsilon(matrix)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tries = state[1]
        shift = jnp.where(tries == 0, 0, len(unit) * eps * 8**tries)
        return cholesky(unit + shift * jnp.eye(len(unit), dtype=unit.dtype)), tries + 1

    start = jnp.full_like(unit, jnp.nan), jnp.zeros((), unit.dtype)
    factor, tries = lax.while_loop(lambda s: jnp.isnan(s[0]).any() & (s[1] < 5), attempt, start)
    return factor * scale, tries == 1


def repeated_cholesky(
    moments: Callable[[Array | None], tuple[Array, Array]], m: int, t: int, dtype: Any
) -> tuple[Array, Array, Array, Status]:
    """Solve AᵀA w = Aᵀb. Returns the factor, w, whether it took more than one pass, and a status.

    moments(R) makes one pass and returns QᵀQ and Qᵀb for Q = AR⁻¹, or for Q = A when R is None.
    """

    eps = float(jnp.finfo(dtype).eps)

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, _, condition, accurate, overflow, passes = state
        return ~accurate & ~overflow & (condition * eps <= SINGULAR) & (passes < MAX_PASSES)

    def another_pass(state: Any) -> Any:
        factor, passes = state[0], state[-1]
        matrix, right = lax.cond(passes == 0, lambda: moments(None), lambda: moments(factor))
        correction, unshifted = scaled_cholesky(matrix)
        factor = dot(correction, factor)
        # One after the other: batched triangular solves are forty times slower on a CPU.
        own, overall = lax.map(condition_number, jnp.stack([correction, factor]))
        # One Cholesky loses the square of the condition number. Accept it while that leaves over half the digits.
        accurate = unshifted & (8 * own**2 < eps**-0.5)
        overflow = (passes == 0) & ~jnp.isfinite(matrix).all()
        return factor, whiten(correction, right.T).T, overall, accurate, overflow, passes + 1

    no = jnp.bool(False)
    start = jnp.eye(m, dtype=dtype), jnp.zeros((m, t), dtype), jnp.ones((), dtype), no, no, jnp.int32(0)
    factor, right, condition, accurate, overflow, passes = lax.while_loop(unfinished, another_pass, start)
    status = Status.clean(dtype).flag(overflow, Fault.OVERFLOW).then(factor_status(factor, condition, accurate))
    return factor, back_substitute(factor, right), passes > 1, status


# The loop above cannot be differentiated in reverse, and need not be. The two functions below add nothing to its
# result's value, and give it the exact derivatives, of every order, of the factor of the Gram matrix.


@jax.custom_jvp
def gram_change(rows: Array, weight: Array) -> Array:
    """Zero, with the derivatives of rowsᵀ diag(weight) rows."""
    return jnp.zeros((rows.shape[1], rows.shape[1]), rows.dtype)


def _gram_change_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (rows, weight), (d_rows, d_weight) = primals, tangents
    terms = []
    if not isinstance(d_rows, jax.custom_derivatives.SymbolicZero):
        terms.append(d_rows * weight[:, None])
    if not isinstance(d_weight, jax.custom_derivatives.SymbolicZero):
        terms.append(rows * (d_weight / 2)[:, None])
    half = crossprod(rows, sum(terms[1:], terms[0]))
    return gram_change(rows, weight), half + half.T


gram_change.defjvp(_gram_change_jvp, symbolic_zeros=True)


@jax.custom_jvp
def follow_change(factor: Array, frame: Array, change: Array) -> Array:
    """`factor`, with the derivatives of the factor of RᵀR + frameᵀ change frame. Only `change`, a zero, may vary."""
    return factor


@follow_change.defjvp
def _follow_change_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    factor = follow_change(*primals)
    frame = whiten(factor, primals[1])
    inner = crossprod(frame, dot(tangents[2], frame))
    return factor, dot(jnp.triu(inner) - jnp.diag(jnp.diagonal(inner)) / 2, factor)


def following(fixed: Array, *blocks: Array) -> Array:
    """`fixed`, the factor of AᵀA for these blocks of A's rows, with that factor's derivatives."""
    fixed = lax.stop_gradient(fixed)
    rows = whiten(fixed, jnp.concatenate(blocks))
    return follow_change(fixed, fixed, gram_change(rows, jnp.ones(len(rows), rows.dtype)))


def factor_of(*blocks: Array) -> Array:
    """`qr_factor`, with derivatives at full precision."""
    return following(qr_factor(*lax.stop_gradient(blocks)), *blocks)


@jax.custom_jvp
def orthonormal(columns: Array) -> Array:
    """Q in columns = QR, where R has a positive diagonal. The columns must be independent."""
    q, factor = jnp.linalg.qr(columns)
    return q * jnp.sign(jnp.diagonal(factor))


@orthonormal.defjvp
def _orthonormal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule has products that an accelerator would round.
    change = jax.jvp(lambda columns: whiten(factor_of(columns), columns), primals, tangents)[1]
    return orthonormal(*primals), change
