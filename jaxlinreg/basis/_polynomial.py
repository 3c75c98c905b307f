"""Polynomials up to a total degree."""

import functools
import itertools
import math
from collections import Counter

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_count
from .._runtime.pytree import pytree, static
from ._core import Basis, check_feature_count

MAX_DEGREE = 256


@functools.lru_cache(maxsize=32)
def _factors(n_inputs: int, degree: int) -> np.ndarray:
    """For each term, the columns of the one-input table (order × n_inputs + input) whose product it is."""
    check_feature_count(math.comb(n_inputs + degree, degree), f"A polynomial of degree {degree} in {n_inputs} inputs")
    slots = max(1, min(n_inputs, degree))
    terms = []
    for total in range(degree + 1):
        for inputs in itertools.combinations_with_replacement(range(n_inputs), total):
            columns = [order * n_inputs + which for which, order in Counter(inputs).items()]
            terms.append(columns + [0] * (slots - len(columns)))
    return np.array(terms, dtype=np.int32).T


def _products(by_order: list[Array], degree: int) -> Array:
    table = jnp.concatenate(by_order[: degree + 1], axis=1)
    return functools.reduce(jnp.multiply, (table[:, columns] for columns in _factors(by_order[0].shape[1], degree)))


def _check_degree(degree: int) -> None:
    if as_count(degree, "degree") > MAX_DEGREE:
        raise ValueError(f"Got degree {degree:,}, with {degree + 1:,} features or more; the limit is {MAX_DEGREE}.")


@pytree
class Polynomial(Basis):
    """Every monomial up to the total degree, the constant first, in the order of scikit-learn's PolynomialFeatures.

    Args:
        degree: the highest total degree.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(self.degree)

    def features(self, x: Array) -> Array:
        return _products([jnp.ones_like(x)] + [x**order for order in range(1, self.degree + 1)], self.degree)


@pytree
class Legendre(Basis):
    """Polynomial's terms with each power xʲ replaced by the Legendre polynomial Pⱼ(x).

    They span the same functions and are far better conditioned on [−1, 1]. Outside it they grow like any polynomial.

    Args:
        degree: the highest total degree.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(self.degree)

    def features(self, x: Array) -> Array:
        by_order = [jnp.ones_like(x), x]
        for j in range(1, self.degree):
            by_order.append(((2 * j + 1) * x * by_order[j] - j * by_order[j - 1]) / (j + 1))
        return _products(by_order, self.degree)


@pytree
class Mixture(Basis):
    """Scheffé's polynomial for components with a fixed sum: each component, then the products of different ones.

    There is no constant and no square, since the sum makes them redundant.

    Args:
        degree: the most components in a product: 1 is linear, 2 quadratic, and 3 the special cubic.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(as_count(self.degree, "degree", 1))

    def features(self, x: Array) -> Array:
        d = x.shape[1]
        sizes = range(1, min(self.degree, x.shape[1]) + 1)
        check_feature_count(
            sum(math.comb(d, size) for size in sizes), f"A mixture model of degree {self.degree} in {d} components"
        )
        return jnp.concatenate(
            [x[:, np.array(list(itertools.combinations(range(d), size)))].prod(2) for size in sizes], axis=1
        )
