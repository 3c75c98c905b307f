"""Least squares and ridge regression, with their sampling distributions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import sum_rows
from ..._arrays.inputs import LabelledRows, as_parameter, one_or_each, warn_if_cut, working_dtype
from ..._arrays.padding import padded_data
from ..._components.component import read_inputs
from ..._components.reading import read_data
from ..._linalg.algebra import cholesky, dot, epsilon, invert_factor, solve_precision, squared_norms, whiten
from ..._linalg.factor import gram
from ..._linalg.refine import refined_mean
from ..._linalg.solve import Featurize, Penalty, Solution, load_chunk, solve
from ..._runtime.devices import Axes, run_program, sum_over_devices
from ..._runtime.pytree import build_unchecked, pytree, replace
from ..._runtime.status import Fault, Status
from ..._runtime.types import ArrayLike
from ...basis._core import Basis, count_features, features, prepare_basis
from ...basis._function import BasisLike, as_basis
from ...gaussian import Gaussian
from ..precision import refuse_erased_labels
from ..view import Prediction, prediction_of
from .distribution import check_width, featurizer, work_of

USE_RIDGE = "pass a positive ridge="


@pytree
class LeastSquaresFit:
    """The result of `least_squares`. With t outputs, `weights` is (m, t) and each statistic is (t,).

    `noise_variance` is the residual sum of squares over its degrees of freedom: n − m with no ridge. It is infinite
    when there are none left. `rms_error` is √(RSS / n). `r_squared` is centred if some combination of the features
    is constant over the rows, and uncentred otherwise; it is 1 for targets that do not vary.
    """

    basis: Basis
    weights: Array
    noise_variance: Array
    rms_error: Array
    r_squared: Array
    ok: Array
    # The covariance is noise_variance × root · middle · rootᵀ. With no ridge the middle is the identity, and None.
    _root: Array
    _middle: Array | None

    @property
    def covariance(self) -> Array:
        """The weights' sampling covariance σ²A⁻¹ΦᵀΦA⁻¹, with A = ΦᵀΦ + ridge: (m, m), or (t, m, m)."""
        unit = dot(self._root if self._middle is None else dot(self._root, self._middle), self._root.mT)
        several = self.weights.ndim == self._root.ndim
        return scaled(unit[..., None, :, :] if several else unit, self.noise_variance[..., None, None])

    @property
    def standard_errors(self) -> Array:
        """The square roots of the covariance's diagonal, shaped like `weights`."""
        unit = sandwiched(self._root, self._middle)
        if self.weights.ndim == self._root.ndim:
            return jnp.sqrt(scaled(unit[..., None], self.noise_variance[..., None, :]))
        return jnp.sqrt(scaled(unit, self.noise_variance[..., None]))


@pytree
class SamplingState:
    """A fit as `predict` takes it. Its latent variances are those for a noise variance of 1."""

    fit: LeastSquaresFit

    least_rows = 0

    @classmethod
    def of(cls, fit: LeastSquaresFit) -> "SamplingState":
        warn_if_cut(fit.weights)
        return cls(fit)

    def work(self, x: Array) -> float:
        return work_of(self.fit.basis, x)

    def predictor(self, x: Array) -> "SamplingState":
        fit = self.fit
        dtype = working_dtype(fit.weights, x)
        check_width(count_features(fit.basis, x, dtype), len(fit.weights), x.shape[1])
        arrays = {name: getattr(fit, name) for name in ("weights", "_root", "_middle", "noise_variance")}
        arrays = jax.tree.map(lambda array: array.astype(dtype), arrays)
        return SamplingState(replace(fit, basis=prepare_basis(fit.basis, dtype), **arrays))

    def for_rows(self, count: int) -> "SamplingState":
        return self

    @property
    def row_size(self) -> int:
        return len(self.fit.weights)

    @property
    def status(self) -> Status:
        return Status.clean(self.fit.weights.dtype).flag(~self.fit.ok, Fault.FAILED_BELIEF)

    def means(self, x: Array) -> Array:
        return dot(features(self.fit.basis, x, self.fit.weights.dtype), self.fit.weights)

    def moments(self, x: Array) -> tuple[Array, Array]:
        phi = features(self.fit.basis, x, self.fit.weights.dtype)
        return dot(phi, self.fit.weights), sandwiched(dot(phi, self.fit._root), self.fit._middle)

    def prediction(self, mean: Array, variance: Array) -> Prediction:
        noise = self.fit.noise_variance
        return prediction_of(mean, scaled(variance if mean.ndim == 1 else variance[:, None], noise), noise)


def sandwiched(rows: Array, middle: Array | None) -> Array:
    """zᵀ middle z for each row z."""
    return squared_norms(rows) if middle is None else jnp.maximum((dot(rows, middle) * rows).sum(-1), 0)


def scaled(unit: Array, noise: Array) -> Array:
    """unit × noise, where an exact zero stays zero under an infinite noise variance."""
    return unit * jnp.where((unit == 0) & jnp.isinf(noise), 0, noise)


def _as_ridge(ridge: ArrayLike) -> Array | None:
    """None for a plain zero, which saves a pass over the data."""
    if isinstance(ridge, int | float) and ridge == 0:
        return None
    return as_parameter(ridge, "ridge", ndim=(0, 1), must_be="zero or positive")


def least_squares(
    basis: BasisLike, x: ArrayLike, y: ArrayLike, *, ridge: ArrayLike = 0.0, sample_weight: ArrayLike | None = None
) -> LeastSquaresFit:
    """Fit w = (ΦᵀΦ + ridge·I)⁻¹Φᵀy.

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
    shared = basis, _as_ridge(ridge)
    data = padded_data(read_data(basis, x, y, sample_weight), shared)
    fields, status = run_program(_least_squares, shared, (data,), work=work_of(basis, data.x, 4))
    status.report(remedy=USE_RIDGE)
    fit = LeastSquaresFit(basis, *fields)
    refuse_erased_labels(y, fit.noise_variance)
    return fit


def estimator_distribution(
    basis: BasisLike, x: ArrayLike, true_weights: ArrayLike, noise_variance: ArrayLike, *, ridge: ArrayLike = 0.0
) -> Gaussian:
    """The distribution of the fitted weights at fixed x, when y = Φw* + noise.

    With A = ΦᵀΦ + ridge·I its mean is A⁻¹ΦᵀΦw*, so the bias is mean − w*, and its covariance is σ²A⁻¹ΦᵀΦA⁻¹.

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
    inputs = read_inputs(basis, x, "x")
    distribution, status = run_program(_estimator, (basis, _as_ridge(ridge), truth, noise), (inputs,))
    status.report(remedy=USE_RIDGE)
    return distribution


def solve_ridge(basis: Basis, ridge: Array | None, data: LabelledRows, axes: Axes) -> tuple[Solution, Array, Status]:
    """The solution, the ridge for each feature, and a status."""
    dtype = working_dtype(data.x, data.y)
    m = count_features(basis, data.x, dtype)
    ridge = jnp.zeros(m, dtype) if ridge is None else one_or_each(ridge, m, "ridge", "feature", dtype)
    solution = solve(featurizer(basis, dtype), data, Penalty(ridge, None, jnp.zeros((m, data.n_outputs), dtype)), axes)
    status = Status.clean(dtype).flag(~(jnp.isfinite(ridge) & (ridge >= 0)).all(), Fault.SETTINGS)
    return solution, ridge, status.flag(solution.count == 0, Fault.NO_EVIDENCE).then(solution.status)


def whitened_gram(featurize: Featurize, data: LabelledRows, root: Array, axes: Axes) -> Array:
    """QᵀWQ for Q = Φ root. Under ridge, its eigenvalues are the hat matrix's."""

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        phi, _, weight = load_chunk(featurize, chunk, fresh, root.dtype)
        rows = dot(phi, root)
        return gram(rows * weight[:, None], rows), None

    return sum_rows(terms, data, len(root), axes)[0]


def _spans_a_constant(solution: Solution, middle: Array | None) -> Array:
    """Whether the features can reproduce the last target, a column of ones, when they are not penalised."""
    solution, middle = lax.stop_gradient((solution, middle))
    eps = epsilon(solution.factor)
    if middle is None:
        return solution.residual[-1] <= eps * solution.count
    diagonal = jnp.diagonal(middle)
    root = cholesky(middle + jnp.diag(jnp.where(diagonal > 0, eps**0.75 * diagonal, 1)))
    explained = squared_norms(whiten(root, dot(solution.factor, solution.mean[:, -1])))
    return explained >= (1 - eps**0.5) * solution.count


def _variation(y: Array, weight: Array, centred: Array, axes: Axes) -> Array:
    """The sum of squares that R² compares the residuals with."""
    y = jnp.where((weight[:, None] != 0) | jnp.isfinite(y), y, 0)
    weight = weight[:, None]
    count = sum_over_devices(weight.sum(), axes)
    for _ in range(2):  # the second round removes the first one's rounding, so that constant targets give zero
        y -= jnp.where(centred, sum_over_devices((weight * y).sum(0), axes) / count, 0)
    return sum_over_devices((weight * jnp.square(y)).sum(0), axes)


def _least_squares(
    basis: Basis, ridge: Array | None, data: LabelledRows, *, axes: Axes
) -> tuple[tuple[Any, ...], Status]:
    dtype = working_dtype(data.x, data.y)
    n = len(data.y)
    y = data.y.astype(dtype).reshape(n, data.n_outputs)
    with_ones = LabelledRows(data.x, jnp.concatenate([y, jnp.ones((n, 1), dtype)], axis=1), data.weight)
    solution, ridges, status = solve_ridge(basis, ridge, with_ones, axes)
    weights = refined_mean(featurizer(basis, dtype), with_ones, ridges, solution, axes)[:, :-1]
    root = invert_factor(solution.factor)
    count = solution.count
    residual = solution.residual[:-1]
    middle = None if ridge is None else whitened_gram(featurizer(basis, dtype), with_ones, root, axes)
    freedom = count - (len(root) if middle is None else 2 * jnp.trace(middle) - jnp.square(middle).sum())
    spare = freedom > 8 * epsilon(root) * len(root)
    noise = jnp.where(spare, residual / jnp.where(spare, freedom, 1), jnp.inf)
    weight = jnp.ones(n, dtype) if data.weight is None else data.weight.astype(dtype)
    variation = _variation(y, weight, _spans_a_constant(solution, middle), axes)
    r_squared = jnp.where(variation > 0, 1 - residual / jnp.where(variation > 0, variation, 1), 1)
    per_output = [data.like_y(a) for a in (weights, noise, jnp.sqrt(residual / count), r_squared)]
    return (*status.poison(per_output), status.ok, *status.poison((root, middle))), status


def _estimator(
    basis: Basis, ridge: Array | None, truth: Array, noise: Array, x: Array, *, axes: Axes
) -> tuple[Gaussian, Status]:
    dtype = working_dtype(x)
    data = LabelledRows(x, jnp.zeros(len(x), dtype), None)
    solution, ridges, status = solve_ridge(basis, ridge, data, axes)
    if truth.shape != ridges.shape:
        raise ValueError(f"Expected {len(ridges)} true_weights, one per feature; got {len(truth)}.")
    root = invert_factor(solution.factor)
    truth = truth.astype(dtype)
    middle = root if ridge is None else dot(root, whitened_gram(featurizer(basis, dtype), data, root, axes))
    mean = truth - solve_precision(solution.factor, ridges * truth)
    status = status.flag(~(noise >= 0), Fault.SETTINGS)
    return status.poison(
        build_unchecked(Gaussian, mean=mean, covariance=noise.astype(dtype) * dot(middle, root.T))
    ), status
