"""Draw the campaigns in docs: python -m benchmarks.pictures FOLDER, for the folder with docking.npz and gb1.csv."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from . import campaigns
from .search import Forest

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"


class AtRandom:
    def __init__(self, table, rows, seed):
        self.rng = np.random.default_rng([seed, len(rows)])

    def to_maximise(self, free, k):
        return self.rng.choice(np.flatnonzero(free), k, replace=False)


def shares(table, learner, seed, batch):
    """The share of the 500 best scores found after each batch, counted as in campaigns.screening."""
    values, wanted = np.unique(np.sort(table.y)[-500:], return_counts=True)
    labels = campaigns.replay(table, learner, seed, batch, batch, 5)
    return [np.minimum((labels[: batch * step, None] == values).sum(0), wanted).sum() / 5 for step in range(7)]


def screen(ax, folder):
    table = campaigns.load_docking(folder / "docking.npz")
    batch = -(-len(table.y) // 100)
    spent = batch * np.arange(7)
    for name, learner in (("jaxlinreg.suggest", campaigns.Suggested), ("random forest", Forest)):
        ax.plot(spent, shares(table, learner, 0, batch), "o-", label=name)
    ax.plot(spent, 100 * spent / len(table.y), "--", color="grey", label="random, expected")
    ax.set(xlabel=f"molecules labelled, of {len(table.y):,}", ylabel="% of the 500 best found", ylim=(0, 100))


def evolution(ax, folder):
    table = campaigns.load("gb1", folder)
    spent = 96 * np.arange(1, 6)
    for name, learner, colour in (("jaxlinreg.suggest", campaigns.Suggested, "C0"), ("random", AtRandom, "grey")):
        labels = np.array([campaigns.replay(table, learner, seed, 96, 96, 4) for seed in range(8)])
        best = np.maximum.accumulate(labels, axis=1)[:, spent - 1] / table.y.max()
        ax.plot(spent, best.T, color=colour, alpha=0.2, lw=1)
        ax.plot(spent, best.mean(0), "o-", color=colour, label=f"{name}, mean of {len(best)} campaigns")
    ax.set(xlabel=f"variants measured, of {len(table.y):,}", ylabel="best fitness, over the optimum", xticks=spent)


def main():
    for name, draw in (("screening", screen), ("evolution", evolution)):
        figure = Figure((6.4, 3.6), layout="constrained", dpi=120)
        draw(ax := figure.add_subplot(), Path(sys.argv[1]))
        ax.legend(frameon=False)
        figure.savefig(PICTURES / f"{name}.png")


if __name__ == "__main__":
    main()
