"""A whole campaign: five rounds of 1,000 picks from a million rows, with compiling counted, beside a boosted forest."""

import jax
import numpy as np

import jaxlinreg as jlr

from . import measure, sweeps
from .measure import Row, Run, first_call, in_new_process, memory_watched
from .raw import slow_down


def campaign(job):
    seed, aim, count = job
    return list(sweeps.rounds(seed, [aim], count))


def one_round(job):
    """In a new process: its time, its memory beyond the pool, and how many programs it compiles."""
    n_rows, n_labels = job
    x, _, y = sweeps.make_problem(0, 1_000_000)
    pool = x if n_rows == len(x) else np.random.default_rng(0).random((n_rows, x.shape[1]), np.float32)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    jax.devices()
    with memory_watched() as sizes:
        run = first_call(lambda: jlr.suggest(x[:n_labels], y[:n_labels], pool, 1000, aim="maximize").indices)
    run.scratch_gb = (max(sizes) - sizes[0]) / 1e9
    run.result = sum(name.endswith("backend_compile_duration") for name in events)
    return run


def rows(shrink):
    for seed in measure.seeds:
        for aim, limit in (("maximize", 2), ("learn", 3)):
            found = in_new_process(campaign, (seed, aim, max(5 // shrink, 1)))
            ours, peers = (sum(row[column] for row in found) for column in ("seconds", "peer's"))
            yield slow_down(f"five rounds to {aim}, seed {seed}", Run(ours, 0, 0, None), "the forest", peers, limit)
            if aim == "maximize":
                against = f"the forest {found[-1]['peer found']}"
                yield Row("found of the best 5,000", None, against, found[-1]["found"], "{}", 4400 * (seed == 0))
    jobs = (1_000_000, 200), (1_000_000, 4200), (1_000_000, 20_000), (10_000_000, 200)
    first, some, many, larger = (in_new_process(one_round, (n // shrink, labels // shrink)) for n, labels in jobs)
    yield Row("programs in a first `suggest`", first, "", first.result, "{}", at_most=20)
    yield slow_down("a round at 20,000 labels", many, "at 4,200", some.seconds, 3)
    yield slow_down("ten million rows", larger, "one million", first.seconds, 10)
    peak = max(run.scratch_gb for run in (first, some, many, larger))
    yield Row("the most memory beyond the pool", None, "", peak, "{:.2f} GB", at_most=1.5)
