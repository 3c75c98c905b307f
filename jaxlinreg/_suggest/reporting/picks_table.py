"""Arrange a `Suggestion` as a table with a row for each of its k picks, to print in part or to give to pandas whole.

The *inputs* are the pool's columns or the Space's parameters, under the caller's names. The *results* are the columns
that `suggest` adds, such as the predictions.
"""

import numbers
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._runtime.display import GAP, DisplayColumn, DisplayTable, first_and_last
from ...tables._cells import Column, columns_of, exact_cells_of, has_column_names, spelling

if TYPE_CHECKING:
    import pandas as pd

# A printed table shows at most this many rows and inputs, and a gap in place of the others.
_MOST_ROWS = 16
_MOST_INPUTS = 8
# It shows at most this many columns of predictions, which is `prediction`, `low` and `high` for four outputs.
_MOST_PREDICTIONS = 12
# Numbers are printed to this many significant digits, unless inputs need more to tell them apart.
_DIGITS = 6
# This many digits tell any two float64 numbers apart.
_ALL_DIGITS = 17


class ColumnNames(NamedTuple):
    """The names that a Suggestion's arrays lack.

    Attributes:
        inputs: a name for each of the model's inputs.
        outputs: a name for each column of `prediction`, if it has columns. They are the outputs, or the classes if a
            row may have several.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class PicksTable(NamedTuple):
    """The fields of a Suggestion that have an entry for each pick, with the names of their columns.

    Attributes:
        indices: the picks' rows in the pool, (k,), or None if they come from a Space.
        x: those rows in the pool's own form, such as a frame or an array, or for a Space a list of dicts.
        prediction: the median label or the likeliest class, (k,), or (k, t) for t outputs. It is NaN with no labels.
        low: the low end of a 95% interval for that label, or NaN for a class.
        high: the high end.
        chance: the probability that a pick meets every requirement and does not fail, (k,).
        scores: the criterion's score when it was picked, (k,).
        names: the names of the columns of `x` and `prediction`.
    """

    indices: np.ndarray | None
    x: Any
    prediction: np.ndarray
    low: np.ndarray
    high: np.ndarray
    chance: np.ndarray
    scores: np.ndarray
    names: ColumnNames

    def as_frame(self) -> "pd.DataFrame":
        """Return every row and column. A result whose name is an input's gets underscores after it."""
        try:
            import pandas as pd
        except ImportError:
            raise ImportError("to_frame needs pandas. Install it with: pip install pandas") from None

        # The two halves are joined by position, since an index may have repeats.
        if isinstance(self.x, pd.DataFrame):
            inputs = self.x.reset_index(drop=True)
        else:
            columns = {name: pd.Series(cells) for name, cells in self._inputs().items()}
            inputs = pd.DataFrame({name: _with_inferred_type(column) for name, column in columns.items()})
        results = self._predictions() | {"chance": self.chance, "score": self.scores}
        results = _renamed_to_avoid(results, list(map(str, inputs.columns)))
        return pd.concat([inputs, pd.DataFrame(results)], axis=1).set_axis(self._index())

    def for_display(self) -> DisplayTable:
        """Return the first and last few rows and columns, without the scores or any result that says nothing."""
        inputs = self._inputs()
        predictions = {name: cells for name, cells in self._predictions().items() if not _is_all_nan(cells)}
        predictions = _renamed_to_avoid(predictions, inputs)
        rows = first_and_last(range(len(self.scores)), _MOST_ROWS)  # One None stands for those that are left out.
        columns = [
            _display_column("", np.asarray(self._index()), rows),
            *_display_columns(inputs, _MOST_INPUTS, rows, keeps_apart=True),
            *_display_columns(predictions, _MOST_PREDICTIONS, rows),
        ]
        if (self.chance < 1).any():
            columns += _display_columns(_renamed_to_avoid({"chance": self.chance.round(3)}, inputs), most=1, rows=rows)

        caption = f"Suggestion of {len(self.scores):,} run{'' if len(self.scores) == 1 else 's'}"
        if None in rows or len(inputs) > _MOST_INPUTS or len(predictions) > _MOST_PREDICTIONS:
            caption += " (to_frame() has every row and column)"
        return DisplayTable(caption, columns)

    def _index(self) -> Any:
        """Return the picks' part of the pool's pandas index, or else their positions in it, or else 0 to k − 1."""
        parts = self.x.values() if isinstance(self.x, dict) else [self.x]
        for part in parts:
            if hasattr(part, "iloc"):
                return part.index
        return range(len(self.scores)) if self.indices is None else self.indices

    def _inputs(self) -> dict[str, np.ndarray]:
        """Return each input's cells, (k,). A cell may hold a vector, and is None where a parameter is absent."""
        if self.indices is None:
            # A Space's run is a dict without the parameters that do not apply to it, so its keys may not be all inputs.
            return {name: np.fromiter((run.get(name) for run in self.x), object) for name in self.names.inputs}
        if isinstance(self.x, list) and not self.x:
            return dict.fromkeys(self.names.inputs, np.zeros(0))
        columns = columns_of(self.x, "x")
        names: Any = columns
        if not has_column_names(self.x):
            series_name = getattr(self.x, "name", None)
            names = [str(series_name)] if series_name else self.names.inputs
        return dict(zip(names, map(_cell_for_each_pick, columns.values()), strict=True))

    def _predictions(self) -> dict[str, np.ndarray]:
        """Return the predictions and the ends of their intervals, with the three columns of an output side by side."""
        fields = {"prediction": self.prediction, "low": self.low, "high": self.high}
        by_output = {
            f"{field}_{output}": cells[:, position]
            for position, output in enumerate(self.names.outputs)
            for field, cells in fields.items()
            if cells.ndim == 2
        }
        return by_output | {field: cells for field, cells in fields.items() if cells.ndim == 1}


def _cell_for_each_pick(column: Column) -> np.ndarray:
    """Return a column as an array, (k,), that loses nothing. A matrix gives a vector for each cell."""
    # NumPy would drop the time zone of an Arrow column or a Polars one.
    if getattr(getattr(column, "type", None), "tz", None):
        return np.fromiter(column.to_pylist(), object)
    if getattr(getattr(column, "dtype", None), "time_zone", None):
        return np.fromiter(column.to_list(), object)
    cells = exact_cells_of(column)  # It keeps integers that are too large for a float.
    return np.fromiter(cells, object) if cells.ndim > 1 else cells


def _with_inferred_type(column: "pd.Series") -> "pd.Series":
    """Give a column of objects the type of its cells, unless they are integers with gaps, which would become floats."""
    if column.hasnans and column.dropna().infer_objects().dtype.kind in "iu":
        return column
    return column.infer_objects()


def _renamed_to_avoid(results: dict[str, np.ndarray], input_names: Collection[str]) -> dict[str, np.ndarray]:
    """Return the results, with as many underscores after a name as make it differ from every other column's."""
    renamed: dict[str, np.ndarray] = {}
    for name, cells in results.items():
        heading = name
        while heading in input_names or heading in renamed or (heading != name and heading in results):
            heading += "_"
        renamed[heading] = cells
    return renamed


def _is_all_nan(cells: np.ndarray) -> bool:
    return cells.dtype.kind == "f" and bool(np.isnan(cells).all())


def _display_columns(
    columns: dict[str, np.ndarray], most: int, rows: Sequence[int | None], keeps_apart: bool = False
) -> list[DisplayColumn]:
    """Return up to `most` of the columns, with a gap for the others."""
    gap = DisplayColumn(GAP, [GAP] * len(rows))
    names = first_and_last(list(columns), most)
    return [gap if name is None else _display_column(name, columns[name], rows, keeps_apart) for name in names]


def _display_column(
    heading: str, cells: np.ndarray, rows: Sequence[int | None], keeps_apart: bool = False
) -> DisplayColumn:
    """Return these rows of a column, with a gap for None. With `keeps_apart`, different numbers never look the same."""
    shown = [cells[row] for row in rows if row is not None]
    digits = _DIGITS
    if keeps_apart:
        # Inputs such as times may differ only in their last digits.
        floats = {cell for cell in shown if isinstance(cell, float | np.floating) and not np.isnan(cell)}
        while digits < _ALL_DIGITS and len({_cell_text(cell, digits) for cell in floats}) < len(floats):
            digits += 1
    has_numbers = all(isinstance(cell, numbers.Real) or cell is None for cell in shown)
    return DisplayColumn(heading, [GAP if row is None else _cell_text(cells[row], digits) for row in rows], has_numbers)


def _cell_text(cell: object, digits: int) -> str:
    """Return a number to this many significant digits, a vector by its length, and nothing for a missing value."""
    if isinstance(cell, float | np.floating) and not np.isnan(cell):
        return f"{float(cell):z.{digits}g}"
    if isinstance(cell, np.ndarray) or (isinstance(cell, list) and len(cell) > _MOST_INPUTS):
        return f"[{np.size(cell)} values]"
    # `spelling` gives a level's text, or "" if it is missing. It would convert a time to UTC and drop the time zone.
    return str(cell) if getattr(cell, "tzinfo", None) else spelling(cell)
