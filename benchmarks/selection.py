"""Selection: k = 1,000 from 1,000,000 × 256, in float32 unless it says otherwise."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxlinreg as jlr

from .measure import Row, run, speed_up, timed, workloads

K, SAMPLED_PICKS = 1000, 50
TARGETS = {"relu": 10, "rbf8": 10, "gauss": 6, "rbf2": 4}
FIRST_SELECT = """
import time, numpy, jaxlinreg
model, select = jaxlinreg.Model(jaxlinreg.basis.Identity()), jaxlinreg.select
pool, start = numpy.random.default_rng(0).random((1000, 256), dtype="float32"), time.perf_counter()
select(model, pool, 100).indices.block_until_ready()
print(time.perf_counter() - start)
"""


def posterior_for(pool, basis=jlr.basis.Identity()):
    settings = workloads()
    model, labelled = jlr.Model(basis, alpha=settings.ALPHA, beta=settings.BETA), pool[: settings.LABELLED]
    return jlr.condition(model, labelled, np.zeros(len(labelled), np.result_type(pool.dtype, np.float32)))


def selecting(pool, posterior=None, repeats=3, **options):
    posterior = posterior_for(pool) if posterior is None else posterior
    return run(lambda posterior, pool: jlr.select(posterior, pool, K, **options), posterior, pool, repeats=repeats)


def one_pass_per_pick(posterior, pool):
    """The baseline on an accelerator: a matrix-vector product over the whole pool for every pick."""

    def pick(state, _):
        covariance, scores = state
        best = scores.argmax()
        pull = covariance @ pool[best]
        drop = pull / jnp.sqrt(1 / posterior.model.beta + pull @ pool[best])
        return (covariance - jnp.outer(drop, drop), (scores - jnp.square(pool @ drop)).at[best].set(-jnp.inf)), best

    with jax.default_matmul_precision("highest"):
        covariance = posterior.covariance
        return lax.scan(pick, (covariance, (pool @ covariance * pool).sum(1)), length=K)[1]


def baseline_seconds(pool):
    if jax.default_backend() != "cpu":
        return run(one_pass_per_pick, posterior_for(pool), pool).seconds
    start, some = (timed(lambda k=k: workloads().rank_one_greedy(pool, k), 2)[0] for k in (0, SAMPLED_PICKS))
    return start + (some - start) * K / SAMPLED_PICKS


def product_rate():
    """Operations a second in a large float32 matrix product: the better of JAX's and NumPy's."""
    square = np.ones((4096, 4096), np.float32)
    seconds = run(lambda a: jnp.matmul(a, a, precision="highest"), square).seconds
    return 2 * 4096**3 / min(seconds, timed(lambda: square @ square)[0])


def relu_rows(pool, whole):
    yield Row("relu: memory beyond the pool", None, "", whole.scratch_gb, "{:.2f} GB", at_most=0.5)
    for share in (0.1, 0.3):
        part = selecting(pool[: int(share * len(pool))])
        name = f"relu: the first {share:.0%} of the rows"
        yield Row(name, part, "all the rows", part.seconds / whole.seconds, "{:.0%} of the time")
    scoring, rate = run(jlr.score, posterior_for(pool), pool), product_rate()
    fraction = 2 * pool.size * pool.shape[1] / scoring.seconds / rate
    yield Row("relu: `score`", scoring, f"matrix product, {rate / 1e9:.0f} GFLOP/s", fraction, "{:.0%} of its rate")


def rows(shrink):
    n = 1_000_000 // shrink
    for kind, target in TARGETS.items():
        pool = workloads().make_pool(kind, n)
        ours = selecting(pool)
        yield speed_up(kind, ours, "one pass per pick", baseline_seconds(pool), target)
        shortfall = workloads().greedy_shortfall(pool, ours.result.indices, pool[: workloads().LABELLED])
        yield Row(f"{kind}: greedy shortfall", None, "float64 replay", shortfall, "{:.0e}", at_most=1e-3)
        if kind == "relu":
            yield from relu_rows(pool, ours)
        with jax.enable_x64(True):
            pool = pool.astype(float)
            yield speed_up(f"{kind}, float64", selecting(pool, repeats=1), "one pass per pick", baseline_seconds(pool))
    x = np.random.default_rng(0).random((n, 8), dtype=np.float32)
    raw = selecting(x, posterior_for(x, jlr.basis.RBF(x[-256:], 0.5)), repeats=1)
    yield Row("8 raw inputs, 256 RBFs", raw, f"features {n * 256 * 4 / 1e9:.2f} GB", raw.scratch_gb, "{:.2f} GB held")
    first = float(subprocess.run([sys.executable, "-c", FIRST_SELECT], capture_output=True, check=True).stdout)
    yield Row("first `select` on 1,000 rows, with compilation", None, "", first, "{:.1f} s", at_most=3)
