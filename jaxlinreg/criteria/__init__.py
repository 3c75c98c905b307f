"""What makes a candidate worth labelling. Larger scores are better.

For a criterion of your own, extend `Criterion`. Any JAX-traceable function (posterior, x) -> (n,) that scores each row
alone works too, at the price of scoring the whole pool for every pick.
"""

from ._core import Candidates, Criterion
from ._learning import AOptimal, Coverage, DOptimal, IOptimal, Variance
from ._search import ExpectedImprovement, Requirement, Thompson, UpperBound

__all__ = [
    "AOptimal", "Candidates", "Coverage", "Criterion", "DOptimal", "ExpectedImprovement", "IOptimal",
    "Requirement", "Thompson", "UpperBound", "Variance",
]  # fmt: skip
