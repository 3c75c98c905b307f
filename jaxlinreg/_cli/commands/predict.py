"""jaxlinreg predict: a saved model's predictions for new rows."""

import argparse
import warnings
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..compilation import prefer_quick_compilation
from ..encoding import Input, encode, named_like, require_finite
from ..messages import UserError
from ..reading import read_table
from ..writing import check_destinations, with_results, write_picture, write_rows


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.model, options.table)
    table = read_table(options.table, options)
    prefer_quick_compilation(len(table), len(table.columns))
    with warnings.catch_warnings(action="ignore", category=jlr.PrecisionWarning):  # --float32 asks for the loss
        saved = jlr.load(options.model)
    if not isinstance(saved, dict) or not {"posterior", "target", "offset", "inputs"} <= set(saved):
        raise UserError(
            f"{options.model} does not say how to read columns. Expected a file written by jaxlinreg fit -o."
        )
    inputs = [Input(**column) for column in saved["inputs"]]
    table = named_like(table, [column.name for column in sorted(inputs, key=lambda column: column.position)])
    x = encode(table, inputs)
    require_finite(table, x)
    size = max(1, 2**24 // x.shape[1])
    parts = [jlr.predict(saved["posterior"], np.asarray(x[i : i + size], float)) for i in range(0, len(x), size)]
    mean = np.concatenate([part.mean for part in parts], dtype=float) + saved["offset"]
    deviation = np.sqrt(np.concatenate([part.variance for part in parts]))

    def draw(ax: Any) -> None:
        ranks = np.arange(0, len(mean), -(-len(mean) // 2000))
        shown = mean.argsort()[ranks]
        ax.errorbar(ranks + 1, mean[shown], 2 * deviation[shown], fmt=".", ecolor="0.8")
        ax.set(xlabel="rank", ylabel=f"predicted {saved['target']}, with two standard deviations")

    write_picture(options.plot, draw)
    write_rows(options.output, with_results(table, range(len(table)), {"prediction": mean, "std": deviation}))
