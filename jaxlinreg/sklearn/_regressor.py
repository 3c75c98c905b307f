"""The regressor, which fits a basis by `BasisRegression`, and any other model by `jaxlinreg.fit`.

It inherits the handling of inputs. `_learn_inputs` checks X and records its columns, and `_check_inputs` checks a later
X against that record. The record includes `_schema`, a table's names and levels, which is None for a matrix of numbers.
"""

from collections.abc import Callable
from typing import Any, Self, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array, check_consistent_length

import jaxlinreg as jlr
from jaxlinreg.basis import Basis, Encoded
from jaxlinreg.kernels import Kernel

from ._base import BayesianEstimator, with_numpy_arrays
from ._basis_regression import BasisRegression, default_basis


class BayesianRegressor(RegressorMixin, BayesianEstimator):
    """Bayesian linear regression on a basis, by default the inputs themselves, or a Gaussian process.

    X may be an array, a sparse matrix or a data frame, whose text columns are categorical. Each of several outputs is
    fitted independently, and may have NaN for a missing label. Hyperparameters are tuned by maximising the evidence
    (marginal likelihood). Only a basis takes `sample_weight` in `fit`.

    Scikit-learn's BayesianRidge uses other names: its `lambda_` is `alpha_` here, and its `alpha_` is `beta_`.

    Args:
        basis: a `basis.Basis`, or a function from inputs to features. The default is the numeric columns, then an
            indicator for each level of each categorical column, and last one for each such column's unseen levels.
            A kernel or a Model may be given in this place too, and "auto" is the model that `jaxlinreg.fit` chooses.
            A Model and "auto" are complete, so `alpha`, `beta`, `fit_intercept` and `tune_widths` keep their defaults.
        kernel: a `kernels.Kernel` or a Model, in place of a basis. It is fitted by `jaxlinreg.fit`.
        alpha: the prior precision (inverse variance), a scalar. By default it is tuned.
        beta: the noise precision, a scalar. By default it is tuned.
        fit_intercept: whether a basis gains an intercept, which has a flat prior. A kernel's prior mean is then the
            labels' mean, and otherwise zero.
        tune_widths: whether the widths (length scales) are tuned.
        dtype: "float64" or "float32".

    Attributes:
        posterior_: a Process for a kernel, and otherwise a Posterior over the coefficients, preceded by any intercept.
            With several outputs it is a Separate, which holds one for each, and the other attributes gain a first axis.
        coef_: one coefficient for each feature. A kernel has none.
        intercept_: the intercept. A kernel has none.
        alpha_: the prior precision.
        beta_: the noise precision.
    """

    def __init__(
        self,
        basis: "Basis | Callable[[jax.Array], jax.Array] | Kernel | jlr.Model | str | None" = None,
        *,
        kernel: "Kernel | jlr.Model | None" = None,
        alpha: float | None = None,
        beta: float | None = None,
        fit_intercept: bool = True,
        tune_widths: bool = True,
        dtype: DTypeLike = "float64",
    ) -> None:
        self.basis = basis
        self.kernel = kernel
        self.alpha = alpha
        self.beta = beta
        self.fit_intercept = fit_intercept
        self.tune_widths = tune_widths
        self.dtype = dtype

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Tune the hyperparameters, and then condition on the rows. `sample_weight` counts repeats of a row."""
        with self._in_dtype():  # This turns JAX's float64 on or off, to match `dtype`.
            labels = self._check_labels(y, self.dtype, several_may_have_gaps=True)
            model = self._model_for_fit()
            if model is None:
                return self._store(self._fit_basis(X, labels, self._check_weights(sample_weight, len(labels))))
            if sample_weight is not None:
                raise ValueError('Only a basis is fitted with sample_weight, and not a kernel, a Model or "auto".')
            belief = jlr.fit(self._learn_inputs(X), labels, model=model)
            # The process that "auto" fits becomes a posterior over a basis. So it has coefficients, and it keeps no
            # rows, which would make it grow at each `partial_fit`.
            return self._store(belief.to_weights() if isinstance(model, str) else belief)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Update the posterior exactly with more rows. The first call is `fit`, and later calls tune nothing."""
        if not hasattr(self, "posterior_"):
            return self.fit(X, y, sample_weight)
        with self._in_dtype():
            labels = self._check_labels(y, self.dtype, several_may_have_gaps=True)
            weight = self._check_weights(sample_weight, len(labels))
            return self._store(jlr.condition(self.posterior_, self._check_inputs(X), labels, sample_weight=weight))

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """Return the mean, and if asked the standard deviation or the (n, n) covariance of new labels, noise included.

        With t outputs, each array that is returned has a last axis of length t.
        """
        if return_std and return_cov:
            raise ValueError("Expected at most one of return_std and return_cov; got both.")
        x = self._check_inputs(X)
        with self._in_dtype():
            if return_std:
                prediction = jlr.predict(self.posterior_, x)
                return np.array(prediction.mean), np.sqrt(np.asarray(prediction.variance))
            mean = np.array(jlr.predict_mean(self.posterior_, x))
            if not return_cov:
                return mean
            latent = [np.asarray(jlr.predict_joint(posterior, x).covariance) for posterior in self._posteriors]
        noise_variances = 1 / np.atleast_1d(self.beta_).astype(mean.dtype)
        covariances = np.stack(latent, axis=-1) + np.eye(len(mean), dtype=mean.dtype)[..., None] * noise_variances
        return mean, covariances.reshape(len(mean), *mean.shape)

    def select(self, X: ArrayLike, k: int, *, pending: ArrayLike | None = None, **options: Any) -> np.ndarray:
        """Return the positions of the k rows of X to label next. The options are those of `jaxlinreg.select`.

        X is the pool (candidate set), and `pending` holds rows that were picked before, but have no labels yet.
        """
        pool = self._check_inputs(X)
        return self._select(self.posterior_, pool, k, pending, **options)

    def _check_weights(self, sample_weight: ArrayLike | None, n: int) -> np.ndarray:
        """Return a checked weight for each of n rows."""
        weight = 1.0 if sample_weight is None else sample_weight
        weight = np.full(n, weight) if np.isscalar(weight) else weight
        weight = check_array(weight, dtype=self.dtype, ensure_2d=False, input_name="sample_weight")
        if weight.shape != (n,) or (weight < 0).any():
            raise ValueError(f"Expected sample_weight of shape ({n},) with no negative entry; got {weight.shape}.")
        return weight

    def _given_precisions(self) -> dict[str, Any]:
        """Return those of alpha and beta that the caller gave, by name."""
        given = {name: value for name, value in (("alpha", self.alpha), ("beta", self.beta)) if value is not None}
        if any(np.ndim(value) for value in given.values()):
            raise ValueError(f"Expected a scalar or None for alpha and beta; got {given}.")
        return given

    def _model_for_fit(self) -> "jlr.Model | str | None":
        """Return what to pass to `jaxlinreg.fit` as its model, or None if the regression is on a basis."""
        if self.basis is not None and self.kernel is not None:
            raise ValueError("Expected at most one of basis and kernel; got both.")
        choice: Any = self.basis if self.kernel is None else self.kernel
        given = self._given_precisions()
        if isinstance(choice, jlr.Model):
            if given or not self.fit_intercept or not self.tune_widths:
                raise ValueError(
                    "A Model is fitted as it is, so leave alpha, beta, fit_intercept and tune_widths at their "
                    "defaults. Give the Model its own alpha=, beta=, prior_mean= or fixed=."
                )
            return choice
        if isinstance(self.basis, str):
            if self.basis != "auto" or given or not self.fit_intercept or not self.tune_widths:
                raise ValueError(
                    'The only named basis is "auto", which takes no alpha or beta. It always has an intercept and '
                    "tunes its widths, so tune_widths and fit_intercept must be True."
                )
            return "smooth"  # This names the default model of `fit`, which is what "auto" means here.
        if self.kernel is None and not isinstance(choice, Kernel):
            return None
        kernel = jlr.Model(kernel=choice).kernel  # This refuses anything else, such as a kernel of scikit-learn's.
        fixed_widths = [] if self.tune_widths else [f"kernel.{path}" for path in kernel.declared_paths("widths")]
        prior_mean = None if self.fit_intercept else 0.0  # With None, `fit` takes the labels' mean.
        return jlr.Model(kernel, prior_mean=prior_mean, fixed=[*given, *fixed_widths], **given)

    def _fit_basis(self, X: ArrayLike, labels: np.ndarray, weight: np.ndarray) -> "jlr.Posterior | jlr.Separate":
        """Return the posterior of a regression on the basis. If X is a table, the posterior reads tables too."""
        basis_reads_tables = getattr(self.basis, "input_schema", None) is not None
        # A data frame of numbers becomes a plain matrix, unless the basis reads columns by name.
        x = self._learn_inputs(X, needs_names=basis_reads_tables)
        # A Model turns a plain function into a Basis.
        basis = default_basis(self._schema) if self.basis is None else jlr.Model(cast(Basis, self.basis)).basis
        if self._schema is not None:
            schema = basis.input_schema
            if schema is None:  # `Encoded` gives the basis a schema, by which it turns a table into numbers.
                basis, schema = Encoded(basis, self._schema), self._schema
            x = np.asarray(schema.encode(x, "X"), self.dtype)
        check_consistent_length(x, labels)
        regression = BasisRegression(basis, self._given_precisions(), self.fit_intercept, self.tune_widths)
        return regression.fit(x, labels, weight)

    @property
    def _posteriors(self) -> tuple[Any, ...]:
        """Return the posterior of each output."""
        return getattr(self.posterior_, "outputs", (self.posterior_,))

    def _store(self, belief: "jlr.Posterior | jlr.Process | jlr.Separate") -> Self:
        """Set `posterior_` and the attributes that are read from it, and return the estimator."""
        self.posterior_ = with_numpy_arrays(belief)  # NumPy's arrays stay float64 through pickling.
        models = [posterior.model for posterior in self._posteriors]
        is_callers_model = isinstance(self.basis, jlr.Model) or isinstance(self.kernel, jlr.Model)
        # Unless the caller wrote the Model, `alpha_` is only α's last entry, since any intercept's entry comes first.
        alphas = [model.alpha if is_callers_model else np.ravel(model.alpha)[-1] for model in models]
        self.alpha_ = _by_output(alphas)
        self.beta_ = _by_output([model.beta for model in models])
        if models[0].has_kernel:
            for name in ("coef_", "intercept_"):  # An earlier fit, with other parameters, may have set them.
                self.__dict__.pop(name, None)
            return self
        if isinstance(belief, jlr.Separate):
            # Under "auto", an output with fewer labels may have fewer features. Its other coefficients are zero.
            means = [posterior.mean for posterior in self._posteriors]
            mean = np.column_stack([np.pad(each, (0, max(map(len, means)) - len(each))) for each in means])
        else:
            mean = self.posterior_.mean
        if self.fit_intercept and not is_callers_model:
            self.intercept_, self.coef_ = mean[0], mean[1:].T
        else:
            self.intercept_, self.coef_ = np.zeros_like(mean)[0], mean.T
        return self


def _by_output(values: list[np.ndarray]) -> float | np.ndarray:
    """Return the outputs' values along a first axis, or the value alone if there is one output."""
    stacked = np.array(values, float)
    return stacked[0] if len(values) == 1 else stacked
