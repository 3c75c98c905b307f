"""Turn a Gaussian process's labelled rows into a Posterior over the weights of a basis.

The kernel becomes a basis. Terms that have finitely many features keep them, and the other terms get a Nyström feature
at each row in `observed`, and at any further centres. Where those are few, synthetic points scattered among them are
centres too. That model is then conditioned on the labels.

The functions take a process's fields (see `parts.py`), and not a `Process`, so that `process.py` can import this
module.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.inputs import LabelledRows
from ..._runtime.devices import run_program
from ..._runtime.status import Fault
from ...kernels._inducing import with_synthetic_centers
from ..model import Model, as_basis_model
from ..weights.posterior import Posterior
from ..weights.weight_space import WeightSpace
from .kernel_predictor import KernelPredictor, embed_expansion, evaluate_expansion, kernel_work
from .parts import Expansion, Observations


def posterior_over_weights(
    model: Model,
    observed: Observations,
    added_mean: Expansion | None,
    ok: Array,
    more_centers: Array | None,
    dtype: np.dtype,
) -> Posterior:
    """Return the Posterior that approximates a process, computing in `dtype`. Raise if it cannot be conditioned.

    `observed` holds the labelled rows, with any padding. `added_mean` is a kernel expansion that is added to the prior
    mean, and `ok` is False if an earlier step failed under jit. `more_centers`, (c, d), get features too.
    """
    n_slots = len(observed.x)
    n_added = 0 if added_mean is None else len(added_mean.x)
    arguments = (model, observed, added_mean, ok, more_centers)
    # This estimates the operations from the number of kernel values, and sets how hard the compiler optimises.
    work = kernel_work(n_slots * (n_slots + n_added))
    basis_model, data = run_program(_as_linear_regression, arguments, (), dtype=dtype, work=work)
    posterior, status = WeightSpace.of(basis_model).conditioned(data)
    status.report(warn_of_rounding=False)
    return posterior


def _as_linear_regression(
    model: Model,
    observed: Observations,
    added_mean: Expansion | None,
    ok: Array,
    more_centers: Array | None,
    *,
    dtype: np.dtype,
) -> tuple[Model, LabelledRows]:
    """Return the model over a basis, and the labelled rows to condition it on. After a fault the labels are NaN."""
    predictor = KernelPredictor.of_prior(model, dtype)
    kernel = predictor.kernel.prior
    status = predictor.status.flag(~jnp.asarray(ok), Fault.FAILED_BELIEF)
    x, residuals, sqrt_precision = observed

    # A residual is label − prior mean − added mean. And sqrt_precision² is row weight / (α · noise
    # variance). Solving these two equations gives back the labels and the row weights.
    constant_mean = predictor.constant_mean
    labels = constant_mean + (residuals.T + predictor.mean_function_at(x)).T
    if added_mean is not None:
        labels += evaluate_expansion(kernel, kernel.embed(x), embed_expansion(kernel, added_mean))
    row_weights = jnp.square(sqrt_precision) * predictor.noise / predictor.kernel.inverse_alpha

    centers = x
    is_used = sqrt_precision > 0
    if more_centers is not None:
        observed.check_columns(more_centers)
        centers = jnp.concatenate([x, model.kernel.cast_inputs(more_centers, sqrt_precision.dtype)])
        is_used = jnp.pad(is_used, (0, len(more_centers)), constant_values=True)
    basis_model = as_basis_model(model, with_synthetic_centers(centers, is_used), sqrt_precision.dtype)
    return basis_model, LabelledRows(x, status.poison(labels), weight=row_weights)
