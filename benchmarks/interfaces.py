"""Each job through each interface, on a small and a large input, in a new process beside its peer or baseline."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegression

import jaxlinreg as jlr
from jaxlinreg.sklearn import BayesianRegressor

from . import campaigns, measure, workloads
from .measure import Row, Run, compiled, data_file, first_call, in_new_process, slow_down, timed
from .rounds import by_forest

LISTEN = """
import collections, functools, json, sys, time, warnings, jax, numpy as np, jaxlinreg as jlr
warnings.simplefilter("ignore")
spent = collections.Counter()
note = lambda name, seconds, **_: spent.update({name.split("/")[-1].removesuffix("_duration"): seconds})
jax.monitoring.register_event_duration_secs_listener(note)
"""
LOOP = """
table = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
x, y, rows, compiling = table[:, :-1], table[:, -1], np.random.default_rng(0).permutation(len(table))[:30], 0
z, y = (x - x.mean(0)) / x.std(0), y - y.mean()
waves = lambda: jlr.basis.RandomFourier(jax.random.key(0), 8, 256, np.full(8, 3.0))
model = jlr.Model(waves()) if sys.argv[2] == "tune" else None
for _ in range(10):
    spent.clear()
    if model is None:
        belief = jlr.fit(z[rows], y[rows], pool=z)
    else:
        belief = jlr.condition(jlr.tune(model, z[rows], y[rows], width_spread=0.5).model, z[rows], y[rows])
    mask = ~np.isin(np.arange(len(z)), rows)
    rows = np.append(rows, jlr.select(belief, z, 20, criterion=jlr.criteria.IOptimal(), mask=mask).indices)
    compiling += "backend_compile" in spent
print(compiling)
"""
DESIGN = "import jaxlinreg as j; print(j.design.continuous(j.basis.Polynomial(2), [[-1, 1]] * 6, 40).value)"
STAGES = """
x = np.random.default_rng(0).random((1000, 6), dtype="float32")
model, y, rule = jlr.Model(jlr.basis.RBF(x[:64], 0.5)), np.sin(3 * x).sum(1), jlr.criteria
belief = functools.cache(lambda: jlr.condition(model, x[:100], y[:100]))
calls = {
    "fit": lambda: jlr.fit(x[:100], y[:100], pool=x),
    "tune": lambda: jlr.tune(model, x[:100], y[:100]),
    "condition": belief,
    "log_evidence": lambda: jlr.log_evidence(model, x[:100], y[:100]),
    "least_squares": lambda: jlr.least_squares(jlr.basis.Polynomial(2), x, y),
    "predict": lambda: jlr.predict(belief(), x),
    "score": lambda: jlr.score(belief(), x),
    "select": lambda: jlr.select(belief(), x, 20),
    "select, IOptimal": lambda: jlr.select(belief(), x, 20, criterion=rule.IOptimal()),
    "propose": lambda: jlr.propose(belief(), [[0, 1]] * 6, 5, criterion=rule.ExpectedImprovement(4)),
    "design.exact": lambda: jlr.design.exact(jlr.basis.Polynomial(2), x, 40),
    "design.continuous": lambda: jlr.design.continuous(jlr.basis.Polynomial(2), [[-1, 1]] * 6, 40),
    "design.approximate": lambda: jlr.design.approximate(jlr.basis.Polynomial(2), x, tol=1e-2),
}
for name, call in calls.items():
    spent.clear()
    call()
    print(json.dumps([name, spent["jaxpr_trace"], spent["jaxpr_to_mlir_module"], spent["backend_compile"]]))
"""


def process(*arguments, repeats=1, **environment):
    line = [sys.executable, *map(str, arguments)]
    settings = os.environ | environment
    seconds, done = timed(
        lambda: subprocess.run(line, capture_output=True, text=True, check=True, env=settings), repeats
    )
    return seconds, done.stdout


def small_jobs(shrink):
    seconds, value = process("-c", DESIGN, repeats=3)
    yield Row(
        f"a quadratic design, 6 factors and 40 runs, D = {float(value):.4f}", None, "", seconds, "{:.1f} s", at_most=5
    )
    for kind, name in (("fit", "`fit`"), ("tune", "`tune` and `condition`")):
        seconds, count = process("-c", LISTEN + LOOP, data_file("concrete.csv"), kind)
        yield Row(f"ten rounds with {name}, of which {int(count)} compile", None, "", seconds, "{:.1f} s", at_most=20)
    table = pd.read_csv(data_file("direct_arylation.csv"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold = []
        warm = []
        bare = []
        table.drop(columns="yield").to_csv(folder / "pool.csv", index=False)
        line = [
            "-m",
            "jaxlinreg",
            "select",
            "--labelled",
            folder / "runs.csv",
            "--pool",
            folder / "pool.csv",
            "--target=yield",
            "-k5",
        ]
        for repeat in range(3):
            bare.append(process("-c", "import jax, pandas")[0])
            for count, times in ((30, cold), (35, warm)):
                table.sample(count, random_state=0).to_csv(folder / "runs.csv", index=False)
                times.append(process(*line, XDG_CACHE_HOME=str(folder / str(repeat)))[0])
    for name, times, limit in (("with an empty cache", cold, 4), ("again, with five more labels", warm, 2)):
        against = f"importing JAX and pandas {min(bare):.2f} s"
        ours = Run(min(times), 0, 0, None)
        yield Row(
            f"`jaxlinreg select` {name}", ours, against, min(times) / min(bare), "{:.1f} times as long", at_most=limit
        )
    for name, *parts in map(json.loads, process("-c", LISTEN + STAGES)[1].splitlines()):
        against = "tracing {:.2f} s, lowering {:.2f} s, compiling {:.2f} s".format(*parts)
        yield Row(f"first call of `{name}`", None, against, sum(parts), "{:.1f} s")


BY_HAND = """
import sys, numpy as np, pandas as pd, jaxlinreg as jlr
runs, pool = pd.read_csv(sys.argv[1]), pd.read_parquet(sys.argv[2])
jlr.suggest(runs.drop(columns="y"), runs.y, pool, 1000, aim=sys.argv[3])
"""


def select(folder, pool, *flags):
    line = "select", "--labelled", folder / "runs.csv", "--pool", pool, "-o", folder / "picks.csv", "--force", *flags
    return process("-m", "jaxlinreg", *line, XDG_CACHE_HOME=tempfile.mkdtemp(dir=folder))[0]


def best_molecules_found(folder, seed):
    """How many of the best 100 that are not yet labelled are among 500 picks. Scores tie, so they count by value."""
    table = pd.read_csv(path := data_file("docking_10k.csv.gz"))
    runs = table.sample(500, random_state=seed)
    runs.to_csv(folder / "runs.csv", index=False)
    seconds = select(folder, path, "--smiles=smiles", "--minimize=score", "-k500")
    values, wanted = np.unique(table.score.drop(runs.index).nsmallest(100), return_counts=True)
    picked = table.score.to_numpy()[pd.read_csv(folder / "picks.csv").row - 1]
    return np.minimum((picked[:, None] == values).sum(0), wanted).sum(), seconds


def large_tables(shrink):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x, y = workloads.make_inputs(1_000_000 // shrink)
        pool = pd.DataFrame(x, columns=list("abcdef"))
        pool.to_parquet(folder / "pool.parquet")
        pool[:200].assign(y=y[:200]).to_csv(folder / "runs.csv", index=False)
        for aim, flag in (("maximize", "--maximize=y"), ("learn", "--target=y")):
            ours = Run(select(folder, folder / "pool.parquet", flag, "-k1000"), 0, 0, None)
            seconds = process("-c", BY_HAND, folder / "runs.csv", folder / "pool.parquet", aim)[0]
            against = f"pandas and `suggest` {seconds:.3g} s"
            name = f"1,000 picks to {aim} from a million rows of Parquet"
            yield Row(name, ours, against, ours.seconds / seconds, "{:.2f} times as long", at_most=2)
        found, seconds = np.mean([best_molecules_found(folder, seed) for seed in range(max(1, 3 // shrink))], axis=0)
        yield Row(
            "`--smiles`: of the best 100, in 500 picks", Run(seconds, 0, 0, None), "random 5", found, "{:.1f}", 60
        )


def exact_process(x, y):
    kernel = 1.0 * kernels.Matern(np.ones(x.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1)
    return GaussianProcessRegressor(kernel, normalize_y=True).fit(x, y)


def least_margins(x, y, pool, k):
    chances = np.sort(LogisticRegression().fit(x, y).predict_proba(pool))
    return np.argsort(chances[:, -1] - chances[:, -2])[:k]


def embeddings(n, seed):
    """Returns rows of 384 numbers about a hundred centres, each row's centre, and a number that depends on the row."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(100, size=n)
    x = rng.standard_normal((n, 384), np.float32)
    x += 0.3 * rng.standard_normal((100, 384), np.float32)[classes]
    return x, classes, np.tanh(x[:, :8].sum(1))


def pair_of(name, n_labels, n_rows, k, seed):
    """Returns our call and the peer's for one job."""
    if name == "molecules":
        table = campaigns.load_docking(data_file("docking.npz"))
        order = np.random.default_rng(seed).permutation(len(table.y))  # the file is sorted by score
        pool, y = table.x[order[:n_rows]], table.y[order[:n_labels]]
    elif name in ("classes", "embeddings"):
        pool, classes, y = embeddings(n_rows, seed)
        y = (classes if name == "classes" else y)[:n_labels]
    else:
        pool, _, y = workloads.make_problem(seed, n_rows)
        y = y[:n_labels]
    x = pool[:n_labels]
    suggest = functools.partial(jlr.suggest, x, among=pool, k=k)
    forest = functools.partial(by_forest, x, pool=pool, k=k, mask=np.ones(n_rows, bool))
    second = np.sin(4 * x[:, -3:]).sum(1)
    return {
        "`fit` and `predict`": (
            lambda: jlr.predict(jlr.fit(x, y), pool),
            lambda: exact_process(x, y).predict(pool, return_std=True),
        ),
        "the estimator": (
            lambda: BayesianRegressor("auto").fit(x, y).predict(pool, return_std=True),
            lambda: exact_process(x, y).predict(pool, return_std=True),
        ),
        "two aims": (
            lambda: suggest(np.column_stack([y, second]), aim="maximize").indices,
            lambda: (forest(y), forest(second)),
        ),
        "classes": (lambda: suggest(y, aim="classify").indices, lambda: least_margins(x, y, pool, k)),
        "embeddings": (lambda: suggest(y, aim="maximize").indices, lambda: forest(y)),
        "molecules": (
            lambda: suggest(y, aim="maximize").indices,
            lambda: RandomForestRegressor(100, max_depth=8, n_jobs=2).fit(x, y).predict(pool),
        ),
    }[name]


#: Each job's peer, and its labels, rows and picks at two sizes.
JOBS = {
    "`fit` and `predict`": ("scikit-learn's process", (70, 900, 0), (1100, 30_000, 0)),
    "the estimator": ("scikit-learn's process", (70, 900, 0), (1100, 30_000, 0)),
    "two aims": ("two boosted forests", (70, 900, 8), (1100, 700_000, 600)),
    "classes": ("logistic regression", (300, 2500, 20), (1800, 300_000, 600)),
    "embeddings": ("a boosted forest", (70, 2500, 20), (1800, 300_000, 600)),
    "molecules": ("a random forest", (70, 2500, 20), (1800, 45_000, 400)),
}


def one_side(job):
    side, *arguments, measure.data_folder = job
    call = pair_of(*arguments)[side]
    jax.devices()
    with warnings.catch_warnings(action="ignore"):
        run = first_call(call)
    return Run(run.seconds, run.compile_seconds, 0, None)


def first_calls(shrink):
    for name, (peer, *sizes) in JOBS.items():
        for n_labels, n_rows, k in sizes if shrink == 1 else sizes[:1]:
            job = name, n_labels, n_rows, k, measure.seeds[0], measure.data_folder
            ours, theirs = (in_new_process(one_side, (side, *job)) for side in (0, 1))
            ratio = (ours.seconds + ours.compile_seconds) / theirs.seconds
            against = f"{peer} {theirs.seconds:.3g} s"
            yield Row(
                f"{name}: {n_labels:,} labels, {n_rows:,} rows", ours, against, ratio, "{:.2f} times as long in all"
            )


def one_pick_under_vmap():
    """A hundred beliefs of 30 labels each take their best of 1,000 rows."""
    x, _, y = workloads.make_problem(measure.seeds[0], 4000)
    pool, criterion = x[:1000], jlr.criteria.UpperBound()
    for name, component in (("a kernel", jlr.kernels.Matern(0.5)), ("a basis", jlr.basis.RBF(x[:64], 1.0))):
        condition = functools.partial(jlr.condition, jlr.Model(component, beta=100.0))
        beliefs = jax.jit(jax.vmap(condition))(x[1000:].reshape(100, 30, -1), y[1000:].reshape(100, 30))
        by_select = jax.jit(jax.vmap(lambda belief: jlr.select(belief, pool, 1, criterion=criterion).indices))
        by_score = jax.jit(jax.vmap(lambda belief: jlr.score(belief, pool, criterion=criterion).argmax()))
        ours, theirs = (compiled(functools.partial(pick, beliefs), 5) for pick in (by_select, by_score))
        yield slow_down(f"`select(k=1)` under `vmap`, {name}", ours, "the `argmax` of `score`", theirs.seconds)


def rows(shrink):
    yield from first_calls(shrink)
    yield from one_pick_under_vmap()
    yield from small_jobs(shrink)
    yield from large_tables(shrink)
