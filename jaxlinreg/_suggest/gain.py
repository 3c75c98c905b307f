"""How far the best of a batch is expected to pass the best run so far."""

import numpy as np

from .._fit.constants import FEW_VALUES, GAIN_DRAWS, GAIN_LEADERS


def normal_draws(mean: np.ndarray, covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    variances, directions = np.linalg.eigh(covariance)
    return mean + rng.normal(size=(GAIN_DRAWS, len(mean))) * np.sqrt(variances.clip(0)) @ directions.T


def discrete_share(sample: np.ndarray, categories: tuple[int, ...]) -> float:
    """Of the inputs that vary in some candidates, the share that are categories or take only a few values."""
    counts = 1 + (np.diff(np.sort(sample, axis=0), axis=0) > 0).sum(0)
    is_discrete = (counts <= FEW_VALUES) | np.isin(np.arange(len(counts)), categories)
    return float(is_discrete[counts > 1].mean()) if (counts > 1).any() else 0.0


def within_records(draws: np.ndarray, reached: np.ndarray, share: float) -> np.ndarray:
    """Draws of the worth of the best run and the picks, whose records are no larger than those `reached` suggest.

    A new combination of levels follows no trend beyond the labels. It is more like one more draw from them, and passes
    the best by about the gaps between the leaders. A normal tail knows no ceiling, and promises several times that.
    """
    leaders = np.unique(reached[np.isfinite(reached)])[-GAIN_LEADERS:]
    if share == 0 or len(leaders) < 2:
        return draws
    medians = np.median(draws, axis=0)
    most = (np.diff(leaders).mean() + (medians - medians[0]).clip(0)) / share
    excess = (draws - np.maximum(leaders[-1], medians)).clip(0)
    return draws - excess + most * np.tanh(excess / most)
