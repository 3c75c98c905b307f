"""Run the rounds of a backtest's repeat: pick a batch, reveal its labels, fit again and measure the test error.

A *repeat* is one random split of the n rows into test rows and a *pool* of candidates. A *belief* is a fitted model, a
*criterion* is an acquisition function, and an *aim* is a goal for `suggest`, such as "maximize".
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._arrays.hashes import group_copies
from .._inference.beliefs import Belief, one_output
from .._inference.classification import classify
from .._inference.conditioning import condition
from .._inference.model import Model
from .._inference.prediction import predict_mean
from .._inference.tuning.tune import tune
from .._runtime.errors import ConvergenceWarning, collecting, warn
from .._runtime.progress import tick
from .._runtime.pytree import replace
from .._runtime.types import ArrayLike
from .._selection.select import select
from .._suggest.domains.pool import rows_of
from .._suggest.suggest import suggest
from ..criteria import Criterion

#: A picker chooses each batch. It is a criterion for `select`, an aim for `suggest`, or None for random sampling.
Picker: TypeAlias = Criterion | str | None


class Estimator(Protocol):
    """A predictor with scikit-learn's interface."""

    def fit(self, x: Any, y: Any, /) -> object: ...

    def predict(self, x: Any, /) -> Any: ...


class RoundFit(NamedTuple):
    """One round's belief, and the offset subtracted from its labels, which must be added to its predictions."""

    belief: Belief
    offset: np.ndarray | float


@dataclasses.dataclass(frozen=True)
class ModelFitter:
    """A way to fit in each round: tune the caller's Model from its initial hyperparameters, and condition it.

    `converged` gains an entry for each tuning. With `center`, each fit subtracts the mean of its labels, so its belief
    predicts centred labels. `tune` gets `trainable`, which names the hyperparameters to tune, and `width_spread`, which
    says how far the length scales may stray from their initial proportions.
    """

    model: Model
    center: bool
    trainable: Iterable[str] | None
    width_spread: ArrayLike | None
    converged: list[bool] = dataclasses.field(default_factory=list)

    def fit(self, inputs: Any, rows: np.ndarray, y: np.ndarray, pool: np.ndarray) -> RoundFit:
        """Fit the labels y at these rows of the inputs. A Model has no use for the pool."""
        x = rows_of(inputs, rows)
        offset = y.mean(0) if self.center else np.zeros(y.shape[1:], y.dtype)
        # Exact copies of a row would drive the tuned noise to zero, so tuning uses only the first of each.
        first_copies, _ = group_copies(x, y)
        is_first_copy = np.isin(np.arange(len(x)), first_copies)
        options: dict[str, Any] = {"trainable": self.trainable, "width_spread": self.width_spread}
        # A model clips its predictions to any `_label_range`, which does not hold once the labels are centred.
        model = replace(self.model, _label_range=None) if self.center else self.model
        with collecting(ConvergenceWarning):  # These are held back, for `warn_if_unconverged` to sum up.
            tuned = tune(model, x, y - offset, sample_weight=is_first_copy, **options)
        self.converged.append(bool(tuned.converged))
        return RoundFit(condition(tuned.model, x, y - offset), offset)

    def warn_if_unconverged(self) -> None:
        """Give one warning for all the tunings that did not converge, if there are any."""
        n_unconverged = self.converged.count(False)
        if n_unconverged:
            warn(
                f"{n_unconverged} of {len(self.converged)} tunings did not converge; each used its best model.",
                ConvergenceWarning,
            )


@dataclasses.dataclass(frozen=True)
class FunctionFitter:
    """A way to fit in each round: call `jaxlinreg.fit`, or the caller's function like it."""

    function: Callable[..., Belief]
    has_classes: bool

    def fit(self, inputs: Any, rows: np.ndarray, y: np.ndarray, pool: np.ndarray) -> RoundFit:
        """Fit the labels y at these rows of the inputs. `pool` holds the positions of the candidates."""
        options = {"classes": True} if self.has_classes else {}
        return RoundFit(self.function(rows_of(inputs, rows), y, pool=rows_of(inputs, pool), **options), offset=0)


class RoundScore(NamedTuple):
    """The test error after a round, the best label so far, and how many of the pool's top rows are labelled."""

    error: float
    best: float
    hits: int


@dataclasses.dataclass(frozen=True)
class Replay:
    """The data and settings that every repeat shares.

    In its methods, `pool`, `test` and `rows` are positions among all the n rows, and `chosen` positions in the pool.
    A *picker* is what chooses each batch, as `Picker` describes.

    Attributes:
        inputs: x, as an array or as the caller's table.
        labels: y, as an array.
        has_classes: whether the labels are classes.
        fitter: makes each round's belief.
        estimator: the caller's estimator, whose errors are measured in place of the belief's, if there is one.
        suggest_keywords: the keywords that every call of `suggest` gets.
        initial: the number of random rows that are labelled at the start.
        batch_size: the number of rows that are labelled in each round.
        rounds: the number of rounds.
        sought_labels: the labels of the output whose highest or lowest value a search seeks, (n,).
        sign: 1 if the search maximises them, and −1 if it minimises.
        top: the fraction of the pool, with the best of those labels, whose rows count as hits.
    """

    inputs: Any
    labels: np.ndarray
    has_classes: bool
    fitter: ModelFitter | FunctionFitter
    estimator: Estimator | None
    suggest_keywords: dict[str, Any]
    initial: int
    batch_size: int
    rounds: int
    sought_labels: np.ndarray
    sign: int
    top: float

    def run_repeat(
        self, pickers: dict[str, Picker], pool: np.ndarray, test: np.ndarray, repeat: int
    ) -> dict[str, list[RoundScore]]:
        """Return each picker's scores before the first round and after every round. The pool is in random order."""
        utility = self.sign * self.sought_labels[pool]
        is_top = utility >= np.quantile(utility, 1 - self.top)

        def score(chosen: np.ndarray, error: float) -> RoundScore:
            return RoundScore(error, self.sign * utility[chosen].max(), is_top[chosen].sum())

        # Every picker starts from the same labels, and so shares their fit.
        first_fit, first_error = self._evaluate(pool[: self.initial], pool, test)
        curves = {}
        for name, picker in pickers.items():
            chosen, get_fit = np.arange(self.initial), first_fit
            curve = [score(chosen, first_error)]
            for step in range(self.rounds):
                batch = self._next_batch(picker, get_fit, pool, chosen, round_number=repeat * self.rounds + step)
                chosen = np.append(chosen, batch)
                get_fit, error = self._evaluate(pool[chosen], pool, test)
                curve.append(score(chosen, error))
            curves[name] = curve
        return curves

    def _evaluate(self, rows: np.ndarray, pool: np.ndarray, test: np.ndarray) -> tuple[Callable[[], RoundFit], float]:
        """Return a function that gives the fit to the labels of these rows, and the test error with those labels.

        The fit is made when it is first asked for, since with the caller's estimator it may never be needed.
        """
        get_fit = functools.cache(lambda: self.fitter.fit(self.inputs, rows, self.labels[rows], pool))
        truth = self.labels[test]
        if self.estimator is not None:
            estimator = copy.deepcopy(self.estimator)
            estimator.fit(rows_of(self.inputs, rows), self.labels[rows])
            predicted = np.asarray(estimator.predict(rows_of(self.inputs, test))).reshape(truth.shape)
        elif self.has_classes:
            predicted = np.asarray(classify(get_fit().belief, rows_of(self.inputs, test)).label)
        else:
            belief, offset = get_fit()
            predicted = np.asarray(predict_mean(belief, rows_of(self.inputs, test))) + offset
        tick()  # This advances the progress display.
        error = np.mean(predicted != truth) if self.has_classes else np.sqrt(np.mean(np.square(predicted - truth)))
        return get_fit, float(error)

    def _next_batch(
        self, picker: Picker, get_fit: Callable[[], RoundFit], pool: np.ndarray, chosen: np.ndarray, round_number: int
    ) -> np.ndarray:
        """Return the positions in the pool of the next batch. `round_number` counts through all the repeats."""
        if picker is None:
            # The pool is shuffled, so its next rows are a random sample.
            return len(chosen) + np.arange(self.batch_size)
        runs, candidates = rows_of(self.inputs, pool[chosen]), rows_of(self.inputs, pool)
        is_unlabelled = ~np.isin(np.arange(len(pool)), chosen)
        if isinstance(picker, str):
            # "learn" lowers the error of predictions, which for classes `suggest` calls "classify".
            aim = "classify" if self.has_classes and picker == "learn" else picker
            labels = self.labels[pool[chosen]]
            suggestion = suggest(
                runs, labels, candidates, self.batch_size, aim=aim, mask=is_unlabelled, **self.suggest_keywords
            )
            return np.asarray(suggestion.indices)

        belief = get_fit().belief

        def best_prediction(sign: int) -> float:
            output_belief = one_output(belief, picker.output, caller=type(picker).__name__)
            return sign * float((sign * np.asarray(predict_mean(output_belief, runs))).max())

        # The criterion is brought up to date. It may call best_prediction(1) for the highest prediction at the labelled
        # rows, or best_prediction(-1) for the lowest.
        criterion = picker.for_replay(round_number, runs, best_prediction)
        return np.asarray(select(belief, candidates, self.batch_size, criterion=criterion, mask=is_unlabelled).indices)
