"""Checks on the two dangers of active selection: picks that are invalid inputs, and a model that is wrong."""

from .._runtime.progress import listening, showing_progress
from ._backtest import Backtest, backtest
from ._effects import Effects, effects, importance
from ._findings import Findings, findings
from ._front import pareto_front
from ._outliers import outliers
from ._report import as_text, report

__all__ = [
    "Backtest", "Effects", "Findings", "as_text", "backtest", "effects", "findings", "importance", "listening",
    "outliers", "pareto_front", "report", "showing_progress",
]  # fmt: skip
