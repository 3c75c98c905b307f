"""Learning: `suggest` in small batches beside an exact process, and in large ones beside random picks."""

import numpy as np

import jaxlinreg as jlr

from . import campaigns, workloads
from .measure import Row, data_file

STAGES = ("12", "30", "130", "chosen")


def compared(name, ours, exact):
    ratio = ours["error chosen"] / exact["error chosen"]
    yield Row(f"{name}: error, 130 chosen", None, "the process's", ratio, "{:.3f}", at_most=1.03)
    yield Row("the same", None, "130 random", ours["error chosen"] / ours["error 130"], "{:.3f}")
    yield Row("its loss", None, "the process's", ours["loss chosen"] - exact["loss chosen"], "{:+.3f}", at_most=0.05)


def small_batches(shrink):
    seeds = range(max(1, 6 // shrink))
    ours = []
    exact = []
    for name in campaigns.TO_LEARN:
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        ours.append(campaigns.learning(table, campaigns.Suggested, seeds))
        exact.append(campaigns.learning(table, campaigns.ReferenceGP, seeds))
        yield from compared(name, ours[-1], exact[-1])
    logs = [np.log(a["error chosen"] / b["error chosen"]) for a, b in zip(ours, exact, strict=True)]
    yield Row("geometric mean error, 130 chosen", None, "the process's", np.exp(np.mean(logs)), "{:.3f}", at_most=0.93)
    for stage in STAGES:
        (coverage, loss), (its_coverage, its_loss) = (
            [np.mean([found[f"{figure} {stage}"] for found in side]) for figure in ("coverage", "loss")]
            for side in (ours, exact)
        )
        yield Row(f"coverage, {stage}", None, f"the process {its_coverage:.3f}", coverage, "{:.3f}", 0.92, 0.97)
        yield Row(f"loss, {stage}", None, f"the process {its_loss:.3f}", loss, "{:.3f}", at_most=its_loss + 0.05)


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


def large_batches(shrink):
    seeds = range(max(1, 6 // shrink))
    yield summary("1,000,000 generated rows", [on_generated_rows(1_000_000 // shrink, seed) for seed in seeds], 0.95)
    for name, limit in (("kin8nm", 1), ("power_plant", 1.02)):
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        yield summary(name, [on_a_table(table, seed) for seed in seeds], limit)


def rows(shrink):
    yield from small_batches(shrink)
    yield from large_batches(shrink)
