"""Process: the belief about a kernel's function."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from ..._arrays.inputs import is_traced
from ..._components.reading import read_like
from ..._runtime.pytree import pytree, replace, static, summary_repr
from ..._runtime.types import Table
from ..model import Model
from ..precision import KeepsPrecision, in_its_precision
from ..weights.posterior import Posterior

# The factor of this many rows is 2 GB in float64, and takes half a minute.
MAX_ROWS = 16_384


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"This process would hold {count:,} rows; the limit is {MAX_ROWS:,}, since its time grows with their cube. "
            "Use jaxlinreg.fit, which takes more, or to_weights(), or a basis such as Nystrom."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Slots:
    """How many rows a process has room for. JAX prints this when a loop's carry changes, so it gives the remedy.

    With `has_room`, many may be unused. If it `is_tiled`, its rows and any trend's come in whole tiles, and those that
    are unused are skipped.
    """

    count: int
    has_room: bool = False
    is_tiled: bool = False

    def __repr__(self) -> str:
        return f"{self.count} rows (a Process grows: for a scan, call to_weights())"


class Expansion(NamedTuple):
    """The function kernel(·, x) · dual."""

    x: Array
    dual: Array


class Observations(NamedTuple):
    """Rows, their labels less the prior's mean, and their strengths, which are √(β weight / α) and 0 for padding."""

    x: Array
    residuals: Array
    sqrt_precision: Array


@pytree
class Process(KeepsPrecision):
    """The Gaussian process of a kernel's model given some labels, as `condition` and `fit` return it.

    It holds the labelled rows and their Cholesky factor, and works wherever a Posterior does. It has no weights.

    Attributes:
        model: the Model that was conditioned.
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    model: Model
    ok: Array
    _observed: Observations
    _factor: Array
    _dual: Array
    # What labels beyond the factor's reach add to the prior's mean.
    _trend: Expansion | None
    _slots: Slots = static()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in ("mean", "covariance", "precision", "factor"):
                raise AttributeError(f"A Process has no weights, and so no {name} of them. Call to_weights() first.")
            raise AttributeError(f"'Process' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return summary_repr(self, {"model": self.model, "rows": self._n_rows, "ok": self.ok})

    @property
    def _n_rows(self) -> int:
        """Those that are used, or under a transformation all that might be."""
        sqrt_precision = self._observed.sqrt_precision
        if (
            not isinstance(sqrt_precision, jax.Array | np.ndarray)
            or is_traced(sqrt_precision)
            or sqrt_precision.ndim > 1
        ):
            return self._slots.count
        return len(np.trim_zeros(np.asarray(sqrt_precision), "b"))

    @in_its_precision
    def to_weights(self, centers: Table | None = None) -> Posterior:
        """This belief as a Posterior over features, for `sample`, or for a `lax.scan` of updates.

        `Features` become their bases, which is exact. Any other kernel gets a feature for each labelled row, so the
        mean and the variance stay, and a few waves for the variance between the rows, so covariances there are rough.
        They are accurate near any more `centers`, (c, d), such as some rows of a pool.
        """
        from .function_space import FunctionSpace  # which imports this module

        rows = read_like(self.model.kernel, centers, "centers", self._observed.x.shape)
        return cast(Posterior, FunctionSpace.of(self).to_weights(rows))


def with_mean(process: Process, mean: Expansion) -> Process:
    """A process of some of the rows, with the mean that they all give."""
    observed = process._observed
    dtype = process._dual.dtype
    zeros = jax.device_put(np.zeros(observed.residuals.shape, dtype))
    trend = Expansion(*jax.device_put((np.asarray(mean.x, observed.x.dtype), np.asarray(mean.dual, dtype))))
    return replace(process, _observed=observed._replace(residuals=zeros), _dual=zeros, _trend=trend)
