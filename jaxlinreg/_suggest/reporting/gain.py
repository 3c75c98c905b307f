"""These functions help to estimate `Suggestion.gain`: how far the best pick is expected to beat the best run so far.

`Report.gain`, in suggestion.py, does that by Monte Carlo. It takes *draws*, which are joint posterior samples of the
function at the best run so far (the *incumbent*) and at the picks. It converts them from the labels' units to
*utilities*, in which higher is always better: the label, minus the label, or minus its distance from a number to hit.
`cap_improvements` then tempers the highest utilities, and the gain is the mean lead of the best pick in each draw.
"""

import numpy as np

from ..._fit.constants import FEW_VALUES, GAIN_DRAWS, GAIN_TOP_LABELS


def normal_draws(mean: np.ndarray, covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return draws, (GAIN_DRAWS, rows), from a multivariate normal whose covariance may be singular."""
    variances, directions = np.linalg.eigh(covariance)
    return mean + rng.normal(size=(GAIN_DRAWS, len(mean))) * np.sqrt(variances.clip(0)) @ directions.T


def share_of_discrete_inputs(sample: np.ndarray, categories: tuple[int, ...]) -> float:
    """Return the fraction of a sample's varying columns that are categorical or take few values, or 0 if none varies.

    `sample` holds encoded candidates, (rows, d), and `categories` the positions of the categorical columns.
    """
    n_values = 1 + (np.diff(np.sort(sample, axis=0), axis=0) > 0).sum(0)
    is_discrete = (n_values <= FEW_VALUES) | np.isin(np.arange(len(n_values)), categories)
    varies = n_values > 1
    return float(is_discrete[varies].mean()) if varies.any() else 0.0


def cap_improvements(draws: np.ndarray, past_utilities: np.ndarray, discrete_share: float) -> np.ndarray:
    """Return drawn utilities, (draws, rows), with their upper tails softly capped. Column 0 is the incumbent's.

    With discrete inputs, a new combination of levels does not extrapolate a trend. It is more like one more of the past
    runs, so a new best beats the old by about the gap between the best few. A normal tail would predict several times
    that.

    A draw's *excess* is how far it lies above both the best of `past_utilities` and the median of its own column. Only
    the excess is capped. Its cap is the mean gap between the best few past utilities, plus any lead of the column's
    median over the incumbent's, all divided by `discrete_share`, the fraction of the inputs that are discrete. Nothing
    is capped if that fraction is 0, or if there are not two distinct past utilities.
    """
    top = np.unique(past_utilities[np.isfinite(past_utilities)])[-GAIN_TOP_LABELS:]
    if discrete_share == 0 or len(top) < 2:
        return draws
    medians = np.median(draws, axis=0)
    most_excess = (np.diff(top).mean() + (medians - medians[0]).clip(0)) / discrete_share
    excess = (draws - np.maximum(top[-1], medians)).clip(0)
    return draws - excess + most_excess * np.tanh(excess / most_excess)
