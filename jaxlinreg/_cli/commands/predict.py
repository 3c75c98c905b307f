"""jaxlinreg predict: a saved model's predictions for new rows."""

import argparse
from typing import Any

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.encoding import Input, encode, indicators, named_like, quantities_of
from ..files.outputs import Outputs, is_model
from ..files.reading import read_table
from ..files.writing import (
    NORMAL_95,
    Result,
    classified_columns,
    predicted_columns,
    with_results,
    write_picture,
    write_rows,
)
from ..messages import UserError, say
from ..pictures import draw_predictions


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    table = read_table(options.table, options)
    with jlr.diagnostics.collecting(jlr.PrecisionWarning):  # --float32 asks for the loss
        saved = jlr.load(options.model)
    if not is_model(saved):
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
    parts = [_predicted(saved, np.asarray(x[start : start + size], float)) for start in range(0, len(x), size)]
    columns = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
    columns = {name: columns[name] for name in parts[0]}
    if options.plot and saved.get("classes"):
        raise UserError("--plot draws quantities, and cannot draw classes. Leave it out.")
    write_picture(outputs, options.plot, lambda ax: draw_predictions(ax, saved["target"], columns))
    write_rows(outputs, options.output, with_results(table, range(len(table)), columns, quantities_of(inputs)))


def _predicted(saved: dict[str, Any], x: np.ndarray) -> dict[str, Result]:
    if saved.get("classes"):
        return classified_columns(jlr.classify(saved["posterior"], x))
    columns: dict[str, Result] = {}
    for response in (saved, *saved.get("others", ())):
        prediction = jlr.predict(response["posterior"], x)
        mean = np.asarray(prediction.mean, float) + response["offset"]
        interval = mean + np.outer([0, -NORMAL_95, NORMAL_95], np.sqrt(np.asarray(prediction.variance, float)))
        suffix = "" if response is saved else f"_{response['target']}"
        columns |= predicted_columns(interval, response.get("log", False), response.get("range"), suffix)
    return columns
