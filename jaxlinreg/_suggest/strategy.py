"""What `suggest` decides, from a description of the job. The rest of the recipe carries it out."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .._fit.constants import SHORTLIST_ROWS
from .._fit.warp import bend_limits
from .._preprocessing.inputs import Preprocessing, skew
from ..criteria._front import SIGNS
from .goal import Goal

LEARNING_CRITERIA = ("i-optimal", "variance", "d-optimal", "a-optimal", "coverage")

_WORDS = {
    "scale": {
        "as given": "the labels as they are",
        "indicators": "a column of 0 and 1 for each class",
        "by evidence": "the labels, bent along a logarithm as far as the evidence asks",
        "sharpened": "the logarithm of each label's shortfall from the best",
    },
    "model": {
        "smooth": "a Gaussian process with a line and a Matérn kernel",
        "your own": "your own, tuned by the evidence",
        "local": "a Gaussian process with short widths and no line, which keeps a search out of the corners",
    },
    "criterion": {
        "spread": "spread the picks evenly, since the labels say nothing yet",
        "learning": "lower the variance over the candidates the most (I-optimal), above all where the model errs",
        "margin": "lower the variance the most (I-optimal) among the rows whose class is least sure",
        "improvement": "the greatest expected improvement on the best value that is still within reach",
        "hypervolume": "the greatest expected gain beyond the Pareto front",
        "guided": "the rows that the earlier tasks expect most of, apart from each other, until there are more labels",
        "hunt": "the rows that are likeliest to be of that class, apart from each other",
        "targets": "lower the variance at the targets the most (I-optimal)",
        "feasibility": "the best chance of keeping the limits, since no run has kept them yet",
    },
    "shortlist": {
        "all": "none, so every eligible row is a candidate for every pick",
        "random": f"{SHORTLIST_ROWS:,} eligible rows at random, since more would only add extreme ones",
        "promising": f"the {SHORTLIST_ROWS:,} most promising eligible rows, with a few at random",
        "unsure": "the rows whose two likeliest classes are closest",
        "near": "the eligible rows that are nearest to the targets, and as many at random",
        "even": "runs that fill the space evenly",
        "evolved": "runs all over the space and near the best so far, refined by an evolution strategy",
    },
}


@dataclasses.dataclass(frozen=True)
class Strategy:
    """What `suggest` chose, each as a short name. It prints in plain words.

    Attributes:
        scale: how the labels are modelled.
        model: the kind of model.
        criterion: what the picks are made by.
        shortlist: what they are made among.
        remarks: what else is worth knowing about these data and picks.
        trust: for each earlier task, how closely the model follows it: 1 wholly, 0 not at all, and −1 in reverse.
    """

    scale: str
    model: str
    criterion: str
    shortlist: str
    remarks: tuple[str, ...] = ()
    trust: tuple[float, ...] = ()

    def __str__(self) -> str:
        choices = {topic: getattr(self, topic) for topic in _WORDS}
        lines = [f"{topic.title()}: {_WORDS[topic].get(own, f'{own}, as asked')}." for topic, own in choices.items()]
        if self.trust:
            lines.append(f"Trust in each earlier task, from −1 to 1: {', '.join(f'{own:z.2f}' for own in self.trust)}.")
        return "\n".join([*lines, *self.remarks])


class Situation(NamedTuple):
    """The job. `n_candidates` is infinite for a Space whose runs are too many to list."""

    goal: Goal
    has_labels: bool
    has_classes: bool
    has_met_limits: bool
    n_candidates: float
    is_space: bool
    model: str
    learn_by: str | None
    sharpen: bool | None
    #: The name of the criterion that the caller gave as the aim, if any, and whether it scores each row alone.
    criterion: str | None = None
    has_score: bool = False
    #: Whether a class is sought, whether the caller gave targets, and whether earlier tasks know more than the labels.
    is_hunt: bool = False
    has_targets: bool = False
    is_guided: bool = False


def decide(job: Situation) -> Strategy:
    """The scale, the model, the criterion and the shortlist. Neither k nor the number of labels has any say."""
    aims = list(job.goal.aims.values()) if job.has_labels else []
    if job.learn_by not in (None, *LEARNING_CRITERIA):
        raise ValueError(f"Expected one of {list(LEARNING_CRITERIA)} for learn_by; got {job.learn_by!r}.")
    if job.learn_by is not None and (aims or job.criterion):
        raise ValueError(f'learn_by={job.learn_by!r} is for aim="learn", and a search has its own criterion. Omit one.')

    if job.has_targets and (job.goal.aims or job.criterion or job.is_hunt or job.learn_by not in (None, "i-optimal")):
        raise ValueError('targets= says where to learn, by I-optimal picks. Pass aim="learn" or "classify" with it.')
    if job.has_classes:
        scale = "indicators"
    elif not aims or job.model != "smooth" or job.sharpen is False:
        scale = "as given"
    else:
        scale = "sharpened" if job.sharpen else "by evidence"

    model = "local" if aims and job.is_space and job.model == "smooth" else job.model

    is_given = job.criterion is not None and (job.has_labels or not job.has_score or job.model == "your own")
    if job.has_targets:
        criterion = "targets"
    elif job.is_guided:
        criterion = "guided"
    elif job.learn_by is not None or is_given:
        criterion = job.learn_by or str(job.criterion)
    elif not job.has_labels:
        criterion = "spread"
    elif job.is_hunt:
        criterion = "hunt"
    elif not aims:
        criterion = "margin" if job.has_classes else "learning"
    elif job.goal.limits and not job.has_met_limits:
        criterion = "feasibility"
    else:
        criterion = "improvement" if len(aims) == 1 and isinstance(aims[0], str) else "hypervolume"

    is_ranked = bool(aims) or criterion in ("guided", "hunt") or (is_given and job.has_score)
    if math.isinf(job.n_candidates):
        shortlist = "evolved" if is_ranked else "even"
    elif criterion == "margin":
        shortlist = "unsure"
    elif job.n_candidates <= SHORTLIST_ROWS or criterion in LEARNING_CRITERIA or (is_given and not job.has_score):
        shortlist = "all"
    else:
        shortlist = "promising" if is_ranked else "near" if job.has_targets else "random"
    return Strategy(scale, model, criterion, shortlist)


def search_scale(
    strategy: Strategy, aim: str | float | None, survey: Preprocessing, labels: np.ndarray
) -> tuple[tuple[float, float], float]:
    """For one output: the range that its bend may take, and how far to trust its best labels, from 0 to 1.

    Left to itself, the evidence explains a few outstanding combinations of levels as noise or as spikes, or flattens
    them by a logarithm. A search gains more by believing them, and recombining their levels.
    """
    low, high = bend_limits(labels) if strategy.scale in ("by evidence", "sharpened") else (0.0, 0.0)
    if not isinstance(aim, str):
        return (low, high), 0.0
    categorical = float(np.mean(~survey.is_numeric))
    trust = categorical * float(np.clip(SIGNS[aim] * skew(labels / (np.ptp(labels) or 1)), 0, 1))
    if strategy.scale == "sharpened":
        return (low, low) if aim == "maximize" else (high, high), trust
    return (low, high * (1 - categorical)) if aim == "maximize" else (low * (1 - categorical), high), trust
