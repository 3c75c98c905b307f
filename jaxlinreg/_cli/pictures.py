"""Draw the pictures that --plot asks for, with the user's own names for columns and levels."""

import math
from typing import TYPE_CHECKING

import numpy as np

import jaxlinreg as jlr

from .data.aims import Aims
from .data.encoding import ModelInputs
from .data.runs import Runs
from .files.writing import ResultColumn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These limits keep a picture legible. The last is in characters.
_MOST_CANDIDATES_DRAWN = 10_000
_MOST_PREDICTIONS_DRAWN = 2000
_LONGEST_TICK_TEXT = 24


def draw_picks(ax: "Axes", inputs: ModelInputs, pool: np.ndarray, picks: np.ndarray, past: np.ndarray | None) -> None:
    """Draw the picks among the candidates and the past runs, along the first two inputs.

    `pool` (the candidates) and `past` are the model's numeric inputs, (rows, d). `picks` are positions in the pool.
    `inputs` gives each input's caption, and the levels of a categorical one. A large pool is thinned to evenly spaced
    rows.
    """
    background = pool[:: math.ceil(len(pool) / _MOST_CANDIDATES_DRAWN)]
    points = np.concatenate([pool[picks], background])[:, :2]
    jlr.plot.selection(points, np.arange(len(picks)), labelled=None if past is None else past[:, :2], ax=ax)
    for position, (axis, caption) in enumerate(zip((ax.xaxis, ax.yaxis), inputs.labels, strict=False)):
        axis.set_label_text(caption)
        if position in inputs.levels:
            ticks = [level[:_LONGEST_TICK_TEXT] for level in inputs.levels[position]]
            rotation = 45 if axis is ax.xaxis else 0
            axis.set_ticks(range(len(ticks)), ticks, fontsize="small", ha="right", rotation=rotation)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def draw_front(ax: "Axes", aims: Aims, runs: Runs, added_columns: dict[str, ResultColumn]) -> None:
    """Draw the past runs' Pareto front in the first two responses that are optimised, and the picks' predictions.

    A response is a measured column. `added_columns` are those that the command adds to the table of picks. The first
    response's predictions are there as "prediction", and a later response's as "prediction_" and its name.
    """
    optimised_keys = aims.sought
    across, up = (runs.names[key] for key in optimised_keys[:2])  # the names as the user typed them
    jlr.plot.front(runs.measured, aims.by_response, require=aims.requirements, ax=ax)
    ax.plot(
        added_columns["prediction"].values, added_columns[f"prediction_{up}"].values, "*", label="picks, as predicted"
    )
    ax.set(xlabel=across, ylabel=up)
    ax.legend()


def draw_predictions(ax: "Axes", name: str, added_columns: dict[str, ResultColumn]) -> None:
    """Draw the first response's predictions in rising order, ±2 standard deviations. `name` is that response's.

    `added_columns` are those that `predict` adds to the table. A long table is thinned to evenly spaced ranks.
    """
    predictions = added_columns["prediction"].values
    ranks = np.arange(0, len(predictions), math.ceil(len(predictions) / _MOST_PREDICTIONS_DRAWN))
    rows = predictions.argsort()[ranks]
    ax.errorbar(ranks + 1, predictions[rows], yerr=2 * added_columns["std"].values[rows], fmt=".", ecolor="0.8")
    ax.set(xlabel="rank", ylabel=f"predicted {name}, with two standard deviations")
