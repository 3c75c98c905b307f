"""Labelled rows as the solvers see them. A sparse kernel turns what its centres leave out into each row's noise."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import map_rows
from ..._arrays.inputs import LabelledRows
from ..._components.component import Component, contains
from ..._linalg.solve import Featurize
from ..._runtime.pytree import replace
from ...basis._core import Basis, count_features, features, prepare_basis
from ...basis._factored import Factored
from ..model import Model
from .distribution import per_feature


def _has_fixed_waves(part: Component) -> bool:
    return isinstance(part, Factored) and not part.learns_waves


def _is_unlearnt(basis: Basis, x: Array, dtype: np.dtype) -> np.ndarray:
    """For each feature of a prepared basis, whether it is a wave that labels do not update."""
    if isinstance(basis, Factored):
        plain = [] if basis.plain is None else [_is_unlearnt(basis.plain, x, dtype)]
        return np.concatenate([*plain, np.zeros(len(basis.root), bool), np.full(basis.n_waves, not basis.learns_waves)])
    groups = basis.prior_groups()
    is_one_group = len({jax.tree.structure(groups), jax.tree.structure((basis,))}) == 1
    if is_one_group or not contains(basis, _has_fixed_waves):
        return np.zeros(count_features(basis, x, dtype), bool)
    return np.concatenate([_is_unlearnt(prepare_basis(group, dtype), x, dtype) for group in groups])


def left_out_variance(model: Model, basis: Basis, x: Array, dtype: np.dtype) -> Array | None:
    """The prior variance of the waves at each row, or None unless the model's prepared basis counts it as noise."""
    if not contains(basis, _has_fixed_waves):
        return None
    is_wave = _is_unlearnt(basis, x, dtype)
    alpha = jnp.broadcast_to(per_feature(model, x, dtype).alpha.astype(dtype), is_wave.shape)[is_wave]

    def at(rows: Array) -> Array:
        return (jnp.square(jnp.nan_to_num(features(basis, rows, dtype)[:, is_wave])) / alpha).sum(1)

    return map_rows(at, x, row_size=len(is_wave))


def as_observed(model: Model, data: LabelledRows, dtype: np.dtype) -> tuple[Featurize, LabelledRows]:
    """The features that labels inform, and the rows with all of their noise."""
    basis = prepare_basis(model.basis, dtype)
    left_out = left_out_variance(model, basis, data.x, dtype)
    if left_out is None:
        return lambda x: features(basis, x, dtype), data
    is_wave = _is_unlearnt(basis, data.x, dtype)
    given = jnp.ones_like(left_out) if data.scale is None else data.scale.astype(dtype)
    scale = jnp.where(given > 0, given + model.beta.astype(dtype) * left_out, given)
    return lambda x: jnp.where(is_wave, 0, features(basis, x, dtype)), replace(data, scale=scale)
