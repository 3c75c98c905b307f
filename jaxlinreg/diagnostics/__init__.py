"""Check the data, the model and the picks (the rows that selection chooses), and report on them.

- The data: `outliers` among the inputs, `suspect_labels`, and the `pareto_front` of the runs.
- The model: each input's `effects` or `importance`, and the `findings` of a fit, which `report` and `as_text` show.
- The picks: `backtest` replays selection on labelled data, against random sampling.
- The library's warnings and progress: `collecting`, `listening` and `showing_progress`.
"""

from .._preprocessing.outliers import outliers
from .._runtime.errors import ColumnWarning, LabelWarning, OutlierWarning, RowError, collecting
from .._runtime.progress import listening, showing_progress
from ._backtest import Backtest, backtest
from ._effects import Effects, effects
from ._findings import Findings, findings
from ._front import pareto_front
from ._report import as_text, report
from ._sensitivity import Curve, importance
from ._suspects import suspect_labels

__all__ = [
    "Backtest", "ColumnWarning", "Curve", "Effects", "Findings", "LabelWarning", "OutlierWarning", "RowError",
    "as_text", "backtest", "collecting", "effects", "findings", "importance", "listening", "outliers", "pareto_front",
    "report", "showing_progress", "suspect_labels",
]  # fmt: skip
