"""Step 6 of `suggest` reports the picks, as a `Suggestion`.

A Suggestion holds only the picks and their scores. It asks a `Report` for any other field, which computes the field
when it is first read, so a caller who wants only the picks pays for no more. The *incumbent* is the best past run, as
the model predicts it. The *picks* are the k chosen runs, and y has t outputs. *Exact* models are accurate enough to
report from, while *quick* ones only pick (see conditioning.py). The *requirements* are those of `require=`, and that a
run not fail. An output's *aim* is to maximise it, minimise it or hit an aimed value, and a *utility* is a label
converted so that higher is better for that aim. *Earlier tasks* are related data sets, from `earlier=`.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

from .._arrays.inputs import default_float
from .._fit.arguments import check_label_count
from .._fit.constants import AVERAGED_ROWS, GAIN_PICKS, REPLICATE_NOISE_RATIO, REPLICATE_PICKS
from .._fit.fitted_output import FittedOutput
from .._inference.beliefs import Belief
from .._inference.classification import classify
from .._inference.prediction import predict_joint
from .._runtime.pytree import build_unchecked, summary_repr
from ..criteria import Constrained, Criterion, OneOf
from ..criteria._limits import is_probably_feasible
from ..kernels._tasks import TaskMeans
from .acquisition import Acquisition, log_chance_of_meeting
from .arguments import SuggestProblem
from .conditioning import build_exact_acquisition
from .domains.domain import Picked
from .earlier import trust_in_tasks
from .reporting.gain import cap_improvements, normal_draws, share_of_discrete_inputs
from .reporting.picks_table import ColumnNames, PicksTable
from .strategy import Strategy
from .surrogates import Surrogates

if TYPE_CHECKING:
    import pandas as pd


class Best(NamedTuple):
    """The past run to adopt if the search stopped now (the incumbent).

    It is the best by the model, so a lucky label does not win.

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

    def __repr__(self) -> str:
        # A row of a data frame is a Series, which would print on several lines.
        x = self.x.to_dict() if hasattr(self.x, "iloc") and hasattr(self.x, "to_dict") else self.x
        return summary_repr(self, self._asdict() | {"x": x})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Suggestion:
    """The runs to make next, in the order picked. It prints as a table of their inputs and predictions.

    Attributes:
        indices: their rows in the pool, (k,), or None for a Space. Only a budget makes them fewer than k.
        x: the pool's rows, in the pool's own form, or for a Space a list of dicts.
        prediction: the median label of each, (k,), or (k, t) in the order of y's columns. It is NaN with no labels.
            For classes it is the likeliest one.
        low: the low end of a 95% interval for that label, or NaN for a class.
        high: the high end.
        belief: the fitted belief (the posterior). In an optimisation it predicts the warped labels, if there is a warp.
            Its means are clipped to any `label_range`, which is warped likewise.
        criterion: what the runs were picked by (the acquisition function). On a small pool, `select` by this on the
            belief picks the same.
        scores: each one's score when it was picked, (k,), or NaN where none was needed.
        chance: the probability that each satisfies every constraint in `require` and does not fail, (k,). With
            constraints and no labels it is NaN.
        strategy: what was chosen and why. It prints in a few plain lines.
        best: for one aim, the run to adopt now. It is None until some run is likely to satisfy the constraints.
        gain: how much better than `best` the best of these picks is expected to be, in the labels' units, or None.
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
    _names: ColumnNames

    def to_frame(self) -> "pd.DataFrame":
        """Return a pandas data frame with a row for each pick, whose index is the pool's, or its positions in the pool.

        The columns are the inputs, and then "prediction", "low", "high", "chance" and "score". If y is a table, the
        first three come for each output, as in "low_yield". The inputs keep their names, and any of those others that
        would have the same name gets an underscore after it. Inputs with no names are called "x0", "x1" and so on.
        """
        return self._table().as_frame()

    def __repr__(self) -> str:
        return self._table().for_display().as_text()

    def _repr_html_(self) -> str:
        return self._table().for_display().as_html()

    def _table(self) -> PicksTable:
        return PicksTable(
            self.indices, self.x, self.prediction, self.low, self.high, self.chance, self.scores, self._names
        )

    if not TYPE_CHECKING:
        # This supplies the lazy fields. It is hidden from type checkers, which would otherwise accept any attribute.
        def __getattr__(self, name: str) -> object:
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"'Suggestion' object has no attribute {name!r}")
            # A field is worked out as it would have been during the call, even if it is first read under jit.
            with jax.enable_x64(self._report.has_float64), jax.core.eval_context():
                return getattr(self._report, name)

    def __getstate__(self) -> dict[str, object]:
        """Compute every field for a pickle or a copy, which leaves the Report out. It raises if `belief` does."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def report_picks(
    problem: SuggestProblem, surrogates: Surrogates, acquisition: Acquisition, picked: Picked
) -> Suggestion:
    """Return the Suggestion of the picks that this acquisition made. It computes nothing yet."""
    report = Report(problem, surrogates, acquisition, picked, has_float64=default_float() == np.float64)
    return build_unchecked(
        Suggestion, indices=picked.indices, x=picked.x, scores=picked.scores, _names=_names_in(problem), _report=report
    )


def _names_in(problem: SuggestProblem) -> ColumnNames:
    """Return the names of the inputs and the outputs. Those that have none are called after their positions."""
    schema, labels = problem.named_schema, problem.labels
    n_inputs = len(schema.levels)
    inputs = schema.names or tuple(f"x{column}" for column in range(n_inputs))
    if labels.classes is not None:
        return ColumnNames(inputs, tuple(map(str, labels.classes.values)))
    return ColumnNames(inputs, labels.names or tuple(map(str, range(labels.columns.shape[1]))))


@dataclasses.dataclass(frozen=True)
class Report:
    """The source of a Suggestion's lazy fields. It has a property of the same name for each.

    Attributes:
        problem: what `suggest` was asked.
        surrogates: the tuned models.
        picking_acquisition: what the picks were made by, which may have quick models in place of the exact ones.
        picked: the picks.
        has_float64: whether JAX had float64 on during the call.
    """

    problem: SuggestProblem
    surrogates: Surrogates
    picking_acquisition: Acquisition
    picked: Picked
    has_float64: bool

    # The models that are reported from

    @functools.cached_property
    def _exact(self) -> Acquisition:
        """Return the exact models. They are conditioned now, unless they made the picks."""
        picked_by_exact_models = self.picking_acquisition.has_exact_models
        if picked_by_exact_models:
            return self.picking_acquisition
        return build_exact_acquisition(self.problem, self.picking_acquisition.strategy, self.surrogates)

    @functools.cached_property
    def _near_picks(self) -> Acquisition:
        """Return the exact models, given the labels nearest to the picks if there are too many to factor."""
        return self._exact.conditioned_near(self.picked.inputs)

    @functools.cached_property
    def _near_incumbent(self) -> Acquisition:
        """Return the exact models, given the labels nearest to the best runs if there are too many to factor."""
        return self._exact.conditioned_near(self._exact.possible_incumbents)

    @functools.cached_property
    def _for_the_caller(self) -> Acquisition:
        """Return models that take runs as the caller writes them, and whose means rest on every label.

        It raises if there are more labels than a Gaussian process can take, although the picks needed only some.
        """

        def on_every_label(fitted: FittedOutput) -> FittedOutput:
            if not fitted.has_too_many_to_factor:
                return fitted
            check_label_count(len(fitted.x), fitted.model)
            return fitted.conditioned_on_all()

        acquisition = self._exact
        if not acquisition.takes_callers_inputs:
            acquisition = self.problem.domain.with_callers_inputs(acquisition)
        return acquisition.map_models(on_every_label)

    @property
    def _candidate_sample(self) -> np.ndarray:
        """Return a sample of the candidates, encoded as the exact models take them.

        Where those models take the caller's own form of inputs, the picks stand in for the sample.
        """
        if self._exact.takes_callers_inputs:
            return self.picked.inputs
        return self.surrogates.settings.preprocessing.pool_sample

    @functools.cached_property
    def belief(self) -> Belief:
        """Return the belief, with any range of the labels. The models that pick and report have none."""
        acquisition, ranges = self._for_the_caller, self.problem.goal.ranges
        fitted_outputs = tuple(
            fitted.with_label_range(ranges.get(output)) for output, fitted in enumerate(acquisition.fitted_outputs)
        )
        return dataclasses.replace(acquisition, fitted_outputs=fitted_outputs).belief

    @functools.cached_property
    def criterion(self) -> Criterion:
        """Return the criterion. If the picks were made among the rows of unsure class, it is restricted to them."""
        targets = self.picked.targets
        criterion = self._for_the_caller.criterion(targets)
        # The shortlist "unsure" is the rows whose two likeliest classes are closest. They are also the targets.
        if targets is None or self._exact.strategy.shortlist != "unsure":
            return criterion
        return Constrained(criterion, [OneOf(targets.x)])

    # Predictions at the picks

    @property
    def _can_predict(self) -> bool:
        return self._exact.has_labels and len(self.picked.inputs) > 0

    @functools.cached_property
    def _medians_and_intervals(self) -> np.ndarray:
        """Return the picks' medians and the two ends of their intervals, (3, k) or (3, k, t), or NaN if unknown."""
        x, labels = self.picked.inputs, self.problem.labels
        if labels.classes is not None or not self._can_predict:
            return np.full((3, len(x), *labels.shape), np.nan)
        by_output = [
            self.problem.goal.clip_to_range(output, fitted.medians_and_intervals(x))
            for output, fitted in enumerate(self._near_picks.fitted_outputs)
        ]
        return np.stack(by_output, axis=-1).reshape(3, len(x), *labels.shape)

    @functools.cached_property
    def prediction(self) -> np.ndarray:
        """Return the picks' medians, or their likeliest classes."""
        if self.problem.labels.classes is None or not self._can_predict:
            return self._medians_and_intervals[0]
        return np.asarray(classify(self._near_picks.fitted_outputs[0].belief, self.picked.inputs).label)

    @property
    def low(self) -> np.ndarray:
        return self._medians_and_intervals[1]

    @property
    def high(self) -> np.ndarray:
        return self._medians_and_intervals[2]

    @functools.cached_property
    def chance(self) -> np.ndarray:
        """Return each pick's chance of meeting the requirements."""
        x, n_runs = self.picked.inputs, len(self.problem.x)
        if not self._exact.has_labels:
            if self.problem.goal.required:
                return np.full(len(x), np.nan)
            if n_runs:
                # Every run has failed, and Laplace's rule of succession is all that there is to go by.
                return np.full(len(x), 1 / (n_runs + 2))
        return np.exp(self._near_picks.log_chance(x)) if len(x) else np.zeros(0)

    # The incumbent and the gain, which need a single aim

    @property
    def _aimed_output(self) -> int | None:
        """Return the output that has an aim, or None unless there is just one and it has labels."""
        aims = self.problem.goal.aims
        return next(iter(aims)) if len(aims) == 1 and self._exact.has_labels else None

    def _joint_prediction(self, output: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance of an output's warped latent values, at rows near the picks."""
        joint = predict_joint(self._near_picks.fitted_outputs[output].belief, x)
        return np.asarray(joint.mean, float), np.asarray(joint.covariance, float)

    @functools.cached_property
    def _incumbent(self) -> int | None:
        """Return which of the possible incumbents is predicted best, among those likely to satisfy `require=`."""
        output, x = self._aimed_output, self._exact.possible_incumbents
        if output is None or len(x) == 0:
            return None
        acquisition = self._near_incumbent
        # Where several labels equal a required bound, a *violation model* predicts where the requirement is broken.
        # A past run's own label is better evidence, and every possible incumbent's meets it, so that one is skipped.
        requirements = [
            requirement
            for required_output, requirement in acquisition.output_requirements.items()
            if required_output not in acquisition.violation_models
        ]
        likely = np.flatnonzero(is_probably_feasible(log_chance_of_meeting(requirements, x)))
        fitted = acquisition.fitted_outputs[output]
        utilities = self.problem.goal.utility(output, fitted.warp.inverse(fitted.means(x)))
        return int(likely[utilities[likely].argmax()]) if len(likely) else None

    @functools.cached_property
    def best(self) -> Best | None:
        """Return the incumbent and its prediction, or None if there is no incumbent."""
        output, incumbent = self._aimed_output, self._incumbent
        if output is None or incumbent is None:
            return None
        x = self._exact.possible_incumbents[incumbent, None]
        estimates = self._near_incumbent.fitted_outputs[output].medians_and_intervals(x)[:, 0]
        median, low, high = self.problem.goal.clip_to_range(output, estimates).tolist()
        run = self.problem.domain.past_run(self.surrogates.possible_incumbent_rows[incumbent])
        return Best(run, median, low, high)

    @functools.cached_property
    def gain(self) -> float | None:
        """Return how far the best pick that meets the requirements beats the incumbent, as a mean over joint draws.

        A draw in which no such pick beats the incumbent counts as 0. The result is None if `best` is.
        """
        output, incumbent = self._aimed_output, self._incumbent
        if output is None or incumbent is None or self.best is None:
            return None
        goal, acquisition = self.problem.goal, self._near_picks
        x = np.concatenate([acquisition.possible_incumbents[incumbent, None], self.picked.inputs[:GAIN_PICKS]])
        rng = np.random.default_rng(self.problem.seed)
        warped_draws = normal_draws(*self._joint_prediction(output, x), rng)
        draws = goal.clip_to_range(output, acquisition.fitted_outputs[output].warp.inverse(warped_draws))

        past_labels = self.problem.labels.columns[self.surrogates.possible_incumbent_rows, output].astype(float)
        # The greater the fraction of inputs that are discrete, the less a draw may beat the best past label by.
        discrete_share = share_of_discrete_inputs(self._candidate_sample, self.problem.domain.schema.categories)
        utilities = cap_improvements(goal.utility(output, draws), goal.utility(output, past_labels), discrete_share)
        meets_requirements = np.log(rng.random(utilities.shape)) <= acquisition.log_chance(x)
        # Each row is a draw, whose column 0 is the incumbent.
        gain = np.where(meets_requirements, utilities - utilities[:, :1], 0).max(1).mean()
        # A sign of 0 means that the aim is a number to hit.
        if goal.sign(output) == 0:
            return float(gain)
        # The incumbent's prediction plus the gain must be a label that is possible.
        best_possible = goal.utility(output, goal.clip_to_range(output, np.array([-np.inf, np.inf]))).max()
        return float(min(gain, best_possible - goal.utility(output, np.array(self.best.prediction))))

    # The strategy

    @functools.cached_property
    def strategy(self) -> Strategy:
        """Return the strategy, with the remarks on fitting and picking, and the trust in earlier tasks."""
        strategy = self._exact.strategy
        remarks = self.surrogates.remarks + self._remarks_on_replicates()
        return dataclasses.replace(strategy, remarks=remarks, trust=self._trust_in_earlier_tasks())

    def _remarks_on_replicates(self) -> tuple[str, ...]:
        """Return a remark if some of a search's first picks are so close that the noise would hide how they differ."""
        output, x = self._aimed_output, self.picked.inputs[:REPLICATE_PICKS]
        if output is None or len(x) < 2:
            return ()
        mean, covariance = self._joint_prediction(output, x)
        variances = covariance.diagonal()
        expected_squared_differences = np.square(mean - mean[:, None]) + variances + variances[:, None] - 2 * covariance
        noise_variance = self._exact.fitted_outputs[output].noise_variance
        is_close = expected_squared_differences < noise_variance / REPLICATE_NOISE_RATIO
        count = np.tril(is_close, -1).any(1).sum()
        remark = (
            f"{count} of the first {len(x)} picks are in effect replicates of others: noise will hide the difference."
        )
        return (remark,) if count else ()

    def _trust_in_earlier_tasks(self) -> tuple[float, ...]:
        """Return how closely the models follow each earlier task, as a mean over the outputs that those tasks have."""
        informed = [fitted for fitted in self._exact.fitted_outputs if fitted.earlier_means is not None]
        if not informed:
            return ()
        n_tasks = cast(TaskMeans, informed[0].earlier_means).n_tasks
        # "guided" means that labels are still few, so the picks follow the tasks' average, in which all count alike.
        if self._exact.strategy.criterion == "guided":
            return (1.0,) * n_tasks
        if not self._exact.has_labels:
            return (0.0,) * n_tasks
        sample = self._candidate_sample[:AVERAGED_ROWS]
        return tuple(np.mean([trust_in_tasks(fitted, sample) for fitted in informed], axis=0).tolist())
