"""Fit a regression on a basis whose intercept has a flat prior, and whose rows may have weights.

`jaxlinreg.fit` offers neither, so this tunes and conditions by itself. α and β are the precisions (inverse variances)
of the coefficients' prior and of the noise. The inputs `x` are an array of numbers or a sparse matrix, (n, d).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import jaxlinreg as jlr
from jaxlinreg.basis import Basis, Concat, Constant, Identity, Linear
from jaxlinreg.tables import Schema

# Features are computed for this many rows at a time, so that those of all the rows are never held.
_SLICE_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class BasisRegression:
    """The settings of a regression, as `BayesianRegressor` describes them.

    Attributes:
        basis: the features, without the intercept.
        given: the values of "alpha" and "beta" that the caller gave. The others are tuned.
        fit_intercept: whether a constant feature with a flat prior comes first.
        tune_widths: whether the basis's own parameters are tuned. Here they are all called widths, as most of them are.
    """

    basis: Basis
    given: dict[str, Any]
    fit_intercept: bool
    tune_widths: bool

    def fit(self, x: Any, y: np.ndarray, weight: np.ndarray) -> "jlr.Posterior | jlr.Separate":
        """Return the posterior. Several outputs are fitted independently, and may have NaN for a missing label."""
        if y.ndim == 1 or y.shape[1] == 1:
            return self._fit_output(x, y, weight)
        posteriors = tuple(self._fit_output(x, np.nan_to_num(labels), weight * ~np.isnan(labels)) for labels in y.T)
        return jlr.Separate(posteriors, names=(), lead=_least_learnt_output(posteriors, x, y))

    def _fit_output(self, x: Any, y: np.ndarray, weight: np.ndarray) -> "jlr.Posterior":
        """Tune one output's model, add any intercept, and condition it. `weight` holds the sample weights, (n,)."""
        if not weight.any():
            raise ValueError("Expected a label with a positive sample_weight for each output; all weights are zero.")
        model = self._tune(x, y, weight)
        if self.fit_intercept:
            # The intercept is the first coefficient, and a prior precision of 0 makes its prior flat.
            n_features = model.basis(x[:1]).shape[1]
            alphas = np.append(0, np.full(n_features, float(model.alpha)))
            model = jlr.Model(Concat(Constant(), model.basis), alpha=alphas, beta=float(model.beta))
        return cast("jlr.Posterior", jlr.condition(model, x, y, sample_weight=weight))

    def _tune(self, x: Any, y: np.ndarray, weight: np.ndarray) -> "jlr.Model":
        """Return one output's model, with no intercept yet. Any widths are tuned first, then α and β again."""
        to_tune = [name for name in ("alpha", "beta") if name not in self.given]
        model = jlr.Model(self.basis, **self.given)
        if self.fit_intercept:
            y = y - np.average(y, axis=0, weights=weight)

        # While the widths are tuned, an ordinary constant feature stands in for the intercept.
        bases = [model.basis, Constant()] if self.fit_intercept else [model.basis]
        start = jlr.Model(Concat(*bases), **self.given)
        # A basis declares as "tuned" the dotted names of the parameters that `tune` trains by default.
        widths = [f"basis.{path}" for path in start.basis.declared_paths("tuned")] if self.tune_widths else []
        if widths:
            tuned = jlr.tune(start, x, y, sample_weight=weight, trainable=to_tune + widths).model
            without_constant = tuned.basis.bases[0]  # type: ignore[attr-defined]
            model = jlr.Model(without_constant, **self.given)
        return self._tune_precisions(model, x, y, weight, to_tune) if to_tune else model

    def _tune_precisions(
        self, model: "jlr.Model", x: Any, y: np.ndarray, weight: np.ndarray, to_tune: list[str]
    ) -> "jlr.Model":
        """Tune α, β or both, as `to_tune` names them. If there is an intercept, y must already be centred."""
        basis = model.basis
        row_factor = 1.0
        if self.fit_intercept:
            if np.count_nonzero(weight) == 1:
                raise ValueError("Cannot tune on 1 sample. Give more rows, or set alpha and beta.")
            # Integrating out a flat intercept centres the features, and reduces the number of rows from n to n − 1.
            # Here n is the total sample weight, which may be under 2, so `row_factor`, (n − 1) / n, has a floor of ½.
            slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(y), _SLICE_ROWS)]
            feature_means = sum(weight[rows] @ np.asarray(basis(x[rows])) for rows in slices) / weight.sum()
            basis = _Centred(basis, feature_means)
            row_factor = max(1 - 1 / float(weight.sum()), 0.5)
        # The evidence is ½ n log β plus terms in β · weight, up to a constant. So multiplying the sample weights by
        # `row_factor`, and dividing β by it, changes only n.
        start = jlr.Model(basis, alpha=model.alpha, beta=model.beta / row_factor)
        tuned = jlr.tune(start, x, y, sample_weight=weight * row_factor, trainable=to_tune).model
        return jlr.Model(model.basis, alpha=tuned.alpha, beta=tuned.beta * row_factor)


def default_basis(schema: Schema | None) -> Basis:
    """Return the inputs themselves, with a one-hot encoding in place of any categorical column."""
    if schema is None or not schema.categories:
        return Identity()
    codes = {column: np.array(schema.codes[column]) for column in schema.categories}
    # `Linear` gives each level the feature indicator − share. With shares of zero, a column's features add up to 1, so
    # they can stand in for an intercept.
    return Linear(levels=codes, shares={column: np.zeros(len(codes[column])) for column in codes})


def _least_learnt_output(posteriors: "Sequence[jlr.Posterior]", x: Any, y: np.ndarray) -> int:
    """Return the position of the output with the greatest ratio of mean latent variance to its labels' variance.

    The mean is over the first `_SLICE_ROWS` rows. A Separate's Variance and DOptimal criteria look at this output.
    """
    latent_variances = [np.mean(jlr.predict(posterior, x[:_SLICE_ROWS]).latent_variance) for posterior in posteriors]
    label_variances = np.nanvar(y, 0)
    return int(np.argmax(np.array(latent_variances) / np.where(label_variances > 0, label_variances, np.inf)))


class _Centred(Basis):
    """A basis's features less their means."""

    def __init__(self, basis: Basis, means: ArrayLike) -> None:
        self.basis, self.means = basis, means

    def features(self, x: jax.Array) -> jax.Array:
        return self.basis(x) - jnp.asarray(self.means, x.dtype)
