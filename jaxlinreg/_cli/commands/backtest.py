"""jaxlinreg backtest: would selection have beaten random sampling on these runs?"""

import argparse
import functools

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.encoding import naming_vectors
from ..data.runs import CRITERIA, model_settings, read_runs, targets_of
from ..files.outputs import Outputs
from ..files.writing import figure, write_picture, write_rows
from ..messages import UserError, say


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    aim = options.maximize + options.minimize
    if len(targets := targets_of(options, aim + options.target)) != 1:
        raise UserError("Name one measured column, with --target, --maximize, --minimize or --classify.")
    runs = read_runs(options, targets)
    (key,) = runs.measured
    x, y = runs.known(key)
    y = y if runs.classes else y - runs.shifts(key, options)[runs.blocks[np.isfinite(runs.measured[key])]]
    # Label two fifths of the rows at most, or every criterion would end up with much the same rows.
    budget = 2 * len(y) // 5
    initial = options.initial or min(30, max(6, budget // 4))
    batch_size = options.batch_size or min(25, (budget - initial) // options.rounds)
    if batch_size < 1:
        raise UserError(
            f"{len(y)} labelled rows are too few for {initial} initial labels and {options.rounds} rounds. "
            "Lower --rounds, or set --initial and --batch-size."
        )
    say(f"Replaying {initial} random labels and then {options.rounds} rounds of {batch_size}, {options.trials} times.")
    criteria: dict[str, jlr.criteria.Criterion | str] = {name: CRITERIA[name]() for name in options.criterion or ()}
    # By default the picks are those that the select command would make.
    if aim:
        criteria["improvement"] = "minimize" if options.minimize else "maximize"
    criteria = criteria or {"margin" if runs.classes else "i-optimal": "learn"}
    result = jlr.diagnostics.showing_progress()(jlr.diagnostics.backtest)(
        jax.random.key(options.seed),
        functools.partial(jlr.fit, **model_settings(options, runs.inputs)),
        naming_vectors(runs.inputs, x),
        y,
        initial=initial,
        batch_size=batch_size,
        rounds=options.rounds,
        criteria=criteria,
        repeats=options.trials,
        test_fraction=0 if aim else 0.25,
    )
    write_picture(outputs, options.plot, lambda ax: jlr.plot.backtest(result, ax=ax, best=bool(aim)))
    write_rows(outputs, options.output, _search_rows(result, key in runs.logs) if aim else _learning_rows(result))


def _learning_rows(result: "jlr.diagnostics.Backtest") -> list[list[str]]:
    rows = [
        ["criterion", "labels", "error", "relative_to_random", "low", "high", *["accuracy"] * bool(result.accuracy)]
    ]
    for name, errors in result.errors.items():
        columns = result.n_labels, errors.mean(0), result.relative[name], *result.interval[name].T
        columns += (result.accuracy[name].mean(0),) if result.accuracy else ()
        rows += [[name, *map(figure, values)] for values in zip(*columns, strict=True)]
        low, high = result.interval[name][-1]
        verdict = "better than" if high < 1 else "worse than" if low > 1 else "not clearly different from"
        if name != "random":
            ratio = f"{result.relative[name][-1]:.3f} times its error, 95% interval {low:.3f} to {high:.3f}"
            say(f"With {result.n_labels[-1]} labels, {name} is {verdict} random: {ratio}.")
    return rows


def _search_rows(result: "jlr.diagnostics.Backtest", log: bool) -> list[list[str]]:
    rows = [["criterion", "labels", "best", "top_rows_found"]]
    for name, found in result.best.items():
        best = (np.exp(found) if log else found).mean(0)
        hits = result.hits[name].mean(0)
        rows += [[name, *map(figure, values)] for values in zip(result.n_labels, best, hits, strict=True)]
        say(f"With {result.n_labels[-1]} labels, {name} reaches {best[-1]:.4g}, with {hits[-1]:.3g} of the top 1%.")
    return rows
