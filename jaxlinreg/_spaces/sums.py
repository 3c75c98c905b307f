"""Move runs onto a Space's equalities of several terms, such as a mixture's total, which no random run would keep.

A run is first projected onto the sums. That ignores the parameters' bounds and steps, so it is then moved to values
that they can take, and whatever a sum lacks after that is given to its terms in turn.
"""

from typing import NamedTuple

import numpy as np

from .parameters import Parameter, ends_of, nearest_in_columns, shares_in_columns


class Sums(NamedTuple):
    """The s equalities weights·run = totals.

    Attributes:
        weights: (s, d), where d counts the space's parameters.
        totals: (s,).
    """

    weights: np.ndarray
    totals: np.ndarray

    def restore(
        self, runs: np.ndarray, is_free: np.ndarray, kinds: list[Parameter], takes_any_value: np.ndarray
    ) -> np.ndarray:
        """Return runs near these that keep the sums. Some may still miss one, if their terms have no room.

        Args:
            runs: the parameters' numbers, (n, d).
            is_free: which of those entries may be changed for the sake of a sum, (n, d).
            kinds: the d parameters.
            takes_any_value: which parameters have neither steps nor a coarse rounding, (d,).
        """
        if len(self.totals) == 0:
            return runs
        runs = self._project(runs, is_free)
        if np.count_nonzero(self.weights, axis=0).max() > 1:
            # Sums that share terms cannot each make up for steps and bounds in turn, so they do it together.
            runs = nearest_in_columns(kinds, runs)
            shares = shares_in_columns(kinds, runs)
            runs = self._project(runs, is_free & takes_any_value & (shares > 0) & (shares < 1))
        is_free = is_free.copy()
        for weights, total in zip(self.weights, self.totals, strict=True):
            columns = np.flatnonzero(weights)
            term_kinds = [kinds[column] for column in columns]
            runs[:, columns] = _restore_sum(runs[:, columns], is_free[:, columns], term_kinds, weights[columns], total)
            is_free[:, columns] = False  # Otherwise a later sum that shares a term would undo this one.
        return runs

    def _project(self, runs: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Change the free entries of each run by the least amount that keeps the sums.

        With A the weights, b the totals and F = diag(is_free), a run x becomes x + FAᵀ(AFAᵀ)⁺(b − Ax).
        """
        lengths = np.linalg.norm(self.weights, axis=1)
        weights, totals = self.weights / lengths[:, None], self.totals / lengths
        grams = np.einsum("nd,ijd->nij", is_free.astype(float), weights[:, None] * weights)
        multipliers = np.einsum("nij,nj->ni", np.linalg.pinv(grams, 1e-12, hermitian=True), totals - runs @ weights.T)
        return runs + is_free * (multipliers @ weights)


def _restore_sum(
    terms: np.ndarray, is_free: np.ndarray, kinds: list[Parameter], weights: np.ndarray, total: float
) -> np.ndarray:
    """Move one sum's t terms, (n, t), to values that they can take, and give what it then lacks to each in turn."""
    terms = nearest_in_columns(kinds, terms)
    low, high = np.array([ends_of(kind) for kind in kinds]).T
    # Terms that are inside their ranges go first, so that one at an end, such as 0, stays there if it can.
    for may_move in (is_free & (terms > low) & (terms < high), is_free):
        for position, kind in enumerate(kinds):
            shortfall = total - terms @ weights
            moved = kind.nearest(terms[:, position] + shortfall / weights[position])
            is_short = np.abs(shortfall) > 1e-15 * (np.abs(terms) @ np.abs(weights))
            terms[:, position] = np.where(may_move[:, position] & is_short, moved, terms[:, position])
    # A trace that rounding left above the low end is no real amount.
    return np.where(terms - low < 1e-14 * (high - low), low, terms)
