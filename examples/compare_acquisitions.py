"""Compare three acquisition functions over 1,000 seeds. Each search is a `lax.scan`, and one `vmap` runs them all.

Each seed has a function from the prior, and every acquisition function searches for its maximum from the same first
labels, with the same noise. So the model is right by construction, and only the acquisition functions differ. The
regret is the function's maximum over the pool, less its highest value at a labelled row. It needs matplotlib.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlinreg as jlr

N_FIRST, N_STEPS = 3, 30
NOISE = 0.05
MODEL = jlr.Model(jlr.kernels.Matern(0.2), beta=1 / NOISE**2)
POOL = jnp.asarray(np.indices((20, 20)).reshape(2, -1).T / 19)  # This is a grid on the unit square.


class ProbabilityOfImprovement(jlr.criteria.Criterion):
    """A criterion of our own: the log of the probability that a row's latent value exceeds `best` (Kushner, 1964)."""

    def __init__(self, best):
        self.best = best

    def score(self, rows):
        return jax.scipy.stats.norm.logcdf((rows.mean - self.best) / jnp.sqrt(rows.variance))


# Each of these makes a criterion from the value to beat.
CRITERIA = {
    "expected improvement": jlr.criteria.ExpectedImprovement,
    "upper bound, kappa = 2": lambda best: jlr.criteria.UpperBound(2.0),
    "probability of improvement": ProbabilityOfImprovement,
}


def search(criterion_for, first_rows, labels):
    """Return the rows that one search picks, in order."""

    def step(state, _):
        belief, is_labelled = state
        best = jlr.predict_mean(belief, POOL).max(where=is_labelled, initial=-jnp.inf)
        (row,) = jlr.select(belief, POOL, 1, criterion=criterion_for(best), mask=~is_labelled).indices
        return (jlr.condition(belief, POOL[row], labels[row]), is_labelled.at[row].set(True)), row

    # With a capacity the belief keeps its shape as labels arrive, which scan needs.
    belief = jlr.condition(MODEL, POOL[first_rows], labels[first_rows], capacity=N_FIRST + N_STEPS)
    is_labelled = jnp.zeros(len(POOL), bool).at[first_rows].set(True)
    return jax.lax.scan(step, (belief, is_labelled), length=N_STEPS)[1]


def regrets_of_one_seed(key, truth):
    """Return each criterion's regret before the first step and after every step."""
    for_noise, for_rows = jax.random.split(key)
    labels = truth + NOISE * jax.random.normal(for_noise, truth.shape)
    first_rows = jax.random.choice(for_rows, len(POOL), (N_FIRST,), replace=False)
    regrets = {}
    for name, criterion_for in CRITERIA.items():
        rows = jnp.append(first_rows, search(criterion_for, first_rows, labels))
        regrets[name] = truth.max() - jax.lax.cummax(truth[rows])[N_FIRST - 1 :]
    return regrets


def main(picture, n_seeds):
    for_functions, for_searches = jax.random.split(jax.random.key(0))
    truths = jlr.sample_functions(for_functions, MODEL, n_seeds)(POOL)
    keys = jax.random.split(for_searches, n_seeds)
    start = time.perf_counter()
    regrets = jax.device_get(jax.jit(jax.vmap(regrets_of_one_seed))(keys, truths))
    seconds = time.perf_counter() - start
    print(f"{len(CRITERIA) * n_seeds:,} searches of {N_STEPS} steps took {seconds:.1f} s, with compiling")

    steps = np.arange(N_STEPS + 1)
    print(f"Mean regret (standard error)\n{'after step':<27}" + "".join(f"{step:>15}" for step in steps[::5]))
    figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
    for name in CRITERIA:
        mean, error = regrets[name].mean(0), regrets[name].std(0, ddof=1) / np.sqrt(n_seeds)
        print(f"{name:<27}" + "".join(f"  {mean[step]:.3f} ({error[step]:.3f})" for step in steps[::5]))
        ax.semilogy(steps, mean, label=name)
        ax.fill_between(steps, mean - error, mean + error, alpha=0.25, lw=0)
    ax.set(xlabel="step", ylabel="regret", title=f"Mean regret over {n_seeds:,} seeds, ± one standard error")
    ax.legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="compare_acquisitions.png", help="where to write the picture")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run (default: 1,000)")
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be 2 or more, for a standard error")
    main(options.picture, options.seeds)
