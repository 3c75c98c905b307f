"""Adjust runs to satisfy a Space's *sums*: its equality constraints of several terms, such as a mixture's total.

A random run would not satisfy a sum, so it is first projected onto the sums. The projection ignores the parameters'
bounds and steps, so the terms are then rounded to values that they can take. Each term in turn then makes up as much as
it can of the remaining shortfall. A *share* is a value's place in its parameter's range, from 0 to 1.
"""

from typing import NamedTuple

import numpy as np

from .parameters import Parameter, ends_of, nearest_in_columns, shares_in_columns


class Sums(NamedTuple):
    """The s equalities weights·run = totals.

    Attributes:
        weights: the coefficients, (s, d), where d counts the space's parameters.
        totals: (s,).
    """

    weights: np.ndarray
    totals: np.ndarray

    def restore(
        self, runs: np.ndarray, is_free: np.ndarray, parameters: list[Parameter], takes_any_value: np.ndarray
    ) -> np.ndarray:
        """Return nearby runs that satisfy the sums. A run may still fail to, if bounds or steps prevent it.

        Args:
            runs: each run's value of each parameter, (n, d). A categorical parameter's is the position of its level.
            is_free: which of those entries may be changed for the sake of a sum, (n, d).
            parameters: the d parameters.
            takes_any_value: which parameters can make up a total exactly, since no step or rounding prevents it, (d,).
        """
        if len(self.totals) == 0:
            return runs
        runs = self._project(runs, is_free)
        sums_per_parameter = np.count_nonzero(self.weights, axis=0)
        if sums_per_parameter.max() > 1:
            # Sums that share terms cannot be corrected one at a time. So round, and project again, moving only the
            # continuous terms that are strictly inside their ranges (0 < share < 1).
            runs = nearest_in_columns(parameters, runs)
            shares = shares_in_columns(parameters, runs)
            runs = self._project(runs, is_free & takes_any_value & (shares > 0) & (shares < 1))
        is_free = is_free.copy()
        for weights, total in zip(self.weights, self.totals, strict=True):
            columns = np.flatnonzero(weights)
            term_parameters = [parameters[column] for column in columns]
            runs[:, columns] = _restore_sum(
                runs[:, columns], is_free[:, columns], term_parameters, weights[columns], total
            )
            is_free[:, columns] = False  # Otherwise a later sum that shares a term would undo this one.
        return runs

    def _project(self, runs: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Change the free entries of each run by the least amount that satisfies the sums.

        With A the weights, b the totals and F = diag(is_free), a run x becomes x + FAᵀ(AFAᵀ)⁺(b − Ax).
        """
        lengths = np.linalg.norm(self.weights, axis=1)
        weights, totals = self.weights / lengths[:, None], self.totals / lengths
        grams = np.einsum("nd,ijd->nij", is_free.astype(float), weights[:, None] * weights)
        # AFAᵀ is singular if sums are dependent or have no free term. The cutoff drops what rounding leaves of a zero.
        inverses = np.linalg.pinv(grams, rcond=1e-12, hermitian=True)
        multipliers = np.einsum("nij,nj->ni", inverses, totals - runs @ weights.T)
        return runs + is_free * (multipliers @ weights)


def _restore_sum(
    terms: np.ndarray, is_free: np.ndarray, parameters: list[Parameter], weights: np.ndarray, total: float
) -> np.ndarray:
    """Round one sum's t terms, (n, t), to possible values, and add the shortfall to each free term in turn."""
    terms = nearest_in_columns(parameters, terms)
    low, high = np.array([ends_of(parameter) for parameter in parameters]).T
    # Terms that are inside their ranges go first, so that one at an end, such as 0, stays there if it can.
    for may_move in (is_free & (terms > low) & (terms < high), is_free):
        for position, parameter in enumerate(parameters):
            shortfall = total - terms @ weights
            moved = parameter.nearest(terms[:, position] + shortfall / weights[position])
            # A shortfall of a few float64 epsilons is only rounding error.
            is_short = np.abs(shortfall) > 1e-15 * (np.abs(terms) @ np.abs(weights))
            terms[:, position] = np.where(may_move[:, position] & is_short, moved, terms[:, position])
    # A term that only rounding error leaves above its lower bound, such as 1e-17 for 0, is set to that bound.
    return np.where(terms - low < 1e-14 * (high - low), low, terms)
