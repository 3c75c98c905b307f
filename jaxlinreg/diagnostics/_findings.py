"""All that is worth saying about a fit to one response."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from .._regression.beliefs import as_modelled
from .._regression.conditioning import leave_one_out
from .._regression.posterior import Posterior
from .._regression.prediction import predict, predict_mean
from .._regression.process import Process
from .._runtime.errors import NumericalError
from .._runtime.frames import matched
from .._runtime.inputs import host_array
from .._runtime.pytree import printed
from .._runtime.types import ArrayLike
from ..basis._component import read_inputs
from ..design._terms import find_mixture
from ..tables._classes import Classes
from ._effects import Effects, importance, precisions_of

MAX_CURVES = 60
_STEPS = 25
# A process is left out within groups of this many rows at most, which overstates its error.
_LEFT_OUT_ROWS = 6144


@dataclasses.dataclass(frozen=True, repr=False)
class Curve:
    """The prediction along one input, with the others at their means or commonest levels. A category has `levels`.

    `x` is that input in each run. `mean` and `deviation`, of the latent value, are at the values in `grid`.
    """

    name: str
    levels: Sequence[str] | None
    x: np.ndarray
    grid: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    def __repr__(self) -> str:
        return printed(self, vars(self))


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
        return printed(self, vars(self))


def _parts(posterior: Posterior | Process, count: int) -> list[np.ndarray]:
    """Of that many rows, each few enough to factor."""
    n_parts = -(-count // _LEFT_OUT_ROWS) if posterior.model.has_kernel else 1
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


def _curve(
    posterior: Posterior | Process,
    x: np.ndarray,
    column: int,
    name: str,
    categories: Mapping[int, Sequence[str]],
    mixture: Sequence[int],
) -> Curve:
    known = np.ma.masked_invalid(x)
    centre = known.mean(0).filled(np.nan)
    for position in categories:
        centre[position] = np.bincount(known[:, position].compressed().astype(int), minlength=1).argmax()
    levels = categories.get(column)
    values = known[:, column].compressed()
    grid = np.unique(values) if levels else np.linspace(values.min(), values.max(), _STEPS)
    rows = np.tile(centre, (len(grid), 1))
    parts = list(mixture)
    if column in parts:  # the other components make up the rest, in their mean proportions
        shares = np.where(np.array(parts) == column, 0, x[:, parts].mean(0))
        rows[:, parts] = (rows[:, parts].sum(1) - grid)[:, None] * shares / shares.sum()
    rows[:, column] = grid
    prediction = predict(posterior, rows)
    return Curve(
        name,
        levels,
        x[:, column],
        grid,
        np.asarray(prediction.mean, float),
        np.sqrt(np.asarray(prediction.latent_variance, float)),
    )


def _of_classes(posterior: Posterior | Process, x: ArrayLike, indicators: np.ndarray, name: str) -> Findings:
    classes = cast(Classes, posterior.model._classes)
    inputs = np.asarray(read_inputs(posterior.model._component, x, "x"))
    left_out = np.zeros(indicators.shape)
    for part in _parts(posterior, len(inputs)):
        left_out[part] = leave_one_out(posterior.model, inputs[part], indicators[part]).mean
    fitted, are_right = (
        1.0 * (classes.doubts(indicators, np.asarray(means)) < 0) for means in (predict_mean(posterior, x), left_out)
    )
    summary = {
        "Accuracy": f"{are_right.mean():.1%} (each run left out in turn)",
        "Commonest class": f"{indicators.mean(0).max():.1%} of the runs",
    }
    return Findings(name, summary, np.ones(len(inputs)), fitted, are_right, None, [], [], has_classes=True)


def findings(
    posterior: Posterior | Process,
    x: ArrayLike,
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
        x: its inputs, (n, d).
        y: its labels, (n,).
        name: the response's name.
        names: the d inputs' names.
        levels: the names of each category's levels, by its column's position.
        effects: what `effects` found, for a polynomial model. Without them up to 256 inputs are ranked.
        curves: whether to predict along each input, as a report needs.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,). The errors are then weighted by its inverse.
    """
    if posterior.model._classes is not None:
        return _of_classes(posterior, x, np.asarray(as_modelled(posterior, x, y)), name)
    labels = host_array(matched(y, "y", x), "y").astype(float)
    inputs = host_array(x, "x").astype(float).reshape(len(labels), -1)
    names = names or [f"x{j}" for j in range(inputs.shape[1])]
    columns = range(inputs.shape[1])
    fitted = np.asarray(predict_mean(posterior, inputs), float)
    errors, left_out = _errors(posterior, inputs, labels, precisions_of(noise_scale, x, len(labels)), fitted)
    noise = float(posterior.model.beta) ** -0.5
    summary = {
        "Spread of the target": f"{labels.std():.4g} (standard deviation)",
        "Noise": f"{noise:.4g} (standard deviation)",
        **errors,
    }
    if effects is not None:
        summary |= _verdicts(effects)
    sizes = importance(posterior, inputs) if effects is None and len(columns) <= 256 else np.zeros(0)
    ranking = [(names[j], float(sizes[j])) for j in np.argsort(-sizes, kind="stable")]
    mixture = getattr(posterior.model._component, "mixture", None) or find_mixture(inputs)
    levels = levels or {}
    with_values = np.flatnonzero(~np.isnan(inputs).all(0)).tolist()
    drawn = [_curve(posterior, inputs, j, names[j], levels, mixture) for j in with_values[: MAX_CURVES * curves]]
    for column in filter(levels.get, with_values if len(columns) <= MAX_CURVES else ()):
        summary |= _best_level(_curve(posterior, inputs, column, names[column], levels, mixture), levels[column])
    return Findings(name, summary, labels, fitted, left_out, effects, ranking, drawn)


def _best_level(curve: Curve, levels: Sequence[str]) -> dict[str, str]:
    """With the other inputs at their means or commonest levels."""
    if len(curve.grid) < 2:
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
