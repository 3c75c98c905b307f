"""Turn the arguments of `score`, `select` and `propose` into a checked `SelectionJob`, and deliver a selection.

A *job* holds the beliefs, the criterion, its greedy method and the limits on the batch's size, but not the candidates.
A belief is *over weights* if it is a Gaussian over a basis's weights, and not a Gaussian process.

All of this happens before or after the compiled functions (*programs*), and is the same wherever the pool is.

A row is *eligible* if the caller's mask allows it to be picked. The *quota* is `per_group`, the most picks from one
group, and `repeats` is `select`'s `replace`. *Requirements* are the constraints of a `Constrained` criterion. A
`Separate` is a belief with an independent model for each of several *outputs*, or predicted quantities. A
belief's *view* is its form inside a program. *Targets* are the inputs whose variance `IOptimal` lowers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_array, as_count, as_parameter, is_traced
from .._arrays.padding import first_rows, padded, real_row_mask, worth_padding
from .._arrays.sources import Source
from .._components.component import contains
from .._components.reading import read_optional_inputs
from .._inference.beliefs import Belief, Separate, SingleBelief, component_of, model_of, one_output, view_of
from .._inference.precision import refuse_float32_inputs
from .._inference.view import BeliefView
from .._runtime.devices import is_sharded
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.processor import is_staging
from .._runtime.pytree import pytree, replace
from .._runtime.status import QUOTA, TOO_FEW_ROWS, Status
from .._runtime.types import ArrayLike, Table
from ..basis import Matern
from ..criteria import AOptimal, Constrained, Criterion, DOptimal, Feasibility, IOptimal, Variance
from ..criteria._core import CriterionLike, as_criterion, has_row_score, innermost
from ..criteria._limits import Constraint
from ..criteria._outputs import WithEveryMean, has_user_score
from ..kernels._inducing import Inducing
from ..tables._cells import factorise
from .beliefs.representations import OVER_KERNEL, OVER_WEIGHTS
from .centers import as_beliefs_over_weights
from .engine import Selection, method_for
from .job import Pending, Representation, SelectionJob

#: The error for a derivative of the picks' scores.
SCORES_HAVE_NO_DERIVATIVE = (
    "The scores of picks have no derivative. Differentiate jaxlinreg.score at the picks, with the earlier ones as "
    "pending, or wrap the scores in jax.lax.stop_gradient."
)


@pytree
class PerRowArguments:
    """The caller's arguments that have one entry for each row of the pool. Each has the shape (n,), or is None.

    Attributes:
        mask: True where a row is eligible.
        cost: what each row costs.
        noise_scale: its label's noise variance, as a multiple of the model's noise variance, 1/β.
        group: the number of its group, as a 32-bit integer.
    """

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
    ) -> "PerRowArguments":
        """Check the arguments' shapes and types, for a pool of n rows. A Series is aligned to the pool's index."""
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
) -> SelectionJob:
    """Return the job of scoring this pool, with its greedy method chosen. `with_pick_limits` adds the picks.

    `mask` and `k` matter only if a belief with a kernel must be turned into one over weights. They decide which rows,
    and how many, become the centres of its Nyström features.
    """
    if pool.shape[0] == 0:
        raise ValueError("The pool is empty. Expected at least one candidate row.")
    criterion, requirements = _split_off_requirements(as_criterion(criterion))
    if criterion.output is not None or criterion.needs_one_output:
        unwrapped = innermost(criterion)
        belief = one_output(belief, criterion.output, caller=type(unwrapped).__name__)

    def read(table: Table | None, name: str) -> Array | None:
        refuse_float32_inputs((belief,), table, name)
        return read_optional_inputs(component_of(belief), table, name, pool.shape)

    # A criterion may hold tables of its own, such as targets, which must become arrays too.
    criterion = criterion.with_inputs_read(read)
    beliefs = _outputs_guiding_picks(belief, criterion)
    pending_rows = read(pending, "pending")
    representation = _choose_representation(beliefs, criterion, pool.shape[0])
    if representation is OVER_WEIGHTS:
        n_pending = 0 if pending_rows is None else len(pending_rows)
        targets = method_for(criterion).targets(criterion)
        beliefs = as_beliefs_over_weights(beliefs, pool, mask, targets, as_count(k, "k") + n_pending)
    if isinstance(belief, Separate) and has_user_score(criterion):
        # Only one output's covariance guides the picks, but a user's `score` is given the means of them all.
        criterion = WithEveryMean.of(criterion, belief)
    views = tuple(map(view_of, beliefs))
    feasibility = Feasibility(requirements).with_inputs_read(read) if requirements else None
    method = method_for(criterion, representation)
    return SelectionJob(views, criterion, _as_pending(pending_rows, views), feasibility, representation, method)


def _split_off_requirements(criterion: Criterion) -> tuple[Criterion, tuple[Constraint, ...]]:
    """Unwrap a `Constrained` whose inner criterion has no `score` method. Return the inner one and the requirements.

    `Constrained` works by changing the `score` method. Without that method, the greedy method computes the scores, and
    the engine scales each by a multiplier, as it would for a cost. So this raises if the greedy method refuses costs.
    Any other criterion comes back as it is, with no requirements.
    """
    if not isinstance(criterion, Constrained) or has_row_score(criterion):
        return criterion, ()
    inner, inner_requirements = _split_off_requirements(criterion.criterion)
    if reason := method_for(inner).reason_to_refuse_costs:
        raise ValueError(f"{type(inner).__name__} cannot be Constrained: {reason}. Use mask= instead.")
    return inner, (*inner_requirements, *criterion.requiring)


def _outputs_guiding_picks(belief: Belief, criterion: Criterion) -> tuple[SingleBelief, ...]:
    """Return the beliefs whose covariance guides the picks.

    For a `Separate` that is every output if the criterion's method serves several, and otherwise the one output
    that its `lead` names. Any other belief is returned alone.
    """
    if not isinstance(belief, Separate):
        return (belief,)
    if method_for(criterion).serves_all_outputs:
        return belief.outputs
    return (one_output(belief, belief.lead, caller=""),)


def _choose_representation(beliefs: tuple[SingleBelief, ...], criterion: Criterion, n_rows: int) -> Representation:
    """Choose kernels if every belief has one and the method can use them for this many rows, and otherwise weights."""
    method = method_for(criterion, OVER_KERNEL)
    can_use_kernels = all(
        model.has_kernel and not method.needs_weights(criterion, model, n_rows) for model in map(model_of, beliefs)
    )
    return OVER_KERNEL if can_use_kernels else OVER_WEIGHTS


def _as_pending(x: Array | None, views: tuple[BeliefView, ...]) -> Pending | None:
    """Return the pending rows, padded where that lets nearby numbers of them share a program."""
    if x is None:
        return None
    if worth_padding(x, views):
        return Pending(padded(x), is_real=real_row_mask(len(x)))
    return Pending(x, is_real=jax.device_put(np.ones(len(x), bool)))


def with_pick_limits(
    job: SelectionJob,
    n: int,
    k: int,
    per_row: PerRowArguments,
    repeats: bool,
    budget: ArrayLike | None,
    per_group: int | None,
) -> SelectionJob:
    """Return the job of making k picks from a pool of n rows, within any budget and quota."""
    reason = job.method.reason_to_refuse_costs
    if per_row.cost is not None and reason:
        raise ValueError(f"{type(job.criterion).__name__} takes no cost or budget: {reason}.")
    k = as_count(k, "k")
    checked_budget, quota = checked_limits(n, k, per_row, repeats, budget, per_group)
    capacity = k
    # Outside JAX's transformations, round the capacity up, so that nearby numbers of picks share a program.
    if k > 0 and job.method.can_pad_picks and not is_staging():
        capacity = job.representation.capacity_for(k, n)
    return replace(job, budget=checked_budget, per_group=quota, n_wanted=k, capacity=capacity, repeats=bool(repeats))


def checked_limits(
    n: int, k: int, per_row: PerRowArguments, repeats: bool, budget: ArrayLike | None, per_group: int | None
) -> tuple[Array | None, Array | None]:
    """Return the budget and the quota as arrays. Without a budget, raise if the mask or the quota rules out k picks."""
    if budget is not None and per_row.cost is None:
        raise ValueError("A budget needs cost=, with one cost for each row of the pool.")
    if (per_group is None) != (per_row.group is None):
        raise ValueError("Expected both groups and per_group, or neither.")
    checked_budget = None if budget is None else as_parameter(budget, "budget", ndim=(0,), must_be="zero or positive")
    if per_group is not None and not is_traced(per_group):
        per_group = min(as_count(per_group, "per_group", minimum=1), max(k, 1))
    if checked_budget is None:
        _require_enough_rows(n, k, per_row, repeats, per_group)
    quota = None if per_group is None else jnp.asarray(per_group, jnp.int32)
    return checked_budget, quota


def _require_enough_rows(n: int, k: int, per_row: PerRowArguments, repeats: bool, per_group: int | None) -> None:
    """Raise if the mask or the quota allows fewer than k picks. Traced or sharded arrays are checked in the program."""
    can_check_on_host = not is_traced((per_row, per_group)) and not is_sharded(per_row)
    eligible = np.asarray(per_row.mask) if per_row.mask is not None and can_check_on_host else np.ones(n, bool)
    if not repeats:
        n_eligible = int(eligible.sum())
        if k > n_eligible:
            raise ValueError(TOO_FEW_ROWS.format(k=k, detail=n_eligible))
    if per_group is not None and can_check_on_host:
        _, group_sizes = np.unique(np.asarray(per_row.group)[eligible], return_counts=True)
        n_allowed = int(per_group * len(group_sizes) if repeats else group_sizes.clip(max=per_group).sum())
        if k > n_allowed:
            raise ValueError(QUOTA.format(k=k, detail=n_allowed))


def deliver(job: SelectionJob, per_row: PerRowArguments, selection: Selection, status: Status) -> Selection:
    """Report any fault, cut the arrays to the picks that were made, and let the criterion warn about them.

    Under jit or vmap none of that is possible, and the selection is returned as it is.
    """
    # `name` is the argument that an error blames for a bad input row. A bad row of the pool is another kind of Fault.
    status.report(name="pending", k=job.n_wanted)
    if is_traced(selection):
        return selection
    if job.budget is not None or job.n_wanted < job.capacity:
        indices, scores = first_rows((selection.indices, selection.scores), int(selection.count))
        selection = replace(selection, indices=indices, scores=scores)
    has_costs = per_row.cost is not None
    job.criterion.review_picks(selection.scores, has_costs)
    return selection


def budget_with_tolerance(budget: np.ndarray, cost: np.ndarray | None) -> float:
    """Return the budget in float64, raised by a tolerance for rounding.

    The tolerance covers a float64 sum of costs, and the rounding of the budget and the costs to their own float types.
    """
    rounding = max(_relative_rounding(budget), _relative_rounding(cost))
    float64_epsilon = 2.0**-52
    return float(budget) * (1 + 64 * float64_epsilon + 4 * rounding)  # Both multiples are empirical.


def _relative_rounding(values: np.ndarray | None) -> float:
    """Return the machine epsilon of the values' type, or 0 for None or whole numbers, which are taken as exact."""
    if values is None or values.dtype.kind != "f" or not (values % 1).any():
        return 0
    return float(np.finfo(values.dtype).eps)


class BatchWarning(AssumptionWarning):
    """There are more picks than the model has features."""


def warn_if_batch_outgrows_model(job: SelectionJob, n: int) -> None:
    """Warn if a variance-reducing criterion makes more picks than a basis that approximates a kernel has features.

    Such a basis has a few random Fourier features, which stand for all the variance that its centres leave out. A large
    batch uses them up, and its later picks then crowd together. There is no warning under jit, with a budget, or if the
    picks are at least half of the pool's n rows.
    """
    weights_mean = getattr(job.view, "mean", None)  # Only a posterior over weights has one.
    reduces_variance = type(job.criterion) in (Variance, DOptimal, AOptimal, IOptimal)
    if not reduces_variance or weights_mean is None or is_staging() or job.budget is not None:
        return
    n_features = len(weights_mean)
    approximates_kernel = contains(job.view.model.basis, lambda part: isinstance(part, Matern | Inducing))
    if job.n_wanted > n_features and n > 2 * job.n_wanted and approximates_kernel:
        warn(
            f"These are {job.n_wanted:,} picks for a model with {n_features:,} features. So many can teach less than "
            "random rows do. jaxlinreg.suggest has no such limit.",
            BatchWarning,
        )


def _check_length(shape: tuple[int, ...], n: int, name: str) -> None:
    """Raise unless this is the shape of one entry for each of n rows."""
    if shape != (n,):
        raise ValueError(f"Expected {name} of shape ({n},), one entry per row of the pool; got {shape}.")


def _as_mask(mask: ArrayLike | None, n: int) -> Array | None:
    """Return the mask as a boolean array on a device, (n,)."""
    if mask is None:
        return None
    array = jnp.asarray(mask) if isinstance(mask, jax.Array) or is_traced(mask) else np.asarray(mask)
    if array.dtype != bool:
        raise TypeError(f"Expected a boolean mask, True where a row is eligible; got dtype {array.dtype}.")
    _check_length(array.shape, n, "a mask")
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _as_numbers(values: ArrayLike | None, n: int, name: str) -> Array | None:
    """Return a number for each row, (n,). A scalar is broadcast to every row."""
    if values is None:
        return None
    array = as_array(values, name)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (n,))
    _check_length(array.shape, n, name)
    return array


def _as_groups(groups: ArrayLike | None, n: int) -> Array | None:
    """Return each row's group as a 32-bit integer, (n,). Outside jit, groups may be named by any values."""
    if groups is None:
        return None
    _check_length(np.shape(groups), n, "groups")
    if isinstance(groups, jax.Array) and (is_traced(groups) or groups.dtype == np.int32):
        if not jnp.issubdtype(groups.dtype, jnp.integer):
            raise TypeError(f"Expected integers for groups under jit; got dtype {groups.dtype}.")
        return groups.astype(jnp.int32)
    names, codes = factorise(groups)
    if "" in names:  # A missing value has this name.
        raise ValueError(f"Row {(codes == names.index('')).argmax()} has no group. Give every row one.")
    return jax.device_put(codes.astype(np.int32))
