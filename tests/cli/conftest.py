"""Tables that several tests give the command."""

import itertools

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def tables(command, rng):
    """30 past runs and 200 candidates, with a yield that is linear in the inputs."""
    pool = pd.DataFrame({"heat": rng.uniform(60, 100, 200).round(2), "time": rng.uniform(1, 5, 200).round(2)})
    runs = pool[:30].assign(**{"yield": lambda t: 500 + 2 * t.heat - 8 * t.time + rng.normal(size=30)})
    pool.to_csv("pool.csv", index=False)
    runs.to_csv("runs.csv", index=False)
    return runs, pool


@pytest.fixture
def runs(command, rng):
    """Twenty runs with a peak at (0.7, 0.3), and a pool that is a grid."""
    table = pd.DataFrame(rng.random((20, 2)).round(3), columns=["u", "v"])
    table["y"] = (3 - 4 * np.square(table - [0.7, 0.3]).sum(axis=1) + 0.01 * rng.normal(size=20)).round(3)
    table.to_csv("runs.csv", index=False)
    pd.DataFrame(itertools.product(np.arange(11) / 10, repeat=2), columns=["u", "v"]).to_csv("pool.csv", index=False)
    return table
