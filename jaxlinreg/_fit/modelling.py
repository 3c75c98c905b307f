"""From labels to conditioned models, one for each output. `fit` and `suggest` share these steps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .constants import EXACT_NOISE_SHARE
from .fitted_output import FittedOutput, unconditioned
from .labels import Series
from .tuned_model import Recipe, TunedModel, fit_hyperparameters


def tuned(
    recipe: Recipe, x: np.ndarray, series: Series, rows: np.ndarray, is_exact: np.ndarray | None = None
) -> TunedModel:
    """Tunes a model of one series' labels at these rows. It will pass through any that are exact."""
    recipe = dataclasses.replace(recipe, knows_noise=bool(series.is_trusted[rows].all()))
    draft = fit_hyperparameters(recipe, x[rows], series.columns[rows], series.noise[rows], series.classes)
    if is_exact is None:
        return draft
    return dataclasses.replace(draft, noise_shares=np.where(is_exact[rows], EXACT_NOISE_SHARE, 1))


def conditioned(drafts: Sequence[TunedModel], recipe: Recipe) -> list[FittedOutput]:
    """Conditions each model on as many of its labels as can be factored, and calibrates its intervals."""
    return [output.on_a_sample().calibrated() for output in unconditioned(drafts, recipe)]
