"""The open base of all criteria, what they see of the rows, and the calls into them, which may be a user's code."""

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

#: read(inputs, name) gives inputs as the belief takes them, (t, d), or None if there are none.
Reader: TypeAlias = Callable[[Table | None, str], Array | None]
_ROW_HOOKS = ("score", "rank", "describe", "after_pick", "among")


class GreedyMethod(enum.StrEnum):
    """The ways to find exact greedy picks. A criterion names one, and `_selection` has a `Method` for each."""

    #: Each row is scored alone by the criterion's `score`, and old scores serve as upper bounds where they can.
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
    """Some rows of the pool, as a Criterion sees them.

    Attributes:
        mean: the predicted label, (n,), or (n, t) for several outputs. Picks do not change it.
        variance: the latent variance given the picks so far, (n,).
        noise_variance: the variance of a label's noise, (n,).
        cost: what each row costs, (n,), or None.
        details: what the criterion's `describe` returned for these rows.
        centered_mean: the mean less a constant that all rows share. It keeps the digits that a large offset takes.
    """

    mean: Array
    variance: Array
    noise_variance: Array
    cost: Array | None
    details: Any
    centered_mean: Array


class Criterion(Extensible):
    """How rows are scored. A subclass writes `score`, and may write the other methods.

    Set `scores_can_rise = False` if a score never rises as the variance falls or as `after_pick` is applied. Selection
    then uses shortlists, in memory and from disk; otherwise it reads the pool once for each pick.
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
        scores_can_rise = True
        output = None
        #: Whether a belief about several outputs is an error unless `output` names one.
        needs_one_output = False

    #: How `select` finds the greedy picks. Only the default calls `score`.
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.BOUNDS

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        written = [name for name in _ROW_HOOKS if name in vars(cls)]
        if written and cls.greedy_method != GreedyMethod.BOUNDS:
            raise TypeError(
                f"{cls.__name__} defines {written[0]}, which the '{cls.greedy_method}' method of its base never calls. "
                "Extend Criterion itself, or pass a function (posterior, x) as the criterion."
            )

    def score(self, rows: Candidates) -> Array:
        """Each row's score, (n,), from that row alone."""
        raise NotImplementedError(f"{type(self).__name__} has no score(rows) of its own. Call jaxlinreg.score.")

    def rank(self, rows: Candidates) -> Array:
        """What picks are compared by, (n,): the score, per cost if there are costs, or anything in the same order."""
        return per_cost(score_of(self, rows), rows.cost)

    def describe(self, belief: Belief, x: Array) -> Any:
        """Arrays over the inputs x, (n, d), that picks do not change. They come back as `rows.details`."""
        return None

    def after_pick(self, row: Candidates) -> Self:
        """The criterion once this row, whose arrays have no first axis, is picked. Make it with `replace`."""
        return self

    def among(self, rows: Candidates, is_open: Array) -> Self:
        """The criterion for the next pick, given all the rows and which can still be picked. Make it with `replace`.

        It is called only where `scores_can_rise`.
        """
        return self

    def prepared_for(self, belief: Belief, x: Array) -> Self:
        """The criterion with the work done once that `describe` needs for every chunk of inputs like x."""
        return self

    def with_inputs_read(self, read: Reader) -> Self:
        """The criterion with read(inputs, name) in place of any inputs that it holds, such as a data frame."""
        return self

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        """For a backtest's round of this number, given the labelled inputs and best(sign), their best prediction."""
        return self

    def review_picks(self, scores: Array, has_costs: bool) -> None:
        """Warn of anything doubtful in a finished selection. It is not called under jit."""

    def replace(self, **changes: object) -> Self:
        """A copy with some attributes changed."""
        return replace(self, **changes)


CriterionLike: TypeAlias = Criterion | Callable[[Posterior, Array], Array] | Callable[[Process, Array], Array]


class Wrapper(Criterion):
    """A criterion around another. A subclass gives that one its own rows."""

    criterion: Criterion

    @property
    def scores_can_rise(self) -> bool:
        return self.criterion.scores_can_rise

    @property
    def output(self) -> int | str | None:
        return self.criterion.output

    @property
    def needs_one_output(self) -> bool:
        return self.criterion.needs_one_output

    def with_inputs_read(self, read: Reader) -> Self:
        return self.replace(criterion=self.criterion.with_inputs_read(read))

    def for_replay(self, number: int, x: Table, best: Callable[[int], float]) -> Self:
        return self.replace(criterion=self.criterion.for_replay(number, x, best))

    def review_picks(self, scores: Array, has_costs: bool) -> None:
        self.criterion.review_picks(scores, has_costs)


def innermost(criterion: Criterion) -> Criterion:
    return innermost(criterion.criterion) if isinstance(criterion, Wrapper) else criterion


def has_row_score(criterion: Criterion) -> bool:
    """Say whether the criterion, inside any wrappers, scores each row alone from its mean and its variance."""
    return innermost(criterion).greedy_method == GreedyMethod.BOUNDS


def can_be_constrained(criterion: Criterion) -> bool:
    """Say whether the criterion's picks go by scores that a chance can weight."""
    return criterion.greedy_method not in (GreedyMethod.CLUSTERS, GreedyMethod.DRAWS)


@pytree
class _FunctionCriterion(Criterion):
    fn: Any
    greedy_method: ClassVar[GreedyMethod] = GreedyMethod.FUNCTION


def as_criterion(criterion: CriterionLike) -> Criterion:
    if isinstance(criterion, Criterion):
        return criterion
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"Expected a criterion such as criteria.Variance(), or a callable (posterior, x); got {criterion!r}."
        )
    return _FunctionCriterion(as_traceable(criterion))


def held_inputs(value: Table | None, name: str) -> Any:
    """Inputs as an array. A table stays as it is until a belief reads it by its own names."""
    if value is None:
        return None
    if is_table(value):
        return StaticValue(value)
    # On the host they keep their precision, in case they meet a belief that needs it.
    rows = (
        as_array(value, name) if isinstance(value, jax.Array) or is_traced(value) else np.array(host_array(value, name))
    )
    check_input_shape(rows.shape, name, any_shape=True)
    return rows


def per_cost(scores: Array, cost: Array | None) -> Array:
    """A negative score is multiplied by its cost, so that the cheaper of two equal rows always wins."""
    return scores if cost is None else jnp.where(scores < 0, scores * cost, scores / cost)


def log_per_cost(log_scores: Array, cost: Array | None) -> Array:
    return log_scores if cost is None else log_scores - jnp.log(cost)


def _one_per_row(values: Array, rows: Candidates) -> Array:
    if jnp.shape(values) != rows.variance.shape:
        raise ValueError(
            f"Expected the criterion to return one score per row, shape {rows.variance.shape}; got {jnp.shape(values)}."
        )
    return jnp.asarray(values, rows.variance.dtype)


def score_of(criterion: Criterion, rows: Candidates) -> Array:
    return _one_per_row(call_user_code(type(criterion).score, criterion, rows), rows)


def rank_of(criterion: Criterion, rows: Candidates) -> Array:
    kind = type(criterion)
    # Our shortcuts hold for our own scores alone.
    rank = Criterion.rank if is_library_code(kind.rank) and not is_library_code(kind.score) else kind.rank
    return _one_per_row(call_user_code(rank, criterion, rows), rows)


def among(criterion: Criterion, rows: Candidates, is_open: Array) -> Criterion:
    return _as_before(
        call_user_code(type(criterion).among, criterion, rows, is_open), criterion, jnp.bool(True), "among"
    )


def looks_at_all_rows(criterion: Criterion) -> bool:
    return criterion.scores_can_rise and type(criterion).among is not Criterion.among


def prepared_for(criterion: Criterion, belief: Belief, x: Array) -> Criterion:
    return call_user_code(type(criterion).prepared_for, criterion, belief, x)


def details_of(criterion: Criterion, belief: Belief, x: Array) -> Any:
    return call_user_code(type(criterion).describe, criterion, belief, x)


def after_pick(criterion: Criterion, row: Candidates, is_picked: Array) -> Criterion:
    """The criterion once this one row is picked, if it is."""
    changed = call_user_code(type(criterion).after_pick, criterion, jax.tree.map(lambda leaf: leaf[0], row))
    return _as_before(changed, criterion, is_picked, "after_pick")


def _as_before(changed: Criterion, criterion: Criterion, counts: Array, hook: str) -> Criterion:
    """What a hook returned, if that `counts`, in the types that the criterion had."""
    if changed is criterion:
        return criterion
    if len({jax.tree.structure(changed), jax.tree.structure(criterion)}) > 1:
        raise TypeError(f"Expected {hook} to change only floats and arrays; {criterion!r} became {changed!r}.")

    def chosen(new: Array, old: Array) -> Array:
        return new if new is old else jnp.where(counts, new, old).astype(old.dtype)

    return jax.tree.map(chosen, changed, criterion)
