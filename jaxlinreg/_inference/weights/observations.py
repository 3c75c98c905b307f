"""Turn labelled rows into the features and the noise that the solvers see.

For most bases there is nothing to do. But a sparse approximation of a kernel, such as `SparseMatern`, carries the
variance that its centres leave out in random Fourier features (*waves*). Unless the basis `learns_waves`, labels never
update the waves' weights, and the waves are called *unlearnt*. At a labelled row unlearnt features are set to zero, and
their prior variance is added to that row's noise, as in the sparse Gaussian process of Snelson and Ghahramani (2006).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import map_rows
from ..._arrays.inputs import LabelledRows
from ..._components.component import Component, contains
from ..._linalg.solve import Featurize
from ..._runtime.pytree import replace
from ...basis._core import Basis, count_features, features_flagging_bad_rows, prepare_basis
from ...basis._factored import Factored
from ..model import Model
from .distribution import with_alpha_per_feature


def _has_unlearnt_features(part: Component) -> bool:
    """Say whether a part has unlearnt waves. A sparse approximation becomes a `Factored` when it is prepared."""
    return isinstance(part, Factored) and not part.learns_waves


def _mark_unlearnt(basis: Basis, x: Array, dtype: np.dtype) -> np.ndarray:
    """Return a mask of the unlearnt features among the m features of a prepared basis, (m,)."""
    if isinstance(basis, Factored):
        # Its features come in this order: those of any `plain` basis, one for each centre (a row of `root`), and then
        # the waves.
        plain = [] if basis.plain is None else [_mark_unlearnt(basis.plain, x, dtype)]
        return np.concatenate([*plain, np.zeros(len(basis.root), bool), np.full(basis.n_waves, not basis.learns_waves)])
    groups = basis.prior_groups()
    # The groups' features, side by side, are the basis's. A basis that cannot be split so gives itself as its only
    # group, which ends the recursion. All its features then count as learnt, even if it has waves inside it.
    is_one_group = len({jax.tree.structure(groups), jax.tree.structure((basis,))}) == 1
    if is_one_group or not contains(basis, _has_unlearnt_features):
        return np.zeros(count_features(basis, x, dtype), bool)
    return np.concatenate([_mark_unlearnt(prepare_basis(group, dtype), x, dtype) for group in groups])


def unlearnt_variance(model: Model, basis: Basis, x: Array, dtype: np.dtype) -> Array | None:
    """Return the prior variance of the unlearnt features at each row, (n,), or None if there are no such features.

    `basis` is the model's basis, already prepared.
    """
    if not contains(basis, _has_unlearnt_features):
        return None
    is_unlearnt = _mark_unlearnt(basis, x, dtype)
    all_alphas = jnp.broadcast_to(with_alpha_per_feature(model, x, dtype).alpha.astype(dtype), is_unlearnt.shape)
    alpha = all_alphas[is_unlearnt]

    def variance_at(rows: Array) -> Array:
        # A row with a bad input gets features of NaN. They count as zero here, since the solver reports that row.
        unlearnt = jnp.nan_to_num(features_flagging_bad_rows(basis, rows, dtype)[:, is_unlearnt])
        return (jnp.square(unlearnt) / alpha).sum(1)

    return map_rows(variance_at, x, row_size=len(is_unlearnt))


def prepare_observations(model: Model, data: LabelledRows, dtype: np.dtype) -> tuple[Featurize, LabelledRows]:
    """Return the feature map with the unlearnt features set to zero, and the labelled rows.

    Row i's noise variance is noise_scale[i] / β. So β times the variance of any unlearnt features is added to the rows'
    `noise_scale`.
    """
    basis = prepare_basis(model.basis, dtype)

    def all_features(x: Array) -> Array:
        """Return the features. A row with a bad input, such as an infinity, gets some that are not finite."""
        return features_flagging_bad_rows(basis, x, dtype)

    extra_noise = unlearnt_variance(model, basis, data.x, dtype)
    if extra_noise is None:
        return all_features, data
    is_unlearnt = _mark_unlearnt(basis, data.x, dtype)
    scale = jnp.ones_like(extra_noise) if data.noise_scale is None else data.noise_scale.astype(dtype)
    # A scale that is not positive stays as it is, so that the solver reports it.
    total_scale = jnp.where(scale > 0, scale + model.beta.astype(dtype) * extra_noise, scale)
    return lambda x: jnp.where(is_unlearnt, 0, all_features(x)), replace(data, noise_scale=total_scale)
