"""Least squares and ridge regression, with their sampling distributions.

For the features Φ and A = ΦᵀΦ + ridge·I, the fitted weights are A⁻¹Φᵀy. Their sampling covariance is the sandwich
σ²A⁻¹ΦᵀΦA⁻¹, for the noise variance σ². It is held as σ² · root · middle · rootᵀ, where root · rootᵀ = A⁻¹ and
middle = rootᵀΦᵀΦ · root. With no ridge the middle is the identity, which is held as None.

Sample weights, or *row weights*, say how many times each row counts in these sums and in n. Plain "weights" are those
of the features. There are n rows, d inputs, m features and t outputs.

The functions that take `axes`, the axes of the device mesh along which the rows are split, run inside compiled code.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import sum_rows
from ..._arrays.inputs import LabelledRows, as_parameter, broadcast_to_length, warn_if_cut_to_float32, working_dtype
from ..._arrays.padding import pad_labelled_rows
from ..._components.component import read_inputs
from ..._components.reading import read_labelled_rows
from ..._linalg.algebra import cholesky, dot, epsilon, invert_factor, solve_precision, squared_norms, whiten
from ..._linalg.factor import gram
from ..._linalg.refine import refined_mean
from ..._linalg.solve import Featurize, Penalty, Solution, load_chunk, solve
from ..._runtime.devices import Axes, run_program, sum_over_devices
from ..._runtime.pytree import build_unchecked, pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.types import ArrayLike
from ...basis._core import Basis, count_features, features_flagging_bad_rows, prepare_basis
from ...basis._function import BasisLike, as_basis
from ...gaussian import Gaussian
from ..precision import refuse_erased_labels
from ..predictor import Prediction, prediction_of
from .distribution import basis_work, check_feature_count, featurizer

# This is the remedy that an error offers when the features do not determine the weights.
_USE_RIDGE = "pass a positive ridge="


@pytree
class LeastSquaresFit:
    """The result of `least_squares`. With t outputs, `weights` is (m, t) and each statistic is (t,).

    Attributes:
        basis: the basis that was fitted.
        weights: one for each feature, (m,).
        noise_variance: the residual sum of squares (RSS) divided by its degrees of freedom, which are n − m with no
            ridge. It is infinite when there are none left.
        rms_error: √(RSS / n).
        r_squared: R². It is centred if some combination of the features is constant over the rows, and uncentred
            otherwise. It is 1 for labels that do not vary.
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    basis: Basis
    weights: Array
    noise_variance: Array
    rms_error: Array
    r_squared: Array
    ok: Array
    # The covariance is noise_variance × root · middle · rootᵀ. With no ridge, None stands for the identity.
    _root: Array
    _middle: Array | None

    @property
    def _has_output_axis(self) -> bool:
        """Say whether the weights are (m, t). A fit that vmap returns has more axes in front of all its arrays."""
        return self.weights.ndim == self._root.ndim

    @property
    def covariance(self) -> Array:
        """Return the weights' sampling covariance σ²A⁻¹ΦᵀΦA⁻¹, with A = ΦᵀΦ + ridge: (m, m), or (t, m, m)."""
        left = self._root if self._middle is None else dot(self._root, self._middle)
        at_unit_noise = dot(left, self._root.mT)
        if self._has_output_axis:
            at_unit_noise = at_unit_noise[..., None, :, :]
        return _times_noise(at_unit_noise, self.noise_variance[..., None, None])

    @property
    def standard_errors(self) -> Array:
        """Return the square roots of the covariance's diagonal, shaped like `weights`."""
        at_unit_noise = _quadratic_forms(self._root, self._middle)
        if self._has_output_axis:
            return jnp.sqrt(_times_noise(at_unit_noise[..., None], self.noise_variance[..., None, :]))
        return jnp.sqrt(_times_noise(at_unit_noise, self.noise_variance[..., None]))


@pytree
class LeastSquaresView:
    """A fit as `predict` takes it, with the methods of `BeliefView` and of `Predictor` that `predict` calls.

    `moments` gives the variances for a noise variance of 1, and `prediction` scales them by each output's noise.
    """

    fit: LeastSquaresFit

    # This sets no minimum on the rows that `predict` takes at once, since a chunk of any length is efficient.
    least_chunk_rows = 0

    @classmethod
    def of(cls, fit: LeastSquaresFit) -> "LeastSquaresView":
        """Return the view of a fit, and warn if a float64 fit is about to be rounded to float32."""
        warn_if_cut_to_float32(fit.weights)
        return cls(fit)

    def work(self, x: Array) -> float:
        """Estimate the arithmetic operations in one pass over x."""
        return basis_work(self.fit.basis, x)

    def predictor(self, x: Array) -> "LeastSquaresView":
        """Return the view with its basis prepared, and its arrays in the dtype to compute in."""
        fit = self.fit
        dtype = working_dtype(fit.weights, x)
        check_feature_count(count_features(fit.basis, x, dtype), len(fit.weights), x.shape[1])
        arrays = {name: getattr(fit, name) for name in ("weights", "_root", "_middle", "noise_variance")}
        arrays = jax.tree.map(lambda array: array.astype(dtype), arrays)
        return LeastSquaresView(replace(fit, basis=prepare_basis(fit.basis, dtype), **arrays))

    def for_rows(self, count: int) -> "LeastSquaresView":
        """Return this predictor, which suits any number of rows."""
        return self

    @property
    def row_size(self) -> int:
        """Return how many numbers a row of a chunk takes, which is its number of features."""
        return len(self.fit.weights)

    @property
    def status(self) -> Status:
        """Return a fault if the fit failed."""
        return Status.clean(self.fit.weights.dtype).flag(~self.fit.ok, Fault.FAILED_BELIEF)

    def means(self, x: Array) -> Array:
        """Return the fitted values, (n,) or (n, t), with NaN for an invalid row."""
        return dot(features_flagging_bad_rows(self.fit.basis, x, self.fit.weights.dtype), self.fit.weights)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Return the fitted values, and their sampling variances for a noise variance of 1, (n,)."""
        phi = features_flagging_bad_rows(self.fit.basis, x, self.fit.weights.dtype)
        return dot(phi, self.fit.weights), _quadratic_forms(dot(phi, self.fit._root), self.fit._middle)

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        """Return the Prediction for what `moments` gave, at each output's estimated noise variance."""
        noise = self.fit.noise_variance
        at_unit_noise = variance if mean.ndim == 1 else variance[:, None]
        return prediction_of(mean, _times_noise(at_unit_noise, noise), noise)


def _quadratic_forms(rows: Array, middle: Array | None) -> Array:
    """Return zᵀ middle z for each row z, where None stands for the identity."""
    return squared_norms(rows) if middle is None else jnp.maximum((dot(rows, middle) * rows).sum(-1), 0)


def _times_noise(at_unit_noise: Array, noise: Array) -> Array:
    """Scale variances by the noise variance. An exact zero stays zero, even where the noise is infinite."""
    return at_unit_noise * jnp.where((at_unit_noise == 0) & jnp.isinf(noise), 0, noise)


def _as_ridge(ridge: ArrayLike) -> Array | None:
    """Return the checked ridge, or None for a Python zero, which saves a pass over the data."""
    if isinstance(ridge, int | float) and ridge == 0:
        return None
    return as_parameter(ridge, "ridge", ndim=(0, 1), must_be="zero or positive")


def least_squares(
    basis: BasisLike, x: ArrayLike, y: ArrayLike, *, ridge: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
) -> LeastSquaresFit:
    """Fit the weights w = (ΦᵀΦ + ridge·I)⁻¹Φᵀy, where Φ holds the features of x.

    Args:
        basis: a `basis.Basis`, or a function of x.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        ridge: a scalar or one per feature, (m,). It penalises an intercept too.
        sample_weight: how many times each row counts, (n,). 0 removes it.

    >>> fit = jlr.least_squares(jlr.basis.Polynomial(1), [0.0, 1.0, 2.0], [1.0, 3.0, 5.0])
    >>> [round(float(w), 3) for w in fit.weights]
    [1.0, 2.0]
    """
    basis = as_basis(basis)
    basis_and_ridge = (basis, _as_ridge(ridge))
    data = pad_labelled_rows(read_labelled_rows(basis, x, y, sample_weight), basis_and_ridge)
    fields, status = run_program(_least_squares, basis_and_ridge, (data,), work=basis_work(basis, data.x, passes=4))
    status.report(remedy=_USE_RIDGE)
    fit = LeastSquaresFit(basis, *fields)
    # This raises if float32 rounded the labels by an amount that is not small beside the noise.
    refuse_erased_labels(y, fit.noise_variance)
    return fit


def estimator_distribution(
    basis: BasisLike, x: ArrayLike, true_weights: ArrayLike, noise_variance: ArrayLike, *, ridge: ArrayLike = 0.0
) -> Gaussian:
    """Return the sampling distribution of the fitted weights at fixed x, when y = Φw* + noise.

    With A = ΦᵀΦ + ridge·I its mean is `A⁻¹ΦᵀΦw*`, so the bias is `mean − w*`, and its covariance is σ²A⁻¹ΦᵀΦA⁻¹.

    Args:
        basis: a `basis.Basis`, or a function of x.
        x: inputs, (n, d) or (n,).
        true_weights: w*, (m,).
        noise_variance: σ², a scalar.
        ridge: a scalar or one per feature, (m,). It penalises an intercept too.
    """
    truth = as_parameter(true_weights, "true_weights", ndim=(1,))
    noise = as_parameter(noise_variance, "noise_variance", ndim=(0,), must_be="zero or positive")
    basis = as_basis(basis)
    inputs = read_inputs(basis, x, name="x")
    distribution, status = run_program(_estimator_distribution, (basis, _as_ridge(ridge), truth, noise), (inputs,))
    status.report(remedy=_USE_RIDGE)
    return distribution


def solve_ridge(basis: Basis, ridge: Array | None, data: LabelledRows, axes: Axes) -> tuple[Solution, Array, Status]:
    """Solve the ridge regression. Return the solution, the ridge for each feature, and a status.

    The solution's `mean` is the fitted weights, (m, t), and its `factor` is the upper-triangular R with RᵀR = A. Its
    `residual` is each output's residual sum of squares, (t,), and its `count` is the sum of the row weights.
    """
    dtype = working_dtype(data.x, data.y)
    m = count_features(basis, data.x, dtype)
    ridge = (
        jnp.zeros(m, dtype)
        if ridge is None
        else broadcast_to_length(ridge, m, name="ridge", unit="feature", dtype=dtype)
    )
    penalty = Penalty(ridge, root=None, mean=jnp.zeros((m, data.n_outputs), dtype))  # Σⱼ ridgeⱼ wⱼ², and nothing else
    solution = solve(featurizer(basis, dtype), data, penalty, axes)
    status = Status.clean(dtype).flag(~(jnp.isfinite(ridge) & (ridge >= 0)).all(), Fault.SETTINGS)
    return solution, ridge, status.flag(solution.count == 0, Fault.NO_EVIDENCE).then(solution.status)


def _sandwich_middle(featurize: Featurize, data: LabelledRows, root: Array, axes: Axes) -> Array:
    """Return QᵀWQ for Q = Φ · root and the row weights W. Its nonzero eigenvalues are those of the hat matrix."""

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        phi, _, row_weight = load_chunk(featurize, chunk, fresh, root.dtype)
        rows = dot(phi, root)
        return gram(rows * row_weight[:, None], rows), None  # None flags no rows as bad.

    middle, _ = sum_rows(terms, data, row_size=len(root), axes=axes)
    return middle


def _spans_a_constant(solution: Solution, middle: Array | None) -> Array:
    """Say whether the features, if they were not penalised, could reproduce a constant.

    The solution's last output must be a column of ones, which `_least_squares` adds to the labels.
    """
    solution, middle = lax.stop_gradient((solution, middle))
    eps = epsilon(solution.factor)
    if middle is None:
        return solution.residual[-1] <= eps * solution.count
    # A ridge leaves a residual in any case, so the ones are projected on the features' span instead. The projection's
    # sum of squares is bᵀ middle⁻¹ b, for b = rootᵀΦᵀ1 = factor · mean, and equals `count` if the span holds the ones.
    # The jitter lets that span have less than full rank. The powers of eps are empirical.
    diagonal = jnp.diagonal(middle)
    jitter = jnp.where(diagonal > 0, eps**0.75 * diagonal, 1)
    middle_factor = cholesky(middle + jnp.diag(jitter))
    explained = squared_norms(whiten(middle_factor, dot(solution.factor, solution.mean[:, -1])))
    return explained >= (1 - eps**0.5) * solution.count


def _total_sum_of_squares(y: Array, row_weight: Array, is_centred: Array, axes: Axes) -> Array:
    """Return the sum of squares that R² compares the residuals with, about the labels' mean or about zero, (t,)."""
    y = jnp.where((row_weight[:, None] != 0) | jnp.isfinite(y), y, 0)
    row_weight = row_weight[:, None]
    count = sum_over_devices(row_weight.sum(), axes)
    for _ in range(2):  # The second round removes the first one's rounding, so that constant labels give zero.
        y -= jnp.where(is_centred, sum_over_devices((row_weight * y).sum(0), axes) / count, 0)
    return sum_over_devices((row_weight * jnp.square(y)).sum(0), axes)


def _estimate_noise(residual_squares: Array, count: Array, root: Array, middle: Array | None) -> Array:
    """Return the residual sum of squares divided by its degrees of freedom, or infinity where there are none.

    The degrees of freedom are `count`, the sum of the row weights, less trace(2H − H²) for the hat matrix H. With no
    ridge that trace is the number of features.
    """
    n_features = len(root)
    used_up = n_features if middle is None else 2 * jnp.trace(middle) - jnp.square(middle).sum()
    freedom = count - used_up
    # Degrees of freedom that are within the trace's rounding error count as none.
    has_freedom = freedom > 8 * epsilon(root) * n_features
    return jnp.where(has_freedom, residual_squares / jnp.where(has_freedom, freedom, 1), jnp.inf)


def _least_squares(
    basis: Basis, ridge: Array | None, data: LabelledRows, *, axes: Axes
) -> tuple[tuple[Any, ...], Status]:
    """Return the fields of a LeastSquaresFit that follow its basis, in their order."""
    dtype = working_dtype(data.x, data.y)
    n = len(data.y)
    y = data.y.astype(dtype).reshape(n, data.n_outputs)
    # A column of ones is fitted as one more output, to learn whether R² should be centred.
    with_ones = LabelledRows(data.x, jnp.concatenate([y, jnp.ones((n, 1), dtype)], axis=1), data.weight)
    solution, ridges, status = solve_ridge(basis, ridge, with_ones, axes)
    # Iterative refinement gives the solution's weights more correct digits.
    weights = refined_mean(featurizer(basis, dtype), with_ones, ridges, solution, axes)[:, :-1]
    root = invert_factor(solution.factor)
    count = solution.count
    residual_squares = solution.residual[:-1]
    middle = None if ridge is None else _sandwich_middle(featurizer(basis, dtype), with_ones, root, axes)
    noise = _estimate_noise(residual_squares, count, root, middle)
    row_weight = jnp.ones(n, dtype) if data.weight is None else data.weight.astype(dtype)
    total = _total_sum_of_squares(y, row_weight, _spans_a_constant(solution, middle), axes)
    r_squared = jnp.where(total > 0, 1 - residual_squares / jnp.where(total > 0, total, 1), 1)
    rms_error = jnp.sqrt(residual_squares / count)
    # `like_y` drops the axis of outputs if y came without one.
    per_output = [data.like_y(field) for field in (weights, noise, rms_error, r_squared)]
    return (*status.poison(per_output), status.ok, *status.poison((root, middle))), status


def _estimator_distribution(
    basis: Basis, ridge: Array | None, truth: Array, noise: Array, x: Array, *, axes: Axes
) -> tuple[Gaussian, Status]:
    """Return the result of `estimator_distribution` for the true weights `truth` and the noise variance `noise`."""
    dtype = working_dtype(x)
    # Only the factor of A is needed, so any labels will do.
    data = LabelledRows(x, jnp.zeros(len(x), dtype), weight=None)
    solution, ridges, status = solve_ridge(basis, ridge, data, axes)
    if truth.shape != ridges.shape:
        raise ValueError(f"Expected {len(ridges)} true_weights, one per feature; got {len(truth)}.")
    root = invert_factor(solution.factor)
    truth = truth.astype(dtype)
    left = root if ridge is None else dot(root, _sandwich_middle(featurizer(basis, dtype), data, root, axes))
    mean = truth - solve_precision(solution.factor, ridges * truth)  # A⁻¹ΦᵀΦw* = w* − A⁻¹(ridge · w*)
    status = status.flag(~(noise >= 0), Fault.SETTINGS)
    covariance = noise.astype(dtype) * dot(left, root.T)
    return status.poison(build_unchecked(Gaussian, mean=mean, covariance=covariance)), status
