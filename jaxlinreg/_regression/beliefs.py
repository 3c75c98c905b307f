"""Model and Posterior, and their common form inside kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.inputs import as_parameter, one_or_each, working_dtype
from .._base.linalg import dot, invert
from .._base.pytree import assign, pytree
from .._base.solve import Featurize, Penalty
from .._base.status import Fault, Status
from ..basis._core import Basis, as_basis, count_features, features
from ..gaussian import Gaussian, _checked_cholesky


@pytree
class Model:
    """y = φ(x)·w + noise, with w ~ N(0, 1/alpha) and noise ~ N(0, 1/beta).

    `alpha` is the prior precision, a scalar or one per feature; 0 is the flat prior. `beta` is the noise precision.
    With `prior`, a Gaussian N(m₀, S₀) over the weights, the prior has mean m₀ and precision √alpha S₀⁻¹ √alpha.
    """

    basis: Basis
    alpha: Array
    beta: Array
    prior: Gaussian | None

    def __init__(self, basis: Any, *, alpha: Any = 1.0, beta: Any = 1.0, prior: Gaussian | None = None) -> None:
        if prior is not None and not isinstance(prior, Gaussian):
            raise TypeError(f"Expected a gaussian.Gaussian or None for prior; got {type(prior).__name__}.")
        assign(
            self,
            basis=as_basis(basis),
            alpha=as_parameter(alpha, "alpha", ndim=(0, 1), must_be="zero or positive"),
            beta=as_parameter(beta, "beta", ndim=(0,), must_be="positive"),
            prior=prior,
        )


@pytree
class Posterior:
    """The Gaussian belief about a model's weights, as `condition` returns it.

    `mean` is (m,), or (m, t) for several outputs, which share one covariance. `factor` is the upper-triangular R
    with RᵀR = precision. `ok` is False, and the arrays NaN, after a fault under jit or vmap.
    """

    model: Model
    mean: Array
    factor: Array
    ok: Array

    @property
    def precision(self) -> Array:
        """S⁻¹ = S₀⁻¹ + βΦᵀΦ, (m, m)."""
        return dot(self.factor.mT, self.factor)

    @property
    def covariance(self) -> Array:
        """S, (m, m). It is computed on each access."""
        root = jnp.vectorize(invert, signature="(m,m)->(m,m)")(self.factor)
        return dot(root, root.mT)


Belief = Model | Posterior


def check_belief(belief: Any) -> None:
    if not isinstance(belief, Belief):
        raise TypeError(f"Expected a Model or a Posterior; got {type(belief).__name__}.")


def model_of(belief: Belief) -> Model:
    return belief.model if isinstance(belief, Posterior) else belief


def dtype_of(belief: Belief, *arrays: Any) -> Any:
    """Data and posteriors set the precision; hyperparameters follow them."""
    return working_dtype(belief.factor if isinstance(belief, Posterior) else None, *arrays)


def featurizer(basis: Basis, dtype: Any) -> Featurize:
    return lambda x: features(basis, x, dtype)


def check_width(m: int, expected: int, n_inputs: int) -> None:
    if m != expected:
        raise ValueError(
            f"Expected inputs that give {expected} features, one per weight; inputs with {n_inputs} columns give {m}. "
            "Pass the same columns as before, with shape (n, d)."
        )


@pytree
class Weights:
    """A belief in one dtype. Its precision is diag(diagonal) if `root` is None, and rootᵀroot otherwise."""

    mean: Array
    diagonal: Array
    root: Array | None
    beta: Array
    status: Status

    def proper(self) -> tuple[Array, Status]:
        """The factor of the precision, and a fault if it is flat in some direction."""
        factor = jnp.diag(jnp.sqrt(self.diagonal)) if self.root is None else self.root
        flat = jnp.diagonal(factor) == 0
        return factor, self.status.flag(flat.any(), Fault.FLAT_PRIOR, flat.argmax())

    def penalty(self, n_outputs: int) -> Penalty:
        """The prior divided by β, so that derivatives in α and β need no pass over the data."""
        mean = jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), (len(self.mean), n_outputs))
        return Penalty(self.diagonal / self.beta, None if self.root is None else self.root / jnp.sqrt(self.beta), mean)


def weights_for(belief: Belief, n_inputs: int, dtype: Any) -> Weights:
    """The belief about the weights that inputs with this many columns need."""
    m = count_features(model_of(belief).basis, n_inputs, dtype)
    if isinstance(belief, Posterior):
        check_width(m, len(belief.mean), n_inputs)
    return weights_of(belief, m, dtype)


def weights_of(belief: Belief, m: int, dtype: Any) -> Weights:
    model, zeros = model_of(belief), jnp.zeros(m, dtype)
    alpha, beta = one_or_each(model.alpha, m, "alpha", "feature", dtype), model.beta.astype(dtype)
    valid = (jnp.isfinite(alpha) & (alpha >= 0)).all() & jnp.isfinite(beta) & (beta > 0)
    status = Status.clean(dtype).flag(~valid, Fault.SETTINGS)
    if isinstance(belief, Posterior):
        status = status.flag(~belief.ok, Fault.FAILED_BELIEF)
        return Weights(belief.mean.astype(dtype), zeros, belief.factor.astype(dtype), beta, status)
    if model.prior is None:
        return Weights(zeros, alpha, None, beta, status)
    if len(model.prior.mean) != m:
        raise ValueError(f"Expected a prior over {m} weights, one per feature; got {len(model.prior.mean)}.")
    # Factoring in reverse order gives S₀ = UUᵀ with U upper triangular, so U⁻¹ is the precision's factor.
    reversed_root, sound = _checked_cholesky(model.prior.covariance.astype(dtype)[::-1, ::-1])
    root = invert(reversed_root.T[::-1, ::-1]) * jnp.sqrt(alpha)
    return Weights(model.prior.mean.astype(dtype), zeros, root, beta, status.then(sound))
