"""This module calibrates a Gaussian process by its leave-one-out errors (Rasmussen and Williams, 2006, 5.4.2).

For quantities it finds a factor on all the variances, with which 95% intervals cover about 95% of new labels. For
classes it finds the temperature that turns the indicators' means into probabilities which match how often they are
right. A class's *indicator* is a label column that is 1 in the rows of that class, and 0 elsewhere.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from .._arrays.hashes import group_copies
from ..tables._classes import Classes
from .constants import (
    CALIBRATING_ROWS,
    CLASS_RELIABILITY,
    EXPECTED_TEMPERATURE,
    LEAST_ERROR_RATIO,
    NEW_CLASS_LEAD,
    OPTIMISM,
    SUGGEST_FACTORED_ROWS,
    TEMPERATURE_GRID,
    THRESHOLD_GRID,
    THRESHOLD_PRIOR,
)
from .tuned_model import TunedModel

#: A normal variable lies within this many deviations of its mean with a chance of 95%.
NORMAL_95 = 1.959964
# The temperature and the threshold are chosen on grids, each given as (first, last, count). The threshold applies if a
# row may have several classes. It is the mean at which a class has a probability of ½.
_TEMPERATURES = np.geomspace(*TEMPERATURE_GRID, dtype=np.float32)
_THRESHOLDS = np.linspace(*THRESHOLD_GRID)


class LeftOutRows(NamedTuple):
    """Some labelled rows, with the error that each has when it is predicted without its own label.

    Attributes:
        rows: the rows' positions among all the labelled rows, (m,).
        errors: their labels minus those predictions, (m,) or (m, classes).
        variances: the variances that the model expects those errors to have, (m,).
    """

    rows: np.ndarray
    errors: np.ndarray
    variances: np.ndarray


def variance_inflation(left_out: LeftOutRows, tuned: TunedModel) -> float:
    """Return what to multiply all variances by, so that 95% intervals cover 95% of the labels that are left out.

    With fewer than `CALIBRATING_ROWS` labels the factor is shrunk towards 1. The hyperparameters were tuned on those
    same labels, which makes their errors look too small, so there is a further, empirical factor for that optimism. If
    the caller gave any known noise, the result is at least 1.
    """
    n_labels = len(tuned.x)
    ratio = np.quantile(np.square(left_out.errors) / left_out.variances, 0.95) / NORMAL_95**2
    # A noise that the caller gave must not be scaled down.
    least_ratio = 1 if tuned.known_noise.any() else LEAST_ERROR_RATIO
    for_few_labels, for_fitted_widths = OPTIMISM
    n_capped = min(n_labels, SUGGEST_FACTORED_ROWS)  # The cap is the most labels in the Cholesky factor of `suggest`.
    optimism = 1 + for_few_labels / n_capped**0.5 + for_fitted_widths * tuned.n_fitted_widths / n_labels
    return float(max(ratio, least_ratio) ** min(n_labels / CALIBRATING_ROWS, 1) * optimism)


def least_noise_factor(tuned: TunedModel) -> float:
    """Return the least factor on the noise variances that the scatter among replicates allows, or 0 if there are none.

    Replicates are rows with the same inputs. This is a 95% lower bound, from their pure error.
    """
    first_rows, groups = group_copies(tuned.x)
    degrees_of_freedom = len(tuned.x) - len(first_rows)
    if degrees_of_freedom == 0:
        return 0.0
    noise_variances = 1 / float(tuned.model.beta) + np.square(tuned.known_noise)
    means = np.bincount(groups, tuned.labels / noise_variances) / np.bincount(groups, 1 / noise_variances)
    chi_squared_95 = chdtri(degrees_of_freedom, 0.05)
    return float((np.square(tuned.labels - means[groups]) / noise_variances).sum() / chi_squared_95)


def with_temperature(
    classes: Classes, indicators: np.ndarray, left_out_means: np.ndarray, fitted_means: np.ndarray
) -> Classes:
    """Return the classes with the most probable temperature T, where the probabilities are softmax(means / T).

    The arrays are (m, classes): some rows' true indicators, and their means without and with their own labels. A
    log-normal prior keeps labels that are all predicted rightly from sending T to zero, and the prior alone decides
    where no class has a second label.

    If a row may have several classes, which `classes.threshold` shows, then the threshold is fitted too, each class
    gets a logistic probability in place of the softmax, and `fitted_means` is not used.
    """
    if classes.threshold is not None:
        return _with_temperature_and_threshold(classes, indicators, left_out_means)
    # A row's *lead* is its true class's mean less the best wrong class's. A new row is
    # expected to have the fraction `NEW_CLASS_LEAD` of the labelled rows' median lead. The floor keeps that positive,
    # since the temperature's logarithm is taken.
    expected_lead = NEW_CLASS_LEAD * max(float(np.median(-classes.wrong_class_leads(indicators, fitted_means))), 1e-3)
    # The prior centres on the T at which that lead over each wrong class gives the true class the probability
    # p = `CLASS_RELIABILITY`. With c classes, that means lead / T = log((c − 1) p / (1 − p)).
    expected_log_odds = np.log(max(indicators.shape[1] - 1, 1) * CLASS_RELIABILITY / (1 - CLASS_RELIABILITY))
    prior_temperature = expected_lead / expected_log_odds
    # Once a class's only row is left out, the class cannot be predicted, so that row's error is ignored.
    has_classmate = indicators @ indicators.sum(0) > 1
    indicators, left_out_means = indicators[has_classmate], left_out_means[has_classmate]
    logits = (left_out_means - left_out_means.max(1, keepdims=True)).astype(np.float32)
    log_likelihoods = [
        (indicators * logits).sum() / temperature - np.log(np.exp(logits / temperature).sum(1)).sum()
        for temperature in _TEMPERATURES
    ]
    log_priors = -np.square(np.log(_TEMPERATURES / prior_temperature))
    return dataclasses.replace(classes, temperature=float(_TEMPERATURES[np.argmax(log_likelihoods + log_priors)]))


def _with_temperature_and_threshold(classes: Classes, indicators: np.ndarray, left_out_means: np.ndarray) -> Classes:
    """Calibrate classes of which a row may have several. Each has the probability logistic((mean − threshold) / T)."""
    # The means are binned, so that the grid's cost does not grow with the labels. The bins reach 1 beyond each of
    # an indicator's two values.
    edges = np.linspace(-1, 2, 301)
    means = (edges[1:] + edges[:-1]) / 2
    n_false, n_true = (np.histogram(left_out_means[indicators == value].clip(-1, 2), edges)[0] for value in (0, 1))
    logits = (means - _THRESHOLDS[:, None, None]) / _TEMPERATURES[:, None]  # (thresholds, temperatures, bins)
    # A loss is a negative log likelihood, to which the two priors then add their negative log densities.
    losses = np.logaddexp(0, logits) @ n_false + np.logaddexp(0, -logits) @ n_true
    centre, scale = THRESHOLD_PRIOR
    threshold_penalties = np.square((_THRESHOLDS[:, None] - centre) / scale)
    losses += np.square(np.log(_TEMPERATURES / EXPECTED_TEMPERATURE)) + threshold_penalties
    threshold_index, temperature_index = np.unravel_index(losses.argmin(), losses.shape)
    return Classes(
        classes.values,
        temperature=float(_TEMPERATURES[temperature_index]),
        threshold=float(_THRESHOLDS[threshold_index]),
    )
