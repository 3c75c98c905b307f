"""What `suggest` returns. The parts that the picks did not need are worked out when they are first read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from .._fit.constants import GAIN_PICKS
from .._fit.fit import check_label_count
from .._fit.fitted_output import FittedOutput
from .._fit.labels import Labels
from .._inference.beliefs import Belief
from .._inference.classification import classify
from .._inference.prediction import predict_joint
from .._runtime.pytree import build_unchecked, summary_repr
from ..criteria import Constrained, Criterion, OneOf
from ..criteria._limits import is_probable
from ..kernels._tasks import TaskMeans
from .acquisition import Acquisition
from .domains.domain import Domain, Picked
from .earlier import trust_in
from .gain import discrete_share, normal_draws, within_records
from .strategy import Strategy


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
        criterion: what the runs were picked by. On a small pool, `select` by this on the belief picks the same.
        scores: each one's score when it was picked, (k,), or NaN where none was needed.
        chance: that of each keeping every limit in `require`, and not failing, (k,). With limits and no labels
            it is NaN.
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
    strategy: Strategy
    best: Best | None
    gain: float | None

    def __repr__(self) -> str:
        return summary_repr(self, {"indices": self.indices, "prediction": self.prediction, "scores": self.scores})

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"'Suggestion' object has no attribute {name!r}")
            # As it would have been during the call, wherever it is read from.
            with jax.enable_x64(self._report.has_float64), jax.core.eval_context():
                return getattr(self._report, name)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclasses.dataclass(frozen=True)
class Report:
    """Says what is known of some picks. `sample` holds some encoded candidates.

    The picks may have been made by a quicker model, so the exact one is asked for when something is first read.
    """

    exact_choice: Callable[[], Acquisition]
    domain: Domain
    labels: Labels
    picked: Picked
    sample: np.ndarray
    has_float64: bool

    def suggestion(self) -> Suggestion:
        return build_unchecked(
            Suggestion, indices=self.picked.indices, x=self.picked.x, scores=self.picked.scores, _report=self
        )

    @functools.cached_property
    def choice(self) -> Acquisition:
        return self.exact_choice()

    @functools.cached_property
    def _near_picks(self) -> Acquisition:
        return self.choice.near(self.picked.inputs)

    @property
    def _can_predict(self) -> bool:
        return len(self.choice.outputs[0].x) > 0 and len(self.picked.inputs) > 0

    @functools.cached_property
    def _intervals(self) -> np.ndarray:
        x = self.picked.inputs
        if self.labels.classes is not None or not self._can_predict:
            return np.full((3, len(x), *self.labels.shape), np.nan)
        goal = self.choice.goal
        ends = [goal.possible(number, output.interval(x)) for number, output in enumerate(self._near_picks.outputs)]
        return np.stack(ends, axis=-1).reshape(3, len(x), *self.labels.shape)

    @functools.cached_property
    def prediction(self) -> np.ndarray:
        if self.labels.classes is None or not self._can_predict:
            return self._intervals[0]
        return np.asarray(classify(self._near_picks.outputs[0].belief, self.picked.inputs).label)

    @property
    def low(self) -> np.ndarray:
        return self._intervals[1]

    @property
    def high(self) -> np.ndarray:
        return self._intervals[2]

    @functools.cached_property
    def chance(self) -> np.ndarray:
        x = self.picked.inputs
        if self.choice.goal.limits and len(self.choice.outputs[0].x) == 0:
            return np.full(len(x), np.nan)
        if len(self.labels.columns) and len(self.choice.outputs[0].x) == 0:
            # Every run has failed, and Laplace's rule of succession is all that there is to go by.
            return np.full(len(x), 1 / (len(self.labels.columns) + 2))
        return np.exp(self._near_picks.log_chance(x)) if len(x) else np.zeros(0)

    @property
    def _sought(self) -> int | None:
        """The output of the one aim, if there is just one."""
        aims = self.choice.goal.aims
        return next(iter(aims)) if len(aims) == 1 and len(self.choice.outputs[0].x) else None

    def _joint(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        joint = predict_joint(self._near_picks.outputs[self._sought or 0].belief, x)
        return np.asarray(joint.mean, float), np.asarray(joint.covariance, float)

    def _replicates(self) -> tuple[str, ...]:
        """A remark, if some of a search's first picks are so close that the noise would hide how they differ."""
        x = self.picked.inputs[:64]
        if self._sought is None or len(x) < 2:
            return ()
        mean, covariance = self._joint(x)
        squares = (
            np.square(mean - mean[:, None]) + covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance
        )
        count = np.tril(squares < self.choice.outputs[self._sought].noise / 10, -1).any(1).sum()
        remark = (
            f"{count} of the first {len(x)} picks are in effect replicates of others: noise will hide the difference."
        )
        return (remark,) if count else ()

    @functools.cached_property
    def strategy(self) -> Strategy:
        strategy = self.choice.strategy
        return dataclasses.replace(strategy, remarks=strategy.remarks + self._replicates(), trust=self._trust)

    @property
    def _trust(self) -> tuple[float, ...]:
        """Over the outputs that the earlier tasks have. While they guide the picks, they all count alike."""
        pairs = [(cast(TaskMeans, own.earlier), own) for own in self.choice.outputs if own.earlier is not None]
        if not pairs:
            return ()
        if self.choice.strategy.criterion == "guided":
            return (1.0,) * pairs[0][0].n_tasks
        if len(pairs[0][1].x) == 0:
            return (0.0,) * pairs[0][0].n_tasks
        return tuple(np.mean([trust_in(*pair, self.sample[:256]) for pair in pairs], axis=0).tolist())

    @functools.cached_property
    def _for_the_caller(self) -> Acquisition:
        def of_every_label(output: FittedOutput) -> FittedOutput:
            if len(output.x) <= output.capacity.n_exact or not output.model.has_kernel:
                return output
            check_label_count(len(output.x), output.model)
            return output.on_every_row()

        return self.domain.for_the_caller(self.choice)[0].with_outputs(of_every_label)

    @functools.cached_property
    def belief(self) -> Belief:
        return self._for_the_caller.belief

    @functools.cached_property
    def criterion(self) -> Criterion:
        targets = self.picked.targets
        criterion = self._for_the_caller.criterion(targets)
        if targets is None or self.choice.strategy.shortlist != "unsure":
            return criterion
        return Constrained(criterion, [OneOf(targets.x)])

    @functools.cached_property
    def _near_contenders(self) -> Acquisition:
        return self.choice.near(self.choice.contenders)

    @functools.cached_property
    def _leader(self) -> int | None:
        """The position of the best among the contenders that are likely to keep the caller's limits."""
        if self._sought is None or len(self.choice.contender_rows) == 0:
            return None
        choice, x = self._near_contenders, self.choice.contenders
        output = choice.outputs[self._sought]
        # Where labels pile up on a limit, a run's own label says best whether it keeps it.
        limits = [
            own for number, own in zip(choice.goal.limits, choice.limits, strict=True) if number not in choice.breaches
        ]
        likely = np.flatnonzero(is_probable(choice.log_chance(x, limits)))
        worth = choice.goal.worth(self._sought, output.scale.back(output.means(x)))
        return int(likely[worth[likely].argmax()]) if len(likely) else None

    @functools.cached_property
    def best(self) -> Best | None:
        if self._leader is None or self._sought is None:
            return None
        ends = self._near_contenders.outputs[self._sought].interval(self.choice.contenders[self._leader, None])[:, 0]
        ends = self.choice.goal.possible(self._sought, ends)
        return Best(self.domain.past_run(self.choice.contender_rows[self._leader]), *ends.tolist())

    @functools.cached_property
    def gain(self) -> float | None:
        """By draws of the latent values at the best run and at the picks, and of whether each keeps the limits."""
        if self._leader is None or self._sought is None or self.best is None:
            return None
        choice, goal, sought = self._near_picks, self.choice.goal, self._sought
        output = choice.outputs[sought]
        x = np.concatenate([choice.contenders[self._leader, None], self.picked.inputs[:GAIN_PICKS]])
        rng = np.random.default_rng(output.seed)
        labels = goal.possible(sought, output.scale.back(normal_draws(*self._joint(x), rng)))
        reached = goal.worth(sought, self.labels.columns[self.choice.contender_rows, sought].astype(float))
        share = discrete_share(self.sample, self.domain.schema.categories)
        worth = within_records(goal.worth(sought, labels), reached, share)
        is_kept = np.log(rng.random(worth.shape)) <= choice.log_chance(x)
        gain = np.where(is_kept, worth - worth[:, :1], 0).max(1).mean()
        if not goal.sign(sought):
            return float(gain)
        most = goal.worth(sought, goal.possible(sought, np.array([-np.inf, np.inf]))).max()
        return float(min(gain, most - goal.worth(sought, np.array(self.best.prediction))))
