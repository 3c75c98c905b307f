"""Draw docs/screening.png: python -m benchmarks.screening_picture FOLDER, for the folder that holds docking.npz."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from . import campaigns
from .search import Forest


def shares(table, learner, seed, batch):
    """The share of the 500 best scores found after each batch, counted as in campaigns.screening."""
    values, wanted = np.unique(np.sort(table.y)[-500:], return_counts=True)
    labels = campaigns._campaign(table, learner, seed, batch, batch, 5)
    return [np.minimum((labels[: batch * step, None] == values).sum(0), wanted).sum() / 5 for step in range(7)]


def main():
    table = campaigns.load_docking(Path(sys.argv[1]) / "docking.npz")
    batch, figure = -(-len(table.y) // 100), Figure((6.4, 3.6), layout="constrained", dpi=120)
    ax, spent = figure.add_subplot(), batch * np.arange(7)
    for name, learner in (("jaxlinreg: fit and UpperBound", campaigns.Suggested), ("random forest", Forest)):
        ax.plot(spent, shares(table, learner, 0, batch), "o-", label=name)
    ax.plot(spent, 100 * spent / len(table.y), "--", color="grey", label="random, expected")
    ax.set(xlabel=f"molecules labelled, of {len(table.y):,}", ylabel="% of the 500 best found", ylim=(0, 100))
    ax.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "screening.png")


if __name__ == "__main__":
    main()
