"""A basis, or feature map, is a callable φ from inputs (n, d) to features (n, m), for n rows.

A `Model` of a basis is the Bayesian linear regression y = φ(x)·w + noise. No intercept is added to the features.
"""

from ._additive import Fourier, Wavelet
from ._compose import Bent, Columns, Concat, Encoded, Filled, Rescaled, Transformed
from ._core import Basis, Constant, Identity
from ._factored import Factored
from ._function import Function, Gradient
from ._linear import Linear
from ._matern import Matern, SparseMatern
from ._nystrom import Nystrom
from ._polynomial import Legendre, Mixture, Polynomial
from ._radial import RBF, RandomFourier, place_centers

__all__ = [
    "RBF", "Basis", "Bent", "Columns", "Concat", "Constant", "Encoded", "Factored", "Filled", "Fourier", "Function",
    "Gradient", "Identity", "Legendre", "Linear", "Matern", "Mixture", "Nystrom", "Polynomial", "RandomFourier",
    "Rescaled", "SparseMatern", "Transformed", "Wavelet", "place_centers",
]  # fmt: skip
