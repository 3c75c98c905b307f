"""From labels to conditioned models, one for each output. `fit` and `suggest` share these steps."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .draft import Recipe, drafted
from .labels import Series
from .output import Output, unconditioned

# A label with this share of the usual noise variance outweighs hundreds of its neighbours.
_EXACT_NOISE_SHARE = 1e-4


def conditioned(recipe: Recipe, x: np.ndarray, labels: np.ndarray, known_noise: np.ndarray) -> Output:
    """Tuned on some labels, (n, 1), and conditioned on as many as can be factored."""
    return unconditioned([drafted(recipe, x, labels, known_noise)], recipe)[0].on_a_sample()


def modelled(
    recipe: Recipe, x: np.ndarray, series: Series, rows: np.ndarray, is_exact: np.ndarray | None = None
) -> Output:
    """Tunes and conditions a model of one series' labels at these rows. It passes through any that are exact."""
    recipe = dataclasses.replace(recipe, knows_noise=bool(series.is_trusted[rows].all()))
    draft = drafted(recipe, x[rows], series.columns[rows], series.noise[rows], series.classes)
    if is_exact is not None:
        draft = dataclasses.replace(draft, noise_shares=np.where(is_exact[rows], _EXACT_NOISE_SHARE, 1))
    return unconditioned([draft], recipe)[0].on_a_sample()


def in_one_precision(outputs: Sequence[Output], recipe: Recipe) -> list[Output]:
    """If float32 is too little for any of them, they all compute in float64."""
    if len({output.model._result_dtype for output in outputs}) == 1:
        return list(outputs)
    pairs = zip(outputs, unconditioned([output.draft for output in outputs], recipe), strict=True)
    return [old if old.model._result_dtype == new.model._result_dtype else new.on_a_sample() for old, new in pairs]
