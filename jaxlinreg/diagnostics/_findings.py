"""Check a fit to one response, and gather the statistics and curves that `_report.py` lays out.

A *response* is the quantity that is modelled, which the printed summary calls "the target". A *run* is one of the n
rows of data: it has d inputs and a *label*, which is the measured response. Runs with the same inputs are *replicates*,
and are *exact copies* if their labels match too. Inputs are *encoded* when a `Schema` has made them numbers, with a
*code* for each level of a categorical column.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import host_array
from .._inference.beliefs import labels_as_modelled, view_of
from .._inference.conditioning import leave_one_out
from .._inference.prediction import predict_mean
from .._inference.process.process import Process
from .._inference.weights.posterior import Posterior
from .._runtime.errors import NumericalError
from .._runtime.pytree import summary_repr
from .._runtime.types import ArrayLike, Table
from ..tables._classes import Classes
from ._effects import Effects, row_weights
from ._inputs import name_inputs
from ._sensitivity import Curve, curves_along, inputs_with_curves, most_important_first, permutation_importance

# This many inputs at most get a curve. With more inputs than this, the summary also omits the best levels.
MAX_CURVES = 60
# With more inputs than this, they are not ranked by importance.
_MAX_RANKED_INPUTS = 256
# For leave-one-out, a Gaussian process splits the runs into random parts of at most this many. If there are several
# parts, each run is predicted from its own part alone, which overstates the error.
_MAX_PART_ROWS = 6144


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The checks of a fit to one response, as `findings` returns them.

    Attributes:
        name: the response's name.
        summary: lines of text, by their headings.
        y: the labels, (n,).
        fitted: the posterior's mean at each run, (n,).
        left_out: the mean at each run when that run is left out, (n,). For numeric labels, the run's exact copies are
            left out with it, and every entry is NaN if some run cannot be predicted from the rest. For classes, all the
            runs at the same inputs are left out together.
        effects: a polynomial model's effects, or None.
        ranking: each input's name and `importance`, the largest first. It is empty if `effects` is not None, or if
            there are more than 256 inputs.
        curves: the prediction along each of the first 60 inputs that have any values, if curves were asked for.
            An embedding is one input, and has no curve.
        has_classes: whether the labels are classes. Then `y` is all ones, and `fitted` and `left_out` are 1 where the
            predicted class is right, and otherwise 0. There are then no effects, ranking or curves.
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
        posterior: a model of one numeric response, or of classes. For classes, the findings say only whether each
            run's class is predicted correctly, and `effects`, `curves` and `noise_scale` are ignored.
        x: the runs' inputs, (n, d), or a table, whose columns are matched by name if the posterior was fitted to one.
        y: the runs' labels, (n,).
        name: the response's name.
        names: a name for each column of x. By default they are the table's, or those that were fitted.
        levels: the names of each categorical column's levels, by its position in x. By default they are those fitted.
        effects: the result of `diagnostics.effects`, for a polynomial model. Without it the inputs are ranked by
            `importance`, unless there are more than 256.
        curves: whether to predict along each input, as a report needs.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,), where β is the inverse of the model's noise
            variance. The squared errors are then weighted by 1 / noise_scale.
    """
    schema = posterior.model._component.input_schema
    rows = host_array(x if schema is None else schema.encode(x), "x").astype(float)
    rows = rows.reshape(len(rows), -1)
    inputs = name_inputs(posterior, rows, x, names, levels, prefix="x")
    n_rows, n_inputs = len(rows), len(inputs.names)
    if posterior.model._classes is not None:
        indicators = np.asarray(labels_as_modelled(posterior, x, y))
        return _findings_of_classes(posterior, rows, indicators, name)
    labels = host_array(aligned_by_index(y, "y", x), "y").astype(float)
    if labels.shape != (n_rows,):
        raise ValueError(f"Expected y of shape ({n_rows},), one label for each row of x; got {labels.shape}.")

    fitted = np.asarray(predict_mean(posterior, rows), float)
    weights = row_weights(noise_scale, cast(ArrayLike, x), n_rows)
    left_out = _left_out_means(posterior, rows, labels, weights, keys=np.column_stack([rows, labels]))
    noise = float(posterior.model.beta) ** -0.5
    summary = {
        "Spread of the target": f"{labels.std():.4g} (standard deviation)",
        "Noise": f"{noise:.4g} (standard deviation)",
        **_summarise_errors(posterior, rows, labels, weights, fitted, left_out),
    }

    ranking = []
    if effects is not None:
        summary |= _summarise_effects(effects)
    elif n_inputs <= _MAX_RANKED_INPUTS:
        importances = permutation_importance(posterior, rows, inputs.columns)
        ranking = [(inputs.names[j], float(importances[j])) for j in most_important_first(importances)]

    positions = inputs_with_curves(inputs)[:MAX_CURVES]  # These are positions among the inputs.
    if not curves:  # Those of the categorical inputs still give the best levels.
        positions = [j for j in positions if n_inputs <= MAX_CURVES and inputs.columns[j][0] in inputs.categories]
    found_curves = curves_along(posterior, inputs, positions)
    if n_inputs <= MAX_CURVES:
        for curve in found_curves:
            summary |= _summarise_levels(curve)
    return Findings(name, summary, labels, fitted, left_out, effects, ranking, found_curves if curves else [])


def _findings_of_classes(posterior: Posterior | Process, x: np.ndarray, indicators: np.ndarray, name: str) -> Findings:
    """Check whether each run's class is predicted, from the indicators of the labels, (n, classes)."""
    classes = cast(Classes, posterior.model._classes)

    def is_right(means: ArrayLike) -> np.ndarray:
        # A doubt is the largest mean of a wrong class minus the mean of the true class, so it is negative where the
        # prediction is right. If a run may have several classes, it is negative where all of them are judged rightly.
        return (classes.wrong_class_leads(indicators, np.asarray(means)) < 0).astype(float)

    # A copy of a run would give its class away, and cannot be told from a replicate, which often has the same class.
    # So all the runs at the same inputs are left out together.
    left_out_means = _left_out_means(posterior, x, indicators, weights=np.ones(len(x)), keys=x)
    fitted, left_out = is_right(predict_mean(posterior, x)), is_right(left_out_means)
    summary = {
        "Accuracy": f"{left_out.mean():.1%} (each run left out in turn)",
        "Commonest class": f"{indicators.mean(0).max():.1%} of the runs",
    }
    return Findings(
        name, summary, np.ones(len(x)), fitted, left_out, effects=None, ranking=[], curves=[], has_classes=True
    )


def _random_parts(posterior: Posterior | Process, n_rows: int) -> list[np.ndarray]:
    """Split the positions of that many rows at random, into parts that are small enough for `leave_one_out`."""
    n_parts = view_of(posterior).n_parts(n_rows, _MAX_PART_ROWS)
    return np.array_split(np.random.default_rng(0).permutation(n_rows), n_parts)


def _left_out_means(
    posterior: Posterior | Process, x: np.ndarray, y: np.ndarray, weights: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Predict each run's labels, (n,) or (n, t), from the other runs. All are NaN if one cannot be predicted.

    Runs whose rows of `keys` are equal are merged into their weighted mean, so that they are left out together. The
    `weights` are the inverses of the runs' noise scales.
    """
    _, first_runs, group_of_run = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    group_of_run = group_of_run.ravel()  # NumPy 2.0.0 gives a column.
    total_weights = np.bincount(group_of_run, weights)
    sums = [np.bincount(group_of_run, weights * column) for column in y.reshape(len(y), -1).T]
    labels = (np.column_stack(sums) / total_weights[:, None]).reshape(-1, *y.shape[1:])
    means = np.zeros(labels.shape)
    try:
        for part in _random_parts(posterior, len(first_runs)):
            prediction = leave_one_out(
                posterior.model, x[first_runs[part]], labels[part], noise_scale=1 / total_weights[part]
            )
            means[part] = prediction.mean
    except NumericalError:
        return np.full(y.shape, np.nan)
    return means[group_of_run]


def _summarise_errors(
    posterior: Posterior | Process,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    fitted: np.ndarray,
    left_out: np.ndarray,
) -> dict[str, str]:
    """Return the summary's lines about the training error and the leave-one-out errors.

    In the printed text, "the tuned settings" are the hyperparameters, which are not tuned again when a run is left out.
    "A new setting" is something else: a row of inputs that no other run has.
    """

    def mean_square(predictions: np.ndarray | float) -> float:
        return float(np.average(np.square(y - predictions), weights=weights))

    measure = "weighted root mean square" if np.ptp(weights) else "root mean square"
    lines = {"Training error": f"{mean_square(fitted) ** 0.5:.4g} ({measure})"}
    left_out_square = mean_square(left_out)
    if np.isfinite(left_out_square):
        lines["Leave-one-out error"] = f"{left_out_square**0.5:.4g} ({measure}, at the tuned settings)"
        if np.ptp(y):
            lines["Leave-one-out R2"] = f"{1 - left_out_square / mean_square(np.average(y, weights=weights)):.3f}"
    else:
        lines["Leave-one-out error"] = "unknown: some run is unlike all the others"
    # A run that is left out alone is still predicted from its replicates, which flatters the model.
    has_replicates = len(np.unique(x, axis=0)) < len(np.unique(np.column_stack([x, y]), axis=0))
    if has_replicates:
        new_inputs_square = mean_square(_left_out_means(posterior, x, y, weights, keys=x))
        if np.isfinite(new_inputs_square):
            lines["At a new setting"] = f"{new_inputs_square**0.5:.4g} (the same, with replicates left out together)"
    return lines


def _summarise_effects(effects: Effects) -> dict[str, str]:
    """Return the summary's lines about a least-squares fit: its residuals, and its lack of fit."""
    if effects.freedom == 0:
        unknown = "unknown: there are as many terms as runs, so nothing is left to estimate the noise"
        return {"Noise": unknown, "Least squares": "an exact fit, with no standard errors; add runs or drop terms"}
    lines = {
        "Least squares": f"residual standard deviation {effects.noise:.4g}, on {effects.freedom:,} degrees of freedom"
    }
    if effects.lack_of_fit is not None:
        ratio, misfit_freedom, pure_freedom, p_value = effects.lack_of_fit
        verdict = "the model misses something; try a richer one" if p_value < 0.05 else "none is evident"
        lines["Lack of fit"] = (
            f"F = {ratio:.4g} on {misfit_freedom:,} and {pure_freedom:,} degrees of freedom, p = {p_value:.3g}: "
            f"{verdict}"
        )
    return lines


def _summarise_levels(curve: Curve) -> dict[str, str]:
    """Return the summary's line about the levels with the highest and lowest predictions, if the curve has several."""
    levels = curve.levels
    if levels is None or len(curve.grid) < 2:
        return {}
    highest, lowest = (
        f"{levels[int(curve.grid[point])]} ({curve.mean[point]:.4g})"
        for point in (curve.mean.argmax(), curve.mean.argmin())
    )
    return {f"Best {curve.name}": f"highest with {highest}, and lowest with {lowest}"}
