"""Linear basis-function regression and active selection in pure-functional JAX."""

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
    from ._inference.model import Model
    from ._inference.prediction import predict, predict_joint, predict_mean, sample
    from ._inference.process.process import Process
    from ._inference.tuning.tune import TuneResult, tune
    from ._inference.view import Prediction
    from ._inference.weights.least_squares import LeastSquaresFit, estimator_distribution, least_squares
    from ._inference.weights.posterior import Posterior
    from ._inference.weights.ridge_path import RidgePath, ridge_path
    from ._selection.engine import Selection
    from ._selection.propose import Proposal, propose
    from ._selection.select import score, select
    from ._spaces.parameters import Range
    from ._spaces.space import Space
    from ._storage.archive import load, save
    from ._suggest.strategy import Strategy
    from ._suggest.suggest import suggest
    from ._suggest.suggestion import Best, Suggestion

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
    "_inference.beliefs": ("Separate",),
    "_inference.model": ("Model",),
    "_inference.weights.posterior": ("Posterior",),
    "_inference.process.process": ("Process",),
    "_inference.view": ("Prediction",),
    "_fit.fit": ("fit",),
    "_spaces.parameters": ("Range",),
    "_spaces.space": ("Space",),
    "_suggest.suggest": ("suggest",),
    "_suggest.suggestion": ("Best", "Suggestion"),
    "_suggest.strategy": ("Strategy",),
    "_inference.classification": ("Classified", "classify"),
    "_selection.propose": ("Proposal", "propose"),
    "_inference.conditioning": ("condition", "leave_one_out", "log_evidence"),
    "_inference.weights.least_squares": ("LeastSquaresFit", "estimator_distribution", "least_squares"),
    "_inference.prediction": ("predict", "predict_joint", "predict_mean", "sample"),
    "_inference.weights.ridge_path": ("RidgePath", "ridge_path"),
    "_inference.tuning.tune": ("TuneResult", "tune"),
    "_selection.select": ("score", "select"),
    "_selection.engine": ("Selection",),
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
