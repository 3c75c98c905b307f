"""The open base of all criteria, and the wrapper that makes a plain function one."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

from jax import Array

from .._base.pytree import Extensible, pytree, replace
from .._base.root import DenseRoot
from .._base.status import Status
from .._base.usercode import traceable
from .._regression.beliefs import Belief, Packed, Posterior
from .._selection.bounds import BY_BOUNDS
from .._selection.candidates import Candidates, score_of
from .._selection.job import Method
from .._selection.pool import HeldPool
from .._selection.rescoring import BY_RESCORING


class Criterion(Extensible):
    """How rows are scored. A subclass writes `score`, and may write the other methods.

    Set `scores_can_rise = False` if a score never rises as the variance falls or as `after_pick` is applied. Selection
    then uses shortlists, in memory and from disk; otherwise it reads the pool once for each pick.

    Every subclass is a pytree. Attributes that are floats or arrays are traced, so new values do not compile again.

    >>> class Deviation(jlr.criteria.Criterion):
    ...     scores_can_rise = False
    ...     def score(self, rows):
    ...         return rows.variance**0.5
    >>> jlr.score(jlr.Model(jlr.basis.Identity()), [2.0, 3.0], criterion=Deviation()).tolist()
    [2.0, 3.0]
    """

    scores_can_rise: ClassVar[bool] = True
    _method: ClassVar[Method] = BY_BOUNDS
    _refuses_costs: ClassVar[str] = ""
    _plans_designs: ClassVar[bool] = False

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

    def _checked(self, belief: Packed, shape: tuple[int, ...]) -> Self:
        """Ready for a kernel, with this belief and a pool of this shape."""
        return self

    def _design_weighting(self, pool: HeldPool, root: DenseRoot) -> tuple[Array | None, Status]:
        """For a design: the whitened B of the mean variance trace(BS), or None for the determinant."""
        return None, Status.clean(pool.space.dtype)

    def _with_labelled(self, x: Array) -> Self:
        """For a replay, in which the labelled inputs change every round."""
        return self


CriterionLike: TypeAlias = Criterion | Callable[[Posterior, Array], Array]


@pytree
class _Function(Criterion):
    fn: Any
    _method: ClassVar[Method] = BY_RESCORING


def as_criterion(criterion: CriterionLike) -> Criterion:
    if isinstance(criterion, Criterion):
        return criterion
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"Expected a criterion such as criteria.Variance(), or a callable (posterior, x); got {criterion!r}."
        )
    return _Function(traceable(criterion))
