"""Optimal designs of experiments, which choose a whole set of runs at once, for what they will tell about a model.

Let X hold the p features φ of N runs, including those that already exist. The information matrix per run is
M = XᵀX / N. A design's `value` is D = det(M)^(1/p), which is maximised, or A = trace(M⁻¹) / p or I = the mean of
φᵀM⁻¹φ, which are minimised. Given a belief (a prior or a posterior) in place of a basis, the inverse covariance of its
weights, times the noise variance, is added to XᵀX.

A design's efficiency is its value divided by the best possible value, or the reciprocal of that for A and I. `exact`,
`continuous` and `approximate` give a lower bound on it, from the equivalence theorem.
"""

from .._region import Region
from ._approximate import ApproximateDesign, approximate
from ._continuous import ContinuousDesign, continuous
from ._exact import ExactDesign, exact
from ._limits import linear_limits
from ._plan import Plan, plan
from ._split_plot import SplitPlotDesign, split_plot
from ._terms import Terms, find_mixture

__all__ = [
    "ApproximateDesign",
    "ContinuousDesign",
    "ExactDesign",
    "Plan",
    "Region",
    "SplitPlotDesign",
    "Terms",
    "approximate",
    "continuous",
    "exact",
    "find_mixture",
    "linear_limits",
    "plan",
    "split_plot",
]
