"""The polynomial models of `fit`: `Terms` of the standardised inputs, with α and β tuned by the evidence."""

import warnings

import numpy as np

from .._regression.beliefs import Model
from .._regression.tuning import tune
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.inputs import some_rows
from .._runtime.sources import Source
from ..design import Terms, find_mixture
from ..tables import Schema
from .options import Options

# With fewer labels than this the evidence alone cannot tell signal from noise.
_FEWEST_TO_TUNE = 6
# Below this share of the labels' variance, a fit has found no signal.
_FAINT = 0.01
_SAMPLE_ROWS = 20_000


def terms_for(schema: Schema, x: np.ndarray, pool: Source | None, options: Options) -> Terms:
    """Columns with a fixed sum get a mixture's terms."""
    rows = x.astype(float)
    if pool is not None:
        sample = pool.take(some_rows(pool.shape[0], _SAMPLE_ROWS, np.random.default_rng(options.seed)))
        rows = np.concatenate([rows, sample[np.isfinite(sample).all(1)]])
    numeric = [column for column, levels in enumerate(schema.levels) if levels is None]
    mixture = [numeric[part] for part in find_mixture(rows[:, numeric])] if numeric else []
    return Terms(rows, options.model, mixture=mixture, additive=options.additive, standardise=True, schema=schema)


def polynomial_model(terms: Terms, x: np.ndarray, y: np.ndarray, distinct: np.ndarray, has_pool: bool) -> Model:
    """Tuned on the `distinct` rows. The default has a signal of the labels' variance, and a tenth of it as noise."""
    variance = (y.var() if np.ptp(y) else y[0] ** 2) or 1.0
    is_level = np.arange(terms.size()) < max(len(terms.mixture), 1)
    default = Model(terms, alpha=1 / variance, beta=10 / variance, prior_mean=np.where(is_level, y.mean(), 0))
    if len(y) < _FEWEST_TO_TUNE:
        return _untuned(default, f"Tuning needs {_FEWEST_TO_TUNE} labels")
    if np.ptp(y) == 0:
        return _untuned(default, "Every label is the same")
    with warnings.catch_warnings(record=True, action="always", category=AssumptionWarning) as collapsed:
        tuned = tune(default, x[distinct], y[distinct]).model
    if collapsed and len(np.unique(x, axis=0)) <= terms.size():
        return _untuned(default, "The polynomial can pass through every run")
    if has_pool and 1 / float(tuned.alpha) < _FAINT * variance:  # it would pick one kind of run over and over
        return _untuned(default, "The labels so far look like noise")
    return tuned


def _untuned(default: Model, cause: str) -> Model:
    warn(f"{cause}, so the model keeps its default settings and its standard deviations are rough.", AssumptionWarning)
    return default
