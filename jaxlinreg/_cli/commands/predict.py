"""jaxlinreg predict: a saved model's predictions for new rows."""

import argparse
import warnings

import numpy as np

import jaxlinreg as jlr

from ..encoding import Input, encode, indicators, named_like
from ..messages import UserError, say
from ..pictures import draw_predictions
from ..reading import read_table
from ..writing import Result, check_destinations, predicted_columns, with_results, write_picture, write_rows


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
    x = encode(table, inputs) if saved.get("codes") else indicators(inputs, encode(table, inputs))
    if saved.get("block"):
        codes = Input(**saved["block"]).codes_in(table)
        if (codes < 0).any():
            say("Rows that are in none of the fitted blocks are predicted for the average block.")
        x = np.column_stack([x, codes])
    size = max(1, 2**24 // x.shape[1])
    columns: dict[str, Result] = {}
    for own in (saved, *saved.get("others", ())):
        parts = [jlr.predict(own["posterior"], np.asarray(x[i : i + size], float)) for i in range(0, len(x), size)]
        mean = np.concatenate([part.mean for part in parts], dtype=float) + own["offset"]
        deviation = np.sqrt(np.concatenate([part.variance for part in parts], dtype=float))
        suffix = "" if own is saved else f"_{own['target']}"
        columns |= predicted_columns(mean, deviation, own.get("log", False), suffix)
    write_picture(options.plot, lambda ax: draw_predictions(ax, saved["target"], columns))
    write_rows(options.output, with_results(table, range(len(table)), columns))
