"""Where the function is hard to learn. A stationary model's variance never sees the labels, so it cannot say."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._runtime.chunks import map_rows
from .._runtime.devices import MODERATE_WORK, run
from .output import Output
from .process import Process

_NEIGHBOURS = 12


def _nearest_labels(process: Process, z: Array) -> Array:
    def nearest(rows: Array) -> Array:
        squares = jnp.where(process.real, process.kernel.distances(rows, process.mean.centers), jnp.inf)
        return jax.lax.top_k(-squares.astype(jnp.float32), _NEIGHBOURS + 1)[1]

    return map_rows(nearest, z, width=len(process.real))


def hardness(output: Output, x: np.ndarray) -> np.ndarray:
    """At each encoded row, the squared error to expect, over the one that the model expects.

    It comes from the leave-one-out errors of the nearest labels, as far as those foretell each label's own error.
    """
    if output.tuner is None or output.classes is not None or len(output.x) <= 2 * _NEIGHBOURS:
        return np.ones(len(x))
    process = output.process()
    errors, variances = output.left_out
    sizes = np.abs(errors[:, 0]) / np.sqrt(variances)

    def neighbours(rows: np.ndarray) -> np.ndarray:
        z = process.rows(output.survey.standardised(rows))
        return np.asarray(run(_nearest_labels, (process, z), (), work=MODERATE_WORK))[: len(rows)]

    around = sizes[neighbours(output.x[output.sampled])[:, 1:]].mean(1)
    if not np.ptp(around) > 0:
        return np.ones(len(x))
    trust = np.clip(np.cov(around, sizes)[0, 1] / around.var(ddof=1), 0, 1)
    return (1 + trust * (sizes[neighbours(x)[:, :-1]].mean(1) / around.mean() - 1)) ** 2
