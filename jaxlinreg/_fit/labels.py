"""This module reads the caller's labels, their known noise and their range.

Labels are either quantities or classes. Each column of quantities is an *output*, and gets a model to itself. Classes
become indicator columns, which all share one model and so count as one output. There are n rows and t outputs.
An output's *range*, from `label_range=`, is the (low, high) of the labels that are possible at all.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from .._arrays.inputs import host_array
from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ..tables._cells import columns_of, find_number_as_text, has_column_names, is_table, numbers_in
from ..tables._classes import Classes, looks_like_classes
from ..tables._tags import tags_in

#: This is the (low, high) of one output, with None for an open side.
Bounds: TypeAlias = tuple[float | None, float | None]
#: An output is given by its name or its position.
BoundsByOutput: TypeAlias = Mapping[str, Bounds] | Mapping[int, Bounds]


class OutputLabels(NamedTuple):
    """The labels that one model is fitted to.

    Attributes:
        columns: one quantity, (n, 1), or an indicator for each class, (n, classes).
        known_noise: each label's known standard deviation, or 0, (n,).
        has_known_noise: True where the caller gave that deviation, (n,). Such a label is never left out as a typo, or
            as a number such as −999 that stands for a missing value.
        name: the output's name, if it has one.
        classes: the classes, if these are their indicators.
    """

    columns: np.ndarray
    known_noise: np.ndarray
    has_known_noise: np.ndarray
    name: str | None = None
    classes: Classes | None = None


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of all the outputs.

    Attributes:
        columns: one for each output, (n, t), with NaN where a label is missing, or else an indicator for each class.
        known_noise: each label's known standard deviation, (n, t), or NaN for an output that was given none. For
            classes it is zeros, (n, 1).
        shape: the shape of one row of y, which is (t,) for a table of quantities and otherwise ().
        names: the outputs' names, if they have any.
        classes: the classes, if the labels are classes.
    """

    columns: np.ndarray
    known_noise: np.ndarray
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    classes: Classes | None = None

    @classmethod
    def of(cls, y: Table, n: int, are_classes: bool | None = False, noise: Table | None = None) -> "Labels":
        """Read the labels of n rows. If `are_classes` is None, text and categorical data are taken for classes."""
        if are_classes is None:
            are_classes = looks_like_classes(y)
            if are_classes:
                _refuse_numbers_as_text(y)
        if are_classes:
            if noise is not None:
                raise ValueError("noise= is for labels that are quantities, and these are classes. Leave it out.")
            classes = Classes.of(y)
            indicators = classes.indicators(y)
            if len(indicators) != n:
                raise ValueError(f"Expected y of shape ({n},), one label per row of x; got ({len(indicators)},).")
            return cls(indicators, known_noise=np.zeros((n, 1)), shape=(), classes=classes)
        values, names = _read_quantities(y, "y")
        if values.ndim not in (1, 2) or len(values) != n or values.shape[1:] == (0,):
            raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {values.shape}.")
        columns = values[:, None] if values.ndim == 1 else values
        return cls(columns, _read_known_noise(noise, columns, names), shape=values.shape[1:], names=names)

    def replaced(self, where: np.ndarray, value: float) -> "Labels":
        """Return a copy with this value in place of the labels that `where`, (n, t), marks."""
        columns = np.where(where, value, self.columns) if where.any() else self.columns.copy()
        return dataclasses.replace(self, columns=columns)

    def by_output(self) -> list[OutputLabels]:
        """Return the labels of each model.

        A known deviation of zero means "not known" if the output has other deviations, and "exact" if all are zero.
        """
        if self.classes is not None:
            has_known_noise = np.zeros(len(self.columns), bool)
            return [OutputLabels(self.columns, self.known_noise[:, 0], has_known_noise, classes=self.classes)]
        names = self.names or [None] * self.columns.shape[1]
        return [
            OutputLabels(column[:, None], np.nan_to_num(noise), (noise > 0) | (noise == 0).all(), name)
            for column, noise, name in zip(self.columns.T, self.known_noise.T, names, strict=True)
        ]


def _read_quantities(table: Table, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the numbers, (n,) or (n, t), with NaN where one is missing, and their columns' names if they have any.

    `name` is the argument's, "y" or "noise". *Tags*, which are a collection of classes for each row, are refused in y.
    """
    if name == "y" and tags_in(table) is not None:
        raise TypeError(
            "Labels must be numbers, in a rectangular array such as np.stack makes. If y holds each row's tags, pass "
            'classes=True to fit, or aim="classify" to suggest.'
        )
    is_pandas = hasattr(table, "isna")
    if not (is_table(table) or is_pandas):
        return host_array(table, name), ()
    columns = columns_of(table, name)
    try:
        values = np.column_stack([numbers_in(cells, heading, name) for heading, cells in columns.items()])
    except TypeError as error:
        raise TypeError(f'Labels must be numbers, except for one column of classes to "classify". {error}') from None
    if has_column_names(table):
        return values, tuple(columns)
    if len(shape_of(table)) == 1:
        return values[:, 0], ()
    return values, ()


def _refuse_numbers_as_text(y: Table) -> None:
    """Raise if most labels are numbers in text. One cell such as "n/a" would otherwise turn them all into classes.

    Where each row of y is a collection of classes, its *tags*, every tag counts as a label.
    """
    tags = tags_in(y)
    if tags is None:
        (cells,) = columns_of(y, "y").values()
        rows = np.arange(len(cells))
    else:
        cells = np.fromiter((tag for cell in tags for tag in cell), object)
        rows = np.repeat(np.arange(len(tags)), list(map(len, tags)))
    # If most cells are numbers, this is the first that is not one, or else the first number.
    to_blame = find_number_as_text(cells)
    if to_blame is not None:
        position, cell = to_blame
        row = int(rows[position])
        problem = f"is the text {cell!r}, and most labels look like quantities"
        raise RowError(f"Row {row} of y {problem}. Convert them to numbers, or ask for classes.", [row], problem)


def _read_known_noise(noise: Table | None, labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    """Return a deviation for each of the labels, (n, t), with NaN for the outputs that `noise` leaves out."""
    if noise is None:
        return np.full(labels.shape, np.nan)
    values, noise_names = _read_quantities(noise, "noise")
    is_given = np.ones(labels.shape[1], bool)
    if isinstance(noise, Mapping) and labels.shape[1] > 1 and not names:
        names = tuple(map(str, range(labels.shape[1])))  # A dict may then give the outputs by position.
    if names and noise_names:
        if strays := [name for name in noise_names if name not in names]:
            raise ValueError(f"noise names {strays}, which y lacks. It has {list(names)[:20]}.")
        is_given = np.isin(names, noise_names)
        by_name = dict(zip(noise_names, values.T, strict=True))
        values = np.column_stack([by_name.get(name, np.zeros(len(values))) for name in names])
    values = values[:, None] if values.ndim == 1 else values
    if values.shape not in ((), labels.shape):
        raise ValueError(f"Expected noise to be one number, or one for each label, {labels.shape}; got {values.shape}.")
    values = np.where(np.isfinite(labels), values, 0).astype(float)
    is_deviation = np.isfinite(values) & (values >= 0)
    refuse_rows(~is_deviation, "noise", "is not a standard deviation", "Use 0 where none is known")
    return np.where(is_given, values, np.nan)


def position_of_output(output: object, names: tuple[str, ...], n_outputs: int, argument: str) -> int:
    """Return the position of an output that an argument gives by name or by position."""
    if str(output) in names:
        return names.index(str(output))
    if isinstance(output, numbers.Integral) and 0 <= int(output) < n_outputs:
        return int(output)
    choices = list(names or range(n_outputs))
    raise ValueError(f"{argument} names the output {output!r}, which y lacks. It has {choices[:20]}.")


def read_bounds(output: object, bounds: Bounds, name: str) -> tuple[float, float]:
    """Return (low, high) as floats, with an infinity for an open side, or raise. `name` is the argument's."""
    try:
        low, high = bounds
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high or (math.isinf(low) and math.isinf(high)):
        raise ValueError(
            f"Expected (low, high) with low < high in {name}[{output!r}], with None for one open side; got {bounds!r}."
        )
    return low, high


def read_ranges(label_range: BoundsByOutput | Bounds | None, labels: Labels) -> dict[int, tuple[float, float]]:
    """Return each range by its output's position, and raise at a label outside it. One pair is for every output."""
    if label_range is None:
        return {}
    if labels.classes is not None:
        raise ValueError("label_range is for quantities, and these labels are classes. Leave it out.")
    n_outputs = labels.columns.shape[1]
    by_output = label_range if isinstance(label_range, Mapping) else dict.fromkeys(range(n_outputs), label_range)
    ranges = {}
    for output, bounds in by_output.items():
        position = position_of_output(output, labels.names, n_outputs, "label_range")
        low, high = read_bounds(output, bounds, "label_range")
        ranges[position] = low, high
        column = labels.columns[:, position]
        is_outside = np.isfinite(column) & ((column < low) | (column > high))
        advice = f"Correct rows {np.flatnonzero(is_outside)[:20].tolist()}, or widen label_range"
        refuse_rows(is_outside, "y", f"has a label outside {low:g} to {high:g}", advice)
    return ranges


def refuse_rows(is_bad: np.ndarray, name: str, problem: str, advice: str = "Correct it or remove it") -> None:
    """Raise a RowError if `is_bad`, (n, ...), marks anything in any row of the table called `name`."""
    rows = np.flatnonzero(is_bad.any(tuple(range(1, is_bad.ndim))))
    if len(rows):
        raise RowError(f"Row {rows[0]} of {name} {problem}. {advice}.", rows, problem)
