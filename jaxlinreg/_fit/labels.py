"""Read labels: quantities of one output or several, or classes, and their known noise."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._arrays.inputs import host_array
from .._runtime.errors import RowError
from .._runtime.types import Table, shape_of
from ..tables._cells import columns_of, has_names, is_table, numbers_as_text, numbers_in
from ..tables._classes import Classes, looks_like_classes
from ..tables._tags import tags_in


class Series(NamedTuple):
    """The columns that one model has, their known noise, and which labels the caller vouched for by giving that."""

    columns: np.ndarray
    noise: np.ndarray
    is_trusted: np.ndarray
    name: str | None = None
    classes: Classes | None = None


@dataclasses.dataclass(frozen=True)
class Labels:
    """`columns` has one for each output, with NaN where a label is missing, or else an indicator for each class.

    `noise` has each label's known standard deviation, or NaN for an output that has none given, and
    `shape` is that of one row of y.
    """

    columns: np.ndarray
    noise: np.ndarray
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    classes: Classes | None = None

    @classmethod
    def of(cls, y: Table, n: int, are_classes: bool | None = False, noise: Table | None = None) -> "Labels":
        if are_classes is None and (are_classes := looks_like_classes(y)):
            _refuse_numbers_as_text(y)
        if are_classes:
            if noise is not None:
                raise ValueError("noise= is for labels that are quantities, and these are classes. Leave it out.")
            classes = Classes.of(y)
            indicators = classes.indicators(y)
            if len(indicators) != n:
                raise ValueError(f"Expected y of shape ({n},), one label per row of x; got ({len(indicators)},).")
            return cls(indicators, np.zeros((n, 1)), (), (), classes)
        values, names = _quantities(y, "y")
        if values.ndim not in (1, 2) or len(values) != n or values.shape[1:] == (0,):
            raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {values.shape}.")
        columns = values[:, None] if values.ndim == 1 else values
        return cls(columns, _known_noise(noise, columns, names), values.shape[1:], names)

    def replaced(self, where: np.ndarray, value: float) -> "Labels":
        """Returns a copy with this value in place of some labels, which are marked as (n, t)."""
        columns = np.where(where, value, self.columns) if where.any() else self.columns.copy()
        return dataclasses.replace(self, columns=columns)

    def by_output(self) -> list[Series]:
        """All the classes share one model. Among other deviations a zero is one not known, and alone it is exact."""
        if self.classes is not None:
            return [Series(self.columns, self.noise[:, 0], np.zeros(len(self.columns), bool), None, self.classes)]
        names = self.names or [None] * self.columns.shape[1]
        return [
            Series(column[:, None], np.nan_to_num(noise), (noise > 0) | (noise == 0).all(), name)
            for column, noise, name in zip(self.columns.T, self.noise.T, names, strict=True)
        ]


def _quantities(table: Table, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The numbers, (n,) or (n, t), with NaN where one is missing, and their columns' names if they have any."""
    if name == "y" and tags_in(table) is not None:
        raise TypeError(
            "Labels must be numbers, in a rectangular array such as np.stack makes. If y holds each row's tags, pass "
            'classes=True to fit, or aim="classify" to suggest.'
        )
    if not (is_table(table) or hasattr(table, "isna")):
        return host_array(table, name), ()
    columns = columns_of(table, name)
    try:
        values = np.column_stack([numbers_in(cells, label, name) for label, cells in columns.items()])
    except TypeError as error:
        raise TypeError(f'Labels must be numbers, except for one column of classes to "classify". {error}') from None
    if has_names(table):
        return values, tuple(columns)
    return values[:, 0] if len(shape_of(table)) == 1 else values, ()


def _refuse_numbers_as_text(y: Table) -> None:
    """One cell such as "n/a" turns a column of quantities into text, which would then pass for classes."""
    if (tags := tags_in(y)) is None:
        (cells,) = columns_of(y, "y").values()
        rows = np.arange(len(cells))
    else:
        cells = np.fromiter((tag for cell in tags for tag in cell), object)
        rows = np.repeat(np.arange(len(tags)), list(map(len, tags)))
    if (stray := numbers_as_text(cells)) is not None:
        position, cell = stray
        row = int(rows[position])
        problem = f"is the text {cell!r}, and most labels look like quantities"
        raise RowError(f"Row {row} of y {problem}. Convert them to numbers, or ask for classes.", [row], problem)


def _known_noise(noise: Table | None, labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    if noise is None:
        return np.full(labels.shape, np.nan)
    values, own_names = _quantities(noise, "noise")
    is_given = np.ones(labels.shape[1], bool)
    if isinstance(noise, Mapping) and labels.shape[1] > 1:
        names = names or tuple(map(str, range(labels.shape[1])))
    if names and own_names:
        if strays := [name for name in own_names if name not in names]:
            raise ValueError(f"noise names {strays}, which y lacks. It has {list(names)[:20]}.")
        is_given = np.isin(names, own_names)
        by_name = dict(zip(own_names, values.T, strict=True))
        values = np.column_stack([by_name.get(name, np.zeros(len(values))) for name in names])
    values = values[:, None] if values.ndim == 1 else values
    if values.shape not in ((), labels.shape):
        raise ValueError(f"Expected noise to be one number, or one for each label, {labels.shape}; got {values.shape}.")
    values = np.where(np.isfinite(labels), values, 0).astype(float)
    refuse_rows(
        ~(np.isfinite(values) & (values >= 0)), "noise", "is not a standard deviation", "Use 0 where none is known"
    )
    return np.where(is_given, values, np.nan)


def refuse_rows(is_bad: np.ndarray, name: str, problem: str, advice: str = "Correct it or remove it") -> None:
    if len(rows := np.flatnonzero(is_bad.any(tuple(range(1, is_bad.ndim))))):
        raise RowError(f"Row {rows[0]} of {name} {problem}. {advice}.", rows, problem)
