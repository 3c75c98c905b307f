"""Checks on the two dangers of active selection: picks that are invalid inputs, and a model that is wrong."""

from .._runtime.errors import ColumnWarning, OutlierWarning, RowError, collecting
from .._runtime.progress import listening, showing_progress
from .._survey.outliers import outliers
from ._backtest import Backtest, backtest
from ._effects import Effects, effects, importance
from ._findings import Findings, findings
from ._front import pareto_front
from ._report import as_text, report

__all__ = [
    "Backtest", "ColumnWarning", "Effects", "Findings", "OutlierWarning", "RowError", "as_text", "backtest",
    "collecting", "effects", "findings", "importance", "listening", "outliers", "pareto_front", "report",
    "showing_progress",
]  # fmt: skip
