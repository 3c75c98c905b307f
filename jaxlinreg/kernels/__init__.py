"""A kernel, or covariance function, gives the covariance k(a, b) of a function's values at two inputs.

Kernels add and multiply. A `Model` of a kernel is a Gaussian process.
"""

from ._core import Features, Kernel, Product, Scaled, Sum
from ._coregion import Coregion
from ._standard import Composed, Gaps, Matern, Periodic, RationalQuadratic, SquaredExponential, Tanimoto

__all__ = [
    "Composed", "Coregion", "Features", "Gaps", "Kernel", "Matern", "Periodic", "Product", "RationalQuadratic",
    "Scaled", "SquaredExponential", "Sum", "Tanimoto",
]  # fmt: skip
