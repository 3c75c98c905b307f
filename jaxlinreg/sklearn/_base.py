"""What the estimators share: the floating-point type, the checks of inputs and labels, and selection.

Scikit-learn validates arrays of numbers and sparse matrices. A *table*, such as a data frame with text columns, is
checked and then passed on as it is, so that the posterior reads its columns by name and its levels as they are spelt.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

import jaxlinreg as jlr
from jaxlinreg.diagnostics import ColumnWarning, collecting
from jaxlinreg.tables import Schema

Belief = TypeVar("Belief")


class BayesianEstimator(BaseEstimator):
    """The base of the estimators, which keep a belief in `posterior_` once they are fitted."""

    dtype: DTypeLike
    posterior_: Any
    # This holds the names and the levels of the columns that were fitted, if they were a table.
    _schema: Schema | None

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that X may be sparse, and that y may have several outputs."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = True
        return tags

    def _in_dtype(self) -> Any:
        """Return a context in which JAX computes in the estimator's `dtype`."""
        if self.dtype not in ("float64", "float32", float, np.float64, np.float32):
            raise ValueError(f"Expected dtype 'float64' or 'float32'; got {self.dtype!r}.")
        return jax.enable_x64(np.dtype(self.dtype) == np.float64)

    def _learn_inputs(self, X: ArrayLike, needs_names: bool = True) -> Any:
        """Note the columns of X, which later inputs must have too, and return X checked.

        A frame of numbers becomes an array, unless `needs_names` says that the model may read its columns by name.
        """
        self._schema = _schema_of(X, needs_names)
        return self._validate(X, reset=True)

    def _check_inputs(self, X: ArrayLike) -> Any:
        """Return X, once it has been checked against the inputs that were fitted."""
        check_is_fitted(self, "posterior_")
        return self._validate(X, reset=False)

    def _validate(self, X: ArrayLike, reset: bool) -> Any:
        """Return X checked. With `reset`, scikit-learn records its columns, and otherwise compares them with those."""
        if self._schema is None:
            return validate_data(self, X, accept_sparse="csr", dtype=self.dtype, reset=reset)
        if isinstance(X, Mapping) and not issparse(X):
            raise TypeError("Scikit-learn takes no dict of columns as X. Make it a data frame.")
        validate_data(self, X, skip_check_array=True, reset=reset)
        with collecting(ColumnWarning):  # Discard warnings of unseen levels, since the posterior gives them too.
            check_array(self._schema.encode(X, "X"), accept_sparse="csr", input_name="X", estimator=self)
        return X

    def _check_labels(self, y: Any, dtype: DTypeLike | None, several_may_have_gaps: bool = False) -> np.ndarray:
        """Return the labels as a dense array, (n,) or (n, t). Scikit-learn pairs them with X's rows by position.

        With `several_may_have_gaps`, NaN is allowed for a missing label, but only if there are several outputs.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        labels = y.toarray() if issparse(y) else y
        labels = check_array(labels, dtype=dtype, ensure_2d=False, ensure_all_finite=False, input_name="y")
        may_have_gaps = several_may_have_gaps and labels.size > len(labels)
        assert_all_finite(labels, allow_nan=may_have_gaps, input_name="y")
        return labels

    def _select(self, belief: Any, pool: Any, k: int, pending: Any, **options: Any) -> np.ndarray:
        """Return the positions that `jaxlinreg.select` picks from a pool that has been checked."""
        pending = None if pending is None or np.shape(pending)[:1] == (0,) else self._check_inputs(pending)
        with self._in_dtype():
            return np.array(jlr.select(belief, pool, k, pending=pending, **options).indices)


def with_numpy_arrays(belief: Belief) -> Belief:
    """Return a belief whose arrays are NumPy's, which stay float64 through pickling whatever JAX's setting is then."""
    return jax.tree.map(np.array, belief)


def _schema_of(X: Any, needs_names: bool) -> Schema | None:
    """Return the schema of X, or None if nothing is lost by treating X as a matrix of numbers."""
    if issparse(X):
        return None
    if not (hasattr(X, "columns") or np.asarray(X).dtype.kind in "OUT"):  # These kinds are objects and strings.
        return None
    schema = Schema.of(X)
    # A column of embeddings is spread over several columns of the schema.
    is_matrix = not schema.categories and np.shape(X)[1:] == (len(schema.names),)
    # Names such as "0" and "1" are an array's positions, or a DataFrame's defaults.
    has_column_names = not all(name.isdecimal() for name in schema.names)
    if is_matrix and not (needs_names and has_column_names):
        return None
    return schema
