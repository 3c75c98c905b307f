"""plan: choose the polynomial that the runs can determine, add centre points, find the design, and shuffle it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax import Array

from .._arrays.inputs import as_count, host_array, seed_of
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.progress import showing_progress, stage, tick
from .._runtime.types import ArrayLike, shape_of
from ..basis import Identity
from ..criteria import Criterion, DOptimal
from ..tables import already_run
from ._exact import exact
from ._split_plot import split_plot
from ._terms import MODELS, Terms, find_mixture

MAX_TERMS = 2000
MAX_ENTRIES = 2**28


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs in the order to make them, which is random inside each block or whole plot.

    Attributes:
        indices: their rows among the candidates, (n,).
        groups: their blocks or whole plots, counted from 0, (n,).
        model: the polynomial that was planned for.
        n_terms: its number of features.
        value: the criterion's.
        efficiency_bound: as for `exact`, or None for a split plot.
    """

    indices: np.ndarray
    groups: np.ndarray
    model: str
    n_terms: int
    value: float
    efficiency_bound: float | None


def plan(
    candidates: ArrayLike,
    n: int,
    *,
    model: str | None = None,
    names: Sequence[str] | None = None,
    levels: Mapping[int, Sequence[str]] | None = None,
    mixture: Sequence[int] | None = None,
    criterion: Criterion = DOptimal(),
    existing: ArrayLike | None = None,
    replace: bool = True,
    center_points: int = 0,
    blocks: int = 1,
    hard: Sequence[int] = (),
    plots: int | None = None,
    key: Array | None = None,
) -> Plan:
    """Plan n runs for a polynomial model. This is a recipe over `Terms`, `exact` and `split_plot`, for the host.

    Args:
        candidates: inputs, (rows, d), as for `Terms`.
        n: the number of new runs, centre points included.
        model: by default the first of "quadratic", "interactions" and "linear" that the runs can determine.
        names: as for `Terms`.
        levels: as for `Terms`.
        mixture: as for `Terms`. By default, any columns with a fixed sum.
        criterion: as for `exact`.
        existing: inputs already run, (runs, d).
        replace: whether a candidate may be run more than once, or after it exists.
        center_points: how many runs are at the middle of the numeric inputs. They take the levels in turn.
        blocks: the number of blocks.
        hard: the positions of inputs that are hard to change. They ask for a D-optimal split plot, which takes no
            existing runs, centre points or blocks.
        plots: the number of whole plots. By default about one for every four runs.
        key: a JAX random key, for the search and the order.

    >>> jlr.design.plan([[0.0], [1.0], [2.0], [3.0], [4.0]], 3).model
    'quadratic'
    """
    x = host_array(candidates, "candidates").astype(float).reshape(shape_of(candidates)[0], -1)
    made = x[:0] if existing is None else host_array(existing, "existing").astype(float).reshape(-1, x.shape[1])
    numeric = [column for column in range(x.shape[1]) if column not in (levels or {})]
    if mixture is None:
        mixture = [numeric[part] for part in find_mixture(x[:, numeric])] if numeric else []
    is_plain = not (len(made) or center_points or blocks > 1) and replace and type(criterion) is DOptimal
    if (len(hard) or plots) and not (len(hard) and is_plain):
        raise ValueError(
            "A split-plot design needs a hard-to-change factor, and is D-optimal. It may repeat runs, and takes no "
            "existing runs, centre points or blocks."
        )

    def terms_of(rows: np.ndarray, model: str) -> Terms:
        return Terms(rows, model, names=names, levels=levels, mixture=mixture)

    free = np.arange(len(x)) if replace else np.flatnonzero(~already_run(x, made))
    centres = free[_centres(x[free], numeric, as_count(center_points, "center_points"))]
    free = free if replace else np.setdiff1d(free, centres)
    if (count := as_count(n, "n", 1) - center_points) < as_count(blocks, "blocks", 1):
        raise ValueError(f"{n} runs are too few for {center_points} centre points and {blocks} blocks.")
    if not replace and count > len(free):
        raise ValueError(f"Asked for {count} runs with no repeats, but there are only {len(free)} new candidates.")
    # In blocks the centre points are shared out afterwards, so they cannot count as already run.
    known = np.concatenate([made, x[centres]]) if blocks == 1 else made
    n_shifts = 0 if blocks == 1 else blocks if len(made) else blocks - 1
    widths = [len((levels or {}).get(column, "ab")) - 1 for column in range(x.shape[1])]
    rows = np.concatenate([x[free], known])
    model, features = _richest(terms_of, rows, [model] if model else MODELS, widths, count + len(known) - n_shifts, n)

    rng = np.random.default_rng(seed_of(key))
    with showing_progress(), stage("Searching for the design"):
        tick(0)
        if len(hard):
            plots = plots or _enough_plots(x[:, list(hard)], features, n)
            table = np.column_stack([x[:, list(hard)], features])
            split = split_plot(lambda row: row[:, len(hard) :], table, n, hard=range(len(hard)), plots=plots, key=key)
            indices = np.asarray(split.indices)
            groups = rng.permutation(plots)[np.asarray(split.plots)]
            value = split.value
            bound = None
        else:
            options = {"existing": features[len(free) :], "replace": replace, "key": key, "blocks": blocks}
            design = exact(Identity(), features[: len(free)], count, criterion=criterion, **options)  # type: ignore[arg-type]
            indices = np.concatenate([free[np.asarray(design.indices)], centres])
            groups = np.concatenate([design.blocks, np.arange(count, n) % blocks])
            value = design.value
            bound = float(design.efficiency_bound)
    order = np.lexsort((rng.random(n), groups))
    return Plan(indices[order], groups[order], model, features.shape[1], float(value), bound)


def _centres(x: np.ndarray, numeric: list[int], count: int) -> np.ndarray:
    """The rows nearest the middle of the numeric inputs."""
    if count == 0:
        return np.zeros(0, int)
    if not (numeric := [column for column in numeric if len(x) and np.ptp(x[:, column])]):
        raise ValueError("Centre points need a numeric factor: categories have no centre.")
    values = x[:, numeric]
    unit = (values - values.min(0)) / np.ptp(values, axis=0)
    # Where limits or a mixture cut the box, its middle may be on the edge or outside.
    middle = 0.5 if np.abs(unit.mean(0) - 0.5).max() < 0.05 else unit.mean(0)
    distance = np.square(unit - middle).sum(1)
    if distance.min() > 0.05 * len(numeric):
        warn("No candidate is near the middle, so the centre points are the nearest there are.", AssumptionWarning)
    return np.resize(np.flatnonzero((values == values[distance.argmin()]).all(1)), count)


def _enough_plots(hard: np.ndarray, features: np.ndarray, n: int) -> int:
    """What varies only between plots needs a plot for each term, and two more leave something to judge it by."""
    _, first, setting = np.unique(hard, axis=0, return_index=True, return_inverse=True)
    between = features.shape[1] - int(np.linalg.matrix_rank(features - features[first[setting.ravel()]]))
    return min(max(n // 4, between + 2), max(n // 2, between))


def _richest(
    terms_of: Callable[[np.ndarray, str], Terms],
    x: np.ndarray,
    models: Sequence[str],
    widths: list[int],
    n_runs: int,
    n_asked: int,
) -> tuple[str, np.ndarray]:
    """The first model with no more independent features than runs, and their values at x."""
    products = (sum(widths) ** 2 - sum(width**2 for width in widths)) // 2
    for model in models:
        size = products + sum(widths) + 1
        if model != "linear" and products > max(4 * MAX_TERMS, n_runs):  # perhaps too many for a basis
            continue
        terms = terms_of(x, model)
        size = terms.size()
        if size > 2 * n_runs + 10 or (size > n_runs and size * len(x) > MAX_ENTRIES):
            continue
        if size > MAX_TERMS or size * len(x) > MAX_ENTRIES:
            raise ValueError(
                f"The {model} model has {size:,} terms on {len(x):,} candidates; the limits are {MAX_TERMS:,} terms "
                f"and {MAX_ENTRIES:,} numbers. Choose a smaller model, or fewer candidates."
            )
        kept = terms.independent(x)
        if (size := int(kept.sum())) <= n_runs:
            if aliased := [terms.labels()[term] for term in np.unique(terms.term_of_each_feature()[~kept])]:
                message = f"These candidates cannot tell {aliased[:12]} from the terms before, so those are left out."
                warn(message, AssumptionWarning)
            return model, terms.matrix(x)[:, kept]
    otherwise = "" if model == "linear" else ", or choose a smaller model"
    raise ValueError(
        f"{n_runs} runs cannot determine the {size:,} terms of the {model} model. Blocks use up a run each. "
        f"Ask for at least {n_asked + size - n_runs} runs{otherwise}."
    )
