"""The classifier, which is `jaxlinreg.fit` with `classes=True`, and then `jaxlinreg.classify`.

From `BayesianEstimator`, `_learn_inputs` records X's columns on the estimator, and `_check_inputs` raises unless X has
those columns. Both return X in the form that the library takes. Inside `_in_dtype`, JAX computes in `self.dtype`.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, column_or_1d

import jaxlinreg as jlr
from jaxlinreg.criteria import Candidates, Criterion
from jaxlinreg.kernels import Kernel

from ._base import BayesianEstimator, with_numpy_arrays


class BayesianClassifier(ClassifierMixin, BayesianEstimator):
    """A Gaussian process regression on the classes' indicators, with calibrated probabilities.

    X may be an array, a sparse matrix or a data frame, whose text columns are categorical. y is a class for each row,
    (n,). Or it is a table of 0 and 1, (n, c), where a row may have any number of c classes (multi-label). Any other
    table, (n, t), has t outputs, which are fitted independently.

    Args:
        kernel: a `kernels.Kernel`, or any Model. The default is the model that `jaxlinreg.fit` chooses.
        dtype: "float64" or "float32".

    Attributes:
        classes_: the sorted classes, or for a multi-label y its columns' positions.
        posterior_: a Process, or a Posterior for a Model over a basis. With several outputs, this and `classes_` are
            lists with an entry for each.
    """

    def __init__(self, kernel: "Kernel | jlr.Model | None" = None, *, dtype: DTypeLike = "float64") -> None:
        self.kernel = kernel
        self.dtype = dtype

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that a row may have several classes."""
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Tune the hyperparameters, condition on the rows, and calibrate the probabilities."""
        labels = self._check_classes(y)
        is_multi_label = labels.ndim == 2 and labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all()
        with self._in_dtype():
            x, model = self._learn_inputs(X), self._model_for_fit()

            def fit_output(output_labels: np.ndarray) -> Any:
                # NumPy's arrays stay float64 through pickling, whatever JAX's setting is then.
                return with_numpy_arrays(jlr.fit(x, output_labels, model=model, classes=True))

            self.classes_: Any
            if labels.ndim == 1 or is_multi_label:
                self.posterior_ = fit_output(labels)
                self.classes_ = np.arange(labels.shape[1]) if is_multi_label else np.unique(labels)
            else:
                self.posterior_ = [fit_output(column) for column in labels.T]
                self.classes_ = [np.unique(column) for column in labels.T]
        self._label_dtype, self._label_shape = labels.dtype, labels.shape[1:]
        return self

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: Any = None) -> Self:
        """Update the posterior exactly with more rows. The first call is `fit`, and later calls tune nothing.

        The first call needs a row of every class. If `classes` is given, it is checked against `classes_`.
        """
        if hasattr(self, "posterior_"):
            self._require_classes(classes)
            self._condition(self._check_inputs(X), self._check_like_fitted(y))
            return self
        self.fit(X, y)
        try:
            self._require_classes(classes)
        except ValueError:
            del self.posterior_, self.classes_  # The caller's next try must be a first call again.
            raise
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's most probable class, in the form of y."""
        labels = [np.array(classified.label, self._label_dtype) for classified in self._classify(X)]
        return np.column_stack(labels) if self._has_several_outputs else labels[0]

    def predict_proba(self, X: ArrayLike) -> np.ndarray | list[np.ndarray]:
        """Return the probability of each of the c `classes_`, (n, c), or with several outputs a list of those."""
        probabilities = [np.array(classified.probabilities, self.dtype) for classified in self._classify(X)]
        return probabilities if self._has_several_outputs else probabilities[0]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy, which is the share of rows whose every label is predicted correctly."""
        predicted = self.predict(X)
        if not self._has_several_outputs:
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        # Scikit-learn's accuracy takes no table of classes.
        labels = self._check_like_fitted(y)
        check_consistent_length(labels, predicted)
        is_correct = (labels == predicted).all(1)
        return float(accuracy_score(np.ones_like(is_correct), is_correct, sample_weight=sample_weight))

    def select(self, X: ArrayLike, k: int, *, pending: ArrayLike | None = None, **options: Any) -> np.ndarray:
        """Return the positions of the k rows of X to label next. The options are those of `jaxlinreg.select`.

        X is the pool (candidate set), and `pending` holds rows that were picked before, but have no labels yet. The
        default criterion picks rows whose class is unsure, and which differ from each other. With several outputs, the
        picks are for the output whose classes are least sure in the pool.
        """
        pool = self._check_inputs(X)
        belief = self.posterior_
        if self._has_several_outputs:
            with self._in_dtype():
                belief = max(self.posterior_, key=lambda output: float(_doubt(jlr.classify(output, pool)).mean()))
        return self._select(belief, pool, k, pending, **{"criterion": _UnsureClass(), **options})

    @property
    def _has_several_outputs(self) -> bool:
        return isinstance(self.posterior_, list)

    def _model_for_fit(self) -> "jlr.Model | str":
        """Return what to pass to `jaxlinreg.fit` as its model."""
        if self.kernel is None:
            return "smooth"  # This names the default model of `fit`.
        if isinstance(self.kernel, jlr.Model):
            return self.kernel
        return jlr.Model(kernel=self.kernel)

    def _check_classes(self, y: ArrayLike) -> np.ndarray:
        """Return the labels, (n,) or (n, t) with t > 1. Raise if they are continuous values, and not classes."""
        labels = self._check_labels(y, dtype=None)
        if labels.shape[1:] == (1,):
            labels = column_or_1d(labels, warn=True)
        # A frame may have text in one column and numbers in another. As a list, each column has its own type again.
        for column in [labels] if labels.ndim == 1 else labels.T.tolist():
            check_classification_targets(column)
        return labels

    def _check_like_fitted(self, y: ArrayLike) -> np.ndarray:
        """Return the labels, and raise unless they have as many columns as those that were fitted."""
        labels = self._check_classes(y)
        if labels.shape[1:] != self._label_shape:
            raise ValueError(f"Expected y of shape {(len(labels), *self._label_shape)}, as in fit; got {labels.shape}.")
        return labels

    def _require_classes(self, classes: Any) -> None:
        """Raise if classes are given, and are not those that were fitted."""
        if classes is None:
            return
        pairs = zip(classes, self.classes_, strict=True) if self._has_several_outputs else [(classes, self.classes_)]
        for given, fitted in pairs:
            if not np.array_equal(np.unique(given), fitted):
                raise ValueError(
                    f"Expected the classes of the first call's labels, {fitted.tolist()}; got "
                    f"{np.unique(given).tolist()}. That call needs a row of every class."
                )

    def _condition(self, x: Any, labels: np.ndarray) -> None:
        """Update `posterior_` with checked rows."""
        with self._in_dtype():
            if self._has_several_outputs:
                pairs = zip(self.posterior_, labels.T, strict=True)
                self.posterior_ = [with_numpy_arrays(jlr.condition(belief, x, column)) for belief, column in pairs]
            else:
                self.posterior_ = with_numpy_arrays(jlr.condition(self.posterior_, x, labels))

    def _classify(self, X: ArrayLike) -> "list[jlr.Classified]":
        """Return what `jaxlinreg.classify` gives for each output."""
        x = self._check_inputs(X)
        beliefs = self.posterior_ if self._has_several_outputs else [self.posterior_]
        with self._in_dtype():
            return [jlr.classify(belief, x) for belief in beliefs]


class _UnsureClass(Criterion):
    """The latent variance times the doubt about the class. A pick lowers the variance near it, so the picks differ."""

    # A pick never raises a score, so selection need not score every row again after each pick.
    scores_can_rise = False

    def describe(self, belief: Any, x: jax.Array) -> jax.Array:
        """Return each row's doubt, which `score` gets as `rows.details`. Picks do not change it."""
        return _doubt(jlr.classify(belief, x))

    def score(self, rows: Candidates) -> jax.Array:
        """Return each row's latent variance, given the picks so far, times its doubt."""
        return rows.variance * rows.details


def _doubt(classified: "jlr.Classified") -> jax.Array:
    """Return 1 − margin for each row, (n,). The margin is the gap between its two likeliest classes' probabilities.

    In a multi-label task, each class competes with its own absence, and the row's least margin counts.
    """
    probabilities = jnp.asarray(classified.probabilities)
    is_multi_label = classified.label.ndim == 2
    if is_multi_label:
        return 1 - jnp.abs(2 * probabilities - 1).min(1)
    if probabilities.shape[1] == 1:  # With one class so far, every row is as likely to be of another.
        return jnp.ones(len(probabilities), probabilities.dtype)
    two_greatest, _ = jax.lax.top_k(probabilities, 2)
    first, second = two_greatest.T
    return 1 - (first - second)
