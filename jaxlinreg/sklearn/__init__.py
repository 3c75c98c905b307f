"""Offer regression and classification as scikit-learn estimators. This package needs the `sklearn` extra.

Like every adapter, it uses only jaxlinreg's public API. Each call sets JAX's floating-point type to the estimator's
`dtype` for its own duration, and the estimators store and return NumPy arrays.
"""

from ._classifier import BayesianClassifier
from ._regressor import BayesianRegressor

__all__ = ["BayesianClassifier", "BayesianRegressor"]
