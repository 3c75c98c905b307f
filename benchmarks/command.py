"""The command on large tables, as new processes with default flags."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from . import workloads
from .measure import Row, Run, data_file
from .startup import process

BY_HAND = """
import sys, numpy as np, pandas as pd, jaxlinreg as jlr
runs, pool = pd.read_csv(sys.argv[1]), pd.read_parquet(sys.argv[2])
jlr.suggest(runs.drop(columns="y"), runs.y, pool, 1000, aim=sys.argv[3])
"""


def select(folder, pool, *flags):
    line = "select", "--labelled", folder / "runs.csv", "--pool", pool, "-o", folder / "picks.csv", *flags
    return process("-m", "jaxlinreg", *line, XDG_CACHE_HOME=tempfile.mkdtemp(dir=folder))[0]


def best_molecules_found(folder, seed):
    """How many of the best 100 that are not yet labelled are among 500 picks. Scores tie, so they count by value."""
    table = pd.read_csv(path := data_file("docking_10k.csv.gz"))
    runs = table.sample(500, random_state=seed)
    runs.to_csv(folder / "runs.csv", index=False)
    seconds = select(folder, path, "--smiles=smiles", "--minimize=score", "-k500")
    values, wanted = np.unique(table.score.drop(runs.index).nsmallest(100), return_counts=True)
    picked = table.score.to_numpy()[pd.read_csv(folder / "picks.csv").row - 1]
    return np.minimum((picked[:, None] == values).sum(0), wanted).sum(), seconds


def rows(shrink):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x, y = workloads.make_inputs(1_000_000 // shrink)
        pool = pd.DataFrame(x, columns=list("abcdef"))
        pool.to_parquet(folder / "pool.parquet")
        pool[:200].assign(y=y[:200]).to_csv(folder / "runs.csv", index=False)
        for aim, flag in (("maximize", "--maximize=y"), ("learn", "--target=y")):
            ours = Run(select(folder, folder / "pool.parquet", flag, "-k1000"), 0, 0, None)
            seconds = process("-c", BY_HAND, folder / "runs.csv", folder / "pool.parquet", aim)[0]
            against = f"pandas and `suggest` {seconds:.3g} s"
            name = f"1,000 picks to {aim} from a million rows of Parquet"
            yield Row(name, ours, against, ours.seconds / seconds, "{:.2f} times as long", at_most=2)
        found, seconds = np.mean([best_molecules_found(folder, seed) for seed in range(max(1, 5 // shrink))], axis=0)
        yield Row(
            "`--smiles`: of the best 100, in 500 picks", Run(seconds, 0, 0, None), "random 5", found, "{:.1f}", 60
        )
