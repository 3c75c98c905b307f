"""`jaxlinreg backtest` replays selection on past runs, to see whether it would have beaten random sampling.

A replay hides the measured values (labels), and reveals those of the rows that a criterion (acquisition function)
picks. A *search* maximises or minimises the measured column, and is judged by the best rows that it finds. Any other
replay is judged by its error on held-out rows. `key` is the measured column's case-folded name, and not a random key.
"""

import argparse
import functools

import jax
import numpy as np

import jaxlinreg as jlr

from ..data.results import response_names
from ..data.runs import model_settings, read_runs
from ..files.outputs import Outputs
from ..files.writing import format_number, write_picture, write_rows
from ..messages import UserError, say
from .criteria import CRITERIA_BY_NAME


def run(options: argparse.Namespace, outputs: Outputs) -> None:
    """Read the runs, replay them, and write a row for each criterion and round."""
    sought = options.maximize + options.minimize
    is_search = bool(sought)
    responses = response_names(options, sought + options.target)
    if len(responses) != 1:
        raise UserError("Name one measured column, with --target, --maximize, --minimize or --classify.")
    runs = read_runs(options, responses)
    (key,) = runs.measured
    x, y = runs.labelled_data(key)
    if not runs.classes:  # Take out the shift that each block of runs, such as a day's, gives to its labels.
        y = y - runs.block_shifts(key, options)[runs.block_codes[runs.is_labelled(key)]]
    n_initial, batch_size = _choose_sizes(len(y), options)
    say(
        f"Replaying {n_initial} random labels and then {options.rounds} rounds of {batch_size}, {options.trials} times."
    )
    with jlr.diagnostics.showing_progress():
        result = jlr.diagnostics.backtest(
            jax.random.key(options.seed),
            functools.partial(jlr.fit, **model_settings(options, runs.inputs)),
            runs.inputs.name_vectors(x),  # `fit` recognises an embedding by the names of its columns.
            y,
            initial=n_initial,
            batch_size=batch_size,
            rounds=options.rounds,
            criteria=_choose_criteria(options, has_classes=bool(runs.classes)),
            repeats=options.trials,
            test_fraction=0 if is_search else 0.25,
        )
    write_picture(outputs, options.plot, lambda ax: jlr.plot.backtest(result, ax=ax, best=is_search))
    rows = _report_search(result, is_log=key in runs.logs) if is_search else _report_learning(result)
    write_rows(outputs, options.output, rows)


def _choose_sizes(n_labelled: int, options: argparse.Namespace) -> tuple[int, int]:
    """Return how many random labels a replay starts with, and how many it adds in each round."""
    # By default two fifths of the rows are labelled at most, or all criteria would end with much the same rows.
    most_labels = 2 * n_labelled // 5
    n_initial = options.initial
    if n_initial is None:
        # The limits of 6, 30 and 25 are empirical.
        n_initial = min(30, max(6, most_labels // 4))
    batch_size = options.batch_size
    if batch_size is None:
        batch_size = min(25, (most_labels - n_initial) // options.rounds)
    if batch_size < 1:
        raise UserError(
            f"{n_labelled} labelled rows are too few for {n_initial} initial labels and {options.rounds} rounds. "
            "Lower --rounds, or set --initial and --batch-size."
        )
    return n_initial, batch_size


def _choose_criteria(options: argparse.Namespace, has_classes: bool) -> dict[str, "jlr.criteria.Criterion | str"]:
    """Return the ways of picking to compare, by name. Each is a criterion, or a string that is an aim of `suggest`."""
    criteria: dict[str, jlr.criteria.Criterion | str] = {}
    if options.criterion:
        criteria = {name: CRITERIA_BY_NAME[name]() for name in options.criterion}
    if options.maximize or options.minimize:
        criteria["improvement"] = "minimize" if options.minimize else "maximize"
    if not criteria:  # The name is that of the criterion that `suggest` uses for this aim.
        criteria["margin" if has_classes else "i-optimal"] = "learn"
    return criteria


def _report_learning(result: "jlr.diagnostics.Backtest") -> list[list[str]]:
    """Tell the user how each criterion's last test error compares with random's, and return the table of errors."""
    header = ["criterion", "labels", "error", "relative_to_random", "low", "high"]
    if result.accuracy:
        header.append("accuracy")
    rows = [header]
    for name, errors in result.errors.items():
        columns = [result.n_labels, errors.mean(0), result.relative[name], *result.interval[name].T]
        if result.accuracy:
            columns.append(result.accuracy[name].mean(0))
        rows += [[name, *map(format_number, values)] for values in zip(*columns, strict=True)]
        if name != "random":
            low, high = result.interval[name][-1]
            ratio = f"{result.relative[name][-1]:.3f} times its error, 95% interval {low:.3f} to {high:.3f}"
            say(f"With {result.n_labels[-1]} labels, {name} is {_verdict(low, high)} random: {ratio}.")
    return rows


def _verdict(low: float, high: float) -> str:
    """Put into words an interval for the ratio of a criterion's error to random's."""
    if high < 1:
        return "better than"
    if low > 1:
        return "worse than"
    return "not clearly different from"


def _report_search(result: "jlr.diagnostics.Backtest", is_log: bool) -> list[list[str]]:
    """Print what each criterion reached in the end, and return a table of its best result and top-1% rows found.

    Both are averaged over the trials. `is_log` says that the labels are logarithms, which the table undoes.
    """
    rows = [["criterion", "labels", "best", "top_rows_found"]]
    for name, best_labels in result.best.items():
        best = (np.exp(best_labels) if is_log else best_labels).mean(0)
        hits = result.hits[name].mean(0)
        rows += [[name, *map(format_number, values)] for values in zip(result.n_labels, best, hits, strict=True)]
        say(f"With {result.n_labels[-1]} labels, {name} reaches {best[-1]:.4g}, with {hits[-1]:.3g} of the top 1%.")
    return rows
