"""What makes a candidate worth labelling. Larger scores are better.

For a criterion of your own, extend `Criterion`. Any JAX-traceable function (posterior, x) -> (n,) that scores each row
alone works too, at the price of scoring the whole pool for every pick.
"""

from .._greedy.candidates import Candidates
from ._core import Criterion
from ._coverage import Coverage
from ._learning import AOptimal, DOptimal, IOptimal, Variance
from ._search import ExpectedImprovement, Requirement, Thompson, UpperBound

__all__ = [
    "AOptimal", "Candidates", "Coverage", "Criterion", "DOptimal", "ExpectedImprovement", "IOptimal",
    "Requirement", "Thompson", "UpperBound", "Variance",
]  # fmt: skip
