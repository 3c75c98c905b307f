"""What `suggest` returns. The parts that the picks did not need are worked out when they are first read."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from .._regression.beliefs import Belief
from .._runtime.pytree import build, printed
from ..criteria import Criterion, ExpectedImprovement, Feasibility, Hypervolume
from ..criteria._limits import between
from .acquisition import Moments, is_likely
from .belief import joined, posterior_of
from .domain import Domain, Picked
from .labels import Labels
from .named import learning_criterion
from .output import NORMAL_95
from .picker import Picker
from .strategy import Strategy

# The gain is the mean over this many draws of the labels of the first so many picks.
_DRAWS = 2048
_DRAWN_PICKS = 255


class Best(NamedTuple):
    """The past run to adopt if the search stopped now. It is the best by the model, so a lucky label does not win.

    Args:
        x: its inputs, as a row of x, or for a Space a dict.
        prediction: the median of the label that it would get if it were run again.
        low: the low end of a 95% interval for that label.
        high: the high end.
    """

    x: object
    prediction: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Suggestion:
    """The runs to make next, in the order picked.

    Attributes:
        indices: their rows in the pool, (k,), or None for a Space. Only a budget makes them fewer than k.
        x: the pool's rows, in the pool's own form, or for a Space a list of dicts.
        prediction: the median label of each, (k,), or (k, t) in the order of y's columns. It is NaN with no labels.
            For classes it is the likeliest one.
        low: the low end of a 95% interval for that label, or NaN for a class.
        high: the high end.
        belief: the fitted belief. A search's is about the labels on its own scale.
        criterion: the criterion for `select` that comes nearest to what the runs were picked by.
        scores: each one's score when it was picked, (k,), or NaN where none was needed.
        chance: that of each keeping every limit in `require`, and not failing, (k,).
        strategy: what was chosen and why. It prints in a few plain lines.
        best: for one aim, the run to adopt now. It is None until some run is likely to keep the limits.
        gain: how much better than that the best of these picks is expected to be, in the labels' units, or None.
    """

    indices: np.ndarray | None
    x: Any
    prediction: np.ndarray
    low: np.ndarray
    high: np.ndarray
    belief: Belief
    criterion: Criterion
    scores: np.ndarray
    chance: np.ndarray
    strategy: Strategy | None = dataclasses.field(default_factory=lambda: None)
    best: Best | None = dataclasses.field(default_factory=lambda: None)
    gain: float | None = dataclasses.field(default_factory=lambda: None)

    def __repr__(self) -> str:
        return printed(self, {"indices": self.indices, "prediction": self.prediction, "scores": self.scores})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in ("belief", "criterion", "strategy", "best", "gain"):
                raise AttributeError(f"'Suggestion' object has no attribute {name!r}")
            # As it would have been during the call, wherever it is read from.
            with jax.enable_x64(self._report.has_float64), jax.core.eval_context():
                return getattr(self._report, name)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(frozen=True)
class Report:
    """Says what is known of some picks. `contenders` are the positions of the picker's among the past runs."""

    picker: Picker
    domain: Domain
    labels: Labels
    picked: Picked
    contenders: np.ndarray
    has_float64: bool

    def suggestion(self) -> Suggestion:
        picker, picked = self.picker, self.picked
        count = len(picked.inputs)
        prediction, low, high = np.full((3, count, *self.labels.shape), np.nan)
        chance = np.full(count, np.nan if picker.goal.limits else 1.0)
        if len(picker.outputs[0].x) and count:
            moments = picker.moments(picked.inputs)
            chance = np.exp(picker.log_chance(moments))
            if self.labels.classes is None:
                ends = [self._interval(number, moments) for number in range(len(picker.fitted_outputs))]
                prediction, low, high = np.stack(ends, axis=-1).reshape(3, count, *self.labels.shape)
            else:
                prediction = self.labels.classes.array[picker.outputs[0].scale.back(moments.mean).argmax(1)]
        return build(
            Suggestion,
            indices=picked.indices,
            x=picked.x,
            prediction=prediction,
            low=low,
            high=high,
            scores=picked.scores * self._unit_of_scores(),
            chance=chance,
            _report=self,
        )

    def _unit_of_scores(self) -> float:
        """An improvement is in the belief's units, and a fall in variance is a share of all that is left."""
        if self.picker.strategy.criterion != "improvement":
            return 1.0
        scale = self.picker.outputs[next(iter(self.picker.aims))].scale
        return scale.span * scale.unit

    def _interval(self, number: int, moments: Moments) -> np.ndarray:
        """One output's medians and the ends of their intervals, (3, rows), in the labels' units."""
        output = self.picker.outputs[number]
        deviation = np.sqrt(moments.variance[:, number].astype(float) + output.noise)
        return output.scale.back(moments.mean[:, number] + NORMAL_95 * np.array([[0], [-1], [1]]) * deviation)

    def _replicates(self) -> tuple[str, ...]:
        """A remark, if some of a search's first picks are so close that the noise would hide how they differ."""
        x = self.picked.inputs[:64]
        if len(self.picker.aims) != 1 or len(x) < 2:
            return ()
        output = self.picker.outputs[next(iter(self.picker.aims))]
        mean, variance, covariance = output.process(near=x).joint(output.survey.standardised(x))
        squares = np.square(mean - mean.T) + variance + variance[:, None] - 2 * np.asarray(covariance)
        count = np.tril(squares[: len(x), : len(x)] < output.noise / 10, -1).any(1).sum()
        remark = (
            f"{count} of the first {len(x)} picks are in effect replicates of others: noise will hide the difference."
        )
        return (remark,) if count else ()

    @functools.cached_property
    def strategy(self) -> Strategy:
        strategy = self.picker.strategy
        return dataclasses.replace(strategy, remarks=strategy.remarks + self._replicates())

    @functools.cached_property
    def _fitted(self) -> Belief:
        outputs = self.picker.fitted_outputs
        beliefs = list(map(posterior_of, outputs))
        return joined(beliefs, outputs, self.labels.names) if self.labels.shape and len(outputs[0].x) else beliefs[0]

    @functools.cached_property
    def belief(self) -> Belief:
        return self.domain.of_raw_inputs(self._fitted)

    @functools.cached_property
    def criterion(self) -> Criterion:
        picker = self.picker
        name = picker.strategy.criterion
        if name not in ("improvement", "hypervolume", "feasibility"):
            return learning_criterion(name, picker.outputs[0].x)

        def as_label(output: int, value: float) -> float:
            return float(np.ravel(picker.outputs[output].scale.as_labels(np.array(value)))[0])

        requiring = []
        for output, limit in picker.goal.limits.items():
            own = self.domain.of_raw_inputs(posterior_of(picker.outputs[output]))
            requiring.append(between(own, *(as_label(output, picker.on_scale(output, end)) for end in limit)))
        if name == "feasibility":
            return Feasibility(requiring)
        reached = picker.reached(self.picked.inputs[:0])
        reached = reached if len(reached) else np.zeros((1, len(picker.aims)))
        reached = np.column_stack(
            [picker.outputs[at].scale.as_labels(own) for at, own in zip(picker.aims, reached.T, strict=True)]
        )
        aims: dict[int | str, str | float] = {
            output: aim if isinstance(aim, str) else as_label(output, aim) for output, aim in picker.aims.items()
        }
        if name == "hypervolume":
            return Hypervolume(self.belief, aims, reached, requiring=requiring)
        ((sought, aim),) = aims.items()
        best = reached.min() if aim == "minimize" else reached.max()
        return ExpectedImprovement(float(best), minimize=aim == "minimize", output=sought, requiring=requiring)

    @functools.cached_property
    def _leader(self) -> int | None:
        """The position of the best among the contenders that are likely to keep the caller's limits."""
        picker = self.picker
        if len(picker.aims) != 1 or len(self.contenders) == 0:
            return None
        ((output, _),) = picker.aims.items()
        moments = picker.contenders_moments
        # A run that was made did not fail.
        limited = dataclasses.replace(picker, goal=picker.goal.without_failures())
        likely = np.flatnonzero(is_likely(limited.log_chance(moments)))
        worth = picker.goal.worth(output, self._interval(output, moments)[0])
        return int(likely[worth[likely].argmax()]) if len(likely) else None

    @functools.cached_property
    def best(self) -> Best | None:
        if self._leader is None:
            return None
        ends = self._interval(next(iter(self.picker.aims)), self.picker.contenders_moments)[:, self._leader]
        return Best(self.domain.past_run(self.contenders[self._leader]), *ends.tolist())

    @functools.cached_property
    def gain(self) -> float | None:
        """By draws of the latent values at the best run and at the picks, and of whether each keeps the limits."""
        if self._leader is None:
            return None
        picker = self.picker
        number = next(iter(picker.aims))
        output = picker.outputs[number]
        x = np.concatenate([picker.contenders[self._leader, None], self.picked.inputs[:_DRAWN_PICKS]])
        mean, _, covariance = output.process(near=x).joint(output.survey.standardised(x))
        variances, directions = np.linalg.eigh(np.asarray(covariance, float)[: len(x), : len(x)])
        rng = np.random.default_rng(output.settings.seed)
        draws = mean[: len(x), 0] + rng.normal(size=(_DRAWS, len(x))) * np.sqrt(variances.clip(0)) @ directions.T
        worth = picker.goal.worth(number, output.scale.back(draws))
        is_kept = np.log(rng.random(worth.shape)) <= picker.log_chance(picker.moments(x))
        return float(np.where(is_kept, worth - worth[:, :1], 0).max(1).mean())
