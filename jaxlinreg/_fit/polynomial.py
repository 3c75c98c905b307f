"""The polynomial models of `fit`: `Terms` of the standardised inputs, with α and β tuned by the evidence."""

import numpy as np

from .._inference.model import Model
from .._inference.tuning.tune import tune
from .._runtime.errors import AssumptionWarning, collecting, warn
from ..design import Terms, find_mixture
from ..tables import Schema
from .constants import FAINT_SIGNAL, FEWEST_TO_TUNE


def terms_for(schema: Schema, rows: np.ndarray, model: str, additive: tuple[int, ...]) -> Terms:
    """For inputs like these rows. Columns with a fixed sum get a mixture's terms."""
    numeric = [column for column, levels in enumerate(schema.levels) if levels is None]
    mixture = [numeric[part] for part in find_mixture(rows[:, numeric])] if numeric else []
    return Terms(rows, model, mixture=mixture, additive=additive, standardise=True, schema=schema)


def polynomial_model(
    terms: Terms, x: np.ndarray, y: np.ndarray, known_noise: np.ndarray, distinct: np.ndarray, has_pool: bool
) -> Model:
    """Tuned on the `distinct` rows. The default has a signal of the labels' variance, and a tenth of it as noise."""
    if len(y) == 0:
        return Model(terms, beta=10.0)
    variance = (y.var() if np.ptp(y) else y[0] ** 2) or 1.0
    is_level = np.arange(terms.size()) < max(len(terms.mixture), 1)
    default = Model(terms, alpha=1 / variance, beta=10 / variance, prior_mean=np.where(is_level, y.mean(), 0))
    if len(y) < FEWEST_TO_TUNE:
        return _untuned(default, f"Tuning needs {FEWEST_TO_TUNE} labels")
    if np.ptp(y) == 0:
        return _untuned(default, "Every label is the same")
    with collecting(AssumptionWarning) as collapsed:
        known = known_noise[distinct] if known_noise.any() else None
        tuned = tune(default, x[distinct], y[distinct], noise=known).model
    if collapsed and len(np.unique(x, axis=0)) <= terms.size():
        return _untuned(default, "The polynomial can pass through every run")
    if has_pool and 1 / float(tuned.alpha) < FAINT_SIGNAL * variance:  # it would pick one kind of run over and over
        return _untuned(default, "The labels so far look like noise")
    return tuned


def _untuned(default: Model, cause: str) -> Model:
    warn(f"{cause}, so the model keeps its default settings and its standard deviations are rough.", AssumptionWarning)
    return default
