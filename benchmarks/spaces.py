"""Spaces: the Optuna sampler beside TPESampler and GPSampler."""

import warnings

import jax
import numpy as np
import optuna

import jaxlinreg as jlr
from examples import tune_sklearn
from jaxlinreg.optuna import Sampler

from . import searches, studies
from .measure import Row, Run, first_call, in_new_process, peer, speed_up, timed

PEERS = {
    "TPE": lambda seed: optuna.samplers.TPESampler(seed=seed),
    "GP": lambda seed: optuna.samplers.GPSampler(seed=seed),
}


def ours(seed):
    return Sampler(seed=seed)


def zdt1(trial):
    x = np.array([trial.suggest_float(f"x{i}", 0, 1) for i in range(5)])
    rest = 1 + 9 * x[1:].mean()
    return x[0], rest * (1 - np.sqrt(x[0] / rest))


def branin_currin(trial):
    a, b = (trial.suggest_float(name, 0, 1) for name in "ab")
    u = 15 * a - 5
    v = 15 * b
    branin = (v - 5.1 * u**2 / (4 * np.pi**2) + 5 * u / np.pi - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(u) + 10
    ratio = (2300 * a**3 + 1900 * a**2 + 2092 * a + 60) / (100 * a**3 + 500 * a**2 + 4 * a + 20)
    return branin, (1 - np.exp(-0.5 / max(b, 1e-12))) * ratio


# Each with the corner that its hypervolume is measured from.
FRONTS = {zdt1: (1.1, 1.1), branin_currin: (18, 6)}


def hypervolume(values, corner):
    """The area that two-objective values beat, up to the corner."""
    first, second = np.minimum(sorted(values), corner).T
    return float(np.diff(first, append=corner[0]) @ (corner[1] - np.minimum.accumulate(second)))


def front_found(problem, sampler, seeds):
    areas = []
    for seed in seeds:
        study = optuna.create_study(directions=["minimize"] * 2, sampler=sampler(seed))
        study.optimize(problem, 60)
        areas.append(hypervolume([trial.values for trial in study.trials], FRONTS[problem]))
    return float(np.median(areas))


def real_job(trial):
    settings = {}
    for name, values in tune_sklearn.PARAMETERS.items():
        if isinstance(values, list):
            settings[name] = trial.suggest_categorical(name, values)
        elif name != "degree":
            settings[name] = trial.suggest_float(name, values.low, values.high, log=values.log, step=values.step)
        elif settings["kernel"] == "poly":
            settings[name] = trial.suggest_int(name, values.low, values.high)
    return tune_sklearn.error(**settings)


def tuned_error(sampler, seeds):
    found = []
    for seed in seeds:
        study = optuna.create_study(sampler=sampler(seed))
        study.optimize(real_job, sum(tune_sklearn.BATCHES))
        found.append(study.best_value)
    return float(np.median(found))


def crashing_regret(problem, seed, share):
    """After 50 trials that did not crash, when this share of all the trials do, at random."""
    rng = np.random.default_rng(seed)
    study = optuna.create_study(sampler=ours(seed))
    for _ in range(50):
        while rng.random() < share:
            problem(trial := study.ask())
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        study.optimize(problem, 1)
    return study.best_value


def adopted_regrets(problem, size, noise, seed):
    """After 50 noisy runs in the unit box: the true values of `Suggestion.best` and of the run with the best label."""
    rng = np.random.default_rng(seed)
    space = jlr.Space({f"x{i}": jlr.Range(0, 1) for i in range(size)})
    runs = []
    values = []
    labels = []
    for k in (10, 10, 10, 10, 10, 1):
        new = jlr.suggest(runs, labels, space, k, aim="minimize", key=jax.random.key(seed))
        if k > 1:
            runs += new.x
            values += [problem(optuna.trial.FixedTrial(run)) for run in new.x]
            labels += list(values[-k:] + noise * rng.normal(size=k))
    return values[runs.index(new.best.x)], values[np.argmin(labels)]


def bowl(trial):
    return 4 * sum((trial.suggest_float(f"x{i}", 0, 1) - 0.3) ** 2 for i in range(3))


def seconds_for_a_trial(sampler, n_past):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(searches.hartmann, n_past)
    study.sampler = sampler(0)
    study.optimize(searches.hartmann, 1)
    return np.median([timed(lambda: study.optimize(searches.hartmann, 1), 1)[0] for _ in range(7)])


def whole_study(name):
    return first_call(lambda: searches.regret(getattr(searches, name), ours, [0]))


def beside_peers(measure):
    """Our figure, the peers', and theirs as text."""
    theirs = {name: measure(sampler) for name, sampler in PEERS.items()}
    return measure(ours), theirs.values(), ", ".join(f"{name} {value:.4g}" for name, value in theirs.items())


def rows(shrink):
    peer("torch", "torch")  # for GPSampler
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    for n_past in (60, 500 // shrink):
        own, its = (seconds_for_a_trial(sampler, n_past) for sampler in (ours, PEERS["GP"]))
        yield speed_up(f"a trial after {n_past}", Run(own, 0, 0, None), "GP", its, 2)
    study = in_new_process(whole_study, "mixed")
    yield Row("a study of `mixed`: compiling", study, "", study.compile_seconds, "{:.1f} s", at_most=5)

    seeds = range(max(1, 10 // shrink))
    for problem in FRONTS:
        own, theirs, against = beside_peers(lambda sampler, problem=problem: front_found(problem, sampler, seeds[:3]))
        yield Row(f"`{problem.__name__}`: median hypervolume", None, against, own, "{:.4g}", max(theirs))
    own, theirs, against = beside_peers(lambda sampler: tuned_error(sampler, seeds[:7]))
    yield Row("`examples/tune_sklearn.py`: median error", None, against, own, "{:.4g}", at_most=min(theirs))

    for job, pruner in studies.JOBS.items():
        own, its = (studies.best_loss(job, pruner, sampler, seeds[:7]) for sampler in (ours, PEERS["TPE"]))
        yield Row(f"`{job.__name__}`: median loss", None, f"TPE {its:.4g}", own, "{:.4g}", at_most=its)
    for problem in (searches.hartmann, searches.goldstein_price, searches.rosenbrock):
        clean, crashing = (
            np.median([crashing_regret(problem, seed, share) for seed in seeds[:7]]) for share in (0, 0.2)
        )
        name = f"`{problem.__name__}`: regret when a fifth crash"
        yield Row(name, None, f"none crash {clean:.3g}", crashing / clean, "{:.2f} times", at_most=3)
    for problem, size, noise in ((bowl, 3, 0.2), (searches.hartmann, 6, 0.3)):
        adopted, luckiest = np.mean([adopted_regrets(problem, size, noise, seed) for seed in seeds], axis=0)
        name = f"`{problem.__name__}` with noise {noise}: regret of `best`"
        yield Row(name, None, f"the best label {luckiest:.3g}", adopted, "{:.3g}", at_most=luckiest)
