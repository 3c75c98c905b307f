"""Model: a basis or a kernel, with its prior and its noise."""

from typing import TYPE_CHECKING, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_parameter, working_dtype
from .._components.component import Component, read_inputs
from .._components.rounding import columns_needing_float64
from .._runtime.pytree import assign, build_unchecked, optional, pytree, replace, static
from .._runtime.types import ArrayLike, Table
from ..basis import Basis, Concat, Constant
from ..basis._core import count_features
from ..basis._function import BasisLike, as_basis
from ..gaussian import Gaussian
from ..kernels import Kernel
from ..kernels._core import split_off_features
from ..kernels._inducing import Inducing
from ..tables._classes import Classes
from .precision import KeepsPrecision, in_its_precision

# A level that is known becomes a weight whose prior is this much tighter than one label's noise.
_KNOWN = 1e12


@pytree
class Model(KeepsPrecision):
    """y = f(x) + noise, with noise ~ N(0, 1/beta).

    With a basis, f(x) = φ(x)·w and w ~ N(0, 1/alpha). With a kernel, f is a Gaussian process whose covariance is
    kernel / alpha. The model has the attribute `basis` or `kernel`.

    Args:
        basis: a `basis.Basis`, a function of x, or a `kernels.Kernel`.
        alpha: the prior precision, a scalar. For a basis it may be one per feature, (m,), or one per part of a
            Concat, and 0 is the flat prior.
        beta: the noise precision, a scalar.
        prior: a Gaussian N(m₀, S₀) over the m weights. The prior then has mean m₀ and precision √alpha S₀⁻¹ √alpha.
        prior_mean: m₀ alone, (m,), in place of `prior`. For a kernel it is the mean of f, a scalar.
    """

    basis: Basis = optional()
    kernel: Kernel = optional()
    alpha: Array
    beta: Array
    prior: Gaussian | None
    prior_mean: Array | None = None
    _classes: Classes | None = static(default=None)
    # Where this is set, the model computes in float64 whatever JAX's setting, and its results come back in this.
    _result_dtype: str | None = static(default=None)
    # The positions of the input columns that float32 would erase, and that must therefore come in float64.
    _float64_columns: tuple[int, ...] | None = static(default=None)

    def __init__(
        self,
        basis: BasisLike | Kernel,
        *,
        alpha: ArrayLike = 1.0,
        beta: ArrayLike = 1.0,
        prior: Gaussian | None = None,
        prior_mean: ArrayLike | None = None,
    ) -> None:
        if prior is not None and prior_mean is not None:
            raise ValueError("Expected at most one of prior and prior_mean; got both. A prior has its own mean.")
        if prior is not None and not isinstance(prior, Gaussian):
            raise TypeError(f"Expected a gaussian.Gaussian or None for prior; got {type(prior).__name__}.")
        if isinstance(basis, Kernel):
            if prior is not None:
                raise ValueError("A kernel has no weights for prior= to be about. Pass a scalar prior_mean.")
            assign(self, kernel=basis, alpha=as_parameter(alpha, "a kernel's alpha", ndim=(0,), must_be="positive"))
        else:
            assign(
                self, basis=as_basis(basis), alpha=as_parameter(alpha, "alpha", ndim=(0, 1), must_be="zero or positive")
            )
        rank = 0 if self.has_kernel else 1
        assign(
            self,
            beta=as_parameter(beta, "beta", ndim=(0,), must_be="positive"),
            prior=prior,
            prior_mean=None if prior_mean is None else as_parameter(prior_mean, "prior_mean", ndim=(rank,)),
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name == "basis" and self.has_kernel:
                raise AttributeError("This model has a kernel, and no basis. Call to_weights() on its belief first.")
            raise AttributeError(f"'Model' object has no attribute {name!r}")

    @property
    def has_kernel(self) -> bool:
        return "kernel" in vars(self)

    @property
    def _component(self) -> Component:
        return self.kernel if self.has_kernel else self.basis

    @property
    def _models(self) -> tuple["Model", ...]:
        return (self,)

    @in_its_precision
    def to_weights(self, centers: Table | None = None) -> "Model":
        """This model over the weights of a basis. A model of a basis returns itself.

        `Features` become their bases. Other kernels need `centers`, (c, d), near which the features are accurate.
        """
        if not self.has_kernel:
            return self
        if centers is None:
            return over_weights(self, None, working_dtype(self.alpha))
        from .process.function_space import FunctionSpace  # which imports this module

        return cast(Model, FunctionSpace.of(self).to_weights(read_inputs(self.kernel, centers, "centers")))


def noting_float64_columns(model: Model, x: np.ndarray) -> Model:
    """The model, which will refuse float32 in any column of these inputs that needs float64. Float64 must be on."""
    return replace(model, _float64_columns=tuple(columns_needing_float64(model._component, x)) or None)


def over_weights(model: Model, centers: Array | None, dtype: np.dtype) -> Model:
    """A kernel's model, as a basis's."""
    dtype = np.dtype(float) if model._result_dtype else dtype
    terms, rest = split_off_features(model.kernel)
    if centers is None and (rest is not None or model.prior_mean is not None):
        raise ValueError(
            "This kernel has no finite basis. Call to_weights(centers) with some inputs, or condition first."
        )
    if rest is not None and centers is not None:
        features = Inducing.at(rest, centers, dtype)
        terms.append((features, features.unit))
    bases = [basis for basis, _ in terms]
    alphas = [model.alpha / variance for _, variance in terms]
    if model.prior_mean is not None:
        bases.insert(0, Constant())
        alphas.insert(0, _KNOWN * model.beta)
    basis = bases[0] if len(bases) == 1 else Concat(*bases)
    changes = {"basis": basis, "alpha": alphas[0] if len(bases) == 1 else jnp.stack(alphas)}
    if model.prior_mean is not None and centers is not None:
        changes["prior_mean"] = jnp.zeros(count_features(basis, centers, dtype), dtype).at[0].set(model.prior_mean)
    return build_unchecked(Model, **{name: value for name, value in vars(model).items() if name != "kernel"} | changes)
