"""Find how a belief's prediction moves with each input: how far, by its importance, and in what way, by its curve.

An *input* is one column, or all the columns of an *embedding* (a vector in each row). A *run* is one of the n rows of
data. A *conditional* parameter is an input that only some runs have. A *mixture* is some columns with a fixed total.

In a `NamedInputs`, `x` is the encoded runs, (n, d), and `names` and `columns` have an entry for each input. `logs` and
`conditional` list columns' positions, and `categories` is {categorical column's position: {code: level's name}}.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from .._fit.calibration import NORMAL_95
from .._inference.beliefs import Belief, SingleBelief, component_of, model_of
from .._inference.classification import classify
from .._inference.model import with_columns_resolved
from .._inference.prediction import predict, predict_mean
from .._runtime.errors import ColumnWarning, collecting
from .._runtime.pytree import summary_repr
from .._runtime.types import Table
from ..design._terms import find_mixture
from ._inputs import NamedInputs, sampled_rows

# The importance is measured on this many rows. Their shuffled copies are predicted in batches, to bound the memory.
_SHUFFLED_ROWS = 256
_ROWS_AT_ONCE = 4096
_CURVE_POINTS = 49


def importance(belief: Belief, x: Table) -> np.ndarray:
    """Return how far the predicted mean moves with each column, (d,), interactions included, in the labels' units.

    This is a permutation importance: the root-mean-square change in the mean, divided by √2, when that column is taken
    from another random row. It uses 256 rows, drawn with replacement. It ranks the inputs, but is no significance test.
    `summary` gives the same by name.

    Args:
        belief: a prior or posterior for one output.
        x: inputs that show how each column varies, (n, d).
    """
    belief = with_columns_resolved(belief, x)  # This looks up in x any columns that the kernel names.
    rows = sampled_rows(belief, x)  # These are encoded, and are a random sample if x is long.
    return permutation_importance(belief, rows, [[column] for column in range(rows.shape[1])])


def permutation_importance(belief: Belief, rows: np.ndarray, groups: list[list[int]]) -> np.ndarray:
    """Return the `importance` of each group of the encoded rows' columns, which are shuffled together.

    The groups must hold each column once. With several outputs, the squared changes are averaged over them.
    """
    originals, donors = rows[np.random.default_rng(0).integers(len(rows), size=(2, _SHUFFLED_ROWS))]
    group_of_column = np.zeros(rows.shape[1], int)
    for group, columns in enumerate(groups):
        group_of_column[columns] = group
    # Only the rows that change are predicted again. In a sparse column, such as a fingerprint's bit, those are few.
    differs = (originals != donors) & ~(np.isnan(originals) & np.isnan(donors))
    changed_groups, changed_rows = np.nonzero([differs[:, columns].any(1) for columns in groups])

    def means_at(x: np.ndarray) -> np.ndarray:
        with collecting(ColumnWarning):  # Do not warn again of levels that the belief has not seen.
            return np.asarray(predict_mean(belief, x), float).reshape(len(x), -1)

    means = means_at(originals)
    squares = np.zeros(len(groups))
    for start in range(0, len(changed_rows), _ROWS_AT_ONCE):
        batch_groups, batch_rows = (part[start : start + _ROWS_AT_ONCE] for part in (changed_groups, changed_rows))
        shuffled = np.where(batch_groups[:, None] == group_of_column, donors[batch_rows], originals[batch_rows])
        np.add.at(squares, batch_groups, np.square(means_at(shuffled) - means[batch_rows]).mean(1))
    # The difference of two independent draws has twice the variance of one.
    return np.sqrt(squares / _SHUFFLED_ROWS / 2)


def most_important_first(importances: np.ndarray) -> list[int]:
    """Order the inputs by their importances, (inputs,) or (inputs, t). Ties keep their order.

    With several outputs, each input counts by its greatest share of any one output's total.
    """
    by_output = np.nan_to_num(importances if importances.ndim == 2 else importances[:, None])
    totals = by_output.sum(0)
    return np.argsort(-(by_output / np.where(totals > 0, totals, 1)).max(1), kind="stable").tolist()


@dataclasses.dataclass(frozen=True, repr=False)
class Curve:
    """The prediction along one input, with the others at their means or commonest levels.

    If the input is part of a mixture (inputs with a fixed total), the other parts are rescaled to keep that total.

    Attributes:
        name: the input's name.
        levels: its levels' names, or None if it is numeric. With levels, `x` and `grid` hold positions among them.
        x: that input in each run, (n,), with NaN where it is missing.
        grid: the values of that input at which the predictions are made.
        mean: the predicted mean at each point of the grid. For classes it is their probabilities, (points, classes).
        deviation: the standard deviation of the latent value there, which leaves out the noise. For classes it is NaN.
        is_log: whether the belief takes this input on a log scale, on which the grid is then evenly spaced.
        classes: the names of the classes, or None if the labels are quantities.
    """

    name: str
    levels: Sequence[str] | None
    x: np.ndarray
    grid: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    is_log: bool = False
    classes: Sequence[str] | None = None

    def __repr__(self) -> str:
        return summary_repr(self, vars(self))

    @property
    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the low and the high ends of a 95% interval for the latent value, at each point of the grid."""
        return self.mean - NORMAL_95 * self.deviation, self.mean + NORMAL_95 * self.deviation


def inputs_with_curves(inputs: NamedInputs) -> list[int]:
    """Return the positions of the inputs that have a curve: all but embeddings, and columns that hold no value."""
    return [
        position
        for position, columns in enumerate(inputs.columns)
        if len(columns) == 1 and not np.isnan(_values_in_runs(inputs, columns[0])).all()
    ]


def curves_along(belief: SingleBelief, inputs: NamedInputs, positions: Sequence[int]) -> list[Curve]:
    """Predict along the inputs at these positions: over each one's range in the runs, or at each level they have."""
    if not positions:
        return []
    inputs = inputs._replace(x=inputs.x.astype(float))
    # A basis may declare which columns are a mixture. Otherwise they are looked for in the runs.
    mixture = list(getattr(component_of(belief), "mixture", None) or find_mixture(inputs.x))
    with collecting(ColumnWarning):  # Do not warn again of levels that the belief has not seen.
        return [_curve(belief, inputs, position, mixture) for position in positions]


def _curve(belief: SingleBelief, inputs: NamedInputs, position: int, mixture: list[int]) -> Curve:
    """Predict along one input, with the other columns held at `_typical_row`.

    But if the input is one of the columns in `mixture`, the rest of those are rescaled to keep their total.
    """
    (column,) = inputs.columns[position]
    levels = inputs.categories.get(column)
    in_runs = _values_in_runs(inputs, column)
    is_present = ~np.isnan(in_runs)
    is_log = column in inputs.logs
    if levels:
        grid = np.unique(in_runs[is_present])
        encoded_grid = np.array(list(levels), float)[grid.astype(int)]
    else:
        spaced = np.geomspace if is_log else np.linspace
        encoded_grid = grid = spaced(np.nanmin(in_runs), np.nanmax(in_runs), _CURVE_POINTS)
    # A conditional parameter means something only in the kind of run that has it.
    runs = inputs.x[is_present] if column in inputs.conditional else inputs.x
    rows = np.tile(_typical_row(inputs._replace(x=runs)), (len(grid), 1))
    if column in mixture:
        # The other parts make up the rest of the total, in their mean proportions.
        means = runs[:, mixture].mean(0)
        shares = np.where(np.array(mixture) == column, 0, means)
        rows[:, mixture] = (means.sum() - encoded_grid)[:, None] * shares / shares.sum()
    rows[:, column] = encoded_grid

    classes = None
    if model_of(belief)._classes is None:
        prediction = predict(belief, rows)
        mean, deviation = np.asarray(prediction.mean, float), np.sqrt(np.asarray(prediction.latent_variance, float))
    else:
        classified = classify(belief, rows)
        mean, classes = np.asarray(classified.probabilities, float), list(map(str, classified.classes))
        deviation = np.full(mean.shape, np.nan)
    level_names = list(levels.values()) if levels else None
    return Curve(inputs.names[position], level_names, in_runs, grid, mean, deviation, is_log, classes)


def _typical_row(inputs: NamedInputs) -> np.ndarray:
    """Return each column's mean (geometric, on a log scale), or its commonest code if it is categorical, (d,).

    An empty column gives NaN, and so does a conditional parameter that most of the runs lack.
    """
    known = np.ma.masked_invalid(inputs.x)
    row = known.mean(0).filled(np.nan)
    for column in inputs.logs:
        row[column] = np.exp(np.ma.filled(np.ma.log(known[:, column]).mean(), np.nan))
    for column in inputs.categories:
        codes, counts = np.unique(known[:, column].compressed(), return_counts=True)
        row[column] = codes[counts.argmax()] if len(codes) else np.nan
    for column in inputs.conditional:
        if np.isnan(inputs.x[:, column]).mean() > 0.5:
            row[column] = np.nan
    return row


def _values_in_runs(inputs: NamedInputs, column: int) -> np.ndarray:
    """Return a column's numbers, or the positions of its levels if it is categorical, (n,)."""
    levels = inputs.categories.get(column)
    return _level_positions(inputs.x[:, column], levels) if levels else inputs.x[:, column]


def _level_positions(codes: np.ndarray, levels: Mapping[float, str]) -> np.ndarray:
    """Return each code's position among the levels. It is NaN for a missing value or an unknown level."""
    positions = {code: position for position, code in enumerate(levels)}
    # The keys of `levels` are codes that were rounded to float32, so these must be rounded too.
    return np.array([positions.get(code, np.nan) for code in codes.astype(np.float32).tolist()], float)
