"""jaxlinreg backtest: would selection have beaten random sampling on these runs?"""

import argparse

import jax

import jaxlinreg as jlr

from .. import recipe
from ..messages import UserError, say
from ..runs import read_runs
from ..writing import check_destinations, figure, write_picture, write_rows


def run(options: argparse.Namespace) -> None:
    check_destinations(options, options.table)
    _, inputs, runs = read_runs(options)
    # Label two fifths of the rows at most, or every criterion would end up with much the same rows.
    budget = 2 * len(runs.y) // 5
    initial = options.initial or min(30, max(recipe.MIN_TO_TUNE, budget // 4))
    batch_size = options.batch_size or min(25, (budget - initial) // options.rounds)
    if batch_size < 1:
        raise UserError(
            f"{len(runs.y)} labelled rows are too few for {initial} initial labels and {options.rounds} rounds. "
            "Lower --rounds, or set --initial and --batch-size."
        )
    say(f"Replaying {initial} random labels and then {options.rounds} rounds of {batch_size}, {options.trials} times.")
    result = jlr.diagnostics.backtest(
        jax.random.key(options.seed),
        jlr.Model(recipe.make_basis(options.basis, inputs, runs.x, options.seed)),
        runs.x,
        runs.y,
        initial=initial,
        batch_size=batch_size,
        rounds=options.rounds,
        criteria={name: recipe.criterion_named(name) for name in options.criterion or ["i-optimal"]},
        repeats=options.trials,
        center=True,
        width_spread=recipe.width_spread(inputs),
    )
    rows = [["criterion", "labels", "error", "relative_to_random", "low", "high"]]
    for name, errors in result.errors.items():
        columns = result.n_labels, errors.mean(0), result.relative[name], *result.interval[name].T
        rows += [[name, *map(figure, values)] for values in zip(*columns, strict=True)]
        low, high = result.interval[name][-1]
        verdict = "better than" if high < 1 else "worse than" if low > 1 else "not clearly different from"
        if name != "random":
            ratio = f"{result.relative[name][-1]:.3f} times its error, 95% interval {low:.3f} to {high:.3f}"
            say(f"With {result.n_labels[-1]} labels, {name} is {verdict} random: {ratio}.")
    write_picture(options.plot, lambda ax: jlr.plot.backtest(result, ax=ax))
    write_rows(options.output, rows)
