"""Optimal designs, each with a lower bound on its efficiency.

With p features, N runs and M = XᵀX / N, a design's `value` is D = det(M)^(1/p), which is maximised, or
A = trace(M⁻¹) / p or I = the mean of φᵀM⁻¹φ, which are minimised. X includes the runs that already exist. Given a
belief in place of a basis, its precision divided by β is added to XᵀX.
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
