"""Learning: `fit` and IOptimal on real tables, beside an exact Matérn process."""

import numpy as np

import jaxlinreg as jlr
from examples.select_batch import generated

from . import campaigns
from .measure import Row, data_file

STAGES = ("12", "30", "130", "chosen")
RANDOM_COUNTS = (100, 130, 180, 230, 360, 560)


def labels_to_match(table, error, seeds):
    """How many random labels give this error, on the splits of campaigns.learning; or infinity if none tried does."""
    logs = []
    for count in (count for count in RANDOM_COUNTS if count <= 3 * len(table.y) // 4):
        found = []
        for seed in seeds:
            test, pool = np.split(np.random.default_rng(seed).permutation(len(table.y)), [min(len(table.y) // 4, 1500)])
            mean = campaigns.Suggested(table, pool[:count]).predict(test)[0]
            found.append(np.log(np.mean(np.square(mean - table.y[test])) / table.y.var()) / 2)
        logs.append(np.mean(found))
        if logs[-1] <= np.log(error):
            return np.exp(np.interp(np.log(error), logs[:-3:-1], np.log(RANDOM_COUNTS[: len(logs)])[:-3:-1]))
    return np.inf


def large_batch(x, y, seeds):
    """The error after one batch of 1,000, refitted, over that of as many random labels."""
    ratios = []
    for seed in seeds:
        test, pool = np.split(np.random.default_rng(seed).permutation(len(y)), [2000])
        belief, candidates = jlr.fit(x[pool[:200]], y[pool[:200]], pool=x), x[pool]
        mask = np.arange(len(pool)) >= 200
        picks = np.asarray(jlr.select(belief, candidates, 1000, criterion=jlr.criteria.IOptimal(), mask=mask).indices)
        fits = (jlr.fit(x[rows], y[rows], pool=x) for rows in (np.append(pool[:200], pool[picks]), pool[:1200]))
        chosen, random = (np.mean(np.square(jlr.predict(fit, x[test]).mean - y[test])) ** 0.5 for fit in fits)
        ratios.append(chosen / random)
    return ratios


def rows(shrink):
    seeds, ours, exact = range(max(1, 6 // shrink)), [], []
    for name in campaigns.TO_LEARN:
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        ours.append(campaigns.learning(table, campaigns.Suggested, seeds))
        exact.append(campaigns.learning(table, campaigns.ReferenceGP, seeds))
        error = ours[-1]["error chosen"]
        yield Row(
            f"{name}: error, 130 chosen",
            None,
            "the process's",
            error / exact[-1]["error chosen"],
            "{:.3f}",
            at_most=1.05,
        )
        yield Row(f"{name}: the same", None, "130 random", error / ours[-1]["error 130"], "{:.3f}")
        yield Row(f"{name}: random labels for that error", None, "", labels_to_match(table, error, seeds), "{:.0f}")
    logs = [np.log(a["error chosen"] / b["error chosen"]) for a, b in zip(ours, exact, strict=True)]
    yield Row("geometric mean error, 130 chosen", None, "the process's", np.exp(np.mean(logs)), "{:.3f}", at_most=1)
    for stage in STAGES:
        (coverage, loss), (its_coverage, its_loss) = (
            [np.mean([found[f"{figure} {stage}"] for found in side]) for figure in ("coverage", "loss")]
            for side in (ours, exact)
        )
        yield Row(f"coverage, {stage}", None, f"the process {its_coverage:.3f}", coverage, "{:.3f}", 0.9, 0.98)
        yield Row(f"loss, {stage}", None, f"the process {its_loss:.3f}", loss, "{:.3f}", at_most=its_loss)
    tables = {name: campaigns.load(name, data_file(f"{name}.csv").parent) for name in ("kin8nm", "power_plant")}
    tables["50,000 generated rows"] = campaigns.Table(*generated(50_000, np.random.default_rng(0)))
    for name, table in tables.items():
        ratios = large_batch(table.x, table.y, seeds[:3])
        form = f"{{:.3f}} ({min(ratios):.3f} to {max(ratios):.3f})"
        yield Row(f"{name}: error after a batch of 1,000", None, "random", np.exp(np.log(ratios).mean()), form)
