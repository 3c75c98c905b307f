"""Pictures of fits and selections. It needs the `plot` extra. Each function draws on `ax`, or on a new figure."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

import jaxlinreg as jlr

__all__ = ["backtest", "front", "left_out", "predictive", "progress", "selection", "weights"]

_MAX_DOTS = 20_000


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def predictive(
    belief_or_fit: "jlr.Model | jlr.Posterior | jlr.Process | jlr.Separate | jlr.LeastSquaresFit",
    x: ArrayLike,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean over scalar inputs x, with bands of two standard deviations: dark for the function, light with noise.

    Args:
        belief_or_fit: what predicts.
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
    parts = (
        np.reshape(part, (len(x), -1)).T for part in (prediction.mean, prediction.latent_variance, prediction.variance)
    )
    for mean, *variances in zip(*parts, strict=True):
        colour = ax.plot(x, mean)[0].get_color()
        for variance, opacity in zip(variances, (0.25, 0.12), strict=True):
            ax.fill_between(x, mean - 2 * variance**0.5, mean + 2 * variance**0.5, color=colour, alpha=opacity, lw=0)
    if data is not None:
        ax.plot(*map(np.asarray, data), "o", color="black", markersize=4)
    ax.set(xlabel="x", ylabel="y")
    return ax


def weights(
    result: "jlr.Posterior | jlr.LeastSquaresFit | jlr.gaussian.Gaussian | jlr.RidgePath", *, ax: Axes | None = None
) -> Axes:
    """The weights of a Posterior, a LeastSquaresFit, a Gaussian or a RidgePath, for one output.

    Two weights get ellipses at one, two and three standard deviations, and any other number get bars of two.
    A RidgePath gets a line for each weight.

    Args:
        result: one of those.
        ax: where to draw.
    """
    if isinstance(result, jlr.Process):
        raise TypeError("A Process has no weights to draw. Pass its to_weights().")
    if not isinstance(result, jlr.Posterior | jlr.LeastSquaresFit | jlr.gaussian.Gaussian | jlr.RidgePath):
        raise TypeError(f"Expected a Posterior, a fit, a Gaussian or a RidgePath; got {type(result).__name__}.")
    mean = np.asarray(result.weights if isinstance(result, jlr.LeastSquaresFit | jlr.RidgePath) else result.mean)
    if mean.ndim != 1 + isinstance(result, jlr.RidgePath):
        raise ValueError(f"Expected the weights of one output; got shape {mean.shape}.")
    ax = _axes(ax)
    if isinstance(result, jlr.RidgePath):
        ridges = np.asarray(result.ridges)
        ax.plot(np.sort(ridges), mean[ridges.argsort()])
        ax.set(xscale="log", xlabel="ridge", ylabel="weight")
    elif len(mean) == 2:
        angles = np.linspace(0, 2 * np.pi, 200)
        values, vectors = np.linalg.eigh(result.covariance)
        circle = (vectors * np.sqrt(np.maximum(values, 0))) @ np.stack([np.cos(angles), np.sin(angles)])
        for radius in (1, 2, 3):
            ax.fill(*(mean[:, None] + radius * circle), color="C0", alpha=0.22, lw=0)
        ax.set(xlabel="weight 0", ylabel="weight 1")
    else:
        ax.errorbar(np.arange(len(mean)), mean, 2 * np.sqrt(np.diagonal(result.covariance)), fmt="o")
        ax.axhline(0, color="grey", lw=0.8)
        ax.set(xlabel="feature", ylabel="weight")
    return ax


def _names_of(table: Any) -> tuple[str, ...]:
    """List a table's columns. An array has no names."""
    first = table[0] if isinstance(table, list | tuple) and len(table) else table
    has_names = hasattr(table, "columns") or isinstance(first, Mapping)
    return jlr.tables.Schema.of(table).names if has_names else ()


def _column_of(table: Any, position: int, name: str | None, table_name: str) -> np.ndarray:
    """Read a column by its name, or by its position if the table has no names. A category gives its levels, as text."""
    if name is None or not _names_of(table):
        rows = np.asarray(table)
        return rows if rows.ndim == 1 else rows[:, position]
    schema = jlr.tables.Schema.of(table)
    if name not in schema.names:
        raise ValueError(f"{table_name} lacks the column {name!r}, which is to be drawn. It has {list(schema.names)}.")
    levels = schema.levels[schema.names.index(name)]
    if levels is None:
        return np.asarray(jlr.tables.Schema([name], [None]).encode(table, table_name), float).ravel()
    codes = jlr.tables.Schema([name], [levels], [range(len(levels))]).encode(table, table_name)
    return np.array([*levels, "missing"])[np.nan_to_num(np.asarray(codes).ravel(), nan=-1).astype(int)]


def selection(
    pool: ArrayLike,
    picks: "jlr.Selection | ArrayLike",
    *,
    labelled: ArrayLike | None = None,
    columns: tuple[int | str, int | str] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """A Selection, or row numbers, among the pool and the `labelled` inputs, in two of the columns.

    With one column the height is the order of the picks. At most 20,000 evenly spaced rows of the pool are drawn.

    Args:
        pool: the candidates, (n, d) or (n,), or a table.
        picks: a Selection, or row numbers, (k,).
        labelled: inputs, (t, d), or a table, which is matched to the pool by column name.
        columns: the two to draw, by their names or their positions in the pool.
        ax: where to draw.
    """
    indices = np.asarray(getattr(picks, "indices", picks))
    names = _names_of(pool)
    scalar = len(names) == 1 if names else np.shape(pool)[1:] in ((), (1,))
    positions = []
    for column in (0,) if scalar else columns:
        if isinstance(column, str) and column not in names:
            raise ValueError(f"The pool has no column {column!r}. Its names are {list(names)}.")
        positions.append(names.index(column) if isinstance(column, str) else column)

    def coordinates(table: Any, table_name: str) -> list[np.ndarray]:
        drawn = [_column_of(table, position, names[position] if names else None, table_name) for position in positions]
        return [drawn[0], np.zeros(len(drawn[0]))] if scalar else drawn

    across, up = coordinates(pool, "pool")
    every = -(-len(across) // _MAX_DOTS)
    ax = _axes(ax)
    ax.scatter(across[::every], up[::every], s=6, color="0.8", lw=0, label="pool")
    if labelled is not None:
        labelled_across, labelled_up = coordinates(labelled, "labelled")
        ax.scatter(labelled_across, labelled_up, s=22, color="black", marker="x", lw=1, label="labelled")
    heights = 1 + np.arange(len(indices)) if scalar else up[indices]
    ax.scatter(across[indices], heights, s=30, color="C3", edgecolor="white", label="picked")
    labels = [names[position] if names else f"input {position}" for position in positions]
    ax.set(xlabel=labels[0], ylabel="pick" if scalar else labels[1])
    ax.legend()
    return ax


def backtest(
    result: "jlr.diagnostics.Backtest", *, relative: bool = True, ax: Axes | None = None, best: bool = False
) -> Axes:
    """Each criterion's error relative to random, with its 95% interval.

    Args:
        result: what `diagnostics.backtest` returned.
        relative: False draws the mean learning curves themselves.
        ax: where to draw.
        best: True draws the mean of the best label found, for a search.
    """
    ax = _axes(ax)
    relative = relative and not best
    for name, values in (result.best if best else result.errors).items():
        style: dict[str, Any] = {"color": "grey", "ls": "--"} if name == "random" else {"marker": "o"}
        line = ax.plot(result.n_labels, result.relative[name] if relative else values.mean(0), label=name, **style)[0]
        if relative:
            ax.fill_between(result.n_labels, *result.interval[name].T, color=line.get_color(), alpha=0.15, lw=0)
    ax.set(
        xlabel="labels",
        ylabel="best label" if best else "test error relative to random" if relative else "test error (RMS)",
    )
    ax.legend()
    return ax


def front(
    y: "ArrayLike | Mapping[str, ArrayLike]",
    aim: "str | Mapping[Any, str | float]",
    *,
    require: "Mapping[Any, tuple[float | None, float | None]] | None" = None,
    ax: Axes | None = None,
) -> Axes:
    """The runs in their first two aims, with those on the Pareto front marked.

    Args:
        y: labels with two outputs or more, as for `suggest`.
        aim: as for `suggest`.
        require: as for `suggest`. A run that breaks a limit is never on the front.
        ax: where to draw.
    """
    rows = jlr.diagnostics.pareto_front(y, aim, require=require)
    schema = jlr.tables.Schema.of(y)
    values = np.asarray(schema.encode(y, "y"), float).reshape(-1, len(schema.levels))
    names = [schema.label(column) for column in range(values.shape[1])]

    def column_of(output: object) -> int:
        return names.index(str(output)) if str(output) in names else int(str(output))

    limited = [column_of(output) for output in require or ()]
    columns = [column for column in range(len(names)) if column not in limited]
    columns = (
        [column_of(output) for output, own in aim.items() if own != "learn"] if isinstance(aim, Mapping) else columns
    )
    if len(columns) < 2:
        raise ValueError(f"Expected two aims or more to draw a front; got {len(columns)}. For one, use progress.")
    ax = _axes(ax)
    ax.scatter(values[:, columns[0]], values[:, columns[1]], s=16, color="0.7", lw=0, label="runs")
    ax.plot(*values[rows][:, columns[:2]].T, "o-" if len(columns) == 2 else "o", color="C3", label="Pareto front")
    ax.set(xlabel=names[columns[0]], ylabel=names[columns[1]])
    ax.legend()
    return ax


def progress(
    y: ArrayLike, aim: str | float = "maximize", *, label: str = "best so far", ax: Axes | None = None
) -> Axes:
    """Each run's label in order, and the best so far. Failed runs are marked along the bottom.

    Args:
        y: one output's labels, (n,).
        aim: "maximize", "minimize" or a number to hit.
        label: the line's name in the legend.
        ax: where to draw.
    """
    values = np.asarray(y, float)
    if values.ndim != 1 or (isinstance(aim, str) and aim not in ("maximize", "minimize")):
        raise ValueError(
            f'Expected labels (n,), and "maximize", "minimize" or a number; got {values.shape} and {aim!r}.'
        )
    numbers = np.arange(1, len(values) + 1)
    is_known = np.isfinite(values)
    worth = (values if aim == "maximize" else -values) if isinstance(aim, str) else -np.abs(values - aim)
    worth = np.where(is_known, worth, -np.inf)
    leaders = np.maximum.accumulate(np.where(worth == np.maximum.accumulate(worth), numbers - 1, 0))
    ax = _axes(ax)
    colour = ax.step(numbers, np.where(is_known, values, np.nan)[leaders], where="post", label=label)[0].get_color()
    ax.scatter(numbers[is_known], values[is_known], s=10, color=colour, alpha=0.4, lw=0)
    ax.plot(numbers[~is_known], np.full((~is_known).sum(), 0.02), "x", color=colour, transform=ax.get_xaxis_transform())
    ax.set(xlabel="run", ylabel=getattr(y, "name", None) or "label")
    ax.legend()
    return ax


def left_out(found: "jlr.diagnostics.Findings", *, ax: Axes | None = None) -> Axes:
    """Each run's prediction when it is left out, against its label.

    Args:
        found: what `diagnostics.findings` returned.
        ax: where to draw.
    """
    ax = _axes(ax)
    ax.plot(found.y, found.left_out, "o", markersize=3)
    ax.axline((found.y.mean(),) * 2, slope=1, color="grey")
    ax.set(xlabel=f"measured {found.name}", ylabel="predicted with this run left out")
    return ax
