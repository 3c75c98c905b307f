"""The weight-space view: the `BeliefView` and the `Predictor` of a Posterior, or of a Model with a basis.

If the weights have the mean w and the covariance S, a row with the features φ has the mean φ·w and the latent variance
φᵀSφ (Rasmussen and Williams, 2006, eq. 2.9 and section 2.1.2). The posterior precision S⁻¹ is held in one of two forms.
The *dense* form is its Cholesky factor, (m, m). The *low-rank* form is diag(α) + rowsᵀrows, for fewer labelled rows
than features. Its `rows` are the labelled rows' features, each divided by its noise's standard deviation.

There are m features and t outputs. α is the weights' prior precision, and β the noise precision. A *program* is a
compiled function, which returns a `Status` in place of raising.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays.chunks import first_flagged_over_devices, map_rows
from ..._arrays.inputs import LabelledRows, is_traced, padded_size, warn_if_cut_to_float32, working_dtype
from ..._arrays.padding import pad_labelled_rows
from ..._linalg.algebra import dot, epsilon
from ..._linalg.root import MANY_FEATURES, Root
from ..._runtime.devices import Axes, is_sharded, max_over_devices, run_program
from ..._runtime.pytree import build_unchecked, pytree, replace, static
from ..._runtime.status import Fault, Status
from ...basis._core import Basis, count_features, features_flagging_bad_rows, prepare_basis
from ..model import Model
from ..precision import KeepsPrecision
from ..predictor import Draws, Prediction, check_draw_count, prediction_of
from .distribution import (
    WeightDistribution,
    basis_work,
    check_feature_count,
    hyperparameter_status,
    prior_weights,
    with_alpha_per_feature,
)
from .observations import unlearnt_variance
from .posterior import LowRankRows, Posterior, low_rank_posterior, low_rank_rows_of
from .updates import DensePosteriorArrays, LowRankPosteriorArrays, log_evidence_and_count, update_dense, update_low_rank


@pytree
class WeightPredictor:
    """The `Predictor` of a belief over weights.

    Attributes:
        basis: the basis, already prepared.
        mean: the weights' mean, (m,) or (m, t).
        root: a square root of the weights' covariance.
        noise: the noise variance, 1/β.
        status: any fault of the belief.
    """

    basis: Basis
    mean: Array
    root: Root
    noise: Array
    status: Status

    # A chunk of any length is efficient.
    least_chunk_rows = 0

    @property
    def row_size(self) -> int:
        """Return how many numbers a row of a chunk takes, which is its number of features."""
        return len(self.mean)

    def for_rows(self, count: int) -> Self:
        """Return this predictor, which suits any number of rows."""
        return self

    def features(self, x: Array) -> Array:
        """Return the rows' features, with NaN for an invalid row."""
        return features_flagging_bad_rows(self.basis, x, self.mean.dtype)

    def means(self, x: Array) -> Array:
        """Return φ·w for each row, (n,) or (n, t)."""
        return dot(self.features(x), self.mean)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Return the means, and the latent variances φᵀSφ, (n,)."""
        phi = self.features(x)
        return dot(phi, self.mean), self.root.variances(phi)

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """Return the Prediction for what `moments` gave, with the noise added."""
        return prediction_of(mean, variance, self.noise)

    def covariance(self, x: Array) -> tuple[Array, Array]:
        """Return the latent covariance, (n, n), and zeros, since no further variance is independent between rows."""
        whitened = self.root.whiten(self.features(x))
        return dot(whitened, whitened.T), jnp.zeros(len(x), self.mean.dtype)

    def covariance_with(self, b: Array) -> Callable[[Array], Array]:
        """Return a function from a chunk of rows to their latent covariances with the rows b."""
        # These are the rows of b's features times the weights' covariance, so a chunk needs one product.
        columns = self.root.unwhiten(self.root.whiten(self.features(b)))
        return lambda a: dot(self.features(a), columns.T)


@pytree
class WeightSpace(KeepsPrecision):
    """The `BeliefView` of a Posterior, or of a Model with a basis. For a Model, `mean` and all later fields are None.

    Attributes:
        model: the model, before any label.
        allows_low_rank: whether conditioning may give the low-rank form. It may for a posterior in that form already,
            and for a prior whose precision is diag(α) with no zero. An α of zero (a flat prior) needs the dense form,
            in which labelled rows can still make the posterior proper.
        mean: the posterior's mean, (m,) or (m, t).
        ok: whether the posterior was made without a fault.
        factor: in the dense form, the Cholesky factor of the precision.
        remainder: in the dense form, the mean's rounding error, as in Kahan summation.
        rows: in the low-rank form, a pair: α, (m,), and the labelled rows' scaled features, padded with zeros.
        n_used: in the low-rank form, how many of the rows are not padding.
    """

    model: Model
    allows_low_rank: bool = static()
    mean: Array | None = None
    ok: Array | None = None
    factor: Array | None = None
    remainder: Array | None = None
    rows: tuple[Array, Array] | None = None
    n_used: int | None = None

    @classmethod
    def of(cls, belief: Model | Posterior) -> "WeightSpace":
        """Return the view of a belief, and warn if a float64 posterior is about to be rounded to float32."""
        if isinstance(belief, Model):
            return cls(belief, allows_low_rank=_has_proper_diagonal_prior(belief))
        if not belief.model._needs_float64:
            warn_if_cut_to_float32(belief.mean)
        low_rank = low_rank_rows_of(belief)
        if low_rank is None:
            return cls(
                belief.model,
                allows_low_rank=False,
                mean=belief.mean,
                ok=belief.ok,
                factor=belief.factor,
                remainder=belief._remainder,
            )
        rows = (low_rank.alpha, low_rank.rows)
        return cls(
            belief.model, allows_low_rank=True, mean=belief.mean, ok=belief.ok, rows=rows, n_used=low_rank.n_used
        )

    @property
    def _models(self) -> tuple[Model, ...]:
        """Return the one model, from which `KeepsPrecision` learns whether this view needs float64."""
        return (self.model,)

    @property
    def basis(self) -> Basis:
        return self.model.basis

    @property
    def belief(self) -> Model | Posterior:
        """Return the Model, or else the Posterior, rebuilt from these fields."""
        if self.mean is None or self.ok is None:
            return self.model
        if self.rows is None:
            return build_unchecked(
                Posterior, model=self.model, mean=self.mean, factor=self.factor, ok=self.ok, _remainder=self.remainder
            )
        alpha, rows = self.rows
        # Inside a program the count is unknown, so the padding counts as used. Its zeros change nothing.
        n_used = len(rows) if is_traced(self.n_used) else self._count_used_rows()
        return low_rank_posterior(self.model, self.mean, LowRankRows(alpha, rows, n_used), self.ok)

    def _count_used_rows(self) -> int:
        return 0 if self.n_used is None else int(self.n_used)

    @property
    def n_outputs(self) -> int:
        """Return the number of the mean's columns, which is 1 for a prior."""
        return 1 if self.mean is None or self.mean.ndim == 1 else self.mean.shape[1]

    @property
    def has_output_axis(self) -> bool:
        """Say whether the mean is (m, t)."""
        return self.mean is not None and self.mean.ndim > 1

    def output(self, position: int) -> Self:
        """Return the view with one output's column of the mean, and the same covariance."""
        if self.mean is None or self.mean.ndim == 1:
            return self
        mean, remainder = jax.tree.map(lambda columns: columns[:, position], (self.mean, self.remainder))
        return replace(self, mean=mean, remainder=remainder)

    def dtype(self, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
        """Return float64 if the model needs it, and otherwise the common type of `arrays` and the belief's own."""
        if self.model._needs_float64:
            return np.dtype(float)
        precision_arrays = (self.factor,) if self.rows is None else self.rows
        return working_dtype(*precision_arrays, *arrays)

    def work(self, x: Array, passes: float = 1, picks: int = 0) -> float:
        """Estimate the arithmetic operations in `passes` passes over x, and in choosing `picks` of its rows."""
        return basis_work(self.basis, x, passes, picks)

    def check_label_count(self, count: int) -> None:
        """Accept any number of labelled rows, since they are summed a chunk at a time."""

    def n_parts(self, n_rows: int, most_rows: int) -> int:
        """Return into how many groups the labelled rows must be split, so that no matrix has over `most_rows` rows.

        That is always 1, since the matrix that is factored has a row for each feature, and not for each label.
        """
        return 1

    def weights(self, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> WeightDistribution:
        """Return the distribution of the weights, with one for each feature that inputs like x give."""
        n_features = count_features(self.basis, x, dtype)
        if self.mean is not None:
            check_feature_count(n_features, len(self.mean), x.shape[1])
        view = replace(self, model=with_alpha_per_feature(self.model, x, dtype))
        return view.weights_of_size(n_features, dtype)

    def weights_of_size(self, n_weights: int, dtype: np.dtype) -> WeightDistribution:
        """Return the distribution of the weights, given their number.

        α must be a scalar or have one entry per weight, and not one per basis of a Concat.
        """
        if self.mean is None:
            return prior_weights(self.model, n_weights, dtype, self.allows_low_rank)
        mean = self.mean.astype(dtype)
        beta = self.model.beta.astype(dtype)
        status = hyperparameter_status(self.model.alpha, beta).flag(~jnp.asarray(self.ok), Fault.FAILED_BELIEF)
        if self.rows is not None:
            alpha, rows = self.rows
            return WeightDistribution(
                mean, diagonal=alpha.astype(dtype), factor=None, beta=beta, status=status, rows=rows.astype(dtype)
            )
        return WeightDistribution(mean, jnp.zeros(n_weights, dtype), jnp.asarray(self.factor, dtype), beta, status)

    def prior_for(self, data: LabelledRows) -> WeightDistribution:
        """Return the weights' distribution before these rows. Raise if the rows' columns or outputs do not match it."""
        if self.mean is not None:
            data.check_outputs(self.mean.shape[1:])
        return self.weights(data.x, self.dtype(data.x, data.y))

    def predictor(self, x: Array) -> WeightPredictor:
        """Return a predictor for inputs like x, with the basis prepared and a root of the covariance computed."""
        weights = self.weights(x, self.dtype(x))
        root, status = weights.covariance_root()
        basis = prepare_basis(self.basis, weights.mean.dtype)
        return WeightPredictor(basis, weights.mean, root, 1 / weights.beta, status)

    def draws(self, key: Array, n_draws: int, x: Array, dtype: np.dtype) -> tuple[Draws, Status]:
        """Draw functions by drawing their weights. They all share the features, and have no constant added."""
        weights = self.weights(x, dtype)
        root, status = weights.covariance_root()
        # β is passed only for its dtype, since the arguments of a `Partial` must be arrays or pytrees.
        features = jax.tree_util.Partial(_features_like, prepare_basis(self.basis, dtype), weights.beta)
        drawn = draw_weights(key, n_draws, weights.mean, root)
        return Draws(features, weights=drawn, constants=jnp.zeros(n_draws, dtype), set_size=n_draws), status

    def log_evidence(self, data: LabelledRows, axes: Axes) -> tuple[Array, Status]:
        """Return the log marginal likelihood of these labels, with this belief as their prior."""
        value, _, status = log_evidence_and_count(self.model, self.prior_for(data), data, axes)
        return value, status

    def conditioned(self, data: LabelledRows, capacity: int | None = None) -> tuple[Posterior, Status]:
        """Return the posterior, which needs no `capacity`. It has the low-rank form where possible and worthwhile.

        That needs `allows_low_rank`, at least `MANY_FEATURES` features, and at least twice as many features as old and
        new rows together. The rows must also be on one device, with sample weights that are not traced.
        """
        n_rows = self._count_used_rows() + len(data.x)
        if len(data.x) != 1:  # A single row has a quicker update, which padding would rule out.
            data = pad_labelled_rows(data, self)
        # The low-rank form takes the square root of each sample weight, which has no derivative at zero.
        if self.allows_low_rank and not is_traced(data.weight) and not is_sharded(data):
            n_features = count_features(self.basis, data.x, self.dtype(data.x, data.y))
            if n_features >= MANY_FEATURES and n_rows <= n_features // 2:
                return self._low_rank_posterior(data, n_rows, n_features)
        return self._dense_posterior(data)

    def _dense_posterior(self, data: LabelledRows) -> tuple[Posterior, Status]:
        """Return the posterior in the dense form."""
        arrays, ok, status = run_program(_condition_dense, (self,), (data,), work=self.work(data.x, passes=2))
        posterior = build_unchecked(
            Posterior, model=self.model, mean=arrays.mean, factor=arrays.factor, ok=ok, _remainder=arrays.remainder
        )
        return posterior, status

    def _low_rank_posterior(self, data: LabelledRows, n_rows: int, n_features: int) -> tuple[Posterior, Status]:
        """Return the posterior in the low-rank form. `n_rows` counts the old rows and the new, without padding."""
        # This is about the number of operations in a QR decomposition of the rows.
        work = 4 * n_features * n_rows**2
        arrays, ok, status = run_program(_condition_low_rank, (self,), (data,), capacity=padded_size(n_rows), work=work)
        return low_rank_posterior(self.model, arrays.mean, LowRankRows(arrays.alpha, arrays.rows, n_rows), ok), status

    def leave_one_out(self, data: LabelledRows) -> tuple[Prediction, Status]:
        """Condition on all the rows, and then take each one out in closed form. Raise if conditioning fails."""
        posterior, status = self.conditioned(data)
        status.report(warn_of_rounding=False)
        return run_program(_leave_one_out, (WeightSpace.of(posterior),), (data,), per_row=True, work=self.work(data.x))


def draw_weights(key: Array, n_draws: int, mean: Array, root: Root) -> Array:
    """Draw weights with this mean, (m,) or (m, t), and this root of their covariance. Return (n_draws, *mean.shape)."""
    check_draw_count(n_draws, len(mean))
    normals = jax.random.normal(key, (len(mean), n_draws * mean.size // len(mean)), mean.dtype)
    offsets = root.unwhiten(normals.T).T.reshape(len(mean), n_draws, *mean.shape[1:])
    return mean + jnp.moveaxis(offsets, 1, 0)


def _features_like(basis: Basis, like: Array, x: Array, set_number: Array) -> Array:
    """Return the features of x in the type of `like`, with NaN for an invalid row.

    `Draws` lets each set of draws have features of its own. A basis has only one set, so its number plays no part.
    """
    return features_flagging_bad_rows(basis, x, like.dtype)


def _has_proper_diagonal_prior(model: Model) -> bool:
    """Say whether the prior's precision is diag(α) with no zero. A traced α is trusted only if it is a scalar."""
    if model.prior is not None:
        return False
    if is_traced(model.alpha):
        return model.alpha.ndim == 0
    return bool((np.asarray(model.alpha) > 0).all())


def _condition_dense(
    view: WeightSpace, data: LabelledRows, *, axes: Axes
) -> tuple[DensePosteriorArrays, Array, Status]:
    """Return the posterior's arrays, its `ok` and a status. Computing `ok` outside would compile another program."""
    arrays, status = update_dense(view.model, view.prior_for(data), view.remainder, data, axes)
    return arrays, status.ok, status


def _condition_low_rank(
    view: WeightSpace, data: LabelledRows, *, capacity: int
) -> tuple[LowRankPosteriorArrays, Array, Status]:
    """Return the same as `_condition_dense`, in the low-rank form with room for `capacity` rows."""
    n_used = 0 if view.n_used is None else view.n_used
    arrays, status = update_low_rank(view.model, view.prior_for(data), n_used, data, capacity)
    return arrays, status.ok, status


def _leave_one_out(view: WeightSpace, data: LabelledRows, *, axes: Axes) -> tuple[Prediction, Status]:
    """Predict each row given the others, from a posterior that has seen them all.

    A row's leverage h is its posterior latent variance / its noise variance. Leaving the row out divides both its
    residual and that latent variance by 1 − h. The variance of any *unlearnt* features, whose weights labels do not
    update, counts as noise.
    """
    predictor = view.predictor(data.x)
    dtype = predictor.mean.dtype
    mean, variance = map_rows(predictor.moments, data.x, row_size=predictor.row_size)
    noise = jnp.full(len(mean), predictor.noise) * (1 if data.noise_scale is None else data.noise_scale.astype(dtype))
    unlearnt_or_none = unlearnt_variance(view.model, predictor.basis, data.x, dtype)
    unlearnt = 0 if unlearnt_or_none is None else unlearnt_or_none
    learnt = variance - unlearnt
    one_less_leverage = 1 - learnt / (noise + unlearnt)

    # A leverage of 1, to rounding, means that this row alone determines some weight, so no other row can predict it.
    is_lone = one_less_leverage < 16 * epsilon(one_less_leverage)  # The 16 is an empirical margin.
    status = predictor.status.flag_row(first_flagged_over_devices(is_lone, axes), Fault.LONE_ROW)
    status = status.with_condition(max_over_devices(1 / one_less_leverage.min(initial=1), axes))

    y = data.y.astype(dtype)
    row_shape = (-1, *[1] * (y.ndim - 1))
    left_out_mean = y - (y - mean) / one_less_leverage.reshape(row_shape)
    left_out_variance = learnt / one_less_leverage + unlearnt
    return status.poison(prediction_of(left_out_mean, left_out_variance, noise.reshape(row_shape))), status
