"""Read labels: quantities of one output or several, or classes, and their known noise."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._runtime.errors import AssumptionWarning, RowError, warn
from .._runtime.inputs import host_array
from .._runtime.types import Table, shape_of
from ..tables._cells import columns_of, has_names, is_table, numbers_as_text, numbers_in
from ..tables._classes import Classes, looks_like_classes

# A gross outlier lies this many times as far out as the label before it.
_GROSS = 20


@dataclasses.dataclass(frozen=True)
class Labels:
    """`columns` has one for each output, with NaN where a label is missing, or else an indicator for each class.

    `noise` has each label's known standard deviation, and `shape` is that of one row of y.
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

    def by_output(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The columns that each model has, and their known noise. All the classes share one."""
        if self.classes is not None:
            return [(self.columns, self.noise[:, 0])]
        return [(column[:, None], noise) for column, noise in zip(self.columns.T, self.noise.T, strict=True)]


def _quantities(table: Table, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The numbers, (n,) or (n, t), with NaN where one is missing, and their columns' names if they have any."""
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
    (cells,) = columns_of(y, "y").values()
    if (found := numbers_as_text(cells)) is not None:
        row, cell = found
        problem = f"is the text {cell!r}, and most labels look like quantities"
        raise RowError(f"Row {row} of y {problem}. Convert them to numbers, or ask for classes.", [row], problem)


def _known_noise(noise: Table | None, labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    if noise is None:
        return np.zeros(labels.shape)
    values, own_names = _quantities(noise, "noise")
    if isinstance(noise, Mapping) and labels.shape[1] > 1:
        names = names or tuple(map(str, range(labels.shape[1])))
    if names and own_names:
        if strays := [name for name in own_names if name not in names]:
            raise ValueError(f"noise names {strays}, which y lacks. It has {list(names)[:20]}.")
        by_name = dict(zip(own_names, values.T, strict=True))
        values = np.column_stack([by_name.get(name, np.zeros(len(values))) for name in names])
    values = values[:, None] if values.ndim == 1 else values
    if values.shape not in ((), labels.shape):
        raise ValueError(f"Expected noise to be one number, or one for each label, {labels.shape}; got {values.shape}.")
    values = np.where(np.isfinite(labels), values, 0).astype(float)
    refuse_rows(
        ~(np.isfinite(values) & (values >= 0)), "noise", "is not a standard deviation", "Use 0 where none is known"
    )
    return values


def refuse_rows(is_bad: np.ndarray, name: str, problem: str, advice: str = "Correct it or remove it") -> None:
    if len(rows := np.flatnonzero(is_bad.any(tuple(range(1, is_bad.ndim))))):
        raise RowError(f"Row {rows[0]} of {name} {problem}. {advice}.", rows, problem)


def is_gross(distances: np.ndarray) -> np.ndarray:
    """Which of these distances lie beyond a wide gap in their farther half."""
    ordered = np.sort(distances)[len(distances) // 2 :]
    is_gap = (ordered[:-1] > 0) & (ordered[1:] / _GROSS > ordered[:-1])
    return distances > (ordered[is_gap.argmax()] if is_gap.any() else np.inf)


def warn_of_outliers(labels: np.ndarray) -> None:
    """Name the few labels, if any, that are so far from the rest that they would set the model's whole scale."""
    rows = np.flatnonzero(np.isfinite(labels))
    values = labels[rows].astype(float)
    is_far = is_gross(np.abs(values - np.median(values)))
    if 0 < is_far.sum() <= min(len(values) // 8, 5):
        warn(
            f"Row {rows[is_far][0]} has the label {values[is_far][0]:.6g}, where most lie between "
            f"{values[~is_far].min():.6g} and {values[~is_far].max():.6g}. Such an outlier can ruin the fit. "
            "Correct it, remove it, or fit the labels' logarithms.",
            AssumptionWarning,
        )
