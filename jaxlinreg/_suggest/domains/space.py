"""This module picks runs of a Space, by making a pool of its runs and selecting from that.

A space that can be listed is its own pool. Otherwise a *search*, which seeks the best label, gets its pool from an
evolution strategy, and any other aim gets it from a Sobol sequence. An `Acquisition` holds the conditioned models (each
a `FittedOutput`), and makes the criterion that picks go by.

Arrays called `runs` hold a Space's runs as its `Rules` do: (n, parameters), with a code for each level and NaN for a
parameter that is absent. A model takes them *encoded*, with no NaN, and with each number in one of three forms:

- as a *share*, its position in its range from 0 to 1, for the library's models;
- as its value, or on a log range as its logarithm, for a Model that the caller gave;
- always as its value, once `with_callers_inputs` has moved the conversion inside the model.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._arrays.inputs import default_float, erased_column
from ..._fit.constants import (
    CANDIDATES_PER_PICK,
    EVOLVED_PER_PICK,
    MAX_RUNS,
    PICKS_PER_NEW_PICK,
    SHORTLIST_ROWS,
    SPACE_SAMPLE_ROWS,
    SPANNED_QUANTILES,
)
from ..._fit.fitted_output import FittedOutput
from ..._inference.model import Model, with_columns_resolved, with_float64_columns_noted, with_parts_wrapped
from ..._inference.precision import precision_for
from ..._preprocessing.inputs import Extent, PoolSummary
from ..._runtime.errors import ColumnWarning, collecting
from ..._runtime.progress import stage, tick
from ..._runtime.types import Table
from ..._spaces.parameters import Levels
from ..._spaces.shares import ABSENT, as_logs, as_shares, as_values, reading_runs, with_logs_undone
from ..._spaces.space import Space
from ...tables import Schema
from ..acquisition import Acquisition
from ..screening.evolution import EvolutionStrategy, separated_runs
from .domain import Picked, sample_of_targets
from .pool import PoolDomain


class SpaceDomain:
    """A Space, as a `Domain`: the candidates that `suggest` picks among. That protocol fixes the methods' arguments.

    Attributes:
        rules: the Space's parameters and constraints.
        k: the number of picks.
        model_takes_shares: whether the model is tuned on shares, as opposed to values and their logarithms.
        dtype: the floating type of shares.
        seed: the seed of the Sobol sequence and of the samples, which does not depend on the runs so far.
        schema: the schema of the encoded runs. It has no column names.
        past: the past runs.
        pending: the pending runs.
        targets: the caller's targets that are used, once `read_targets` has read them.
        rng: the source of all the random candidates.
    """

    def __init__(
        self, space: Space, past: Table | None, pending: Table | None, k: int, seed: int, model_takes_shares: bool
    ) -> None:
        if k > MAX_RUNS:
            raise ValueError(f"Asked for {k:,} runs of a Space; the limit is {MAX_RUNS:,}. For more, pass a pool.")
        self.rules = space._rules
        self.k = k
        self.model_takes_shares = model_takes_shares
        self.dtype = default_float()
        self.seed = seed
        # A categorical parameter has two more codes: for a level that the Space does not list, and for a run that lacks
        # the parameter. Both are negative, and ABSENT is the lower.
        codes = [range(ABSENT, kind.count) if isinstance(kind, Levels) else None for kind in self.rules.parameters]
        self.schema = Schema(names=(), levels=codes)
        if k > self.n_candidates:
            raise ValueError(f"Asked for {k:,} distinct runs, but the space has only {self.n_candidates:,}.")
        no_runs = np.zeros((0, len(codes)))
        self.past = no_runs if past is None else self._read_runs(past, "x")
        self.pending = no_runs if pending is None else self._read_runs(pending, "pending")
        self.targets = no_runs
        # The number of runs so far enters the seed, so each round gets new random numbers even with the same key.
        is_first_round = past is None and pending is None
        self.rng = np.random.default_rng(seed if is_first_round else [seed, len(self._past_and_pending)])

    @property
    def n_candidates(self) -> float:
        """Return how many runs the Space has, or infinity if they are too many to list."""
        return math.inf if self.rules.every_run is None else len(self.rules.every_run)

    @property
    def _past_and_pending(self) -> np.ndarray:
        return np.concatenate([self.past, self.pending])

    # Reading and encoding

    def _read_runs(self, table: Table, name: str) -> np.ndarray:
        runs = self.rules.read(table, name)
        self.rules.warn_of_unlisted(runs, table, name)
        return runs

    def read(self, table: Table, name: str) -> np.ndarray:
        """Check a table of runs, and return them encoded. Errors call the table `name`."""
        return self.encode(self._read_runs(table, name))

    def read_targets(self, table: Table) -> np.ndarray:
        """Keep a sample of the caller's targets (the inputs to learn about), and return it encoded."""
        self.targets = sample_of_targets(self._read_runs(table, "targets"), self.seed)
        return self.encode(self.targets)

    def encode(self, runs: np.ndarray) -> np.ndarray:
        """Return the runs in the form that the models are tuned on."""
        if self.model_takes_shares:
            return as_shares(self.rules, runs).astype(self.dtype)
        return as_logs(self.rules, runs)

    def _encoder_for(self, acquisition: Acquisition) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that gives runs the form that this acquisition's models take."""
        return functools.partial(as_values, self.rules) if acquisition.takes_callers_inputs else self.encode

    def adapted_model(self, model: Model, schema: Schema) -> Model:
        """Return the caller's model, changed to take encoded runs. The argument `schema` names their columns."""
        # The kernel's column names become positions. Levels are left out, since the model is given encoded runs.
        model = with_columns_resolved(model, Schema(schema.names, levels=[None] * len(schema.names)))
        if model._mean_function is None:
            return model
        # The kernel sees the logarithm of a log range, but a mean such as a physical law is written for the values.
        # So the mean is wrapped to undo the logarithms first.
        return with_parts_wrapped(model, prior_mean=with_logs_undone(model._mean_function, self.rules))

    def summary(self) -> PoolSummary:
        """Return random encoded runs and their extent, which set the model's scales.

        Their seed is fixed, or the model could change and recompile by chance.
        """
        rng = np.random.default_rng(self.seed)
        if self.rules.every_run is None:
            sample = self.rules.sample(SPACE_SAMPLE_ROWS, rng)
        else:
            sample = rng.permutation(self.rules.every_run)
        x = self.encode(np.resize(sample, (SPACE_SAMPLE_ROWS, sample.shape[1])))
        if self.model_takes_shares and len(self.past):
            # Where a space was narrowed after the first runs, the model's scales must span those too. So the
            # numeric shares are stretched from [0, 1] to [low, high].
            low, high = np.quantile(self.encode(self.past), SPANNED_QUANTILES, axis=0)
            low, high = np.minimum(low, 0), np.maximum(high, 1)
            x = np.where(self.rules.is_categorical, x, low + (high - low) * x).astype(x.dtype)
        return PoolSummary(x, Extent.of(x), len(x))

    def contains_past_runs(self, x: np.ndarray) -> np.ndarray:
        """Mark the past runs that satisfy the Space's rules. It checks `self.past`, and ignores their encoding x."""
        return self.rules.contains(self.past)

    def past_run(self, row: int) -> dict[str, Any]:
        """Return the past run at this position, as a dict of its parameters' values."""
        return self.rules.as_dicts(self.past[row, None])[0]

    def with_callers_inputs(self, acquisition: Acquisition) -> Acquisition:
        """Return the acquisition with models that take tables of the parameters' values.

        They are conditioned again, on the past runs, or on a sample if those are too many for a Cholesky factor.
        """
        past_values = as_values(self.rules, self.past)
        positions = {row.tobytes(): position for position, row in enumerate(self.encode(self.past))}

        def values_of(encoded_past_runs: np.ndarray) -> np.ndarray:
            # They are looked up, since undoing the encoding would round them.
            return past_values[[positions[row.tobytes()] for row in encoded_past_runs]]

        def taking_values(fitted: FittedOutput) -> FittedOutput:
            """Return the model with a first step that reads a table of values, and encodes it as `encode` does."""
            fitted = dataclasses.replace(fitted, x=values_of(fitted.x))
            if erased_column(past_values):  # Float32 would lose the variation in some column.
                fitted = fitted.with_float64_model()
            model_takes_logs = not self.model_takes_shares
            fitted = fitted.with_input_transform(
                lambda basis: reading_runs(basis, self.rules, self.model_takes_shares, model_takes_logs)
            )
            if fitted.model._result_dtype:  # This is set only if the model computes in float64.
                # The model records which columns its callers must give in float64.
                with precision_for(fitted.model):
                    fitted = fitted.with_model(with_float64_columns_noted(fitted.model, past_values))
            with collecting(ColumnWarning):  # This mutes a second warning of the levels that the Space does not list.
                return fitted.conditioned_on(fitted.factored_rows)

        return dataclasses.replace(
            acquisition.map_models(taking_values),
            possible_incumbents=values_of(acquisition.possible_incumbents),
            callers_targets=None if acquisition.callers_targets is None else as_values(self.rules, self.targets),
            takes_callers_inputs=True,
        )

    # Picking

    def pick(self, acquisition: Acquisition, pending: np.ndarray) -> Picked:
        """Make a pool of runs, and select from it. It ignores `pending`, and encodes `self.pending` as needed."""
        if self.rules.every_run is not None:
            runs, scores = self._select_from(self.rules.every_run, acquisition, self.k, self.pending)
        elif acquisition.strategy.shortlist == "evolved":
            runs, scores = self._evolve_and_select(acquisition)
        elif acquisition.strategy.criterion == "spread" and self.rules.is_box:
            # The labels say nothing yet, and a box has no linear limit and no `at_most` rule. Sobol's points fill it
            # evenly as they are, so only repeats need to be put last.
            runs = self._sobol_runs(self.k + len(self._past_and_pending))
            runs = runs[np.argsort(self.rules.mark_repeats(runs, self._past_and_pending), kind="stable")][: self.k]
            scores = np.full(len(runs), np.nan)
        else:
            shortlist = self._sobol_runs(max(SHORTLIST_ROWS, CANDIDATES_PER_PICK * self.k))
            runs, scores = self._select_from(shortlist, acquisition, self.k, self.pending)
        if len(runs) < self.k:
            raise ValueError(f"Asked for {self.k:,} distinct runs, but only {len(runs):,} were found in the space.")
        return Picked(
            indices=None, x=self.rules.as_dicts(runs), inputs=self._encoder_for(acquisition)(runs), scores=scores
        )

    def _sobol_runs(self, count: int) -> np.ndarray:
        """Return up to `count` allowed runs from a Sobol sequence, skipping a point for each past or pending run."""
        from scipy.stats import qmc  # It is slow to import.

        n_skipped = len(self._past_and_pending)
        # The sequence is at least four times as long as needed, since the rules may reject some points.
        sequence = qmc.Sobol(len(self.rules.parameters), seed=self.seed).random_base2(
            (n_skipped + count).bit_length() + 2
        )
        return self.rules.sample(count, self.rng, sequence[n_skipped:])

    def _select_from(
        self, runs: np.ndarray, acquisition: Acquisition, k: int, pending: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return up to k picks from these runs, and their scores, given some `pending` runs.

        If fewer than k of the runs are new, all of those come first with a score of NaN, and repeats make up the rest.
        """
        is_new = ~self.rules.mark_repeats(runs, self._past_and_pending)
        if is_new.sum() < k:
            forced, mask = runs[is_new], ~is_new
        else:
            forced, mask = runs[:0], is_new
        positions, scores = np.zeros(0, int), np.zeros(0)
        count = min(k, len(runs)) - len(forced)
        if count:
            encode = self._encoder_for(acquisition)
            pool = PoolDomain.of(encode(runs), self.schema, count, self.seed, mask=mask)
            positions, scores, _ = pool.pick_positions(acquisition, encode(pending))
        return np.concatenate([forced, runs[positions]]), np.append(np.full(len(forced), np.nan), scores)

    def _evolve_and_select(self, acquisition: Acquisition) -> tuple[np.ndarray, np.ndarray]:
        """Return a search's picks and their scores.

        After p picks, the next evolution supplies max(p // PICKS_PER_NEW_PICK, 1) more. They come from a shortlist of
        its best runs that are new, and are apart from each other and from the pending runs.
        """
        # A model with too many labels to factor keeps those nearest to the best runs. For expected improvement, the
        # default model's prior mean becomes the worst label, which keeps the search out of the corners.
        acquisition = acquisition.conditioned_near(acquisition.possible_incumbents).with_pessimistic_prior_mean()
        belief, criterion, encode = acquisition.belief, acquisition.criterion(), self._encoder_for(acquisition)
        picks = self.past[:0]
        scores = np.zeros(0)
        with stage("Picking", self.k):
            while len(picks) < self.k:
                pending = np.concatenate([self.pending, picks])
                count = max(len(picks) // PICKS_PER_NEW_PICK, 1)
                evolution = EvolutionStrategy(self.rules, encode, belief, criterion, pending, self.rng)
                best_first = evolution.evolve(self.past, count)
                shortlist = separated_runs(self.rules, best_first, self.past, pending, EVOLVED_PER_PICK * count)
                if len(shortlist) == 0:
                    break
                if count == 1:  # The shortlist is in order already, from the best.
                    new_picks, new_scores = shortlist[:1], evolution.scores(shortlist[:1])
                else:
                    count = min(count, self.k - len(picks))
                    new_picks, new_scores = self._select_from(shortlist, acquisition, count, pending)
                picks = np.concatenate([picks, new_picks])
                scores = np.append(scores, new_scores)
                tick(len(picks))
        return picks, scores
