"""Draw random samples of rows that change little when a row is appended, or is masked in or out."""

import numpy as np

# This is mixed into every seed. From a plain seed, the draws could be the very numbers that made the caller's rows.
# Its value is arbitrary.
_SEED_SALT = 0x9E3779B9


def stable_draws(n_rows: int, seed: int) -> np.ndarray:
    """Return a uniform random number for each row, which depends only on the seed and the row's position."""
    return np.random.default_rng([seed, _SEED_SALT]).random(n_rows)


def stable_sample(is_eligible: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return the positions of up to `size` random eligible rows, in random order.

    The sample is the eligible rows with the smallest `stable_draws`. So a change in one row's eligibility changes at
    most one row of the sample.
    """
    rows = np.flatnonzero(is_eligible)
    draws = stable_draws(len(is_eligible), seed)[rows]
    chosen = np.argpartition(draws, size - 1)[:size] if size < len(rows) else np.arange(len(rows))
    return rows[chosen[np.argsort(draws[chosen])]]


def place_within_group(groups: np.ndarray) -> np.ndarray:
    """Return, for each row, how many rows of its group come before it. Groups [5, 7, 5, 5] give [0, 0, 1, 2]."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
