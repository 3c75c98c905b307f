"""Pick runs of a Space.

The model sees each number as a share of its range. A space that can be listed becomes a pool. Otherwise an evolution
strategy makes one, of runs all over the space and near the best so far. It treats continuous, stepped and conditional
parameters alike, and only ever holds runs that keep the space's rules.
"""

import copy
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ..._arrays.inputs import default_float, erased_column
from ..._fit.constants import (
    APART,
    AT_BOUND,
    GENERATIONS,
    MAX_RUNS,
    PARENTS,
    POPULATION,
    SHORTLIST_ROWS,
    SPACE_SAMPLE_ROWS,
)
from ..._fit.fitted_output import FittedOutput
from ..._inference.model import noting_float64_columns
from ..._inference.precision import precision_for
from ..._preprocessing.inputs import Extent, PoolSummary
from ..._runtime.errors import ColumnWarning, collecting
from ..._runtime.progress import stage, tick
from ..._runtime.types import Table
from ..._spaces.parameters import Levels
from ..._spaces.rules import Rules, distinct
from ..._spaces.shares import ABSENT, as_logs, as_shares, as_values, of_values
from ..._spaces.space import Space
from ...criteria import Criterion
from ...tables import Schema
from ..acquisition import Acquisition, sampled_targets
from ..screening.ranker import Ranker
from .domain import Picked
from .pool import InPool


class InSpace:
    """The model takes each number as a share of its range, or else as its value, or on a log range its logarithm."""

    def __init__(self, space: Space, k: int, seed: int, takes_shares: bool) -> None:
        if k > MAX_RUNS:
            raise ValueError(f"Asked for {k:,} runs of a Space; the limit is {MAX_RUNS:,}. For more, pass a pool.")
        self.rules = space._rules
        self.k = k
        self.takes_shares = takes_shares
        self.takes_logs = not takes_shares
        self.dtype = default_float()
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        # A category has two more codes: for a level that is not listed, and for a run that it is absent from.
        codes = [range(ABSENT, kind.count) if isinstance(kind, Levels) else None for kind in self.rules.kinds]
        self.schema = Schema((), codes)
        self.made = dict.fromkeys(("x", "pending"), np.zeros((0, len(codes))))
        self.targets = self.made["x"]
        self.every_run = self.rules.every_run
        if k > self.count:
            raise ValueError(f"Asked for {k:,} distinct runs, but the space has only {self.count:,}.")

    @property
    def count(self) -> float:
        return math.inf if self.every_run is None else len(self.every_run)

    def encoded(self, runs: np.ndarray) -> np.ndarray:
        if self.takes_shares:
            return as_shares(self.rules, runs).astype(self.dtype)
        return as_logs(self.rules, runs) if self.takes_logs else as_values(self.rules, runs)

    def read(self, table: Table, name: str) -> np.ndarray:
        """The tables called "x" and "pending" hold runs that are made."""
        runs = self.rules.read(table, name)
        self.rules.warn_of_unlisted(runs, table, name)
        if name in self.made:
            self.made[name] = runs
            self.rng = np.random.default_rng([self.seed, len(self._done)])
        if name == "targets":
            self.targets = runs[sampled_targets(len(runs), self.seed)]
        return self.encoded(runs)

    @property
    def _done(self) -> np.ndarray:
        return np.concatenate(list(self.made.values()))

    def summary(self) -> PoolSummary:
        """The sample is the same in every round, or chance would change the model's terms and compile it again."""
        rng = np.random.default_rng(self.seed)
        sample = (
            self.rules.sample(SPACE_SAMPLE_ROWS, rng) if self.every_run is None else rng.permutation(self.every_run)
        )
        x = self.encoded(np.resize(sample, (SPACE_SAMPLE_ROWS, sample.shape[1])))
        if self.takes_shares and len(past := self.encoded(self.made["x"])):
            # Where a space was narrowed after the first runs, the model's scales must span those too.
            low, high = np.quantile(past, [0.1, 0.9], axis=0)
            low, high = np.minimum(low, 0), np.maximum(high, 1)
            x = np.where(self.rules.is_level, x, low + (high - low) * x).astype(x.dtype)
        return PoolSummary(x, Extent.of(x), len(x))

    def contains(self, x: np.ndarray) -> np.ndarray:
        return self.rules.contains(self.made["x"])

    def past_run(self, row: int) -> dict[str, Any]:
        return self.rules.as_dicts(self.made["x"][row, None])[0]

    def pick(self, choice: Acquisition, pending: np.ndarray) -> Picked:
        pending = self.encoded(self.made["pending"])
        if self.every_run is not None:
            runs, scores = self._among(self.every_run, choice, self.k, pending)
        elif choice.strategy.shortlist == "evolved":
            runs, scores = self._searched(choice)
        elif choice.strategy.criterion == "spread" and self.rules.is_box:
            runs = self._even_runs(self.k + len(self._done))
            runs = runs[np.argsort(self.rules.repeats(runs, self._done), kind="stable")][: self.k]
            scores = np.full(len(runs), np.nan)
        else:
            runs, scores = self._among(self._even_runs(max(SHORTLIST_ROWS, 4 * self.k)), choice, self.k, pending)
        if len(runs) < self.k:
            raise ValueError(f"Asked for {self.k:,} distinct runs, but only {len(runs):,} were found in the space.")
        return Picked(None, self.rules.as_dicts(runs), self.encoded(runs), scores)

    def _even_runs(self, count: int) -> np.ndarray:
        """Sobol's points, from where the runs so far would have left off."""
        from scipy.stats import qmc  # slow to import

        skipped = len(self._done)
        sequence = qmc.Sobol(len(self.rules.kinds), seed=self.seed).random_base2((skipped + count).bit_length() + 2)
        return self.rules.sample(count, self.rng, sequence[skipped:])

    def _among(
        self, runs: np.ndarray, choice: Acquisition, k: int, pending: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Picks from these runs, and their scores. Those that are done are picked only when too few are new."""
        is_new = ~self.rules.repeats(runs, self._done)
        forced = runs[is_new] if is_new.sum() < k else runs[:0]
        indices = np.zeros(0, int)
        scores = np.zeros(0)
        if count := min(k, len(runs)) - len(forced):
            mask = ~is_new if is_new.sum() < k else is_new
            pool = InPool.of(self.encoded(runs), self.schema, count, self.seed, mask=mask)
            indices, scores, _ = pool.positions(choice, pending)
        return np.concatenate([forced, runs[indices]]), np.append(np.full(len(forced), np.nan), scores)

    def _searched(self, choice: Acquisition) -> tuple[np.ndarray, np.ndarray]:
        """The first few picks each get a search of their own, and later ones share one."""
        choice = choice.near(choice.contenders).expecting_the_worst()
        criterion = choice.criterion()
        picks = self.made["x"][:0]
        scores = np.zeros(0)
        with stage("Picking", self.k):
            while len(picks) < self.k:
                waiting = np.concatenate([self.made["pending"], picks])
                count = max(len(picks) // 4, 1)
                evolution = _Evolution(self, choice, criterion, waiting)
                runs = evolution.runs(self.made["x"], count)
                runs = _apart(self.rules, runs, waiting, self.rules.repeats(runs, self.made["x"]), 8 * count)
                if len(runs) == 0:
                    break
                if count == 1:  # they are in order already
                    found, own = runs[:1], evolution.score(runs[:1])
                else:
                    found, own = self._among(runs, choice, min(count, self.k - len(picks)), self.encoded(waiting))
                picks = np.concatenate([picks, found])
                scores = np.append(scores, own)
                tick(len(picks))
        return picks, scores

    def for_the_caller(self, choice: Acquisition) -> tuple[Acquisition, "InSpace"]:
        domain = copy.copy(self)
        domain.takes_shares = domain.takes_logs = False
        schema = choice.outputs[0].model._component.input_schema
        if schema is not None and schema.names and not self.takes_logs:  # it reads them already
            return choice, domain
        shares, values = self.encoded(self.made["x"]), domain.encoded(self.made["x"])
        positions = {row.tobytes(): number for number, row in enumerate(shares)}

        def as_given(x: np.ndarray) -> np.ndarray:
            return values[[positions[row.tobytes()] for row in x]]

        def of_runs(output: FittedOutput) -> FittedOutput:
            output = dataclasses.replace(output, x=as_given(output.x))
            output = output.widened() if erased_column(values) else output
            output = output.reading(lambda basis: of_values(basis, self.rules, self.takes_shares, self.takes_logs))
            if output.model._result_dtype:
                with precision_for(output.model):
                    output = output.with_model(noting_float64_columns(output.model, values))
            with collecting(ColumnWarning):  # `read` has warned of unlisted levels, by their names
                return output.given(output.factored_rows)

        wanted = None if choice.wanted is None else domain.encoded(self.targets)
        return dataclasses.replace(
            choice.with_outputs(of_runs), contenders=as_given(choice.contenders), wanted=wanted
        ), domain


def _gaps(x: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each encoded run to the nearest of the others, in the parameter where they differ most."""
    from scipy.spatial.distance import cdist  # slow to import

    return cdist(x, others, "chebyshev").min(1, initial=np.inf)


def _apart(rules: Rules, runs: np.ndarray, waiting: np.ndarray, is_done: np.ndarray, count: int) -> np.ndarray:
    """The first few new runs that are apart from those that wait and from each other, or else any that do not wait."""
    x = as_shares(rules, runs)
    is_open = ~is_done & (_gaps(x, as_shares(rules, waiting)) >= APART)
    kept: list[int] = []
    while is_open.any() and len(kept) < count:
        kept.append(int(is_open.argmax()))
        is_open &= _gaps(x, x[kept[-1], None]) >= APART
    return runs[kept] if kept else runs[~rules.repeats(runs, waiting)][:SHORTLIST_ROWS]


class _Evolution:
    """A search for the runs that rank best, given those that wait."""

    def __init__(self, space: InSpace, choice: Acquisition, criterion: Criterion, waiting: np.ndarray) -> None:
        self.space = space
        self.rules = space.rules
        self.rng = space.rng
        self.waiting = as_shares(self.rules, waiting)
        self.precision = functools.partial(precision_for, choice.belief, criterion)
        with self.precision():
            like = space.encoded(self.rules.at(np.full((1, len(self.rules.kinds)), 0.5)))
            self.ranker = Ranker.of(choice.belief, criterion, space.encoded(waiting), like)

    def _batch(self, runs: np.ndarray) -> np.ndarray:
        return np.resize(self.space.encoded(runs), (POPULATION, runs.shape[1]))

    def _ranks(self, runs: np.ndarray) -> np.ndarray:
        """Runs that are too like one that waits come last."""
        batches = (self._batch(runs[start : start + POPULATION]) for start in range(0, len(runs), POPULATION))
        with self.precision():
            ranks = [self.ranker.ranks_and_scores(batch)[0] for batch in batches]
        is_apart = _gaps(as_shares(self.rules, runs), self.waiting) >= APART
        return np.where(is_apart, np.concatenate([[], *ranks])[: len(runs)], -np.inf)

    def score(self, runs: np.ndarray) -> np.ndarray:
        with self.precision():
            return self.ranker.ranks_and_scores(self._batch(runs))[1][: len(runs)]

    def _near(self, parents: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Valid runs that differ from their parents by about their reach, in all of the parameters or in a few."""
        shares = self.rules.shares_of(parents)
        n, d = shares.shape
        odds = np.where(self.rng.random((n, 1)) < 0.5, 1, 2 / d)
        moves = (self.rng.random((n, d)) < odds) & ~self.rules.is_level
        shares += reach[:, None] * self.rng.normal(size=(n, d)) * moves
        # A run that is all but at a bound would tie with the one that is at it.
        shares = np.select([shares < AT_BOUND, shares > 1 - AT_BOUND], [0, 1], shares)
        is_discrete = np.array([kind.count < np.inf for kind in self.rules.kinds])
        is_discrete[self.rules.sparse.columns] = True  # a small move could never bring an ingredient in
        jumps = is_discrete & (self.rng.random((n, d)) < 0.3 / max(int(is_discrete.sum()), 1))
        return self.rules.valid(self.rules.at(np.where(jumps, self.rng.random((n, d)), shares)))

    def runs(self, past: np.ndarray, count: int) -> np.ndarray:
        """Every run that was tried, from the best. There are enough for this many picks."""
        size = max(POPULATION, 4 * count)
        anywhere = self.rules.sample(size, self.rng)
        past = past[-4 * POPULATION :] if len(past) else anywhere
        leaders = past[np.argsort(-self._ranks(past))[:PARENTS]]
        near = self._near(leaders[self.rng.integers(len(leaders), size=size)], 10 ** self.rng.uniform(-2.5, -0.5, size))
        runs = distinct(np.concatenate([anywhere, near]))
        with self.precision():
            self.ranker = self.ranker.among(self._batch(np.concatenate([anywhere[: POPULATION // 2], near])))
        ranks = self._ranks(runs)
        for generation in range(GENERATIONS):
            parents = runs[np.argsort(-ranks)[: max(PARENTS >> (generation // 2), count)]]
            reach = 0.2 * 0.6**generation * 10 ** self.rng.uniform(-1.5, 0, size)
            children = self._near(parents[np.arange(size) % len(parents)], reach)
            runs = np.concatenate([runs, children])
            ranks = np.concatenate([ranks, self._ranks(children)])
        return distinct(runs[np.argsort(-ranks, kind="stable")])
