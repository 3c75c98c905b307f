"""The labels to check again."""

import numpy as np

from .._components.reading import read_data
from .._inference.beliefs import Belief, Separate, SingleBelief, component_of, labels_as_modelled, model_of, view_of
from .._inference.conditioning import leave_one_out
from .._inference.precision import precision_for
from .._runtime.errors import PrecisionWarning, collecting
from .._runtime.types import Table

# A process takes this many rows at once, and more are judged in parts.
_ROWS_AT_ONCE = 6144
_ROUNDS = 3
# An error of more deviations than this earns a noise of its own in the next round.
_ORDINARY = 3.0
# How much another class's lead counts, beside a row's likeness to its own.
_LEAD_SHARE = 0.2


def suspect_labels(belief: Belief, x: Table, y: Table) -> np.ndarray:
    """The positions of all the rows, (n,), with the most doubtful label first.

    Each label is predicted from the others. A number is doubted by its error, in deviations, and a class by how unlike
    the others of that class the row looks. With several outputs, a row counts by its most doubtful one, and missing
    labels come last.

    Args:
        belief: a belief about these labels, such as `fit` gives. Only its model is used.
        x: inputs, as for `condition`.
        y: their labels: numbers or classes.

    >>> x, y = list(range(10)), [0.1, 1.0, 2.1, 2.9, 8.0, 5.1, 6.0, 6.9, 8.1, 9.0]
    >>> int(jlr.diagnostics.suspect_labels(jlr.Model(jlr.basis.Polynomial(1), beta=100.0), x, y)[0])
    4
    """
    with precision_for(belief), collecting(PrecisionWarning):
        parts = belief._with_labels(x, y) if isinstance(belief, Separate) else [(belief, y)]
        doubts = np.max([_doubts(part, x, labels) for part, labels in parts], axis=0)
    return np.argsort(-doubts, kind="stable")


def _doubts(belief: SingleBelief, x: Table, y: Table) -> np.ndarray:
    data = read_data(component_of(belief), x, labels_as_modelled(belief, x, y))
    inputs = np.asarray(data.x)
    labels = np.asarray(data.y).reshape(len(data.x), -1)
    known = np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(labels).all(1)))
    doubts = np.where(np.isinf(labels).any(1), np.inf, -np.inf)
    n_parts = view_of(belief).n_parts(len(known), _ROWS_AT_ONCE)
    for rows in np.array_split(known, n_parts) if len(known) else ():
        doubts[rows] = _left_out_doubts(belief, inputs[rows], labels[rows])
    return doubts


def _left_out_doubts(belief: SingleBelief, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    model = model_of(belief)
    if model._classes is not None:
        means = np.asarray(leave_one_out(model, x, labels).mean)
        doubts = model._classes.doubts(labels, means)
        return doubts if model._classes.threshold is not None else _LEAD_SHARE * doubts - _likeness(labels, means)
    # One false label makes its neighbours look wrong too, until it has a noise of its own.
    noise = 1 / float(model.beta)
    scale = np.ones(len(x), labels.dtype)
    for _ in range(_ROUNDS):
        found = leave_one_out(model, x, labels, noise_scale=scale)
        errors = np.abs(labels - np.asarray(found.mean, float)).max(1)
        sizes = errors / np.sqrt(np.asarray(found.latent_variance, float)[:, 0] + noise)
        is_leading = (sizes > _ORDINARY) & (sizes > sizes[scale == 1].max(initial=0) / 2)
        if not (is_leading & (scale == 1)).any():
            break
        scale = np.where(is_leading | (scale > 1), np.clip(1 + errors**2 / noise, 2, 1e30), 1).astype(labels.dtype)
    return sizes


def _likeness(indicators: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The cosine between each row's means and those of the other rows of its class, with the class's own indicator.

    So a class that is often taken for another is doubted less there than one that never is.
    """
    typical = indicators @ (indicators.T @ means) - means + indicators
    sizes = np.linalg.norm(typical, axis=1) * np.linalg.norm(means, axis=1)
    return (typical * means).sum(1) / np.maximum(sizes, 1e-30)
