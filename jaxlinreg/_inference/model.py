"""Model, the prior belief: a basis or a kernel, with the prior precision α and the noise precision β.

A precision is an inverse variance. This module also converts a model that has a kernel into a model that has a basis,
exactly where the kernel has finitely many features, and otherwise by the Nyström approximation.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_parameter, default_float, working_dtype
from .._components.component import Component, read_inputs
from .._components.paths import leaves_by_path, matching_paths, parameter_paths, path_text
from .._components.rounding import columns_needing_float64
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.float64 import in_float64
from .._runtime.pytree import assign, build_unchecked, optional, pytree, replace, static
from .._runtime.types import ArrayLike, Table
from ..basis import Basis, Concat, Constant
from ..basis._core import count_features, features_of
from ..basis._function import BasisLike, as_basis, as_scalar_function
from ..gaussian import Gaussian
from ..kernels import Kernel
from ..kernels._core import as_kernel, split_off_features, with_names_looked_up
from ..kernels._inducing import Inducing, with_synthetic_centers
from ..tables import Schema
from ..tables._classes import Classes
from .precision import KeepsPrecision, cast_floats, in_belief_precision

T = TypeVar("T")

# When a kernel becomes a basis, a known mean becomes a weight whose prior precision is this multiple of β. So it
# would take about this many labels to move it.
_KNOWN_MEAN_PRECISION = 1e12


@pytree
class Model(KeepsPrecision):
    """The prior belief that y = f(x) + noise, with noise ~ N(0, 1/beta).

    With a basis, f(x) = φ(x)·w and w ~ N(0, 1/alpha). With a kernel, f is a Gaussian process whose covariance is
    kernel / alpha. The model has the attribute `basis` or the attribute `kernel`, never both.

    Args:
        basis: a `basis.Basis`, or a function from x to its features. A kernel may be given in this first place too.
        kernel: a `kernels.Kernel`, in place of a basis.
        alpha: the prior precision (inverse variance), a scalar. For a basis of m features it may be one per
            feature, (m,), or one per part of a Concat, and 0 is the flat prior. With `prior` it scales that prior's
            precision.
        beta: the noise precision (inverse variance), a scalar.
        prior: a Gaussian N(m₀, S₀) over the m weights. The prior then has mean m₀ and precision D S₀⁻¹ D, where
            D = diag(√alpha). It needs a basis.
        prior_mean: m₀ alone, (m,), in place of `prior`. For a kernel it is the mean of f: a scalar, or a function from
            inputs (n, d) to (n,) that JAX can trace. A table reaches it as an array, with a code for each level.
        fixed: the parameters that `tune`, `fit` and `suggest` leave alone. A name, such as "period" or "beta", holds
            every parameter of that name. A path, such as "kernel.kernels.0", holds all that lies under it.
    """

    # An instance lacks one of these two attributes altogether.
    basis: Basis = optional()
    kernel: Kernel = optional()
    alpha: Array
    beta: Array
    prior: Gaussian | None
    # A function is held as a basis of one feature.
    prior_mean: Array | Basis | None = None
    fixed: tuple[str, ...] = static(default=())
    # The underscored members are hidden from users, but other modules of the library use them.
    # Where the outputs are the indicator columns of class labels, this says which classes they stand for.
    _classes: Classes | None = static(default=None)
    # Where this is set, the model computes in float64 whatever JAX's setting, and its results come back in this type.
    _result_dtype: str | None = static(default=None)
    # The positions of the input columns whose variation float32 would round away, so that they must come in float64.
    _float64_columns: tuple[int, ...] | None = static(default=None)
    # The (low, high) of the labels that are possible, with None for an open side. Predicted means are clipped to it.
    _label_range: tuple[float | None, float | None] | None = static(default=None)

    def __init__(
        self,
        basis: BasisLike | Kernel | None = None,
        *,
        kernel: Kernel | None = None,
        alpha: ArrayLike = 1.0,
        beta: ArrayLike = 1.0,
        prior: Gaussian | None = None,
        prior_mean: ArrayLike | BasisLike | None = None,
        fixed: Iterable[str] | str = (),
    ) -> None:
        if (basis is None) == (kernel is None):
            raise TypeError("Expected a basis or a kernel, such as kernels.Matern(1.0), and not both.")
        component = as_kernel(kernel) if basis is None else basis
        if prior is not None and prior_mean is not None:
            raise ValueError("Expected at most one of prior and prior_mean; got both. A prior has its own mean.")
        if prior is not None and not isinstance(prior, Gaussian):
            raise TypeError(f"Expected a gaussian.Gaussian or None for prior; got {type(prior).__name__}.")
        if isinstance(component, Kernel):
            if prior is not None:
                raise ValueError("A kernel has no weights for prior= to be about. Pass a scalar prior_mean.")
            assign(self, kernel=component, alpha=as_parameter(alpha, "a kernel's alpha", ndim=(0,), must_be="positive"))
        else:
            assign(self, basis=as_basis(component))
            assign(self, alpha=as_parameter(alpha, "alpha", ndim=(0, 1), must_be="zero or positive"))
        assign(
            self,
            beta=as_parameter(beta, "beta", ndim=(0,), must_be="positive"),
            prior=prior,
            prior_mean=_as_prior_mean(prior_mean, self.has_kernel),
            fixed=(fixed,) if isinstance(fixed, str) else tuple(fixed),
        )
        if not all(isinstance(name, str) for name in self.fixed):
            raise TypeError(f'Expected names or paths in fixed, such as "period"; got {fixed!r}.')
        _ = self._fixed_paths  # A wrong name raises now, and not when the model is tuned.

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any attribute.

        def __getattr__(self, name: str) -> object:
            """Raise for an attribute that the model lacks, with advice if that is the basis."""
            if name == "basis" and self.has_kernel:
                raise AttributeError("This model has a kernel, and no basis. Call to_weights() on its belief first.")
            raise AttributeError(f"'Model' object has no attribute {name!r}")

    @property
    def has_kernel(self) -> bool:
        """Say whether this model has a kernel, and not a basis."""
        return "kernel" in vars(self)

    @property
    def _component_name(self) -> str:
        """Return the name of the attribute that holds the kernel or the basis."""
        return "kernel" if self.has_kernel else "basis"

    @property
    def _component(self) -> Component:
        """Return the kernel or the basis."""
        return getattr(self, self._component_name)

    @property
    def _needs_float64(self) -> bool:
        """Say whether the model computes in float64 whatever JAX's setting."""
        return self._result_dtype is not None

    @property
    def _fixed_paths(self) -> set[str]:
        """Return the paths of the parameters that `fixed` names."""
        if not self.fixed:
            return set()
        return matching_paths(parameter_paths(leaves_by_path(self)), self.fixed, "hold fixed", at_any_depth=True)

    @property
    def _mean_function(self) -> Basis | None:
        """Return the prior's mean as a basis of one feature if it is a function, and otherwise None."""
        return self.prior_mean if isinstance(self.prior_mean, Basis) else None

    @property
    def _constant_mean(self) -> Array | None:
        """Return the prior's mean unless it is a function: a scalar for a kernel, or the weights' mean for a basis."""
        return None if isinstance(self.prior_mean, Basis) else self.prior_mean

    @property
    def _models(self) -> tuple["Model", ...]:
        """Return this model alone. Every kind of belief lists its Models by this property."""
        return (self,)

    def _clip_to_range(self, mean: Array) -> Array:
        """Return predicted means within the range of the possible labels, if the model has one. NaN stays NaN."""
        if self._label_range is None:
            return mean
        return jnp.clip(mean, *self._label_range)

    @in_belief_precision
    def to_weights(self, centers: Table | None = None) -> "Model":
        """Convert this model to one that has a basis, and so has weights. If it has a basis already, return it.

        A `kernels.Features` is replaced by its basis, which is exact. Other kernels, and a model with a `prior_mean`,
        need `centers`, (c, d): c inducing points of d inputs each. The features are accurate near the centres.
        """
        if not self.has_kernel:
            return self
        if centers is None:
            return as_basis_model(self, centers=None, dtype=working_dtype(self.alpha))
        model = with_columns_resolved(self, centers)
        return prior_over_weights(model, read_inputs(model.kernel, centers, "centers"))


def _as_prior_mean(prior_mean: ArrayLike | BasisLike | None, has_kernel: bool) -> Array | Basis | None:
    """Check the argument `prior_mean`, and return it as a Model holds it."""
    if prior_mean is None:
        return None
    if not callable(prior_mean):
        return as_parameter(prior_mean, "prior_mean", ndim=(0 if has_kernel else 1,))
    if not has_kernel:
        raise TypeError("A function as prior_mean needs a kernel. For a basis, write kernels.Features(basis).")
    return as_scalar_function(prior_mean)


def with_columns_resolved(belief: T, table: Table | Schema) -> T:
    """Return a Model with its kernel's column names looked up in this table, and any other belief as it is.

    A posterior's names were looked up when it was conditioned.
    """
    if not (isinstance(belief, Model) and belief.has_kernel):
        return belief
    kernel = with_names_looked_up(belief.kernel, table)
    return belief if kernel is belief.kernel else replace(belief, kernel=kernel)


def with_parts_wrapped(model: Model, **wrapped: Component) -> Model:
    """Replace the kernel, the basis or the mean function by a component that holds it, and update `fixed`.

    The keywords are `kernel`, `basis` or `prior_mean`. A fixed path gains the steps from the wrapper to the old part.
    """
    if not model.fixed:
        return replace(model, **wrapped)
    fixed = model._fixed_paths
    for field, outer in wrapped.items():
        inner = getattr(model, field)
        nodes = jax.tree.leaves_with_path(outer, is_leaf=lambda node, inner=inner: node is inner)  # type: ignore[misc]
        steps = next(path_text(path) for path, node in nodes if node is inner)
        fixed = {re.sub(rf"^{field}\.", f"{field}.{steps}.", path) for path in fixed}
    return replace(model, **wrapped, fixed=tuple(sorted(fixed)))


def computing_in_float64(model: Model, result_dtype: np.dtype) -> Model:
    """Return the model as one that needs float64. Its results have `result_dtype`, unless it has set another."""
    with in_float64():
        widened = cast_floats(model, default_float())
    return replace(widened, _result_dtype=model._result_dtype or result_dtype.name)


def with_float64_columns_noted(model: Model, x: np.ndarray) -> Model:
    """Return the model with `_float64_columns` set from the inputs x. Call this with JAX's float64 enabled."""
    columns = tuple(columns_needing_float64(model._component, x))
    return replace(model, _float64_columns=columns if columns else None)


def prior_over_weights(model: Model, centers: Array) -> Model:
    """Run `as_basis_model` as a compiled program, with these centres as the inducing points.

    If the centres are few, `with_synthetic_centers` adds more, scattered over their range.
    """
    return run_program(_prior_over_weights, (model, centers), (), work=MODERATE_WORK)


def _prior_over_weights(model: Model, centers: Array) -> Model:
    is_used = jnp.ones(len(centers), bool)
    return as_basis_model(model, with_synthetic_centers(centers, is_used), working_dtype(centers))


def as_basis_model(model: Model, centers: Array | None, dtype: np.dtype) -> Model:
    """Convert a model that has a kernel to one that has a basis, with one α for each part of that basis.

    The terms of the kernel that are inner products of features become those features, which is exact. The other terms
    become Nyström features at the centres (Williams and Seeger, 2001). A prior mean becomes a feature too, whose
    weight has so tight a prior that labels hardly move it. Nyström features and a prior mean both need `centers`.
    """
    if model._needs_float64:
        dtype = np.dtype(float)
    terms, rest = split_off_features(model.kernel)
    if centers is None and (rest is not None or model.prior_mean is not None):
        raise ValueError(
            "This kernel has no finite basis. Call to_weights(centers) with some inputs, or condition first."
        )
    if rest is not None and centers is not None:
        nystrom = Inducing.at(rest, centers, dtype)
        # A term is a basis and its weights' prior variance. These features approximate the kernel divided by `unit`.
        terms.append((nystrom, nystrom.unit))
    bases = [basis for basis, _ in terms]
    alphas = [model.alpha / variance for _, variance in terms]
    mean_function = model._mean_function
    if mean_function is not None and centers is not None:
        # The feature adds function² / α to each variance, which must stay negligible where the function is large.
        size = jnp.nan_to_num(jnp.square(features_of(mean_function, centers, dtype)), posinf=0).max(initial=1)
        bases.insert(0, mean_function)
        alphas.insert(0, _KNOWN_MEAN_PRECISION * model.beta * size)
    elif model.prior_mean is not None:
        bases.insert(0, Constant())
        alphas.insert(0, _KNOWN_MEAN_PRECISION * model.beta)

    fields = {name: value for name, value in vars(model).items() if name != "kernel"}
    # The kernel's parameters have no place in the new model.
    fields["fixed"] = tuple(sorted(model._fixed_paths & {"alpha", "beta"}))
    if len(bases) == 1:
        fields.update(basis=bases[0], alpha=alphas[0])
    else:
        fields.update(basis=Concat(*bases), alpha=jnp.stack(alphas))
    if model.prior_mean is not None and centers is not None:
        # The mean's feature is the first, and the other weights have a prior mean of 0.
        n_features = count_features(fields["basis"], centers, dtype)
        weight = model._constant_mean if mean_function is None else 1
        fields["prior_mean"] = jnp.zeros(n_features, dtype).at[0].set(weight)
    return build_unchecked(Model, **fields)
