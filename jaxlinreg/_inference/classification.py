"""Class labels from a regression on their indicator columns."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from .._arrays.inputs import is_traced
from .._runtime.types import Table
from .beliefs import Belief, model_of
from .prediction import predict_mean


class Classified(NamedTuple):
    """Each row's likeliest class, (n,); the chance of every class, (n, c); and the classes in that order, (c,).

    Under jit or grad, where arrays hold no text, `label` is the likeliest class's position. Where a row can
    have several classes, `label` says whether each is likelier than not, (n, c).

    Args:
        label: the first of those.
        probabilities: the second.
        classes: the third.
    """

    label: np.ndarray | Array
    probabilities: Array
    classes: np.ndarray


def classify(belief: Belief, x: Table) -> Classified:
    """Predict classes, with calibrated probabilities.

    Args:
        belief: one that `fit` or `suggest` made from class labels.
        x: inputs, as for `predict`.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 7.0, 8.0, 9.0], ["low"] * 3 + ["high"] * 3)
    >>> jlr.classify(belief, [2.5, 7.5]).label.tolist()
    ['low', 'high']
    """
    classes = model_of(belief)._classes
    if classes is None:
        raise ValueError("This belief was fitted to quantities, and has no classes. Fit it with classes=True.")
    if classes.threshold is not None:
        chances = jax.nn.sigmoid((predict_mean(belief, x) - classes.threshold) / classes.temperature)
        return Classified(chances > 0.5 if is_traced(chances) else np.asarray(chances) > 0.5, chances, classes.array)
    probabilities = jax.nn.softmax(predict_mean(belief, x) / classes.temperature)
    if is_traced(probabilities):
        return Classified(probabilities.argmax(1), probabilities, classes.array)
    return Classified(classes.array[np.asarray(probabilities).argmax(1)], probabilities, classes.array)
