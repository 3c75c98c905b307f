"""Searches with no pool, as Optuna objectives, so that any sampler runs on the same work. Each is to be minimised."""

from collections.abc import Callable, Iterable

import numpy as np
import optuna
from optuna import Trial
from optuna.samplers import BaseSampler


def _box(trial: Trial, size: int, low: float, high: float) -> np.ndarray:
    return np.array([trial.suggest_float(f"x{i}", low, high) for i in range(size)])


def hartmann(trial: Trial) -> float:
    steep = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    wells = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
    wells += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
    depths = np.exp(-(steep * np.square(_box(trial, 6, 0, 1) - np.array(wells) / 1e4)).sum(1))
    return 3.32237 - float(depths @ [1, 1.2, 3, 3.2])


def goldstein_price(trial: Trial) -> float:
    """The labels span six decades."""
    a, b = _box(trial, 2, -2, 2)
    first = 1 + (a + b + 1) ** 2 * (19 - 14 * a + 3 * a * a - 14 * b + 6 * a * b + 3 * b * b)
    return first * (30 + (2 * a - 3 * b) ** 2 * (18 - 32 * a + 12 * a * a + 48 * b - 36 * a * b + 27 * b * b)) - 3


def rosenbrock(trial: Trial) -> float:
    x = _box(trial, 4, -5, 10)
    return float((100 * np.square(x[1:] - x[:-1] ** 2) + np.square(1 - x[:-1])).sum())


def levy(trial: Trial) -> float:
    """Twenty inputs. The box is off centre, so that its middle is no answer."""
    w = 1 + (_box(trial, 20, -12, 6) - 1) / 4
    middle = (np.square(w[:-1] - 1) * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)).sum()
    return float(np.sin(np.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2))


def mixed(trial: Trial) -> float:
    """Log, integer, stepped, categorical and conditional parameters. A rate that is too high fails the trial."""
    rate, depth = trial.suggest_float("rate", 1e-5, 1, log=True), trial.suggest_int("depth", 1, 12)
    drop, kind = trial.suggest_float("drop", 0, 0.8, step=0.05), trial.suggest_categorical("kind", ["a", "b", "c", "d"])
    extra = (
        4 * (trial.suggest_float("momentum", 0, 1) - 0.85) ** 2 if kind == "c" else {"a": 0.3, "b": 0.8, "d": 1.5}[kind]
    )
    if rate * depth > 0.25:
        return float("nan")
    return float(np.log10(rate * depth / 0.08) ** 2 / 2 + ((depth - 7) / 5) ** 2 + 3 * (drop - 0.25) ** 2 + extra)


def descent(trial: Trial) -> float:
    """Real training: forty steps with momentum on an ill-conditioned least-squares problem. Many settings diverge."""
    rate, momentum = trial.suggest_float("rate", 1e-4, 10, log=True), trial.suggest_float("momentum", 0, 0.99)
    decay, nesterov = trial.suggest_float("decay", 0.9, 1), trial.suggest_categorical("nesterov", [False, True])
    curvature, weights, speed = np.geomspace(0.1, 10, 20), np.ones(20), np.zeros(20)
    for step in range(40):
        speed = momentum * speed - rate * decay**step * curvature * (weights + nesterov * momentum * speed)
        weights = weights + speed
    return float(curvature @ weights**2 / 2)


PROBLEMS = (hartmann, goldstein_price, rosenbrock, levy, mixed, descent)


def regret(
    problem: Callable[[Trial], float], sampler: Callable[[int], BaseSampler], seeds: Iterable[int] = range(10)
) -> float:
    """The median over seeds of the best value in 60 trials, run five at a time. No problem goes below zero."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    found = []
    for seed in seeds:
        study = optuna.create_study(sampler=sampler(seed))
        for _ in range(12):
            trials = [study.ask() for _ in range(5)]
            for trial, value in zip(trials, [problem(trial) for trial in trials], strict=True):
                study.tell(trial, state=optuna.trial.TrialState.FAIL) if np.isnan(value) else study.tell(trial, value)
        found.append(study.best_value)
    return float(np.median(found))
