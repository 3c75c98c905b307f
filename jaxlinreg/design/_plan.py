"""`plan`, which turns candidates and a number of runs into an experiment that is ready to carry out.

It sets aside any centre points, chooses the richest polynomial that the runs can determine, finds a design for that by
`exact` or `split_plot`, and shuffles the runs. It does not work under jit.

A *run* is one experiment. A *block* is a group of runs whose labels share an unknown shift. A *whole plot* is a group
of runs in which the hard-to-change inputs stay the same. A *centre point* is a run at the middle of the numeric inputs.
A *model* is the name of a polynomial. A *term* such as heat × base may have several *features*, but `Plan.n_terms` and
the error messages count features.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from .._arrays.inputs import as_count, host_array, seed_of
from .._runtime.errors import AssumptionWarning, warn
from .._runtime.progress import showing_progress, stage, tick
from .._runtime.types import ArrayLike, shape_of
from .._runtime.usercode import from_traceable
from ..basis import Identity
from ..criteria import Criterion, DOptimal
from ..tables import already_run
from ._arguments import count_block_shifts
from ._exact import exact
from ._split_plot import split_plot
from ._terms import MODELS, Terms, find_mixture

# These cap the number of a model's features, and that number times the number of candidates.
_MAX_FEATURES = 2000
_MAX_ENTRIES = 2**28


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs in the order to make them, which is random inside each block or whole plot.

    Attributes:
        indices: their rows among the candidates, (n,).
        groups: their blocks or whole plots, counted from 0, (n,).
        model: the polynomial that was planned for: "quadratic", "interactions" or "linear".
        n_terms: its number of features.
        value: the design's D-, A- or I-criterion, as `jaxlinreg.design` defines them. With several blocks, it leaves
            out the centre points.
        efficiency_bound: as for `exact`, or None for a split plot.
    """

    indices: np.ndarray
    groups: np.ndarray
    model: str
    n_terms: int
    value: float
    efficiency_bound: float | None


class _UnshuffledDesign(NamedTuple):
    """A design before its runs are put in random order. The fields are those of `Plan`."""

    indices: np.ndarray
    groups: np.ndarray
    value: Array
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
    """Plan n runs for a polynomial model. It combines `Terms` with `exact` or `split_plot`, and works outside jit.

    It gives an AssumptionWarning if it leaves out terms that the candidates cannot tell apart, or if no candidate is
    near enough to the middle for a centre point.

    Args:
        candidates: inputs, (rows, d), as for `Terms`.
        n: the number of new runs, centre points included.
        model: by default the first of "quadratic", "interactions" and "linear" that the runs can determine.
        names: as for `Terms`.
        levels: as for `Terms`.
        mixture: as for `Terms`. By default, any columns with a fixed sum.
        criterion: as for `exact`. Any targets are inputs, with the same columns as the candidates.
        existing: inputs already run, (runs, d).
        replace: whether a candidate may be chosen more than once, or when it is in `existing`. Centre points may repeat
            either way.
        center_points: how many runs are at the middle of the numeric inputs. They cycle through the candidates there,
            such as one for each level of a categorical column.
        blocks: the number of blocks.
        hard: the positions of inputs that are hard to change. They ask for a D-optimal split plot, which takes no
            existing runs, centre points or blocks.
        plots: the number of whole plots. By default about one for every four runs.
        key: a JAX random key, for the search and the order.

    >>> jlr.design.plan([[0.0], [1.0], [2.0], [3.0], [4.0]], 3).model
    'quadratic'
    """
    x = host_array(candidates, "candidates").astype(float).reshape(shape_of(candidates)[0], -1)
    d = x.shape[1]
    existing_runs = x[:0] if existing is None else host_array(existing, "existing").astype(float).reshape(-1, d)
    numeric = [column for column in range(d) if not levels or column not in levels]
    if mixture is None:
        mixture = [numeric[part] for part in find_mixture(x[:, numeric])] if numeric else []
    rules_out_plots = (
        len(existing_runs) or center_points or blocks > 1 or not replace or type(criterion) is not DOptimal
    )
    if (len(hard) or plots) and (rules_out_plots or not len(hard)):
        raise ValueError(
            "A split-plot design needs a hard-to-change factor, and is D-optimal. It may repeat runs, and takes no "
            "existing runs, centre points or blocks."
        )

    searchable, centres = _set_aside_centre_points(x, existing_runs, numeric, center_points, replace)
    n_searched = as_count(n, "n", 1) - center_points
    if n_searched < as_count(blocks, "blocks", 1):
        raise ValueError(f"{n} runs are too few for {center_points} centre points and {blocks} blocks.")
    if not replace and n_searched > len(searchable):
        raise ValueError(
            f"Asked for {n_searched} runs with no repeats, but there are only {len(searchable)} new candidates."
        )

    # In blocks the centre points are shared out afterwards, so they cannot count as already run.
    fixed_runs = np.concatenate([existing_runs, x[centres]]) if blocks == 1 else existing_runs
    n_shifts = count_block_shifts(blocks, has_existing=len(existing_runs) > 0)
    inputs = np.concatenate([x[searchable], fixed_runs])
    model, featurize = _richest_model(
        functools.partial(Terms, names=names, levels=levels, mixture=mixture),
        inputs,
        models=[model] if model else MODELS,
        main_effect_sizes=[len(levels[column]) - 1 if levels and column in levels else 1 for column in range(d)],
        n_runs=n_searched + len(fixed_runs) - n_shifts,
        n_asked=n,
    )
    features = featurize(inputs)
    criterion = _in_features(criterion, featurize, d)

    rng = np.random.default_rng(seed_of(key))
    with showing_progress(), stage("Searching for the design"):
        tick(done=0)  # shows the stage's name, since the search reports no steps
        if len(hard):
            design = _in_whole_plots(x[:, list(hard)], features, n, plots, key, rng)
        else:
            design = _in_blocks(features, searchable, centres, n_searched, criterion, replace, blocks, key)
    order = np.lexsort((rng.random(n), design.groups))
    n_features = features.shape[1]
    return Plan(
        design.indices[order], design.groups[order], model, n_features, float(design.value), design.efficiency_bound
    )


def _set_aside_centre_points(
    x: np.ndarray, existing_runs: np.ndarray, numeric: list[int], center_points: int, replace: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the candidates that the search may use, and those of the centre points.

    With `replace` the search may use every candidate. Otherwise it may use neither existing runs nor centre points.
    """
    searchable = np.arange(len(x)) if replace else np.flatnonzero(~already_run(x, existing_runs))
    centres = searchable[_centre_points(x[searchable], numeric, as_count(center_points, "center_points"))]
    if not replace:
        searchable = np.setdiff1d(searchable, centres)
    return searchable, centres


def _centre_points(x: np.ndarray, numeric: list[int], count: int) -> np.ndarray:
    """Return `count` positions of the row nearest the middle of the numeric inputs, and warn if it is far from it.

    If several rows share that row's numeric inputs, the positions cycle through them.
    """
    if count == 0:
        return np.zeros(0, int)
    varying = [column for column in numeric if len(x) and np.ptp(x[:, column])]
    if not varying:
        raise ValueError("Centre points need a numeric factor: categories have no centre.")
    values = x[:, varying]
    unit = (values - values.min(0)) / np.ptp(values, axis=0)
    # Where linear limits or a mixture cut the box, its middle may be on the edge or outside. The candidates' mean is
    # inside, so it is used if it is 5% of a range or more from the middle.
    middle = 0.5 if np.abs(unit.mean(0) - 0.5).max() < 0.05 else unit.mean(0)
    squared_distances = np.square(unit - middle).sum(1)
    if squared_distances.min() > 0.05 * len(varying):  # about 22% of a range in each input, which is empirical
        warn("No candidate is near the middle, so the centre points are the nearest there are.", AssumptionWarning)
    is_nearest = (values == values[squared_distances.argmin()]).all(1)
    return np.resize(np.flatnonzero(is_nearest), count)


def _richest_model(
    make_terms: Callable[[np.ndarray, str], Terms],
    x: np.ndarray,
    *,
    models: Sequence[str],
    main_effect_sizes: list[int],
    n_runs: int,
    n_asked: int,
) -> tuple[str, Callable[[np.ndarray], np.ndarray]]:
    """Return the first of the models that has at most `n_runs` independent features at x, and a function for them.

    `n_runs` counts the new and existing runs, less one for each shift between blocks. `main_effect_sizes` has each
    input's number of features. `n_asked` is the caller's n, for the advice in an error. Features that are aliased
    (linear combinations of earlier ones at x) are left out, with a warning. It raises if no model fits the runs, or if
    one that might fit is too large to compute.
    """
    n_interactions = (sum(main_effect_sizes) ** 2 - sum(size**2 for size in main_effect_sizes)) // 2
    for model in models:
        n_features = n_interactions + sum(main_effect_sizes) + 1  # an estimate, until the terms are made
        if model != "linear" and n_interactions > max(4 * _MAX_FEATURES, n_runs):  # Terms might refuse so many
            continue
        terms = make_terms(x, model)
        n_features = terms.size()
        # A model with somewhat more features than runs may still fit once the aliased ones are left out. The margin
        # for that is empirical.
        is_too_large = n_features * len(x) > _MAX_ENTRIES
        if n_features > 2 * n_runs + 10 or (n_features > n_runs and is_too_large):
            continue
        if n_features > _MAX_FEATURES or is_too_large:
            raise ValueError(
                f"The {model} model has {n_features:,} terms on {len(x):,} candidates; the limits are "
                f"{_MAX_FEATURES:,} terms and {_MAX_ENTRIES:,} numbers. Choose a smaller model, or fewer candidates."
            )
        is_independent = terms.independent(x)
        n_features = int(is_independent.sum())
        if n_features <= n_runs:
            aliased = [terms.labels()[term] for term in np.unique(terms.term_of_each_feature()[~is_independent])]
            if aliased:
                message = f"These candidates cannot tell {aliased[:12]} from the terms before, so those are left out."
                warn(message, AssumptionWarning)
            return model, functools.partial(_kept_features, terms, is_independent)
    otherwise = "" if model == "linear" else ", or choose a smaller model"
    raise ValueError(
        f"{n_runs} runs cannot determine the {n_features:,} terms of the {model} model. Blocks use up a run each. "
        f"Ask for at least {n_asked + n_features - n_runs} runs{otherwise}."
    )


def _kept_features(terms: Terms, is_kept: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the features that `is_kept` marks, at the inputs x."""
    return terms.matrix(x)[:, is_kept]


def _in_features(criterion: Criterion, featurize: Callable[[np.ndarray], np.ndarray], d: int) -> Criterion:
    """Return the criterion with any targets turned into features. The candidates have d inputs."""
    targets = from_traceable(getattr(criterion, "targets", None))  # unwraps a table that the criterion has stored
    if targets is None:
        return criterion
    x = host_array(targets, "targets").astype(float).reshape(shape_of(targets)[0], -1)
    if x.shape[1] != d:
        raise ValueError(f"Expected targets with {d} columns, like the candidates; got shape {x.shape}.")
    return criterion.replace(targets=featurize(x))


def _in_blocks(
    features: np.ndarray,
    searchable: np.ndarray,
    centres: np.ndarray,
    n_searched: int,
    criterion: Criterion,
    replace: bool,
    blocks: int,
    key: Array | None,
) -> _UnshuffledDesign:
    """Find an exact design in one block or more, and share the centre points out among the blocks.

    `features` has a row for each of the `searchable` candidates, and then one for each run that counts as already made.
    `searchable` and `centres` are positions among all the candidates. `n_searched` leaves out the centre points.
    """
    candidates, existing = features[: len(searchable)], features[len(searchable) :]
    design = exact(
        Identity(),
        candidates,
        n_searched,
        criterion=criterion,
        existing=existing,
        replace=replace,
        key=key,
        blocks=blocks,
    )
    indices = np.concatenate([searchable[np.asarray(design.indices)], centres])
    centre_blocks = np.arange(n_searched, n_searched + len(centres)) % blocks
    groups = np.concatenate([design.blocks, centre_blocks])
    return _UnshuffledDesign(indices, groups, design.value, float(design.efficiency_bound))


def _in_whole_plots(
    hard_inputs: np.ndarray,
    features: np.ndarray,
    n: int,
    plots: int | None,
    key: Array | None,
    rng: np.random.Generator,
) -> _UnshuffledDesign:
    """Find a split-plot design for the candidates' features, and number its whole plots in random order.

    `plots` is the number of whole plots, or None or 0 for the default.
    """
    if not plots:
        plots = _default_plot_count(hard_inputs, features, n)
    n_hard = hard_inputs.shape[1]
    table = np.column_stack([hard_inputs, features])
    design = split_plot(lambda rows: rows[:, n_hard:], table, n, hard=range(n_hard), plots=plots, key=key)
    groups = rng.permutation(plots)[np.asarray(design.plots)]
    return _UnshuffledDesign(np.asarray(design.indices), groups, design.value, efficiency_bound=None)


def _default_plot_count(hard_inputs: np.ndarray, features: np.ndarray, n: int) -> int:
    """Return about one whole plot for every four runs, or more if the model needs them.

    Each feature that varies only between plots needs a plot. Two more plots give an estimate of the variance between
    plots, and are added only while there are at least two runs for each plot.
    """
    # A setting is one combination of the hard-to-change inputs' values.
    _, first_of_setting, settings = np.unique(hard_inputs, axis=0, return_index=True, return_inverse=True)
    within_settings = features - features[first_of_setting[settings.ravel()]]
    n_whole_plot_features = features.shape[1] - int(np.linalg.matrix_rank(within_settings))
    return min(max(n // 4, n_whole_plot_features + 2), max(n // 2, n_whole_plot_features))
