"""JAX's default device beside the CPU: a campaign, `fit`, `predict` and `select`, with their answers compared.

It needs no optional package and no data. With no accelerator both are the CPU, which only tries the code.
"""

import jax
import numpy as np

import jaxlinreg as jlr

from . import measure, workloads
from .measure import Row, compiled, first_call, speed_up


def campaign(x, y, k):
    """Returns the labelled rows after five rounds, from a pool that is on the device."""
    pool, rows = jax.device_put(x), np.arange(200)
    for _ in range(5):
        is_free = ~np.isin(np.arange(len(x)), rows)
        rows = np.append(rows, jlr.suggest(x[rows], y[rows], pool, k, aim="maximize", mask=is_free).indices)
    return rows


def runs_on(device, x, y, shrink):
    """Every job but the campaign is timed once it is compiled. The belief to predict and pick by is made on the CPU."""
    k, many, some = 1000 // shrink, 4000 // shrink, 1200 // shrink
    with jax.default_device(jax.devices("cpu")[0]):
        belief = jlr.fit(x[:some], y[:some])
    jax.clear_caches()
    with jax.default_device(device):
        with jax.enable_x64(True):  # or a belief that needs float64 would be cut on the way
            belief, pool = jax.device_put((belief, x), device)
        return {
            "a campaign of five rounds": first_call(lambda: campaign(x, y, k)),
            f"`fit` on {many:,} labels": compiled(lambda: jlr.fit(x[:many], y[:many]), 1),
            f"`predict` after {some:,} labels": compiled(lambda: jlr.predict(belief, pool), 1),
            f"`select` of {k:,}": compiled(lambda: jlr.select(belief, pool, k, criterion=jlr.criteria.UpperBound()), 1),
        }


def rows(shrink):
    x, value, y = workloads.make_problem(measure.seeds[0], 1_000_000 // shrink)
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    ours, reference = runs_on(device, x, y, shrink), runs_on(cpu, x, y, shrink)
    for name, run in ours.items():
        yield speed_up(name, run, "the CPU", reference[name].seconds)

    labelled, beliefs, predictions, selections = ([ours[name].result, reference[name].result] for name in ours)
    hits = [(value[rows] >= np.quantile(value, 0.995)).sum() for rows in labelled]
    yield Row("the campaign's hits", None, f"the CPU's {hits[1]}", hits[0] / hits[1], "{:.3f}", 0.9)
    fitted = []
    for belief, place in zip(beliefs, (device, cpu), strict=True):
        with jax.default_device(place):
            fitted.append(jlr.predict(belief, x[-1000:]))
    for name, pair in (("`fit`", fitted), ("`predict`", predictions)):
        first, second = jax.device_get(pair)
        deviations = np.sqrt(second.variance)
        gaps = np.abs([first.mean - second.mean, np.sqrt(first.variance) - deviations]) / deviations
        yield Row(f"{name}: the greatest difference", None, "a label's deviation", gaps.max(), "{:.1e}", at_most=0.1)
    # Rounding may reorder near ties, so the picks are compared by their scores.
    scores = [np.asarray(selection.scores) for selection in selections]
    gap = np.abs(scores[0] - scores[1]).max() / y.std()
    yield Row("`select`: the greatest difference in a score", None, "the labels' spread", gap, "{:.1e}", at_most=0.01)
