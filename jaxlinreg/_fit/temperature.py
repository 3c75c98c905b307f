"""Turn the means of class indicators into probabilities that match how often the classes are right."""

import dataclasses

import numpy as np

from ..tables._classes import Classes
from .constants import CLASS_RELIABILITY, NEW_CLASS_LEAD

_TEMPERATURES = np.geomspace(1e-3, 3, 80, dtype=np.float32)
_THRESHOLDS = np.linspace(0.2, 0.6, 9)


def with_temperature(classes: Classes, labels: np.ndarray, left_out: np.ndarray, fitted: np.ndarray) -> Classes:
    """The temperature under which some labels are most probable, given their means when each is left out.

    `fitted` are their means when it is not. The prior keeps labels that are all predicted rightly from sending the
    temperature to zero, and stands alone where no class has a second label.
    """
    if classes.threshold is not None:
        return _for_each_class(classes, labels, left_out)
    lead = NEW_CLASS_LEAD * max(float(np.median(-classes.doubts(labels, fitted))), 1e-3)
    expected = lead / np.log(max(labels.shape[1] - 1, 1) * CLASS_RELIABILITY / (1 - CLASS_RELIABILITY))
    # A class's only label says nothing of it once it is left out.
    has_company = labels @ labels.sum(0) > 1
    labels, left_out = labels[has_company], left_out[has_company]
    leads = (left_out - left_out.max(1, keepdims=True)).astype(np.float32)
    log_likelihoods = [(labels * leads).sum() / own - np.log(np.exp(leads / own).sum(1)).sum() for own in _TEMPERATURES]
    log_priors = -np.square(np.log(_TEMPERATURES / expected))
    return dataclasses.replace(classes, temperature=float(_TEMPERATURES[np.argmax(log_likelihoods + log_priors)]))


def _for_each_class(classes: Classes, labels: np.ndarray, left_out: np.ndarray) -> Classes:
    edges = np.linspace(-1, 2, 301)
    means = (edges[1:] + edges[:-1]) / 2
    false, true = (np.histogram(left_out[labels == value].clip(-1, 2), edges)[0] for value in (0, 1))
    logits = (means - _THRESHOLDS[:, None, None]) / _TEMPERATURES[:, None]
    losses = np.logaddexp(0, logits) @ false + np.logaddexp(0, -logits) @ true
    losses += np.square(np.log(_TEMPERATURES / 0.1)) + np.square((_THRESHOLDS[:, None] - 0.5) / 0.1)
    threshold, temperature = np.unravel_index(losses.argmin(), losses.shape)
    return Classes(classes.values, float(_TEMPERATURES[temperature]), float(_THRESHOLDS[threshold]))
