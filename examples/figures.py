"""The classic pictures of linear regression and active learning, from generated data. It needs the plot extra."""

import argparse
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Polynomial

GRID = np.linspace(0, 1, 201)
NINE_BUMPS = jlr.Model(RBF(np.linspace(0, 1, 9), 0.1), alpha=2.0, beta=25.0)


def panels(rows, columns, **options):
    return plt.subplots(rows, columns, figsize=(3 * columns, 2.6 * rows), layout="constrained", **options)


def noisy_sine(x, seed):
    return np.sin(2 * np.pi * x) + 0.2 * np.random.default_rng(seed).normal(size=len(x))


def draw_truth(ax):
    ax.plot(GRID, np.sin(2 * np.pi * GRID), color="grey", ls="--", lw=1)
    ax.set_ylim(-2, 2)


def overfitting():
    x = np.linspace(0, 1, 10)
    figure, axes = panels(1, 5)
    y = noisy_sine(x, 3)
    test_y = noisy_sine(GRID, 1)
    errors = {}
    for degree in (0, 1, 3, 9):
        fit = jlr.least_squares(Polynomial(degree), x, y)
        ax = axes[len(errors)]
        curve = jlr.predict(fit, GRID).mean
        errors[degree] = fit.rms_error, np.sqrt(np.mean(np.square(curve - test_y)))
        ax.plot(GRID, curve, x, y, "ko", markersize=4)
        ax.set_title(f"degree {degree}")
        draw_truth(ax)
    axes[-1].plot(list(errors), list(errors.values()), "o-", label=["training", "test"])
    axes[-1].set(xlabel="degree", title="RMS error", xticks=list(errors))
    axes[-1].legend()
    return figure


def ridge_path():
    x = np.linspace(0, 1, 15)
    figure, (left, right) = panels(1, 2)
    path = jlr.ridge_path(Polynomial(9), x, noisy_sine(x, 3), np.logspace(-10, 2, 60))
    jlr.plot.weights(path, ax=left).set_yscale("symlog")
    right.loglog(path.ridges, np.column_stack([path.rms_error, path.loo_error]), label=["training", "leave-one-out"])
    right.set(xlabel="ridge", ylabel="RMS error")
    right.legend()
    return figure


def sequential_posterior():
    rng = np.random.default_rng(4)
    figure, axes = panels(2, 4, sharey="row")
    x = rng.uniform(-1, 1, 20)
    ends = np.array([-1.0, 1.0])
    y = 0.5 * x - 0.3 + 0.2 * rng.normal(size=20)
    model = jlr.Model(Polynomial(1), alpha=2.0, beta=25.0)
    for n, (top, bottom) in zip((0, 1, 2, 20), axes.T, strict=True):
        posterior = jlr.condition(model, x, y, sample_weight=np.arange(20) < n)
        jlr.plot.weights(posterior, ax=top).plot(-0.3, 0.5, "k+")
        top.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), xlabel="intercept", ylabel="slope", title=f"n = {n}")
        bottom.plot(ends, model.basis(ends) @ jlr.sample(jax.random.key(n), posterior, 6).T, color="C0", lw=1)
        bottom.plot(x[:n], y[:n], "ko", markersize=4)
        bottom.set(ylim=(-1.2, 1.2), xlabel="x", ylabel="y")
    return figure


def predictive_bands():
    x = np.random.default_rng(2).random(25)
    figure, axes = panels(1, 4, sharey=True)
    y = noisy_sine(x, 0)
    for n, ax in zip((1, 2, 4, 25), axes, strict=True):
        posterior = jlr.condition(NINE_BUMPS, x, y, sample_weight=np.arange(25) < n)
        jlr.plot.predictive(posterior, GRID, data=(x[:n], y[:n]), ax=ax).set_title(f"n = {n}")
        draw_truth(ax)
    return figure


def variance_while_selecting():
    x = np.array([0.28, 0.33, 0.4])
    figure, axes = panels(2, 4, sharey="row", sharex=True)
    picks = GRID[jlr.select(jlr.condition(NINE_BUMPS, x, np.zeros(3)), GRID, 7).indices]
    x = np.append(x, picks)
    y = noisy_sine(x, 5)
    for k, (top, bottom) in zip((0, 1, 3, 6), axes.T, strict=True):
        posterior = jlr.condition(NINE_BUMPS, x, y, sample_weight=np.arange(10) < 3 + k)
        jlr.plot.predictive(posterior, GRID, data=(x[: 3 + k], y[: 3 + k]), ax=top)
        top.set(title=f"3 labels and {k} picked", xlabel="", ylabel="" if k else "y")
        draw_truth(top)
        variance = jlr.score(posterior, GRID)
        bottom.fill_between(GRID, variance, alpha=0.4, lw=0)
        bottom.plot(picks[k], variance.max(), "v", color="C3", label="next pick")
        bottom.set(xlabel="x", ylabel="" if k else "latent variance", ylim=(0, 1))
    bottom.legend()
    return figure


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # ten points and degree 9 are beyond float32
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="figures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (overfitting, ridge_path, sequential_posterior, predictive_bands, variance_while_selecting):
        draw().savefig(path := folder / f"{draw.__name__}.png", dpi=100)
        print(path)
