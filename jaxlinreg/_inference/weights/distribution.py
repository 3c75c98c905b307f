"""WeightDistribution, a Gaussian over the weights in the form that the solvers take, and how a Model becomes one.

It also has three helpers that Bayesian regression shares with least squares: `basis_work` estimates a basis's cost,
`featurizer` makes its feature map, and `check_feature_count` checks inputs against fitted weights.

There are m weights, one for each feature, and β is the noise precision. α is the weights' prior precision, unless the
model has a Gaussian `prior`, whose precision α then scales. A *factor* is the upper-triangular R with RᵀR = precision.
A *root* (the type `Root`) is a square root of the covariance. Only `Penalty.root` is a square root of a precision.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.inputs import broadcast_to_length, working_dtype
from ..._linalg.algebra import invert_factor
from ..._linalg.root import MANY_FEATURES, DenseRoot, LowRankRoot, Root, factor_of_rows
from ..._linalg.solve import Featurize, Penalty
from ..._runtime.processor import is_staging
from ..._runtime.pytree import pytree, replace
from ..._runtime.status import Fault, Status
from ...basis._core import Basis, count_features, features_flagging_bad_rows, prepare_basis
from ...gaussian import _checked_cholesky
from ..model import Model


def basis_work(basis: Basis, x: Array, passes: float = 1, picks: int = 0) -> float:
    """Estimate the arithmetic operations in `passes` passes over x, and in greedily choosing `picks` of its rows.

    The constants are rough, since `run_program` uses the estimate only to decide how hard the compiler should optimise.
    """
    if is_staging():  # The estimate is not used under a caller's jit, vmap or grad.
        return math.inf
    m = count_features(basis, x, working_dtype(x))
    # A feature is taken to cost 20 operations for each input column, and a pick 4 for each feature of each row.
    return (len(x) + m) * m * (passes * (m + 20 * x.shape[1]) + 4 * picks)


def featurizer(basis: Basis, dtype: np.dtype) -> Featurize:
    """Return the function from inputs to their features, which are not all finite for a row with a bad input.

    The basis is prepared once, and not for each chunk.
    """
    prepared = prepare_basis(basis, dtype)
    return lambda x: features_flagging_bad_rows(prepared, x, dtype)


def check_feature_count(n_features: int, n_weights: int, n_inputs: int) -> None:
    """Raise if inputs of `n_inputs` columns give a number of features other than the number of fitted weights."""
    if n_features != n_weights:
        shape = "(n,) or (n, 1)" if n_inputs == 1 else f"(n, {n_inputs})"
        raise ValueError(
            f"Expected inputs that give {n_weights} features, one per weight; inputs of shape {shape} give "
            f"{n_features}. Pass the same columns as before, with shape (n, d), or (1, d) for one row."
        )


@pytree
class WeightDistribution:
    """A prior or a posterior over the weights, with all its arrays in one dtype.

    The precision is factorᵀfactor if there is a `factor`. Otherwise it is diag(diagonal), plus any rowsᵀrows.

    Attributes:
        mean: (m,), or (m, t) for t outputs.
        diagonal: the prior precision α of each weight, (m,), or zeros if there is a `factor`.
        factor: (m, m), or None.
        beta: the noise precision.
        status: any fault in the hyperparameters, or in the belief that this came from.
        rows: in the *low-rank* form, the features of fewer than m labelled rows, each divided by its noise's standard
            deviation. A prior in that form has the shape (0, m) here. In any other form this is None.
    """

    mean: Array
    diagonal: Array
    factor: Array | None
    beta: Array
    status: Status
    rows: Array | None = None

    def precision_factor(self) -> tuple[Array, Status]:
        """Return the factor of the precision, and a fault if the distribution is flat (improper) in some direction."""
        if self.factor is not None:
            factor = self.factor
        elif self.rows is not None:
            factor = factor_of_rows(self.diagonal, self.rows)
        else:
            factor = jnp.diag(jnp.sqrt(self.diagonal))
        return factor, self.flag_flat_prior(jnp.diagonal(factor))

    def flag_flat_prior(self, diagonal: Array) -> Status:
        """Return the status, with a fault if this diagonal of the precision, or of its factor, has a zero."""
        return self.status.flag((diagonal == 0).any(), Fault.FLAT_PRIOR, detail=(diagonal == 0).argmax())

    def covariance_root(self) -> tuple[Root, Status]:
        """Return a square root of the covariance, and a fault if the distribution is flat in some direction."""
        if self.rows is not None:
            return LowRankRoot.of(self.diagonal, self.rows), self.flag_flat_prior(self.diagonal)
        factor, status = self.precision_factor()
        return DenseRoot.of(factor), status

    def penalty(self, n_outputs: int) -> Penalty:
        """Return this distribution as the penalty of a least-squares problem, with a mean of shape (m, t).

        The precision is divided by β, so that derivatives in α and β need no pass over the data.
        """
        mean = jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), (len(self.mean), n_outputs))
        precision_root = self.factor
        if precision_root is None and self.rows is not None and len(self.rows) > 0:
            precision_root = self.rows
        return Penalty(
            self.diagonal / self.beta, None if precision_root is None else precision_root / jnp.sqrt(self.beta), mean
        )


def with_alpha_per_feature(model: Model, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> Model:
    """Expand an α that has one entry per part of the basis to one per feature. Return any other model as it is."""
    groups = model.basis.prior_groups()  # These are the parts that may each have their own α.
    if model.alpha.shape != (len(groups),) or len(groups) == 1:
        return model
    sizes = [count_features(group, x, dtype) for group in groups]
    return replace(model, alpha=model.alpha[np.repeat(np.arange(len(sizes)), sizes)])


def hyperparameter_status(alpha: Array, beta: Array) -> Status:
    """Return a fault unless α ≥ 0 and β > 0, and both are finite. Model's constructor cannot check traced values."""
    is_valid = (jnp.isfinite(alpha) & (alpha >= 0)).all() & jnp.isfinite(beta) & (beta > 0)
    return Status.clean(beta.dtype).flag(~is_valid, Fault.SETTINGS)


def prior_weights(model: Model, m: int, dtype: np.dtype, allows_low_rank: bool) -> WeightDistribution:
    """Return the prior over the m weights of a model whose α is a scalar or has one entry per weight.

    If the model has a Gaussian `prior`, of covariance S₀, the result has the factor of the precision D S₀⁻¹ D, where
    D = diag(√α). Otherwise the precision is diag(α). Then, with `allows_low_rank` and at least `MANY_FEATURES` weights,
    the result has the low-rank form with no rows yet, so that its `covariance_root` makes no m × m matrix.
    """
    zeros = jnp.zeros(m, dtype)
    alpha = broadcast_to_length(model.alpha, m, name="alpha", unit="feature", dtype=dtype)
    beta = model.beta.astype(dtype)
    status = hyperparameter_status(alpha, beta)
    if model.prior is None:
        mean = (
            zeros
            if model._constant_mean is None
            else broadcast_to_length(model._constant_mean, m, name="prior_mean", unit="feature", dtype=dtype)
        )
        rows = jnp.zeros((0, m), dtype) if allows_low_rank and m >= MANY_FEATURES else None
        return WeightDistribution(mean, diagonal=alpha, factor=None, beta=beta, status=status, rows=rows)
    if len(model.prior.mean) != m:
        raise ValueError(f"Expected a prior over {m} weights, one per feature; got {len(model.prior.mean)}.")
    # Factoring in reverse order gives S₀ = UUᵀ with U upper triangular, so U⁻¹ is the factor of S₀⁻¹.
    reversed_factor, cholesky_status = _checked_cholesky(model.prior.covariance.astype(dtype)[::-1, ::-1])
    factor = invert_factor(reversed_factor.T[::-1, ::-1]) * jnp.sqrt(alpha)
    return WeightDistribution(
        model.prior.mean.astype(dtype), diagonal=zeros, factor=factor, beta=beta, status=status.then(cholesky_status)
    )
