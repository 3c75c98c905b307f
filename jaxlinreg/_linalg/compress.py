"""Replace n rows by at most m that pose the same least-squares problem, whatever their rank."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import first_flagged, fold_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes, all_gather, first_row_number, min_over_devices, sum_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW, Fault, Status
from .algebra import crossprod, dot, qr_factor, squared_norms
from .solve import Featurize, Penalty, load_chunk, solve, unusable

# Below this many rows Householder QR is quick, and trying Cholesky first only adds compile time.
_FEW_ROWS = 4096


@pytree
class Compressed:
    """For all w, Σᵢ weightᵢ (yᵢ − φᵢ·w)² = ‖targets − rows w‖² + rest, output by output. `count` is Σ weight."""

    rows: Array
    targets: Array
    rest: Array
    count: Array
    status: Status


def _by_householder(featurize: Featurize, data: LabelledRows, m: int, dtype: Any, axes: Axes) -> Compressed:
    def load(chunk: LabelledRows, fresh: Array | None, start: Array) -> tuple[Array, Array, Array]:
        phi, y, weight = load_chunk(featurize, chunk, fresh, dtype)
        rows = jnp.concatenate([phi, y], axis=1)
        return rows * jnp.sqrt(weight)[:, None], weight.sum(), first_flagged(unusable(rows, weight), offset + start)

    def absorb(carry: Any, chunk: LabelledRows, fresh: Array | None, start: Array) -> Any:
        rows, count, bad_row = load(chunk, fresh, start)
        return qr_factor(carry[0], rows), carry[1] + count, jnp.minimum(carry[2], bad_row)

    width = m + data.n_outputs
    offset = first_row_number(len(data.x), axes)
    if len(data.x) <= m and not axes:
        rows, count, bad_row = load(data, None, offset)
    else:
        start = jnp.zeros((width, width), dtype), jnp.zeros((), dtype), jnp.int32(NO_ROW)
        rows, count, bad_row = fold_rows(absorb, start, data, m)
        rows = qr_factor(all_gather(rows, axes)) if axes else rows
    count = sum_over_devices(count, axes)
    status = (
        Status.clean(dtype)
        .flag_row(min_over_devices(bad_row, axes), Fault.DATA_ROW)
        .flag(count == 0, Fault.NO_EVIDENCE)
    )
    status = status.flag(~jnp.isfinite(jnp.square(rows).sum()), Fault.OVERFLOW)
    return Compressed(rows[:m, :m], rows[:m, m:], squared_norms(rows[m:, m:].T), count, status)


def compress(featurize: Featurize, data: LabelledRows, m: int, dtype: Any, axes: Axes) -> Compressed:
    """Use the Cholesky factor where the features have full rank, and the slower Householder QR where they do not."""
    if len(data.x) <= max(m, _FEW_ROWS):
        return _by_householder(featurize, data, m, dtype, axes)
    fit = solve(featurize, data, Penalty(jnp.zeros(m, dtype), None, jnp.zeros((m, data.n_outputs), dtype)), axes)
    return lax.cond(
        fit.status.ok & (fit.status.condition < float(jnp.finfo(dtype).eps) ** -0.5),
        lambda: Compressed(fit.factor, dot(fit.factor, fit.mean), fit.residual, fit.count, Status.clean(dtype)),
        lambda: _by_householder(featurize, data, m, dtype, axes),
    )


def spectrum(rows: Array, targets: Array) -> tuple[Array, Array, Array]:
    """For rows = U diag(s) Vᵀ, return s, Uᵀ targets and V."""
    # With the large columns first, small singular values survive columns of very different units.
    order = jnp.argsort(-squared_norms(rows.T))
    left, values, right = jnp.linalg.svd(rows[:, order], full_matrices=False)
    return values, crossprod(left, targets), right.T[jnp.argsort(order)]
