"""Pick runs of a Space.

The model sees each number as a share of its range. A small or a finite job becomes a pool. Otherwise each pick starts
from runs all over the space and near the best past ones, and the best few are refined by an evolution strategy, which
treats continuous, stepped and conditional parameters alike, and only ever holds runs that keep the limits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from .._greedy.api import ranker
from .._regression.beliefs import Belief, Model, Separate
from .._runtime.inputs import as_array, default_float, round_count
from .._runtime.progress import stage, tick
from .._runtime.pytree import replace
from .._runtime.sources import Source
from .._runtime.types import ArrayLike, Table
from ..criteria import Criterion, Feasibility, Requirement
from ..tables import Schema
from .candidates import Chosen, centers_for_batch, learning_criterion
from .goal import LARGE_BATCH
from .in_pool import InPool
from .options import LOCAL, Options
from .parameters import Levels
from .rules import distinct, keys_of
from .shares import of_values
from .space import Space

MAX_RUNS = 4096
# A finite space with no more runs than this is listed whole.
_LISTED = 8192
_POOL_ROWS = 4096
_FIT_ROWS = 1024
# Runs are scored this many at a time, so that one program serves every step.
_BATCH = 512
_STARTS = 8
_GENERATIONS = 8
_AT_BOUND = 1e-4
# The runs of a batch differ by this share of some range, and by more while all that matters is to keep the limits.
_APART = 0.01
_APART_FOR_LIMITS = 0.1


class InSpace:
    has_costs = False

    def __init__(self, space: Space, k: int, seed: int, learn_by: str | None) -> None:
        if k > MAX_RUNS:
            raise ValueError(f"Asked for {k:,} runs of a Space; the limit is {MAX_RUNS:,}. For more, pass a pool.")
        self.rules = space._rules
        self.k = k
        self.seed = seed
        self.learn_by = learn_by
        self.rng = np.random.default_rng(seed)
        self.is_level = np.array([isinstance(kind, Levels) for kind in self.rules.kinds])
        # A category has two more codes: for a level that is not listed, and for a run that it is absent from.
        codes = [range(-2, kind.count) if isinstance(kind, Levels) else None for kind in self.rules.kinds]
        self.schema = Schema((), codes)
        self.made: dict[str, np.ndarray] = {}
        self.every_run = self.rules.every_run() if self.rules.size <= _LISTED else None
        if self.every_run is not None and k > len(self.every_run):
            raise ValueError(f"Asked for {k:,} distinct runs, but the space has only {len(self.every_run):,}.")

    @property
    def is_open(self) -> bool:
        return self.every_run is None

    def read(self, table: Table, name: str) -> np.ndarray:
        self.made[name] = self.rules.read(table, name)
        self.rng = np.random.default_rng([self.seed, len(self._done)])
        return self._inputs(self.made[name])

    def _inputs(self, held: np.ndarray) -> np.ndarray:
        return np.where(self.is_level, np.nan_to_num(held, nan=-2), self.rules.shares_of(held)).astype(default_float())

    @property
    def _done(self) -> np.ndarray:
        return np.concatenate([np.zeros((0, len(self.is_level))), *self.made.values()])

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        if self.every_run is not None:
            return self.rng.permutation(self.every_run)
        return self.rules.sample(_BATCH, self.rng)

    def for_learning(self) -> Self:
        return self

    def pool_for_fit(self) -> Source:
        """Runs all over the space come first. Past runs outside it get their share, since they set the scales too."""
        past = self.made.get("x", self._done[:0])
        outside = past[~self.rules.contains(past)]
        count = _FIT_ROWS * len(outside) // (len(past) + 4)
        rows = np.resize(self._sample, (_FIT_ROWS - count, past.shape[1])), np.resize(outside, (count, past.shape[1]))
        return Source(self._inputs(np.concatenate(rows)), "pool")

    def sized(self, options: Options, n_labels: int, is_search: bool) -> Options:
        """Always a kernel: a line would send every run to a corner. A search is asked often, so its model is small."""
        if not is_search:
            n_runs = n_labels + self.k
            return dataclasses.replace(options, n_centers=centers_for_batch(n_runs) or (512 if n_runs > 32 else 128))
        n_centers = min(round_count(n_labels + 8), 1024) if n_labels > 112 else 128
        return dataclasses.replace(options, n_centers=n_centers, n_tuned=256, prior=LOCAL)

    def contains(self, x: np.ndarray) -> np.ndarray:
        return self.rules.contains(self.made["x"])

    def _chosen(self, held: np.ndarray, scores: ArrayLike = ()) -> Chosen:
        if len(held) < self.k:
            raise ValueError(f"Asked for {self.k:,} distinct runs, but only {len(held):,} were found in the space.")
        unscored = np.full(len(held) - np.size(scores), np.nan)
        return Chosen(None, self.rules.as_dicts(held), self._inputs(held), np.append(unscored, scores))

    def _is_new(self, held: np.ndarray) -> np.ndarray:
        done = set(keys_of(self._done))
        return np.array([key not in done for key in keys_of(held)], bool)

    def _even_runs(self, count: int) -> np.ndarray:
        """Sobol's points, from where the runs so far would have left off."""
        from scipy.stats import qmc  # slow to import

        skipped = len(self._done)
        sequence = qmc.Sobol(len(self.is_level), seed=self.seed).random_base2((skipped + count).bit_length() + 2)
        return self.rules.sample(count, self.rng, sequence[skipped:])

    def spread(self, prior: Belief, criterion: Criterion, done: np.ndarray) -> Chosen:
        if self.rules.is_box and self.every_run is None and self.learn_by is None:
            runs = self._even_runs(self.k + len(done))
            return self._chosen(runs[np.argsort(~self._is_new(runs), kind="stable")][: self.k])
        return self.learn(prior, criterion, [], done)

    def to_learn(self, past: np.ndarray) -> Criterion:
        return learning_criterion(self.learn_by, past)

    def _among(self, runs: np.ndarray, pick: Callable[[InPool], Chosen]) -> Chosen:
        """Pick among these runs. Those that are done are picked only when too few are new."""
        is_new = self._is_new(runs)
        forced = runs[is_new] if is_new.sum() < self.k else runs[:0]
        k = min(self.k, len(runs)) - len(forced)
        mask = ~is_new if is_new.sum() < self.k else is_new
        if k == 0:
            return self._chosen(forced)
        chosen = pick(InPool.of(self._inputs(runs), self.schema, k, {"mask": mask}, None, None, self.rng))
        return self._chosen(np.concatenate([forced, runs[chosen.indices]]), chosen.scores)

    def learn(self, belief: Belief, criterion: Criterion, requiring: list[Requirement], pending: np.ndarray) -> Chosen:
        runs = self._even_runs(max(_POOL_ROWS, 4 * self.k)) if self.every_run is None else self.every_run
        return self._among(runs, lambda pool: pool.learn(belief, criterion, requiring, pending))

    def search(self, belief: Belief, criterion: Criterion, pending: np.ndarray) -> Chosen:
        def in_pool(pool: InPool) -> Chosen:
            return pool.search(belief, criterion, pending)

        if self.every_run is not None:
            return self._among(self.every_run, in_pool)
        search = _Search(self, belief, criterion, self.made.get("pending", self._done[:0]))
        if self.k > LARGE_BATCH:
            return self._among(search.pool(max(_POOL_ROWS, 4 * self.k)), in_pool)
        with stage("Picking", self.k):
            for _ in range(self.k):
                search.pick()
                tick()
        return self._chosen(search.waiting[len(pending) :], search.scores)

    def of_raw_inputs(self, belief: Belief) -> Belief:
        if isinstance(belief, Separate):
            return replace(belief, outputs=tuple(map(self.of_raw_inputs, belief.outputs)))
        if isinstance(belief, Model):
            return replace(belief, basis=of_values(belief.basis, self.rules))
        return replace(belief, model=self.of_raw_inputs(belief.model))


class _Search:
    """Picks one run after another. `waiting` are the pending runs and the picks so far."""

    def __init__(self, choices: InSpace, belief: Belief, criterion: Criterion, waiting: np.ndarray) -> None:
        self.choices = choices
        self.rules = choices.rules
        self.rng = choices.rng
        self.belief = belief
        self.criterion = criterion
        self.apart = _APART_FOR_LIMITS if isinstance(criterion, Feasibility) else _APART
        self.waiting = waiting
        self.scores: list[float] = []

    def _condition_on_waiting(self) -> None:
        pending = as_array(self.choices._inputs(self.waiting), "pending")
        like = as_array(self.choices._inputs(self.choices.made["x"][:1]), "x")
        self.ranker = ranker(self.belief, like, self.criterion, pending)

    def _ranks(self, held: np.ndarray) -> np.ndarray:
        inputs = self.choices._inputs(held)
        ranks = [np.zeros(0)]
        for start in range(0, len(held), _BATCH):
            ranks.append(np.asarray(self.ranker(np.resize(inputs[start : start + _BATCH], (_BATCH, held.shape[1])))))
        return np.concatenate(ranks)[: len(held)]

    def _merits(self, held: np.ndarray) -> np.ndarray:
        """The ranks, with runs that are too like a waiting one below all others, and repeats below those."""
        ranks = self._ranks(held).clip(-1e12, 1e12)
        gaps = np.abs(self.choices._inputs(held)[:, None] - self.choices._inputs(self.waiting[-64:])).max(2)
        is_crowded = (gaps < self.apart).any(1)
        taken = set(keys_of(self.waiting))
        is_taken = np.array([key in taken for key in keys_of(held)], bool)
        return ranks - 1e13 * is_crowded - 1e14 * ~self.choices._is_new(held) - 1e15 * is_taken

    def _near(self, parents: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """For each parent, a run that differs by about its reach, in all of the parameters or in a few."""
        shares = self.rules.shares_of(parents)
        n, d = shares.shape
        odds = np.where(self.rng.random((n, 1)) < 0.5, 1, 2 / d)
        shares += (
            reach[:, None] * self.rng.normal(size=(n, d)) * (self.rng.random((n, d)) < odds) * ~self.choices.is_level
        )
        # A run that is all but at a bound would tie with the one that is at it.
        shares = np.select([shares < _AT_BOUND, shares > 1 - _AT_BOUND], [0, 1], shares)
        is_discrete = np.array([kind.count < np.inf for kind in self.rules.kinds])
        jumps = is_discrete & (self.rng.random((n, d)) < 0.3 / max(is_discrete.sum(), 1))
        return self.rules.at(np.where(jumps, self.rng.random((n, d)), shares))

    def _first_runs(self, count: int) -> np.ndarray:
        """Runs all over the space, and as many near the past runs that rank best."""
        past = self.choices.made["x"][-4 * _BATCH :]
        leaders = past[np.argsort(-self._ranks(past))[:_STARTS]]
        parents = leaders[self.rng.integers(len(leaders), size=count)]
        near = self.rules.valid(self._near(parents, 10 ** self.rng.uniform(-2.5, -0.5, count)))
        return distinct(np.concatenate([self.rules.sample(count, self.rng), near]))

    def pool(self, count: int) -> np.ndarray:
        self._condition_on_waiting()
        runs = self._first_runs(count // 2)
        leaders = runs[np.argsort(-self._ranks(runs))[: count // 16]]
        near = self._near(np.repeat(leaders, 8, 0), np.full(8 * len(leaders), 0.05))
        return distinct(np.concatenate([runs, self.rules.valid(near)]))

    def pick(self) -> None:
        self._condition_on_waiting()
        runs = self._first_runs(_BATCH)
        merits = self._merits(runs)
        for generation in range(_GENERATIONS):
            best = np.argsort(-merits)[: max(_STARTS >> (generation // 2), 1)]
            runs, merits = runs[best], merits[best]
            reach = 0.2 * 0.6**generation * 10 ** self.rng.uniform(-1.5, 0, _BATCH - _STARTS)
            children = self.rules.valid(self._near(runs[np.arange(len(reach)) % len(runs)], reach))
            runs = np.concatenate([runs, children])
            merits = np.concatenate([merits, self._merits(children)])
        if merits.max() > -1e15 / 2:
            best = runs[merits.argmax(), None]
            # Each criterion of a small batch ranks by the logarithm of its score.
            self.scores.append(np.exp(self._ranks(best)[0]))
            self.waiting = np.concatenate([self.waiting, best])
