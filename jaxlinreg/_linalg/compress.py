"""Replace n labelled rows by at most m that pose the same least-squares problem, for m features of any rank.

Let Φ (n, m) hold the features, y (n, t) the labels, and the diagonal W the rows' weights. The new rows and their labels
are the first m rows of R in W½[Φ y] = QR. The rest of R gives the squared residuals that no choice of the feature
weights w can remove. If n ≤ m and the rows are not split among devices, W½[Φ y] is used as it is.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.chunks import first_flagged, fold_rows
from .._arrays.inputs import LabelledRows
from .._runtime.devices import Axes, all_gather, first_row_number, min_over_devices, sum_over_devices
from .._runtime.pytree import pytree
from .._runtime.status import NO_ROW, Fault, Status
from .algebra import crossprod, dot, qr_factor, squared_norms
from .solve import Featurize, Penalty, load_chunk, mark_unusable_rows, solve

# Below this many rows Householder QR is quick, and trying Cholesky first only adds compile time.
_FEW_ROWS = 4096


@pytree
class Compressed:
    """A few rows that stand for many.

    For all w and each output, Σᵢ weightᵢ (yᵢ − φᵢ·w)² = ‖labels − rows @ w‖² + residual.

    Attributes:
        rows: the new rows of features, (r, m) with r ≤ m.
        labels: the new rows' labels, (r, t).
        residual: the part of the sum of squares that they leave out, (t,).
        count: the total weight of the original rows, which is the trace of W.
        status: any fault that was found in the original rows. It is `NO_EVIDENCE` if all their weights are zero.
    """

    rows: Array
    labels: Array
    residual: Array
    count: Array
    status: Status


def compress(featurize: Featurize, data: LabelledRows, m: int, dtype: Any, axes: Axes) -> Compressed:
    """Compress labelled rows, to whose inputs `featurize` gives m features.

    If there are many rows, Cholesky is tried first. The slower Householder QR is for few rows, and for features that
    are dependent or nearly so.
    """
    if len(data.x) <= max(m, _FEW_ROWS):
        return _compress_by_householder(featurize, data, m, dtype, axes)
    no_penalty = Penalty(ridge=jnp.zeros(m, dtype), root=None, mean=jnp.zeros((m, data.n_outputs), dtype))
    # `fit.factor` is the R with RᵀR = ΦᵀWΦ, and `fit.status.condition` is its condition number. `fit.mean` is the
    # least-squares w, so the new rows are R and their labels are Rw.
    fit = solve(featurize, data, no_penalty, axes)
    keeps_half_the_digits = fit.status.ok & (fit.status.condition < float(jnp.finfo(dtype).eps) ** -0.5)
    return lax.cond(
        keeps_half_the_digits,
        lambda: Compressed(fit.factor, dot(fit.factor, fit.mean), fit.residual, fit.count, Status.clean(dtype)),
        lambda: _compress_by_householder(featurize, data, m, dtype, axes),
    )


def _compress_by_householder(featurize: Featurize, data: LabelledRows, m: int, dtype: Any, axes: Axes) -> Compressed:
    """Compress by the QR of each chunk, stacked under the R of the chunks before it."""
    offset = first_row_number(len(data.x), axes)  # This is where this device's rows begin among all the rows.

    def weighted_rows(chunk: LabelledRows, fresh: Array | None, start: Array) -> tuple[Array, Array, Array]:
        """Return a chunk's W½[Φ y], its total weight, and the number of its first bad row, or `NO_ROW`.

        `fresh` marks the rows that no earlier chunk has counted, or is None for all. `start` is the chunk's position.
        A bad row is one with an unusable feature, label or weight, such as a NaN.
        """
        phi, y, weight = load_chunk(featurize, chunk, fresh, dtype)
        rows = jnp.concatenate([phi, y], axis=1)
        return (
            rows * jnp.sqrt(weight)[:, None],
            weight.sum(),
            first_flagged(mark_unusable_rows(rows, weight), offset + start),
        )

    def add_chunk(carry: Any, chunk: LabelledRows, fresh: Array | None, start: Array) -> Any:
        """Update the R, the total weight and the first bad row's number with one more chunk."""
        factor, count, bad_row = carry
        rows, chunk_count, chunk_bad_row = weighted_rows(chunk, fresh, start)
        return qr_factor(factor, rows), count + chunk_count, jnp.minimum(bad_row, chunk_bad_row)

    if len(data.x) <= m and not axes:  # These are few enough already.
        rows, count, bad_row = weighted_rows(data, fresh=None, start=offset)
    else:
        n_columns = m + data.n_outputs
        empty = jnp.zeros((n_columns, n_columns), dtype), jnp.zeros((), dtype), jnp.int32(NO_ROW)
        rows, count, bad_row = fold_rows(add_chunk, empty, data, row_size=m)
        if axes:  # Stack the R of every device, and factor them again.
            rows = qr_factor(all_gather(rows, axes))
    count = sum_over_devices(count, axes)
    status = Status.clean(dtype).flag_row(min_over_devices(bad_row, axes), Fault.DATA_ROW)
    status = status.flag(count == 0, Fault.NO_EVIDENCE)
    status = status.flag(~jnp.isfinite(jnp.square(rows).sum()), Fault.OVERFLOW)
    return Compressed(rows[:m, :m], rows[:m, m:], squared_norms(rows[m:, m:].T), count, status)


def svd_with_labels(rows: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return s, Uᵀ labels and V, from the thin singular value decomposition rows = U diag(s) Vᵀ."""
    # With the large columns first, small singular values survive columns of very different units.
    order = jnp.argsort(-squared_norms(rows.T))
    u, singular_values, v_transposed = jnp.linalg.svd(rows[:, order], full_matrices=False)
    return singular_values, crossprod(u, labels), v_transposed.T[jnp.argsort(order)]
