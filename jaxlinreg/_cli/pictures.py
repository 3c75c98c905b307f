"""Draw chosen runs among the candidates, in the user's own terms."""

from typing import Any

import numpy as np

import jaxlinreg as jlr

from .encoding import Input


def draw_choice(ax: Any, inputs: list[Input], pool: np.ndarray, chosen: np.ndarray, past: np.ndarray | None) -> None:
    background = pool[:: -(-len(pool) // 10_000)]
    shown = np.concatenate([pool[chosen], background])[:, :2]
    jlr.plot.selection(shown, np.arange(len(chosen)), labelled=None if past is None else past[:, :2], ax=ax)
    for axis, column in zip((ax.xaxis, ax.yaxis), inputs, strict=False):
        axis.set_label_text(column.label)
        if column.levels is not None:
            slant = {"rotation": 45, "ha": "right"} if axis is ax.xaxis else {}
            axis.set_ticks(
                range(len(column.levels)), [level[:24] for level in column.levels], fontsize="small", **slant
            )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
