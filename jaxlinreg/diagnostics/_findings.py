"""All that is worth saying about a fit to one response."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import host_array
from .._inference.beliefs import labels_as_modelled, view_of
from .._inference.conditioning import leave_one_out
from .._inference.prediction import predict, predict_mean
from .._inference.process.process import Process
from .._inference.weights.posterior import Posterior
from .._runtime.errors import NumericalError
from .._runtime.pytree import summary_repr
from .._runtime.types import ArrayLike, Table
from ..design._terms import find_mixture
from ..tables._cells import has_names, input_columns
from ..tables._classes import Classes
from ._effects import Effects, importance, precisions_of

MAX_CURVES = 60
_STEPS = 25
# A process is left out within groups of this many rows at most, which overstates its error.
_LEFT_OUT_ROWS = 6144


@dataclasses.dataclass(frozen=True, repr=False)
class Curve:
    """The prediction along one input, with the others at their means or commonest levels. A category has `levels`.

    `x` is that input in each run. `mean` and `deviation`, of the latent value, are at the values in `grid`. For a
    category, `x` and `grid` hold positions in `levels`.
    """

    name: str
    levels: Sequence[str] | None
    x: np.ndarray
    grid: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    def __repr__(self) -> str:
        return summary_repr(self, vars(self))


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """A fit to one response.

    Attributes:
        name: the response's.
        summary: lines of text, by label.
        y: the labels, (n,).
        fitted: the posterior's mean at each run, (n,).
        left_out: its mean without that run, and any exact copy of it, (n,). NaN if the others say nothing of one.
        effects: a polynomial model's, or None.
        ranking: otherwise, each input's name and `importance`, the largest first.
        curves: one for each input, or for the first 60.
        has_classes: whether the labels are classes. Then `fitted` and `left_out` are 1 where they are right, else 0.
    """

    name: str
    summary: dict[str, str]
    y: np.ndarray
    fitted: np.ndarray
    left_out: np.ndarray
    effects: Effects | None
    ranking: list[tuple[str, float]]
    curves: list[Curve]
    has_classes: bool = False

    def __repr__(self) -> str:
        return summary_repr(self, vars(self))


class _Inputs(NamedTuple):
    """The runs as the posterior reads them, (n, d), with each column's name, and each category's levels by code."""

    x: np.ndarray
    names: list[str]
    categories: dict[int, dict[float, str]]


def _read_inputs(
    posterior: Posterior | Process, x: Table, names: Sequence[str] | None, levels: Mapping[int, Sequence[str]]
) -> _Inputs:
    """Put the columns in the order in which they were fitted. The caller's `names` and `levels` are in that of x."""
    schema = posterior.model._component.input_schema
    rows = host_array(x if schema is None else schema.encode(x), "x").astype(float)
    rows = rows.reshape(len(rows), -1)
    fitted_names = list(schema.names) if schema is not None else []
    given_names = list(input_columns(x, "x")) if has_names(x) else fitted_names
    given_names = given_names or [f"x{column}" for column in range(rows.shape[1])]
    fitted_names = fitted_names or given_names
    if names is not None and len(names) not in (0, len(given_names)):
        raise ValueError(f"Expected {len(given_names)} names, one for each column of x; got {len(names)}.")
    renamed = dict(zip(given_names, () if names is None else names, strict=False))
    categories = {}
    if schema is not None:
        for column in schema.categories:
            pairs = zip(schema.codes[column] or (), schema.levels[column] or (), strict=True)
            categories[column] = {float(np.float32(code)): level for code, level in pairs if level}
    for position, level_names in levels.items():
        categories[fitted_names.index(given_names[position])] = dict(enumerate(level_names))
    return _Inputs(rows, [renamed.get(name, name) for name in fitted_names], categories)


def _parts(posterior: Posterior | Process, count: int) -> list[np.ndarray]:
    """Of that many rows, each few enough to factor."""
    n_parts = view_of(posterior).n_parts(count, _LEFT_OUT_ROWS)
    return np.array_split(np.random.default_rng(0).permutation(count), n_parts)


def _left_out(
    posterior: Posterior | Process, x: np.ndarray, y: np.ndarray, precisions: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Rows with equal keys are merged into their mean, so that they are left out together."""
    _, first, group = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    group = group.ravel()  # NumPy 2.0.0 gives a column
    totals = np.bincount(group, precisions)
    labels = np.bincount(group, precisions * y) / totals
    means = np.zeros(len(first))
    try:
        for part in _parts(posterior, len(first)):
            means[part] = leave_one_out(
                posterior.model, x[first[part]], labels[part], noise_scale=1 / totals[part]
            ).mean
    except NumericalError:
        return np.full(len(y), np.nan)
    return means[group]


def _errors(
    posterior: Posterior | Process, x: np.ndarray, y: np.ndarray, precisions: np.ndarray, fitted: np.ndarray
) -> tuple[dict[str, str], np.ndarray]:
    """The lines about the errors, and the predictions of runs that are left out."""

    def mean_square(predictions: np.ndarray | float) -> float:
        return float(np.average(np.square(y - predictions), weights=precisions))

    kind = "weighted root mean square" if np.ptp(precisions) else "root mean square"
    left_out = _left_out(posterior, x, y, precisions, np.column_stack([x, y]))
    lines = {
        "Training error": f"{mean_square(fitted) ** 0.5:.4g} ({kind})",
        "Leave-one-out error": "unknown: some run is unlike all the others",
    }
    if np.isfinite(miss := mean_square(left_out)):
        lines["Leave-one-out error"] = f"{miss**0.5:.4g} ({kind}, at the tuned settings)"
        if np.ptp(y):
            lines["Leave-one-out R2"] = f"{1 - miss / mean_square(np.average(y, weights=precisions)):.3f}"
    has_replicates = len(np.unique(x, axis=0)) < len(np.unique(np.column_stack([x, y]), axis=0))
    if has_replicates and np.isfinite(miss := mean_square(_left_out(posterior, x, y, precisions, x))):
        lines["At a new setting"] = f"{miss**0.5:.4g} (the same, with replicates left out together)"
    return lines, left_out


def _level_positions(codes: np.ndarray, levels: Mapping[float, str]) -> np.ndarray:
    """Find each code's position among the levels. It is NaN for a gap or an unknown level."""
    positions = {code: position for position, code in enumerate(levels)}
    return np.array([positions.get(code, np.nan) for code in codes.astype(np.float32).tolist()], float)


def _curve(posterior: Posterior | Process, inputs: _Inputs, column: int, mixture: Sequence[int]) -> Curve:
    x = inputs.x
    known = np.ma.masked_invalid(x)
    centre = known.mean(0).filled(np.nan)
    for position in inputs.categories:
        codes, counts = np.unique(known[:, position].compressed(), return_counts=True)
        centre[position] = codes[counts.argmax()] if len(codes) else np.nan
    levels = inputs.categories.get(column)
    if levels:
        in_runs = _level_positions(x[:, column], levels)
        grid = np.unique(in_runs[~np.isnan(in_runs)])
        values = np.array(list(levels), float)[grid.astype(int)]
    else:
        in_runs = x[:, column]
        values = grid = np.linspace(np.nanmin(in_runs), np.nanmax(in_runs), _STEPS)
    rows = np.tile(centre, (len(grid), 1))
    parts = list(mixture)
    if column in parts:  # the other components make up the rest, in their mean proportions
        shares = np.where(np.array(parts) == column, 0, x[:, parts].mean(0))
        rows[:, parts] = (rows[:, parts].sum(1) - values)[:, None] * shares / shares.sum()
    rows[:, column] = values
    prediction = predict(posterior, rows)
    return Curve(
        inputs.names[column],
        list(levels.values()) if levels else None,
        in_runs,
        grid,
        np.asarray(prediction.mean, float),
        np.sqrt(np.asarray(prediction.latent_variance, float)),
    )


def _of_classes(posterior: Posterior | Process, inputs: np.ndarray, indicators: np.ndarray, name: str) -> Findings:
    classes = cast(Classes, posterior.model._classes)
    left_out = np.zeros(indicators.shape)
    for part in _parts(posterior, len(inputs)):
        left_out[part] = leave_one_out(posterior.model, inputs[part], indicators[part]).mean
    fitted, are_right = (
        1.0 * (classes.doubts(indicators, np.asarray(means)) < 0)
        for means in (predict_mean(posterior, inputs), left_out)
    )
    summary = {
        "Accuracy": f"{are_right.mean():.1%} (each run left out in turn)",
        "Commonest class": f"{indicators.mean(0).max():.1%} of the runs",
    }
    return Findings(name, summary, np.ones(len(inputs)), fitted, are_right, None, [], [], has_classes=True)


def findings(
    posterior: Posterior | Process,
    x: Table,
    y: ArrayLike,
    *,
    name: str = "y",
    names: Sequence[str] | None = None,
    levels: Mapping[int, Sequence[str]] | None = None,
    effects: Effects | None = None,
    curves: bool = True,
    noise_scale: ArrayLike | None = None,
) -> Findings:
    """Check a posterior against the runs that it was conditioned on, and see what each input does.

    Args:
        posterior: of one output, or of classes. Then the figures are about whether each run's class is predicted.
        x: its inputs, (n, d), or a table, whose columns are matched by name if the posterior was fitted to one.
        y: its labels, (n,).
        name: the response's name.
        names: a name for each column of x. By default they are the table's, or those that were fitted.
        levels: the names of each category's levels, by its column's position in x. By default those that were fitted.
        effects: what `effects` found, for a polynomial model. Without them up to 256 inputs are ranked.
        curves: whether to predict along each input, as a report needs.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,). The errors are then weighted by its inverse.
    """
    inputs = _read_inputs(posterior, x, names, levels or {})
    rows = inputs.x
    if posterior.model._classes is not None:
        return _of_classes(posterior, rows, np.asarray(labels_as_modelled(posterior, x, y)), name)
    labels = host_array(aligned_by_index(y, "y", x), "y").astype(float)
    if labels.shape != (len(rows),):
        raise ValueError(f"Expected y of shape ({len(rows)},), one label for each row of x; got {labels.shape}.")
    n_columns = rows.shape[1]
    fitted = np.asarray(predict_mean(posterior, rows), float)
    precisions = precisions_of(noise_scale, cast(ArrayLike, x), len(labels))
    errors, left_out = _errors(posterior, rows, labels, precisions, fitted)
    noise = float(posterior.model.beta) ** -0.5
    summary = {
        "Spread of the target": f"{labels.std():.4g} (standard deviation)",
        "Noise": f"{noise:.4g} (standard deviation)",
        **errors,
    }
    if effects is not None:
        summary |= _verdicts(effects)
    sizes = importance(posterior, rows) if effects is None and n_columns <= 256 else np.zeros(0)
    ranking = [(inputs.names[j], float(sizes[j])) for j in np.argsort(-sizes, kind="stable")]
    mixture = getattr(posterior.model._component, "mixture", None) or find_mixture(rows)
    with_values = np.flatnonzero(~np.isnan(rows).all(0)).tolist()
    drawn = [_curve(posterior, inputs, column, mixture) for column in with_values[: MAX_CURVES * curves]]
    for column in filter(inputs.categories.get, with_values if n_columns <= MAX_CURVES else ()):
        summary |= _best_level(_curve(posterior, inputs, column, mixture))
    return Findings(name, summary, labels, fitted, left_out, effects, ranking, drawn)


def _best_level(curve: Curve) -> dict[str, str]:
    """With the other inputs at their means or commonest levels."""
    if (levels := curve.levels) is None or len(curve.grid) < 2:
        return {}
    highest, lowest = (
        f"{levels[int(curve.grid[at])]} ({curve.mean[at]:.4g})" for at in (curve.mean.argmax(), curve.mean.argmin())
    )
    return {f"Best {curve.name}": f"highest with {highest}, and lowest with {lowest}"}


def _verdicts(effects: Effects) -> dict[str, str]:
    if not effects.freedom:
        unknown = "unknown: there are as many terms as runs, so nothing is left to estimate the noise"
        return {"Noise": unknown, "Least squares": "an exact fit, with no standard errors; add runs or drop terms"}
    lines = {
        "Least squares": f"residual standard deviation {effects.noise:.4g}, on {effects.freedom:,} degrees of freedom"
    }
    if effects.lack_of_fit is not None:
        ratio, above, below, chance = effects.lack_of_fit
        verdict = "the model misses something; try a richer one" if chance < 0.05 else "none is evident"
        lines["Lack of fit"] = (
            f"F = {ratio:.4g} on {above:,} and {below:,} degrees of freedom, p = {chance:.3g}: {verdict}"
        )
    return lines
