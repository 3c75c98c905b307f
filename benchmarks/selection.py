"""Selection on given features: k = 1,000 in float32, beside one pass for each pick, and beside bmdal-reg."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxlinreg as jlr
from jaxlinreg.criteria import Coverage, IOptimal, Variance

from . import workloads
from .measure import Row, Unavailable, peer, run, speed_up, timed

K = 1000
SAMPLED_PICKS = 50
TARGETS = {"relu": 20, "rbf8": 22, "gauss": 13, "rbf2": 10}


def posterior_for(pool, basis=jlr.basis.Identity(), y=None):
    model = jlr.Model(basis, alpha=workloads.ALPHA, beta=workloads.BETA)
    labelled = pool[: workloads.LABELLED]
    y = np.zeros(len(labelled)) if y is None else y
    return jlr.condition(model, labelled, y.astype(np.result_type(pool.dtype, np.float32)))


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
    start, some = (timed(lambda k=k: workloads.rank_one_greedy(pool, k), 2)[0] for k in (0, SAMPLED_PICKS))
    return start + (some - start) * K / SAMPLED_PICKS


def product_rate():
    """Operations a second in a large float32 matrix product: the better of JAX's and NumPy's."""
    square = np.ones((4096, 4096), np.float32)
    seconds = run(lambda a: jnp.matmul(a, a, precision="highest"), square).seconds
    return 2 * 4096**3 / min(seconds, timed(lambda: square @ square)[0])


def relu_rows(pool, whole):
    yield Row("relu: memory beyond the pool", None, "", whole.scratch_gb, "{:.2f} GB", at_most=0.6)
    for share in (0.1, 0.3):
        part = selecting(pool[: int(share * len(pool))])
        name = f"relu: the first {share:.0%} of the rows"
        yield Row(name, part, "all the rows", part.seconds / whole.seconds, "{:.0%} of the time")
    scoring = run(jlr.score, posterior_for(pool), pool)
    rate = product_rate()
    fraction = 2 * pool.size * pool.shape[1] / scoring.seconds / rate
    yield Row("relu: `score`", scoring, f"matrix product, {rate / 1e9:.0f} GFLOP/s", fraction, "{:.0%} of its rate")


def rows_to_win(pool, baseline):
    """The labels are drawn from the model itself, so the mean is not zero."""
    rng = np.random.default_rng(0)
    labelled = pool[: workloads.LABELLED]
    weights = rng.normal(size=pool.shape[1]) / workloads.ALPHA**0.5
    posterior = posterior_for(pool, y=labelled @ weights + rng.normal(size=len(labelled)) / workloads.BETA**0.5)
    for criterion, target in (
        (jlr.criteria.UpperBound(), 20),
        (jlr.criteria.ExpectedImprovement(jlr.predict(posterior, labelled).mean.max()), 20),
        (jlr.criteria.Thompson(jax.random.key(0)), 10),
    ):
        ours = selecting(pool, posterior, criterion=criterion)
        yield speed_up(f"relu: `{type(criterion).__name__}`", ours, "one pass per pick", baseline, target)
        yield Row("its memory beyond the pool", None, "", ours.scratch_gb, "{:.2f} GB", at_most=0.6)


def rows_of_copies(n):
    rng = np.random.default_rng(0)
    for name, distinct in (
        ("1 row", np.ones((1, 64))),
        ("20 rows", rng.normal(size=(20, 64))),
        ("one-hot rows", np.eye(64)),
    ):
        pool = distinct[rng.integers(len(distinct), size=n)].astype(np.float32)
        ours = run(lambda posterior, pool: jlr.select(posterior, pool, 200), posterior_for(pool), pool)
        seconds = timed(lambda pool=pool: workloads.rank_one_greedy(pool, 200))[0]
        yield speed_up(f"200 picks from 100,000 × 64 copies of {name}", ours, "one pass per pick", seconds)


def beside_the_baseline(shrink):
    n = 1_000_000 // shrink
    for kind, target in TARGETS.items():
        pool = workloads.make_pool(kind, n)
        ours, baseline = selecting(pool), baseline_seconds(pool)
        yield speed_up(kind, ours, "one pass per pick", baseline, target)
        shortfall = workloads.greedy_shortfall(pool, ours.result.indices, pool[: workloads.LABELLED])
        yield Row(f"{kind}: greedy shortfall", None, "float64 replay", shortfall, "{:.0e}", at_most=1e-3)
        if kind == "relu":
            yield from relu_rows(pool, ours)
            yield from rows_to_win(pool, baseline)
    pool = workloads.make_pool("relu", n // 10, 2048)
    ours = selecting(pool)
    yield speed_up(
        "100,000 × 2,048 relu, with the posterior's factor",
        ours,
        "one pass per pick",
        baseline := baseline_seconds(pool),
        7,
    )
    few = run(lambda pool: jlr.select(posterior_for(pool), pool, K), pool)
    yield speed_up("the same, with its 200 labelled rows in place of the factor", few, "one pass per pick", baseline, 7)
    shortfall = workloads.greedy_shortfall(pool, few.result.indices, pool[: workloads.LABELLED])
    yield Row("its greedy shortfall", None, "float64 replay", shortfall, "{:.0e}", at_most=1e-3)
    yield from rows_of_copies(n // 10)
    x = np.random.default_rng(0).random((n, 8), dtype=np.float32)
    raw = selecting(x, posterior_for(x, jlr.basis.RBF(x[-256:], 0.5)), repeats=1)
    yield Row("8 raw inputs, 256 RBFs", raw, f"features {n * 256 * 4 / 1e9:.2f} GB", raw.scratch_gb, "{:.2f} GB held")


def bmdal_seconds(pool, labelled, method, transforms, **settings):
    np.__dict__.setdefault("Inf", np.inf)  # bmdal-reg predates NumPy 2
    algorithms = peer("bmdal_reg.bmdal.algorithms", "bmdal-reg torch")
    wrap = peer("bmdal_reg.bmdal.feature_data", "bmdal-reg").TensorFeatureData
    torch = peer("torch", "torch")
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    data = {name: wrap(torch.as_tensor(rows, device=device)) for name, rows in (("train", labelled), ("pool", pool))}

    def call():
        return algorithms.select_batch(K, [None], data, None, "linear", transforms, method, **settings)[0].cpu()

    with contextlib.redirect_stdout(io.StringIO()):
        return timed(call, 1)[0]


def beside_bmdal(shrink):
    pool = workloads.make_pool("relu", 100_000 // shrink)
    labelled = pool[: workloads.LABELLED]
    given_labels = [("train", [0.1, 1.0])]
    for criterion, method, transforms, settings, target in (
        (Variance(), "maxdet", given_labels, {"maxdet_sigma": 0.1}, 30),
        (IOptimal(), "bait", given_labels, {"bait_sigma": 0.1}, 50),
        (Coverage(labelled), "lcmd", [], {}, 10),
    ):
        name = type(criterion).__name__
        ours = selecting(pool, criterion=criterion)
        try:
            yield speed_up(name, ours, method, bmdal_seconds(pool, labelled, method, transforms, **settings), target)
        except Unavailable as reason:
            yield Row(name, ours, f"{method}: {reason}", 0, "")


def rows(shrink):
    yield from beside_the_baseline(shrink)
    yield from beside_bmdal(shrink)
