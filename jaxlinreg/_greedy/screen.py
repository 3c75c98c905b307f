"""Rule out most rows of a search from their means, without computing their features.

For a Factored basis the mean costs O(c) a row, where the features cost O(c²). Split a row's features into a, the plain
ones and the first r of the kernel's, and b, the rest. Then ‖b‖² ≤ h², where h² is 1 less the squared length of those
r, and for S = WWᵀ the deviation is at most ‖a W_a‖ + ‖W_b‖₂ h. The waves' part of the mean lies between 0 and h times
its value at full height. These bounds only choose a shortlist: its rows are then scored exactly.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, epsilon, squared_norms, triangle
from .._runtime.devices import Axes
from .._runtime.pytree import pytree
from ..basis._core import nan_at_bad_rows
from ..basis._factored import Factored, folded, kernel_columns, pieces_of
from .job import Centre, Job, Start, Task, no_picks
from .picks import Rows, at
from .plan import Plan
from .pool import Chunk
from .ranking import Leader, split_off
from .standing import Judge, Standing, Surveyor

# The shortlist is one row in this many, or else so many rows for each pick, whichever is more.
_SHARE = 32
_ROWS_PER_PICK = 16
_SQUARINGS = 4
_MAX_FEATURES = 2560


def screened_size(task: Task, plan: Plan) -> int | None:
    """How many rows to keep, or None where screening cannot be used or would not pay."""
    space, criterion = task.pool.space, task.job.criterion
    if space.factored is None or task.pool.keeps_features or plan.whole:
        return None
    if criterion.scores_can_rise or not criterion.mean_sign or task.prior.weights.mean.ndim > 1:
        return None
    n_plain = kernel_columns(space.factored, space.m).start
    size = max(len(task.pool) // _SHARE, _ROWS_PER_PICK * task.job.k, 4096)
    is_worthwhile = 4 * size <= len(task.pool) and 3 * n_plain <= space.m <= _MAX_FEATURES
    return size if is_worthwhile else None


@pytree
class _Screen:
    """`surveyor` holds the folded mean. `head` is a root of W_a W_aᵀ, and `tail` is at least ‖W_b‖₂."""

    surveyor: Surveyor
    judge: Judge
    basis: Factored
    head: Array
    tail: Array


def _largest_eigenvalue_bound(matrix: Array) -> Array:
    """The greatest row sum of a high power bounds that power's eigenvalues, and its root is close."""

    def square(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        unit, bound = carry
        power = dot(unit, unit)
        size = jnp.abs(power).sum(1).max()
        return power / size, bound * size ** (0.5 ** (step + 1)).astype(size.dtype)

    size = jnp.abs(matrix).sum(1).max()
    return 1.001 * lax.fori_loop(0, _SQUARINGS, square, (matrix / size, size))[1]


def _screen_for(job: Job, start: Start, centre: Centre, judge: Judge, basis: Factored, *, axes: Axes) -> _Screen:
    m = len(start.mean)
    n_centers = len(basis.root)
    n_leading = kernel_columns(basis, m).start + min(max(32, n_centers // 8), n_centers)
    root = start.root.whiten(jnp.eye(m, dtype=start.mean.dtype))
    rest = root[n_leading:]
    surveyor = Surveyor(job, folded(basis, start.mean), start.root, centre)
    tail = jnp.sqrt(_largest_eigenvalue_bound(dot(rest, rest.T)))
    return _Screen(surveyor, judge, basis, triangle(root[:n_leading].T).T, tail)


def _best_case(screen: _Screen, chunk: Chunk) -> Standing:
    """For each row, a mean and a variance that score at least as well as its own."""
    basis, weights = screen.basis, screen.surveyor.mean
    plain, kernel, waves = pieces_of(basis, chunk.x)
    columns = kernel_columns(basis, len(weights))
    n_leading = len(screen.head) - columns.start
    leading = dot(kernel[:, :n_leading], basis.root[:n_leading, :n_leading])
    # A root's entries can reach one over the square root of eps, and they magnify the kernel's rounding.
    rounding = 4 * epsilon(kernel) ** 0.5
    height = jnp.sqrt(jnp.maximum(1 - squared_norms(leading), 0) + rounding)
    deviation = jnp.sqrt(squared_norms(dot(jnp.concatenate([plain, leading], axis=1), screen.head)))
    deviation += screen.tail * height

    sign = screen.judge.criterion.mean_sign
    dual = weights[columns]
    mean = dot(plain - screen.surveyor.centre.features[: columns.start], weights[: columns.start]) + dot(kernel, dual)
    doubt = (
        height * jnp.maximum(sign * dot(waves, weights[columns.stop :]), 0) + 4 * epsilon(dual) * jnp.abs(dual).sum()
    )
    mean += sign * doubt + nan_at_bad_rows(chunk.x, mean.dtype)
    return Standing(mean, jnp.square(deviation), screen.surveyor.details(chunk))


def _shortlisted(
    screen: _Screen, best_case: Standing, rows: Rows, eligible: Array, *, axes: Axes, size: int
) -> tuple[Array, Rows, Array, Leader]:
    picks = no_picks(screen.surveyor.job, best_case.variance.dtype)
    ranks = screen.judge.ranks(best_case, rows, picks, eligible)
    # A bad row must reach the shortlist to be reported, even one that is too dear.
    ranks = jnp.where(eligible & jnp.isnan(best_case.mean), jnp.inf, ranks)
    kept, outside = split_off(ranks, rows.ids, size, axes)
    return kept, at(rows, kept), eligible[kept], outside


def screened(task: Task, start: Start, centre: Centre, judge: Judge, size: int) -> tuple[Array, Rows, Array, Leader]:
    """The positions of the rows with the best bounds, those rows, which are eligible, and the best other bound."""
    pool = task.pool
    screen = pool.call(_screen_for, task.job, start, centre, judge, pool.space.factored)
    return pool.call(_shortlisted, screen, pool.map(_best_case, screen), task.rows, task.eligible, size=size)
