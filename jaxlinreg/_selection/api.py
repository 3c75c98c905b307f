"""score and select: check the arguments, and hand over to the criterion's kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._base.devices import Axes, run, total
from .._base.inputs import Data, as_count, as_inputs, as_matching_inputs, is_traced
from .._base.linalg import factor_status, invert
from .._base.pytree import as_pytree_callable, pytree, replace
from .._base.solve import solve
from .._base.status import TOO_FEW_ROWS, Fault, Status
from .._regression.beliefs import Belief, Posterior, check_belief, dtype_of, featurizer, model_of, weights_for
from ..criteria import AOptimal, Coverage, DOptimal, IOptimal, Variance
from .coverage import first_clusters, select_by_coverage
from .custom import custom_scores, select_by_custom, usable_inputs
from .pool import Picks, Pool
from .trace import anchor_at, select_by_trace
from .variance import select_by_variance, variances

# Selection by variance keeps one m-vector per pick.
MAX_PICK_ENTRIES = 2**30


@pytree
class Selection:
    """`indices` (k,) are rows of the pool in the order picked; `scores[i]` is pick i's score when it was picked.

    After a fault under jit or vmap, `ok` is False, the indices are −1 and the scores NaN.
    """

    indices: Array
    scores: Array
    ok: Array


def score(belief: Belief, pool: Any, *, criterion: Any = Variance(), pending: Any = None) -> Array:
    """Score each row of the pool, (n,), as the next to label. `pending` are inputs whose labels have not come yet."""
    pool = as_inputs(pool, "pool")
    shared = check_arguments(belief, pool.shape, criterion, pending)
    scores, status = run(score_kernel, shared, (pool,), per_row=True)
    status.report(name="pending")
    return scores


def select(
    belief: Belief,
    pool: Any,
    k: int,
    *,
    criterion: Any = Variance(),
    pending: Any = None,
    mask: Any = None,
    replace: bool = False,
) -> Selection:
    """Pick k rows of the pool greedily: each has the best score given the belief, `pending` and the picks before it.

    `mask` is True where a row is eligible. With `replace` a row may be picked again. Scores that are equal to
    rounding go to the lowest index. Under jit, k and `replace` are static.

    >>> model = jlr.Model(jlr.basis.Identity(), alpha=1.0, beta=100.0)
    >>> jlr.select(model, [[3.0, 0.0], [3.0, 0.0], [0.0, 1.0]], 2).indices.tolist()
    [0, 2]
    """
    pool = as_inputs(pool, "pool")
    shared, mask = check_arguments(belief, pool.shape, criterion, pending), as_mask(mask, len(pool))
    k = check_k(k, len(pool), mask, replace)
    selection, status = run(_select, shared, (pool, mask), k=k, repeats=bool(replace))
    status.report(name="pending", k=k)
    return selection


def check_arguments(belief: Belief, shape: tuple[int, ...], criterion: Any, pending: Any) -> tuple[Any, ...]:
    """Return the belief, the criterion and the pending inputs, ready for a kernel."""
    check_belief(belief)
    if shape[0] == 0:
        raise ValueError("The pool is empty. Expected at least one candidate row.")
    if isinstance(criterion, IOptimal):
        as_matching_inputs(criterion.targets, "targets", shape[1])
    elif isinstance(criterion, Coverage):
        criterion = replace(criterion, labelled=as_matching_inputs(criterion.labelled, "labelled", shape[1]))
    elif not isinstance(criterion, Variance | DOptimal | AOptimal):
        if not callable(criterion) or isinstance(criterion, type):
            raise TypeError(
                f"Expected a criterion such as criteria.Variance(), or a callable (posterior, x); got {criterion!r}."
            )
        criterion = as_pytree_callable(criterion)
    return belief, criterion, as_matching_inputs(pending, "pending", shape[1])


def as_mask(mask: Any, n: int) -> Any:
    if mask is None:
        return None
    mask = jnp.asarray(mask) if isinstance(mask, jax.Array) or is_traced(mask) else np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"Expected a boolean mask, True where a row is eligible; got dtype {mask.dtype}.")
    if mask.shape != (n,):
        raise ValueError(f"Expected a mask of shape ({n},), one entry per row of the pool; got {mask.shape}.")
    return mask


def check_k(k: Any, n: int, mask: Any, repeats: bool) -> int:
    """Refuse at once a k that no mask could satisfy."""
    k = as_count(k, "k")
    if k > n and not repeats:
        eligible = n if mask is None or is_traced(mask) or is_traced(count := mask.sum()) else int(count)
        raise ValueError(TOO_FEW_ROWS.format(k=k, detail=eligible))
    return k


def current_posterior(belief: Belief, pending: Array | None, n_inputs: int, dtype: Any) -> tuple[Posterior, Status]:
    """The belief as a Posterior, after observing the pending inputs with their predicted labels."""
    model, weights = model_of(belief), weights_for(belief, n_inputs, dtype)
    if pending is None:
        factor, status = weights.proper()
    else:
        penalty = replace(weights, mean=jnp.zeros_like(weights.diagonal)).penalty(1)
        solution = solve(
            featurizer(model.basis, dtype), Data(pending, jnp.zeros(len(pending), dtype), None), penalty, ()
        )
        status = weights.status.flag(
            solution.status.fault == int(Fault.DATA_ROW), Fault.INPUT_ROW, solution.status.detail
        )
        factor, status = solution.factor * jnp.sqrt(weights.beta), status.then(solution.status)
    return Posterior(replace(model, beta=weights.beta), weights.mean, factor, status.ok), status


def prepare(
    belief: Belief, criterion: Any, pending: Array | None, x: Array, mask: Array | None, axes: Axes
) -> tuple[Posterior, Pool, Status]:
    dtype, model = dtype_of(belief, x), model_of(belief)
    if isinstance(criterion, Coverage):
        # Only the basis matters, so a flat prior is no fault.
        weights = weights_for(belief, x.shape[1], dtype)
        status, unused = weights.status, jnp.eye(len(weights.mean), dtype=dtype)
        posterior = Posterior(replace(model, beta=weights.beta), weights.mean, unused, status.ok)
    else:
        posterior, status = current_posterior(belief, pending, x.shape[1], dtype)
    eligible = jnp.ones(len(x), bool) if mask is None else mask
    return posterior, Pool(x, eligible, model.basis, len(posterior.mean), dtype, axes), status


def first_centres(criterion: Coverage, pending: Array | None, dtype: Any) -> Array | None:
    given = [x.astype(dtype) for x in (criterion.labelled, pending) if x is not None]
    return jnp.concatenate(given) if given else None


def in_units_of(criterion: Any, scores: Array, beta: Array) -> Array:
    """DOptimal ranks by variance, and reports information."""
    return jnp.log1p(beta * scores) / 2 if isinstance(criterion, DOptimal) else scores


def score_kernel(
    belief: Belief, criterion: Any, pending: Array | None, x: Array, *, axes: Axes
) -> tuple[Array, Status]:
    posterior, pool, status = prepare(belief, criterion, pending, x, None, axes)
    if isinstance(criterion, Variance | DOptimal):
        scores = variances(pool, invert(posterior.factor))
        sound = pool.check(scores)
    elif isinstance(criterion, AOptimal | IOptimal):
        anchor, sound = anchor_at(pool, posterior.factor, criterion)
        scores = anchor.terms.scores(posterior.model.beta)
    elif isinstance(criterion, Coverage):
        clusters, _, sound = first_clusters(pool, first_centres(criterion, pending, pool.dtype))
        scores = clusters.distance
    else:
        x, rows_sound = usable_inputs(pool)
        scores, sound = custom_scores(criterion, posterior, x, pool, pool.eligible)
        sound = rows_sound.then(sound)
    status = status.then(sound)
    return status.poison(in_units_of(criterion, scores, posterior.model.beta)), status


def no_picks(k: int, posterior: Posterior) -> Picks:
    if k * (m := len(posterior.mean)) > MAX_PICK_ENTRIES:
        raise ValueError(
            f"k × features is {k:,} × {m:,}; the limit is {MAX_PICK_ENTRIES:,}. Select in several batches."
        )
    return Picks.none(k, posterior.factor, posterior.model.beta)


def finish(criterion: Any, picks: Picks, status: Status) -> tuple[Selection, Status]:
    status = status.then(factor_status(picks.factor))
    scores = status.poison(in_units_of(criterion, picks.scores, picks.beta))
    return Selection(jnp.where(status.ok, picks.indices, -1), scores, status.ok), status


def _select(*arguments: Any, axes: Axes, k: int, repeats: bool) -> tuple[Selection, Status]:
    # Picks have no derivative. Stopping it here lets select sit inside a function that is differentiated.
    belief, criterion, pending, x, mask = lax.stop_gradient(arguments)
    posterior, pool, status = prepare(belief, criterion, pending, x, mask, axes)
    eligible = total(pool.eligible.sum(dtype=jnp.int32), axes)
    status = status.flag(eligible < (min(k, 1) if repeats else k), Fault.TOO_FEW_ROWS, eligible)
    picks = no_picks(k, posterior)
    if k == 0:
        return finish(criterion, picks, status)
    if isinstance(criterion, Variance | DOptimal):
        picks, status = select_by_variance(pool, picks, status, repeats)
    elif isinstance(criterion, AOptimal | IOptimal):
        picks, status = select_by_trace(pool, picks, status, repeats, criterion)
    elif isinstance(criterion, Coverage):
        picks, status = select_by_coverage(pool, picks, status, repeats, first_centres(criterion, pending, pool.dtype))
    else:
        x, sound = usable_inputs(pool)
        picks, status = select_by_custom(pool, picks, status.then(sound), repeats, criterion, posterior, x)
    return finish(criterion, picks, status)
