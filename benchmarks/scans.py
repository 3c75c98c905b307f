"""Whole searches as one program: 100 searches of 30 steps among 1,000 rows, under a fixed kernel."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlinreg as jlr

from . import measure
from .measure import Row, Unavailable, peer, run, speed_up, timed

N_FIRST, N_STEPS, N_INPUTS = 3, 30, 4
WIDTH, NOISE_VARIANCE, KAPPA = 0.5, 0.01, 2.0


def draw_problems(seed, n_searches, n_rows):
    """Return a pool, and for each search the labels of its rows. Every search starts from the first rows."""
    rng = np.random.default_rng(seed)
    pool = rng.random((n_rows, N_INPUTS))
    phases = pool @ rng.normal(0, 3, (n_searches, N_INPUTS, 20)) + rng.uniform(0, 2 * np.pi, (n_searches, 1, 20))
    return pool, np.cos(phases).sum(2) / 10**0.5 + NOISE_VARIANCE**0.5 * rng.normal(size=(n_searches, n_rows))


def search(pool, labels):
    def step(state, _):
        belief, free = state
        (row,) = jlr.select(belief, pool, 1, criterion=jlr.criteria.UpperBound(KAPPA), mask=free).indices
        return (jlr.condition(belief, pool[row], labels[row]), free.at[row].set(False)), row

    model = jlr.Model(jlr.kernels.Matern(WIDTH), beta=1 / NOISE_VARIANCE)
    belief = jlr.condition(model, pool[:N_FIRST], labels[:N_FIRST], capacity=N_FIRST + N_STEPS)
    return jax.lax.scan(step, (belief, jnp.arange(len(pool)) >= N_FIRST), length=N_STEPS)[1]


def searches_in_a_loop(predict, pool, all_labels):
    """Run the searches with predict(x, y, pool), which gives means and deviations."""
    picks = []
    for labels in all_labels:
        rows = list(range(N_FIRST))
        for _ in range(N_STEPS):
            mean, deviation = predict(pool[rows], labels[rows], pool)
            bounds = mean + KAPPA * deviation
            bounds[rows] = -np.inf
            rows.append(bounds.argmax())
        picks.append(rows[N_FIRST:])
    return np.array(picks)


def by_scikit_learn(pool, all_labels):
    module = peer("sklearn.gaussian_process", "scikit-learn")
    process = module.GaussianProcessRegressor(
        module.kernels.Matern(WIDTH, nu=2.5), alpha=NOISE_VARIANCE, optimizer=None
    )
    return searches_in_a_loop(lambda x, y, at: process.fit(x, y).predict(at, return_std=True), pool, all_labels)


def by_botorch(pool, all_labels):
    """Run all the searches as one batch of models."""
    models, gpytorch, torch = peer("botorch.models", "botorch"), peer("gpytorch", "botorch"), peer("torch", "torch")
    pool, all_labels = torch.tensor(pool), torch.tensor(all_labels)
    kernel = gpytorch.kernels.MaternKernel(2.5).double()
    kernel.lengthscale = WIDTH
    rows = torch.arange(N_FIRST).repeat(len(all_labels), 1)
    with torch.no_grad(), peer("botorch.settings", "botorch").validate_input_scaling(False):
        for _ in range(N_STEPS):
            y = all_labels.gather(1, rows)[..., None]
            model = models.SingleTaskGP(
                pool[rows],
                y,
                torch.full_like(y, NOISE_VARIANCE),
                covar_module=kernel,
                mean_module=gpytorch.means.ZeroMean(),
                outcome_transform=None,
            )
            # A posterior is joint, so small parts of the pool are far quicker than the whole, or than single rows.
            posteriors = map(model.posterior, pool.split(32))
            bounds = torch.cat([part.mean + KAPPA * part.variance.sqrt() for part in posteriors], 1)
            bounds = bounds[..., 0].scatter(1, rows, -torch.inf)
            rows = torch.cat([rows, bounds.argmax(1, keepdim=True)], 1)
    return rows[:, N_FIRST:].numpy()


def rows(shrink):
    problems = draw_problems(measure.seeds[0], max(100 // shrink, 2), max(1000 // shrink, 50))
    ours = {}
    for dtype in ("float32", "float64"):
        with jax.enable_x64(dtype == "float64"):
            ours[dtype] = run(jax.vmap(search, (None, 0)), *problems)
    for name, searches, at_least in (("scikit-learn", by_scikit_learn, 10), ("BoTorch", by_botorch, -np.inf)):
        try:
            seconds, picks = timed(lambda searches=searches: searches(*problems), 2)
        except Unavailable as reason:
            yield Row(f"{name}: {reason}", None, "", 0, "")
            continue
        for dtype, result in ours.items():
            yield speed_up(
                f"`condition` and `select` under `scan` and `vmap`, in {dtype}", result, name, seconds, at_least
            )
            yield Row("searches with the same picks", None, name, (picks == result.result).all(1).mean(), "{:.0%}", 1)
