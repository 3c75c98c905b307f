"""Exact picks and predictions: k = 1,000 from 1,000,000 raw rows in float32, beside one pass of a Gaussian process."""

import warnings
from math import inf

import jax

import jaxlinreg as jlr
from jaxlinreg.criteria import ExpectedImprovement, IOptimal, UpperBound, Variance

from . import measure, workloads
from .measure import compiled, slow_down, timed

K = 1000


def rows_for(x, y, n_labels, problem, has_i_optimal=False):
    """With the belief that `fit` gives for the first rows."""
    labelled, labels = x[:n_labels], y[:n_labels]
    baseline = timed(lambda: workloads.process_pass(x, labelled, labels), 2 if n_labels == 200 else 1)[0]
    belief = jlr.fit(labelled, labels, pool=x)
    pool = jax.device_put(x)

    def picking(criterion, repeats=2):
        with warnings.catch_warnings(action="ignore"):  # that suggest would learn more by IOptimal
            return compiled(lambda: jlr.select(belief, pool, K, criterion=criterion), repeats)

    name = f"{problem}, {n_labels:,} labels"
    bound = picking(UpperBound(), 0)
    improvement = picking(ExpectedImprovement(labels.max()), 0)
    for criterion, run, limit in (("UpperBound", bound, 0.25), ("ExpectedImprovement", improvement, 0.5)):
        yield slow_down(f"`select`, `{criterion}`, {name}", run, "the pass", baseline, limit if n_labels > 200 else inf)
    if n_labels > 200:
        for verb, limit in ((jlr.predict, 1), (jlr.predict_mean, 0.15)):
            run = compiled(lambda verb=verb: verb(belief, pool), 0)
            yield slow_down(f"`{verb.__name__}`, {name}", run, "the pass", baseline, limit)
        return
    yield slow_down(f"`select`, `Variance`, {name}", picking(Variance(), 0), "the pass", baseline, 4)
    if not has_i_optimal:
        return
    yield slow_down(f"`select`, `IOptimal`, {name}", picking(IOptimal(), 0), "the pass", baseline, 15)


def rows(shrink):
    n = 1_000_000 // shrink
    for n_labels in (200, 1200):
        yield from rows_for(*workloads.make_inputs(n), n_labels, "`make_inputs`", has_i_optimal=True)
        for seed in measure.seeds:
            x, _, y = workloads.make_problem(seed, n)
            yield from rows_for(x, y, n_labels, f"problem {seed}")
