"""This module makes the polynomial models, which are Bayesian linear regressions on `Terms` of standardised inputs.

α and β, the inverse variances of the weights' prior and of the noise, are tuned by the marginal likelihood.
"""

import numpy as np

from .._inference.model import Model
from .._inference.tuning.tune import tune
from .._runtime.errors import AssumptionWarning, collecting, warn
from ..design import Terms, find_mixture
from ..tables import Schema
from .constants import FAINT_SIGNAL, FEWEST_TO_TUNE, UNTUNED_SIGNAL_TO_NOISE


def polynomial_terms(schema: Schema, rows: np.ndarray, model_name: str, additive: tuple[int, ...]) -> Terms:
    """Return the named model's terms, for inputs like these rows. Columns with a fixed sum get a mixture's terms.

    `additive` holds the positions of the columns that interact with nothing.
    """
    numeric = [column for column, levels in enumerate(schema.levels) if levels is None]
    mixture = [numeric[part] for part in find_mixture(rows[:, numeric])] if numeric else []
    return Terms(rows, model_name, mixture=mixture, additive=additive, standardise=True, schema=schema)


def tune_polynomial(
    terms: Terms, x: np.ndarray, y: np.ndarray, known_noise: np.ndarray, tuning_rows: np.ndarray, has_pool: bool
) -> Model:
    """Return the model of these terms, with α and β tuned at the positions `tuning_rows`.

    Where the labels cannot determine α and β, it warns and returns a default: the weights' prior variance is the
    labels' variance, and the noise variance is a tenth of that. With no labels, it takes their variance as 1 and does
    not warn. With `has_pool`, which says that there are candidates to pick among, a tuned model that finds almost no
    signal gives way to the default too. `known_noise` holds each label's known standard deviation, or 0.
    """
    if len(y) == 0:
        return Model(terms, beta=UNTUNED_SIGNAL_TO_NOISE)
    # Labels that are all the same have only their size to set the scale.
    variance = y.var() if np.ptp(y) else y[0] ** 2
    if variance == 0:
        variance = 1.0
    # The first term is the intercept. A mixture has none, and its linear terms carry the labels' mean instead.
    carries_mean = np.arange(terms.size()) < max(len(terms.mixture), 1)
    beta = UNTUNED_SIGNAL_TO_NOISE / variance
    default = Model(terms, alpha=1 / variance, beta=beta, prior_mean=np.where(carries_mean, y.mean(), 0))
    if len(y) < FEWEST_TO_TUNE:
        return _fall_back_to(default, f"Tuning needs {FEWEST_TO_TUNE} labels")
    if np.ptp(y) == 0:
        return _fall_back_to(default, "Every label is the same")
    with collecting(AssumptionWarning) as tuning_warnings:
        noise = known_noise[tuning_rows] if known_noise.any() else None
        tuned = tune(default, x[tuning_rows], y[tuning_rows], noise=noise).model
    # `tune` warns if the noise has collapsed. With more distinct runs than terms, so small a noise is real.
    if tuning_warnings and len(np.unique(x, axis=0)) <= terms.size():
        return _fall_back_to(default, "The polynomial can pass through every run")
    # A model with no signal would pick one kind of run from the pool over and over.
    if has_pool and 1 / float(tuned.alpha) < FAINT_SIGNAL * variance:
        return _fall_back_to(default, "The labels so far look like noise")
    return tuned


def _fall_back_to(default: Model, cause: str) -> Model:
    """Warn that the model is not tuned, and return it."""
    warn(f"{cause}, so the model keeps its default settings and its standard deviations are rough.", AssumptionWarning)
    return default
