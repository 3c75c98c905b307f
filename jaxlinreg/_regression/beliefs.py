"""Model and Posterior, and their common form inside kernels."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.devices import Axes, run
from .._base.inputs import Data, as_parameter, is_traced, one_or_each, working_dtype
from .._base.linalg import dot, invert
from .._base.pytree import assign, build, printed, pytree, static
from .._base.root import WIDE, DenseRoot, Root, ThinRoot, factor_of_rows
from .._base.solve import Featurize, Penalty
from .._base.status import Fault, Status
from .._base.types import ArrayLike
from ..basis._core import Basis, count_features, features
from ..basis._function import BasisLike, as_basis
from ..gaussian import Gaussian, _checked_cholesky


@pytree
class Model:
    """y = φ(x)·w + noise, with w ~ N(0, 1/alpha) and noise ~ N(0, 1/beta).

    Args:
        basis: a `basis.Basis`, or a function of x.
        alpha: the prior precision, a scalar or one per feature, (m,). 0 is the flat prior.
        beta: the noise precision, a scalar.
        prior: a Gaussian N(m₀, S₀) over the m weights. The prior then has mean m₀ and precision √alpha S₀⁻¹ √alpha.
    """

    basis: Basis
    alpha: Array
    beta: Array
    prior: Gaussian | None

    def __init__(
        self, basis: BasisLike, *, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0, prior: Gaussian | None = None
    ) -> None:
        if prior is not None and not isinstance(prior, Gaussian):
            raise TypeError(f"Expected a gaussian.Gaussian or None for prior; got {type(prior).__name__}.")
        assign(
            self,
            basis=as_basis(basis),
            alpha=as_parameter(alpha, "alpha", ndim=(0, 1), must_be="zero or positive"),
            beta=as_parameter(beta, "beta", ndim=(0,), must_be="positive"),
            prior=prior,
        )


class Observed(NamedTuple):
    """A few rows that stand in for a wide factor: precision = diag(α) + rowsᵀrows. Those after `used` are zero."""

    rows: Array
    used: int


@pytree
class Posterior:
    """The Gaussian belief about a model's weights, as `condition` returns it.

    With many features and few labels it keeps the labelled rows in place of the factor, which is then made when it
    is first read. Flattening reads it, so a posterior's leaves are always the same.

    Attributes:
        model: the Model that was conditioned.
        mean: (m,), or (m, t) for several outputs, which share one covariance.
        factor: the upper-triangular R with RᵀR = precision, (m, m).
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    model: Model
    mean: Array
    factor: Array
    ok: Array

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            if name != "factor" or observed_by(self) is None:
                raise AttributeError(f"'Posterior' object has no attribute {name!r}")
            factor = run(_factor, (packed(self),), ())
            if not is_traced(factor):
                assign(self, factor=factor)
            return factor

    def __repr__(self) -> str:
        shown = {"model": self.model, "mean": self.mean, "factor": vars(self).get("factor"), "ok": self.ok}
        if observed_by(self) is not None:
            shown["factor"] = jax.ShapeDtypeStruct((len(self.mean),) * 2, self.mean.dtype)
        return printed(self, shown)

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


def observed_by(belief: Belief) -> Observed | None:
    return vars(belief).get("_observed")


def thin_posterior(model: Model, mean: Array, observed: Observed, ok: Array) -> Posterior:
    return build(Posterior, model=model, mean=mean, ok=ok, _observed=observed)


@pytree
class Packed:
    """A belief on its way into a kernel. A posterior has a `mean`, and either a `factor` or `rows`.

    `diagonal` says that the precision is diag(α) + rowsᵀrows, with no flat direction that rows could repair.
    """

    model: Model
    mean: Array | None
    factor: Array | None
    rows: Array | None
    ok: Array | None
    diagonal: bool = static()

    @property
    def basis(self) -> Basis:
        return self.model.basis


def packed(belief: Belief | Packed) -> Packed:
    if isinstance(belief, Packed):
        return belief
    if isinstance(belief, Model):
        proper = belief.alpha.ndim == 0 if is_traced(belief.alpha) else bool((np.asarray(belief.alpha) > 0).all())
        return Packed(belief, None, None, None, None, proper and belief.prior is None)
    if not isinstance(belief, Posterior):
        raise TypeError(f"Expected a Model or a Posterior; got {type(belief).__name__}.")
    if (observed := observed_by(belief)) is not None:
        return Packed(belief.model, belief.mean, None, observed.rows, belief.ok, True)
    if belief.factor.ndim > 2:
        raise ValueError(
            f"This is a batch of posteriors, of shape {belief.factor.shape[:-2]}, as vmap returns them. Call this "
            "function under jax.vmap too, or take one with jax.tree.map(lambda leaf: leaf[i], posteriors)."
        )
    return Packed(belief.model, belief.mean, belief.factor, None, belief.ok, False)


def unpacked(state: Packed) -> Belief:
    if state.mean is None or state.ok is None:
        return state.model
    if state.rows is not None:
        return thin_posterior(state.model, state.mean, Observed(state.rows, len(state.rows)), state.ok)
    return build(Posterior, model=state.model, mean=state.mean, factor=state.factor, ok=state.ok)


def _factor(state: Packed, *, axes: Axes) -> Array:
    return weights_of(state, len(state.mean), dtype_of(state)).proper()[0]  # type: ignore[arg-type]


def dtype_of(belief: Belief | Packed, *arrays: Array) -> np.dtype:
    """Data and posteriors set the precision; hyperparameters follow them."""
    state = packed(belief)
    return working_dtype(state.factor, state.rows, *arrays)


def featurizer(basis: Basis, dtype: np.dtype) -> Featurize:
    ready = basis._prepared(dtype)
    return lambda x: features(ready, x, dtype)


def check_width(m: int, expected: int, n_inputs: int) -> None:
    if m != expected:
        raise ValueError(
            f"Expected inputs that give {expected} features, one per weight; inputs with {n_inputs} columns give {m}. "
            "Pass the same columns as before, with shape (n, d)."
        )


@pytree
class Weights:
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
            factor = jnp.diag(jnp.sqrt(self.diagonal)) if self.rows is None else factor_of_rows(self.diagonal, self.rows)
        return factor, self.unless_flat(jnp.diagonal(factor))

    def unless_flat(self, diagonal: Array) -> Status:
        return self.status.flag((diagonal == 0).any(), Fault.FLAT_PRIOR, (diagonal == 0).argmax())

    def covariance_root(self) -> tuple[Root, Status]:
        if self.rows is not None:
            return ThinRoot.of(self.diagonal, self.rows), self.unless_flat(self.diagonal)
        factor, status = self.proper()
        return DenseRoot.of(factor), status

    def penalty(self, n_outputs: int) -> Penalty:
        """The prior divided by β, so that derivatives in α and β need no pass over the data."""
        mean = jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), (len(self.mean), n_outputs))
        root = self.rows if self.root is None and self.rows is not None and len(self.rows) else self.root
        return Penalty(self.diagonal / self.beta, None if root is None else root / jnp.sqrt(self.beta), mean)


def weights_for(belief: Belief | Packed, x: Array, dtype: np.dtype) -> Weights:
    """The belief about the weights that inputs like x need."""
    state = packed(belief)
    m = count_features(state.basis, x, dtype)
    if state.mean is not None:
        check_width(m, len(state.mean), x.shape[1])
    return weights_of(state, m, dtype)


def weights_of(belief: Belief | Packed, m: int, dtype: np.dtype) -> Weights:
    state = packed(belief)
    model, zeros = state.model, jnp.zeros(m, dtype)
    alpha, beta = one_or_each(model.alpha, m, "alpha", "feature", dtype), model.beta.astype(dtype)
    valid = (jnp.isfinite(alpha) & (alpha >= 0)).all() & jnp.isfinite(beta) & (beta > 0)
    status = Status.clean(dtype).flag(~valid, Fault.SETTINGS)
    if state.mean is not None:
        mean, status = state.mean.astype(dtype), status.flag(~jnp.asarray(state.ok), Fault.FAILED_BELIEF)
        if state.rows is not None:
            return Weights(mean, alpha, None, beta, status, state.rows.astype(dtype))
        return Weights(mean, zeros, jnp.asarray(state.factor, dtype), beta, status)
    if model.prior is None:
        return Weights(zeros, alpha, None, beta, status, jnp.zeros((0, m), dtype) if state.diagonal and m >= WIDE else None)
    if len(model.prior.mean) != m:
        raise ValueError(f"Expected a prior over {m} weights, one per feature; got {len(model.prior.mean)}.")
    # Factoring in reverse order gives S₀ = UUᵀ with U upper triangular, so U⁻¹ is the precision's factor.
    reversed_root, sound = _checked_cholesky(model.prior.covariance.astype(dtype)[::-1, ::-1])
    root = invert(reversed_root.T[::-1, ::-1]) * jnp.sqrt(alpha)
    return Weights(model.prior.mean.astype(dtype), zeros, root, beta, status.then(sound))


def prior_for(belief: Belief | Packed, data: Data) -> Weights:
    state = packed(belief)
    if state.mean is not None and state.mean.shape[1:] != data.y.shape[1:]:
        expected = (len(data.y), *state.mean.shape[1:])
        raise ValueError(f"Expected y of shape {expected}, with the posterior's outputs; got {data.y.shape}.")
    return weights_for(state, data.x, dtype_of(state, data.x, data.y))
