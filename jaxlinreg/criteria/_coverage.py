"""A criterion that spreads the picks, with no trust in the model."""

from collections.abc import Callable
from typing import ClassVar, Self

from jax import Array

from .._greedy.coverage import BY_CLUSTERS
from .._greedy.job import Method
from .._regression.beliefs import Packed
from .._runtime.padding import padded, worth_padding
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike
from ._core import Criterion


@pytree
class Coverage(Criterion):
    """LCMD (Holzmüller et al., JMLR 2023): the farthest row of the cluster with the largest sum of squared distances.

    Each eligible row belongs to its nearest centre in feature space. The centres are `labelled`, the pending inputs
    and the picks so far; the posterior plays no part. A row's score is its squared distance from its centre, or from
    the origin while there is no centre.

    Args:
        labelled: the inputs that already have labels, (t, d).
    """

    labelled: Array | None
    _method: ClassVar[Method] = BY_CLUSTERS
    _refuses_costs: ClassVar[str] = "it chooses a cluster first, so a row's distance is not its worth"

    def __init__(self, labelled: ArrayLike | None = None) -> None:
        self._hold_inputs("labelled", labelled)

    @property
    def _needs_even_points(self) -> bool:
        return True

    def _checked(self, belief: Packed, shape: tuple[int, ...]) -> Self:
        checked = self._read_inputs("labelled", belief, shape)
        if checked.labelled is None or not worth_padding(checked.labelled, belief):
            return checked
        return checked.replace(labelled=padded(checked.labelled))  # copies of a centre get no rows

    def _in_replay(self, number: int, x: ArrayLike, best: Callable[[int], float]) -> Self:
        return type(self)(x)
