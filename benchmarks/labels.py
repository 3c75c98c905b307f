"""Label efficiency: test error relative to random, after 30 random labels and four rounds of 25."""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .measure import Row, shared

TABLES = ("concrete", "airfoil", "power_plant", "buchwald_hartwig")
RECOMMENDED, *OTHERS = CRITERIA = ("i-optimal", "variance", "a-optimal", "coverage")
TRIALS, SEED = 20, 2026


def backtest(table, trials):
    """The last round of `jaxlinreg backtest`, by criterion. Going through the command measures its own recipe."""
    path = shared(f"data/{table}.csv")
    target = path.read_text().partition("\n")[0].split(",")[-1]
    flags = f"--initial 30 --batch-size 25 --rounds 4 --trials {trials} --seed {SEED} --target {target}".split()
    command = [sys.executable, "-m", "jaxlinreg", "backtest", path, *flags, *(f"--criterion={c}" for c in CRITERIA)]
    alone = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}  # two tables run at once, and idle BLAS threads spin
    output = subprocess.run(command, capture_output=True, text=True, check=True, env=alone).stdout
    return {row.pop("criterion"): {k: float(v) for k, v in row.items()} for row in csv.DictReader(output.splitlines())}


def rows(shrink):
    ratios = {name: [] for name in CRITERIA}
    with ThreadPoolExecutor(2) as workers:
        backtests = list(workers.map(lambda table: backtest(table, max(2, TRIALS // shrink)), TABLES))
    for table, results in zip(TABLES, backtests, strict=True):
        for name in CRITERIA:
            ratios[name].append(ratio := results[name]["relative_to_random"])
            form = "{{:.3f}} ({low:.3f} to {high:.3f})".format(**results[name])
            against, limit = f"random, RMS error {results['random']['error']:.3g}", np.inf if name in OTHERS else 1.02
            yield Row(f"{table}, {name}", None, against, ratio, form, at_most=limit)
    for name in CRITERIA:
        mean, limit = np.exp(np.log(ratios[name]).mean()), np.inf if name in OTHERS else 0.97
        yield Row(f"geometric mean, {name}", None, "random", mean, "{:.3f}", at_most=limit)
