"""This module makes the decisions of `suggest`: its `Strategy`, and the settings of its models.

It fits nothing and picks nothing. The table in "How suggest picks", in docs/methods.md, sums up the strategies. A
*search* optimises some output, as opposed to learning the function. The *picks* are the rows that are chosen, and the
*shortlist* is the candidates that they are chosen among. A *width* is a length scale, and a *warp* is a monotone map of
the labels. *Earlier tasks* are related data sets, from `earlier=`. strategy.py describes each name that is chosen here.
"""

import dataclasses
import math

import numpy as np

from .._fit.constants import (
    COVARIANCE_ROWS,
    FEW_LABELS,
    LARGE_BATCH,
    POOL_TUNING_ROWS,
    SHORTLIST_ROWS,
    SPACE_PRIOR,
    SPACE_TUNING_ROWS,
    SUGGEST_FACTORED_ROWS,
    SUGGEST_LEFT_OUT_ROWS,
    TUNING_ROWS_PER_RESERVED,
    WIDTH_OVER_SPACING,
    Hyperprior,
)
from .._fit.tuned_model import ModelSettings, RowLimits
from .._fit.warp import widest_warp_bounds
from .._inference.model import Model
from .._preprocessing.inputs import fit_preprocessing, skewness
from ..criteria._core import Criterion, GreedyMethod, has_row_score, innermost
from ..criteria._front import AIM_SIGNS
from .arguments import SuggestProblem
from .domains.pool import PoolDomain
from .domains.space import SpaceDomain
from .earlier import can_guide, ranked_by_goal
from .strategy import LEARNING_CRITERIA, Strategy


def choose_strategy(problem: SuggestProblem) -> Strategy:
    """Choose the labels' scale, the model, the criterion and the shortlist. The batch's size plays no part."""
    _check_learning_options(problem)
    criterion = _choose_criterion(problem)
    return Strategy(_choose_scale(problem), _choose_model(problem), criterion, _choose_shortlist(problem, criterion))


def _is_search(problem: SuggestProblem) -> bool:
    """Say whether some output has an aim, and there are labels to pursue it by."""
    return bool(problem.goal.aims) and problem.has_informative_labels


def _check_learning_options(problem: SuggestProblem) -> None:
    """Raise if `learn_by=` is unknown, or if it or `targets=` comes with an aim that has no use for it."""
    learn_by, has_criterion = problem.learn_by, problem.callers_criterion is not None
    if learn_by not in (None, *LEARNING_CRITERIA):
        raise ValueError(f"Expected one of {list(LEARNING_CRITERIA)} for learn_by; got {learn_by!r}.")
    if learn_by is not None and (_is_search(problem) or has_criterion):
        raise ValueError(f'learn_by={learn_by!r} is for aim="learn", and a search has its own criterion. Omit one.')
    has_other_aim = bool(problem.goal.aims) or has_criterion or problem.sought_class is not None
    if problem.targets is not None and (has_other_aim or learn_by not in (None, "i-optimal")):
        raise ValueError('targets= says where to learn, by I-optimal picks. Pass aim="learn" or "classify" with it.')


def _has_default_model(problem: SuggestProblem) -> bool:
    return isinstance(problem.model, str) and problem.model == "smooth"


def _choose_scale(problem: SuggestProblem) -> str:
    """Name how the labels are modelled. Only a search with the default model warps them."""
    if problem.labels.classes is not None:
        return "indicators"
    if not _is_search(problem) or not _has_default_model(problem) or problem.sharpen is False:
        return "as given"
    return "sharpened" if problem.sharpen else "by evidence"


def _choose_model(problem: SuggestProblem) -> str:
    """Name the kind of model. A search of a Space gets the default one with a "local" prior."""
    if isinstance(problem.model, Model):
        return "your own"
    if _is_search(problem) and isinstance(problem.domain, SpaceDomain) and _has_default_model(problem):
        return "local"
    return str(problem.model)


def _choose_criterion(problem: SuggestProblem) -> str:
    """Name the acquisition function, which `Acquisition.criterion` later makes.

    Before there are enough labels, "guided" follows the earlier tasks' predictions, and "spread" fills the space.
    "learning" is I-optimality over the candidates, "targets" over the caller's targets, and "margin" over the rows of
    least sure class. "hunt" seeks the rows likeliest to be of one class, and "feasibility" those likeliest to meet the
    requirements. "improvement" and "hypervolume" are the expected improvements for one aim and for several.
    """
    if problem.targets is not None:
        return "targets"
    if _follows_earlier_tasks(problem):
        return "guided"
    if problem.learn_by is not None:
        return problem.learn_by
    if (criterion := _usable_callers_criterion(problem)) is not None:
        return _name_of(criterion)
    if not problem.has_informative_labels:
        return "spread"
    if problem.sought_class is not None:
        return "hunt"
    if not problem.goal.aims:
        return "learning" if problem.labels.classes is None else "margin"
    if problem.goal.required and not problem.is_feasible.any():
        return "feasibility"
    first_aim, *further_aims = problem.goal.aims.values()
    has_one_direction = isinstance(first_aim, str) and not further_aims  # Any other aim is a number to hit.
    return "improvement" if has_one_direction else "hypervolume"


def _follows_earlier_tasks(problem: SuggestProblem) -> bool:
    """Say whether earlier tasks know more of where the goal is met than the few labels so far do."""
    goal = problem.goal
    learns_with_requirements = bool(goal.required) and problem.learn_by is None and problem.callers_criterion is None
    if not (goal.aims or learns_with_requirements) or problem.is_labelled.sum() >= FEW_LABELS:
        return False
    # The ranking gives each task one output, which orders its runs by the goal.
    return can_guide(ranked_by_goal(goal, problem.earlier_tasks), output=0)


def _usable_callers_criterion(problem: SuggestProblem) -> Criterion | None:
    """Return the caller's criterion, or None if it would score each row alone by a built-in model with no labels."""
    criterion = problem.callers_criterion
    if criterion is None or problem.has_informative_labels or isinstance(problem.model, Model):
        return criterion
    return None if has_row_score(criterion) else criterion


def _choose_shortlist(problem: SuggestProblem, criterion: str) -> str:
    """Name the way in which the candidates are screened.

    In a Space they are "evolved" towards high scores, or else spread "even". Of a pool it keeps "all", the most
    "promising", a "random" sample, those "near" the targets, or those whose class is most "unsure".
    """
    callers_criterion = _usable_callers_criterion(problem)
    caller_scores_rows = callers_criterion is not None and has_row_score(callers_criterion)
    # Only a criterion that scores each row alone can rank the candidates before any is picked.
    can_rank = _is_search(problem) or criterion in ("guided", "hunt") or caller_scores_rows
    needs_every_row = criterion in LEARNING_CRITERIA or (callers_criterion is not None and not caller_scores_rows)
    if math.isinf(problem.domain.n_candidates):
        return "evolved" if can_rank else "even"
    if criterion == "margin":
        return "unsure"
    if problem.domain.n_candidates <= SHORTLIST_ROWS or needs_every_row:
        return "all"
    if can_rank:
        return "promising"
    return "random" if problem.targets is None else "near"


def choose_settings(problem: SuggestProblem, strategy: Strategy) -> ModelSettings:
    """Find how to fill and standardise the inputs, and return that with the other settings that all outputs share."""
    domain = problem.domain
    preprocessing = fit_preprocessing(
        problem.x[problem.is_usable], domain.summary(), domain.schema, problem.takes_missing, problem.seed
    )
    if strategy.model == "local":
        prior, n_tuning_rows = SPACE_PRIOR, SPACE_TUNING_ROWS
    else:
        prior, n_tuning_rows = Hyperprior(), POOL_TUNING_ROWS
    n_future_rows = len(problem.pending) + problem.k
    width_factor = 1.0
    if not problem.has_informative_labels:
        # This is the spacing of that many runs on a grid in a unit cube, with an axis for each input that is kept.
        spacing = (len(problem.x) + n_future_rows) ** (-1 / len(preprocessing.kept))
        width_factor = min(1, WIDTH_OVER_SPACING * spacing)
    return ModelSettings(
        preprocessing=preprocessing,
        seed=problem.seed,
        model=problem.model,
        additive=tuple(sorted(problem.named_schema.positions(problem.additive, "additive"))),
        prior=prior,
        n_tuning_rows=n_tuning_rows,
        dtype=problem.dtype,
        row_limits=RowLimits(
            n_factored=SUGGEST_FACTORED_ROWS,
            max_calibration_rows=SUGGEST_LEFT_OUT_ROWS,
            min_padded_rows=_min_padded_rows(problem, strategy),
        ),
        # A search's labels crowd near the best, so some tuning rows are reserved for each half of the labels' range.
        n_from_each_half=n_tuning_rows // TUNING_ROWS_PER_RESERVED if problem.goal.aims else 0,
        n_future_rows=n_future_rows,
        width_factor=width_factor,
        sought_class=problem.sought_class,
    )


def _screens_a_large_pool(problem: SuggestProblem, strategy: Strategy) -> bool:
    is_large_pool = isinstance(problem.domain, PoolDomain) and problem.domain.n_candidates > SHORTLIST_ROWS
    return is_large_pool and strategy.shortlist != "all"


def _min_padded_rows(problem: SuggestProblem, strategy: Strategy) -> int:
    """Return how many rows to pad a Gaussian process to, or 0. Without that, large batches recompile in every round."""
    if problem.k < LARGE_BATCH or not _screens_a_large_pool(problem, strategy):
        return 0
    # A process that is padded in this way has no reverse-mode derivative. A criterion that overrides `describe` can
    # read the belief, and so might take one.
    criterion = problem.callers_criterion
    if criterion is not None and type(innermost(criterion)).describe is not Criterion.describe:
        return 0
    # Memory is quadratic in the padded size, so it is halved if four more batches would still fit.
    stays_small = len(problem.x) + 4 * problem.k <= SUGGEST_FACTORED_ROWS // 2
    return SUGGEST_FACTORED_ROWS // 2 if stays_small else SUGGEST_FACTORED_ROWS


def settings_for_search(
    settings: ModelSettings, strategy: Strategy, aim: str | float | None, labels: np.ndarray
) -> ModelSettings:
    """Return the settings for one output of a search, with bounds on its warp and a prior that suit its labels, (n,).

    Left to itself, the marginal likelihood explains a few outstanding combinations of levels as noise or as spikes, or
    flattens them by a warp. A search gains more by believing them, and recombining their levels. So the more of the
    columns are categorical, the less the warp may flatten the good labels, and the more the prior allows for rare good
    runs. That holds for an aim to maximise or minimise. With an aimed value, or with no aim (an output that has only a
    requirement), the prior is unchanged, and the warp's bounds are not narrowed.
    """
    low, high = widest_warp_bounds(labels) if strategy.scale in ("by evidence", "sharpened") else (0.0, 0.0)
    if not isinstance(aim, str):
        return dataclasses.replace(settings, warp_bounds=(low, high))
    categorical_share = float(np.mean(~settings.preprocessing.is_numeric))
    # `low` and `high` bound the warp's strength. "sharpened" fixes it at the bound that most stretches the good labels.
    # A negative strength stretches the high labels apart, and a positive one flattens them.
    if strategy.scale == "sharpened":
        warp_bounds = (low, low) if aim == "maximize" else (high, high)
    elif aim == "maximize":
        warp_bounds = low, high * (1 - categorical_share)
    else:
        warp_bounds = low * (1 - categorical_share), high
    skew_to_good_side = AIM_SIGNS[aim] * skewness(labels / (np.ptp(labels) or 1))
    rarity = categorical_share * float(np.clip(skew_to_good_side, 0, 1))
    return dataclasses.replace(settings, warp_bounds=warp_bounds, prior=settings.prior.for_rare_good_runs(rarity))


def quick_settings(problem: SuggestProblem, strategy: Strategy, settings: ModelSettings) -> ModelSettings | None:
    """Return the settings of a model that only picks, or None if the exact model makes the picks.

    Such a model keeps one floating-point type as labels are added, so that later rounds need not compile again.
    """
    uses_our_criterion = problem.callers_criterion is None
    if strategy.shortlist == "evolved" and uses_our_criterion:
        return dataclasses.replace(settings, precision="float64")
    if not _screens_a_large_pool(problem, strategy):
        return None
    row_limits = settings.row_limits
    if strategy.shortlist == "promising" and uses_our_criterion:
        # A search goes mostly by the mean, so its covariance may rest on a sample. Padding then costs little memory.
        min_padded_rows = SUGGEST_FACTORED_ROWS if row_limits.min_padded_rows else 0
        row_limits = row_limits._replace(n_covariance=COVARIANCE_ROWS, min_padded_rows=min_padded_rows)
    return dataclasses.replace(settings, precision="float32", row_limits=row_limits)


def exact_settings(settings: ModelSettings) -> ModelSettings:
    """Return the settings of the model that is reported, which has no extra padding for later rounds."""
    return dataclasses.replace(settings, row_limits=settings.row_limits._replace(min_padded_rows=0))


def _name_of(criterion: Criterion) -> str:
    """Return what a Strategy calls a criterion that the caller passed."""
    unwrapped = innermost(criterion)
    return "a function" if unwrapped.greedy_method == GreedyMethod.FUNCTION else type(unwrapped).__name__
