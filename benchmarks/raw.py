"""The main job: k = 1,000 from 1,000,000 raw rows in float32, beside one pass of a Gaussian process."""

import warnings
from math import inf

import jax
import numpy as np

import jaxlinreg as jlr
from jaxlinreg.criteria import ExpectedImprovement, IOptimal, UpperBound, Variance

from . import measure, sweeps, workloads
from .measure import Row, compiled, first_call, in_new_process, memory_watched, slow_down, speed_up, timed

K = 1000


def first_suggestion(job):
    """Run in a new process, so that nothing is compiled yet and its peak of memory is its own."""
    aim, n = job
    x, y = workloads.make_inputs(n)
    jax.devices()
    with memory_watched() as sizes:
        run = first_call(lambda: jlr.suggest(x[:200], y[:200], x, K, aim=aim, mask=np.arange(n) >= 200).indices)
    run.scratch_gb = (max(sizes) - sizes[0]) / 1e9
    return run


def rows_for(x, y, n_labels, problem, has_recipes=False):
    """With the belief that `fit` gives for the first rows."""
    labelled, labels = x[:n_labels], y[:n_labels]
    baseline = timed(lambda: workloads.process_pass(x, labelled, labels), 2 if n_labels == 200 else 1)[0]
    belief = jlr.fit(labelled, labels, pool=x)
    pool = jax.device_put(x)

    def picking(criterion, repeats=2):
        with warnings.catch_warnings(action="ignore"):  # that suggest would learn more by IOptimal
            return compiled(lambda: jlr.select(belief, pool, K, criterion=criterion), repeats)

    def suggesting(labels, aim):
        return compiled(
            lambda: jlr.suggest(labelled, labels, x, K, aim=aim, mask=np.arange(len(x)) >= n_labels).indices
        )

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
    if not has_recipes:
        return
    yield slow_down(f"`select`, `IOptimal`, {name}", picking(IOptimal(), 0), "the pass", baseline, 15)
    yield slow_down(f"`suggest` to learn, {name}", suggesting(labels, "learn"), "the pass", baseline, 3)
    winning = suggesting(labels, "maximize")
    yield speed_up(f"`suggest` to win, {name}", winning, "the pass", baseline)
    both = np.column_stack([labels, workloads.true_function(labelled[:, ::-1])])
    yield slow_down(f"`suggest`, two aims, {name}", suggesting(both, "maximize"), "one aim", winning.seconds, 6)
    more = workloads.make_inputs(10 * len(x))[0]
    larger = compiled(lambda: jlr.suggest(labelled, labels, more, K, aim="maximize").indices, 1)
    yield slow_down("`suggest` to win, ten times the rows", larger, "one million", winning.seconds, 11)


def rows(shrink):
    n = 1_000_000 // shrink
    for aim in ("maximize", "learn"):
        run = in_new_process(first_suggestion, (aim, n))
        yield Row(f"a first `suggest` to {aim}: compiling", run, "", run.compile_seconds, "{:.1f} s", at_most=3)
        yield Row("its memory beyond the pool", None, "", run.scratch_gb, "{:.2f} GB", at_most=0.5)
    for n_labels in (200, 1200):
        yield from rows_for(*workloads.make_inputs(n), n_labels, "`make_inputs`", has_recipes=True)
        for seed in measure.seeds:
            x, _, y = sweeps.make_problem(seed, n)
            yield from rows_for(x, y, n_labels, f"problem {seed}")
