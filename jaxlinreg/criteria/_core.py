"""The open base of all criteria, and the wrapper that makes a plain function one."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

from jax import Array

from .._greedy.bounds import BY_BOUNDS
from .._greedy.candidates import Candidates, score_of
from .._greedy.job import Method
from .._greedy.pool import HeldPool
from .._greedy.rescoring import BY_RESCORING
from .._linalg.root import DenseRoot
from .._regression.beliefs import Belief, Packed, Posterior
from .._runtime.inputs import as_inputs
from .._runtime.pytree import Extensible, Fixed, assign, pytree, replace
from .._runtime.status import Status
from .._runtime.types import ArrayLike
from .._runtime.usercode import restored, traceable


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

    scores_can_rise: ClassVar[bool] = True
    output: int | str | None = None
    _needs_one_output: ClassVar[bool] = False
    _method: ClassVar[Method] = BY_BOUNDS
    _refuses_costs: ClassVar[str] = ""
    _plans_designs: ClassVar[bool] = False
    _pool_may_be_padded: ClassVar[bool] = True

    def score(self, rows: Candidates) -> Array:
        """Each row's score, (n,), from that row alone."""
        raise NotImplementedError(f"{type(self).__name__} has no score(rows) of its own. Call jaxlinreg.score.")

    def rank(self, rows: Candidates) -> Array:
        """What picks are compared by, (n,): the score, per cost if there are costs, or anything in the same order."""
        return score_of(self, rows) if rows.cost is None else score_of(self, rows) / rows.cost

    def describe(self, belief: Belief, x: Array) -> Any:
        """Arrays over the inputs x, (n, d), that picks do not change. They come back as `rows.details`."""
        return None

    def after_pick(self, row: Candidates) -> Self:
        """The criterion once this row, whose arrays have no first axis, is picked. Make it with `replace`."""
        return self

    def replace(self, **changes: object) -> Self:
        """A copy with some attributes changed."""
        return replace(self, **changes)

    @property
    def _needs_even_points(self) -> bool:
        """Whether the points that stand for a region are averaged over or picked from, and not just searched from."""
        return False

    def _checked(self, belief: Packed, shape: tuple[int, ...]) -> Self:
        """Ready for a kernel, with this belief and a pool of this shape."""
        return self

    def _design_weighting(self, pool: HeldPool, root: DenseRoot) -> tuple[Array | None, Status]:
        """For a design: the whitened B of the mean variance trace(BS), or None for the determinant."""
        return None, Status.clean(pool.space.dtype)

    def _review(self, scores: Array, cost: bool) -> None:
        """Warn of anything doubtful in a finished selection."""

    def _in_replay(self, number: int, x: ArrayLike, best: Callable[[int], float]) -> Self:
        """For a replay's round of this number, given the labelled inputs and best(sign), their best predicted label."""
        return self

    def _hold_inputs(self, name: str, value: ArrayLike | None) -> None:
        """A data frame is kept as well, for a belief that matches columns by name or reads text."""
        held: object = None
        try:
            held = None if value is None else as_inputs(value, name, any_shape=True)
        except TypeError:
            if not hasattr(value, "columns"):
                raise
            held = Fixed(value)
        assign(self, **{name: held}, _frame=value if hasattr(value, "columns") else None)

    def _read_inputs(self, name: str, belief: Packed, shape: tuple[int, ...]) -> Self:
        frame, held = vars(self).get("_frame"), restored(getattr(self, name))
        return self.replace(**{name: belief.basis._read_like(held if frame is None else frame, name, shape)})


CriterionLike: TypeAlias = Criterion | Callable[[Posterior, Array], Array]


@pytree
class _Function(Criterion):
    fn: Any
    _method: ClassVar[Method] = BY_RESCORING
    _pool_may_be_padded: ClassVar[bool] = False  # it may have captured an array with one entry per row


def as_criterion(criterion: CriterionLike) -> Criterion:
    if isinstance(criterion, Criterion):
        return criterion
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"Expected a criterion such as criteria.Variance(), or a callable (posterior, x); got {criterion!r}."
        )
    return _Function(traceable(criterion))
