"""The scorecard: what `fit` and `suggest` are worth on each family of jobs, beside a simple baseline.

A job is called as job(learner, seed) and returns some figures. Those of a family are averaged over its jobs and seeds.
The standard errors come from the seeds alone, so they say how a figure would move on these same tables.
"""

import ast
import functools
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import optuna
import pandas as pd
from scipy.stats import norm, rankdata

import jaxlinreg as jlr
from jaxlinreg.optuna import Sampler

from . import campaigns, earlier, labelling, measure, searches, sweeps, workloads
from .campaigns import Suggested, Table
from .measure import Row, data_file

TABLES = (
    "concrete.csv",
    "airfoil.csv",
    "energy.csv",
    "yacht.csv",
    "suzuki.csv",
    "large/pol.csv.gz",
    "large/kegg.csv.gz",
)
# No setting of the library is ever chosen on these.
FRESH = ("autompg", "machine", "pendulum", "pumadyn32nm", "servo", "skillcraft", "stock", "wine")
FRESH = tuple(f"fresh/{name}.csv.gz" for name in FRESH)
# These are averaged as logarithms.
RATIOS = ("error", "error over random picks'", "regret")


@functools.cache
def simple_recipe():
    """Returns the names that "A recipe" in docs/extending.md defines, without running its example."""
    page = (Path(__file__).parent.parent / "docs" / "extending.md").read_text("utf-8")
    code = ast.parse("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    code.body = [node for node in code.body if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    exec(compile(code, "extending.md", "exec"), names := {})
    return names


class Simple:
    """The baseline: the manual's simple recipe, on indicator columns for the categories."""

    def __init__(self, table, rows, seed=0):
        self.inputs = indicator_columns(table)
        self.x, self.y = self.inputs[rows], table.y[rows]

    def predict(self, rows):
        belief = simple_recipe()["simple_fit"](self.x, (self.y - self.y.mean()) / self.y.std(), self.inputs)
        prediction = jlr.predict(belief, self.inputs[rows])
        return self.y.mean() + self.y.std() * np.asarray(prediction.mean), self.y.std() * np.sqrt(prediction.variance)

    def _picks(self, pool, free, k, maximize):
        return simple_recipe()["simple_suggest"](self.x, self.y, pool, np.flatnonzero(free), k, maximize)

    def to_learn(self, pool, free, k):
        return self._picks(self.inputs[pool], free, k, maximize=False)

    def to_maximise(self, free, k):
        return self._picks(self.inputs, free, k, maximize=True)


@functools.lru_cache(maxsize=2)
def indicator_columns(table):
    columns = [
        np.eye(int(column.max()) + 1, dtype=np.float32)[column.astype(int)]
        if i in table.categorical
        else column[:, None]
        for i, column in enumerate(table.x.T)
        if np.ptp(column) > 0
    ]
    return np.hstack(columns, dtype=np.float32)


@functools.cache
def table_called(name):
    if name.endswith(".npz"):
        return campaigns.load_docking(data_file(name))
    return campaigns.read(data_file(name))


def split(table, seed):
    """Returns the test rows, and a pool of up to 2,048 others."""
    order = np.random.default_rng(seed).permutation(len(table.y))
    test, pool = np.split(order, [min(len(order) // 4, 1024)])
    return test, pool[:2048]


def accuracy(name, count, learner, seed):
    """After random labels: the test error over the labels' spread, the 95% intervals' coverage, and the log loss."""
    table = table_called(name)
    test, pool = split(table, seed)
    mean, deviation = learner(table, pool[:count], seed).predict(test)
    miss, deviation = (table.y[test] - mean) / table.y.std(), deviation / table.y.std()
    coverage = np.mean(np.abs(miss) < 1.96 * deviation)
    return {"error": sweeps.rms(miss), "coverage": coverage, "log loss": -norm.logpdf(miss, 0, deviation).mean()}


def learning(name, batch, learner, seed):
    """One random batch and three chosen ones, judged by the error of `fit`, whoever picked them."""
    table = table_called(name)
    test, pool = split(table, seed)
    rows = pool[:batch]
    for _ in range(3):
        rows = np.append(rows, pool[learner(table, rows, seed).to_learn(pool, ~np.isin(pool, rows), batch)])
    chosen, random = (Suggested(table, some).predict(test)[0] - table.y[test] for some in (rows, pool[: len(rows)]))
    return {"error over random picks'": sweeps.rms(chosen) / sweeps.rms(random)}


def targeted(name, learner, seed):
    """The model will be used on the fifth of the rows that lie furthest in a random direction, which `suggest` is told.

    After 64 random labels and 64 chosen ones, it is judged by the error of `fit` at other rows of that kind.
    """
    table = table_called(name)
    test, pool = split(table, seed)
    reach = rankdata(table.x[test], axis=0) @ np.random.default_rng(seed).normal(size=table.x.shape[1])
    test = test[reach > np.quantile(reach, 0.8)]
    first, others = pool[:64], pool[64:]
    if learner is Suggested:
        picks = jlr.suggest(table.x[first], table.y[first], table.x[others], 64, targets=table.x[test[::2]]).indices
    else:
        picks = learner(table, first, seed).to_learn(others, np.ones(len(others), bool), 64)
    batches = np.append(first, others[picks]), pool[:128]
    chosen, random = (Suggested(table, rows).predict(test[1::2])[0] - table.y[test[1::2]] for rows in batches)
    return {"error over random picks'": sweeps.rms(chosen) / sweeps.rms(random)}


def search(name, batch, rounds, learner, seed):
    """Random runs, and then chosen batches. The shortfall is 0 at the table's best label, and 1 at its median.

    Hits are runs among the best 1% of the table's rows, or among its best 100 if those are fewer.
    """
    table = table_called(name)
    labels = campaigns.replay(table, learner, seed, max(batch, 10), batch, rounds)
    shortfall = (table.y.max() - labels.max()) / (table.y.max() - np.median(table.y))
    threshold = np.sort(table.y)[-int(np.clip(len(table.y) // 100, 1, 100))]
    return {"shortfall of the best run": shortfall, "hits": np.sum(labels >= threshold)}


def large_pool(learner, seed):
    """Three batches of 500 from 200,000 generated rows, after 200 random labels."""
    x, value, y = workloads.make_problem(seed, 200_000)
    table, rows = Table(x, y), np.arange(200)
    for _ in range(3):
        rows = np.append(rows, learner(table, rows).to_maximise(sweeps.not_in(rows, len(x)), 500))
    return {"found of the best 1,500": np.sum(value[rows] >= np.sort(value)[-1500])}


def tuning(family, number, learner, seed):
    """Five random runs and three batches of five, replayed from the measured losses of one task."""
    x, loss = _tuning_tasks(family)[number]
    labels = campaigns.replay(Table(x.to_numpy(float), -loss), learner, seed, 5, 5, 3)
    return {"shortfall of the best run": (-labels.max() - loss.min()) / (np.median(loss) - loss.min())}


@functools.cache
def _tuning_tasks(family):
    return earlier.tasks_in(pd.read_csv(data_file(f"tuning/{family}")))


def space(problem, learner, seed):
    """The best value in 60 trials of an Optuna study. The baseline is Optuna's TPE."""
    sampler = Sampler if learner is Suggested else optuna.samplers.TPESampler
    return {"regret": max(searches.regret(problem, lambda seed: sampler(seed=seed), [seed]), 1e-6)}


def jobs_of(job, *grids):
    return [functools.partial(job, *arguments) for arguments in pd.MultiIndex.from_product(grids)]


def families():
    """Returns each family's jobs, and how many seeds each job is run with."""
    reactions = [f"{name}.csv" for name in campaigns.TO_MAXIMISE]
    large_enough = [name for name in FRESH if not name.startswith(("fresh/servo", "fresh/machine"))]
    return {
        "accuracy, 25 and 120 labels": (jobs_of(accuracy, TABLES, [25, 120]), 6),
        "accuracy, 500 labels": (jobs_of(accuracy, [name for name in TABLES if name != "yacht.csv"], [500]), 3),
        "accuracy, fresh tables": (jobs_of(accuracy, FRESH, [25, 120]), 6),
        "learning, batches of 25": (jobs_of(learning, TABLES, [25]), 6),
        "learning, batches of 128": (jobs_of(learning, TABLES[:2] + TABLES[-2:], [128]), 3),
        "learning, fresh tables": (jobs_of(learning, large_enough, [25]), 6),
        "learning, at targets": (jobs_of(targeted, TABLES[:2] + TABLES[-2:]), 4),
        "77 classes": ([labelling.many_classes], 3),
        "one class against the rest": ([labelling.one_class], 8),
        "hunting a class": ([labelling.hunt], 12),
        "classes with no label": ([labelling.new_classes], 6),
        "small pools": (jobs_of(search, reactions, [5], [8]), 16),
        "small pools, fresh tables": (jobs_of(search, large_enough, [5], [4]), 8),
        "large pools": ([large_pool], 4),
        "molecules": (jobs_of(search, ["docking_10k.npz"], [100], [3]), 3),
        "proteins": (jobs_of(search, ["gb1.csv"], [96], [4]), 12),
        "spaces": (jobs_of(space, searches.PROBLEMS), 4),
        "real tuning": (jobs_of(tuning, ["deepar.csv", "xgboost.csv.gz"], range(10)), 4),
    }


def scores(jobs, learner, seeds):
    """Returns a row of figures for each job and seed, with logarithms in place of the `RATIOS`."""
    with warnings.catch_warnings(action="ignore"):
        found = {(number, seed): job(learner, seed) for number, job in enumerate(jobs) for seed in seeds}
    frame = pd.DataFrame(found.values(), pd.MultiIndex.from_tuples(found, names=["job", "seed"]), dtype=float)
    return frame.apply(lambda column: np.log(column) if column.name in RATIOS else column)


def mean_and_error(column):
    by_job = column.groupby("job")
    return column.mean(), np.sqrt((by_job.var() / by_job.size()).sum()) / by_job.ngroups


def as_text(column):
    mean, error = mean_and_error(column)
    if column.name in RATIOS:
        mean, error = np.exp(mean), np.exp(mean) * error
    return f"{mean:.4g} ± {float(f'{error:.2g}'):g}"


def rows(shrink):
    for family, (jobs, count) in families().items():
        seeds = range(100 * measure.seeds[0], 100 * measure.seeds[0] + max(count // shrink, 2))
        ours, baseline = (scores(jobs[::shrink], learner, seeds) for learner in (Suggested, Simple))
        for figure in ours:
            yield Row(
                f"{family}: {figure}", None, f"the baseline {as_text(baseline[figure])}", 0, as_text(ours[figure])
            )
        jax.clear_caches()
