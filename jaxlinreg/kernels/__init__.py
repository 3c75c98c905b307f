"""Kernels: the covariance of a function's values at two inputs. They add and multiply, and go in a `Model`."""

from ._core import Features, Kernel, Product, Scaled, Sum
from ._standard import Composed, Gaps, Matern, Periodic, Tanimoto

__all__ = ["Composed", "Features", "Gaps", "Kernel", "Matern", "Periodic", "Product", "Scaled", "Sum", "Tanimoto"]
