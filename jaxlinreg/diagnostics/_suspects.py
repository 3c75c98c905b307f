"""Rank labels by how badly the other labels predict them, so that the most doubtful can be checked again.

A label's *doubt* is a score that comes from its leave-one-out prediction. Only the order of the doubts matters.
"""

from typing import cast

import numpy as np

from .._components.reading import read_labelled_rows
from .._inference.beliefs import Belief, Separate, SingleBelief, component_of, labels_as_modelled, model_of, view_of
from .._inference.conditioning import leave_one_out
from .._inference.model import Model
from .._inference.precision import precision_for
from .._runtime.errors import PrecisionWarning, collecting
from .._runtime.types import ArrayLike, Table
from ..tables._classes import Classes
from ._effects import row_weights

# A Gaussian process splits more rows than this into random parts, and predicts each row from its own part alone.
# A model over a basis always has one part.
_MAX_PART_ROWS = 6144
# The errors of numeric labels are found at most this many times, with more of the worst labels discounted each time.
_MAX_ROUNDS = 3
# A label whose error is more standard deviations than this can be given extra noise in the next round.
_ORDINARY_DEVIATIONS = 3.0
# For classes, doubt = this · lead − likeness. The lead is the largest predicted mean of a wrong class, minus that of
# the row's class. The likeness is from `_likeness_to_class`. The weight is empirical.
_LEAD_WEIGHT = 0.2


def suspect_labels(belief: Belief, x: Table, y: Table, *, noise_scale: ArrayLike | None = None) -> np.ndarray:
    """Return the positions of all the rows, (n,), with the most doubtful label first.

    Each label is predicted from the others. A numeric label is ranked by its error, in standard deviations. A class is
    ranked mainly by how much the row's prediction differs from those of its class's other rows. If a row may have
    several classes, it is ranked by how far a prediction lies on the wrong side of the threshold above which a class
    counts as present. With several outputs, a row is ranked by its most doubtful label.

    Rows with an infinite label come first. Rows with a missing label come last, unless the outputs have separate models
    and another of the row's labels is known.

    Args:
        belief: a prior or posterior for these labels, such as `fit` gives. Only its model is used.
        x: inputs, as for `condition`.
        y: their labels: numbers or classes.
        noise_scale: row i has noise variance noise_scale[i] / β, (n,). A label that is known to be rough is then
            doubted less for its error, and counts less in the predictions of the others.

    >>> x, y = list(range(10)), [0.1, 1.0, 2.1, 2.9, 8.0, 5.1, 6.0, 6.9, 8.1, 9.0]
    >>> int(jlr.diagnostics.suspect_labels(jlr.Model(jlr.basis.Polynomial(1), beta=100.0), x, y)[0])
    4
    """
    # This turns float64 on if the belief needs it, and silences warnings of lost digits.
    with precision_for(belief), collecting(PrecisionWarning):
        beliefs_and_labels = belief._pair_with_labels(x, y) if isinstance(belief, Separate) else [(belief, y)]
        doubts = np.max([_doubts(single, x, labels, noise_scale) for single, labels in beliefs_and_labels], axis=0)
    return np.argsort(-doubts, kind="stable")


def _doubts(belief: SingleBelief, x: Table, y: Table, noise_scale: ArrayLike | None) -> np.ndarray:
    """Return each row's doubt, (n,). It is infinite for an infinite label, and minus infinity for a missing one."""
    numbers_or_indicators = labels_as_modelled(belief, x, y)
    data = read_labelled_rows(component_of(belief), x, numbers_or_indicators)
    inputs = np.asarray(data.x)
    labels = np.asarray(data.y).reshape(len(data.x), -1)
    scales = (1 / row_weights(noise_scale, cast(ArrayLike, x), len(labels))).astype(labels.dtype)
    finite_rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(labels).all(1)))
    doubts = np.where(np.isinf(labels).any(1), np.inf, -np.inf)
    n_parts = view_of(belief).n_parts(len(finite_rows), _MAX_PART_ROWS)
    if len(finite_rows) == 0:
        return doubts
    model = model_of(belief)
    for rows in np.array_split(finite_rows, n_parts):
        if model._classes is None:
            doubts[rows] = _doubts_of_numbers(model, inputs[rows], labels[rows], scales[rows])
        else:
            doubts[rows] = _doubts_of_classes(model, model._classes, inputs[rows], labels[rows], scales[rows])
    return doubts


def _doubts_of_numbers(model: Model, x: np.ndarray, labels: np.ndarray, known_scale: np.ndarray) -> np.ndarray:
    """Return the size of each label's leave-one-out error, in predictive standard deviations, (n,).

    One false label makes its neighbours look wrong too. So the worst labels get extra noise, as large as their errors,
    and all the errors are found again, for up to `_MAX_ROUNDS` rounds. With several outputs, the largest error counts.
    """
    noise_variances = known_scale.astype(float) / float(model.beta)
    # A label is *trusted* until it is given extra noise. This is the noise scale with that included.
    is_trusted, noise_scale = np.ones(len(x), bool), known_scale
    for _ in range(_MAX_ROUNDS):
        prediction = leave_one_out(model, x, labels, noise_scale=noise_scale)
        errors = np.abs(labels - np.asarray(prediction.mean, float)).max(1)
        latent_variances = np.asarray(prediction.latent_variance, float)[:, 0]  # All the outputs share these.
        doubts = errors / np.sqrt(latent_variances + noise_variances)
        # An error under half of the worst trusted label's may be caused by that label, so it is judged next round.
        is_gross = (doubts > _ORDINARY_DEVIATIONS) & (doubts > doubts[is_trusted].max(initial=0) / 2)
        if not (is_gross & is_trusted).any():
            break
        is_trusted &= ~is_gross
        # The bound keeps the scale finite in float32.
        inflated = np.minimum(known_scale + errors**2 * float(model.beta), 1e30)
        noise_scale = np.where(is_trusted, known_scale, inflated).astype(labels.dtype)
    return doubts


def _doubts_of_classes(
    model: Model, classes: Classes, x: np.ndarray, indicators: np.ndarray, noise_scale: np.ndarray
) -> np.ndarray:
    """Return each row's doubt, (n,), from the leave-one-out means of the class indicators, (n, classes).

    An indicator is 1 for a row's class and 0 for the others. `Classes.wrong_class_leads` gives only the lead of a wrong
    class, which is one part of the doubt in this file's sense. If a row may have several classes, it gives the whole
    doubt: the furthest that any mean lies on the wrong side of `classes.threshold`.
    """
    means = np.asarray(leave_one_out(model, x, indicators, noise_scale=noise_scale).mean)
    leads = classes.wrong_class_leads(indicators, means)
    if classes.threshold is not None:  # A row may have several classes, so there is no one class to compare it with.
        return leads
    return _LEAD_WEIGHT * leads - _likeness_to_class(indicators, means)


def _likeness_to_class(indicators: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the cosine between each row's means and what is typical of its class, (n,).

    What is typical is the sum of the means at the class's other rows, plus the class's indicator. So if class A is
    often mistaken for B, a row of A that looks like B is doubted less than if that never happened.
    """
    typical = indicators @ (indicators.T @ means) - means + indicators
    norms = np.linalg.norm(typical, axis=1) * np.linalg.norm(means, axis=1)
    return (typical * means).sum(1) / np.maximum(norms, 1e-30)  # The floor avoids 0 / 0.
