"""The Bayesian update of the weights, and the marginal likelihood, from a prior and some labelled rows.

The prior is N(m₀, A⁻¹), the n rows have the m features Φ and the labels y, and β is the noise precision. The posterior
(Rasmussen and Williams, 2006, eq. 2.8, which has m₀ = 0) has

    precision = A + βΦᵀΦ,    mean = precision⁻¹ (Am₀ + βΦᵀy).

Each row's term in ΦᵀΦ and Φᵀy is multiplied by its *row weight*, which is its sample weight / its noise scale. The
"prior" is the belief before these rows, and may be an earlier posterior. A *factor* is the upper-triangular R with
RᵀR = precision. All of these functions run inside compiled code, and most report faults in a `Status`. `axes` names
the axes of the device mesh along which the rows are split. `prepare_observations` gives the feature map, and adds to
the rows' noise any variance that a sparse approximation leaves out.

A `WeightDistribution` holds A either as its `factor`, or as diag(`diagonal`) + rowsᵀrows, where its `rows` are scaled
features. `solve` minimises the `residual` ‖y − Φw‖² plus the `penalty` (w − m₀)ᵀ(A/β)(w − m₀), so the factor that it
returns is R/√β. `load_chunk` with `fresh=None` loads the rows with none masked out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import first_flagged
from ..._arrays.inputs import LabelledRows
from ..._linalg.algebra import add_row, back_substitute, crossprod, dot, factor_status, log_det, squared_norms, whiten
from ..._linalg.factor import differentiable_qr_factor
from ..._linalg.root import whitened_downdates_and_inverse
from ..._linalg.solve import Featurize, count_observations, load_chunk, mark_unusable_rows, solve
from ..._runtime.devices import Axes
from ..._runtime.status import Fault, Status
from ..model import Model
from .distribution import WeightDistribution
from .observations import prepare_observations


class DensePosteriorArrays(NamedTuple):
    """A posterior's mean, that mean's rounding error (as in Kahan summation), and its precision's factor, (m, m)."""

    mean: Array
    remainder: Array
    factor: Array


class LowRankPosteriorArrays(NamedTuple):
    """A posterior's mean, and its precision as diag(alpha) + rowsᵀrows."""

    mean: Array
    alpha: Array
    rows: Array


def update_dense(
    model: Model, prior: WeightDistribution, remainder: Array | None, data: LabelledRows, axes: Axes
) -> tuple[DensePosteriorArrays, Status]:
    """Condition on the rows, and return the posterior with its factor.

    `remainder` is the rounding error of the prior's mean. It is None unless the prior is a posterior with a factor.
    """
    featurize, data = prepare_observations(model, data, prior.mean.dtype)
    if remainder is not None and len(data.x) == 1 and not axes:
        posterior, status = _add_one_row(featurize, prior, remainder, data)
    else:
        solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
        factor = solution.factor * jnp.sqrt(prior.beta)
        posterior, status = DensePosteriorArrays(solution.mean, jnp.zeros_like(solution.mean), factor), solution.status
    status = prior.status.then(status)
    posterior = posterior._replace(mean=data.like_y(posterior.mean), remainder=data.like_y(posterior.remainder))
    return status.poison(posterior), status


def _add_one_row(
    featurize: Featurize, prior: WeightDistribution, remainder: Array, data: LabelledRows
) -> tuple[DensePosteriorArrays, Status]:
    """Condition on one row in O(m²), by a step of recursive least squares and a rank-one update of the factor."""
    dtype = prior.mean.dtype
    factor, _ = prior.precision_factor()
    phi, y, row_weight = load_chunk(featurize, data, fresh=None, dtype=dtype)
    mean = prior.penalty(data.n_outputs).mean  # This is the prior's mean, with a column for each output.
    whitened = whiten(factor, phi[0])
    noise_precision = prior.beta * row_weight[0]
    remainder = remainder.astype(dtype).reshape(mean.shape)
    errors = y - dot(phi, mean) - dot(phi, remainder)
    # The Kalman gain is Sφ / (φᵀSφ + noise variance), for the prior's covariance S.
    gain = back_substitute(factor, whitened) * (noise_precision / (1 + noise_precision * squared_norms(whitened)))
    factor = add_row(factor, whitened, noise_precision)
    step = gain[:, None] * errors + remainder
    status = Status.clean(dtype).flag_row(first_flagged(mark_unusable_rows(errors, row_weight)), Fault.DATA_ROW)
    status = status.flag(~jnp.isfinite(factor).all(), Fault.OVERFLOW)
    # This is Kahan's compensated sum. The barrier keeps the compiler from simplifying the remainder to zero.
    new_mean = lax.optimization_barrier(mean + step)
    new_remainder = lax.stop_gradient(step - (new_mean - mean))
    return DensePosteriorArrays(new_mean, new_remainder, factor), status.then(factor_status(factor))


def update_low_rank(
    model: Model, prior: WeightDistribution, n_used: Array | int, data: LabelledRows, capacity: int
) -> tuple[LowRankPosteriorArrays, Status]:
    """Condition on the rows, and return a posterior that keeps their scaled features in place of a factor.

    For n rows in all this costs O(n²m), where the factor would cost O(m³). The prior holds `n_used` rows already.
    The new rows go after those, and rows of zeros pad the result to `capacity` rows.
    """
    dtype = prior.mean.dtype
    mean = prior.penalty(data.n_outputs).mean  # This is the prior's mean, with a column for each output.
    featurize, data = prepare_observations(model, data, dtype)
    phi, y, row_weight = load_chunk(featurize, data, fresh=None, dtype=dtype)
    errors = y - dot(phi, mean)
    inverse_deviation = jnp.sqrt(prior.beta) * jnp.sqrt(row_weight)[:, None]

    slots = n_used + jnp.arange(len(phi))
    # The new rows' own padding may reach past `capacity`, so writes out of range are dropped.
    old_rows = phi[:0] if prior.rows is None else prior.rows
    rows = jnp.pad(old_rows, ((0, capacity - len(old_rows)), (0, 0)))
    rows = rows.at[slots].set(phi * inverse_deviation, mode="drop")
    scaled_errors = jnp.zeros((capacity, data.n_outputs), dtype).at[slots].set(errors * inverse_deviation, mode="drop")

    # With Z = rows · diag(prior_deviation), the mean moves by diag(prior_deviation) Zᵀ (I + ZZᵀ)⁻¹ scaled_errors.
    prior_deviation = lax.rsqrt(prior.diagonal)
    downdates, inverse_factor = whitened_downdates_and_inverse(rows * prior_deviation)
    # With CᵀC = I + ZZᵀ, `downdates` is C⁻ᵀZ and `inverse_factor` is C⁻¹.
    mean += crossprod(downdates, crossprod(inverse_factor, scaled_errors)) * prior_deviation[:, None]

    # This form needs every α to be above zero, which a flat prior's is not.
    status = prior.flag_flat_prior(prior.diagonal).flag_row(
        first_flagged(mark_unusable_rows(errors, row_weight)), Fault.DATA_ROW
    )
    status = status.flag(~(jnp.isfinite(mean).all() & jnp.isfinite(squared_norms(rows)).all()), Fault.OVERFLOW)
    # A row that nearly repeats others has a pivot far below its length, and that ratio says how many digits are lost.
    length_over_pivot = jnp.sqrt(1 + squared_norms(rows * prior_deviation)) * jnp.diagonal(inverse_factor)
    status = status.with_condition(lax.stop_gradient(length_over_pivot).max())
    return status.poison(LowRankPosteriorArrays(data.like_y(mean), prior.diagonal, rows)), status


def log_evidence_and_count(
    model: Model, prior: WeightDistribution, data: LabelledRows, axes: Axes
) -> tuple[Array, Array, Status]:
    """Return the log marginal likelihood, summed over the outputs, and the sum of the rows' sample weights.

    With the posterior's mean w, each output gives
    ½ [n log(β/2π) − log(det precision / det A) − β‖y − Φw‖² − (w − m₀)ᵀA(w − m₀)].
    That is for unweighted rows. Sample weights and noise scales weight the squared errors, n becomes the sum of the
    sample weights, and Σ sample weight · log(noise scale) is subtracted inside the brackets.
    """
    prior_factor, status = prior.precision_factor()
    featurize, data = prepare_observations(model, data, prior.mean.dtype)
    solution = solve(featurize, data, prior.penalty(data.n_outputs), axes)
    pivot_ratios = jnp.diagonal(solution.factor) * jnp.sqrt(prior.beta) / jnp.diagonal(prior_factor)
    log_det_ratio = 2 * jnp.log(pivot_ratios).sum()
    count, log_scales = count_observations(data, prior.mean.dtype, axes)
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - log_det_ratio
    value = (data.n_outputs * per_output - prior.beta * (solution.residual + solution.penalty).sum()) / 2
    return value, count, status.then(solution.status)


def log_evidence_of_few_rows(model: Model, prior: WeightDistribution, data: LabelledRows) -> Array:
    """Return the log marginal likelihood from the labels' n × n covariance, which is cheaper when n < m.

    For unweighted rows that covariance is ΦA⁻¹Φᵀ + I/β (Rasmussen and Williams, 2006, eq. 2.30). The prior must hold no
    labelled `rows`, and its mean must be (m,). No fault is reported.
    """
    featurize, data = prepare_observations(model, data, prior.mean.dtype)
    phi, y, row_weight = load_chunk(featurize, data, fresh=None, dtype=prior.mean.dtype)
    inverse_deviation = jnp.sqrt(prior.beta) * jnp.sqrt(row_weight)[:, None]
    whitened = phi / jnp.sqrt(prior.diagonal) if prior.factor is None else whiten(prior.factor, phi)
    rows = inverse_deviation * whitened
    factor = differentiable_qr_factor(rows.T, jnp.eye(len(rows), dtype=rows.dtype))
    scaled_errors = inverse_deviation * (y - dot(phi, prior.mean)[:, None])
    misfit = squared_norms(whiten(factor, scaled_errors.T)).sum()
    count, log_scales = count_observations(data, prior.mean.dtype, axes=())
    per_output = count * jnp.log(prior.beta / (2 * jnp.pi)) - log_scales - log_det(factor)
    return (data.n_outputs * per_output - misfit) / 2
