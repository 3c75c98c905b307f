"""Linear basis-function regression and active selection in pure-functional JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from ._runtime.errors import AssumptionWarning, ConvergenceWarning, NumericalError, PrecisionWarning

if TYPE_CHECKING:
    from . import basis, criteria, design, diagnostics, gaussian, stream, tables
    from . import optuna as optuna
    from . import plot as plot
    from . import sklearn as sklearn
    from ._greedy.api import score, select
    from ._greedy.engine import Selection
    from ._recipes.fit import fit
    from ._recipes.parameters import Range
    from ._recipes.space import Space
    from ._recipes.strategy import Strategy
    from ._recipes.suggest import suggest
    from ._recipes.suggestion import Best, Suggestion
    from ._regression.beliefs import Model, Posterior, Separate
    from ._regression.classification import Classified, classify
    from ._regression.conditioning import condition, log_evidence
    from ._regression.held_out import leave_one_out
    from ._regression.least_squares import LeastSquaresFit, estimator_distribution, least_squares
    from ._regression.prediction import Prediction, predict, predict_joint, sample
    from ._regression.ridge_path import RidgePath, ridge_path
    from ._regression.tuning import TuneResult, tune
    from ._storage.archive import load, save
    from .design._propose import Proposal, propose

__version__ = "0.4.0"
__all__ = [
    "AssumptionWarning", "Best", "Classified", "ConvergenceWarning", "LeastSquaresFit", "Model", "NumericalError",
    "Posterior", "PrecisionWarning", "Prediction", "Proposal", "Range", "RidgePath", "Selection", "Separate", "Space",
    "Strategy", "Suggestion", "TuneResult", "basis", "classify", "condition", "criteria", "design", "diagnostics",
    "estimator_distribution", "fit", "gaussian", "least_squares", "leave_one_out", "load", "log_evidence", "predict",
    "predict_joint", "propose", "ridge_path", "sample", "save", "score", "select", "stream", "suggest", "tables",
    "tune",
]  # fmt: skip

# Names load on first use: `jaxlinreg --help` then needs no JAX, and the core needs none of the extras.
_MODULES = ("basis", "criteria", "design", "diagnostics", "gaussian", "optuna", "plot", "sklearn", "stream", "tables")
_HOMES = {
    "_regression.beliefs": ("Model", "Posterior", "Separate"),
    "_recipes.fit": ("fit",),
    "_recipes.parameters": ("Range",),
    "_recipes.space": ("Space",),
    "_recipes.suggest": ("suggest",),
    "_recipes.suggestion": ("Best", "Suggestion"),
    "_recipes.strategy": ("Strategy",),
    "_regression.classification": ("Classified", "classify"),
    "_regression.held_out": ("leave_one_out",),
    "design._propose": ("Proposal", "propose"),
    "_regression.conditioning": ("condition", "log_evidence"),
    "_regression.least_squares": ("LeastSquaresFit", "estimator_distribution", "least_squares"),
    "_regression.prediction": ("Prediction", "predict", "predict_joint", "sample"),
    "_regression.ridge_path": ("RidgePath", "ridge_path"),
    "_regression.tuning": ("TuneResult", "tune"),
    "_greedy.api": ("score", "select"),
    "_greedy.engine": ("Selection",),
    "_storage.archive": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
