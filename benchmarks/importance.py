"""Importance: where a study's belief, and Optuna's own measure, rank a parameter that the objective never uses."""

import numpy as np
import optuna

import jaxlinreg as jlr
from jaxlinreg.optuna import Sampler

from . import studies
from .measure import Row

SAMPLERS = {"our sampler": Sampler, "TPE": optuna.samplers.TPESampler}


def study_with_an_unused_parameter(job, sampler, seed):
    def objective(trial):
        trial.suggest_float("unused", 0, 1)
        return job(trial)

    # Hyperband assigns trials to brackets by the study's name.
    study = optuna.create_study(study_name=str(seed), sampler=sampler(seed=seed), pruner=studies.JOBS[job]())
    study.optimize(objective, studies.TRIALS)
    return study


def verdict(importance):
    """Whether the unused parameter is last, which a tie is not, and its share of all the parameters' importance."""
    others = [value for name, value in importance.items() if name != "unused"]
    return importance["unused"] < min(others), importance["unused"] / sum(importance.values())


def rows(shrink):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(max(1, 10 // shrink))
    for name, sampler in SAMPLERS.items():
        for job in studies.JOBS:
            finished = [study_with_an_unused_parameter(job, sampler, seed) for seed in seeds]
            ours = [verdict(jlr.summary(Sampler.belief(study)).importance) for study in finished]
            theirs = [verdict(optuna.importance.get_param_importances(study)) for study in finished]
            (last, share), (its_last, its_share) = np.mean(ours, axis=0), np.mean(theirs, axis=0)
            workload = f"`{job.__name__}` under {name}"
            target = 0.9 if sampler is Sampler else -np.inf
            yield Row(f"{workload}: studies that rank it last", None, f"Optuna {its_last:.0%}", last, "{:.0%}", target)
            yield Row(f"{workload}: its mean share", None, f"Optuna {its_share:.3f}", share, "{:.3f}")
