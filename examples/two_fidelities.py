"""Learn a dear function with the help of a cheap, biased version of it, beside learning it from dear labels alone.

The pair is from Forrester, Sóbester and Keane (2007). A row holds an input and a fidelity, and each pick is the row
that most lowers the dear function's variance for its cost. The hyperparameters are tuned again in every round, on the
labels bought so far. Both campaigns use the same model, but one may buy only dear labels. It needs matplotlib.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlinreg as jlr
from jaxlinreg.kernels import Coregion, SquaredExponential

CHEAP, DEAR = 0, 1
GRID = np.linspace(0, 1, 101)
POOL = np.array([(x, fidelity) for fidelity in (CHEAP, DEAR) for x in GRID])
IS_DEAR = POOL[:, 1] == DEAR
COST = np.where(IS_DEAR, 10, 1)
SPENT = np.arange(30, 101, 10)  # The first labels cost 30, and each round buys one dear label or ten cheap ones.

# Each term is a function of x that the fidelities share to a degree, which Coregion learns. With two terms they can
# agree in their detail and differ in their trend. Neither fidelity has noise, so beta is held at a large value.
KERNEL = sum(SquaredExponential(width).on(0) * Coregion(2).on(1) for width in (0.2, 1.0))
MODEL = jlr.Model(KERNEL, beta=1e4, fixed="beta")


def forrester(rows):
    x, fidelity = rows.T
    dear = (6 * x - 2) ** 2 * np.sin(12 * x - 4)
    return np.where(fidelity == DEAR, dear, dear / 2 + 10 * (x - 0.5) - 5)


def log_prior(model):
    """Return the log density of a broad normal prior. At first the labels are too few to fix the hyperparameters."""
    z_scores = []
    for term in model.kernel.kernels:
        of_x, of_fidelity = (factor.kernel for factor in term.kernels)
        z_scores += [(jnp.log(of_x.width) + 1) / 1.5, (jnp.log(of_fidelity.variances) + 3) / 3]
        z_scores.append(of_fidelity.loadings.ravel())
    return -jnp.square(jnp.hstack(z_scores)).sum() / 2


def learn(rows):
    """Return the posterior given only the labels of these rows."""
    x, y = POOL[rows], forrester(POOL[rows])
    return jlr.condition(jlr.tune(MODEL, x, y, log_prior=log_prior).model, x, y)


def campaign(rows, is_on_sale):
    """Buy rounds of labels after these first rows. Return the RMS error at each cost, and the rows in order."""
    criterion = jlr.criteria.IOptimal(targets=POOL[IS_DEAR])
    beliefs = [learn(rows)]
    for budget in np.diff(SPENT):
        is_free = is_on_sale & ~np.isin(np.arange(len(POOL)), rows)
        picks = jlr.select(beliefs[-1], POOL, 10, criterion=criterion, mask=is_free, cost=COST, budget=budget)
        rows = np.append(rows, picks.indices)
        beliefs.append(learn(rows))
    means = np.array([jlr.predict_mean(belief, POOL[IS_DEAR]) for belief in beliefs])
    return np.sqrt(np.mean((means - forrester(POOL[IS_DEAR])) ** 2, axis=1)), rows


def draw(errors, rows):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name, colour in zip(errors, ("C0", "C1"), strict=True):
        left.semilogy(SPENT, np.transpose(errors[name]), color=colour, lw=0.6, alpha=0.4)
        left.semilogy(SPENT, np.median(errors[name], axis=0), "o-", color=colour, lw=2, label=name)
    left.set(xlabel="cost", ylabel="RMS error of the dear function", title="Each seed, and their median")
    left.legend()

    for fidelity, name, colour in ((DEAR, "dear, at a cost of 10", "black"), (CHEAP, "cheap, at a cost of 1", "grey")):
        bought = POOL[rows][POOL[rows, 1] == fidelity]
        right.plot(GRID, forrester(POOL[POOL[:, 1] == fidelity]), color=colour, lw=1)
        right.plot(bought[:, 0], forrester(bought), "o", color=colour, markersize=4, label=name)
    right.set(xlabel="x", ylabel="y", title="The labels that the last seed bought")
    right.legend()
    return figure


def main(picture, n_seeds):
    errors = {"both fidelities": [], "dear alone": []}
    for seed in range(n_seeds):
        # Both campaigns start from random rows of the same cost.
        rng = np.random.default_rng(seed)
        dear, cheap = rng.permutation(np.flatnonzero(IS_DEAR)), rng.permutation(np.flatnonzero(~IS_DEAR))
        with_both, rows = campaign(np.append(dear[:2], cheap[:10]), is_on_sale=True)
        errors["both fidelities"].append(with_both)
        errors["dear alone"].append(campaign(dear[:3], is_on_sale=IS_DEAR)[0])

    print(f"RMS error of the dear function, over {n_seeds} seeds")
    print(f"{'at a cost of':<24}" + "".join(f"{cost:>7}" for cost in SPENT))
    for name in errors:
        for summary, values in (("median", np.median(errors[name], axis=0)), ("worst", np.max(errors[name], axis=0))):
            print(f"{f'{name}, {summary}':<24}" + "".join(f"{value:>7.3f}" for value in values))
    draw(errors, rows).savefig(picture, dpi=90)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # Labels with so little noise need float64.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="two_fidelities.png", help="where to write the picture")
    parser.add_argument("--seeds", type=int, default=10, help="how many seeds to run (default: 10)")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be 1 or more")
    main(options.picture, options.seeds)
