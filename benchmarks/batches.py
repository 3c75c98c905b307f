"""Large batches: the error after 200 random labels and 1,000 from `suggest`, over that of 1,200 random labels."""

import numpy as np

import jaxlinreg as jlr

from . import campaigns, workloads
from .measure import Row, data_file


def error_ratio(x, y, asked, truth):
    """The rows are in random order."""
    picks = jlr.suggest(x[:200], y[:200], x, 1000, mask=np.arange(len(x)) >= 200).indices
    fits = (jlr.fit(x[rows], y[rows], pool=x) for rows in (np.append(np.arange(200), picks), np.arange(1200)))
    chosen, random = (np.sqrt(np.mean(np.square(jlr.predict(fit, asked).mean - truth))) for fit in fits)
    return chosen / random


def on_generated_rows(n, seed):
    asked = np.random.default_rng(1000 + seed).random((10_000, 6), dtype=np.float32)
    return error_ratio(*workloads.make_inputs(n, seed), asked, workloads.true_function(asked))


def on_a_table(table, seed):
    test, pool = np.split(np.random.default_rng(seed).permutation(len(table.y)), [2000])
    return error_ratio(table.x[pool], table.y[pool], table.x[test], table.y[test])


def summary(name, ratios, limit):
    form = f"{{:.3f}} ({min(ratios):.3f} to {max(ratios):.3f})"
    return Row(name, None, "random", np.exp(np.log(ratios).mean()), form, at_most=limit)


def rows(shrink):
    seeds = range(max(1, 6 // shrink))
    yield summary("1,000,000 generated rows", [on_generated_rows(1_000_000 // shrink, seed) for seed in seeds], 0.95)
    for name, limit in (("kin8nm", 1), ("power_plant", 1.02)):
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        yield summary(name, [on_a_table(table, seed) for seed in seeds], limit)
