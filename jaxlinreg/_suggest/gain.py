"""These functions serve the expected gain, which is how far the best of a batch is expected to beat the incumbent.

It is a Monte Carlo mean over joint draws of the function at the incumbent, which is the best run so far, and the picks.
"""

import numpy as np

from .._fit.constants import FEW_VALUES, GAIN_DRAWS, GAIN_TOP_LABELS


def normal_draws(mean: np.ndarray, covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return draws, (draws, rows), from a multivariate normal whose covariance may be singular."""
    variances, directions = np.linalg.eigh(covariance)
    return mean + rng.normal(size=(GAIN_DRAWS, len(mean))) * np.sqrt(variances.clip(0)) @ directions.T


def share_of_discrete_inputs(sample: np.ndarray, categories: tuple[int, ...]) -> float:
    """Return the share of the inputs that are categorical or take few values, among those that vary in a sample."""
    n_values = 1 + (np.diff(np.sort(sample, axis=0), axis=0) > 0).sum(0)
    is_discrete = (n_values <= FEW_VALUES) | np.isin(np.arange(len(n_values)), categories)
    varies = n_values > 1
    return float(is_discrete[varies].mean()) if varies.any() else 0.0


def cap_improvements(draws: np.ndarray, past_utilities: np.ndarray, discrete_share: float) -> np.ndarray:
    """Return the draws with a soft cap on how far they exceed the best past run. Higher is better in both arrays.

    `draws` is (draws, rows), and its first column is the incumbent's. With discrete inputs, a new combination of levels
    does not extrapolate a trend. It is more like one more draw from the past labels, so it exceeds the best by about
    the gap between the best few. A normal tail would predict several times that. The cap loosens as `discrete_share`,
    the fraction of the inputs that are discrete, falls.
    """
    top = np.unique(past_utilities[np.isfinite(past_utilities)])[-GAIN_TOP_LABELS:]
    if discrete_share == 0 or len(top) < 2:
        return draws
    medians = np.median(draws, axis=0)
    most_excess = (np.diff(top).mean() + (medians - medians[0]).clip(0)) / discrete_share
    excess = (draws - np.maximum(top[-1], medians)).clip(0)
    return draws - excess + most_excess * np.tanh(excess / most_excess)
