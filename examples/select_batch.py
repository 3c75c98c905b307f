"""The main job: fit what is labelled, then pick the next rows to label from a large pool.

With no argument the pool is a million generated rows. Given a numeric CSV with a header and the target in its last
column, a few of its rows are taken as labelled and the others are the pool.
"""

import argparse
import csv
import sys
import time

import jax
import numpy as np

import jaxlinreg as jlr

N_FEATURES = 256


def generated(n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = rng.random((n_rows, 6), dtype=np.float32)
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
    x = ((x - x.mean(0)) / np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)).astype(np.float32)
    labelled = rng.choice(len(x), min(200, len(x) // 4), replace=False)
    y = (y - y[labelled].mean()).astype(np.float32)
    free = ~np.isin(np.arange(len(x)), labelled)
    k = min(1000, len(x) // 10) if k is None else k
    print(
        f"{len(labelled)} labelled rows, {free.sum():,} candidates, {x.shape[1]} inputs, on {jax.devices()[0].platform}"
    )

    centers = jlr.basis.place_centers(jax.random.key(0), x[:20_000], min(N_FEATURES, len(x)))
    model = jlr.tune(jlr.Model(jlr.basis.RBF(centers, width=2.0)), x[labelled], y[labelled]).model
    posterior = jlr.condition(model, x[labelled], y[labelled])
    print(f"Tuned: width {float(model.basis.width):.3g}, noise {float(model.beta) ** -0.5:.3g}")

    pool, seconds = jax.device_put(x), []
    for _ in range(2):
        start = time.perf_counter()
        picks = np.asarray(jlr.select(posterior, pool, k, mask=free).indices)
        seconds.append(time.perf_counter() - start)
    print(f"Picked {k:,} rows in {seconds[1]:.2f} s ({seconds[0]:.2f} s the first time, with compilation)")
    print("Picks:", np.array2string(picks, threshold=20, edgeitems=8, max_line_width=200))

    print(f"{'Latent variance over the pool':<32}{'largest':>10}{'mean':>10}{'RMS error':>12}")
    at_random = rng.choice(np.flatnonzero(free), k, replace=False)
    for name, rows in (("before", picks[:0]), ("after the picks", picks), ("after as many random rows", at_random)):
        prediction = jlr.predict(jlr.condition(posterior, x[rows], y[rows]) if len(rows) else posterior, pool)
        variance, error = np.asarray(prediction.latent_variance), np.sqrt(np.mean(np.square(prediction.mean - y)))
        print(f"  {name:<30}{variance.max():>10.3g}{variance.mean():>10.3g}{error:>12.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", help="a numeric table; without it the pool is generated")
    parser.add_argument("-k", type=int, help="how many to pick (default: a tenth of the rows, and 1,000 at most)")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the size of the generated pool")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if options.rows < 20:
        parser.error("--rows must be 20 or more")
    try:
        run(*(read(options.csv) if options.csv else generated(options.rows, rng)), options.k, rng)
    except (OSError, ValueError, csv.Error, jlr.NumericalError) as error:
        sys.exit(f"error: {options.csv or 'the generated pool'}: {error}")


if __name__ == "__main__":
    main()
