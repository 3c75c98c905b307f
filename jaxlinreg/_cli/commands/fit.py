"""`jaxlinreg fit` fits a model to past runs, prints a summary of it, and can save it for `predict`."""

import argparse
import io
import sys
from pathlib import Path

import numpy as np

import jaxlinreg as jlr

from ..data.results import response_names
from ..data.runs import FittedResponse, Runs, read_runs
from ..data.saved_model import SavedModel, SavedResponse, save_model
from ..files.outputs import Outputs
from ..files.writing import write_picture
from ..messages import UserError, quote_list, say
from .report import report_findings


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    """Read the past runs, fit each measured column (response), print the findings, and write any files asked for.

    `outputs` holds the report and the picture until the command succeeds. A response's `key` is its case-folded name.
    """
    responses = response_names(options, options.target)
    if not responses:
        raise UserError("Name the measured column with --target, or a column of classes with --classify.")
    if options.classify and options.plot:
        raise UserError("--plot draws quantities, and cannot draw classes. Leave it out.")
    runs = read_runs(options, responses)
    _warn_of_constant_inputs(runs)
    fits = {key: runs.fit(key, options) for key in runs.measured}
    for fitted in fits.values():
        if len(fitted.left_out):  # These are the runs whose results look like missing codes or gross errors.
            runs.warn_of_left_out(fitted.left_out)
    title = f"Fit of {', '.join(Path(table.path).name for table in runs.tables)}"
    # This gives the checks of each response's fit. It also prints any doubtful labels, and writes the page of --report.
    findings = report_findings(options, outputs, runs, fits, title, notes={})
    # The picture shows the first response's leave-one-out predictions. `fitted.left_out`, above, is unrelated.
    write_picture(outputs, options.plot, lambda ax: jlr.plot.left_out(findings[0], ax=ax))
    if options.output:
        _save(options.output, runs, fits)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack some letter of a column's name.
    print("\n\n".join(map(jlr.diagnostics.as_text, findings)))


def _warn_of_constant_inputs(runs: Runs) -> None:
    """Warn of inputs that are constant to a relative 1e-13. Molecules and sequences are exempt."""
    is_constant = np.ptp(runs.x, axis=0) <= 1e-13 * np.abs(runs.x).max(0)
    # An input's source is the table's column that it comes from, which has a `reader` for molecules or sequences.
    columns = [runs.inputs.sources[position] for position in np.flatnonzero(is_constant)]
    if names := [column.name for column in columns if not column.reader]:
        say(f"warning: {quote_list(names)} never varies in these runs, so the model ignores it.")


def _save(path: str, runs: Runs, fits: dict[str, FittedResponse]) -> None:
    """Save the fits, with how to read the input columns and any column of blocks (groups of runs, such as days)."""
    ranges = runs.label_ranges()  # the (low, high) of the possible labels, for the responses that have one
    responses = [
        SavedResponse(fitted.belief, runs.names[key], log=key in runs.logs, label_range=ranges.get(key))
        for key, fitted in fits.items()
    ]
    save_model(path, SavedModel(responses, runs.inputs, runs.block, has_classes=bool(runs.classes)))
