"""A Gaussian over weights, as the solvers take it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.inputs import one_or_each, working_dtype
from ..._linalg.algebra import invert_factor
from ..._linalg.root import MANY_FEATURES, DenseRoot, LowRankRoot, Root, factor_of_rows
from ..._linalg.solve import Featurize, Penalty
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.target import is_staging
from ...basis._core import Basis, count_features, features, prepare_basis
from ...gaussian import _checked_cholesky
from ..model import Model


def work_of(basis: Basis, x: Array, passes: float = 1, picks: int = 0) -> float:
    """A rough count of the operations in some passes over these rows, and in some picks from them."""
    if is_staging():  # the count is of no use then
        return math.inf
    m = count_features(basis, x, working_dtype(x))
    return (len(x) + m) * m * (passes * (m + 20 * x.shape[1]) + 4 * picks)


def featurizer(basis: Basis, dtype: np.dtype) -> Featurize:
    ready = prepare_basis(basis, dtype)
    return lambda x: features(ready, x, dtype)


def check_width(m: int, expected: int, n_inputs: int) -> None:
    if m != expected:
        given = "(n,) or (n, 1)" if n_inputs == 1 else f"(n, {n_inputs})"
        raise ValueError(
            f"Expected inputs that give {expected} features, one per weight; inputs of shape {given} give {m}. "
            "Pass the same columns as before, with shape (n, d), or (1, d) for one row."
        )


@pytree
class WeightDistribution:
    """A belief in one dtype. Its precision is rootᵀroot, or else diag(diagonal) plus rowsᵀrows if there are `rows`."""

    mean: Array
    diagonal: Array
    root: Array | None
    beta: Array
    status: Status
    rows: Array | None = None

    def proper(self) -> tuple[Array, Status]:
        """The factor of the precision, and a fault if it is flat in some direction."""
        factor = self.root
        if factor is None:
            factor = (
                jnp.diag(jnp.sqrt(self.diagonal)) if self.rows is None else factor_of_rows(self.diagonal, self.rows)
            )
        return factor, self.unless_flat(jnp.diagonal(factor))

    def unless_flat(self, diagonal: Array) -> Status:
        return self.status.flag((diagonal == 0).any(), Fault.FLAT_PRIOR, (diagonal == 0).argmax())

    def covariance_root(self) -> tuple[Root, Status]:
        if self.rows is not None:
            return LowRankRoot.of(self.diagonal, self.rows), self.unless_flat(self.diagonal)
        factor, status = self.proper()
        return DenseRoot.of(factor), status

    def penalty(self, n_outputs: int) -> Penalty:
        """The prior divided by β, so that derivatives in α and β need no pass over the data."""
        mean = jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), (len(self.mean), n_outputs))
        root = self.rows if self.root is None and self.rows is not None and len(self.rows) else self.root
        return Penalty(self.diagonal / self.beta, None if root is None else root / jnp.sqrt(self.beta), mean)


def per_feature(model: Model, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> Model:
    """The model with one α for each feature, if it has one for each part of its basis."""
    groups = model.basis.prior_groups()
    if model.alpha.shape != (len(groups),) or len(groups) == 1:
        return model
    sizes = [count_features(group, x, dtype) for group in groups]
    return replace(model, alpha=model.alpha[np.repeat(np.arange(len(sizes)), sizes)])


def settings_status(alpha: Array, beta: Array) -> Status:
    valid = (jnp.isfinite(alpha) & (alpha >= 0)).all() & jnp.isfinite(beta) & (beta > 0)
    return Status.clean(beta.dtype).flag(~valid, Fault.SETTINGS)


def prior_weights(model: Model, m: int, dtype: np.dtype, is_diagonal: bool) -> WeightDistribution:
    """Of a model with one α for all its m features, or one for each."""
    zeros = jnp.zeros(m, dtype)
    alpha = one_or_each(model.alpha, m, "alpha", "feature", dtype)
    beta = model.beta.astype(dtype)
    status = settings_status(alpha, beta)
    if model.prior is None:
        mean = zeros if model.prior_mean is None else one_or_each(model.prior_mean, m, "prior_mean", "feature", dtype)
        return WeightDistribution(
            mean, alpha, None, beta, status, jnp.zeros((0, m), dtype) if is_diagonal and m >= MANY_FEATURES else None
        )
    if len(model.prior.mean) != m:
        raise ValueError(f"Expected a prior over {m} weights, one per feature; got {len(model.prior.mean)}.")
    # Factoring in reverse order gives S₀ = UUᵀ with U upper triangular, so U⁻¹ is the precision's factor.
    reversed_root, sound = _checked_cholesky(model.prior.covariance.astype(dtype)[::-1, ::-1])
    root = invert_factor(reversed_root.T[::-1, ::-1]) * jnp.sqrt(alpha)
    return WeightDistribution(model.prior.mean.astype(dtype), zeros, root, beta, status.then(sound))
