"""The base class of criteria (acquisition functions), and the functions through which the library calls them.

A criterion's methods are hooks that a user may override. Some run inside *programs*, which are compiled functions.
The library calls those through `score_of`, `rank_of`, `details_of`, `prepared_for`, `among` and `after_pick`. These
functions use `call_user_code`, which notices when a value that a user's function captures has changed.

A *belief* is a prior or a posterior. The *pool* is the set of candidate rows, and a *pick* is a row that greedy
selection has chosen. An *open* row is one that can still be picked. Shapes use n for rows and d for inputs.
"""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_array, check_input_shape, host_array, is_traced
from .._inference.beliefs import Belief
from .._inference.process.process import Process
from .._inference.weights.posterior import Posterior
from .._runtime.pytree import Extensible, StaticValue, pytree, replace
from .._runtime.types import Table
from .._runtime.usercode import as_traceable, call_user_code, is_library_code
from ..tables._cells import is_table

#: read(inputs, name) validates inputs and converts them to the array that the belief takes, (rows, d). It returns None
#: if there are no inputs. `name` is for error messages.
Reader: TypeAlias = Callable[[Table | None, str], Array | None]
# Only `GreedyMethod.BOUNDS` calls these hooks.
_ROW_HOOKS = ("score", "rank", "describe", "after_pick", "among")


class GreedyMethod(enum.StrEnum):
    """The ways to find exact greedy picks. A criterion names one, and `_selection` has a `Method` for each."""

    #: Each row is scored alone by the criterion's `score`. Unless `scores_can_rise`, a row's score before a pick is an
    #: upper bound on its score after the pick, so most rows need not be scored again.
    BOUNDS = enum.auto()
    #: A row scores the fall in a weighted trace of the covariance, as for `AOptimal` and `IOptimal`.
    TRACE = enum.auto()
    #: Rows are clustered around the picks so far, as for `Coverage`.
    CLUSTERS = enum.auto()
    #: Each pick is the best row of one draw from the belief, as for `Thompson`.
    DRAWS = enum.auto()
    #: A plain function of the belief scores the whole pool again after every pick.
    FUNCTION = enum.auto()


@pytree
class Candidates:
    """Some rows of the pool (the candidate set), as a Criterion sees them.

    Attributes:
        mean: the predicted label, (n,), or (n, t) for t outputs. Picks do not change it.
        variance: the latent variance given the picks so far, (n,).
        noise_variance: the variance of a label's noise, (n,).
        cost: what each row costs, (n,), or None.
        details: what the criterion's `describe` returned for these rows.
        centered_mean: the mean minus a constant that all rows share. It is more accurate than `mean` if the labels have
            a large offset.
    """

    mean: Array
    variance: Array
    noise_variance: Array
    cost: Array | None
    details: Any
    centered_mean: Array


class Criterion(Extensible):
    """A criterion (acquisition function), which scores rows. A subclass writes `score`, and may write other hooks.

    Set `scores_can_rise = False` if a score never rises as the variance falls or as `after_pick` is applied. Selection
    then scores only a shortlist of the best rows again after a pick. Otherwise it reads the whole pool for each pick.
    With several outputs, `output` says which one the criterion sees.

    Every subclass is a pytree. Attributes that are floats or arrays are traced, so new values do not compile again.

    >>> class Deviation(jlr.criteria.Criterion):
    ...     scores_can_rise = False
    ...     def score(self, rows):
    ...         return rows.variance**0.5
    >>> jlr.score(jlr.Model(jlr.basis.Identity()), [2.0, 3.0], criterion=Deviation()).tolist()
    [2.0, 3.0]
    """

    if TYPE_CHECKING:  # so that a subclass may make each a property or an attribute

        @property
        def scores_can_rise(self) -> bool: ...

        @property
        def output(self) -> int | str | None: ...

        @property
        def needs_one_output(self) -> bool: ...

    else:
        #: Whether a pick can raise another row's score. True is always safe, but slower.
        scores_can_rise = True
        #: The position or name of the one output that the criterion sees, or None if it names none.
        output = None
        #: Whether a belief about several outputs is an error unless `output` names one.
        needs_one_output = False

    #: How `select` finds the greedy picks. Only `GreedyMethod.BOUNDS` calls `score`.
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.BOUNDS

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        hooks = [name for name in _ROW_HOOKS if name in vars(cls)]
        if hooks and cls.greedy_method != GreedyMethod.BOUNDS:
            raise TypeError(
                f"{cls.__name__} defines {hooks[0]}, which the '{cls.greedy_method}' method of its base never calls. "
                "Extend Criterion itself, or pass a function (posterior, x) as the criterion."
            )

    def score(self, rows: Candidates) -> Array:
        """Return each row's score, (n,), from that row alone."""
        raise NotImplementedError(f"{type(self).__name__} has no score(rows) of its own. Call jaxlinreg.score.")

    def rank(self, rows: Candidates) -> Array:
        """Return the values by which rows are compared, (n,). They are not ordinals: the row with the highest wins.

        The default is the score divided by any cost, or a negative score multiplied by it. An override may return any
        values that sort the same way, such as logarithms that do not underflow.
        """
        return per_cost(score_of(self, rows), rows.cost)

    def describe(self, belief: Belief, x: Array) -> Any:
        """Compute extra values for each row of the inputs x, (n, d), which the other hooks get as `rows.details`.

        Return None, or a pytree of arrays whose first axis is the rows. They must not depend on the picks.
        """
        return None

    def after_pick(self, row: Candidates) -> Self:
        """Return the criterion updated for a pick, by `replace`. The arrays of `row` have no axis for rows."""
        return self

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """Return the criterion for the next pick, given all the rows.

        `is_open`, (n,), is True at the rows that can still be picked. Make the result with `replace`. This hook is
        called only if `scores_can_rise`.
        """
        return self

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """Return a copy that caches whatever `describe` would compute again for every chunk of inputs like x."""
        return self

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose stored inputs, such as a data frame, are converted to arrays by read(inputs, name)."""
        return self

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Return the criterion for round `number` of a backtest, when the inputs x have been labelled so far.

        A backtest, or replay, repeats a search on rows whose labels are all known. best(1) is the highest predicted
        label at x, and best(-1) is the lowest.
        """
        return self

    def review_picks(self, scores: Array, has_costs: bool) -> None:
        """Warn of anything doubtful in a finished selection. It is not called under jit."""

    def replace(self, **changes: object) -> Self:
        """Return a copy with some attributes changed."""
        return replace(self, **changes)


CriterionLike: TypeAlias = Criterion | Callable[[Posterior, Array], Array] | Callable[[Process, Array], Array]


class Wrapper(Criterion):
    """A criterion that modifies an inner `criterion`.

    This base class forwards three attributes, and the hooks that run outside programs. A subclass must forward the
    other hooks. The rows that it passes must hold the `details` that the inner criterion's `describe` returned.
    """

    criterion: Criterion

    @property
    def scores_can_rise(self) -> bool:
        """Say whether a pick can raise the inner criterion's scores."""
        return self.criterion.scores_can_rise

    @property
    def output(self) -> int | str | None:
        """Return the output that the inner criterion sees."""
        return self.criterion.output

    @property
    def needs_one_output(self) -> bool:
        """Say whether the inner criterion needs a single output."""
        return self.criterion.needs_one_output

    def with_inputs_read(self, read: Reader) -> Self:
        """Return a copy whose inner criterion has its stored inputs converted to arrays."""
        return self.replace(criterion=self.criterion.with_inputs_read(read))

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """Return a copy whose inner criterion is updated for this round of a backtest."""
        return self.replace(criterion=self.criterion.for_replay(number, x, best))

    def review_picks(self, scores: Array, has_costs: bool) -> None:
        """Let the inner criterion warn about a finished selection."""
        self.criterion.review_picks(scores, has_costs)


def innermost(criterion: Criterion) -> Criterion:
    """Return the criterion inside all the wrappers."""
    return innermost(criterion.criterion) if isinstance(criterion, Wrapper) else criterion


def has_row_score(criterion: Criterion) -> bool:
    """Say whether the criterion, inside any wrappers, scores each row alone from its mean and its variance."""
    return innermost(criterion).greedy_method == GreedyMethod.BOUNDS


def can_be_constrained(criterion: Criterion) -> bool:
    """Say whether the criterion picks by scores that can be weighted by the probability of feasibility."""
    return criterion.greedy_method not in (GreedyMethod.CLUSTERS, GreedyMethod.DRAWS)


def looks_at_all_rows(criterion: Criterion) -> bool:
    """Say whether the criterion's `among` must see the whole pool before each pick."""
    return criterion.scores_can_rise and type(criterion).among is not Criterion.among


@pytree
class _FunctionCriterion(Criterion):
    """A user's plain function fn(belief, x) -> (n,), held as a criterion."""

    fn: Any
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.FUNCTION


def as_criterion(criterion: CriterionLike) -> Criterion:
    """Return a Criterion as it is, or wrap a function (belief, x) in one."""
    if isinstance(criterion, Criterion):
        return criterion
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"Expected a criterion such as criteria.Variance(), or a callable (posterior, x); got {criterion!r}."
        )
    return _FunctionCriterion(as_traceable(criterion))


def as_stored_inputs(inputs: Table | None, name: str) -> Any:
    """Return a constructor's inputs in the form that a criterion stores until its `with_inputs_read` is called.

    A table is kept whole, because only the belief knows which columns to read. None stays None, and anything else
    becomes an array.
    """
    if inputs is None:
        return None
    if is_table(inputs):
        return StaticValue(inputs)  # hidden from JAX in the pytree's structure, until `from_traceable` unwraps it
    rows: Array | np.ndarray
    if isinstance(inputs, jax.Array) or is_traced(inputs):
        rows = as_array(inputs, name)
    else:
        # A NumPy array keeps float64 even where JAX would round it, in case the belief works in float64.
        rows = np.array(host_array(inputs, name))
    check_input_shape(rows.shape, name, any_shape=True)
    return rows


def per_cost(scores: Array, cost: Array | None) -> Array:
    """Divide scores by their costs. A negative score is multiplied, so that the cheaper of two equal rows wins."""
    return scores if cost is None else jnp.where(scores < 0, scores * cost, scores / cost)


def log_per_cost(log_scores: Array, cost: Array | None) -> Array:
    """Return log(score / cost), given the logarithms of the scores."""
    return log_scores if cost is None else log_scores - jnp.log(cost)


def score_of(criterion: Criterion, rows: Candidates) -> Array:
    """Call the criterion's `score`, and return one score for each row, (n,)."""
    return _as_one_per_row(call_user_code(type(criterion).score, criterion, rows), rows)


def rank_of(criterion: Criterion, rows: Candidates) -> Array:
    """Call the criterion's `rank`, or the default `rank` if a user overrode only `score`. Return (n,)."""
    cls = type(criterion)
    # A built-in `rank` sorts rows as the built-in `score` does, so it is wrong once a user has overridden `score`.
    is_rank_stale = is_library_code(cls.rank) and not is_library_code(cls.score)
    rank = Criterion.rank if is_rank_stale else cls.rank
    return _as_one_per_row(call_user_code(rank, criterion, rows), rows)


def details_of(criterion: Criterion, belief: Belief, x: Array) -> Any:
    """Call the criterion's `describe`, and return the `details` of the inputs x."""
    return call_user_code(type(criterion).describe, criterion, belief, x)


def prepared_for(criterion: Criterion, belief: Belief, x: Array) -> Criterion:
    """Call the criterion's `prepared_for`, and return a criterion that is ready to describe inputs like x."""
    return call_user_code(type(criterion).prepared_for, criterion, belief, x)


def among(criterion: Criterion, rows: Candidates, is_open: Array) -> Criterion:
    """Call the criterion's `among`, and return the criterion for the next pick."""
    updated = call_user_code(type(criterion).among, criterion, rows, is_open)
    return _apply_update(criterion, updated, applies=jnp.bool(True), hook="among")


def after_pick(criterion: Criterion, row: Candidates, is_picked: Array) -> Criterion:
    """Call the criterion's `after_pick` on a row whose arrays have length 1, and keep the result if `is_picked`."""
    updated = call_user_code(type(criterion).after_pick, criterion, jax.tree.map(lambda leaf: leaf[0], row))
    return _apply_update(criterion, updated, applies=is_picked, hook="after_pick")


def _as_one_per_row(values: Array, rows: Candidates) -> Array:
    """Return a hook's values in the rows' dtype, or raise if there is not one for each row."""
    if jnp.shape(values) != rows.variance.shape:
        raise ValueError(
            f"Expected the criterion to return one score per row, shape {rows.variance.shape}; got {jnp.shape(values)}."
        )
    return jnp.asarray(values, rows.variance.dtype)


def _apply_update(criterion: Criterion, updated: Criterion, applies: Array, hook: str) -> Criterion:
    """Return `updated`, which the named hook returned, if `applies` is true, and otherwise the unchanged criterion.

    The criterion is carried through a compiled loop, so its structure and its dtypes must not change.
    """
    if updated is criterion:
        return criterion
    if len({jax.tree.structure(updated), jax.tree.structure(criterion)}) > 1:
        raise TypeError(f"Expected {hook} to change only floats and arrays; {criterion!r} became {updated!r}.")

    def update_leaf(new: Array, old: Array) -> Array:
        return new if new is old else jnp.where(applies, new, old).astype(old.dtype)

    return jax.tree.map(update_leaf, updated, criterion)
