"""Promises: `gain`, `chance` and the interval of `best`, beside what then comes."""

import itertools

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from . import campaigns, measure
from .measure import Row, data_file
from .search import hartmann_regret

REACTIONS = ("direct_arylation", "buchwald_hartwig", "suzuki")
#: Each with its number of inputs and its noise.
FUNCTIONS = {
    "bowl": (lambda x: -4 * np.square(x - 0.3).sum(1), 3, 0.2),
    "waves": (lambda x: np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1]) + x[:, 2] * x[:, 3], 4, 0.1),
    "hartmann": (lambda x: -hartmann_regret(x), 6, 0.1),
}


class InASpace:
    def __init__(self, name, rng):
        self.function, d, self.noise = FUNCTIONS[name]
        self.among = jlr.Space({f"x{j}": jlr.Range(0, 1) for j in range(d)})
        self.first = rng.random((6, d))
        self.options = {}

    def value(self, runs):
        return self.function(runs)


class InATable:
    """Its results are all that is known of the true values, so they count as having no noise."""

    noise = 0

    def __init__(self, name, rng):
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        self.results = {row.tobytes(): result for row, result in zip(table.x, table.y, strict=True)}
        self.among = table.x
        self.first = rng.permutation(table.x)[:6]
        self.options = {"categorical": table.categorical}

    def value(self, runs):
        return np.array([self.results[row.tobytes()] for row in runs])


def as_array(runs):
    return pd.DataFrame(runs).to_numpy(float).copy("C")


def gains(name, seed):
    """Early is after six random runs, and late after three batches of twelve more."""
    rng = np.random.default_rng(seed)
    job = (InATable if name in REACTIONS else InASpace)(name, rng)
    x = job.first
    y = np.zeros(0)
    for stage in ("early", None, None, "late"):
        y = np.append(y, job.value(x[len(y) :]) + job.noise * rng.normal(size=len(x) - len(y)))
        for k in (1, 12) if stage else (12,):
            new = jlr.suggest(x, y, job.among, k, aim="maximize", **job.options)
            if stage:
                best = job.value(as_array([new.best.x]))[0]
                is_covered = new.best.low <= best + job.noise * rng.normal() <= new.best.high
                came = max(job.value(as_array(new.x)).max() - best, 0)
                yield {"problem": name, "stage": stage, "k": k, "gain": new.gain, "came": came, "covered": is_covered}
        x = np.concatenate([x, as_array(new.x)])


def chances(seed):
    """A search with a noisy limit, in which a fifth of the runs crash, and so do all in one corner."""
    rng = np.random.default_rng(seed)
    pool = rng.random((2000, 3))
    values = np.column_stack([pool.sum(1), np.sin(3 * pool[:, 0]) * pool[:, 1] + pool[:, 2]])
    y = values + 0.1 * rng.normal(size=values.shape)
    y[(rng.random(len(y)) < 0.2) | (pool[:, :2].sum(1) > 1.7)] = np.nan
    rows = np.arange(10)
    for stage in ("early", None, None, "late"):
        new = jlr.suggest(pool[rows], y[rows], pool, 12, aim={0: "maximize"}, require={1: (None, 0.9)})
        rows = np.append(rows, new.indices)
        yield {"stage": stage, "chance": new.chance.mean(), "kept": (y[new.indices, 1] <= 0.9).mean()}


def within_a_half(workload, said, came):
    return Row(workload, None, f"said {said:.3g}, came {came:.3g}", said / came, "{:.2f} times", 1 / 1.5, 1.5)


def rows(shrink):
    seeds = range(1000 * measure.seeds[0], 1000 * measure.seeds[0] + max(24 // shrink, 2))
    found = pd.DataFrame(row for job in itertools.product((*FUNCTIONS, *REACTIONS), seeds) for row in gains(*job))
    for kind, own in found.groupby(np.where(found.problem.isin(REACTIONS), "reactions", "functions")):
        for (stage, k), means in own.groupby(["stage", "k"])[["gain", "came"]].mean().iterrows():
            yield within_a_half(f"`gain` of {k} on {kind}, {stage}", means.gain, means.came)
        for stage, covered in own.groupby("stage").covered.mean().items():
            yield Row(f"coverage of `best` on {kind}, {stage}", None, "0.95", covered, "{:.2f}", 0.9)
    found = pd.DataFrame(row for seed in seeds for row in chances(seed))
    for stage, means in found.groupby("stage").mean().iterrows():
        yield within_a_half(f"`chance`, {stage}", means.chance, means.kept)
