"""What makes a candidate worth labelling. Larger scores are better, and none depends on the labels.

A criterion of your own is any JAX-traceable callable (posterior, x) -> (n,) that scores each row alone.
"""

from typing import Any

from jax import Array

from ._base.inputs import as_inputs
from ._base.pytree import assign, pytree

__all__ = ["AOptimal", "Coverage", "DOptimal", "IOptimal", "Variance"]


@pytree
class Variance:
    """The latent variance φᵀSφ."""


@pytree
class DOptimal:
    """The information that a label would give, ½ log(1 + β φᵀSφ). It makes the same picks as Variance."""


@pytree
class AOptimal:
    """The drop in the trace of the weights' covariance, φᵀS²φ / (1/β + φᵀSφ)."""


@pytree
class IOptimal:
    """The drop in the mean latent variance over `targets`: the mean of (ψᵀSφ)² / (1/β + φᵀSφ) over their features ψ.

    By default the targets are the whole pool, including finite rows that a mask makes ineligible.
    """

    targets: Array | None

    def __init__(self, targets: Any = None) -> None:
        assign(self, targets=None if targets is None else as_inputs(targets, "targets"))
        if self.targets is not None and len(self.targets) == 0:
            raise ValueError("Expected at least one row of targets; got none.")


@pytree
class Coverage:
    """LCMD (Holzmüller et al., JMLR 2023): the farthest row of the cluster with the largest sum of squared distances.

    Each eligible row belongs to its nearest centre in feature space. The centres are `labelled`, the pending inputs
    and the picks so far; the posterior plays no part. A row's score is its squared distance from its centre, or from
    the origin while there is no centre.
    """

    labelled: Array | None

    def __init__(self, labelled: Any = None) -> None:
        assign(self, labelled=None if labelled is None else as_inputs(labelled, "labelled"))
