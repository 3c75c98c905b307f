"""Checks on the two dangers of active selection: picks that are invalid inputs, and a model that is wrong."""

from .._base.progress import listening
from ._backtest import Backtest, backtest
from ._outliers import outliers

__all__ = ["Backtest", "backtest", "listening", "outliers"]
