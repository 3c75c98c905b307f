"""Polynomial bases: monomials and Legendre polynomials up to a total degree, and Scheffé's models of mixtures.

Each term of `Polynomial` or `Legendre` is a product of univariate polynomials. The univariate polynomials are computed
once, as a table with a column for each order and each input, and every term multiplies a few columns of that table.
*Order* is the degree of a univariate polynomial, and *degree* is the sum of the orders in a term.
"""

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
def _factor_columns(n_inputs: int, degree: int) -> np.ndarray:
    """Return the columns of the table whose product is each term, (n_factors, n_terms).

    The polynomial of order p in input j is column p · n_inputs + j. A term with fewer than n_factors factors is padded
    with column 0, which is all ones.
    """
    check_feature_count(math.comb(n_inputs + degree, degree), f"A polynomial of degree {degree} in {n_inputs} inputs")
    n_factors = max(1, min(n_inputs, degree))
    terms = []
    for total in range(degree + 1):
        for inputs in itertools.combinations_with_replacement(range(n_inputs), total):
            columns = [order * n_inputs + j for j, order in Counter(inputs).items()]
            terms.append(columns + [0] * (n_factors - len(columns)))
    return np.array(terms, dtype=np.int32).T


def _product_terms(by_order: list[Array], degree: int) -> Array:
    """Return all terms up to the total degree, (n, n_terms). `by_order[p]` is each input's polynomial of order p."""
    n_inputs = by_order[0].shape[1]
    table = jnp.concatenate(by_order[: degree + 1], axis=1)
    return functools.reduce(jnp.multiply, (table[:, columns] for columns in _factor_columns(n_inputs, degree)))


def _check_degree(degree: int) -> None:
    """Raise unless the degree is an integer from 0 to `MAX_DEGREE`."""
    if as_count(degree, "degree") > MAX_DEGREE:
        raise ValueError(f"Got degree {degree:,}, with {degree + 1:,} features or more; the limit is {MAX_DEGREE}.")


@pytree
class Polynomial(Basis):
    """Polynomial features: every monomial ∏ⱼ xⱼ^pⱼ with Σⱼ pⱼ ≤ degree.

    The constant comes first, and the terms are arranged as in scikit-learn's PolynomialFeatures.

    Args:
        degree: the highest total degree.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(self.degree)

    def features(self, x: Array) -> Array:
        """Return the monomials at each row, in order of total degree."""
        by_order = [jnp.ones_like(x)] + [x**order for order in range(1, self.degree + 1)]
        return _product_terms(by_order, self.degree)


@pytree
class Legendre(Basis):
    """The terms of `Polynomial`, with each power xʲ replaced by the Legendre polynomial Pⱼ(x).

    They span the same functions and are far better conditioned on [−1, 1]. Outside that range they grow quickly.

    Args:
        degree: the highest total degree.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(self.degree)

    def features(self, x: Array) -> Array:
        """Return the products of Legendre polynomials at each row, in order of total degree."""
        by_order = [jnp.ones_like(x), x]
        for j in range(1, self.degree):
            # This is Bonnet's recursion: (j + 1) Pⱼ₊₁ = (2j + 1) x Pⱼ − j Pⱼ₋₁.
            by_order.append(((2 * j + 1) * x * by_order[j] - j * by_order[j - 1]) / (j + 1))
        return _product_terms(by_order, self.degree)


@pytree
class Mixture(Basis):
    """Scheffé's polynomial, for the components of a mixture, which have a fixed sum.

    The features are each xᵢ, then each xᵢxⱼ with i < j, and so on. There is no constant and no square, since the fixed
    sum makes them redundant.

    Args:
        degree: the largest number of components in a product: 1 is linear, 2 quadratic, and 3 the special cubic.
    """

    degree: int = static()

    def __post_init__(self) -> None:
        _check_degree(as_count(self.degree, "degree", minimum=1))

    def features(self, x: Array) -> Array:
        """Return the product of each set of up to `degree` distinct inputs, with the smallest sets first."""
        d = x.shape[1]
        sizes = range(1, min(self.degree, d) + 1)
        check_feature_count(
            sum(math.comb(d, size) for size in sizes), f"A mixture model of degree {self.degree} in {d} components"
        )
        products = []
        for size in sizes:
            subsets = np.array(list(itertools.combinations(range(d), size)))
            products.append(x[:, subsets].prod(2))
        return jnp.concatenate(products, axis=1)
