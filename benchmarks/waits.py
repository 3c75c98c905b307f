"""The host's waits under the accelerator's plan: k = 1,000 by variance from 1,000,000 × 256, and by `suggest`.

A GPU makes the host wait whenever a loop asks whether to go on, unless its count is fixed, and at every branch. The
plan runs on any device, so they can be counted without a card. `suggest` also reads the result of nearly every program
that it launches, so each launch counts as a wait.
"""

from unittest import mock

import jax
from jax import lax

import jaxlinreg as jlr
from jaxlinreg._runtime.target import Target, tracing_for

from . import workloads
from .measure import Row, launches
from .selection import K, posterior_for

LIMITS = {"relu": 300, "rbf8": float("inf"), "gauss": float("inf"), "rbf2": 800}


def counted(fn):
    """The number of waits in fn(), and its result."""
    waits = []
    while_loop = lax.while_loop
    cond = lax.cond

    def noted(choice):
        jax.debug.callback(waits.append, choice)
        return choice

    jax.clear_caches()
    with (
        mock.patch.object(lax, "while_loop", lambda going, *rest: while_loop(lambda state: noted(going(state)), *rest)),
        mock.patch.object(lax, "cond", lambda choice, *rest: cond(noted(choice), *rest)),
        tracing_for(Target.ACCELERATOR),
    ):
        result = jax.block_until_ready(fn())
    jax.effects_barrier()
    return len(waits), result


def rows(shrink):
    for kind, limit in LIMITS.items():
        pool = workloads.make_pool(kind, 1_000_000 // shrink)
        posterior = posterior_for(pool)
        waits, selection = counted(lambda both=(posterior, pool): jax.jit(jlr.select, static_argnums=2)(*both, K))
        yield Row(kind, None, "", waits, "{} waits", at_most=limit)
        shortfall = workloads.greedy_shortfall(pool, selection.indices, pool[: workloads.LABELLED])
        yield Row(f"{kind}: greedy shortfall", None, "float64 replay", shortfall, "{:.0e}", at_most=1e-3)
    x, y = workloads.make_inputs(1_000_000 // shrink)
    belief = jlr.fit(x[:200], y[:200], pool=x)
    search = jax.jit(lambda belief, x: jlr.select(belief, x, K, criterion=jlr.criteria.UpperBound()))
    yield Row("`UpperBound` on raw rows", None, "", counted(lambda: search(belief, x))[0], "{} waits", at_most=300)
    pool = jax.device_put(x)
    for aim in ("maximize", "learn"):
        with launches() as calls:
            inside, _ = counted(lambda aim=aim: jlr.suggest(x[:1200], y[:1200], pool, K, aim=aim).indices)
        yield Row(
            f"`suggest` to {aim}, 1,200 labels", None, f"{inside} inside programs", inside + len(calls), "{} waits"
        )
