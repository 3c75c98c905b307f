"""A whole campaign: five rounds of 1,000 picks from a million rows, with compiling counted, beside a boosted forest."""

import jax
import numpy as np

import jaxlinreg as jlr

from . import measure, sweeps
from .measure import Row, Run, first_call, in_new_process, memory_watched, slow_down


class Cauchy(jlr.kernels.Kernel):
    """A user's own kernel."""

    positive = tuned = widths = ("width",)

    def __init__(self, width):
        self.width = width

    def covariance(self, a, b):
        a, b = a / self.width, b / self.width
        return 1 / (1 + (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T)


class Optimism(jlr.criteria.Criterion):
    """A user's own criterion."""

    scores_can_rise = False

    def score(self, rows):
        return rows.mean + rows.variance**0.5


def campaign(job):
    seed, aim, count, own = job
    n_inputs = sweeps.make_problem(seed, 1_000_000)[0].shape[1] if own == "kernel" else 0
    options = {
        "kernel": lambda: {"model": jlr.Model(Cauchy(np.ones(n_inputs)))},
        "criterion": lambda: {"aim": Optimism()},
    }
    return list(sweeps.rounds(seed, [aim], count, **options.get(own, dict)()))


def campaign_rows(seed, aim, count, own=None):
    found = in_new_process(campaign, (seed, aim, count, own))
    ours, peers = (sum(row[column] for row in found) for column in ("seconds", "peer's"))
    compiling = " + ".join(f"{row['compiling']:.1f}" for row in found)
    name = f"five rounds to {aim}, seed {seed}{f', with a {own} of your own' if own else ''} (compiling {compiling} s)"
    yield slow_down(name, Run(ours, 0, 0, None), "the forest", peers, 1.2)
    if aim == "maximize":
        against = f"the forest {found[-1]['peer found']}"
        yield Row("found of the best 5,000", None, against, found[-1]["found"], "{}", 4532 * (seed == 0 and not own))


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
    count = max(5 // shrink, 1)
    for seed in measure.seeds:
        for aim in ("maximize", "learn"):
            yield from campaign_rows(seed, aim, count)
    for own in ("kernel", "criterion"):
        yield from campaign_rows(measure.seeds[0], "maximize", count, own)
    jobs = (1_000_000, 200), (1_000_000, 4200), (1_000_000, 20_000), (10_000_000, 200)
    first, some, many, larger = (in_new_process(one_round, (n // shrink, labels // shrink)) for n, labels in jobs)
    yield Row("programs in a first `suggest`", first, "", first.result, "{}", at_most=20)
    yield slow_down("a round at 20,000 labels", many, "at 4,200", some.seconds, 3)
    yield slow_down("ten million rows", larger, "one million", first.seconds, 10)
    peak = max(run.scratch_gb for run in (first, some, many, larger))
    yield Row("the most memory beyond the pool", None, "", peak, "{:.2f} GB", at_most=1.5)
