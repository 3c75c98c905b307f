"""This module screens a Space whose runs are too many to list, by an evolution strategy.

It starts with runs all over the space and near the best past ones. Each generation then mutates the runs that the
criterion ranks best, by ever smaller steps. So it treats continuous, stepped and conditional parameters alike, needs no
gradient, and only ever holds runs that satisfy the space's rules.

Arrays called `runs` are (n, parameters), and hold values, levels' codes, and NaN where a conditional parameter is
absent. Steps and distances are in *shares*, which are fractions of each parameter's range. `Rules.shares_of` turns
every parameter into a share, for mutation, and `Rules.at` turns them back. `as_shares` is for distances, and keeps the
levels' codes, so different levels are at least 1 apart. A *rank* is not an ordinal, but a number in the same order as
the criterion's score: higher is better.
"""

from collections.abc import Callable

import numpy as np

from ..._fit.constants import (
    AT_BOUND,
    CANDIDATES_PER_PICK,
    FULL_STEP_SHARE,
    GENERATIONS,
    JUMPS_PER_CHILD,
    LARGEST_STEP,
    LEAST_SEPARATION,
    LOG_STEP_FACTORS,
    MEAN_PARAMETERS_MOVED,
    MOST_STARTS,
    PARENTS,
    POPULATION,
    SHORTLIST_ROWS,
    START_LOG_STEPS,
    STEP_DECAY,
)
from ..._inference.beliefs import Belief
from ..._inference.precision import precision_for
from ..._spaces.rules import Rules, distinct_runs
from ..._spaces.shares import as_shares
from ...criteria import Criterion
from .ranker import Ranker


class EvolutionStrategy:
    """One search for the runs that a criterion ranks best, given some pending runs.

    encode(runs) must give the rows that the belief takes. The search draws its random numbers from `rng`.
    """

    def __init__(
        self,
        rules: Rules,
        encode: Callable[[np.ndarray], np.ndarray],
        belief: Belief,
        criterion: Criterion,
        pending: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.rules = rules
        self.encode = encode
        self.belief = belief
        self.criterion = criterion
        self.pending_shares = as_shares(rules, pending)
        self.rng = rng
        with precision_for(belief, criterion):
            # The run at the middle of every range shows the ranker what a row looks like.
            example = encode(rules.at(np.full((1, len(rules.parameters)), 0.5)))
            self.ranker = Ranker.of(belief, criterion, encode(pending), example)

    def evolve(self, past: np.ndarray, n_picks: int) -> np.ndarray:
        """Return every distinct run that was tried, best first. The search grows with `n_picks`.

        The best of the latest `past` runs, or of random runs if there are none, are the first parents.

        It also adapts `self.ranker` to the first candidates, so call `scores` only afterwards.
        """
        size = max(POPULATION, CANDIDATES_PER_PICK * n_picks)
        anywhere = self.rules.sample(size, self.rng)
        starts = past[-MOST_STARTS:] if len(past) else anywhere
        best_starts = starts[np.argsort(-self._ranks(starts))[:PARENTS]]
        parents = best_starts[self.rng.integers(len(best_starts), size=size)]
        # The step sizes are log-uniform. START_LOG_STEPS, like LOG_STEP_FACTORS below, is a (low, high) of log₁₀.
        nearby = self._mutate(parents, step_sizes=10 ** self.rng.uniform(*START_LOG_STEPS, size))
        runs = distinct_runs(np.concatenate([anywhere, nearby]))
        # A criterion may set its value to beat from the candidates, so it is shown some of both kinds.
        with precision_for(self.belief, self.criterion):
            self.ranker = self.ranker.adapted_to(self._batch(np.concatenate([anywhere[: POPULATION // 2], nearby])))
        ranks = self._ranks(runs)
        for generation in range(GENERATIONS):
            # The parents halve in number every second generation.
            n_parents = max(PARENTS >> (generation // 2), n_picks)
            parents = runs[np.argsort(-ranks)[:n_parents]]
            step_sizes = LARGEST_STEP * STEP_DECAY**generation * 10 ** self.rng.uniform(*LOG_STEP_FACTORS, size)
            children = self._mutate(parents[np.arange(size) % len(parents)], step_sizes)
            runs = np.concatenate([runs, children])
            ranks = np.concatenate([ranks, self._ranks(children)])
        return distinct_runs(runs[np.argsort(-ranks, kind="stable")])

    def scores(self, runs: np.ndarray) -> np.ndarray:
        """Return the criterion's scores of a few runs, of which there may be up to POPULATION."""
        with precision_for(self.belief, self.criterion):
            _, scores = self.ranker.ranks_and_scores(self._batch(runs))
        return scores[: len(runs)]

    def _batch(self, runs: np.ndarray) -> np.ndarray:
        """Return the encoded runs, repeated or cut to the one size that the ranker's program is compiled for."""
        return np.resize(self.encode(runs), (POPULATION, runs.shape[1]))

    def _ranks(self, runs: np.ndarray) -> np.ndarray:
        """Return the criterion's rank of each run, where higher is better, or −∞ for one too near a pending run."""
        batches = (self._batch(runs[start : start + POPULATION]) for start in range(0, len(runs), POPULATION))
        with precision_for(self.belief, self.criterion):
            ranks = [batch_ranks for batch_ranks, _ in map(self.ranker.ranks_and_scores, batches)]
        is_separated = _distances_to_nearest(as_shares(self.rules, runs), self.pending_shares) >= LEAST_SEPARATION
        return np.where(is_separated, np.concatenate([np.zeros(0), *ranks])[: len(runs)], -np.inf)

    def _mutate(self, parents: np.ndarray, step_sizes: np.ndarray) -> np.ndarray:
        """Return a mutated child of each parent. A child that violates the space's rules is repaired or dropped.

        `step_sizes`, (n,), are the standard deviations of the children's Gaussian steps, in shares.
        """
        shares = self.rules.shares_of(parents)
        n, d = shares.shape
        # A fraction FULL_STEP_SHARE of the children step in every numeric parameter, and the rest in only a few.
        chance_to_move = np.where(self.rng.random((n, 1)) < FULL_STEP_SHARE, 1, MEAN_PARAMETERS_MOVED / d)
        moves = (self.rng.random((n, d)) < chance_to_move) & ~self.rules.is_categorical
        shares += step_sizes[:, None] * self.rng.normal(size=(n, d)) * moves
        # Values very near a bound move onto it, or they would tie with the run that is on the bound.
        shares = np.select([shares < AT_BOUND, shares > 1 - AT_BOUND], [0, 1], shares)
        # Now and then a discrete parameter jumps to a random value. So does a parameter under an `at_most` rule, which
        # sets all but the largest few to zero, since a small step could never make it one of those.
        can_jump = np.array([parameter.count < np.inf for parameter in self.rules.parameters])
        can_jump[self.rules.sparsity.columns] = True
        jumps = can_jump & (self.rng.random((n, d)) < JUMPS_PER_CHILD / max(int(can_jump.sum()), 1))
        children = self.rules.at(np.where(jumps, self.rng.random((n, d)), shares))
        return self.rules.repair(children)


def separated_runs(rules: Rules, runs: np.ndarray, past: np.ndarray, pending: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` runs, or fewer, that repeat no past run, and are apart from pending runs and each other.

    Two runs are apart if they differ by at least LEAST_SEPARATION, in shares, in some parameter. If no run qualifies,
    return up to SHORTLIST_ROWS runs that do not repeat a pending run, whatever `count` is.
    """
    shares = as_shares(rules, runs)
    is_open = ~rules.mark_repeats(runs, past)
    is_open &= _distances_to_nearest(shares, as_shares(rules, pending)) >= LEAST_SEPARATION
    kept: list[int] = []
    while is_open.any() and len(kept) < count:
        kept.append(int(is_open.argmax()))
        is_open &= _distances_to_nearest(shares, shares[kept[-1], None]) >= LEAST_SEPARATION
    if kept:
        return runs[kept]
    return runs[~rules.mark_repeats(runs, pending)][:SHORTLIST_ROWS]


def _distances_to_nearest(shares: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return each row's Chebyshev distance (the largest difference in any column) from the nearest reference."""
    from scipy.spatial.distance import cdist  # It is slow to import.

    return cdist(shares, references, "chebyshev").min(1, initial=np.inf)
