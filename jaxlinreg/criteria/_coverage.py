"""A criterion that spreads the picks, with no trust in the model."""

from typing import ClassVar, Self

from jax import Array

from .._base.inputs import as_inputs
from .._base.pytree import assign, pytree
from .._base.types import ArrayLike
from .._regression.beliefs import Packed
from .._selection.coverage import BY_CLUSTERS
from .._selection.job import Method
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
        assign(self, labelled=None if labelled is None else as_inputs(labelled, "labelled", any_shape=True))

    def _checked(self, belief: Packed, shape: tuple[int, ...]) -> Self:
        return self.replace(labelled=belief.basis._read_like(self.labelled, "labelled", shape))

    def _with_labelled(self, x: Array) -> Self:
        return self.replace(labelled=x)
