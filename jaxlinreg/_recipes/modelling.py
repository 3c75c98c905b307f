"""From labels to conditioned models, one for each output. `fit` and `suggest` share these steps."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..tables._classes import Classes
from .draft import Recipe, drafted
from .labels import Series
from .output import Output, unconditioned
from .wild import drowning, tamed, warn_of_wild


class Modelled(NamedTuple):
    """An output's model, and the positions of the runs whose labels it leaves out as wild."""

    output: Output
    wild: np.ndarray


def conditioned(
    recipe: Recipe, x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray, classes: Classes | None = None
) -> Output:
    """Tuned on some labels, (n, 1) or (n, classes), and conditioned on as many as can be factored."""
    return unconditioned([drafted(recipe, x, labels, known_noise, classes)], recipe)[0].on_a_sample()


def modelled(recipe: Recipe, x: np.ndarray, series: Series, rows: np.ndarray, sign: int = 0) -> Modelled:
    """Of the labels at these positions. `sign` says which way a search goes."""
    if series.classes is not None:
        output = conditioned(recipe, x[rows], series.columns[rows], series.noise[rows], series.classes)
        return Modelled(output, rows[:0])
    labels = series.columns[:, 0]
    is_drowning = drowning(labels[rows]) & ~series.is_trusted[rows]
    lost, rows = rows[is_drowning], rows[~is_drowning]
    recipe = dataclasses.replace(recipe, knows_noise=bool(series.is_trusted[rows].all()))

    def fitted(is_kept: np.ndarray) -> Output:
        kept = rows[is_kept]
        return conditioned(recipe, x[kept], series.columns[kept], series.noise[kept])

    output, is_wild = tamed(fitted, x[rows], labels[rows], series.is_trusted[rows], sign)
    wild = np.union1d(lost, rows[is_wild])
    warn_of_wild(wild, labels[wild], series.name)
    return Modelled(output, wild)


def in_one_precision(outputs: Sequence[Output], recipe: Recipe) -> list[Output]:
    """If float32 is too little for any of them, they all compute in float64."""
    if len({output.model._result_dtype for output in outputs}) == 1:
        return list(outputs)
    pairs = zip(outputs, unconditioned([output.draft for output in outputs], recipe), strict=True)
    return [old if old.model._result_dtype == new.model._result_dtype else new.on_a_sample() for old, new in pairs]
