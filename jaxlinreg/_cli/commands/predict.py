"""jaxlinreg predict: a saved model's predictions for new rows."""

import argparse
import warnings
from typing import TYPE_CHECKING

import numpy as np

import jaxlinreg as jlr

from ..encoding import Input, encode, indicators, named_like, require_finite
from ..messages import UserError
from ..predictions import predicted_columns
from ..reading import read_table
from ..writing import Result, check_destinations, with_results, write_picture, write_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.model, options.table)
    table = read_table(options.table, options)
    with warnings.catch_warnings(action="ignore", category=jlr.PrecisionWarning):  # --float32 asks for the loss
        saved = jlr.load(options.model)
    if not isinstance(saved, dict) or not {"posterior", "target", "offset", "inputs"} <= set(saved):
        raise UserError(
            f"{options.model} does not say how to read columns. Expected a file written by jaxlinreg fit -o."
        )
    inputs = [Input(**column) for column in saved["inputs"]]
    table = named_like(table, [column.name for column in sorted(inputs, key=lambda column: column.position)])
    require_finite(table, x := encode(table, inputs))
    x, columns = x if saved.get("codes") else indicators(inputs, x), dict[str, Result]()
    for own in (saved, *saved.get("others", ())):
        suffix = "" if own is saved else f"_{own['target']}"
        columns |= predicted_columns(own["posterior"], x, own.get("log", False), suffix, own["offset"])

    def draw(ax: "Axes") -> None:
        mean, deviation = columns["prediction"].values, columns["std"].values
        ranks = np.arange(0, len(mean), -(-len(mean) // 2000))
        shown = mean.argsort()[ranks]
        ax.errorbar(ranks + 1, mean[shown], 2 * deviation[shown], fmt=".", ecolor="0.8")
        ax.set(xlabel="rank", ylabel=f"predicted {saved['target']}, with two standard deviations")

    write_picture(options.plot, draw)
    write_rows(options.output, with_results(table, range(len(table)), columns))
