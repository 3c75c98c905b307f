"""Posterior, the Gaussian belief about a basis's weights after some labels.

It holds the precision (inverse covariance) of its m weights in one of two forms. The dense form is the Cholesky factor.
The low-rank form is `LowRankRows`, which is kept in the attribute `_observed`. That attribute is not a dataclass field,
so JAX's transformations see only the dense form.
"""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._linalg.algebra import dot, invert_factor
from ..._linalg.root import factor_of_rows
from ..._runtime.devices import run_program
from ..._runtime.pytree import assign, build_unchecked, pytree, summary_repr
from ..._runtime.types import Table
from ..model import Model
from ..precision import KeepsPrecision, in_belief_precision, precision_for


class LowRankRows(NamedTuple):
    """A precision of the form diag(alpha) + rowsᵀrows, which stands in for an m × m factor while labels are few.

    Attributes:
        alpha: the prior precision of each weight, (m,).
        rows: the features of each labelled row divided by its noise's standard deviation, and then rows of zeros as
            padding, (slots, m).
        n_used: how many of the rows are not padding.
    """

    alpha: Array
    rows: Array
    n_used: int


@pytree
class Posterior(KeepsPrecision):
    """The Gaussian belief about a model's weights, as `condition` returns it.

    With many features and few labels it keeps the labelled rows' features in place of the factor, which is then
    computed on each access. Flattening the pytree computes it too, so a posterior always has the same set of leaves.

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
    # The unrounded mean is mean + _remainder, as in Kahan summation. Without it, many small updates would be lost.
    _remainder: Array = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        assign(self, _remainder=_zeros_like(self.mean))  # `assign` sets a field although the class is frozen.

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any attribute.

        def __getattr__(self, name: str) -> Array:
            """Compute the factor of a posterior in the low-rank form."""
            low_rank = low_rank_rows_of(self)
            if name != "factor" or low_rank is None:
                raise AttributeError(f"'Posterior' object has no attribute {name!r}")
            with precision_for(self):  # This turns float64 on if the model needs it.
                # This runs `factor_of_rows` under jit. `work` is a rough count of its operations.
                return run_program(factor_of_rows, (low_rank.alpha, low_rank.rows), (), work=len(self.mean) ** 3)

    def __repr__(self) -> str:
        # Reading `self.factor` would compute it in the low-rank form, so only its shape is shown there.
        shown = {"model": self.model, "mean": self.mean, "factor": vars(self).get("factor"), "ok": self.ok}
        if low_rank_rows_of(self) is not None:
            shown["factor"] = jax.ShapeDtypeStruct((len(self.mean),) * 2, self.mean.dtype)
        return summary_repr(self, shown)

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return the one model, from which `KeepsPrecision` learns whether this belief needs float64."""
        return (self.model,)

    def to_weights(self, centers: Table | None = None) -> "Posterior":
        """Return this posterior, which is over weights already. Only a Process uses `centers`."""
        return self

    @property
    @in_belief_precision
    def precision(self) -> Array:
        """Return the weights' precision, S⁻¹ = S₀⁻¹ + βΦᵀΦ for prior covariance S₀ and features Φ, (m, m).

        β is the noise precision. Each row's term in ΦᵀΦ is multiplied by its sample weight over its noise scale.
        """
        return dot(self.factor.mT, self.factor)

    @property
    @in_belief_precision
    def covariance(self) -> Array:
        """Return the weights' covariance S, (m, m). It is computed on each access."""
        root = jnp.vectorize(invert_factor, signature="(m,m)->(m,m)")(self.factor)
        return dot(root, root.mT)


def _zeros_like(mean: Array) -> Array:
    """Return zeros like an array, with no compiling. Anything else, such as an axis for vmap, is returned as it is."""
    if isinstance(mean, jax.core.Tracer):
        return jnp.zeros_like(mean)
    if isinstance(mean, jax.Array | np.ndarray):
        return jax.device_put(np.zeros(mean.shape, mean.dtype))
    return mean


def low_rank_rows_of(belief: Posterior) -> LowRankRows | None:
    """Return the posterior's precision in the low-rank form, or None if it holds a factor."""
    return vars(belief).get("_observed")


def low_rank_posterior(model: Model, mean: Array, low_rank: LowRankRows, ok: Array) -> Posterior:
    """Return a posterior that holds its precision in the low-rank form. Its `factor` field is left unset."""
    return build_unchecked(Posterior, model=model, mean=mean, ok=ok, _remainder=_zeros_like(mean), _observed=low_rank)
