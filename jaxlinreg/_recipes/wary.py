"""A belief to search an open space with, to which all that is far from every run looks as bad as the worst run.

Most of a space's volume is near its faces, and a belief that expects an average label there spends its runs on the
corners (De Ath, Fieldsend and Everson, 2020). Predictions still come from the fitted belief.
"""

from typing import cast

import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import add_row, back_substitute, squared_norms, whiten
from .._regression.beliefs import Posterior, Separate
from .._runtime.devices import Axes, run
from .._runtime.pytree import replace

# The level is observed with this many times its prior precision, so that the labels hardly move it.
_FIRMNESS = 1e3


def wary(belief: Posterior | Separate, output: int, worst: float) -> Posterior | Separate:
    """For `fit`'s smooth belief, whose first weight is the level."""
    if isinstance(belief, Separate):
        outputs = list(belief.outputs)
        outputs[output] = cast(Posterior, wary(cast(Posterior, outputs[output]), 0, worst))
        return replace(belief, outputs=tuple(outputs))
    mean, factor = run(_with_level, (belief.mean, belief.factor, belief.model.alpha, worst), (), work=0)
    return Posterior(belief.model, mean, factor, belief.ok)


def _with_level(mean: Array, factor: Array, alpha: Array, level: Array, *, axes: Axes) -> tuple[Array, Array]:
    precision = _FIRMNESS * alpha[0]
    whitened = whiten(factor, jnp.zeros_like(mean).at[0].set(1))
    gain = back_substitute(factor, whitened) / (1 / precision + squared_norms(whitened))
    return mean + gain * (level - mean[0]), add_row(factor, whitened, precision)
