"""Process, the posterior of a Gaussian process.

It holds the labelled rows, the Cholesky factor of I + W½KW½, and the *dual weights*, which are the coefficients of the
kernel's values in the mean. K is the kernel's matrix at those rows. W½ is the diagonal matrix of their
`sqrt_precision`, which is √(the row's noise precision / prior precision). `posterior_kernel.py` has the algebra.

The rows are kept in padded buffers, whose places are called *slots*. An unused slot has a `sqrt_precision` of zero.
"""

from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from ..._arrays.inputs import is_traced, padded_size, warn_if_cut_to_float32, working_dtype
from ..._arrays.padding import first_rows
from ..._components.reading import read_optional_inputs
from ..._components.rounding import is_rounded_in_float32, refuse_erased_inputs
from ..._runtime.pytree import pytree, replace, static, summary_repr
from ..._runtime.types import Table
from ..model import Model
from ..precision import KeepsPrecision, in_belief_precision
from ..weights.posterior import Posterior
from .conversion import posterior_over_weights
from .parts import Expansion, Observations, Slots

# The factor of this many rows is 2 GB in float64, and takes half a minute.
MAX_ROWS = 16_384
_TURN_FLOAT64_ON = "It was fitted in float64, so make this call inside `with jax.enable_x64(True):` too"


def check_row_count(count: int) -> None:
    """Raise if a process cannot hold this many labelled rows."""
    if count > MAX_ROWS:
        raise ValueError(
            f"This process would hold {count:,} rows; the limit is {MAX_ROWS:,}, since its time grows with their cube. "
            "Use jaxlinreg.fit, which takes more, or to_weights(), or a basis such as Nystrom."
        )


@pytree
class Process(KeepsPrecision):
    """The Gaussian process posterior of a kernel's model given some labels, as `condition` and `fit` return it.

    It holds the labelled rows and their Cholesky factor, and predicts, conditions and selects as a Posterior does. But
    it has no features, and so no weights of features. For `sample`, or anything else that needs those, call
    `to_weights()`.

    Attributes:
        model: the Model that was conditioned.
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    model: Model
    ok: Array
    # The underscored members are hidden from users, but other modules of the library use them.
    _observed: Observations
    # This is the upper-triangular R with RᵀR = I + W½KW½, (slots, slots).
    _factor: Array
    # The posterior mean is model.prior_mean + _added_mean(·) + kernel(·, observed rows) · _dual. The shape is (slots,),
    # or (slots, t) for t outputs.
    _dual: Array
    # Where there are more labels than the factor holds, this kernel expansion carries their effect on the mean.
    # Otherwise it is None.
    _added_mean: Expansion | None
    _slots: Slots = static()

    if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any attribute.

        def __getattr__(self, name: str) -> object:
            if name in ("mean", "covariance", "precision", "factor"):
                raise AttributeError(f"A Process has no weights, and so no {name} of them. Call to_weights() first.")
            raise AttributeError(f"'Process' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return summary_repr(self, {"model": self.model, "rows": self._n_rows, "ok": self.ok})

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return the one model, from which `KeepsPrecision` learns whether this belief needs float64."""
        return (self.model,)

    @property
    def _n_rows(self) -> int:
        """Return the number of slots up to the last that is used. A traced or batched process counts all its slots."""
        sqrt_precision = self._observed.sqrt_precision
        is_concrete = isinstance(sqrt_precision, jax.Array | np.ndarray) and not is_traced(sqrt_precision)
        if not is_concrete or sqrt_precision.ndim > 1:  # The second is a batch of processes, as vmap returns it.
            return self._slots.count
        return len(np.trim_zeros(np.asarray(sqrt_precision), trim="b"))

    @in_belief_precision
    def to_weights(self, centers: Table | None = None) -> Posterior:
        """Return this belief as a Posterior over features, for `sample`, or for updates that never grow.

        A `kernels.Features` is replaced by its basis, which is exact. Any other kernel gets a Nyström feature for each
        row in the Cholesky factor, which closely preserves the mean and the variance. A few random Fourier features
        carry the remaining variance, so covariances away from those rows are only approximate. To make them accurate
        near other points, such as some candidates, pass those points as `centers`, (c, d).
        """
        rows = read_optional_inputs(self.model.kernel, centers, name="centers", shape=self._observed.x.shape)
        check_precision(self)
        return process_over_weights(self, rows)


def check_precision(process: Process) -> None:
    """Warn if a float64 process is about to be rounded to float32. Raise if its inputs would lose their variation.

    Here "precision" means that of floating point, and not an inverse variance.
    """
    if process.model._needs_float64:
        return
    if is_rounded_in_float32(process._dual.dtype) and not is_traced(process):
        labelled = np.asarray(process._observed.x)[: process._n_rows]
        refuse_erased_inputs(process.model.kernel, labelled, name="the labelled inputs", remedy=_TURN_FLOAT64_ON)
    warn_if_cut_to_float32(process._dual)


def process_over_weights(process: Process, centers: Array | None) -> Posterior:
    """Return the process as a Posterior, with features at its labelled rows and at any (validated) centres."""
    model, observed = process.model, process._observed
    has_spare_slots = process._slots.has_room or process._slots.is_tiled or process._slots.is_fixed
    # Only the rows must be known to count them, so a traced model does not matter.
    if has_spare_slots and not is_traced(replace(process, model=None)):
        # Slots were reserved for many more rows. Each would become a feature, so only the usual padding is kept.
        observed = first_rows(observed, min(padded_size(process._n_rows), process._slots.count))
    dtype = np.dtype(float) if model._needs_float64 else working_dtype(process._dual, observed.x)
    return posterior_over_weights(model, observed, process._added_mean, process.ok, centers, dtype)


def with_added_mean(process: Process, mean: Expansion) -> Process:
    """Return a process that keeps this one's covariance, and whose mean is the model's prior mean plus the expansion.

    The process's own residuals and dual weights become zero. So the covariance may be conditioned on only some of the
    labelled rows, while the mean is conditioned on them all.
    """
    observed = process._observed
    dtype = process._dual.dtype
    # The arrays are made in NumPy, so nothing is compiled.
    zeros = jax.device_put(np.zeros(observed.residuals.shape, dtype))
    added_mean = Expansion(*jax.device_put((np.asarray(mean.x, observed.x.dtype), np.asarray(mean.dual, dtype))))
    return replace(process, _observed=observed._replace(residuals=zeros), _dual=zeros, _added_mean=added_mean)
