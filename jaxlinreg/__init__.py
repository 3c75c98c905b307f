"""Bayesian linear regression, Gaussian processes and greedy batch selection, in pure-functional JAX.

A *belief* is a prior (a `Model`) or a posterior. `condition` updates one on labelled rows, and `predict` reads it.
`tune` maximises the evidence (log marginal likelihood). `select` picks a batch from a *pool* (a candidate set) by
a *criterion* (an acquisition function). `fit` and `suggest` choose the model and the criterion for you.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._runtime.errors import AssumptionWarning, ConvergenceWarning, NumericalError, PrecisionWarning

if TYPE_CHECKING:
    from . import basis, criteria, design, diagnostics, gaussian, kernels, stream, tables
    from . import optuna as optuna
    from . import plot as plot
    from . import sklearn as sklearn
    from ._fit.fit import fit
    from ._inference.beliefs import Separate
    from ._inference.classification import Classified, classify
    from ._inference.conditioning import condition, leave_one_out, log_evidence
    from ._inference.functions import FunctionDraws, sample_functions
    from ._inference.model import Model
    from ._inference.prediction import predict, predict_covariance, predict_joint, predict_mean, sample
    from ._inference.predictor import Prediction
    from ._inference.process.process import Process
    from ._inference.tuning.tune import TuneResult, tune
    from ._inference.weights.least_squares import LeastSquaresFit, estimator_distribution, least_squares
    from ._inference.weights.posterior import Posterior
    from ._inference.weights.ridge_path import RidgePath, ridge_path
    from ._selection.engine import Selection
    from ._selection.propose import Proposal, propose
    from ._selection.select import score, select
    from ._spaces.parameters import Range
    from ._spaces.space import Space
    from ._storage.loading import load
    from ._storage.saving import save
    from ._suggest.strategy import Strategy
    from ._suggest.suggest import suggest
    from ._suggest.suggestion import Best, Suggestion
    from .diagnostics._summary import Summary, summary

__version__ = "0.5.0"
__all__ = [
    "AssumptionWarning", "Best", "Classified", "ConvergenceWarning", "FunctionDraws", "LeastSquaresFit", "Model",
    "NumericalError", "Posterior", "PrecisionWarning", "Prediction", "Process", "Proposal", "Range", "RidgePath",
    "Selection", "Separate", "Space", "Strategy", "Suggestion", "Summary", "TuneResult", "basis", "classify",
    "condition", "criteria", "design", "diagnostics", "estimator_distribution", "fit", "gaussian", "kernels",
    "least_squares", "leave_one_out", "load", "log_evidence", "predict", "predict_covariance", "predict_joint",
    "predict_mean", "propose", "ridge_path", "sample", "sample_functions", "save", "score", "select", "stream",
    "suggest", "summary", "tables", "tune",
]  # fmt: skip

# Public names are imported on first use. Then `jaxlinreg --help` needs no JAX, and the core needs none of the extras,
# which the adapters import. The imports at the top of this file say the same for type checkers.
_SUBMODULES = ("basis", "criteria", "design", "diagnostics", "gaussian", "kernels", "stream", "tables")
_ADAPTERS = ("optuna", "plot", "sklearn")
_NAMES_BY_MODULE = {
    "_fit.fit": ("fit",),
    "_inference.beliefs": ("Separate",),
    "_inference.classification": ("Classified", "classify"),
    "_inference.conditioning": ("condition", "leave_one_out", "log_evidence"),
    "_inference.functions": ("FunctionDraws", "sample_functions"),
    "_inference.model": ("Model",),
    "_inference.prediction": ("predict", "predict_covariance", "predict_joint", "predict_mean", "sample"),
    "_inference.process.process": ("Process",),
    "_inference.tuning.tune": ("TuneResult", "tune"),
    "_inference.predictor": ("Prediction",),
    "_inference.weights.least_squares": ("LeastSquaresFit", "estimator_distribution", "least_squares"),
    "_inference.weights.posterior": ("Posterior",),
    "_inference.weights.ridge_path": ("RidgePath", "ridge_path"),
    "_selection.engine": ("Selection",),
    "_selection.propose": ("Proposal", "propose"),
    "_selection.select": ("score", "select"),
    "_spaces.parameters": ("Range",),
    "_spaces.space": ("Space",),
    "_storage.loading": ("load",),
    "_storage.saving": ("save",),
    "_suggest.strategy": ("Strategy",),
    "_suggest.suggest": ("suggest",),
    "_suggest.suggestion": ("Best", "Suggestion"),
    "diagnostics._summary": ("Summary", "summary"),
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, and keep it for later."""
    if name in (*_SUBMODULES, *_ADAPTERS):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
