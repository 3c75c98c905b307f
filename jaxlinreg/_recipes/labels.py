"""Read labels: one output or several, by name or by position."""

import numpy as np

from .._runtime.errors import AssumptionWarning, warn
from .._runtime.inputs import host_array
from .._runtime.types import Table
from ..tables._cells import columns_of, has_names, is_table, numbers_in

# A gross outlier lies this many times the other labels' range beyond them.
_GROSS = 10


def read_labels(y: Table, n: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels, (n,) or (n, t), with NaN where one is missing, and the outputs' names if they have any."""
    names: tuple[str, ...] = ()
    if is_table(y):
        columns = columns_of(y, "y")
        try:
            labels = np.column_stack([numbers_in(cells, name, "y") for name, cells in columns.items()])
        except TypeError as error:
            raise TypeError(f"Labels must be numbers: this is regression, and takes no classes. {error}") from None
        if has_names(y):
            names = tuple(columns)
        elif np.ndim(y) == 1:  # type: ignore[arg-type]
            labels = labels[:, 0]
    else:
        labels = host_array(y, "y")
    if labels.ndim not in (1, 2) or len(labels) != n or labels.shape[1:] == (0,):
        raise ValueError(f"Expected y of shape ({n},) or ({n}, t), one row per row of x; got {labels.shape}.")
    return labels, names


def require_finite(is_bad: np.ndarray, name: str) -> None:
    if is_bad.any():
        row = is_bad.reshape(len(is_bad), -1).any(1).argmax()
        raise ValueError(f"Row {row} of {name} has a missing value or an infinity. Correct it or remove it.")


def warn_of_outliers(labels: np.ndarray, rows: np.ndarray) -> None:
    """Name the few labels, if any, that are so far from the rest that they would set the model's whole scale."""
    if len(labels) < 8:
        return
    values = labels.astype(float)
    few = min(len(values) // 8, 5)
    low, high = np.partition(values, [few, -1 - few])[[few, -1 - few]]
    reach = _GROSS * (high - low)
    is_far = (values < low - reach) | (values > high + reach)
    if high > low and is_far.any():
        rest = values[~is_far]
        is_far &= np.abs(values - np.median(rest)) > _GROSS * np.ptp(rest)
    if high > low and is_far.any():
        warn(
            f"Row {rows[is_far][0]} has the label {values[is_far][0]:.6g}, where most lie between {low:.6g} and "
            f"{high:.6g}. Such an outlier can ruin the fit. Correct it, remove it, or fit the labels' logarithms.",
            AssumptionWarning,
        )
