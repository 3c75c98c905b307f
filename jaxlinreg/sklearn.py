"""Offer Bayesian linear regression as a scikit-learn estimator. This module needs the `sklearn` extra.

Like every adapter, it uses only jaxlinreg's public API. Each call sets JAX's floating-point type to the estimator's
`dtype` for its own duration, and the estimator stores and returns NumPy arrays.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

import jaxlinreg as jlr
from jaxlinreg.basis import Concat, Constant, Function, Identity

__all__ = ["BayesianRegressor"]

# Features are computed for this many rows at a time, so that those of all the rows are never held.
_SLICE_ROWS = 4096


class BayesianRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Bayesian linear regression on a basis, by default the inputs themselves.

    `alpha` is the prior precision (inverse variance) of the coefficients and `beta` is the noise precision, both
    scalars. One that is None is tuned by maximising the evidence (marginal likelihood). With `tune_widths`, so are the
    basis's widths (length scales). The intercept has a flat prior, and predictions include its uncertainty. Each output
    is fitted independently. `dtype` is "float64" or "float32".

    With basis="auto" the model is the one that `jaxlinreg.fit` chooses. That needs one output and an intercept, and
    takes no `sample_weight`, `alpha` or `beta`.

    After fitting, the estimator has `coef_` (one per feature), `intercept_`, `alpha_`, `beta_` and `posterior_`. The
    last is a Posterior over the coefficients, preceded by the intercept if one is fitted. With several outputs,
    `coef_`, `intercept_`, `alpha_` and `beta_` gain a first axis over the outputs, and `posterior_` is a Separate,
    which holds a Posterior for each output.

    Scikit-learn's BayesianRidge uses other names: its `lambda_` is `alpha_` here, and its `alpha_` is `beta_`.
    """

    def __init__(
        self,
        basis: "jlr.basis.Basis | Callable[[jax.Array], jax.Array] | str | None" = None,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        fit_intercept: bool = True,
        tune_widths: bool = True,
        dtype: DTypeLike = "float64",
    ) -> None:
        self.basis = basis
        self.alpha = alpha
        self.beta = beta
        self.fit_intercept = fit_intercept
        self.tune_widths = tune_widths
        self.dtype = dtype

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Tune the hyperparameters, and then condition on the rows. `sample_weight` counts repeats of a row."""
        with self._in_dtype():
            x, y, weight = self._check_data(X, y, sample_weight, reset=True)
            if not weight.any():
                raise ValueError("Expected at least one positive sample_weight; all weights are zero.")
            if isinstance(self.basis, str):
                has_defaults = all(value is None for value in (sample_weight, self.alpha, self.beta))
                if self.basis != "auto" or y.ndim > 1 or not has_defaults or not self.fit_intercept:
                    raise ValueError(
                        'The only named basis is "auto", for one output and with no weights, alpha or beta. It always '
                        "has an intercept, so fit_intercept must be True."
                    )
                posterior = cast("jlr.Posterior", jlr.fit(x, y).to_weights())
                self.alpha_: float | np.ndarray = float(posterior.model.alpha[-1])
                self.beta_: float | np.ndarray = float(posterior.model.beta)
                return self._store(posterior)
            if y.ndim == 1 or y.shape[1] == 1:
                posterior, self.alpha_, self.beta_ = self._fit_output(x, y, weight)
                return self._store(posterior)
            posteriors, alphas, betas = zip(*(self._fit_output(x, labels, weight) for labels in y.T), strict=True)
            self.alpha_, self.beta_ = np.array(alphas), np.array(betas)
            return self._store(jlr.Separate(posteriors, (), _least_learnt_output(posteriors, x, y)))

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Update the posterior exactly with more rows. The first call is `fit`, and later calls tune nothing."""
        if not hasattr(self, "posterior_"):
            return self.fit(X, y, sample_weight)
        with self._in_dtype():
            x, y, weight = self._check_data(X, y, sample_weight, reset=False)
            return self._store(jlr.condition(self.posterior_, x, y, sample_weight=weight))

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """Return the mean, and if asked the standard deviation or the (n, n) covariance of new labels, noise included.

        With t outputs, each array that is returned has a last axis of length t.
        """
        if return_std and return_cov:
            raise ValueError("Expected at most one of return_std and return_cov; got both.")
        x = self._check_inputs(X)
        with self._in_dtype():
            prediction = jax.tree.map(np.array, jlr.predict(self.posterior_, x))
            if return_std:
                return prediction.mean, np.sqrt(prediction.variance)
            if not return_cov:
                return prediction.mean
            latent = [np.asarray(jlr.predict_joint(posterior, x).covariance) for posterior in self._posteriors]
        noise_variances = 1 / np.atleast_1d(self.beta_).astype(x.dtype)
        covariances = np.stack(latent, axis=-1) + np.eye(len(x), dtype=x.dtype)[..., None] * noise_variances
        return prediction.mean, covariances.reshape(len(x), *prediction.mean.shape)

    def select(self, X: ArrayLike, k: int, *, pending: ArrayLike | None = None, **options: Any) -> np.ndarray:
        """Return the positions of the k rows of X to label next. The options are those of `jaxlinreg.select`.

        X is the pool (candidate set), and `pending` holds rows that were picked before, but have no labels yet.
        """
        x = self._check_inputs(X)
        pending = None if pending is None or np.shape(pending)[0] == 0 else self._check_inputs(pending)
        with self._in_dtype():
            return np.array(jlr.select(self.posterior_, x, k, pending=pending, **options).indices)

    def _in_dtype(self) -> Any:
        """Return a context in which JAX computes in the estimator's `dtype`."""
        if self.dtype not in ("float64", "float32", float, np.float64, np.float32):
            raise ValueError(f"Expected dtype 'float64' or 'float32'; got {self.dtype!r}.")
        return jax.enable_x64(np.dtype(self.dtype) == np.float64)

    def _check_inputs(self, X: ArrayLike) -> np.ndarray:
        """Return X as an array, once scikit-learn has checked it against the inputs that were fitted."""
        check_is_fitted(self, "posterior_")
        return validate_data(self, X, dtype=self.dtype, reset=False)

    def _check_data(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, reset: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return checked inputs, labels and a weight for each row. With `reset`, X sets the expected columns."""
        x, labels = validate_data(self, X, y, dtype=self.dtype, multi_output=True, y_numeric=True, reset=reset)
        weight = 1.0 if sample_weight is None else sample_weight
        weight = np.full(len(x), weight) if np.isscalar(weight) else weight
        weight = check_array(weight, dtype=self.dtype, ensure_2d=False, input_name="sample_weight")
        if weight.shape != (len(x),) or (weight < 0).any():
            raise ValueError(f"Expected sample_weight of shape ({len(x)},) with no negative entry; got {weight.shape}.")
        return x, labels.astype(self.dtype), weight

    def _fit_output(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple["jlr.Posterior", float, float]:
        """Fit one output, and return its posterior, alpha and beta."""
        model = self._tune(x, y, weight)
        alpha, beta = float(model.alpha), float(model.beta)
        if self.fit_intercept:
            # The intercept is the first coefficient, and a prior precision of 0 makes its prior flat.
            n_features = model.basis(x[:1]).shape[1]
            alphas = np.append(0, np.full(n_features, alpha))
            model = jlr.Model(Concat(Constant(), model.basis), alpha=alphas, beta=beta)
        return cast("jlr.Posterior", jlr.condition(model, x, y, sample_weight=weight)), alpha, beta

    def _tune(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "jlr.Model":
        """Return one output's model, with no intercept yet. Any widths are tuned first, then alpha and beta again.

        An alpha or beta that the caller gave is never tuned, and the widths are tuned only with `tune_widths`.
        """
        precisions: dict[str, Any] = {"alpha": self.alpha, "beta": self.beta}
        fixed = {name: value for name, value in precisions.items() if value is not None}
        to_tune = [name for name in precisions if name not in fixed]
        if any(np.ndim(value) for value in fixed.values()):
            raise ValueError(f"Expected a scalar or None for alpha and beta; got {fixed}.")
        model = jlr.Model(Identity() if self.basis is None else cast("jlr.basis.Basis", self.basis), **fixed)
        if self.fit_intercept:
            y = y - np.average(y, 0, weight)

        # While the widths are tuned, an ordinary constant feature stands in for the intercept.
        bases = [model.basis, Constant()] if self.fit_intercept else [model.basis]
        start = jlr.Model(Concat(*bases), **fixed)
        widths = [f"basis.{path}" for path in start.basis.declared_paths("tuned")] if self.tune_widths else []
        if widths:
            tuned = jlr.tune(start, x, y, sample_weight=weight, trainable=to_tune + widths).model
            model = jlr.Model(tuned.basis.bases[0], **fixed)  # type: ignore[attr-defined]
        return self._tune_precisions(model, x, y, weight, to_tune) if to_tune else model

    def _tune_precisions(
        self, model: "jlr.Model", x: np.ndarray, y: np.ndarray, weight: np.ndarray, to_tune: list[str]
    ) -> "jlr.Model":
        """Tune alpha, beta or both, as `to_tune` names them. If there is an intercept, y must already be centred."""
        basis = model.basis
        row_factor = 1.0
        if self.fit_intercept:
            if np.count_nonzero(weight) == 1:
                raise ValueError("Cannot tune on 1 sample. Give more rows, or set alpha and beta.")
            # Integrating out a flat intercept centres the features, and reduces the number of rows from n to n − 1.
            # Here n is the total sample weight, which may be under 2, so `row_factor`, (n − 1) / n, has a floor of ½.
            slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(x), _SLICE_ROWS)]
            feature_means = sum(weight[rows] @ np.asarray(basis(x[rows])) for rows in slices) / weight.sum()
            basis = Function(_centred_features, (basis, feature_means))
            row_factor = max(1 - 1 / float(weight.sum()), 0.5)
        # Multiplying the sample weights by `row_factor`, and dividing beta by it, changes only the evidence's n.
        start = jlr.Model(basis, alpha=model.alpha, beta=model.beta / row_factor)
        tuned = jlr.tune(start, x, y, sample_weight=weight * row_factor, trainable=to_tune).model
        return jlr.Model(model.basis, alpha=tuned.alpha, beta=tuned.beta * row_factor)

    @property
    def _posteriors(self) -> "tuple[jlr.Posterior, ...]":
        """Return the posterior of each output."""
        return getattr(self.posterior_, "outputs", (self.posterior_,))

    def _store(self, belief: "jlr.Posterior | jlr.Process | jlr.Separate") -> Self:
        """Set `posterior_`, `intercept_` and `coef_` from a belief, and return the estimator."""
        # NumPy arrays stay float64 through pickling, whatever JAX's setting is then.
        self.posterior_ = jax.tree.map(np.array, belief.to_weights())
        means = [posterior.mean for posterior in self._posteriors]
        mean = np.column_stack(means) if len(means) > 1 else means[0]
        if self.fit_intercept:
            self.intercept_, self.coef_ = mean[0], mean[1:].T
        else:
            self.intercept_, self.coef_ = np.zeros_like(mean)[0], mean.T
        return self


def _least_learnt_output(posteriors: "Sequence[jlr.Posterior]", x: np.ndarray, y: np.ndarray) -> int:
    """Return the position of the output with the greatest ratio of mean latent variance to its labels' variance.

    The mean is over the first `_SLICE_ROWS` rows. A Separate's Variance and DOptimal criteria look at this output.
    """
    latent_variances = [np.mean(jlr.predict(posterior, x[:_SLICE_ROWS]).latent_variance) for posterior in posteriors]
    label_variances = y.var(0)
    return int(np.argmax(np.array(latent_variances) / np.where(label_variances > 0, label_variances, np.inf)))


def _centred_features(params: tuple[Any, Any], x: Any) -> Any:
    """Return a basis's features less their means. A closure in its place would be compiled again at each fit."""
    basis, feature_means = params
    return basis(x) - feature_means
