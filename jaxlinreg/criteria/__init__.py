"""Criteria (acquisition functions), which score how much each candidate is worth labelling. Larger is better.

`Variance`, `DOptimal`, `AOptimal`, `IOptimal` and `Coverage` are for active learning. `UpperBound`,
`ExpectedImprovement`, `Thompson`, `Guided` and `Hypervolume` are for Bayesian optimisation. `Constrained` and
`Feasibility` allow for constraints, such as requirements on other outputs.

For a criterion of your own, extend `Criterion`. Any JAX-traceable function (posterior, x) -> (n,) that scores each row
alone works too, at the price of scoring the whole pool for every pick.
"""

from ._core import Candidates, Criterion
from ._hypervolume import Hypervolume
from ._learning import AOptimal, Coverage, DOptimal, IOptimal, Variance
from ._limits import Constrained, Feasibility, OneOf, Requirement
from ._search import ExpectedImprovement, Guided, Thompson, UpperBound

__all__ = [
    "AOptimal", "Candidates", "Constrained", "Coverage", "Criterion", "DOptimal", "ExpectedImprovement",
    "Feasibility", "Guided", "Hypervolume", "IOptimal", "OneOf", "Requirement", "Thompson", "UpperBound", "Variance",
]  # fmt: skip
