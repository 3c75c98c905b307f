"""Draw fits, selections and searches with matplotlib. This module needs the `plot` extra.

Each function draws on `ax`, or on a new figure if that is None, and returns the axes. `effects` has several panels, so
it always makes a figure. Like every adapter, the module uses only jaxlinreg's public API. A *run* is an evaluated
input, its *label* is the observed value, and an *aim* says whether an output is to be maximised, minimised, brought to
a number, or only learnt. A *table* is a data frame, a dict of columns or a list of dicts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

import jaxlinreg as jlr

__all__ = ["backtest", "effects", "front", "importance", "left_out", "predictive", "progress", "selection", "weights"]

# These limits keep a figure legible and quick to draw. A rug is the marks along an axis that show where the rows are.
_MAX_DOTS = 20_000
_MAX_BARS = 25
_MAX_PANELS = 12
_PANELS_ACROSS = 4
_MAX_RUG_MARKS = 500
_MAX_NAMED_LEVELS = 16
# Levels whose names have more characters than this in all are written at a slant.
_MAX_LEVEL_CHARACTERS = 20
_LONGEST_NAME = 28


def _axes(ax: Axes | None) -> Axes:
    """Return the caller's axes, or those of a new figure."""
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    return ax


def predictive(
    belief_or_fit: "jlr.Model | jlr.Posterior | jlr.Process | jlr.Separate | jlr.LeastSquaresFit",
    x: ArrayLike,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the predicted mean over scalar inputs x, with bands of two standard deviations.

    The dark band is for the latent function, and the light one for new labels, noise included. Each output gets its own
    line and bands.

    Args:
        belief_or_fit: a prior, a posterior or a least-squares fit.
        x: inputs, (n,).
        data: an (x, y) pair to draw as dots.
        ax: where to draw.
    """
    x = np.asarray(x)
    if x.shape[1:] not in ((), (1,)):
        raise ValueError(f"Expected scalar inputs, of shape (n,), to plot against; got {x.shape}.")
    x = np.sort(x.ravel())
    prediction = jlr.predict(belief_or_fit, x)
    ax = _axes(ax)
    moments = prediction.mean, prediction.latent_variance, prediction.variance
    by_output = (np.reshape(moment, (len(x), -1)).T for moment in moments)
    for mean, latent_variance, label_variance in zip(*by_output, strict=True):
        (line,) = ax.plot(x, mean)
        colour = line.get_color()
        for variance, opacity in ((latent_variance, 0.25), (label_variance, 0.12)):
            ax.fill_between(x, mean - 2 * variance**0.5, mean + 2 * variance**0.5, color=colour, alpha=opacity, lw=0)
    if data is not None:
        ax.plot(*map(np.asarray, data), "o", color="black", markersize=4)
    ax.set(xlabel="x", ylabel="y")
    return ax


def weights(
    result: "jlr.Posterior | jlr.LeastSquaresFit | jlr.gaussian.Gaussian | jlr.RidgePath", *, ax: Axes | None = None
) -> Axes:
    """Draw the weights of a Posterior, a LeastSquaresFit, a Gaussian or a RidgePath, for one output.

    With exactly two weights, it draws ellipses at one, two and three standard deviations. Otherwise it draws error bars
    of two standard deviations. For a RidgePath it draws each weight against the ridge penalty.

    Args:
        result: the posterior, fit, Gaussian or path.
        ax: where to draw.
    """
    if isinstance(result, jlr.Process):
        raise TypeError("A Process has no weights to draw. Pass its to_weights().")
    if not isinstance(result, jlr.Posterior | jlr.LeastSquaresFit | jlr.gaussian.Gaussian | jlr.RidgePath):
        raise TypeError(f"Expected a Posterior, a fit, a Gaussian or a RidgePath; got {type(result).__name__}.")
    mean = np.asarray(result.weights if isinstance(result, jlr.LeastSquaresFit | jlr.RidgePath) else result.mean)
    expected_ndim = 2 if isinstance(result, jlr.RidgePath) else 1
    if mean.ndim != expected_ndim:
        raise ValueError(f"Expected the weights of one output; got shape {mean.shape}.")
    ax = _axes(ax)
    if isinstance(result, jlr.RidgePath):
        ridges = np.asarray(result.ridges)
        ax.plot(np.sort(ridges), mean[ridges.argsort()])
        ax.set(xscale="log", xlabel="ridge", ylabel="weight")
    elif len(mean) == 2:
        angles = np.linspace(0, 2 * np.pi, 200)
        variances, directions = np.linalg.eigh(result.covariance)
        ellipse = (directions * np.sqrt(np.maximum(variances, 0))) @ np.stack([np.cos(angles), np.sin(angles)])
        for radius in (1, 2, 3):
            ax.fill(*(mean[:, None] + radius * ellipse), color="C0", alpha=0.22, lw=0)
        ax.set(xlabel="weight 0", ylabel="weight 1")
    else:
        ax.errorbar(np.arange(len(mean)), mean, 2 * np.sqrt(np.diagonal(result.covariance)), fmt="o")
        ax.axhline(0, color="grey", lw=0.8)
        ax.set(xlabel="feature", ylabel="weight")
    return ax


def _names_of(table: Any) -> tuple[str, ...]:
    """Return the column names of a data frame, a dict of columns or a list of dicts. An array has none."""
    is_list_of_dicts = isinstance(table, list | tuple) and len(table) > 0 and isinstance(table[0], Mapping)
    has_column_names = hasattr(table, "columns") or isinstance(table, Mapping) or is_list_of_dicts
    return jlr.tables.Schema.of(table).names if has_column_names else ()


def _column_of(table: Any, position: int, name: str | None, table_name: str) -> np.ndarray:
    """Read a column by its name, or by its position if `name` is None or the table has no names.

    A categorical column that is read by name comes as text. `table_name` is what error messages call the table.
    """
    if name is None or not _names_of(table):
        rows = np.asarray(table)
        return rows if rows.ndim == 1 else rows[:, position]
    schema = jlr.tables.Schema.of(table)
    if name not in schema.names:
        raise ValueError(f"{table_name} lacks the column {name!r}, which is to be drawn. It has {list(schema.names)}.")
    levels = schema.levels[schema.names.index(name)]
    if levels is None:
        return np.asarray(jlr.tables.Schema([name], levels=[None]).encode(table, table_name), float).ravel()
    codes = jlr.tables.Schema([name], levels=[levels], codes=[range(len(levels))]).encode(table, table_name)
    # A missing or unknown level gets the code −1, which indexes the "missing" at the end.
    return np.array([*levels, "missing"])[np.nan_to_num(np.asarray(codes).ravel(), nan=-1).astype(int)]


def selection(
    pool: ArrayLike,
    picks: "jlr.Selection | ArrayLike",
    *,
    labelled: ArrayLike | None = None,
    columns: tuple[int | str, int | str] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draw the picks (selected rows), the pool (candidate set) and the `labelled` inputs, in two of the columns.

    If the pool has one column, a pick's height is its place in the order of picking. At most 20,000 evenly spaced rows
    of the pool are drawn.

    Args:
        pool: the candidates, (n, d) or (n,), or a table.
        picks: a Selection, or row numbers, (k,).
        labelled: inputs that already have labels, (rows, d), or a table, which is matched to the pool by column name.
        columns: the two to draw, by their names or their positions in the pool.
        ax: where to draw.
    """
    indices = np.asarray(getattr(picks, "indices", picks))
    names = _names_of(pool)
    has_one_column = len(names) == 1 if names else np.shape(pool)[1:] in ((), (1,))
    positions = []
    for column in (0,) if has_one_column else columns:
        if isinstance(column, str) and column not in names:
            raise ValueError(f"The pool has no column {column!r}. Its names are {list(names)}.")
        positions.append(names.index(column) if isinstance(column, str) else column)

    def coordinates(table: Any, table_name: str) -> list[np.ndarray]:
        drawn = [_column_of(table, position, names[position] if names else None, table_name) for position in positions]
        return [drawn[0], np.zeros(len(drawn[0]))] if has_one_column else drawn

    pool_x, pool_y = coordinates(pool, "pool")
    stride = math.ceil(len(pool_x) / _MAX_DOTS)
    ax = _axes(ax)
    ax.scatter(pool_x[::stride], pool_y[::stride], s=6, color="0.8", lw=0, label="pool")
    if labelled is not None:
        labelled_x, labelled_y = coordinates(labelled, "labelled")
        ax.scatter(labelled_x, labelled_y, s=22, color="black", marker="x", lw=1, label="labelled")
    heights = 1 + np.arange(len(indices)) if has_one_column else pool_y[indices]
    ax.scatter(pool_x[indices], heights, s=30, color="C3", edgecolor="white", label="picked")
    axis_names = [names[position] if names else f"input {position}" for position in positions]
    ax.set(xlabel=axis_names[0], ylabel="pick" if has_one_column else axis_names[1])
    ax.legend()
    return ax


def backtest(
    result: "jlr.diagnostics.Backtest", *, relative: bool = True, ax: Axes | None = None, best: bool = False
) -> Axes:
    """Draw each criterion's test error relative to that of random sampling, with its 95% interval.

    Args:
        result: what `diagnostics.backtest` returned.
        relative: False draws the test errors themselves, averaged over repeats.
        ax: where to draw.
        best: True draws the best label found, averaged over repeats, in place of any error. Classes have no best label.
    """
    if best and result.accuracy:  # This dict of curves is empty unless the labels are classes.
        raise ValueError("This backtest is of classes, which have no best label. Leave out best=True.")
    ax = _axes(ax)
    relative = relative and not best
    for name, values in (result.best if best else result.errors).items():
        style: dict[str, Any] = {"color": "grey", "ls": "--"} if name == "random" else {"marker": "o"}
        (line,) = ax.plot(result.n_labels, result.relative[name] if relative else values.mean(0), label=name, **style)
        if relative:
            ax.fill_between(result.n_labels, *result.interval[name].T, color=line.get_color(), alpha=0.15, lw=0)
    if best:
        ylabel = "best label"
    elif relative:
        ylabel = "test error relative to random"
    else:
        ylabel = "test error rate" if result.accuracy else "test error (RMS)"
    ax.set(xlabel="labels", ylabel=ylabel)
    ax.legend()
    return ax


def front(
    y: "ArrayLike | Mapping[str, ArrayLike]",
    aim: "str | Mapping[Any, str | float]",
    *,
    require: "Mapping[Any, tuple[float | None, float | None]] | None" = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the runs by their first two aims, and mark those on the Pareto front.

    Args:
        y: labels with two outputs or more, as for `suggest`.
        aim: one aim for all the outputs that have no requirement, or a dict of aims by output, as for `suggest`.
        require: the requirements, as (low, high) bounds by output, as for `suggest`. A run that breaks one of them is
            never on the front.
        ax: where to draw.
    """
    front_rows = jlr.diagnostics.pareto_front(y, aim, require=require)
    schema = jlr.tables.Schema.of(y)
    n_outputs = len(schema.levels)  # A schema has an entry here for every column, numeric ones included.
    values = np.asarray(schema.encode(y, "y"), float).reshape(-1, n_outputs)
    names = [schema.label(column) for column in range(n_outputs)]

    def column_of(output: object) -> int:
        """Return the position of an output that is given by its name or its position."""
        return names.index(str(output)) if str(output) in names else int(str(output))

    constrained_columns = [column_of(output) for output in require or ()]
    if isinstance(aim, Mapping):
        columns = [column_of(output) for output, output_aim in aim.items() if output_aim != "learn"]
    else:
        # A single aim applies to every output that has no requirement.
        columns = [column for column in range(len(names)) if column not in constrained_columns]
    if len(columns) < 2:
        raise ValueError(f"Expected two aims or more to draw a front; got {len(columns)}. For one, use progress.")
    ax = _axes(ax)
    ax.scatter(values[:, columns[0]], values[:, columns[1]], s=16, color="0.7", lw=0, label="runs")
    # With more than two aims the front is no curve in this plane, so its runs are not joined.
    style = "o-" if len(columns) == 2 else "o"
    ax.plot(*values[front_rows][:, columns[:2]].T, style, color="C3", label="Pareto front")
    ax.set(xlabel=names[columns[0]], ylabel=names[columns[1]])
    ax.legend()
    return ax


def progress(
    y: ArrayLike, aim: str | float = "maximize", *, label: str = "best so far", ax: Axes | None = None
) -> Axes:
    """Draw each run's label in order, and the best so far. Failed runs (not finite) are marked along the bottom.

    Args:
        y: one output's labels, (n,).
        aim: "maximize", "minimize" or an aimed value, in which case the nearest label is the best.
        label: the line's name in the legend. This is matplotlib's sense of the word, and not a run's label.
        ax: where to draw.
    """
    values = np.asarray(y, float)
    if values.ndim != 1 or (isinstance(aim, str) and aim not in ("maximize", "minimize")):
        raise ValueError(
            f'Expected labels (n,), and "maximize", "minimize" or a number; got {values.shape} and {aim!r}.'
        )
    run_numbers = np.arange(1, len(values) + 1)
    is_known = np.isfinite(values)
    best_so_far = _best_so_far(values, aim)
    ax = _axes(ax)
    (line,) = ax.step(run_numbers, best_so_far, where="post", label=label)
    colour = line.get_color()
    ax.scatter(run_numbers[is_known], values[is_known], s=10, color=colour, alpha=0.4, lw=0)
    near_bottom = np.full((~is_known).sum(), 0.02)  # This is a share of the axes' height.
    ax.plot(run_numbers[~is_known], near_bottom, "x", color=colour, transform=ax.get_xaxis_transform())
    ax.set(xlabel="run", ylabel=getattr(y, "name", None) or "label")
    ax.legend()
    return ax


def _best_so_far(values: np.ndarray, aim: str | float) -> np.ndarray:
    """Return the best label so far after each run, (n,). It is NaN until some run has a finite label."""
    if aim == "maximize":
        utility = values
    elif isinstance(aim, str):
        utility = -values
    else:
        utility = -np.abs(values - aim)
    is_known = np.isfinite(values)
    utility = np.where(is_known, utility, -np.inf)
    is_record = utility == np.maximum.accumulate(utility)
    incumbents = np.maximum.accumulate(np.where(is_record, np.arange(len(values)), 0))
    return np.where(is_known, values, np.nan)[incumbents]


def left_out(found: "jlr.diagnostics.Findings", *, ax: Axes | None = None) -> Axes:
    """Draw each run's leave-one-out prediction against its label.

    Args:
        found: what `diagnostics.findings` returned for a numeric response.
        ax: where to draw.
    """
    if found.has_classes:
        raise ValueError("left_out draws quantities, and cannot draw classes. Their accuracy is in found.summary.")
    ax = _axes(ax)
    ax.plot(found.y, found.left_out, "o", markersize=3)
    ax.axline((found.y.mean(),) * 2, slope=1, color="grey")
    ax.set(xlabel=f"measured {found.name}", ylabel="predicted with this run left out")
    return ax


def _caption(name: str) -> str:
    """Shorten a caller's name to fit, and keep matplotlib from reading dollar signs in it as mathematics."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
    return name.replace("$", r"\$")


def _summary_with_rows(
    belief: "jlr.Model | jlr.Posterior | jlr.Process | jlr.Separate", x: Any, output: int | str | None
) -> "jlr.Summary":
    """Return the belief's summary, or raise if it had no rows to measure the importance on."""
    summary = jlr.summary(belief, x, output=output)
    if np.isnan(list(summary.importance.values())).all():
        raise ValueError("This belief keeps no rows, so the inputs' ranges are unknown. Pass some inputs as x=.")
    return summary


def importance(
    belief: "jlr.Model | jlr.Posterior | jlr.Process | jlr.Separate",
    x: "ArrayLike | Mapping[str, ArrayLike] | None" = None,
    *,
    output: int | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a bar for the importance of each input, as `summary` gives it, for the 25 most important at most.

    Several outputs have different units, so each then gets bars that are relative to its own longest.

    Args:
        belief: a prior or a posterior.
        x: inputs that show how each column varies, (n, d), or a table. By default they are the belief's labelled rows.
        output: the name or position of one output. By default all are drawn.
        ax: where to draw.
    """
    summary = _summary_with_rows(belief, x, output)
    names, n_outputs = summary.ranking[:_MAX_BARS], len(summary.outputs)
    lengths = np.reshape([summary.importance[name] for name in names], (len(names), n_outputs))
    if n_outputs > 1:
        lengths = lengths / np.where(lengths.any(0), lengths.max(0), 1)
    ax = _axes(ax)
    # The bars of one input fill 0.8 of its row, and are centred on its tick.
    positions, height = np.arange(len(names)), 0.8 / n_outputs
    bars = [ax.barh(positions + (j + 0.5) * height - 0.4, lengths[:, j], height) for j in range(n_outputs)]
    ax.set_yticks(positions, list(map(_caption, names)))
    ax.set_ylim(len(names) - 0.5, -0.5)
    if n_outputs > 1:
        ax.set_xlabel("importance, relative to each output's greatest")
        ax.legend(bars, list(map(_caption, summary.outputs)))
    else:
        ax.set_xlabel("importance (standard deviation of the prediction)")
    if len(names) < len(summary.importance):
        ax.set_title(f"The {len(names)} most important of {len(summary.importance):,} inputs")
    return ax


def effects(
    belief: "jlr.Model | jlr.Posterior | jlr.Process | jlr.Separate",
    x: "ArrayLike | Mapping[str, ArrayLike] | None" = None,
    *,
    output: int | str | None = None,
    inputs: Sequence[str] | None = None,
) -> np.ndarray:
    """Draw the prediction along each input, with a 95% interval, and return the panels' axes as a flat array.

    The other inputs are held at their means or commonest levels, as in `Summary.curves`. The interval leaves out the
    noise. Marks along the bottom show where the rows are. For classes it draws their probabilities, with no interval.

    Args:
        belief: a prior or a posterior.
        x: inputs that show how each column varies, (n, d), or a table. By default they are the belief's labelled rows.
        output: the name or position of one output. By default each gets its own rows of panels.
        inputs: the names of the inputs to draw. By default they are the 12 most important, leaving out embeddings.
    """
    summary = _summary_with_rows(belief, x, output)
    summaries = [summary]
    if len(summary.outputs) > 1:
        summaries = [jlr.summary(belief, x, output=position) for position in range(len(summary.outputs))]
    curves_by_output = [each.curves(inputs, limit=_MAX_PANELS if inputs is None else None) for each in summaries]
    n_panels = max(map(len, curves_by_output))
    if n_panels == 0:
        raise ValueError("There is no input to draw along. An embedding has no curve, and nor has an empty column.")

    n_down = math.ceil(n_panels / _PANELS_ACROSS)
    n_across = math.ceil(n_panels / n_down)
    inches = (0.6 + 2.4 * n_across, 0.2 + 2.3 * n_down * len(summaries))
    figure, grid = plt.subplots(n_down * len(summaries), n_across, figsize=inches, squeeze=False, layout="constrained")
    panels = []
    for name, curves, axes in zip(summary.outputs, curves_by_output, grid.reshape(len(summaries), -1), strict=True):
        is_named = len(summaries) > 1 or not name.isdecimal()
        ylabel = _caption(f"output {name}" if name.isdecimal() else name) if is_named else "prediction"
        panels += _draw_panels(axes, curves, n_across, ylabel)
    first_curve = curves_by_output[0][0]
    if classes := first_curve.classes:
        figure.legend(panels[0].lines[: len(classes)], list(map(_caption, classes)), loc="outside right upper")
    if inputs is None and n_panels < len(summary.importance):
        figure.suptitle(f"{n_panels} of the {len(summary.importance):,} inputs")
    return np.array(panels)


def _draw_panels(axes: np.ndarray, curves: "list[jlr.diagnostics.Curve]", n_across: int, ylabel: str) -> list[Axes]:
    """Draw one output's curves on a common scale, remove the axes that are left over, and return the others."""
    for position, (ax, curve) in enumerate(zip(axes, curves, strict=False)):
        if position:
            ax.sharey(axes[0])
        _draw_curve(ax, curve)
        if position % n_across == 0:
            ax.set_ylabel("probability" if curve.classes else ylabel)
        else:
            ax.tick_params(labelleft=False)
    for ax in axes[len(curves) :]:
        ax.remove()
    return list(axes[: len(curves)])


def _draw_curve(ax: Axes, curve: "jlr.diagnostics.Curve") -> None:
    """Draw a line and a band for a numeric input, or a dot and a bar for each level of a categorical one."""
    is_line = curve.levels is None and np.ptp(curve.grid) > 0
    ax.plot(curve.grid, curve.mean, "-" if is_line else "o")
    if curve.classes:
        ax.set_ylim(-0.05, 1.05)
    elif is_line:
        ax.fill_between(curve.grid, *curve.interval, color="C0", alpha=0.25, lw=0)
    else:
        ax.vlines(curve.grid, *curve.interval, color="C0")
    ax.set_xlabel(_caption(curve.name))
    if curve.levels is None:
        marks = curve.x[:: math.ceil(len(curve.x) / _MAX_RUG_MARKS)]
        ax.plot(marks, np.zeros(len(marks)), "|", color="0.4", ms=9, mew=0.6, transform=ax.get_xaxis_transform())
        ax.set_xscale("log" if curve.is_log else "linear")
        return
    ticks = curve.grid[:: math.ceil(len(curve.grid) / _MAX_NAMED_LEVELS)]
    names = [_caption(curve.levels[int(tick)]) for tick in ticks]
    if sum(map(len, names)) > _MAX_LEVEL_CHARACTERS:
        ax.set_xticks(ticks, names, fontsize="small", rotation=60, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(ticks, names)
    ax.set_xlim(curve.grid[0] - 0.5, curve.grid[-1] + 0.5)
