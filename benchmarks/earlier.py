"""Earlier tasks: real tuning jobs and reaction screens, replayed from tables, with and without other tasks' results."""

import jax
import numpy as np
import optuna
import pandas as pd
from scipy.spatial.distance import cdist

import jaxlinreg as jlr

from . import measure
from .measure import Row, compiled, data_file, slow_down

LIMITS = {"related": (0.7, 0.65), "shuffled": (np.inf, 1.2), "reversed": (np.inf, 1.2)}


def tasks_in(table, column="task", sign=1):
    groups = (rows.drop(columns=column).reset_index(drop=True) for _, rows in table.groupby(column))
    return [(rows.iloc[:, :-1], sign * rows.iloc[:, -1].to_numpy()) for rows in groups]


def families():
    """Each family's tasks share their parameters, and each has a loss. Among the reactions, a task is a substrate."""
    return {
        "deepar": tasks_in(pd.read_csv(data_file("tuning/deepar.csv"))),
        "xgboost": tasks_in(pd.read_csv(data_file("tuning/xgboost.csv.gz"))),
        "reactions": tasks_in(pd.read_csv(data_file("buchwald_hartwig.csv")), "aryl_halide", -1),
    }


def earlier_runs(others, history, seed):
    """Fifty random runs from each of four other tasks, with labels that are true, meaningless or misleading."""
    rng = np.random.default_rng(seed)
    earlier = []
    for number in rng.permutation(len(others))[:4]:
        x, y = others[number]
        rows = rng.permutation(len(y))[:50]
        labels = {"related": y[rows], "shuffled": np.roll(y[rows], 1), "reversed": -y[rows]}[history]
        earlier.append((x.iloc[rows], labels))
    return earlier


def suggested(task, seed, earlier=()):
    """The rows of four batches of five, from no labels."""
    x, y = task
    order = np.zeros(0, int)
    for _ in range(4):
        done = np.isin(np.arange(len(y)), order)
        new = jlr.suggest(x[done], y[done], x, 5, aim="minimize", mask=~done, key=jax.random.key(seed), earlier=earlier)
        order = np.append(order, new.indices)
    return order


def by_tpe(task, seed):
    """Each of its trials takes the nearest row that is left. Numbers are asked for by their rank."""
    x, y = task
    numbers = x.select_dtypes("number").rank(pct=True)
    levels = x.select_dtypes(exclude="number")
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=5))
    order = []
    for _ in range(4):
        trials = [study.ask() for _ in range(5)]
        for trial in trials:
            distances = cdist([[trial.suggest_float(name, 0, 1) for name in numbers]], numbers)[0]
            for name, column in levels.items():
                distances += (column != trial.suggest_categorical(name, sorted(set(column)))).to_numpy()
            distances[order] = np.inf
            order.append(distances.argmin())
        for trial, row in zip(trials, order[-5:], strict=True):
            study.tell(trial, y[row])
    return order


def replay(tables, seeds, methods=("random", "TPE", "none", *LIMITS)):
    """`early` is the mean regret over the batches, and `last` the last. The best row has 0, and the median row 1."""
    for seed in seeds:
        for family, tasks in tables.items():
            for number, task in enumerate(tasks):
                y = task[1]
                others = tasks[:number] + tasks[number + 1 :]
                for method in methods:
                    if method == "random":
                        order = np.random.default_rng([seed, number]).permutation(len(y))[:20]
                    elif method == "TPE":
                        order = by_tpe(task, seed)
                    else:
                        order = suggested(
                            task, seed, earlier_runs(others, method, [seed, number]) if method in LIMITS else ()
                        )
                    regrets = (np.minimum.accumulate(y[order])[4::5] - y.min()) / (np.median(y) - y.min())
                    yield {"family": family, "method": method, "early": regrets.mean(), "last": regrets[-1]}


def rows(shrink):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = {family: tasks[: max(len(tasks) // shrink, 2)] for family, tasks in families().items()}
    found = pd.DataFrame(replay(tables, measure.seeds))
    for family, own in (*found.groupby("family"), ("all", found)):
        means = own.groupby("method")[["early", "last"]].mean()
        for history, limits in LIMITS.items():
            for figure, limit in zip(means, limits, strict=True):
                against = ", ".join(f"{name} {means[figure][name]:.3f}" for name in ("none", "TPE", "random"))
                ratio = means[figure][history] / means[figure]["none"]
                name = f"{family}, {history} history: {figure} regret"
                yield Row(name, None, against, ratio, "{:.2f} of none", at_most=limit if family == "all" else np.inf)
    for family, ((x, y), *others) in tables.items():
        cold, warm = (
            compiled(
                lambda own=own, x=x, y=y: jlr.suggest(x[:10], y[:10], x, 5, aim="minimize", earlier=own).indices, 5
            )
            for own in ((), earlier_runs(others, "related", 0))
        )
        yield slow_down(f"{family}: a round with four earlier tasks", warm, "none", cold.seconds, 2)
