"""The main job: fit what is labelled, then pick the next rows from a large pool, to learn and to win.

With no argument the pool is a million generated rows. Given a numeric CSV with a header and the target in its last
column, a few of its rows are taken as labelled and the others are the pool.
"""

import argparse
import csv
import sys
import time

import numpy as np

import jaxlinreg as jlr


def generated(n_rows: int, rng: np.random.Generator, uniform: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Rows spread evenly over a cube; or else redundant, with 95% of them much alike and the rest far and wide."""
    x = rng.random((n_rows, 6), dtype=np.float32)
    if not uniform:
        x = np.where(rng.random((n_rows, 1)) < 0.05, 2 * x - 0.5, 0.35 + 0.3 * x)
    signal = np.sin(2 * x[:, 0] * x[:, 1]) + 2 * np.square(x[:, 2] - 0.5) + x[:, 3] * x[:, 4] + np.cos(2 * x[:, 5])
    return x, signal + 0.05 * rng.standard_normal(n_rows)


def read(path: str) -> tuple[np.ndarray, np.ndarray]:
    """A plain table only. The jaxlinreg command reads tables as spreadsheets save them."""
    advice = "Expected a header and rows of comma-separated numbers; `jaxlinreg select` reads other tables."
    with open(path, newline="", encoding="utf-8-sig") as file:
        lines = [(number, row) for number, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    if len(lines) < 21 or len(header := lines[0][1]) < 2:
        raise ValueError(f"it needs 20 rows and 2 columns at least. {advice}")
    table = []
    for number, row in lines[1:]:
        try:
            table.append([float(cell) for _, cell in zip(header, row, strict=True)])
        except ValueError:
            raise ValueError(f"line {number} is {','.join(row)!r}. {advice}") from None
        if not np.isfinite(table[-1]).all():
            raise ValueError(f"line {number} has a NaN or an infinity.")
    print(f"Target: {header[-1].strip()}")
    return np.array(table)[:, :-1], np.array(table)[:, -1]


def run(x: np.ndarray, y: np.ndarray, k: int | None, rng: np.random.Generator) -> None:
    order, k = rng.permutation(len(x)), min(1000, len(x) // 10) if k is None else k
    labelled, at_random, test = np.split(order, np.cumsum([min(200, len(x) // 4), k]))
    test, free = test[: min(20_000, len(test) // 2)], np.ones(len(x), bool)
    free[labelled] = free[test] = False
    print(f"{len(labelled)} labelled rows, {len(x):,} in the pool, {x.shape[1]} inputs")
    belief = jlr.fit(x[labelled], y[labelled], pool=x)

    def picked(criterion: jlr.criteria.Criterion) -> tuple[np.ndarray, float]:
        start = time.perf_counter()
        return np.asarray(jlr.select(belief, x, k, criterion=criterion, mask=free).indices), time.perf_counter() - start

    def error(rows: np.ndarray) -> float:
        rows = np.append(labelled, rows)
        mean = jlr.predict(jlr.fit(x[rows], y[rows], pool=x), x[test]).mean
        return float(np.sqrt(np.mean(np.square(mean - y[test]))))

    is_top = y >= np.quantile(y, 0.99)
    print(f"{f'{k:,} more labels':<44}{'picked':>8}{'random':>8}{'seconds':>9}")
    rows, seconds = picked(jlr.criteria.Variance())
    print(f"{'To learn: error on held-out rows':<44}{error(rows):>8.4f}{error(at_random):>8.4f}{seconds:>9.1f}")
    rows, seconds = picked(jlr.criteria.UpperBound())
    print(f"{'To win: rows found in the top 1%':<44}{is_top[rows].sum():>8}{is_top[at_random].sum():>8}{seconds:>9.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="a numeric table; without it the pool is generated")
    parser.add_argument("-k", type=int, help="how many to pick (default: a tenth of the rows, and 1,000 at most)")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the size of the generated pool")
    parser.add_argument("--uniform", action="store_true", help="spread the generated rows evenly over a cube")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.rows < 20:
        parser.error("--rows must be 20 or more")
    try:
        rng = np.random.default_rng(options.seed)
        run(*(read(options.csv) if options.csv else generated(options.rows, rng, options.uniform)), options.k, rng)
    except (OSError, ValueError, csv.Error, jlr.NumericalError) as error:
        sys.exit(f"error: {options.csv or 'the generated pool'}: {error}")


if __name__ == "__main__":
    main()
