"""The main job: from a few labels and a large pool, pick rounds of rows to learn and to win, beside random picks.

With no argument the pool is a million generated rows that fill a cube evenly. Given a CSV with a header and the target
in its last column, a few of its rows are taken as labelled and the others are the pool. Text columns are categories,
and a name that ends in .gz is a compressed file.
"""

import argparse
import csv
import gzip
import sys
import time
import zlib

import numpy as np

import jaxlinreg as jlr

ADVICE = "Expected a header and comma-separated rows in UTF-8; `jaxlinreg select` reads other tables."


def generated(n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The inputs, their noisy labels, and the function without its noise."""
    x = rng.random((n_rows, 6), dtype=np.float32)
    bump = np.exp(-8 * ((x[:, 4] - 0.3) ** 2 + (x[:, 5] - 0.6) ** 2))
    truth = np.sin(5 * x[:, 0]) * np.cos(3 * x[:, 1]) + x[:, 2] * x[:, 3] + bump
    return x, truth + 0.05 * rng.standard_normal(n_rows, dtype=np.float32), truth


def is_number(cell: str) -> bool:
    try:
        return bool(np.isfinite(float(cell)))
    except ValueError:
        return False


def read(path: str) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The inputs, the labels, and which inputs are codes for text."""
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "rt", newline="", encoding="utf-8-sig") as file:
        lines = {number: row for number, row in enumerate(csv.reader(file), 1) if "".join(row).strip()}
    if len(lines) < 21 or len(header := lines.pop(min(lines))) < 2:
        raise ValueError(f"it needs 20 rows and 2 columns at least. {ADVICE}")
    for number, row in lines.items():
        if len(row) != len(header) or not all(map(str.strip, row)) or not is_number(row[-1]):
            raise ValueError(f"line {number} is {','.join(row)!r}. {ADVICE}")
    columns = {}
    for position, cells in enumerate(np.char.strip(list(lines.values())).T):
        texts = [cell for cell in np.unique(cells).tolist() if not is_number(cell)]
        if texts and np.isin(cells, texts).mean() < 0.5:
            raise ValueError(f"column {header[position]!r} is mostly numbers, but holds {texts[0]!r}. {ADVICE}")
        columns[str(position)] = cells if texts else cells.astype(float)
    y = columns.pop(str(len(header) - 1))
    schema = jlr.tables.Schema.of(columns)
    print(f"Target: {header[-1].strip()}")
    return schema.encode(columns), y, list(schema.categories)


def run(
    x: np.ndarray, y: np.ndarray, truth: np.ndarray, codes: list[int], k: int, rounds: int, rng: np.random.Generator
) -> None:
    first, at_random, rest = np.split(rng.permutation(len(x)), np.cumsum([min(200, len(x) // 4), rounds * k]))
    test = rest[: min(10_000, len(rest) // 2)]
    if len(test) == 0:
        raise ValueError(
            f"{rounds} rounds of {k:,} leave none of its {len(x):,} rows to test on. Lower -k or --rounds."
        )
    print(f"{len(first)} labelled rows, {len(x):,} in the pool, {x.shape[1]} inputs")

    def campaign(aim: str) -> tuple[np.ndarray, str]:
        """The rows that are picked, and the seconds that each round takes."""
        labelled = first
        seconds = []
        for _ in range(rounds):
            free = ~np.isin(np.arange(len(x)), np.append(labelled, test))
            start = time.perf_counter()
            new = jlr.suggest(x[labelled], y[labelled], x, k, aim=aim, mask=free, categorical=codes)
            seconds.append(f"{time.perf_counter() - start:.1f}")
            labelled = np.append(labelled, new.indices)
        return labelled[len(first) :], " + ".join(seconds)

    def error(rows: np.ndarray) -> float:
        rows = np.append(first, rows)
        mean = jlr.predict_mean(jlr.fit(x[rows], y[rows], pool=x, categorical=codes), x[test])
        return float(np.sqrt(np.mean(np.square(mean - truth[test]))))

    is_top = truth >= np.quantile(truth, 0.99)
    print(f"{f'{rounds} rounds of {k:,} more labels':<36}{'picked':>8}{'random':>8}   seconds", flush=True)
    rows, seconds = campaign("maximize")
    found = f"{is_top[rows].sum():>8}{is_top[at_random].sum():>8}"
    print(f"{'To win: rows found in the top 1%':<36}{found}   {seconds}", flush=True)
    rows, seconds = campaign("learn")
    print(f"{'To learn: error on held-out rows':<36}{error(rows):>8.4f}{error(at_random):>8.4f}   {seconds}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="a table; without it the pool is generated")
    parser.add_argument("-k", type=int, help="picks in a round (default: a twentieth of the rows, and 1,000 at most)")
    parser.add_argument("--rounds", type=int, default=3, help="how many batches to pick (default: 3)")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the size of the generated pool")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.rows < 20 or options.rounds < 1:
        parser.error("--rows must be 20 or more, and --rounds 1 or more")
    try:
        rng = np.random.default_rng(options.seed)
        if options.csv:
            x, y, codes = read(options.csv)
            truth = y
        else:
            x, y, truth = generated(options.rows, rng)
            codes = []
        k = min(1000, len(x) // 20) if options.k is None else options.k
        run(x, y, truth, codes, k, options.rounds, rng)
    except (OSError, EOFError, zlib.error, ValueError, csv.Error, jlr.NumericalError) as error:
        sys.exit(f"error: {options.csv or 'the generated pool'}: {error}")


if __name__ == "__main__":
    main()
