"""jaxlinreg fit: a model of past runs, and a summary of it."""

import argparse
import dataclasses
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

import jaxlinreg as jlr

from ..._files import written_atomically
from ..columns import WHOLE_PLOT
from ..encoding import describe, levels_of
from ..messages import listed, say
from ..runs import Runs, read_runs
from ..writing import check_destinations, write_picture

_PLOTS = "the standard errors and p values do not allow for them, and are too small for hard-to-change factors"


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.table, table=False)
    table, runs = read_runs(options, options.target)
    is_flat = np.ptp(runs.x, axis=0) <= 1e-13 * np.abs(runs.x).max(0)
    if flat := [column.name for column, own in zip(runs.inputs, is_flat, strict=True) if own and not column.reader]:
        say(f"warning: {listed(flat)} never varies in these runs, so the model ignores it.")
    posteriors = {key: runs.fitted(key, options) for key in runs.measured}
    notes = {"Whole plots": _PLOTS} if WHOLE_PLOT in table.columns else {}
    found = [_findings(runs, key, posterior, notes, options) for key, posterior in posteriors.items()]

    write_picture(options.plot, lambda ax: jlr.plot.left_out(found[0], ax=ax))
    if options.report:
        with written_atomically(options.report) as file:
            file.write(jlr.diagnostics.report(found, title=f"Fit of {Path(table.path).name}").encode())
    if options.output:
        first, *others = (
            {"posterior": posterior, "target": runs.names[key], "offset": 0.0, "log": key in runs.logs}
            for key, posterior in posteriors.items()
        )
        columns = {"inputs": [vars(column) for column in runs.inputs], "block": runs.block and vars(runs.block)}
        jlr.save(options.output, {**first, "others": others, **columns, "codes": True})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some letter of a column's name
    print("\n\n".join(jlr.diagnostics.as_text(own) for own in found))


@jlr.diagnostics.showing_progress()
def _findings(
    runs: Runs, key: str, posterior: "jlr.Posterior", notes: dict[str, str], options: argparse.Namespace
) -> "jlr.diagnostics.Findings":
    inputs = runs.with_block().inputs
    x, y = runs.with_block().known(key)
    columns: dict[str, Any] = {"names": [column.label for column in inputs], "levels": levels_of(inputs)}
    effects = None
    mixture = getattr(posterior.model.basis, "mixture", ())
    if options.basis != "smooth":
        blocks = range(len(runs.inputs), len(inputs))
        terms = jlr.design.Terms(x, options.basis, **columns, mixture=mixture, additive=blocks)
        if terms.size() > 2000:
            say(f"The {options.basis} model has {terms.size():,} terms, too many to list.")
        else:
            effects = jlr.diagnostics.effects(terms, x, y)
    if mixture:
        say(f"{', '.join(inputs[j].name for j in mixture)} always have the same sum, so they are taken as a mixture.")
    found = jlr.diagnostics.findings(
        posterior, x, y, name=runs.label(key), effects=effects, curves=bool(options.report), **columns
    )
    lines = {
        "Target": f"{runs.label(key)}, on {len(y):,} runs",
        "Inputs": describe(runs.inputs),
        **({"Blocks": describe([runs.block])} if runs.block else {}),
        "Basis": f"{options.basis}{' mixture' * bool(mixture)}, {len(posterior.mean):,} features",
    }
    return dataclasses.replace(found, summary=lines | found.summary | notes)
