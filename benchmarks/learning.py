"""Learning: `suggest` in small batches on real tables, beside an exact Matérn process."""

import jax
import numpy as np

from . import campaigns
from .measure import Row, data_file

STAGES = ("12", "30", "130", "chosen")


def compared(name, ours, exact):
    ratio = ours["error chosen"] / exact["error chosen"]
    yield Row(f"{name}: error, 130 chosen", None, "the process's", ratio, "{:.3f}", at_most=1.03)
    yield Row("the same", None, "130 random", ours["error chosen"] / ours["error 130"], "{:.3f}")
    yield Row("its loss", None, "the process's", ours["loss chosen"] - exact["loss chosen"], "{:+.3f}", at_most=0.05)


def rows(shrink):
    seeds = range(max(1, 6 // shrink))
    ours = []
    exact = []
    for name in campaigns.TO_LEARN:
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        ours.append(campaigns.learning(table, campaigns.Suggested, seeds))
        exact.append(campaigns.learning(table, campaigns.ReferenceGP, seeds))
        yield from compared(name, ours[-1], exact[-1])
        if ours[-1]["error chosen"] < 0.05:  # near what float32 can resolve
            with jax.enable_x64(True):
                precise = campaigns.learning(table, campaigns.Suggested, seeds)
            yield from compared(f"{name} in float64", precise, exact[-1])
    logs = [np.log(a["error chosen"] / b["error chosen"]) for a, b in zip(ours, exact, strict=True)]
    yield Row("geometric mean error, 130 chosen", None, "the process's", np.exp(np.mean(logs)), "{:.3f}", at_most=0.93)
    for stage in STAGES:
        (coverage, loss), (its_coverage, its_loss) = (
            [np.mean([found[f"{figure} {stage}"] for found in side]) for figure in ("coverage", "loss")]
            for side in (ours, exact)
        )
        yield Row(f"coverage, {stage}", None, f"the process {its_coverage:.3f}", coverage, "{:.3f}", 0.92, 0.97)
        yield Row(f"loss, {stage}", None, f"the process {its_loss:.3f}", loss, "{:.3f}", at_most=its_loss + 0.05)
