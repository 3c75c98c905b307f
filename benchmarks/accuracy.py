"""Accuracy at every size: `fit` beside an exact process, at counts of labels from 100 to 6,000, and beyond."""

import warnings

import numpy as np

import jaxlinreg as jlr

from . import measure, sweeps
from .measure import Row, data_file, first_call


def rows(shrink):
    warnings.simplefilter("ignore", jlr.PrecisionWarning)  # bike has less noise than float32 resolves
    tables = [data_file(f"large/{name}.csv.gz") for name in sweeps.TABLES]
    for seed in measure.seeds:
        for path in tables:
            found = list(sweeps.accuracy(seed, [path], sweeps.LABEL_RANGES[: max(5 // shrink, 1)]))
            name = f"{path.name}, seed {seed}"
            worst = max(found, key=lambda row: row["error"])
            yield Row(
                f"{name}: worst error, at {worst['labels']}",
                None,
                "the process",
                worst["error"],
                "{:.3f}",
                at_most=1.05,
            )
            coverages = [row["coverage"] for row in found]
            yield Row(f"{name}: least coverage", None, "", min(coverages), "{:.3f}", 0.9)
            yield Row(f"{name}: most coverage", None, "", max(coverages), "{:.3f}", at_most=0.99)
    table, pool, test = sweeps.split(tables[0], measure.seeds[0])
    for count in (6144 // shrink, 20_000 // shrink):
        run = first_call(lambda some=pool[:count]: jlr.fit(table.x[some], table.y[some]))
        found = jlr.predict(run.result, table.x[test])
        miss = np.asarray(found.mean) - table.y[test]
        coverage = np.mean(np.abs(miss) < 1.96 * np.sqrt(found.variance))
        yield Row(f"kin40k, {count:,} labels", run, f"coverage {coverage:.3f}", sweeps.rms(miss), "error {:.3f}")
