"""Labelled rows as the solvers see them. A sparse kernel turns what its centres leave out into each row's noise."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.solve import Featurize
from .._runtime.chunks import map_rows
from .._runtime.inputs import Data
from .._runtime.pytree import replace
from ..basis._core import Basis, features, prepared
from ..basis._factored import Factored, heights_at
from .beliefs import Model


def left_out_variance(model: Model, basis: Basis, x: Array, dtype: np.dtype) -> Array | None:
    """The prior variance of the waves at each row, or None unless the model's prepared basis counts it as noise."""
    if not isinstance(basis, Factored) or basis.learns_waves:
        return None
    heights = map_rows(lambda rows: heights_at(basis, rows), x, width=len(basis.root))
    return jnp.square(jnp.nan_to_num(heights)) / model.alpha.ravel()[-1].astype(dtype)


def as_observed(model: Model, data: Data, dtype: np.dtype) -> tuple[Featurize, Data]:
    """The features that labels inform, and the rows with all of their noise."""
    basis = prepared(model.basis, dtype)
    left_out = left_out_variance(model, basis, data.x, dtype)
    if left_out is None:
        return lambda x: features(basis, x, dtype), data
    n_waves = cast(Factored, basis).n_waves
    given = jnp.ones_like(left_out) if data.scale is None else data.scale.astype(dtype)
    scale = jnp.where(given > 0, given + model.beta.astype(dtype) * left_out, given)
    return lambda x: features(basis, x, dtype).at[:, -n_waves:].set(0), replace(data, scale=scale)
