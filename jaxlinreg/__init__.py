"""Linear basis-function regression and active selection in pure-functional JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from ._runtime.errors import AssumptionWarning, ConvergenceWarning, NumericalError, PrecisionWarning

if TYPE_CHECKING:
    from . import basis, criteria, design, diagnostics, gaussian, kernels, stream, tables
    from . import optuna as optuna
    from . import plot as plot
    from . import sklearn as sklearn
    from ._greedy.api import score, select
    from ._greedy.engine import Selection
    from ._recipes.fit import fit
    from ._recipes.strategy import Strategy
    from ._recipes.suggest import suggest
    from ._recipes.suggestion import Best, Suggestion
    from ._regression.beliefs import Separate
    from ._regression.classification import Classified, classify
    from ._regression.conditioning import condition, leave_one_out, log_evidence
    from ._regression.least_squares import LeastSquaresFit, estimator_distribution, least_squares
    from ._regression.model import Model
    from ._regression.posterior import Posterior
    from ._regression.prediction import predict, predict_joint, predict_mean, sample
    from ._regression.process import Process
    from ._regression.ridge_path import RidgePath, ridge_path
    from ._regression.state import Prediction
    from ._regression.tuning import TuneResult, tune
    from ._spaces.parameters import Range
    from ._spaces.space import Space
    from ._storage.archive import load, save
    from .design._propose import Proposal, propose

__version__ = "0.5.0"
__all__ = [
    "AssumptionWarning", "Best", "Classified", "ConvergenceWarning", "LeastSquaresFit", "Model", "NumericalError",
    "Posterior", "PrecisionWarning", "Prediction", "Process", "Proposal", "Range", "RidgePath", "Selection", "Separate",
    "Space", "Strategy", "Suggestion", "TuneResult", "basis", "classify", "condition", "criteria", "design",
    "diagnostics", "estimator_distribution", "fit", "gaussian", "kernels", "least_squares", "leave_one_out", "load",
    "log_evidence", "predict", "predict_joint", "predict_mean", "propose", "ridge_path", "sample", "save", "score",
    "select", "stream", "suggest", "tables", "tune",
]  # fmt: skip

# Names load on first use: `jaxlinreg --help` then needs no JAX, and the core needs none of the extras.
_MODULES = ("basis", "criteria", "design", "diagnostics", "gaussian", "kernels", "stream", "tables")
_ADAPTERS = ("optuna", "plot", "sklearn")
_HOMES = {
    "_regression.beliefs": ("Separate",),
    "_regression.model": ("Model",),
    "_regression.posterior": ("Posterior",),
    "_regression.process": ("Process",),
    "_regression.state": ("Prediction",),
    "_recipes.fit": ("fit",),
    "_spaces.parameters": ("Range",),
    "_spaces.space": ("Space",),
    "_recipes.suggest": ("suggest",),
    "_recipes.suggestion": ("Best", "Suggestion"),
    "_recipes.strategy": ("Strategy",),
    "_regression.classification": ("Classified", "classify"),
    "design._propose": ("Proposal", "propose"),
    "_regression.conditioning": ("condition", "leave_one_out", "log_evidence"),
    "_regression.least_squares": ("LeastSquaresFit", "estimator_distribution", "least_squares"),
    "_regression.prediction": ("predict", "predict_joint", "predict_mean", "sample"),
    "_regression.ridge_path": ("RidgePath", "ridge_path"),
    "_regression.tuning": ("TuneResult", "tune"),
    "_greedy.api": ("score", "select"),
    "_greedy.engine": ("Selection",),
    "_storage.archive": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in (*_MODULES, *_ADAPTERS):
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
