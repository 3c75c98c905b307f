"""What --plot draws, in the user's own terms."""

from typing import TYPE_CHECKING

import numpy as np

import jaxlinreg as jlr

from .data.aims import Aim
from .data.encoding import Input
from .data.runs import Runs
from .files.writing import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_choice(ax: "Axes", inputs: list[Input], pool: np.ndarray, chosen: np.ndarray, past: np.ndarray | None) -> None:
    background = pool[:: -(-len(pool) // 10_000)]
    shown = np.concatenate([pool[chosen], background])[:, :2]
    jlr.plot.selection(shown, np.arange(len(chosen)), labelled=None if past is None else past[:, :2], ax=ax)
    for axis, column in zip((ax.xaxis, ax.yaxis), inputs, strict=False):
        axis.set_label_text(column.label)
        if column.levels is not None:
            labels = [level[:24] for level in column.levels]
            axis.set_ticks(range(len(labels)), labels, fontsize="small", ha="right", rotation=45 * (axis is ax.xaxis))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def draw_front(ax: "Axes", aim: Aim, runs: Runs, results: dict[str, Result]) -> None:
    across, up = (runs.names[key] for key in aim.sought[:2])
    jlr.plot.front(runs.measured, aim.aims, require=aim.limits, ax=ax)
    ax.plot(results["prediction"].values, results[f"prediction_{up}"].values, "*", label="picks, as predicted")
    ax.set(xlabel=across, ylabel=up)
    ax.legend()


def draw_predictions(ax: "Axes", name: str, columns: dict[str, Result]) -> None:
    mean = columns["prediction"].values
    ranks = np.arange(0, len(mean), -(-len(mean) // 2000))
    shown = mean.argsort()[ranks]
    ax.errorbar(ranks + 1, mean[shown], 2 * columns["std"].values[shown], fmt=".", ecolor="0.8")
    ax.set(xlabel="rank", ylabel=f"predicted {name}, with two standard deviations")
