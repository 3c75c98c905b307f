"""The search for tuning's starting point, for a model that has a basis. `starting.py` describes the interfaces.

For each point of a grid of widths (length scales), one pass *compresses* the labelled rows. It replaces them by at most
one row per feature, which pose the same least-squares problem. In the fields of `Compressed`, for all coefficients w,

    Σᵢ weightᵢ (yᵢ − φᵢ·w)² = ‖targets − rows @ w‖² + residual,

where weightᵢ = sample weight / noise scale. The singular values of `rows` then give the best prior precision α and
noise precision β, whose ratio α/β is the *ridge*. Where only α and β are trained, and the rows' noise variances keep
their proportions, the compressed rows also serve every step of the descent that follows.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays.inputs import LabelledRows
from ..._components.component import contains
from ..._linalg.algebra import dot, epsilon, squared_norms
from ..._linalg.compress import Compressed, compress, svd_with_labels
from ..._linalg.solve import count_observations
from ..._runtime.devices import Axes, all_gather
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Status
from ...basis import Identity
from ..model import Model
from ..weights.distribution import featurizer, with_alpha_per_feature
from ..weights.updates import log_evidence_and_count, log_evidence_of_few_rows
from ..weights.weight_space import WeightSpace
from .spectrum import BestPrecisions, Spectrum
from .start_grid import build_grid
from .starting import SearchedStart, best_on_grid, flag_unusable_labels, starting_sample, trains_scalar_precisions_only

# Where the rows alone determine the weights, the search over ridges reaches this much lower, in natural logarithms.
_EXTRA_LOG_RANGE = 30


@pytree
class BasisStart:
    """The `StartingPoint` for a model that has a basis.

    Attributes:
        model: the model to descend from.
        noise_floor: a small sum of squares, and not a variance. Subtracting `penalty` is the same as adding it to the
            residual sum of squares, which keeps β finite.
        compressed: the compressed rows, where they stay the same throughout the descent, and otherwise None.
        n_features: the number of features.
    """

    model: Model
    noise_floor: Array
    compressed: Compressed | None
    n_features: int = static()

    def rounding(self, model: Model) -> float:
        """Return 0, since the rounding error of the log marginal likelihood is not estimated for a basis."""
        return 0.0

    def log_evidence(self, model: Model, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood by the cheapest of three routes.

        With fewer rows than features, on one device, it uses the labels' covariance. Otherwise it uses the compressed
        rows if they were kept, and makes a pass over the features if not.
        """
        if len(data.x) < self.n_features and not axes:
            value = log_evidence_of_few_rows(model, WeightSpace.of(model).prior_for(data), data)
            return value, Status.clean(self.noise_floor.dtype)
        if self.compressed is None:
            return WeightSpace.of(model).log_evidence(data, axes)
        return _log_evidence_from_compressed(model, self.compressed, data, axes)

    def penalty(self, model: Model) -> Array:
        """Return what the log marginal likelihood would lose if `noise_floor` were added to the residuals."""
        return model.beta.astype(self.noise_floor.dtype) * self.noise_floor / 2


def _log_evidence_from_compressed(
    model: Model, compressed: Compressed, data: LabelledRows, axes: Axes
) -> tuple[Array, Status]:
    """Return the log marginal likelihood of the data from its compressed rows, with no pass over the features."""
    dtype = compressed.rows.dtype
    identity_model = replace(with_alpha_per_feature(model, data.x, dtype), basis=Identity())
    rows = LabelledRows(compressed.rows, compressed.labels, None)
    prior = WeightSpace.of(identity_model).prior_for(rows)
    value, n_compressed, status = log_evidence_and_count(identity_model, prior, rows, axes=())
    # The labels' other dimensions are pure noise, whose sum of squares is `compressed.residual`.
    beta = model.beta.astype(dtype)
    n_pure_noise = data.n_outputs * (compressed.count - n_compressed)
    value += (n_pure_noise * jnp.log(beta / (2 * jnp.pi)) - beta * compressed.residual.sum()) / 2
    _, log_noise_scales = count_observations(data, dtype, axes)  # This is Σ sample weight · log(noise scale).
    return value - data.n_outputs * log_noise_scales / 2, status


class _CompressionDetails(NamedTuple):
    """What the search keeps from its pass over the rows at one point of the grid."""

    noise_floor: Array
    compressed: Compressed | None
    status: Status


@dataclasses.dataclass(frozen=True)
class BasisStartFinder:
    """The `StartFinder` for a model that has a basis. `trained` holds the paths of the parameters to tune."""

    model: Model
    trained: tuple[str, ...]

    # A basis is quick even when it is compiled with no optimisation, so no work is added to `run_program`'s estimate.
    least_work = 0.0
    # Its penalty acts only on a fit with no residual, so a large one is no reason to try float64.
    may_need_float64 = False

    def needs_search(self) -> bool:
        """Return True, since the search also computes the start's `noise_floor`."""
        return True

    def search_suffices(self, data: LabelledRows) -> bool:
        """Say whether only a scalar α and β are trained, whose best values the singular values give exactly."""
        return self._has_fixed_noise_proportions(data) and trains_scalar_precisions_only(self.model, self.trained)

    def _has_fixed_noise_proportions(self, data: LabelledRows) -> bool:
        """Say whether the proportions between the rows' noise variances are the same at every α and β."""
        if data.noise is not None:  # A label's known noise variance is added to 1/β, and does not scale with it.
            return False
        # A sparse approximation of a kernel adds the variance that it leaves out to each row's noise.
        return not contains(self.model.basis, lambda part: getattr(part, "_leaves_variance_out", False))

    def search(self, data: LabelledRows, keeps_width_ratios: bool, axes: Axes) -> SearchedStart:
        """Return the best point of the grid, judged on all the rows.

        With `keeps_width_ratios`, a vector of widths is only scaled as a whole. `axes` are the mesh axes that split the
        rows among devices.
        """
        view = WeightSpace.of(self.model)
        dtype = view.dtype(data.x, data.y)
        prior = view.weights(data.x, dtype)
        n_features = len(prior.mean)
        count, log_noise_scales = count_observations(data, dtype, axes)
        is_compressed_once = self._has_fixed_noise_proportions(data) and set(self.trained) <= {"alpha", "beta"}

        def fit_precisions(model: Model) -> tuple[BestPrecisions, _CompressionDetails]:
            # `compress` sets `count` to Σ weightᵢ, but the evidence's number of rows is the sum of the sample weights.
            compressed = replace(compress(featurizer(model.basis, dtype), data, n_features, dtype, axes), count=count)
            kept = compressed if is_compressed_once else None
            details = _CompressionDetails(_noise_floor(compressed), kept, compressed.status)
            return _best_precisions(model, data.x, compressed, self.trained), details

        grid = build_grid(self.model, self.trained, all_gather(starting_sample(data), axes), dtype, keeps_width_ratios)
        best = best_on_grid(self.model, grid, self.trained, fit_precisions)
        # The grid's first point is the model as it was given.
        details = jax.tree.map(lambda stacked: stacked[0], best.all_details)
        # A flat prior, which `covariance_root` flags, is a fault only if α is to stay as it is.
        prior_status = prior.status
        if "alpha" not in self.trained:
            _, prior_status = prior.covariance_root()
        status = flag_unusable_labels(prior_status.then(details.status), data, axes)
        start = BasisStart(best.model, details.noise_floor, details.compressed, n_features)
        # The search's value has the penalty subtracted, and lacks the term for the rows' noise scales.
        log_evidence = best.log_evidence - data.n_outputs * log_noise_scales / 2 + start.penalty(best.model)
        return SearchedStart(start, log_evidence, n_features, status)


def _noise_floor(compressed: Compressed) -> Array:
    """Return an amount, a little above rounding, to add to the residual sum of squares so that β stays finite."""
    label_squares = jnp.square(compressed.labels).sum() + compressed.residual.sum()
    eps = epsilon(label_squares)
    n_rows, n_features = compressed.rows.shape
    determines_weights: Array | bool = False
    if n_rows == n_features:
        # In triangular rows, a pivot is the length of the part of its column that the earlier columns do not span.
        pivots = jnp.diagonal(compressed.rows)
        determines_weights = (jnp.square(pivots) > 100 * eps * squared_norms(compressed.rows.T)).all()
        # Rows that were no more than the features were left as they came, and their diagonal says nothing.
        determines_weights &= ~jnp.tril(compressed.rows, -1).any()
    # Where the rows do not determine every weight, conditioning would fail at so large a β, so the floor is higher.
    share = jnp.where(determines_weights, (8 * eps) ** 2, eps ** (4 / 3)).astype(label_squares.dtype)
    return share * jnp.where(label_squares > 0, label_squares, compressed.count)


def _best_precisions(model: Model, x: Array, compressed: Compressed, trained: tuple[str, ...]) -> BestPrecisions:
    """Return the best α and β for the compressed rows.

    A precision that is not trained keeps its value. A trained vector α is scaled as a whole, unless it has a zero
    entry, in which case all its entries become equal. `x` serves only to count the features.
    """
    dtype = compressed.rows.dtype
    base_alpha = model.alpha.astype(dtype)
    if "alpha" in trained:
        base_alpha = jnp.where((base_alpha > 0).all(), base_alpha / base_alpha.max(), 1)
    prior = WeightSpace.of(replace(model, alpha=base_alpha)).weights(x, dtype)
    prior_root, _ = prior.covariance_root()
    # Whitening divides each column by √base_alpha. The spectrum's best α is then a multiple of `base_alpha`.
    rows = prior_root.whiten(compressed.rows)
    residuals = compressed.labels - dot(compressed.rows, prior.mean)[:, None]
    singular_values, along_singular_vectors, _ = svd_with_labels(rows, residuals)
    top = jnp.where(singular_values[0] > 0, singular_values[0], 1)
    label_spectrum = Spectrum(
        eigenvalues=jnp.square(singular_values / top),
        top_singular_value=top,
        label_squares=squared_norms(along_singular_vectors),
        other_squares=compressed.residual.sum() + _noise_floor(compressed),
        n_rows=compressed.count,
        n_outputs=compressed.labels.shape[1],
    )
    least_log_ridge = _least_log_ridge(rows, singular_values, top)
    best = label_spectrum.best_precisions(model.beta.astype(dtype), least_log_ridge, trained)
    return best._replace(alpha=base_alpha * best.alpha if "alpha" in trained else base_alpha)


def _least_log_ridge(rows: Array, singular_values: Array, top: Array) -> Array:
    """Return log(least ridge worth trying / top²), where `top` is the greatest singular value of the whitened rows."""
    # Below this a ridge is lost in the rounding of even the smallest column. Those under 10⁻⁶ · top do not count.
    column_norms = jnp.sqrt(squared_norms(rows.T)) / top
    least = 2 * jnp.log(1e3 * epsilon(rows) * jnp.where(column_norms > 1e-6, column_norms, 1).min())
    # Where the rows alone determine the weights, a much smaller ridge is still safe.
    has_full_rank = (len(singular_values) == rows.shape[1]) & (2 * jnp.log(singular_values[-1] / top) > least)
    return least - jnp.where(has_full_rank, _EXTRA_LOG_RANGE, 0)
