"""A scikit-learn estimator. It needs the `sklearn` extra."""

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

_SLICE_ROWS = 4096


class BayesianRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Bayesian linear regression on a basis, by default the inputs themselves.

    `alpha` and `beta` are the precisions of the weights and of the noise, both scalars; None tunes them by the
    evidence. `tune_widths` does so for the basis's widths. The intercept has a flat prior, and its uncertainty is part
    of every prediction's. Each output is fitted apart from the others. `dtype` is "float64" or "float32".

    With basis="auto" the model is `jaxlinreg.fit`'s, for one output and with no weights, alpha or beta.

    After fitting it has `coef_` (one per feature), `intercept_`, `alpha_`, `beta_` and `posterior_`, a Posterior whose
    first weight is the intercept. BayesianRidge calls `alpha_` and `beta_` `lambda_` and `alpha_`. With several
    outputs, the first four have a row for each, and `posterior_` is a Separate of their Posteriors.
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
        """Tune, then condition. `sample_weight` counts repeats of a row."""
        with self._precision():
            x, y, weight = self._labelled(X, y, sample_weight, reset=True)
            if not weight.any():
                raise ValueError("Expected at least one positive sample_weight; all weights are zero.")
            if isinstance(self.basis, str):
                is_plain = all(value is None for value in (sample_weight, self.alpha, self.beta))
                if self.basis != "auto" or y.ndim > 1 or not is_plain or not self.fit_intercept:
                    raise ValueError(
                        'The only named basis is "auto", for one output and with no weights, alpha or beta. It always '
                        "has an intercept, so fit_intercept must be True."
                    )
                posterior = cast("jlr.Posterior", jlr.fit(x, y).to_weights())
                self.alpha_: float | np.ndarray = float(posterior.model.alpha[-1])
                self.beta_: float | np.ndarray = float(posterior.model.beta)
                return self._keep(posterior)
            if y.ndim == 1 or y.shape[1] == 1:
                posterior, self.alpha_, self.beta_ = self._fitted(x, y, weight)
                return self._keep(posterior)
            posteriors, alphas, betas = zip(*(self._fitted(x, labels, weight) for labels in y.T), strict=True)
            self.alpha_, self.beta_ = np.array(alphas), np.array(betas)
            return self._keep(jlr.Separate(posteriors, (), _least_learnt(posteriors, x, y)))

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add rows exactly. The first call is `fit`, and later ones keep the hyperparameters that it tuned."""
        if not hasattr(self, "posterior_"):
            return self.fit(X, y, sample_weight)
        with self._precision():
            x, y, weight = self._labelled(X, y, sample_weight, reset=False)
            return self._keep(jlr.condition(self.posterior_, x, y, sample_weight=weight))

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and if asked the standard deviation or the (n, n) covariance of new labels, noise included.

        With t outputs each has a last axis of length t.
        """
        if return_std and return_cov:
            raise ValueError("Expected at most one of return_std and return_cov; got both.")
        x = self._inputs(X)
        with self._precision():
            prediction = jax.tree.map(np.array, jlr.predict(self.posterior_, x))
            if not return_cov:
                return (prediction.mean, np.sqrt(prediction.variance)) if return_std else prediction.mean
            latents = [np.asarray(jlr.predict_joint(posterior, x).covariance) for posterior in self._posteriors]
        noises = 1 / np.atleast_1d(self.beta_).astype(x.dtype)
        covariances = np.stack(latents, axis=-1) + np.eye(len(x), dtype=x.dtype)[..., None] * noises
        return prediction.mean, covariances.reshape(len(x), *prediction.mean.shape)

    def select(self, X: ArrayLike, k: int, *, pending: ArrayLike | None = None, **options: Any) -> np.ndarray:
        """The positions of the k rows of X to label next. The options are those of `jaxlinreg.select`."""
        x = self._inputs(X)
        pending = None if pending is None or np.shape(pending)[0] == 0 else self._inputs(pending)
        with self._precision():
            return np.array(jlr.select(self.posterior_, x, k, pending=pending, **options).indices)

    def _precision(self) -> Any:
        if self.dtype not in ("float64", "float32", float, np.float64, np.float32):
            raise ValueError(f"Expected dtype 'float64' or 'float32'; got {self.dtype!r}.")
        return jax.enable_x64(np.dtype(self.dtype) == np.float64)

    def _inputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "posterior_")
        return validate_data(self, X, dtype=self.dtype, reset=False)

    def _labelled(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, reset: bool
    ) -> tuple[np.ndarray, ...]:
        x, labels = validate_data(self, X, y, dtype=self.dtype, multi_output=True, y_numeric=True, reset=reset)
        weight = 1.0 if sample_weight is None else sample_weight
        weight = np.full(len(x), weight) if np.isscalar(weight) else weight
        weight = check_array(weight, dtype=self.dtype, ensure_2d=False, input_name="sample_weight")
        if weight.shape != (len(x),) or (weight < 0).any():
            raise ValueError(f"Expected sample_weight of shape ({len(x)},) with no negative entry; got {weight.shape}.")
        return x, labels.astype(self.dtype), weight

    def _fitted(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple["jlr.Posterior", float, float]:
        """Fit one output, and return its posterior, alpha and beta."""
        model = self._tuned(x, y, weight)
        alpha, beta = float(model.alpha), float(model.beta)
        if self.fit_intercept:
            alphas = np.append(0, np.full(model.basis(x[:1]).shape[1], alpha))
            model = jlr.Model(Concat(Constant(), model.basis), alpha=alphas, beta=beta)
        return cast("jlr.Posterior", jlr.condition(model, x, y, sample_weight=weight)), alpha, beta

    def _tuned(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "jlr.Model":
        settings: dict[str, Any] = {"alpha": self.alpha, "beta": self.beta}
        given = {name: value for name, value in settings.items() if value is not None}
        if any(np.ndim(value) for value in given.values()):
            raise ValueError(f"Expected a scalar or None for alpha and beta; got {given}.")
        model = jlr.Model(Identity() if self.basis is None else cast("jlr.basis.Basis", self.basis), **given)
        free = [name for name in ("alpha", "beta") if name not in given]
        if self.fit_intercept:
            y = y - np.average(y, 0, weight)
        wide = jlr.Model(Concat(model.basis, *[Constant()] * bool(self.fit_intercept)), **given)
        if self.tune_widths and (widths := [f"basis.{path}" for path in wide.basis.declared("tuned")]):
            tuned = jlr.tune(wide, x, y, sample_weight=weight, trainable=free + widths).model
            model = jlr.Model(tuned.basis.bases[0], **given)  # type: ignore[attr-defined]
        if not free:
            return model
        if np.count_nonzero(weight) == 1 and self.fit_intercept:
            raise ValueError("Cannot tune on 1 sample. Give more rows, or set alpha and beta.")
        basis = model.basis
        share = 1.0
        if self.fit_intercept:
            # Integrating out a flat intercept centres the features and takes one from the number of rows.
            slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(x), _SLICE_ROWS)]
            mean = sum(weight[rows] @ np.asarray(basis(x[rows])) for rows in slices) / weight.sum()
            basis = Function(_centred, (basis, mean))
            share = max(1 - 1 / float(weight.sum()), 0.5)
        start = jlr.Model(basis, alpha=model.alpha, beta=model.beta / share)
        tuned = jlr.tune(start, x, y, sample_weight=weight * share, trainable=free).model
        return jlr.Model(model.basis, alpha=tuned.alpha, beta=tuned.beta * share)

    @property
    def _posteriors(self) -> "tuple[jlr.Posterior, ...]":
        """The posterior of each output."""
        return getattr(self.posterior_, "outputs", (self.posterior_,))

    def _keep(self, belief: "jlr.Posterior | jlr.Process | jlr.Separate") -> Self:
        # NumPy arrays stay float64 through pickling, whatever JAX's setting is then.
        self.posterior_ = jax.tree.map(np.array, belief.to_weights())
        means = [posterior.mean for posterior in self._posteriors]
        mean = np.column_stack(means) if len(means) > 1 else means[0]
        self.intercept_ = mean[0] if self.fit_intercept else 0 * mean[0]
        self.coef_ = (mean[1:] if self.fit_intercept else mean).T
        return self


def _least_learnt(posteriors: "Sequence[jlr.Posterior]", x: np.ndarray, y: np.ndarray) -> int:
    """Find the output whose latent variance is the greatest share of its labels' variance."""
    latent = [np.mean(jlr.predict(posterior, x[:_SLICE_ROWS]).latent_variance) for posterior in posteriors]
    spread = y.var(0)
    return int(np.argmax(np.array(latent) / np.where(spread > 0, spread, np.inf)))


def _centred(params: tuple[Any, Any], x: Any) -> Any:
    return params[0](x) - params[1]
