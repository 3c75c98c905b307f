"""score and select: check the arguments, and run the engine on a pool in memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._regression.beliefs import Belief, Weights, dtype_of, one_output, packed, weights_for, work_of
from .._runtime.devices import Axes, row_numbers, run
from .._runtime.inputs import as_array, as_count, as_parameter, is_traced
from .._runtime.padding import first_rows, padded, real_rows, worth_padding
from .._runtime.pytree import replace
from .._runtime.status import TOO_FEW_ROWS, Status
from .._runtime.types import ArrayLike
from ..criteria import Variance
from ..criteria._core import CriterionLike, as_criterion
from .engine import Selection, scores_of, selection_of
from .job import Job, Pending
from .pool import Facts, HeldPool, Space


def score(
    belief: Belief,
    pool: ArrayLike,
    *,
    criterion: CriterionLike = Variance(),
    pending: ArrayLike | None = None,
    noise_scale: ArrayLike | None = None,
) -> Array:
    """Score each row of the pool as the next to label. Returns (n,).

    Args:
        belief: a Model or a Posterior.
        pool: the candidates' inputs, (n, d) or (n,).
        criterion: a `criteria.Criterion`, or a function (posterior, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d).
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
    """
    x = packed(belief).basis._read(pool, "pool")
    job = as_job(belief, x.shape, criterion, pending)
    real, rows = _padded_pool(job, x, None, None, as_per_row(noise_scale, len(x), "noise_scale"))
    scores, status = run(_score, (job, real), rows, per_row=True, work=work_of(job.belief, x))
    status.report(name="pending")
    return first_rows(scores, len(x))


def select(
    belief: Belief,
    pool: ArrayLike,
    k: int,
    *,
    criterion: CriterionLike = Variance(),
    pending: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    replace: bool = False,
    noise_scale: ArrayLike | None = None,
    cost: ArrayLike | None = None,
    budget: ArrayLike | None = None,
) -> Selection:
    """Pick k rows of the pool greedily: each has the best score given the belief, `pending` and the picks before it.

    Scores that are equal to rounding go to the lowest index.

    Args:
        belief: a Model or a Posterior.
        pool: the candidates' inputs, (n, d) or (n,).
        k: the number of picks, or with a budget the most. It is static under jit.
        criterion: a `criteria.Criterion`, or a function (posterior, x) -> (n,).
        pending: inputs whose labels have not come yet, (p, d). They count as earlier picks.
        mask: True where a row is eligible, (n,).
        replace: whether a row may be picked again. It is static under jit.
        noise_scale: row i's label would have noise variance noise_scale[i] / β, (n,).
        cost: what each row costs, (n,). Picks then go by score per cost.
        budget: the most to spend, a scalar. Each pick is the best that still fits.

    >>> model = jlr.Model(jlr.basis.Identity(), alpha=1.0, beta=100.0)
    >>> jlr.select(model, [[3.0, 0.0], [3.0, 0.0], [0.0, 1.0]], 2).indices.tolist()
    [0, 2]
    """
    x = packed(belief).basis._read(pool, "pool")
    job = as_job(belief, x.shape, criterion, pending)
    job, *per_row = with_request(job, len(x), k, mask, replace, noise_scale, cost, budget)
    return select_held(job, x, *per_row)


def select_held(job: Job, x: Array, *per_row: Array | None) -> Selection:
    real, rows = _padded_pool(job, x, *per_row)
    return delivered(job, per_row[1], *run(_select, (job, real), rows, work=work_of(job.belief, x, picks=job.k)))


def _padded_pool(job: Job, x: Array, mask: Array | None, *others: object) -> tuple[np.int32 | None, tuple[object, ...]]:
    """The number of real rows if some are padding, and the arrays over rows."""
    if not (job.criterion._pool_may_be_padded and worth_padding(x, job, mask, others)):
        return None, (x, mask, *others)
    return np.int32(len(x)), (padded(x), real_rows(len(x)) if mask is None else padded(mask, False), *padded(others))


def as_job(belief: Belief, shape: tuple[int, ...], criterion: CriterionLike, pending: ArrayLike | None) -> Job:
    if shape[0] == 0:
        raise ValueError("The pool is empty. Expected at least one candidate row.")
    rule = as_criterion(criterion)
    if rule.output is not None or rule._needs_one_output:
        belief = one_output(belief, rule.output, type(rule).__name__)
    state = packed(belief)
    waiting = state.basis._read_like(pending, "pending", shape)
    waiting_rows = None if waiting is None else Pending(waiting, jax.device_put(np.ones(len(waiting), bool)))
    if waiting is not None and worth_padding(waiting, state):
        waiting_rows = Pending(padded(waiting), real_rows(len(waiting)))
    return Job(state, rule._checked(state, shape), waiting_rows, None, 0, False)


def with_request(
    job: Job,
    n: int,
    k: int,
    mask: ArrayLike | None,
    repeats: bool,
    noise_scale: ArrayLike | None,
    cost: ArrayLike | None,
    budget: ArrayLike | None,
) -> tuple[Job, Array | None, Array | None, Array | None]:
    """The job for `select`, and the mask, the costs and the noise scales."""
    k, eligible = as_count(k, "k"), _as_mask(mask, n)
    if budget is not None and cost is None:
        raise ValueError("A budget needs cost=, with one cost for each row of the pool.")
    if cost is not None and job.criterion._refuses_costs:
        raise ValueError(f"{type(job.criterion).__name__} takes no cost or budget: {job.criterion._refuses_costs}.")
    if k > n and not repeats and budget is None:  # no mask could satisfy it
        count = n if eligible is None or is_traced(eligible) or is_traced(total := eligible.sum()) else int(total)
        raise ValueError(TOO_FEW_ROWS.format(k=k, detail=count))
    limit = None if budget is None else as_parameter(budget, "budget", ndim=(0,), must_be="zero or positive")
    job = replace(job, budget=limit, k=k, repeats=bool(repeats))
    return job, eligible, as_per_row(cost, n, "cost"), as_per_row(noise_scale, n, "noise_scale")


def delivered(job: Job, cost: object, selection: Selection, status: Status) -> Selection:
    """Raise any fault, and cut the arrays to the picks that the budget paid for."""
    status.report(name="pending", k=job.k)
    if is_traced(selection):
        return selection
    job.criterion._review(selection.scores, cost is not None)
    if job.budget is None:
        return selection
    indices, scores = first_rows((selection.indices, selection.scores), int(selection.count))
    return replace(selection, indices=indices, scores=scores)


def _as_mask(mask: ArrayLike | None, n: int) -> Array | None:
    if mask is None:
        return None
    array = jnp.asarray(mask) if isinstance(mask, jax.Array) or is_traced(mask) else np.asarray(mask)
    if array.dtype != bool:
        raise TypeError(f"Expected a boolean mask, True where a row is eligible; got dtype {array.dtype}.")
    if array.shape != (n,):
        raise ValueError(f"Expected a mask of shape ({n},), one entry per row of the pool; got {array.shape}.")
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def as_per_row(values: ArrayLike | None, n: int, name: str) -> Array | None:
    if values is None:
        return None
    if (array := as_array(values, name)).shape not in ((n,), ()):
        raise ValueError(f"Expected {name} of shape ({n},), one entry per row of the pool; got {array.shape}.")
    return array if array.ndim else jnp.broadcast_to(array, (n,))


def weights_and_space(job: Job, x: Array, *, axes: Axes) -> tuple[Weights, Space]:
    """The belief and its features, for a pool with rows like these."""
    dtype = dtype_of(job.belief, x)
    weights = weights_for(job.belief, x, dtype)
    return weights, Space(job.belief.basis._prepared(dtype), len(weights.mean), dtype)


def _held(
    job: Job,
    real: Array | None,
    x: Array,
    mask: Array | None,
    cost: Array | None,
    noise_scale: Array | None,
    axes: Axes,
) -> tuple[Job, Weights, HeldPool, Facts]:
    weights, space = weights_and_space(job, x, axes=axes)
    facts = Facts(row_numbers(len(x), axes), jnp.ones(len(x), bool) if mask is None else mask, cost, noise_scale)
    return job, weights, HeldPool(x, space, axes, real).kept_if_small(), facts


def _score(*arguments: Any, axes: Axes) -> tuple[Array, Status]:
    return scores_of(*_held(*arguments, axes=axes))  # type: ignore[misc]


def _select(*arguments: Any, axes: Axes) -> tuple[Selection, Status]:
    # Picks have no derivative. Stopping it here lets select sit inside a function that is differentiated.
    return selection_of(*_held(*lax.stop_gradient(arguments), axes=axes))  # type: ignore[misc]
