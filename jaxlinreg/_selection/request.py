"""Check the arguments of `score` and `select`, wherever the pool is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_array, as_count, as_parameter, is_traced, padded_size
from .._arrays.padding import first_rows, padded, real_row_mask, worth_padding
from .._arrays.sources import Source
from .._components.component import contains
from .._components.reading import read_like
from .._inference.beliefs import Belief, Separate, SingleBelief, component_of, model_of, one_output, view_of
from .._inference.precision import refuse_float32_inputs
from .._runtime.devices import is_sharded
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.pytree import pytree, replace
from .._runtime.status import QUOTA, TOO_FEW_ROWS, Status
from .._runtime.target import is_staging
from .._runtime.types import ArrayLike, Table
from ..basis import Matern
from ..criteria import AOptimal, Constrained, Criterion, DOptimal, Feasibility, IOptimal, Variance
from ..criteria._core import CriterionLike, as_criterion, innermost
from ..criteria._limits import Condition
from ..criteria._outputs import WithEveryMean, is_users_score
from ..kernels._inducing import Inducing
from ..tables._cells import factorised
from .centers import over_weights
from .engine import Selection, method_for, method_of
from .job import Job, Pending
from .methods.dense_process import DENSE_ROWS
from .plan import FEW_PICKS

UNDERIVED_SCORES = (
    "The scores of picks have no derivative. Differentiate jaxlinreg.score at the picks, with the earlier ones as "
    "pending, or wrap the scores in jax.lax.stop_gradient."
)


@pytree
class PerRow:
    """The arrays that run over the pool's rows."""

    mask: Array | None = None
    cost: Array | None = None
    noise_scale: Array | None = None
    group: Array | None = None

    @classmethod
    def of(
        cls,
        pool: Table,
        n: int,
        mask: ArrayLike | None = None,
        cost: ArrayLike | None = None,
        noise_scale: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> "PerRow":
        return cls(
            mask=_as_mask(aligned_by_index(mask, "mask", pool, "pool"), n),
            cost=_as_numbers(aligned_by_index(cost, "cost", pool, "pool"), n, "cost"),
            noise_scale=_as_numbers(aligned_by_index(noise_scale, "noise_scale", pool, "pool"), n, "noise_scale"),
            group=_as_groups(aligned_by_index(groups, "groups", pool, "pool"), n),
        )


def as_job(
    belief: Belief,
    pool: Array | Source,
    criterion: CriterionLike,
    pending: Table | None,
    mask: Array | None = None,
    k: int = 1,
) -> Job:
    """`mask` and `k` say where, and how densely, a process that is turned into weights needs its centres."""
    if pool.shape[0] == 0:
        raise ValueError("The pool is empty. Expected at least one candidate row.")
    rule, requiring = _unwrapped(as_criterion(criterion))
    if rule.output is not None or rule.needs_one_output:
        belief = one_output(belief, rule.output, type(innermost(rule)).__name__)

    def read(table: Table | None, name: str) -> Array | None:
        refuse_float32_inputs((belief,), table, name)
        return read_like(component_of(belief), table, name, pool.shape)

    rule = rule.with_inputs_read(read)
    outputs: tuple[SingleBelief, ...] = (
        (one_output(belief, belief.lead, ""),) if isinstance(belief, Separate) else (belief,)
    )
    if isinstance(belief, Separate) and method_for(rule).serves_all_outputs:
        outputs = belief.outputs
    pending_rows = read(pending, "pending")
    if _needs_weights(rule, pool.shape[0]) or not all(model_of(output).has_kernel for output in outputs):
        n_picks = as_count(k, "k") + (0 if pending_rows is None else len(pending_rows))
        targets = getattr(rule, "targets", None) if rule.greedy_method == "trace" else None
        outputs = over_weights(outputs, pool, mask, targets, n_picks)
    if isinstance(belief, Separate) and is_users_score(rule):
        rule = WithEveryMean.of(rule, belief)
    beliefs = tuple(map(view_of, outputs))
    chance = Feasibility(requiring).with_inputs_read(read) if requiring else None
    return Job(beliefs, rule, _as_pending(pending_rows, beliefs), chance)


def _unwrapped(criterion: Criterion) -> tuple[Criterion, tuple[Condition, ...]]:
    """A criterion that has no `score` cannot be wrapped, so the engine weights its rows."""
    if not isinstance(criterion, Constrained) or innermost(criterion).greedy_method == "bounds":
        return criterion, ()
    inner, requiring = _unwrapped(criterion.criterion)
    if reason := method_for(inner).refuses_costs:
        raise ValueError(f"{type(inner).__name__} cannot be Constrained: {reason}. Use mask= instead.")
    return inner, (*requiring, *criterion.requiring)


def _needs_weights(criterion: Criterion, n_rows: int) -> bool:
    if criterion.greedy_method != "trace" or not hasattr(criterion, "targets"):
        return criterion.greedy_method in ("trace", "draws")
    return max(n_rows, 0 if criterion.targets is None else len(criterion.targets)) > DENSE_ROWS


def _as_pending(x: Array | None, beliefs: object) -> Pending | None:
    if x is None:
        return None
    if worth_padding(x, beliefs):
        return Pending(padded(x), real_row_mask(len(x)))
    return Pending(x, jax.device_put(np.ones(len(x), bool)))


def with_limits(
    job: Job, n: int, k: int, per_row: PerRow, repeats: bool, budget: ArrayLike | None, per_group: int | None
) -> Job:
    """The job for `select`."""
    if per_row.cost is not None and (reason := method_of(job).refuses_costs):
        raise ValueError(f"{type(job.criterion).__name__} takes no cost or budget: {reason}.")
    k = as_count(k, "k")
    limit, quota = checked_limits(n, k, per_row, repeats, budget, per_group)
    # Nearby numbers of picks share a program.
    room = k
    if k and method_of(job).pads_picks and not is_staging():
        is_few = k <= FEW_PICKS and job.belief.model.has_kernel and n <= DENSE_ROWS
        room = FEW_PICKS if is_few else padded_size(k)
    return replace(job, budget=limit, per_group=quota, most=k, k=room, repeats=bool(repeats))


def checked_limits(
    n: int, k: int, per_row: PerRow, repeats: bool, budget: ArrayLike | None, per_group: int | None
) -> tuple[Array | None, Array | None]:
    """The budget and the quota. Whatever can be seen to rule out k picks is an error here, before any pass."""
    if budget is not None and per_row.cost is None:
        raise ValueError("A budget needs cost=, with one cost for each row of the pool.")
    if (per_group is None) != (per_row.group is None):
        raise ValueError("Expected both groups and per_group, or neither.")
    limit = None if budget is None else as_parameter(budget, "budget", ndim=(0,), must_be="zero or positive")
    if per_group is not None and not is_traced(per_group):
        per_group = min(as_count(per_group, "per_group", 1), max(k, 1))
    if limit is None:
        _require_enough(n, k, per_row, repeats, per_group)
    return limit, None if per_group is None else jnp.asarray(per_group, jnp.int32)


def _require_enough(n: int, k: int, per_row: PerRow, repeats: bool, per_group: int | None) -> None:
    is_known = not is_traced((per_row, per_group)) and not is_sharded(per_row)
    eligible = np.ones(n, bool) if per_row.mask is None or not is_known else np.asarray(per_row.mask)
    if not repeats and k > (count := int(eligible.sum())):
        raise ValueError(TOO_FEW_ROWS.format(k=k, detail=count))
    if per_group is not None and is_known:
        sizes = np.unique(np.asarray(per_row.group)[eligible], return_counts=True)[1]
        if k > (most := int((per_group * (sizes > 0) if repeats else sizes.clip(max=per_group)).sum())):
            raise ValueError(QUOTA.format(k=k, detail=most))


def delivered(job: Job, per_row: PerRow, selection: Selection, status: Status) -> Selection:
    """Raise any fault, and cut the arrays to the picks that the budget paid for."""
    status.report(name="pending", k=job.most)
    if is_traced(selection):
        return selection
    if job.budget is not None or job.most < job.k:
        indices, scores = first_rows((selection.indices, selection.scores), int(selection.count))
        selection = replace(selection, indices=indices, scores=scores)
    job.criterion.review_picks(selection.scores, per_row.cost is not None)
    return selection


def budget_with_tolerance(budget: np.ndarray, cost: np.ndarray | None) -> float:
    """The budget in float64, with room for the rounding that it and the costs came with. Whole numbers have none."""
    rounded = [each for each in (budget, cost) if each is not None and each.dtype.kind == "f" and (each % 1).any()]
    return float(budget) * (
        1 + 64 * 2.0**-52 + 4 * max((float(np.finfo(each.dtype).eps) for each in rounded), default=0)
    )


class BatchWarning(AssumptionWarning):
    """There are more picks than the model has features."""


def warn_if_batch_outgrows_model(job: Job, n: int) -> None:
    """Picks to learn use up the few waves that stand for all that the centres leave out, and then crowd."""
    mean = getattr(job.belief, "mean", None)
    is_for_learning = type(job.criterion) in (Variance, DOptimal, AOptimal, IOptimal)
    if not is_for_learning or mean is None or is_staging() or job.budget is not None:
        return
    has_waves = contains(job.belief.model.basis, lambda part: isinstance(part, Matern | Inducing))
    if job.most > len(mean) and n > 2 * job.most and has_waves:
        warn(
            f"These are {job.most:,} picks for a model with {len(mean):,} features. So many can teach less than random "
            "rows do. jaxlinreg.suggest has no such limit.",
            BatchWarning,
        )


def _check_length(shape: tuple[int, ...], n: int, name: str) -> None:
    if shape != (n,):
        raise ValueError(f"Expected {name} of shape ({n},), one entry per row of the pool; got {shape}.")


def _as_mask(mask: ArrayLike | None, n: int) -> Array | None:
    if mask is None:
        return None
    array = jnp.asarray(mask) if isinstance(mask, jax.Array) or is_traced(mask) else np.asarray(mask)
    if array.dtype != bool:
        raise TypeError(f"Expected a boolean mask, True where a row is eligible; got dtype {array.dtype}.")
    _check_length(array.shape, n, "a mask")
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _as_numbers(values: ArrayLike | None, n: int, name: str) -> Array | None:
    if values is None:
        return None
    array = as_array(values, name)
    _check_length(array.shape or (n,), n, name)
    return array if array.ndim else jnp.broadcast_to(array, (n,))


def _as_groups(groups: ArrayLike | None, n: int) -> Array | None:
    if groups is None:
        return None
    _check_length(np.shape(groups), n, "groups")
    if isinstance(groups, jax.Array) and (is_traced(groups) or groups.dtype == np.int32):
        if not jnp.issubdtype(groups.dtype, jnp.integer):
            raise TypeError(f"Expected integers for groups under jit; got dtype {groups.dtype}.")
        return groups.astype(jnp.int32)
    names, positions = factorised(groups)
    if "" in names:
        raise ValueError(f"Row {(positions == names.index('')).argmax()} has no group. Give every row one.")
    return jax.device_put(positions.astype(np.int32))
