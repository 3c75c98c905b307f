"""Bases: callables from inputs (n, d) to features (n, m). None adds a hidden intercept."""

from ._compose import Concat, Rescaled
from ._core import Basis, Constant, Identity
from ._function import Function, Gradient
from ._nystrom import Nystrom
from ._polynomial import Legendre, Mixture, Polynomial
from ._radial import RBF, RandomFourier, place_centers
from ._waves import Fourier, Wavelet

__all__ = [
    "RBF",
    "Basis",
    "Concat",
    "Constant",
    "Fourier",
    "Function",
    "Gradient",
    "Identity",
    "Legendre",
    "Mixture",
    "Nystrom",
    "Polynomial",
    "RandomFourier",
    "Rescaled",
    "Wavelet",
    "place_centers",
]
