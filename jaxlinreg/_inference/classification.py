"""Classification by a regression on the classes' indicator columns.

The predicted means become probabilities through a softmax, or through a logistic curve for each class where a row can
have several classes. In both cases the means are divided by a temperature that `fit` has calibrated.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from .._arrays.inputs import is_traced
from .._runtime.pytree import summary_repr
from .._runtime.types import Table
from .beliefs import Belief, model_of
from .prediction import predict_mean


class Classified(NamedTuple):
    """The result of `classify`, for n rows and c classes.

    Args:
        label: each row's most probable class, (n,). Under jit, vmap or grad, where arrays hold no text, it is that
            class's position. If a row can have several classes, it marks those with a probability above ½, (n, c).
        probabilities: the probability of every class, (n, c).
        classes: the classes in the order of those columns, (c,).
    """

    label: np.ndarray | Array
    probabilities: Array
    classes: np.ndarray

    def __repr__(self) -> str:
        return summary_repr(self, self._asdict())


def classify(belief: Belief, x: Table) -> Classified:
    """Predict classes, with calibrated probabilities.

    Args:
        belief: a belief (posterior) that `fit` or `suggest` made from class labels.
        x: inputs, as for `predict`.

    >>> belief = jlr.fit([1.0, 2.0, 3.0, 7.0, 8.0, 9.0], ["low"] * 3 + ["high"] * 3)
    >>> jlr.classify(belief, [2.5, 7.5]).label.tolist()
    ['low', 'high']
    """
    classes = model_of(belief)._classes
    if classes is None:
        raise ValueError("This belief was fitted to quantities, and has no classes. Fit it with classes=True.")
    means = predict_mean(belief, x)
    if classes.threshold is not None:  # A row can have several classes, each with a probability of ½ at this mean.
        probabilities = jax.nn.sigmoid((means - classes.threshold) / classes.temperature)
        has_class = probabilities > 0.5 if is_traced(probabilities) else np.asarray(probabilities) > 0.5
        return Classified(has_class, probabilities, classes.array)
    probabilities = jax.nn.softmax(means / classes.temperature)
    if is_traced(probabilities):
        return Classified(probabilities.argmax(1), probabilities, classes.array)
    return Classified(classes.array[np.asarray(probabilities).argmax(1)], probabilities, classes.array)
