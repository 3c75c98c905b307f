"""jaxlinreg fit: a model of past runs, and a summary of it."""

import argparse
import dataclasses
import io
import sys
from typing import TYPE_CHECKING

import numpy as np

import jaxlinreg as jlr

from ..._files import written_atomically
from ..columns import BLOCK
from ..encoding import Input, describe, levels_of, to_json
from ..messages import listed, say, undisturbed
from ..recipe import Recipe
from ..runs import Response, read_runs
from ..table import Table
from ..writing import check_destinations, write_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.table, table=False)
    table, inputs, responses = read_runs(options, options.target)
    if flat := [
        column.name
        for column, values in zip(inputs, responses[0].x.T, strict=True)
        if np.ptp(values) <= 1e-13 * np.abs(values).max()
    ]:
        say(f"warning: {listed(flat)} never varies in these runs, so the model ignores it.")
    recipe = Recipe.of(options, inputs, responses[0].x, [])
    posteriors = [recipe.fitted(response, None) for response in responses]
    found = [_findings(table, recipe, *pair, bool(options.report)) for pair in zip(responses, posteriors, strict=True)]

    def draw(ax: "Axes") -> None:
        ax.plot(found[0].y, found[0].left_out, "o", markersize=3)
        ax.axline((found[0].y.mean(),) * 2, slope=1, color="grey")
        ax.set(xlabel=f"measured {found[0].name}", ylabel="predicted with this run left out")

    write_picture(options.plot, draw)
    if options.report:
        with written_atomically(options.report) as file:
            file.write(jlr.diagnostics.report(found, title=f"Fit of {table.path}").encode())
    if options.output:
        first, *others = (
            {"posterior": p, "target": r.name, "offset": 0.0, "log": r.log}
            for r, p in zip(responses, posteriors, strict=True)
        )
        jlr.save(options.output, {**first, "others": others, "inputs": to_json(inputs), "codes": True})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some letter of a column's name
    with undisturbed():
        print("\n\n".join(jlr.diagnostics.as_text(own) for own in found))


def _effects(table: Table, recipe: Recipe, response: Response) -> "jlr.diagnostics.Effects | None":
    """A block column has its shifts fitted here, though it is no input to predictions."""
    x, blocks = response.x, tuple[int, ...]()
    if (
        BLOCK in table.columns
        and BLOCK not in [column.key for column in recipe.inputs]
        and "" not in table.distinct(BLOCK)[1]
    ):
        codes, levels = table.levels(BLOCK)
        recipe = dataclasses.replace(recipe, inputs=[*recipe.inputs, Input(table.names[BLOCK], 0, levels)])
        x, blocks = np.column_stack([x, codes[response.rows]]), (x.shape[1],)
    if (terms := recipe.terms(x, additive=blocks)).size() > 2000:
        say(f"The {recipe.basis} model has {terms.size():,} terms, too many to list. Predictions rest on its prior.")
        return None
    return jlr.diagnostics.effects(terms, x, response.y)


def _findings(
    table: Table, recipe: Recipe, response: Response, posterior: "jlr.Posterior", curves: bool
) -> "jlr.diagnostics.Findings":
    effects = None if recipe.basis == "smooth" else _effects(table, recipe, response)
    names, levels = [column.label for column in recipe.inputs], levels_of(recipe.inputs)
    found = jlr.diagnostics.findings(
        posterior,
        response.x,
        response.y,
        name=response.label,
        names=names,
        levels=levels,
        effects=effects,
        curves=curves,
    )
    lines = {
        "Target": f"{response.label}, on {len(response.y):,} runs",
        "Inputs": describe(recipe.inputs),
        "Basis": f"{recipe.basis}{' mixture' * bool(recipe.mixture)}, {len(posterior.mean):,} features",
    }
    return dataclasses.replace(found, summary=lines | found.summary)
