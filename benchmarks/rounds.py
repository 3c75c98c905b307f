"""A whole campaign: five rounds of 1,000 picks from a million rows, with compiling counted, beside a boosted forest.

Each campaign runs in a new process, with no cache on disk. Imports are not timed.
"""

import functools

import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

import jaxlinreg as jlr

from . import measure, plain, workloads
from .measure import Row, Run, first_call, in_new_process, memory_watched, slow_down


class Cauchy(jlr.kernels.Kernel):
    """A user's own kernel."""

    positive = tuned = widths = ("width",)

    def __init__(self, width):
        self.width = width

    def covariance(self, a, b):
        a, b = a / self.width, b / self.width
        return 1 / (1 + (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T)


class Optimism(jlr.criteria.Criterion):
    """A user's own criterion."""

    scores_can_rise = False

    def score(self, rows):
        return rows.mean + rows.variance**0.5


def by_forest(x, y, pool, k, mask):
    forest = HistGradientBoostingRegressor(min_samples_leaf=5, early_stopping=False, random_state=0).fit(x, y)
    return np.argpartition(np.where(mask, -forest.predict(pool), np.inf), k)[:k]


def by_suggest(suggest, x, y, pool, k, mask, aim="maximize", kernel=None):
    model = "smooth" if kernel is None else jlr.Model(kernel(np.ones(x.shape[1])))
    return suggest(x, y, pool, k, aim=aim, mask=mask, model=model).indices


def campaign(job):
    """Returns the time, with compiling apart; as its result, the hits and what the later rounds spent compiling."""
    method, seed, n_rows, n_first, k, n_rounds = job
    options = {
        "maximize": {},
        "learn": {"aim": "learn"},
        "kernel": {"kernel": Cauchy},
        "criterion": {"aim": Optimism()},
    }
    methods = {name: functools.partial(by_suggest, jlr.suggest, **settings) for name, settings in options.items()}
    pick = (methods | {"forest": by_forest, "plain": plain.suggest})[method]
    x, value, y = workloads.make_problem(seed, n_rows)
    rows, rounds = np.arange(n_first), []
    for _ in range(n_rounds):
        is_free = ~np.isin(np.arange(n_rows), rows)
        rounds.append(first_call(functools.partial(pick, x[rows], y[rows], x, k, is_free)))
        rows = np.append(rows, rounds[-1].result)
    hits = int((value[rows] >= np.sort(value)[-n_rows // 200]).sum())
    compiling = [run.compile_seconds for run in rounds]
    return Run(sum(run.seconds for run in rounds) + sum(compiling), sum(compiling), 0, (hits, sum(compiling[1:])))


def campaign_rows(seed, shrink, with_extensions):
    def run(method):
        return in_new_process(campaign, (method, seed, 1_000_000 // shrink, 200, 1000, max(5 // shrink, 1)))

    x, value, y = workloads.make_problem(seed, 1_000_000 // shrink)
    name = f"seed {seed} ({x.shape[1]} inputs, noise {np.std(y - value):.2f})"
    forest, baseline, search, learning = map(run, ("forest", "plain", "maximize", "learn"))
    yield slow_down(f"{name}: to maximise", search, "the forest", forest.seconds, 0.7)
    yield slow_down("to learn", learning, "the forest", forest.seconds, 0.9)
    yield slow_down("the baseline, to maximise", baseline, "the forest", forest.seconds)
    hits = f"{search.result[0]}, the baseline {baseline.result[0]}, the forest {forest.result[0]}"
    yield Row("found of the best 5,000", None, hits, search.result[0] / baseline.result[0], "{:.3f}", 0.97)
    yield Row("compiling after the first round", None, "", search.result[1] + learning.result[1], "{:.2f} s", at_most=0)
    for method in ("kernel", "criterion") if with_extensions else ():
        extended = run(method)
        name = f"with a {method} of one's own, which finds {extended.result[0]}"
        yield slow_down(name, extended, "the forest", forest.seconds)


def one_round(job):
    """In a new process: its time, and its memory beyond the pool."""
    n_rows, n_labels, aim = job
    x, _, y = workloads.make_problem(0, 1_000_000)
    pool = x if n_rows == len(x) else np.random.default_rng(0).random((n_rows, x.shape[1]), np.float32)
    suggest = jlr.suggest
    jax.devices()
    with memory_watched() as sizes:
        run = first_call(lambda: suggest(x[:n_labels], y[:n_labels], pool, 1000, aim=aim).indices)
    run.scratch_gb = (max(sizes) - sizes[0]) / 1e9
    return run


def rows(shrink):
    for seed in measure.seeds:
        yield from campaign_rows(seed, shrink, with_extensions=seed == measure.seeds[0])
    first_calls = [
        [in_new_process(campaign, (method, seed, 1000, 30, 5, 1)) for method in ("maximize", "plain")]
        for seed in measure.seeds
    ]
    first_calls.sort(key=lambda pair: pair[0].seconds / pair[1].seconds)
    for name, (ours, baseline) in (("median", first_calls[len(first_calls) // 2]), ("worst", first_calls[-1])):
        yield slow_down(
            f"a first call on 30 labels and 1,000 rows, {name}", ours, "the baseline", baseline.seconds, 1.5
        )
    sizes = [(10**6, 200, "maximize"), (10**6, 4200, "maximize"), (10**6, 20_000, "maximize"), (10**7, 200, "maximize")]
    runs = [
        in_new_process(one_round, (n // shrink, m // shrink, aim)) for n, m, aim in [*sizes, (10**6, 4200, "learn")]
    ]
    yield slow_down("a round at 20,000 labels", runs[2], "at 4,200", runs[1].seconds, 3)
    yield slow_down("ten million rows", runs[3], "one million", runs[0].seconds, 10)
    each = ", ".join(f"{run.scratch_gb:.2f}" for run in runs)
    yield Row(
        "the most memory beyond the pool", None, each, max(run.scratch_gb for run in runs), "{:.2f} GB", at_most=1
    )
